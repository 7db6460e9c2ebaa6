"""The mean and the leading principal axes of a sample of the rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._core import divide, kernel, magnitude, static_kernel
from jaxcode._rows import TrainingSet, bucket, chunk_rows


class Summary(NamedTuple):
    """A sample of the training rows, and its first two moments."""

    rows: Float[Array, "sample d"]
    mean: Float[Array, " d"]
    spread: Float[Array, ""]  # The root of the mean squared distance from the mean.


def summarise(data: TrainingSet, random: np.random.Generator) -> Summary:
    """Describe the rows from a sample of at most a chunk."""
    return moments(data.read(np.sort(data.draw(random, sample_size(data.count, data.width)))))


def sample_size(count: int, width: int) -> int:
    """How many draws describe this many rows of this width."""
    return min(4096, 4 * bucket(count), max(64, 4 * chunk_rows(width)))


@kernel
def moments(rows: Float[Array, "sample d"]) -> Summary:
    """The mean and spread of these rows, at any offset and scale."""
    shifted = rows - rows[:1]
    unit = magnitude(shifted)
    offset = jnp.mean(shifted / unit, 0, keepdims=True)
    spread = unit * jnp.sqrt(jnp.mean(jnp.sum((shifted / unit - offset) ** 2, 1)))
    return Summary(rows, rows[0] + unit * offset[0], spread)


@static_kernel("rank")
def rough_axes(
    summary: Summary, key: PRNGKeyArray, rank: int
) -> tuple[Float[Array, "d rank"], Float[Array, " rank"]]:
    """Orthonormal axes by a few power iterations, and the share of the variance along each."""
    rows = divide(summary.rows - summary.mean[None], summary.spread)
    basis = jax.random.normal(key, (rows.shape[1], rank), rows.dtype)
    basis = lax.fori_loop(0, 3, lambda _, x: jnp.linalg.qr(((rows @ x).T @ rows).T)[0], basis)
    scores = rows @ basis
    variances, rotation = jnp.linalg.eigh(scores.T @ scores / len(rows))
    return (basis @ rotation)[:, ::-1], variances[::-1]


def signed(axes: Float[np.ndarray, "k d"]) -> Float[np.ndarray, "k d"]:
    """The axes, each with the sign that makes its largest entry positive."""
    return axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(1, keepdims=True), 1))
