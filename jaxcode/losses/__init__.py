"""What a scheme's error measures. The default is the paper's squared error."""

from jaxcode.losses._loss import Loss
from jaxcode.losses._standard import Bernoulli, Huber, Poisson, Squared

__all__ = ["Bernoulli", "Huber", "Loss", "Poisson", "Squared"]
