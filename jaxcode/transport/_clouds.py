"""Two clouds as the user gave them, checked."""

from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike

from jaxcode._core import is_traced
from jaxcode._rows import (
    as_array,
    as_rows,
    as_weights,
    require_finite,
    require_same_shape,
    working_type,
)


def checked_clouds(
    x: ArrayLike, y: ArrayLike, p: int, x_weights: ArrayLike | None, y_weights: ArrayLike | None
) -> tuple[list[Any], list[Any], np.dtype]:
    """Each cloud's flat points, each one's masses, which sum to 1, and the working type."""
    clouds = [as_rows(x, "x"), as_rows(y, "y")]
    require_same_shape(clouds[0], "x", clouds[1], "y")
    if is_traced(p) or np.ndim(p) or p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, and not traced, but is {p!r}")
    dtype = np.result_type(*map(working_type, clouds))
    masses = []
    for name, cloud, weights in zip("xy", clouds, (x_weights, y_weights), strict=True):
        if not is_traced(cloud):
            require_finite(cloud, name)
        weights = as_array(weights, name).astype(dtype) if is_traced(weights) else weights
        masses.append(as_weights(weights, len(cloud), f"{name}_weights"))
    return [cloud.reshape(len(cloud), -1) for cloud in clouds], masses, dtype


def centred_on_host(
    points: list[Array | np.ndarray], masses: list[Array | np.ndarray], dtype: np.dtype
) -> list[np.ndarray]:
    """The clouds less their common mean, which is subtracted in float64."""
    clouds = [np.asarray(cloud) for cloud in points]
    pairs = zip(masses, clouds, strict=True)
    centre = sum(np.einsum("n,nd->d", own, cloud, dtype=float) for own, cloud in pairs) / 2
    return [np.subtract(c, centre, out=np.empty(c.shape, dtype), dtype=float) for c in clouds]
