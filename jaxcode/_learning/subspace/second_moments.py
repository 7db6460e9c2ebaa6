"""The passes of PCA: second moments in the working type, and their axes in float64 on the host.

A covariance squares the rows' condition number, so in float32 it loses every axis with under about
1e-7 of the variance. A *graded* pass therefore multiplies scores in a basis that is nearly
principal already. Each product is then rounded in proportion to its own two axes, and the small
axes keep their digits, as they do in an SVD of the rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import epsilon, namespace
from jaxcode._learning.principal_axes import orthonormal
from jaxcode._rows import Leaders, Observer, Passes, TrainingBatch, overflow_message

# A difference of sums is trusted if it is this many roundings of the sums: 0.1% in float32.
_TRUSTED_RISK = 8192
# The last axis needs fewer, since losing it would cost only its own variance.
_TRUSTED_AXIS = 1024
# Added to the eigenvalues of a Gram matrix before dividing, in roundings of the largest.
_DAMPING = 8
# The roundings of a row's length that its computed residual may be off by.
_RESIDUAL_ROUNDING = 16
# The roundings that are typical of a sum. No pass is spent on a gain that small.
_SUM_ROUNDING = 4


class Frame(NamedTuple):
    """The coordinates in which a pass sees the rows. A basis of None is the identity."""

    centre: Float[Array | np.ndarray, " d"]
    unit: np.floating
    basis: Float[Array | np.ndarray, "d rank"] | None


class Found(NamedTuple):
    """The outcome of a pass, in the frame's unit."""

    basis: Float[np.ndarray, "d rank"]  # Orthonormal, by falling variance.
    variances: Float[np.ndarray, " rank"]
    offset: Float[np.ndarray, " d"]  # From the centre to the mean.
    risk: float
    variance: float  # The mean squared distance from the centre.
    reach: float  # A bound on the rows' distance from their mean.
    trusted: bool  # Whether the risk and the first k axes stand clear of the pass's rounding.
    excess: float = 0.0  # An estimate of what further passes would gain, beyond rounding.
    stray: float = 0.0  # The most variance that one row has off the basis, over axis k's.


class _Moments(NamedTuple):
    """Weighted sums over the rows. The remainder is what the basis leaves of a row."""

    square: Float[Any, ""]
    mean: Float[Any, " d"]
    score_mean: Float[Any, " rank"]
    gram: Float[Any, "rank rank"] | None = None  # Scores by scores.
    image: Float[Any, "d rank"] | None = None  # Rows by scores; in a graded pass, remainders.
    remainder: Float[Any, ""] | None = None  # Their squared length.


def exact_pass(passes: Passes, frame: Frame, k: int, graded: bool) -> Found:
    """The principal axes, given a basis that spans all the rows."""
    sums, farthest = _measure(passes, _observe_scores, frame)
    eps = epsilon(frame.unit)
    covariance = sums.gram - np.outer(sums.score_mean, sums.score_mean)
    if graded:
        sizes, values, turn = _equilibrated(covariance)
        rotation, singular, _ = np.linalg.svd(sizes[:, None] * turn * np.sqrt(values))
        variances = singular**2
        risk = np.sum(variances[k:])
        # Only the scores past the first k were summed to make this risk.
        rounding = eps * np.trace(sums.gram[k:, k:])
        trusted = _TRUSTED_RISK * rounding <= risk + _noise(sums, eps)
    else:
        variances, rotation = _falling_eigenpairs(covariance)
        risk = np.sum(variances[k:])
        trusted = _stands_clear(risk, variances[k - 1], eps * sums.square)
    basis = rotation if frame.basis is None else np.asarray(frame.basis, np.float64) @ rotation
    return Found(
        basis,
        variances,
        sums.mean,
        float(risk),
        float(sums.square),
        _reach(sums, farthest),
        bool(trusted),
    )


