"""Whether a bound says more than predicting the mean would, and how many rows would mend it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import rel_entr

from jaxcode._core import squared_error
from jaxcode._encoding import encode
from jaxcode._origin import can_move, uncentred
from jaxcode._rows import Rows, is_narrowed
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.losses._standard import outputs_for
from jaxcode.sets import Basis


def one_point(
    point: Float[np.ndarray, " d"], like: Scheme, dtype: np.dtype, *, exact: bool
) -> Scheme:
    """The scheme that answers `point` to every row, measured as `like` is.

    If `exact`, it keeps the point as its origin, where the loss allows that.
    """
    decoder = Linear(outputs_for(like.loss, point)[None].astype(dtype))
    scheme = Scheme(Basis(1), decoder, row_shape=like.decoded_shape or None, loss=like.loss)
    if not (exact and can_move(scheme)):
        return scheme
    return uncentred(scheme.replace(decoder=Linear(np.zeros((1, len(point)), dtype))), point)


class Baseline:
    """The errors of predicting a mean: that of the first rows that it is shown."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        self._mean: Float[np.ndarray, " d"] | None = None

    def errors(
        self,
        rows: Rows,
        weights: Float[np.ndarray, " rows"] | None = None,
    ) -> Float[np.ndarray, " rows"]:
        if self._mean is None:
            weights = np.ones(len(rows)) if weights is None else weights
            totals = sum(
                _totals(block, seen, weights[start : start + len(block)])
                for start, block, seen in _flat_blocks(rows)
            )
            sums, masses = np.asarray(totals)
            self._mean = sums / np.where(masses > 0, masses, 1)
        if self._scheme.loss is not None:
            mean = one_point(self._mean, self._scheme, rows.dtype, exact=is_narrowed(rows.values))
            return np.asarray(encode(mean, rows.carrying(context=None)).errors, float)
        flat = _flat_blocks(rows)
        return np.concatenate([squared_error(block - self._mean, seen) for _, block, seen in flat])


def _flat_blocks(rows: Rows) -> Iterator[tuple[int, Any, Any]]:
    for start, part in rows.blocks():
        block, seen = part.values, part.mask
        flat = block.reshape(len(block), -1).astype(float)
        yield start, flat, None if seen is None else np.asarray(seen, float).reshape(flat.shape)


def _totals(
    block: Float[np.ndarray, "rows d"], seen: Any, weights: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, "2 d"]:
    if seen is None:
        return np.stack([weights @ block, np.full(block.shape[1], weights.sum())])
    return np.stack([weights @ (seen * np.where(seen > 0, block, 0)), weights @ seen])


def rows_by_entropy(
    target: float, *, empirical: float, upper: float, worst: float, count: int, least: float
) -> int | None:
    """About how many rows would bring a betting bound to `target`, at the same measured error.

    Such a bound is near the u at which count * kl(empirical / worst, u / worst) is some number of
    nats. That number is read off the present bound, and is at least `least`.
    """
    if not empirical < target < upper:
        return None

    def divergence(bound: float) -> float:
        measured, true = empirical / worst, bound / worst
        return float(rel_entr(measured, true) + rel_entr(1 - measured, 1 - true))

    nats = max(least, count * divergence(upper)) if upper < worst else least
    return _in_two_digits(max(count + 1, nats / max(divergence(target), 1e-30)))


def rows_by_square_root(target: float, *, empirical: float, upper: float, count: int) -> int | None:
    """The same for a bound whose distance from the measured error falls like 1 / sqrt(rows)."""
    if not empirical < target < upper:
        return None
    return _in_two_digits(count * ((upper - empirical) / (target - empirical)) ** 2)


def _in_two_digits(count: float) -> int:
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return math.ceil(count / unit) * unit
