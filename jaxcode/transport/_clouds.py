"""Two clouds as the user gave them, checked."""

from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike

from jaxcode._core import is_traced
from jaxcode._rows import Rows, require_finite


def checked_clouds(
    x: ArrayLike, y: ArrayLike, p: int, x_weights: ArrayLike | None, y_weights: ArrayLike | None
) -> tuple[list[Any], list[Any], np.dtype]:
    """Each cloud's flat points, each one's masses, which sum to 1, and the working type."""
    first = Rows.of(x, "x", weights=x_weights, weights_name="x_weights").whole()
    like: Any = {"shape": first.row_shape, "columns": first.columns, "like": "x"}
    second = Rows.of(y, "y", weights=y_weights, weights_name="y_weights", **like).whole()
    if is_traced(p) or np.ndim(p) or p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, and not traced, but is {p!r}")
    clouds = first, second
    for cloud in clouds:
        if not is_traced(cloud.values):
            require_finite(Rows(cloud.values, name=cloud.name))
    points = [cloud.values.reshape(len(cloud), -1) for cloud in clouds]
    return points, [cloud.shares for cloud in clouds], np.result_type(first.dtype, second.dtype)


def centred_on_host(
    points: list[Array | np.ndarray], masses: list[Array | np.ndarray], dtype: np.dtype
) -> list[np.ndarray]:
    """The clouds less their common mean, which is subtracted in float64."""
    clouds = [np.asarray(cloud) for cloud in points]
    pairs = zip(masses, clouds, strict=True)
    centre = sum(np.einsum("n,nd->d", own, cloud, dtype=float) for own, cloud in pairs) / 2
    return [np.subtract(c, centre, out=np.empty(c.shape, dtype), dtype=float) for c in clouds]
