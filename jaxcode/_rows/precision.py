"""What the working type loses of rows that are wider than it, or too small for it."""

import warnings

import numpy as np
from jaxtyping import Float

from jaxcode._core import warn
from jaxcode._rows.checks import blocks
from jaxcode._rows.inputs import Rows, row_width, working_type
from jaxcode._rows.source import Source, is_array

NOTICEABLE = 0.01  # The share of an error, or of a variance, from which rounding spoils it.
# Shares of the rows' variance: the noise that float32 leaves even with no offset, and an error
# that counts as an exact fit.
UNAVOIDABLE = 1e-13
_EXACT = 1e-8
_WILD = 100  # A variance above this many median squared deviations comes from a few far rows.
_GLIMPSE = 256  # Rows from which an offset is judged.
_OFFSET = 256  # A column this many deviations from 0 loses eight of float32's 24 bits.
REMEDY = 'pass float64 rows after jax.config.update("jax_enable_x64", True)'


def is_narrowed(rows: Rows) -> bool:
    """Whether casting these rows to the working type can round them."""
    kind = rows.dtype
    return working_type(rows) == np.float32 and (
        kind.itemsize > 4 or (kind.kind in "iu" and kind.itemsize == 4)
    )


def glimpse(rows: Rows, mask: Rows | None = None) -> Float[np.ndarray, "few d"]:
    """A few flat rows of an array, evenly spaced, in float64. Unobserved entries are NaN."""
    few = np.asarray(rows[:: -(-len(rows) // _GLIMPSE)])
    few = few.reshape(-1, row_width(rows)).astype(np.float64)
    return few if mask is None else np.where(glimpse(mask) > 0, few, np.nan)


def offset_of(rows: Rows) -> Float[np.ndarray, " d"] | None:
    """A float32 row to subtract before the cast, if that would keep digits that it would lose.

    Subtracting it makes a copy, so rows that may not fit in memory are given none.
    """
    if isinstance(rows, Source | np.memmap) or not is_narrowed(rows):
        return None
    few = glimpse(rows)
    with np.errstate(all="ignore"):
        middle = np.median(few, 0)
        deviation = np.median(np.abs(few - middle), 0)
        far = (np.abs(middle) > _OFFSET * deviation) & (deviation > 0)
        far &= np.any(few != few.astype(np.float32), 0)
    return np.where(far, middle, 0).astype(np.float32) if far.any() else None


def variances(rows: Float[np.ndarray, "few d"]) -> Float[np.ndarray, " d"]:
    """Each column's variance; but at most a multiple of its median squared deviation.

    So a few far rows do not make the others' rounding seem small.
    """
    with warnings.catch_warnings(action="ignore"):  # Of columns that were never observed.
        rows = np.where(np.isfinite(rows), rows, np.nan)
        whole = np.nanvar(rows, 0)
        typical = np.nanmedian((rows - np.nanmedian(rows, 0)) ** 2, 0)
    return np.nan_to_num(np.where(typical > 0, np.minimum(whole, _WILD * typical), whole))


def is_harmful(noise: float, variances: Float[np.ndarray, " d"]) -> bool:
    """Whether the cast's noise is more than an exact fit may have, or could bury a column."""
    total = variances.sum()
    weakest = np.min(variances[variances > 0], initial=np.inf)
    buries = noise > max(NOTICEABLE * weakest, UNAVOIDABLE * total)
    return bool(total > 0 and (buries or noise > _EXACT * total))


def harmful_noise(rows: Rows, mask: Rows | None) -> float:
    """An estimate of the mean square by which the cast moves the rows, or 0 if it does no harm."""
    if not is_array(rows) or not is_narrowed(rows):
        return 0.0
    few = glimpse(rows, mask)
    with np.errstate(all="ignore"):
        noise = float(np.nansum((few - few.astype(np.float32)) ** 2)) / len(few)
    return noise if 0 < noise < np.inf and is_harmful(noise, variances(few)) else 0.0


def warn_of_cast(noise: float, risk: float) -> None:
    """Warn if the mean square by which the cast moves the rows is a noticeable part of the risk."""
    if noise > NOTICEABLE * risk:
        warn(
            f"float32 cannot hold these rows: rounding alone moves them by a mean square of "
            f"{noise:.3g}, beside a mean error of {risk:.3g}. Subtract their offset, or {REMEDY}",
            RuntimeWarning,
        )


def warn_of_underflow(rows: Rows, errors: Float[np.ndarray, " rows"]) -> None:
    """Warn if all the errors are near 0 only because the rows are too small to be squared."""
    limits = np.finfo(errors.dtype)
    least = float(limits.tiny / limits.eps)
    if not len(errors) or not np.max(errors) < least:
        return
    largest = max(float(np.nanmax(np.abs(np.float64(part)), initial=0)) for _, part in blocks(rows))
    if 0 < largest < least**0.5:
        remedy = f", or {REMEDY}" * (errors.dtype == np.float32)
        warn(
            f"no entry of the rows is above {largest:.3g}, so their squared errors underflow "
            f"{errors.dtype}. Rescale them{remedy}",
            RuntimeWarning,
        )


def overflow_message(dtype: np.dtype) -> str:
    """Why rows that are too large to be squared cannot be learned from."""
    remedy = f", or {REMEDY}" * (dtype == np.float32)
    return f"the squared distances between rows overflow {dtype}; rescale them{remedy}"
