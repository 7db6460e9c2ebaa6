"""Codes for a decoder that has not been trained yet: whitened principal scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._core import divide, kernel
from jaxcode._learning.principal_axes import Summary, rough_axes
from jaxcode._rows import Rows, map_rows
from jaxcode.sets import Set
from jaxcode.sets._codes import Codes, compact

# In spreads. A row with no weight is not in the summary, and may be large enough to overflow.
_FAR = 1e6


class Placement(NamedTuple):
    """An affine map from rows to codes, most of which lie well inside the codebook."""

    codebook: Set
    mean: Float[Array, " d"]
    reach: Float[Array, ""]  # Entries are clipped at this distance from the mean.
    axes: Float[Array, "d k"]
    centre: Float[Array, " k"]

    def codes(self, rows: Rows) -> Codes:
        return map_rows(_place, self, [rows], self.mean.dtype, max(self.axes.shape))


@kernel
def principal_placement(codebook: Set, summary: Summary, key: PRNGKeyArray) -> Placement:
    """The map to whitened principal scores."""
    k = codebook.dim
    members_key = jax.random.fold_in(key, 1)
    axes, variances = rough_axes(summary, key, min(2 * k + 8, len(summary.mean)))
    # Directions with next to no variance are not blown up into noise.
    axes = (axes / jnp.sqrt(jnp.maximum(variances, 1e-4))[None])[:, :k]
    axes = jnp.pad(axes, ((0, 0), (0, k - axes.shape[1])))
    members = codebook.sample(members_key, 1024).astype(axes.dtype)
    scale = 0.42 * jnp.std(members, 0, keepdims=True)
    axes = divide(axes * scale, summary.spread)
    return Placement(codebook, summary.mean, _FAR * summary.spread, axes, jnp.mean(members, 0))


@kernel
def _place(placement: Placement, count: Array, rows: Array) -> Array:
    codebook, mean, reach, axes, centre = placement
    points = jnp.clip(rows - mean[None], -reach, reach) @ axes + centre[None]
    return codebook.project(points) if codebook.sizes is None else compact(codebook, points)
