"""Wasserstein distances, in proved brackets or as a loss, and schemes as generative models."""

from jaxcode.transport._laws import Law, NearestLaw, nearest_law, smooth_law
from jaxcode.transport._sinkhorn import SinkhornEstimate, sinkhorn
from jaxcode.transport._wasserstein import wasserstein

__all__ = [
    "Law",
    "NearestLaw",
    "SinkhornEstimate",
    "nearest_law",
    "sinkhorn",
    "smooth_law",
    "wasserstein",
]
