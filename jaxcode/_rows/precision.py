"""Refusals of rows that the working type cannot hold: too fine, too small or too large."""

import numpy as np
from jaxtyping import Float

from jaxcode._rows.arrays import Stored
from jaxcode._rows.origin import Glimpse, Origin, medians
from jaxcode._rows.source import storage

_NOTICEABLE = 0.01  # The share of an error, or of a variance, from which rounding spoils it.
# Shares of the rows' variance: the noise that float32 leaves even with no offset, and an error
# that counts as an exact fit.
UNAVOIDABLE = 1e-13
_EXACT = 1e-8
_MERGED = 0.1  # A share of distinct values that chance would not make equal.
_ROUNDINGS = 16  # Values within so many of float64's are not distinct.
_ARITHMETIC = 8  # The roundings by which a reconstruction in float32 may be off.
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


def are_merged(rows: Float[np.ndarray, "few d"]) -> bool:
    """Whether the cast makes many of some column's distinct values equal."""
    with np.errstate(all="ignore"):
        ordered = np.sort(rows.T, 1)
        are_apart = np.diff(ordered) > _ROUNDINGS * np.finfo(float).eps * np.abs(ordered[:, 1:])
        merged = are_apart & (np.diff(ordered.astype(np.float32)) == 0)
    return bool((merged.sum(1) > _MERGED * are_apart.sum(1)).any())


def require_resolved(
    noise: float, risk: float, variances: Float[np.ndarray, " d"], *, merges: bool
) -> None:
    """Raise if the mean square by which the cast moves the rows is a noticeable part of the risk.

    An exact fit passes, unless the noise could bury a column, or the cast `merges` values.
    """
    total = variances.sum()
    weakest = np.min(variances[variances > 0], initial=np.inf)
    buries = noise > max(_NOTICEABLE * weakest, UNAVOIDABLE * total)
    if total > 0 and (merges or buries or noise > _EXACT * total) and noise > _NOTICEABLE * risk:
        raise ValueError(
            f"float32 cannot hold these rows: rounding alone moves them by a mean square of "
            f"{noise:.3g}, which would show in their errors, and no one origin mends that "
            f"here. Subtract their offset, mark placeholders such as 0 as gaps, or {_REMEDY}"
        )


def require_cast_harmless(
    few: Glimpse, origin: Origin | None, scales: Float[np.ndarray, " d"] | None, risk: float
) -> None:
    """`require_resolved`, for rows that were cast less this origin, and then scaled."""
    rows = few.rows if origin is None else few.rows - origin[few.columns]
    factors = 1 if scales is None else scales[few.columns]
    with np.errstate(all="ignore"):
        noise = float(np.nansum((factors * (rows - rows.astype(np.float32))) ** 2)) / len(rows)
        size = float(np.nansum((factors * rows) ** 2)) / len(rows)
    # So much of the risk may come from the learner's own rounding, which must not hide the cast's.
    risk = max(risk - size * (_ARITHMETIC * float(np.finfo(np.float32).eps)) ** 2, 0)
    if noise > _NOTICEABLE * risk:
        require_resolved(noise, risk, variances(factors * rows), merges=are_merged(rows))


def require_no_underflow(rows: Stored, errors: Float[np.ndarray, " rows"]) -> None:
    """Raise if all the errors are near 0 only because the rows are too small to be squared."""
    limits = np.finfo(errors.dtype)
    least = float(limits.tiny / limits.eps)
    if not len(errors) or not np.max(errors) < least:
        return
    largest = 0.0
    for _, block in storage(rows).blocks():
        ends = np.nanmin(block, initial=0), np.nanmax(block, initial=0)
        if (largest := max(largest, *(abs(float(end)) for end in ends))) >= least**0.5:
            return
    if largest > 0:
        remedy = f", or {_REMEDY}" * (errors.dtype == np.float32)
        raise ValueError(
            f"no entry of the rows is above {largest:.3g}, so their squared errors underflow "
            f"{errors.dtype}. Rescale them{remedy}"
        )


def overflow_message(dtype: np.dtype) -> str:
    """Why rows that are too large to be squared cannot be learned from."""
    remedy = f", or {_REMEDY}" * (dtype == np.float32)
    return f"the squared distances between rows overflow {dtype}; rescale them{remedy}"
