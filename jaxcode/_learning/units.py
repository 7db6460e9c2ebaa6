"""Column weights in training: learn from rescaled rows, and answer in the user's units."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._learning.progress import Callback
from jaxcode._learning.result import MEASURED_AT_ONCE, Fit, fit_of
from jaxcode._rows import (
    Sparse,
    TrainingSet,
    aligned,
    as_rows,
    blocks,
    in_columns,
    is_narrowed,
    require_nonnegative,
    rewritten,
    row_width,
    storage,
    with_entries,
)
from jaxcode._scheme import Scheme, is_linear
from jaxcode.decoders import Linear
from jaxcode.losses import Loss, Squared
from jaxcode.losses._loss import column_weights, family
from jaxcode.losses._standard import as_loss

_CONSTANT = 4  # A spread of so few roundings of the mean is none.


class Units:
    """With no weights, it changes nothing.

    Attributes:
        rows: those to learn from.
        loss: the one to learn by, which has no weights.
        scales: what each column was multiplied by, or None.
    """

    def __init__(
        self, data: TrainingSet, standardize: bool, loss: Loss | str | None = None
    ) -> None:
        self._given = self.rows = data
        self.loss = weighted_loss(data, standardize, loss)
        self.scales: Float[np.ndarray, " d"] | None = None
        if (weights := column_weights(self.loss)) is None:
            return
        if weights.shape != (data.width,) or not np.min(np.asarray(weights)) > 0:
            raise ValueError(f"to learn, the loss needs {data.width} positive weights")
        assert self.loss is not None
        self._weights = weights
        self.loss = as_loss(self.loss.replace(weights=None))
        self.scales = scales = np.sqrt(np.asarray(weights, float))
        if (matrix := data.matrix) is not None:
            values = (matrix.data * scales[matrix.indices]).astype(data.dtype)
            self.rows = data.holding(Sparse(with_entries(matrix, values)), None)
            return
        data = data if data.mask is None else data.spooled()
        # Wider rows stay wide, so that their offset can still be taken off before the cast.
        dtype = float if is_narrowed(data.rows) else data.dtype
        scaled = rewritten(data.rows, None, lambda rows, _: rows * scales, dtype)
        self.rows = data.holding(scaled, data.mask)

    def atoms(self, init: ArrayLike | None) -> Any:
        """Starting atoms, in the units of `rows`."""
        if init is None or self.scales is None:
            return init
        atoms = np.asarray(as_rows(in_columns(init, self._given.columns, "init"), "init"))
        fits = row_width(atoms) == len(self.scales)
        return atoms.reshape(len(atoms), -1) * self.scales if fits else atoms

    def callback(self, callback: Callback | None) -> Callback | None:
        """The user's, for a learner that works on `rows`."""
        if self.scales is None or not callable(callback):
            return callback
        return lambda now: callback(now.replace(scheme=self._restored(now.scheme)))

    def scaled(self, scheme: Scheme) -> Scheme:
        """A built-in scheme with no domain, in the units of `rows`."""
        return scheme if self.scales is None else _times(scheme, self.scales, loss=self.loss)

    def result(self, fit: Fit, **changes: Any) -> Fit:
        """What was learned from `rows`, in the user's units, and with these changes."""
        if self.scales is None:
            return fit
        scheme = self._restored(fit.scheme, **changes)
        return fit_of(scheme, self._given, fit.history, fit.converged, at_once=MEASURED_AT_ONCE)

    def _restored(self, scheme: Scheme, **changes: Any) -> Scheme:
        assert self.scales is not None
        loss = (scheme.loss or Squared()).replace(weights=self._weights)
        return _times(scheme, 1 / self.scales, **{"loss": loss, "domain": None} | changes)


def weighted_loss(data: TrainingSet, standardize: bool, loss: Loss | str | None) -> Loss | None:
    """The loss, checked against the rows, and if asked weighted by their columns' spread."""
    loss = as_loss(loss)
    if loss is not None and loss.nonnegative:
        require_nonnegative(data.rows, data.mask, f"the {type(loss).__name__} loss")
    if not standardize:
        return loss
    if family(loss) not in ("squared", "huber") or column_weights(loss) is not None:
        raise ValueError(f"standardize sets the weights of Squared or Huber, and cannot for {loss}")
    mean, variance = column_moments(data)
    constant = variance <= (_CONSTANT * np.finfo(float).eps * mean) ** 2
    with np.errstate(all="ignore"):
        weights = (1 / np.where(constant, 1, variance)).astype(data.dtype)
    if not (fine := (weights >= np.finfo(data.dtype).tiny) & np.isfinite(weights)).all():
        column = int(np.argmin(fine)) if data.columns is None else data.columns[np.argmin(fine)]
        raise ValueError(f"the variance of column {column!r} is past {data.dtype}; rescale it")
    return (loss or Squared()).replace(weights=weights)


def column_moments(data: TrainingSet) -> tuple[Float[np.ndarray, " d"], Float[np.ndarray, " d"]]:
    """Each column's mean and variance over its observed entries, in float64."""
    if (matrix := data.matrix) is not None:
        shares = np.repeat(data.shares, np.diff(matrix.indptr))
        mean = np.bincount(matrix.indices, shares * matrix.data, data.width)
        gaps = matrix.data - mean[matrix.indices]
        zeros = 1 - np.bincount(matrix.indices, shares, data.width)
        zeros = np.where(zeros > len(data.rows) * np.finfo(float).eps, zeros, 0)
        return mean, np.bincount(matrix.indices, shares * gaps**2, data.width) + zeros * mean**2
    origin = np.asarray(data.rows[np.argmax(data.shares, keepdims=True)], float).reshape(-1)
    sums = np.zeros((3, data.width))
    for start, block, seen in aligned(blocks(data.rows), [data.mask]):
        shares = data.shares[start : start + len(block), None]
        weights = shares if seen is None else shares * seen.reshape(len(block), -1)
        gaps = np.where(weights > 0, block.reshape(len(block), -1) - origin, 0)
        sums[0] += weights.sum(0)
        sums[1:] += (weights * gaps).sum(0), (weights * gaps**2).sum(0)
    masses, *powers = storage(data.rows).total(sums)
    first, second = powers / np.where(masses > 0, masses, 1)
    return origin + first, np.maximum(second - first**2, 0)


def _times(scheme: Scheme, factors: Float[np.ndarray, " d"], **changes: Any) -> Scheme:
    """A linear scheme or `autodecoder`'s, with each output multiplied by its factor."""

    def times(array: Any) -> Any:
        return None if array is None else (np.asarray(array) * factors).astype(array.dtype)

    decoder: Any = scheme.decoder
    if is_linear(scheme):
        (layer,) = decoder.as_layers()
        linear = Linear(times(layer.kernel), times(layer.bias))
        return scheme.replace(decoder=decoder.with_layers(linear.as_layers()), **changes)
    units = Linear(times(decoder.scale)[None], times(decoder.shift))
    return scheme.replace(
        decoder=decoder.replace(scale=units.weight[0], shift=units.bias), **changes
    )
