"""Regularising a learner that has a mask: each gap takes the value that a normal model expects.

Fitted to the observed entries alone, a long code can match any row, and then says nothing of its
gaps. The model is probabilistic PCA. Where it fits the rows exactly, so do its values.
"""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Int

from jaxcode._learning.alternating.least_squares import masks_fit
from jaxcode._learning.code_law import calibrated
from jaxcode._learning.result import Fit, fit_of
from jaxcode._learning.subspace import probabilistic_pca
from jaxcode._learning.units import Units
from jaxcode._rows import Rows, masks_of, rewritten, spooled, stored
from jaxcode._scheme import is_linear
from jaxcode.losses import Loss
from jaxcode.sets import Set
from jaxcode.sets._set import structure

_TOLERANCE = 2e-3
_MOST_ROUNDS = 50
_DETERMINED = 8  # With so many observed entries for each of a code's, a prior has little to add.
_THIN = 0.25  # But it has, if this share of the rows or of the columns have fewer.
_WIDEST = 128  # Calibrating a longer code would cost more than learning it.
_RANK = 32  # The model's, unless the code is longer or the row shorter.


def learn_regularised(
    data: Rows,
    k: int,
    learn: Callable[[Rows], Fit],
    domain: Set | None = None,
    loss: Loss | None = None,
) -> Fit:
    """Learn codes of length k from rows whose gaps are filled, if many rows or columns are thin.

    The new values are kept within a `domain` that is a box; with any other, none are filled in.
    """
    if data.mask is None:
        return learn(data)
    fit = _with_gaps_filled(data, k, learn, domain, loss)
    if not (is_linear(fit.scheme) and fit.scheme.codebook.convex and k <= _WIDEST):
        return fit
    return fit.replace(scheme=fit.scheme.replace(prior=calibrated(fit.scheme, data)))


def _with_gaps_filled(
    data: Rows,
    k: int,
    learn: Callable[[Rows], Fit],
    domain: Set | None,
    loss: Loss | None,
) -> Fit:
    if domain is not None and not structure(domain).is_box:
        return learn(data)
    rank = min(max(k, _RANK), data.width - 1, data.count - 1)
    if rank < 1 or not masks_fit(data, rank + 1):
        return learn(data)
    seen = masks_of(data).each(lambda mask: (mask > 0).sum(1))
    if seen.min() == data.width or _is_determined(data, seen, k):
        return learn(data)
    data = spooled(data)
    assert data.mask is not None
    units = Units(data, False, loss)
    scales = 1.0 if units.scales is None else units.scales
    limits = (-np.inf, np.inf) if domain is None else jax.device_get(structure(domain)[:2])
    sample = probabilistic_pca.training_sample(units.rows, rank)
    model = probabilistic_pca.levelled(
        probabilistic_pca.grown(sample, rank), sample, _TOLERANCE, _MOST_ROUNDS
    )

    def completed(rows: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        assert mask is not None
        return np.where(
            mask > 0, rows, np.clip(model.expected(rows * scales, mask) / scales, *limits)
        )

    rows = stored(rewritten(data, completed), fits=data.source.in_memory).values
    weights = None
    if masks_of(data).each(lambda mask: ((mask != 0) & (mask != 1)).any(1)).any():
        usual = data.shares @ masks_of(data).each(lambda mask: mask.sum(1)) / (data.shares @ seen)
        weights = rewritten(masks_of(data), lambda mask, _: np.where(mask > 0, mask, usual)).values
    fit = learn(data.holding(rows, mask=weights))
    scheme = fit.scheme
    if (prior := scheme.prior) is not None:  # The values that were filled in had no noise.
        scheme = scheme.replace(prior=prior.replace(noise=prior.noise + model.unexplained))
    return fit_of(scheme, data, fit.history, fit.converged)


def _is_determined(data: Rows, seen: Int[np.ndarray, " rows"], k: int) -> bool:
    """Whether most rows have enough entries for their code, and most columns for their weights."""
    enough = _DETERMINED * k
    if data.shares @ (seen < enough) >= _THIN:
        return False
    shares = np.zeros(data.width)
    for start, block in data.blocks():
        observed = True if block.mask is None else block.mask.reshape(len(block), -1) > 0
        row_shares = data.shares[start : start + len(block)]
        shares += row_shares @ np.broadcast_to(observed, (len(block), data.width))
    return bool(np.mean(data.count * data.source.total(shares) < enough) < _THIN)
