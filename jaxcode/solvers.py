"""Methods for `encode`, and the function that chooses among them."""

from jaxcode._encoding.choice import default
from jaxcode._encoding.exhaustive import Exhaustive
from jaxcode._encoding.projected_gradient import ProjectedGradient
from jaxcode._encoding.quasi_newton import QuasiNewton
from jaxcode._encoding.solver import Solver

__all__ = ["Exhaustive", "ProjectedGradient", "QuasiNewton", "Solver", "default"]
