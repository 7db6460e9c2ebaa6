"""Principal component analysis."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._arguments import nonnegative, whole
from jaxcode._learning.alternation import Run
from jaxcode._learning.masked_pca import refine_masked
from jaxcode._learning.principal import rough_axes, summarise
from jaxcode._learning.progress import Callback, reporting
from jaxcode._learning.result import Fit
from jaxcode._learning.statistics import Leaders, Passes, Statistics
from jaxcode._learning.training_set import ROOM, TrainingSet
from jaxcode._numerics import divide, epsilon, in_float64, kernel, static_kernel
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.sets import Ball

_EXACT = 2**32  # The most multiplications to spend on a basis for all of the rows' span.


def pca(
    data: Float[ArrayLike, "rows ..."],
    k: int,
    *,
    weights: Float[ArrayLike, " rows"] | None = None,
    mask: ArrayLike | None = None,
    radius: float | None = None,
    tolerance: float = 1e-3,
    max_steps: int = 100,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Fit:
    """Learn the best affine subspace of k dimensions.

    `scheme.decoder.weight` holds the orthonormal axes, by falling variance, and its `bias` is the
    mean. A problem with rows x d x min(rows, d) <= 2^32 is solved exactly, in one pass. A larger
    one is solved by subspace iteration.

    Args:
        data: one row per entry of the first axis; or a re-iterable source of such batches.
        k: the number of axes: at most the number of rows, and of entries in a row.
        weights: a weight per row. A weight of 2 acts as the row given twice.
        mask: which entries were observed, or their weights, as for `encode`. The subspace is then
            refined by alternating least squares, which finds a local minimum.
        radius: that of the ball of codes. By default it is ten times a bound on the training rows'
            distance from their mean, so it binds only for a row that is farther out than that.
        tolerance: iteration ends when the risk is estimated to be within this share of the least.
        max_steps: the most passes over the rows.
        callback, progress: as for `kmeans`.

    >>> import jaxcode as jc
    >>> scheme = jc.pca([[-1.0, -1.0], [1.0, 1.0]], 1).scheme
    >>> jc.encode(scheme, [[1.0, -1.0], [0.5, 0.5]]).errors.round(4).tolist()
    [2.0, 0.0]
    """
    rows = TrainingSet.of(data, weights, mask, spread=True)
    k = whole("k", k)
    run = Run(tolerance, max_steps, callback, progress)
    radius = None if radius is None else float(nonnegative("radius", radius))
    count, width = len(rows.rows), rows.width
    if k > min(count, width):
        raise ValueError(f"k must be at most the {count} rows and their {width} entries, not {k}")
    summary, rank = summarise(rows, np.random.default_rng(0)), k + max(16, k)
    centre, unit = summary.mean, rows.dtype.type(float(summary.spread) or 1)
    exact = count * width * min(count, width) <= _EXACT or 2 * rank >= min(count, width)
    basis: Array | None
    if not exact:
        basis = rough_axes(summary, jax.random.key(0), rank)[0]
    else:
        basis = None if width <= count else _span(rows.read(slice(None)), centre)

    def scheme() -> Scheme:
        reach = ROOM * float(unit) * (float(found.reach) or 1) if radius is None else radius
        return Scheme(Ball(k, reach), Linear(found.axes, centre), row_shape=rows.row_shape)

    passes = Passes(rows)
    # With a mask these passes only find a start, and the refinement does the reporting.
    watchers = (callback, progress) if rows.mask is None else (None, False)
    with reporting(run.max_steps, *watchers) as report:
        while not (run.converged or run.stopped) and len(run.history) < run.max_steps:
            statistics = passes.run(_observe, (centre, unit, basis))
            found = (
                _exactly(statistics, basis, k) if exact else _rotate(statistics, basis, k, False)
            )
            # The first basis came from a sample, which may have missed several rows like the worst.
            missed = 1 if run.history else 1 + 4 * count / len(summary.rows)
            settled = found.excess <= run.tolerance * found.risk + 4 * epsilon(unit)
            run.history.append(float(found.risk) * float(unit) ** 2)
            if not np.isfinite(run.history[-1]):
                raise ValueError(f"the squared distances between rows overflow {rows.dtype}")
            run.converged = exact or bool(settled & (missed * found.stray <= 1))
            centre, basis = _moved(centre, unit, found.offset), found.basis
            run.stopped = rows.anywhere(report(len(run.history), run.history[-1], scheme))
    if rows.mask is not None:
        return refine_masked(scheme(), rows, Run(tolerance, max_steps, callback, progress))
    return Fit._of(scheme(), rows, run.history, run.converged, defer=not exact)


class _Found(NamedTuple):
    """The outcome of a pass, in units of the rows' spread."""

    axes: Float[Array, "k d"]
    basis: Float[Array, "d rank"]
    offset: Float[Array, " d"]  # From the centre to the mean.
    risk: Float[Array, ""]
    excess: Float[Array, ""]  # An estimate of what further passes would gain.
    stray: Float[Array, ""]  # The most variance that one row has off the basis, over axis k's.
    reach: Float[Array, ""]


