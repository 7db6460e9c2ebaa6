"""Codes for a decoder that has not been trained yet: whitened principal scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._learning.training_set import TrainingSet
from jaxcode._numerics import divide, kernel, magnitude, static_kernel
from jaxcode._rows import chunk_rows, map_rows
from jaxcode.sets import Set


class Summary(NamedTuple):
    """A sample of the training rows, and its first two moments."""

    rows: Float[Array, "sample d"]
    mean: Float[Array, " d"]
    spread: Float[Array, ""]  # The root of the mean squared distance from the mean.


def summarise(data: TrainingSet, random: np.random.Generator) -> Summary:
    """Describe the rows from a sample of a fixed size."""
    return moments(data.read(data.draw(random, max(64, min(4096, chunk_rows(data.width))))))


@kernel
def moments(rows: Float[Array, "sample d"]) -> Summary:
    """The mean and spread of these rows, at any offset and scale."""
    shifted = rows - rows[:1]
    unit = magnitude(shifted)
    offset = jnp.mean(shifted / unit, 0, keepdims=True)
    spread = unit * jnp.sqrt(jnp.mean(jnp.sum((shifted / unit - offset) ** 2, 1)))
    return Summary(rows, rows[0] + unit * offset[0], spread)


def principal_codes(
    codebook: Set, data: TrainingSet, summary: Summary, key: PRNGKeyArray
) -> Float[Array, "rows k"]:
    """Each row's whitened scores, placed so that most lie well inside the codebook."""
    axes, centre = _placement(codebook, summary, key, codebook.dim)
    shared = codebook, summary.mean, axes, centre
    return map_rows(_place, shared, [data.rows], data.dtype, max(data.width, codebook.dim))


@static_kernel("k")
def _placement(codebook: Set, summary: Summary, key: PRNGKeyArray, k: int) -> tuple[Array, Array]:
    rows = divide(summary.rows - summary.mean[None], summary.spread)
    rank = min(k + 8, *rows.shape)
    basis = jax.random.normal(key, (rows.shape[1], rank), rows.dtype)
    basis = jax.lax.fori_loop(0, 4, lambda _, x: jnp.linalg.qr(rows.T @ (rows @ x))[0], basis)
    scores = rows @ basis
    variances, rotation = jnp.linalg.eigh(scores.T @ scores / len(rows))
    # Directions with next to no variance are not blown up into noise.
    axes = (basis @ rotation / jnp.sqrt(jnp.maximum(variances, 1e-4))[None])[:, ::-1][:, :k]
    axes = jnp.pad(axes, ((0, 0), (0, k - axes.shape[1])))
    members = codebook._sample(key, 1024).astype(rows.dtype)
    scale = 0.42 * jnp.std(members, 0, keepdims=True)
    return divide(axes * scale, summary.spread), jnp.mean(members, 0)


@kernel
def _place(shared: tuple[Set, Array, Array, Array], count: Array, rows: Array) -> Array:
    codebook, mean, axes, centre = shared
    return codebook.project((rows - mean[None]) @ axes + centre[None])
