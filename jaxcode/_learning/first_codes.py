"""Codes for a decoder that has not been trained yet: whitened principal scores."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._learning.principal import Summary, rough_axes
from jaxcode._numerics import divide, kernel
from jaxcode._rows import Rows, map_rows
from jaxcode.sets import Set


def principal_codes(
    codebook: Set, rows: Rows, summary: Summary, key: PRNGKeyArray
) -> Float[Array, "rows k"]:
    """Each row's whitened scores, placed so that most lie well inside the codebook."""
    shared = codebook, summary.mean, *_placement(codebook, summary, key)
    return map_rows(
        _place, shared, [rows], summary.mean.dtype, max(len(summary.mean), codebook.dim)
    )


@kernel
def _placement(codebook: Set, summary: Summary, key: PRNGKeyArray) -> tuple[Array, Array]:
    k = codebook.dim
    axes, variances = rough_axes(summary, key, min(2 * k + 8, len(summary.mean)))
    # Directions with next to no variance are not blown up into noise.
    axes = (axes / jnp.sqrt(jnp.maximum(variances, 1e-4))[None])[:, :k]
    axes = jnp.pad(axes, ((0, 0), (0, k - axes.shape[1])))
    members = codebook._sample(key, 1024).astype(axes.dtype)
    scale = 0.42 * jnp.std(members, 0, keepdims=True)
    return divide(axes * scale, summary.spread), jnp.mean(members, 0)


@kernel
def _place(shared: tuple[Set, Array, Array, Array], count: Array, rows: Array) -> Array:
    codebook, mean, axes, centre = shared
    return codebook.project((rows - mean[None]) @ axes + centre[None])
