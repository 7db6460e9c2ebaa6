"""Principal component analysis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._arguments import nonnegative, probability, whole
from jaxcode._core import epsilon, public
from jaxcode._encoding import encode
from jaxcode._learning.code_law import law_of_axes, least_noise
from jaxcode._learning.principal_axes import (
    leading_axes,
    orthonormal,
    signed,
    summarise,
)
from jaxcode._learning.progress import Callback
from jaxcode._learning.radius import with_radius
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Round, Run
from jaxcode._learning.sparse.models import follows_nonzeros, sparse_pca
from jaxcode._learning.subspace.masked_pca import refine_masked
from jaxcode._learning.subspace.second_moments import (
    Found,
    Frame,
    exact_pass,
    iteration_pass,
    risk_in,
)
from jaxcode._learning.subspace.weighted_entries import by_huber, with_prior
from jaxcode._learning.units import Units
from jaxcode._rows import ROOM, Passes, Rows, expect_atoms, for_training, is_on_accelerator
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import Linear
from jaxcode.losses import Loss
from jaxcode.losses._loss import family
from jaxcode.losses._standard import as_loss
from jaxcode.sets import Ball

_FIRST_TRIAL = 32  # The axes that are tried first, for a share of the variance.
_DIRECT = 2**26  # The most multiplications to spend on one SVD of the rows, which compiles nothing.
_CLEAR = 0.01  # A difference of variances that is this share of them keeps five digits.
_EXACT = 2**32  # The most multiplications to spend on a basis for all of the rows' span.
_USUAL_UNITS = (
    2**12
)  # A spread within this factor of 1 leaves squares far from over- and underflow.


@public
def pca(
    data: Float[ArrayLike, "rows ..."],
    k: int | float,
    *,
    weights: Float[ArrayLike, " rows"] | None = None,
    mask: ArrayLike | None = None,
    radius: float | None = None,
    tolerance: float = 1e-3,
    max_steps: int = 100,
    callback: Callback | None = None,
    progress: bool | None = None,
    standardize: bool = False,
    loss: Loss | str | None = None,
    prior: bool = True,
) -> Fit:
    """Learn the best affine subspace of k dimensions.

    A problem with rows x d x min(rows, d) <= 2^26 is one SVD, in float64 on the host. A larger one,
    or one in batches, in shards or on an accelerator, is solved exactly from its second moments if
    that product is at most 2^32 or min(rows, d) <= max(4k, 2k + 32). Any other is solved by
    randomised subspace iteration, with a fixed seed. Either way, small axes are kept as an SVD
    would keep them. Sparse rows take a block Krylov method, and are centred implicitly.

    Args:
        data: one row per entry of the first axis; or a re-iterable source of such batches.
        k: the number of axes: at most the number of rows, and of entries in a row. A float
            between 0 and 1 asks for the fewest axes that keep that share of the variance.
        weights: a weight per row. A weight of 2 acts as the row given twice.
        mask: which entries were observed, or their weights, as for `encode`. The subspace is then
            grown a few axes at a time, which finds a local minimum.
        radius: that of the ball of codes. By default it is too large to bind.
        tolerance: iteration ends when the risk is estimated to be within this share of the least.
        max_steps: the most passes over the rows.
        callback, progress, standardize: as for `kmeans`.
        loss: "huber" resists entries that are grossly wrong. Its delta is then 1.345 robust
            deviations of the residuals; to choose it, pass a `losses.Huber`.
        prior: whether training with a mask is probabilistic PCA, by variational Bayes. Otherwise
            it is alternating least squares: better on the observed entries, and worse on the gaps.

    Returns:
        A `Fit` whose scheme has a `Ball` as its codebook. `decoder.weight`, of shape (k, d), holds
        the orthonormal axes by falling variance, and `decoder.bias` is the mean.

    References:
        - Halko, Martinsson and Tropp (2011), Finding structure with randomness.
        - Ilin and Raiko (2010), Practical approaches to principal component analysis in the
          presence of missing values.

    >>> import jaxcode as jc
    >>> scheme = jc.pca([[-1.0, -1.0], [1.0, 1.0]], 1).scheme
    >>> jc.encode(scheme, [[1.0, -1.0], [0.5, 0.5]]).errors.round(4).tolist()
    [2.0, 0.0]
    """
    given = for_training(Rows.of(data, mask=mask, weights=weights), gaps=True)
    share = probability("k, as a share of the variance,", k) if _is_share(k) else None
    count = len(given)
    width = given.width
    k = min(_FIRST_TRIAL, count, width) if share else whole("k", k)
    radius = None if radius is None else float(nonnegative("radius", radius))
    if k > min(count, width):
        raise ValueError(f"k must be at most the {count} rows and their {width} entries, not {k}")
    if family(as_loss(loss)) not in ("squared", "huber"):
        raise ValueError(f"pca takes the squared or the Huber loss, not {as_loss(loss)}; see fit")
    units = Units(given, standardize, loss, movable=True)
    rows = units.rows
    finish = functools.partial(with_radius, radius=radius)

    def learn(k: int, run: Run) -> Fit:
        expect_atoms(rows, k)
        if units.loss is None:
            return principal_subspace(rows, k, run, finish, prior=prior)
        delta = None if isinstance(loss, str) else units.loss.delta  # type: ignore[attr-defined]
        return by_huber(rows, k, run, finish, delta)

    if share:
        k = _keeping(share, k, rows, lambda k: learn(k, Run(tolerance, max_steps, progress=False)))
    return units.result(learn(k, Run(tolerance, max_steps, units.callback(callback), progress)))


def _is_share(k: object) -> bool:
    return isinstance(k, float | np.floating) and 0 < float(k) < 1


def _keeping(share: float, k: int, rows: Rows, learn: Callable[[int], Fit]) -> int:
    """The fewest axes with this share of the variance, by trials of k axes and more."""
    most = min(len(rows), rows.width)
    while True:
        variances, left = _spectrum(learn(k).scheme, rows)
        kept = np.cumsum(variances)
        enough = kept >= share * (kept[-1] + left)
        if enough.any() or k == most:
            return int(np.argmax(enough)) + 1 if enough.any() else k
        k = min(4 * k, most)


def _spectrum(scheme: Scheme, rows: Rows) -> tuple[Float[np.ndarray, " k"], float]:
    """The rows' variance along each axis, and what the axes leave."""
    prior = scheme.prior
    assert prior is not None and prior.whitening is not None
    signals = np.sum(np.linalg.pinv(np.asarray(prior.whitening, float)) ** 2, 0)
    if prior.noise > 2 * least_noise(signals, rows.width):
        return signals + prior.noise, (rows.width - len(signals)) * float(prior.noise)
    # The prior's floor would pass for variance.
    encoding = encode(scheme, rows)
    codes, errors = (rows.source.everyones(x) for x in (encoding.codes, encoding.errors))
    counted = rows.shares > 0
    shares = rows.shares[counted]
    return shares @ np.square(codes[counted], dtype=float), float(shares @ errors[counted])


