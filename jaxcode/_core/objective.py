"""The objective: a row's squared error, in which a mask weighs each entry."""

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core.numerics import divide, magnitude

Mask: TypeAlias = Float[Array, "..."] | None  # A weight for each entry, or None for all 1.


def squared_error(residuals: Float[Array, "*rows d"], mask: Mask = None) -> Float[Array, " *rows"]:
    """The sum of the weighted squares, in which an unobserved entry counts for 0 even if NaN.

    NumPy's residuals stay on the host, and so keep float64.
    """
    if mask is None:
        return (residuals**2).sum(-1)
    where = np.where if isinstance(residuals, np.ndarray) else jnp.where
    return (mask * where(mask > 0, residuals, 0) ** 2).sum(-1)


def masked(residuals: Float[Array, "*rows d"], mask: Mask) -> Float[Array, "*rows d"]:
    """The residuals whose plain squares sum to `squared_error`, as least squares wants them."""
    return residuals if mask is None else jnp.where(mask > 0, residuals, 0) * jnp.sqrt(mask)


def relative(mask: Mask) -> Mask:
    """The mask with a mean of 1 in each row that has any weight. That changes no best code."""
    if mask is None:
        return None
    mask = mask / magnitude(mask, 1)
    return divide(mask, jnp.mean(mask, 1, keepdims=True))


def observed(rows: Float[Array, "rows d"], mask: Mask) -> tuple[Array, Mask, Bool[Array, " rows"]]:
    """The rows with 0 where they were not observed, a finite mask, and which rows can be used."""
    if mask is None:
        return rows, None, finite_rows(rows)
    rows = jnp.where(mask > 0, rows, 0)
    usable = finite_rows(jnp.where(mask >= 0, rows * 0 + mask, jnp.nan))
    return rows, jnp.where(usable[:, None], mask, 0), usable


def finite_rows(rows: Float[Array, "rows d"]) -> Bool[Array, " rows"]:
    """Which rows hold neither NaN nor an infinity."""
    # x * 0 is NaN exactly where x is not finite, and a sum is faster than `all`.
    return jnp.sum(lax.stop_gradient(rows) * 0, 1) == 0
