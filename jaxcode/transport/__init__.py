"""Wasserstein distances in proved brackets, and schemes as generative models."""

from jaxcode.transport._laws import Law, NearestLaw, nearest_law, smooth_law
from jaxcode.transport._wasserstein import wasserstein

__all__ = ["Law", "NearestLaw", "nearest_law", "smooth_law", "wasserstein"]
