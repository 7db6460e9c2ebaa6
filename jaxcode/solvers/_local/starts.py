"""Where a row's searches begin."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcode._core import Mask, argmin, choose, magnitude, squared_error
from jaxcode._nearest import Table, scores
from jaxcode._rows import in_blocks
from jaxcode._scheme import Scheme, over_rows
from jaxcode.solvers._local.projected_newton import as_metric


def nearest_starts(
    table: Table, rows: Float[Array, "rows d"], groups: int, mask: Mask
) -> Int[Array, "rows groups"]:
    """Deal the starts into groups, and find each row's nearest in each; the nearest of all first.

    That is cheaper than ranking the starts, and spreads the searches more widely.
    """

    def search(block: tuple[Array, Mask]) -> Array:
        values = scores(table, *block)
        if groups == 1:
            return argmin(values)[:, None]
        values = jnp.pad(values, ((0, 0), (0, -values.shape[1] % groups)), constant_values=jnp.inf)
        dealt = values.reshape(len(values), -1, groups).transpose(0, 2, 1)
        indices = argmin(dealt) * groups + jnp.arange(groups, dtype=jnp.int32)[None]
        return jnp.take_along_axis(indices, jnp.argsort(jnp.min(dealt, 2), 1), 1)

    return in_blocks(search, (rows, mask), len(table.points))


def linear_inverse(starts: Float[Array, "starts k"], table: Table) -> Float[Array, "d k"]:
    """A linear map that takes the decoded starts roughly back to their codes.

    The codes are regressed on the k directions in which the rows vary with them.
    """
    codes = starts - jnp.mean(starts, 0, keepdims=True)
    unit = magnitude(codes, 0)
    directions = table.columns @ (codes / unit) / len(codes)
    features = table.columns.T @ directions
    features -= jnp.mean(features, 0, keepdims=True)
    coefficients = as_metric(features.T @ features).inverse @ (features.T @ (codes / unit))
    return directions @ coefficients * (unit / table.unit)


def corrected(
    scheme: Scheme,
    codes: Float[Array, "rows k"],
    decoded: Float[Array, "rows d"],
    rows: Float[Array, "rows d"],
    inverse: Float[Array, "d k"],
    mask: Mask,
) -> Float[Array, "rows k"]:
    """Move each code by the linear inverse of its residual, where that lowers its error."""
    residuals = rows - decoded
    guesses = scheme.codebook.project(
        codes + (residuals if mask is None else mask * residuals) @ inverse
    )
    errors = over_rows(scheme, scheme.error, guesses, rows, mask)
    return choose(errors < squared_error(residuals, mask), guesses, codes)
