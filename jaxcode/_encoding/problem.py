"""What is to be minimised: a scheme as it is measured, its rows, and their mask."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import Mask, divide, magnitude
from jaxcode._encoding.operators import measuring
from jaxcode._rows import Rows, as_mask, as_source, own_count, row_shape, working_type
from jaxcode._scheme import Scheme, check_scheme


class Problem(NamedTuple):
    """Checked arguments. A mask with one row serves for all rows."""

    scheme: Scheme
    rows: Rows
    mask: Rows | None

    @classmethod
    def of(
        cls, scheme: Scheme, data: Any, mask: Any, operator: Any, name: str = "data"
    ) -> "Problem":
        check_scheme(scheme)
        if operator is not None:
            data, name = as_source(data, name, empty=True), f"{name} (measurements)"
            scheme = measuring(scheme, operator, working_type(data))
        rows = scheme._rows(data, name, empty=True)
        mask = None if mask is None else as_mask(mask, own_count(rows), row_shape(rows))
        return cls(scheme, rows, mask)


def finite_rows(rows: Float[Array, "rows d"]) -> Bool[Array, " rows"]:
    """Which rows hold neither NaN nor an infinity."""
    # x * 0 is NaN exactly where x is not finite, and a sum is faster than `all`.
    return jnp.sum(lax.stop_gradient(rows) * 0, 1) == 0


def observed(rows: Float[Array, "rows d"], mask: Mask) -> tuple[Array, Mask, Bool[Array, " rows"]]:
    """The rows with 0 where they were not observed, a finite mask, and which rows can be used."""
    if mask is None:
        return rows, None, finite_rows(rows)
    rows = jnp.where(mask > 0, rows, 0)
    usable = finite_rows(jnp.where(mask >= 0, rows * 0 + mask, jnp.nan))
    return rows, jnp.where(usable[:, None], mask, 0), usable


def relative(mask: Mask) -> Mask:
    """The mask with a mean of 1 in each row that has any weight. That changes no best code."""
    if mask is None:
        return None
    mask = mask / magnitude(mask, 1)
    return divide(mask, jnp.mean(mask, 1, keepdims=True))


def squared_error(residuals: Float[Array, "*rows d"], mask: Mask) -> Float[Array, " *rows"]:
    """The sum of the weighted squares."""
    if mask is None:
        return jnp.sum(residuals**2, -1)
    return jnp.sum(mask * jnp.where(mask > 0, residuals, 0) ** 2, -1)