def principal_subspace(
    rows: Rows, k: int, run: Run, finish: Callable[[Scheme], Scheme], *, prior: bool = True
) -> Fit:
    """`pca` under squared error, for arguments that have been checked. `finish` sets the radius."""
    if follows_nonzeros(rows, k):
        return sparse_pca(rows, k, run, finish)
    count = len(rows)
    width = rows.width
    exact = count * width * min(count, width) <= _EXACT or 2 * _rank(k) >= min(count, width)

    def scheme(state: tuple[Frame, Found]) -> Scheme:
        frame, found = state
        axes = np.ascontiguousarray(signed(found.basis[:, :k].T), rows.dtype)
        reach = ROOM * float(frame.unit) * (found.reach or 1)
        decoder = Linear(*jax.device_put((axes, frame.centre)))
        return Scheme(Ball(k, reach), decoder, row_shape=rows.row_shape)

    source = rows.source
    in_memory = source.random_access and not source.axes and not is_on_accelerator(rows.values)
    direct = in_memory and count * width * min(count, width) <= _DIRECT
    rounds = _by_svd(rows, k) if direct else _passes(rows, k, run.tolerance, exact)
    # With a mask these passes only find a start, and the refinement does the reporting.
    first = run if rows.mask is None else Run(run.tolerance, run.max_steps, progress=False)
    last = first.take(rounds, rows, lambda state: finish(scheme(state)))
    trained = scheme(last.state)
    found = finish(trained)
    is_free = found.codebook.max_norm >= trained.codebook.max_norm
    if rows.mask is not None and prior:
        return with_prior(found, rows, run)
    if rows.mask is not None:
        if found.codebook.max_norm <= trained.codebook.max_norm:
            return refine_masked(found, rows, run)
        # With no limit on the codes, least squares could run off to infinity.
        return run.result(finish(refine_masked(trained, rows, run).scheme), rows)
    # Where the radius cannot bind, the risk is the variance that the axes leave.
    plain = is_free and last.converged and _is_clear(last)
    if plain and not exact:
        axes, mean = jax.device_get(affine_parts(found))
        frame = Frame(mean, last.state[0].unit, axes.T)
        last = last._replace(risk=risk_in(Passes(rows), frame) * float(frame.unit) ** 2)
    variances = last.state[1].variances[:k] * float(last.state[0].unit) ** 2
    found = found.replace(prior=law_of_axes(rows, variances, last.risk))
    return run.result(found, rows, known_risk=last.risk if plain else None)


