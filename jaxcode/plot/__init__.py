"""Pictures of schemes and results. They need the `plot` extra.

Each function draws on one matplotlib `Axes`, which is `ax` or a new one, and returns it. Rows of
shape (height, width), with or without a last axis of 1, 3 or 4 channels, are drawn as images, and
flat rows as curves. Pass `row_shape` to draw flat rows as images.
"""

from jaxcode.plot._charts import (
    bounds,
    error_against_bytes,
    errors,
    history,
    rate_distortion,
    risk_curve,
)
from jaxcode.plot._fields import field
from jaxcode.plot._pictures import atoms, gallery, interpolations, latent_map, reconstructions

__all__ = [
    "atoms",
    "bounds",
    "error_against_bytes",
    "errors",
    "field",
    "gallery",
    "history",
    "interpolations",
    "latent_map",
    "rate_distortion",
    "reconstructions",
    "risk_curve",
]
