"""Codes for a decoder that has not been trained yet: whitened principal scores, or random ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._arguments import generator
from jaxcode._core import divide, is_brief, is_traced, kernel, small_job, static_kernel
from jaxcode._learning.principal_axes import Summary, leading_axes, rough_axes
from jaxcode._rows import Stored, map_rows
from jaxcode.sets import Set
from jaxcode.sets._codes import Codes, compact

# In spreads. A row with no weight is not in the summary, and may be large enough to overflow.
_FAR = 1e6

_SCATTER = 0.03  # As a share of the codebook's size.
_MEMBERS = 1024  # So many show where the codebook lies, and how wide it is.


class Placement(NamedTuple):
    """An affine map from rows to codes, most of which lie well inside the codebook."""

    codebook: Set
    mean: Float[Array, " d"]
    reach: Float[Array, ""]  # Entries are clipped at this distance from the mean.
    axes: Float[Array, "d k"]
    centre: Float[Array, " k"]

    def codes(self, rows: Stored) -> Codes:
        return map_rows(_place, self, [rows], self.mean.dtype, max(self.axes.shape))


def principal_placement(codebook: Set, summary: Summary, key: PRNGKeyArray) -> Placement:
    """The map to whitened principal scores."""
    rank = min(2 * codebook.dim + 8, len(summary.mean))
    if is_traced((summary, key)):
        axes, variances = rough_axes(summary, key, rank)
    else:
        found = leading_axes(summary, generator(key), rank)
        axes, variances = (np.asarray(part, summary.mean.dtype) for part in found)  # type: ignore[assignment]
    with small_job(is_brief(_MEMBERS * codebook.dim + axes.size)):
        return _placement(codebook, summary.mean, summary.spread, axes, variances, key)


def scattered_codes(codebook: Set, key: PRNGKeyArray, count: int, dtype: np.dtype) -> Codes:
    """Random codes near the codebook's middle, for rows whose entries cannot be compared."""
    with small_job(is_brief(count * codebook.dim)):
        return _scattered(codebook, key, count, dtype)


@static_kernel("count", "dtype")
def _scattered(codebook: Set, key: PRNGKeyArray, count: int, dtype: np.dtype) -> Codes:
    members = codebook.sample(key, max(count, _MEMBERS)).astype(dtype)
    centre = jnp.mean(members, 0, keepdims=True)
    points = centre + _SCATTER * (members[:count] - centre)
    return codebook.project(points) if codebook.sizes is None else compact(codebook, points)


@kernel
def _placement(
    codebook: Set,
    mean: Float[Array, " d"],
    spread: Float[Array, ""],
    axes: Float[Array, "d rank"],
    variances: Float[Array, " rank"],
    key: PRNGKeyArray,
) -> Placement:
    k = codebook.dim
    # Directions with next to no variance are not blown up into noise.
    axes = (axes / jnp.sqrt(jnp.maximum(variances, 1e-4))[None])[:, :k]
    axes = jnp.pad(axes, ((0, 0), (0, k - axes.shape[1])))
    members = codebook.sample(jax.random.fold_in(key, 1), _MEMBERS).astype(axes.dtype)
    scale = 0.42 * jnp.std(members, 0, keepdims=True)
    axes = divide(axes * scale, spread)
    return Placement(codebook, mean, _FAR * spread, axes, jnp.mean(members, 0))


@kernel
def _place(placement: Placement, count: Array, rows: Array) -> Array:
    codebook, mean, reach, axes, centre = placement
    points = jnp.clip(rows - mean[None], -reach, reach) @ axes + centre[None]
    return codebook.project(points) if codebook.sizes is None else compact(codebook, points)