def _is_clear(last: Round) -> bool:
    """Whether the risk is so far above all rounding that `encode` would find the same."""
    frame, found = last.state
    with np.errstate(all="ignore"):
        offset = epsilon(frame.centre) * np.linalg.norm(frame.centre / np.float64(frame.unit))
        limits = np.finfo(frame.centre.dtype)
        farthest = (np.float64(frame.unit) * found.reach) ** 2
        in_range = float(limits.tiny) ** 0.5 < last.risk and farthest < float(limits.max) ** 0.5
        return bool(in_range and found.risk > _CLEAR * found.variance + offset**2 / _CLEAR**4)


def _by_svd(rows: Rows, k: int) -> Iterator[Round]:
    """The one round of LAPACK's SVD, in float64."""
    centred = np.where(rows.shares[:, None] > 0, np.asarray(rows.read(slice(None)), float), 0)
    # From a row that counts, so that an offset costs the mean no digits.
    origin = centred[np.argmax(rows.shares)].copy()
    centred = np.where(rows.shares[:, None] > 0, centred - origin, 0)
    unit = np.abs(centred).max() or 1.0
    centred /= unit
    offset = rows.shares @ centred
    centred = np.where(rows.shares[:, None] > 0, centred - offset, 0)
    weighted = np.sqrt(rows.shares)[:, None] * centred
    # Tall rows have the same axes as their triangular factor, which is far smaller.
    tall = len(weighted) > rows.width
    _, values, axes = np.linalg.svd(np.linalg.qr(weighted, "r") if tall else weighted, False)
    reach = float(np.linalg.norm(centred, axis=1).max())
    found = Found(
        axes.T,
        values**2,
        offset,
        float(np.sum(values[k:] ** 2)),
        float(np.sum(values**2)),
        reach,
        trusted=True,
    )
    frame = Frame((origin + unit * offset).astype(rows.dtype), np.float64(unit), None)
    yield Round(found.risk * float(unit) * float(unit), True, (frame, found))


def _rank(k: int) -> int:
    """The size of the basis that is iterated. Spare axes speed up the first k."""
    return k + max(16, k)


def _passes(rows: Rows, k: int, tolerance: float, exact: bool) -> Iterator[Round]:
    """Endless passes, each in the basis that the last one found."""
    count = len(rows)
    random = np.random.default_rng(0)
    summary = summarise(rows, random)
    take_pass = functools.partial(exact_pass if exact else iteration_pass, Passes(rows))
    unit = float(summary.spread) or 1.0
    unit = 1.0 if 1 / _USUAL_UNITS < unit < _USUAL_UNITS else unit  # That saves a division.
    frame = Frame(summary.mean, rows.dtype.type(unit), None)
    if not exact:
        frame = frame._replace(basis=leading_axes(summary, random, _rank(k))[0])
    elif rows.width > count:
        frame = frame._replace(basis=_span(rows, summary.mean))
    graded = False
    for number in itertools.count():
        found = take_pass(frame, k, graded)
        # The first basis came from a sample, which may have missed several rows like the
        # worst. So may a later one, as long as the rows that are offered become axes.
        doubtful = number == 0 or _took_offer(frame, found, k)
        missed = 1 + 4 * count / len(summary.rows) if doubtful else 1
        settled = found.excess <= tolerance * found.risk and missed * found.stray <= 1
        graded = graded or not found.trusted
        centre = np.asarray(frame.centre) + unit * found.offset
        frame = Frame(centre.astype(rows.dtype), frame.unit, found.basis.astype(rows.dtype))
        yield Round(found.risk * unit**2, found.trusted and settled, (frame, found))


def _took_offer(frame: Frame, found: Found, k: int) -> bool:
    """Whether most of the basis's last vector, the worst row's direction, is now among the axes."""
    offered = np.asarray(frame.basis)[:, -1]
    return bool(np.sum((offered @ found.basis[:, :k]) ** 2) > 0.5)


def _span(rows: Rows, centre: Float[Array | np.ndarray, " d"]) -> Float[np.ndarray, "d rows"]:
    """A basis for the centred rows. In float32, QR would leave out several roundings of each."""
    centred = np.asarray(rows.read(slice(None)), np.float64) - np.asarray(centre)
    return orthonormal(centred.T).astype(rows.dtype)
