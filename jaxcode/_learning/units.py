"""The coordinates in which a learner works, and the way back to the user's own.

Rows that lie far from 0 lose their origin, if the learner does not depend on it. Column weights
then rescale them, so that the learner sees a loss with none.
"""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from jaxcode._learning.progress import Callback, Progress
from jaxcode._learning.result import Fit, fit_of, is_clear_of_rounding
from jaxcode._origin import uncentred
from jaxcode._rows import (
    Rows,
    less,
    read,
    require_cast_harmless,
    require_finite,
    sample_hashes,
    stored,
    times,
)
from jaxcode._scheme import Scheme, is_linear, trained_on
from jaxcode.decoders import Linear
from jaxcode.decoders._decoder import offset_fields
from jaxcode.losses import Loss, Squared
from jaxcode.losses._loss import column_weights, family, loss_in_columns
from jaxcode.losses._standard import as_loss, require_defined
from jaxcode.sets import Box, Set
from jaxcode.sets._domain import centred_domain
from jaxcode.sets._set import structure

_CONSTANT = 2  # A deviation of so few of a column's own roundings is none.
_NEGLIGIBLE = 1e-9  # The most that such a column's rounding may add to a standardised error.


class Units:
    """With no origin and no weights, it leaves the rows as they are.

    Attributes:
        rows: those to learn from.
        loss: the one to learn by, which has no weights.
        origin: what was subtracted from each row, or None.
        scales: what each column was then multiplied by, or None.
    """

    def __init__(
        self,
        data: Rows,
        standardize: bool = False,
        loss: Loss | str | None = None,
        *,
        movable: bool = False,
    ) -> None:
        """`movable` says whether moving the rows would only move the learner's result with them."""
        self._given = data
        self.loss = weighted_loss(data, standardize, loss)
        self.origin = data.origin if movable and family(self.loss) in ("squared", "huber") else None
        self._centred = self.rows = less(data, self.origin)
        self.scales: Float[np.ndarray, " d"] | None = None
        if (weights := column_weights(self.loss)) is not None:
            if weights.shape != (data.width,) or not np.min(np.asarray(weights)) > 0:
                raise ValueError(f"to learn, the loss needs {data.width} positive weights")
            assert self.loss is not None
            self._weights = weights
            self.loss = as_loss(self.loss.replace(weights=None))
            self.scales = np.sqrt(np.asarray(weights, float))
            self.rows = times(self.rows, self.scales)
        if self.rows is not data and data.source.in_memory:  # Others are rewritten in each pass.
            self.rows = stored(self.rows, fits=True)

    def atoms(self, init: ArrayLike | None) -> Float[np.ndarray, "given d"]:
        """The user's starting atoms, if any, in the coordinates of `rows`."""
        rows = self.rows
        if init is None:
            return np.zeros((0, rows.width), rows.dtype)
        atoms = Rows.of(init, "init", columns=rows.columns).whole()
        if atoms.width != rows.width:
            raise ValueError(
                f"init must hold atoms of shape {rows.row_shape}, not {atoms.row_shape}"
            )
        require_finite(atoms)
        self._atoms = read(atoms.values, slice(None), float)
        flat = self._atoms - (0 if self.origin is None else self.origin)
        return (flat * (1 if self.scales is None else self.scales)).astype(rows.dtype)

    def domain(self, domain: Set | None) -> Set | None:
        """A box in the coordinates of `rows`. Scales would change the kind of any other domain."""
        domain = centred_domain(domain, self.origin)
        if domain is None or self.scales is None:
            return domain
        if not structure(domain).is_box:
            return None
        return Box(domain.dim, *(np.asarray(end) * self.scales for end in structure(domain)[:2]))

    def callback(self, callback: Callback | None) -> Callback | None:
        """The user's, for a learner that works on `rows`."""
        if self.rows is self._given or not callable(callback):
            return callback

        def tell(now: Progress) -> Any:
            scheme = now.scheme if self.scales is None else self._unscaled(now.scheme)
            return callback(now.replace(scheme=uncentred(scheme, self.origin)))

        return tell

    def scaled(self, scheme: Scheme) -> Scheme:
        """A built-in scheme with no domain, with its outputs multiplied by the scales."""
        return scheme if self.scales is None else _times(scheme, self.scales, loss=self.loss)

    def unscaled(self, fit: Fit, domain: Set | None = None) -> Fit:
        """What was learned from `rows`, with the scales undone, and then with this domain."""
        if self.scales is None:
            return fit
        scheme = self._unscaled(fit.scheme, centred_domain(domain, self.origin))
        same_outputs = domain is None or structure(domain).is_box
        if same_outputs and is_clear_of_rounding(float(fit.risk), self.rows):
            return fit.replace(scheme=scheme)
        return fit_of(scheme, self._centred, fit.history, fit.converged)

    def result(
        self, fit: Fit, domain: Set | None = None, held: Bool[np.ndarray, " k"] | None = None
    ) -> Fit:
        """A fit for the rows as they were given, whose scheme knows them and their columns.

        The domain, and those of `atoms` that were `held`, come back to the last digit.
        """
        fit = self.unscaled(fit, domain)
        given, loss = self._given, fit.scheme.loss
        if given.glimpse and given.dtype == np.float32 and family(loss) in ("squared", "huber"):
            weights = column_weights(loss)
            scales = None if weights is None else np.sqrt(np.asarray(weights, float))
            require_cast_harmless(given.glimpse, self.origin, scales, float(fit.risk))
        scheme = uncentred(fit.scheme, self.origin)
        if self.origin is not None and domain is not None:
            scheme = scheme.replace(domain=domain)
        if self.origin is not None and held is not None and held.any():
            (name,) = offset_fields(scheme.decoder, scheme.codebook)
            getattr(scheme.decoder, name)[held] = self._atoms[held[: len(self._atoms)]]
        if self._given.columns is not None:
            scheme = scheme.replace(columns=self._given.columns)
        return fit.replace(scheme=trained_on(scheme, sample_hashes(self._given)))

    def _unscaled(self, scheme: Scheme, domain: Set | None = None) -> Scheme:
        assert self.scales is not None
        loss = (scheme.loss or Squared()).replace(weights=self._weights)
        return _times(scheme, 1 / self.scales, loss=loss, domain=domain)