def _exactly(statistics: Statistics, basis: Array | None, k: int) -> _Found:
    """In float32, columns on a small scale would drown in the rounding of the large ones."""
    host = jax.device_get((statistics, basis))
    with in_float64():
        found = jax.device_get(_rotate(*jax.tree.map(np.float64, host), k, True))
    return jax.tree.map(lambda x: x.astype(statistics.sums[0].dtype), found)


@kernel
def _span(rows: Float[Array, "rows d"], centre: Float[Array, " d"]) -> Float[Array, "d rows"]:
    return jnp.linalg.qr((rows - centre[None]).T)[0]


@kernel
def _moved(centre: Array, unit: Array, offset: Array) -> Array:
    return centre + unit * offset


def _observe(
    shared: tuple[Array, Array, Float[Array, "d rank"] | None],
    rows: Float[Array, "rows d"],
    shares: Float[Array, " rows"],
    *unused: Any,
) -> tuple[Statistics, None]:
    """The second moments about a centre, times a basis; None stands for the identity."""
    centre, unit, basis = shared
    centred = (rows - centre[None]) / unit
    squares = jnp.where(shares > 0, jnp.sum(centred**2, 1), 0)
    scores = centred if basis is None else centred @ basis
    # A column of ones gets the mean from the same product.
    weighted = shares[:, None] * jnp.pad(scores, ((0, 0), (0, 1)), constant_values=1)
    off_basis = shares * (squares * (1 - 64 * epsilon(rows)) - jnp.sum(scores**2, 1))
    contests = jnp.stack([squares, off_basis])
    farthest = Leaders(jnp.max(contests, 1), centred[jnp.argmax(contests, 1)])
    return Statistics((shares @ squares, centred.T @ weighted), farthest), None


@static_kernel("k", "exact")
def _rotate(
    statistics: Statistics, basis: Float[Array, "d rank"] | None, k: int, exact: bool
) -> _Found:
    (square, products), farthest = statistics
    assert farthest is not None
    offset = products[:, -1]
    image = products[:, :-1] - jnp.outer(offset, offset if basis is None else offset @ basis)
    variances, rotation = jnp.linalg.eigh(image if basis is None else basis.T @ image)
    variances, rotation = jnp.maximum(variances[::-1], 0), rotation[:, ::-1]
    explained, excess = jnp.sum(variances[:k]), jnp.zeros((), offset.dtype)
    if exact:
        basis = rotation if basis is None else basis @ rotation
    else:
        # For the covariance C, (C V) (V' C V)^-1 (C V)' lies below C and above what V explains. Its
        # axes are more than a power iteration ahead of V, at no further pass.
        damped = variances + 8 * epsilon(offset) * variances[0]
        factor = divide(image @ rotation, jnp.sqrt(damped)[None])
        basis, values, _ = jnp.linalg.svd(factor, full_matrices=False)
        gain, explained = jnp.sum(values[:k] ** 2) - explained, jnp.sum(values[:k] ** 2)
        # Each further pass would gain about the square of this ratio times the last.
        ratio = jnp.clip(divide(values[-1], values[k - 1]) ** 2, 0.35, 0.99)
        excess = gain * ratio**2 / (1 - ratio**2)
    axes, stray = basis[:, :k].T, divide(farthest.scores[1], variances[k - 1] + epsilon(offset))
    if not exact:
        # Iteration never finds a direction that the basis is orthogonal to, so it is offered one.
        basis = jnp.linalg.qr(basis.at[:, -1].set(farthest.rows[1]))[0]
    largest = jnp.take_along_axis(axes, jnp.argmax(jnp.abs(axes), 1, keepdims=True), 1)
    risk = jnp.maximum(square - offset @ offset - explained, 0)
    reach = jnp.sqrt(farthest.scores[0]) + jnp.linalg.norm(offset)
    return _Found(axes * jnp.sign(largest), basis, offset, risk, excess, stray, reach)
