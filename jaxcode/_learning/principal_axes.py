"""The mean and the leading principal axes of a sample of the rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._core import SMALL_ROWS, divide, kernel, magnitude, namespace, static_kernel
from jaxcode._rows import Rows, bucket, chunk_rows, is_on_accelerator

_POWER_ITERATIONS = 3
# For the least eigenvalue of some unit columns' Gram matrix. Cholesky's Q is orthonormal to about
# a rounding over that, so between these two it takes a second pass.
_INDEPENDENT = 1e-10
_NEARLY_ORTHOGONAL = 1e-3


class Summary(NamedTuple):
    """A sample of the training rows, and its first two moments."""

    rows: Float[Array, "sample d"]
    mean: Float[Array, " d"]
    spread: Float[Array, ""]  # The root of the mean squared distance from the mean.


def summarise(data: Rows, random: np.random.Generator) -> Summary:
    """Describe the rows from a sample of at most a chunk."""
    size = sample_size(SMALL_ROWS, data.width)  # The same for any count, so kernels are shared.
    rows: Any = data.carrying(mask=None).fetch(np.sort(data.draw(random, size)))[0]
    with np.errstate(all="ignore"):
        return moments(rows) if is_on_accelerator(rows) else _moments(rows)


def sample_size(count: int, width: int) -> int:
    """How many draws describe this many rows of this width."""
    return min(4096, 4 * bucket(count), max(64, 4 * chunk_rows(width)))


def _moments(rows: Float[Array, "sample d"]) -> Summary:
    """The mean and spread of these rows, at any offset and scale."""
    shifted = rows - rows[:1]
    unit = magnitude(shifted)
    shifted /= unit
    offset = shifted.mean(0, keepdims=True)
    shifted -= offset
    spread = unit * namespace(rows).sqrt((shifted**2).sum(1).mean())
    return Summary(rows, rows[0] + unit * offset[0], spread)


moments = kernel(_moments)


@static_kernel("rank")
def rough_axes(
    summary: Summary, key: PRNGKeyArray, rank: int
) -> tuple[Float[Array, "d rank"], Float[Array, " rank"]]:
    """Orthonormal axes by a few power iterations, and the share of the variance along each."""
    rows = divide(summary.rows - summary.mean[None], summary.spread)
    basis = jax.random.normal(key, (rows.shape[1], rank), rows.dtype)
    basis = lax.fori_loop(
        0, _POWER_ITERATIONS, lambda _, x: jnp.linalg.qr(((rows @ x).T @ rows).T)[0], basis
    )
    scores = rows @ basis
    variances, rotation = jnp.linalg.eigh(scores.T @ scores / len(rows))
    return (basis @ rotation)[:, ::-1], variances[::-1]


def leading_axes(
    summary: Summary, random: np.random.Generator, rank: int
) -> tuple[Float[np.ndarray, "d rank"], Float[np.ndarray, " rank"]]:
    """`rough_axes` outside `jit`. On a CPU, it compiles nothing."""
    if is_on_accelerator(summary.rows):
        return jax.device_get(rough_axes(summary, jax.random.key(random.integers(2**31)), rank))
    summary = jax.device_get(summary)
    with np.errstate(all="ignore"):
        rows = np.nan_to_num((summary.rows - summary.mean) / (summary.spread or 1), copy=False)
    basis = power_iteration(rows, rank, random)
    scores = (rows @ basis).astype(float)
    variances, rotation = np.linalg.eigh(scores.T @ scores / len(rows))
    return basis @ rotation[:, ::-1].astype(rows.dtype), variances[::-1]


def power_iteration(
    rows: Float[np.ndarray, "rows d"], rank: int, random: np.random.Generator
) -> Float[np.ndarray, "d rank"]:
    """An orthonormal basis for about the span of the rows' leading singular vectors."""
    basis = random.standard_normal((rows.shape[1], rank), rows.dtype)
    for _ in range(_POWER_ITERATIONS if len(rows) > rank else 1):  # Then one spans them all.
        basis = orthonormal(((rows @ basis).T @ rows).T).astype(rows.dtype)
    return basis


def orthonormal(columns: Float[np.ndarray, "d rank"]) -> Float[np.ndarray, "d rank"]:
    """The Q of their QR, in float64: by Cholesky, which is faster, unless they are dependent."""
    columns = columns.astype(float, copy=False)
    with np.errstate(all="ignore"):
        gram = columns.T @ columns
    lengths = np.sqrt(np.diag(gram))
    if lengths.min() > 0 and lengths.max() < np.inf:
        gram /= np.outer(lengths, lengths)
        least = np.linalg.eigvalsh(gram)[0]
        if least > _INDEPENDENT:
            basis = columns @ (np.linalg.inv(np.linalg.cholesky(gram)) / lengths).T
            return basis if least > _NEARLY_ORTHOGONAL else orthonormal(basis)
    return np.linalg.qr(columns)[0]


def signed(axes: Float[np.ndarray, "k d"]) -> Float[np.ndarray, "k d"]:
    """The axes, each with the sign that makes its largest entry positive."""
    return axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(1, keepdims=True), 1))


def water_filling(variances: Float[np.ndarray, " rank"], rate: float) -> tuple[float, float]:
    """D(rate) of the Gaussian with these variances, which no other such law exceeds; its level."""
    positive = variances[variances > 0]
    levels = np.exp((np.cumsum(np.log(positive)) - 2 * rate) / np.arange(1, len(positive) + 1))
    level = float(levels.max(initial=0))
    return float(np.minimum(variances, level).sum()), level
