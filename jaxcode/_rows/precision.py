"""Refusals of rows that the working type cannot hold: too fine, too small or too large."""

import numpy as np
from jaxtyping import Float

from jaxcode._rows.arrays import Stored
from jaxcode._rows.origin import medians
from jaxcode._rows.source import storage

_NOTICEABLE = 0.01  # The share of an error, or of a variance, from which rounding spoils it.
# Shares of the rows' variance: the noise that float32 leaves even with no offset, and an error
# that counts as an exact fit.
UNAVOIDABLE = 1e-13
_EXACT = 1e-8
_WILD = 100  # A variance above this many median squared deviations comes from a few far rows.
_REMEDY = 'pass float64 rows after jax.config.update("jax_enable_x64", True)'


def variances(rows: Float[np.ndarray, "few d"]) -> Float[np.ndarray, " d"]:
    """Each column's variance; but at most a multiple of its median squared deviation.

    So a few far rows do not make the others' rounding seem small.
    """
    with np.errstate(all="ignore"):
        gaps = rows - medians(rows)
        typical = medians(gaps**2)
        finite = np.isfinite(gaps)
        counts = np.maximum(finite.sum(0), 1)
        gaps = np.where(finite, gaps, 0)
        whole = np.maximum((gaps**2).sum(0) / counts - (gaps.sum(0) / counts) ** 2, 0)
    return np.nan_to_num(np.where(typical > 0, np.minimum(whole, _WILD * typical), whole))


def require_resolved(noise: float, risk: float, variances: Float[np.ndarray, " d"]) -> None:
    """Raise if the mean square by which the cast moves the rows is a noticeable part of the risk.

    An exact fit passes, unless the noise could bury a column.
    """
    total = variances.sum()
    weakest = np.min(variances[variances > 0], initial=np.inf)
    buries = noise > max(_NOTICEABLE * weakest, UNAVOIDABLE * total)
    if total > 0 and (buries or noise > _EXACT * total) and noise > _NOTICEABLE * risk:
        raise ValueError(
            f"float32 cannot hold these rows: rounding alone moves them by a mean square of "
            f"{noise:.3g}, beside a mean error of {risk:.3g}, and this scheme can take no origin "
            f"out of them. Subtract their offset, or {_REMEDY}"
        )


def require_no_underflow(rows: Stored, errors: Float[np.ndarray, " rows"]) -> None:
    """Raise if all the errors are near 0 only because the rows are too small to be squared."""
    limits = np.finfo(errors.dtype)
    least = float(limits.tiny / limits.eps)
    if not len(errors) or not np.max(errors) < least:
        return
    blocks = storage(rows).blocks()
    largest = max(float(np.nanmax(np.abs(np.float64(part)), initial=0)) for _, part in blocks)
    if 0 < largest < least**0.5:
        remedy = f", or {_REMEDY}" * (errors.dtype == np.float32)
        raise ValueError(
            f"no entry of the rows is above {largest:.3g}, so their squared errors underflow "
            f"{errors.dtype}. Rescale them{remedy}"
        )


def overflow_message(dtype: np.dtype) -> str:
    """Why rows that are too large to be squared cannot be learned from."""
    remedy = f", or {_REMEDY}" * (dtype == np.float32)
    return f"the squared distances between rows overflow {dtype}; rescale them{remedy}"