def weighted_loss(data: Rows, standardize: bool, loss: Loss | str | None) -> Loss | None:
    """The loss, checked against the rows, and if asked weighted by their columns' spread."""
    loss = loss_in_columns(as_loss(loss), data.columns)
    require_defined(loss, data)
    if not standardize:
        return loss
    if family(loss) not in ("squared", "huber") or column_weights(loss) is not None:
        raise ValueError(f"standardize sets the weights of Squared or Huber, and cannot for {loss}")
    mean, variance = column_moments(data)
    with np.errstate(all="ignore"):
        constant = variance <= (_CONSTANT * data.epsilon * mean) ** 2
        weights = np.where(constant, np.minimum(1, _NEGLIGIBLE / variance), 1 / variance)
        weights = weights.astype(data.dtype)
    if not (fine := (weights >= np.finfo(data.dtype).tiny) & np.isfinite(weights)).all():
        column = int(np.argmin(fine)) if data.columns is None else data.columns[np.argmin(fine)]
        raise ValueError(f"the variance of column {column!r} is past {data.dtype}; rescale it")
    return (loss or Squared()).replace(weights=weights)


def column_moments(data: Rows) -> tuple[Float[np.ndarray, " d"], Float[np.ndarray, " d"]]:
    """Each column's mean and variance over its observed entries, in float64.

    Sums are taken about a row that counts, so that a constant column has a variance of exactly 0.
    """
    row = data.take(np.argmax(data.shares, keepdims=True), dense=False)
    anchor = np.asarray(row.values if row.matrix is None else row.matrix.toarray(), float).ravel()
    sums = np.zeros((3, data.width))
    if (matrix := data.matrix) is not None:
        shares = np.repeat(data.shares, np.diff(matrix.indptr))
        gaps = matrix.data - anchor[matrix.indices]
        sums += [
            np.bincount(matrix.indices, shares * gaps**power, data.width) for power in range(3)
        ]
        has_zeros = np.bincount(matrix.indices, shares > 0, data.width) < data.count
        zeros = np.where(has_zeros, np.maximum(1 - sums[0], 0), 0)
        sums += zeros, -zeros * anchor, zeros * anchor**2
    for start, block in data.blocks() if matrix is None else ():
        shares = data.shares[start : start + len(block), None]
        flat = len(block), data.width
        weights = shares if block.mask is None else shares * block.mask.reshape(flat)
        gaps = block.values.reshape(flat) - anchor
        gaps[np.broadcast_to(weights == 0, flat)] = 0
        weights = np.broadcast_to(weights, flat)
        sums += (
            weights.sum(0),
            np.einsum("nd,nd->d", weights, gaps),
            np.einsum("nd,nd,nd->d", weights, gaps, gaps),
        )
    masses, *powers = data.source.total(sums)
    first, second = powers / masses
    return anchor + first, np.maximum(second - first**2, 0)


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