def iteration_pass(passes: Passes, frame: Frame, k: int, graded: bool) -> Found:
    """A step of subspace iteration, with a Nystrom approximation.

    For the covariance C and the basis V, (C V) (V' C V)^-1 (C V)' lies below C and above what V
    explains. Its axes are more than a power iteration ahead of V, at no further pass.
    """
    sums, farthest = _measure(passes, _observe_remainders if graded else _observe_image, frame)
    eps = epsilon(frame.unit)
    basis = np.asarray(frame.basis, np.float64)
    if graded:
        axes, variances, risk, gain = _graded_nystrom(sums, basis, k, eps)
        rounding = (_SUM_ROUNDING * eps) ** 2 * sums.square
        least_variance = variances[k - 1] + _noise(sums, eps)
    else:
        axes, variances, risk, gain = _nystrom(sums, basis, k, eps)
        rounding = _SUM_ROUNDING * eps * sums.square
        least_variance = variances[k - 1]
    # Each further pass would gain about the square of this ratio times the last.
    ratio = np.clip(_quotient(variances[-1], variances[k - 1]), 0.35, 0.99)
    excess = min(gain * ratio**2 / (1 - ratio**2), risk) - rounding
    # Iteration never finds a direction that the basis is orthogonal to, so it is offered one.
    axes[:, -1] = farthest.rows[1]
    return Found(
        orthonormal(axes),
        variances,
        sums.mean,
        max(float(risk), 0.0),
        float(sums.square),
        _reach(sums, farthest),
        trusted=graded or _stands_clear(risk, variances[k - 1], eps * sums.square),
        excess=float(excess),
        stray=float(_quotient(farthest.scores[1], least_variance)),
    )


def risk_in(passes: Passes, frame: Frame) -> float:
    """The mean squared distance from the frame's centre that its basis leaves, in its unit."""
    sums, _ = _measure(passes, _observe_scores, frame)
    return float(sums.square - np.trace(sums.gram))


def _nystrom(
    sums: _Moments, basis: Float[np.ndarray, "d rank"], k: int, eps: float
) -> tuple[Float[np.ndarray, "d rank"], Float[np.ndarray, " rank"], float, float]:
    """Orthogonal axes, their variances, the risk, and the gain over the best k in the basis."""
    image = sums.image - np.outer(sums.mean, sums.score_mean)
    within, rotation = _falling_eigenpairs(basis.T @ image)
    factor = image @ _quotient(rotation, np.sqrt(within + _DAMPING * eps * within[0]))
    variances, turn = _falling_eigenpairs(factor.T @ factor)
    explained = np.sum(variances[:k])
    risk = sums.square - sums.mean @ sums.mean - explained
    return factor @ turn, variances, risk, explained - np.sum(within[:k])


def _graded_nystrom(
    sums: _Moments, basis: Float[np.ndarray, "d rank"], k: int, eps: float
) -> tuple[Float[np.ndarray, "d rank"], Float[np.ndarray, " rank"], float, float]:
    """The same, with no difference of large sums. The gain is over the basis's first k."""
    covariance = sums.gram - np.outer(sums.score_mean, sums.score_mean)
    mean_remainder = sums.mean - basis @ sums.score_mean
    image = sums.image - np.outer(mean_remainder, sums.score_mean)
    remainder = sums.remainder - mean_remainder @ mean_remainder
    sizes, values, turn = _equilibrated(covariance)
    whitening = _quotient(turn, np.outer(sizes, np.sqrt(values + _DAMPING * eps * values[0])))
    outside = image @ whitening
    factor = basis @ (sizes[:, None] * turn * np.sqrt(values)) + outside
    axes, singular, _ = np.linalg.svd(factor, full_matrices=False)
    risk = remainder - np.sum(outside**2) + np.sum(singular[k:] ** 2)
    return axes, singular**2, risk, remainder + np.trace(covariance[k:, k:]) - risk


def _stands_clear(risk: float, last_variance: float, rounding: float) -> bool:
    return bool(risk >= _TRUSTED_RISK * rounding and last_variance >= _TRUSTED_AXIS * rounding)


def _noise(sums: _Moments, eps: float) -> float:
    """The variance that rounding may add to the rows' residuals."""
    return float((_RESIDUAL_ROUNDING * eps) ** 2 * sums.square)


def _reach(sums: _Moments, farthest: Leaders) -> float:
    return float(np.sqrt(farthest.scores[0]) + np.linalg.norm(sums.mean))


def _quotient(numerator: Any, denominator: Any) -> np.ndarray:
    """The quotient where the denominator is positive, and 0 elsewhere."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.inf))


def _falling_eigenpairs(
    matrix: Float[np.ndarray, "n n"],
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n n"]]:
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return np.maximum(values[::-1], 0), np.ascontiguousarray(vectors[:, ::-1])


def _equilibrated(
    covariance: Float[np.ndarray, "n n"],
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"], Float[np.ndarray, "n n"]]:
    """The standard deviations, and the eigenpairs of the correlation matrix."""
    sizes = np.sqrt(np.maximum(np.diag(covariance), 0))
    # Rounding can put a correlation with a constant score far outside its range.
    correlation = np.clip(_quotient(covariance, np.outer(sizes, sizes)), -1, 1)
    return sizes, *_falling_eigenpairs(correlation)


def _measure(passes: Passes, observe: Observer, frame: Frame) -> tuple[Any, Leaders]:
    statistics = jax.device_get(passes.run_anywhere(observe, frame))
    sums, farthest = jax.tree.map(lambda x: np.asarray(x, np.float64), statistics)
    if not all(np.isfinite(x).all() for x in jax.tree.leaves((sums, farthest))):
        raise ValueError(overflow_message(frame.unit.dtype))
    return sums, farthest


def _scored(
    frame: Frame, rows: Float[Array, "rows d"], shares: Float[Array, " rows"]
) -> tuple[Float[Array, "rows d"], Float[Array, "rows rank"], Float[Array, " rows"]]:
    """The centred rows, their scores and their squared lengths; all 0 for a row with no share."""
    xp = namespace(rows)
    centred = rows - frame.centre[None]
    if xp is jnp or frame.unit != 1:
        centred /= frame.unit
    if xp is jnp:  # The host's blocks have no such rows.
        centred = jnp.where(shares[:, None] > 0, centred, 0)
    scores = centred if frame.basis is None else centred @ frame.basis
    return centred, scores, _squares(centred)


def _squares(rows: Float[Array, "rows d"]) -> Float[Array, " rows"]:
    return namespace(rows).vecdot(rows, rows)


def _farthest(
    squares: Float[Array, " rows"], off_basis: Float[Array, " rows"], rows: Float[Array, "rows d"]
) -> Leaders:
    scores = namespace(rows).stack([squares, off_basis])
    return Leaders(scores.max(1), rows[scores.argmax(1)])


def _observe_scores(
    frame: Frame, batch: TrainingBatch, memory: None
) -> tuple[tuple[_Moments, Leaders], None]:
    rows, shares = batch.rows, batch.shares
    centred, scores, squares = _scored(frame, rows, shares)
    mean = shares @ centred
    score_mean = mean if frame.basis is None else shares @ scores
    farthest = _farthest(squares, squares, centred)
    return (_Moments(shares @ squares, mean, score_mean, _gram(scores, shares)), farthest), None


def _gram(scores: Float[Array, "rows rank"], shares: Float[Array, " rows"]) -> Array:
    """The weighted sum of outer products. BLAS computes only half of an array's own square."""
    xp = namespace(scores)
    if xp is np and shares.min() == shares.max() and np.isfinite(gram := scores.T @ scores).all():
        return shares[0] * gram
    scores = scores * xp.sqrt(shares)[:, None]
    return scores.T @ scores


def _observe_image(
    frame: Frame, batch: TrainingBatch, memory: None
) -> tuple[tuple[_Moments, Leaders], None]:
    rows, shares = batch.rows, batch.shares
    centred, scores, squares = _scored(frame, rows, shares)
    # A column of ones gets the mean from the same product.
    padded = namespace(rows).pad(scores, ((0, 0), (0, 1)), constant_values=1)
    products = ((shares[:, None] * padded).T @ centred).T
    sums = _Moments(shares @ squares, products[:, -1], shares @ scores, image=products[:, :-1])
    off_basis = shares * (squares * (1 - 64 * epsilon(rows)) - _squares(scores))
    return (sums, _farthest(squares, off_basis, centred)), None


def _observe_remainders(
    frame: Frame, batch: TrainingBatch, memory: None
) -> tuple[tuple[_Moments, Leaders], None]:
    rows, shares = batch.rows, batch.shares
    assert frame.basis is not None
    centred, scores, squares = _scored(frame, rows, shares)
    remainders = centred - scores @ frame.basis.T
    off_basis = shares * _squares(remainders)
    weighted = shares[:, None] * scores
    sums = _Moments(
        shares @ squares,
        shares @ centred,
        shares @ scores,
        gram=scores.T @ weighted,
        image=remainders.T @ weighted,
        remainder=off_basis.sum(),
    )
    return (sums, _farthest(squares, off_basis, remainders)), None
