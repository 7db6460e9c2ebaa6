"""The origin: a row to subtract in float64, where the cast to float32 would blur the rows."""

from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from jaxcode._rows.arrays import Stored, row_width
from jaxcode._rows.source import storage

Origin: TypeAlias = Float[np.ndarray, " d"]

GLIMPSE = 256  # Rows from which an offset is judged.
_FAR = 256  # A column this many deviations from 0 loses eight of float32's 24 bits.


def glimpse(values: Stored, mask: Stored | None = None) -> Float[np.ndarray, "few d"]:
    """A few flat rows, evenly spaced, in float64. Unobserved entries are NaN."""
    which = slice(None, None, -(-len(values) // GLIMPSE))
    few = storage(values)[which].reshape(-1, row_width(values)).astype(np.float64)
    if mask is None:
        return few
    weights = storage(mask)[which if len(mask) > 1 else slice(None)]
    return np.where(weights.reshape(len(weights), -1) > 0, few, np.nan)


def medians(rows: Float[np.ndarray, "few d"]) -> Float[np.ndarray, " d"]:
    """The upper median of each column's finite entries, or 0 if it has none."""
    finite = np.isfinite(rows)
    counts = finite.sum(0)
    ordered = np.sort(np.where(finite, rows, np.inf).T, 1)
    middle = np.take_along_axis(ordered, counts[:, None] // 2, 1)[:, 0]
    return np.where(counts > 0, middle, 0)


def far_origin(rows: Float[np.ndarray, "few d"]) -> Origin | None:
    """The median of each column that lies far from 0, and 0 for the others; or None, if none does.

    Far is in terms of the column's median deviation, or if that is 0, of its largest. A constant
    column is judged by the largest deviation of any other.
    """
    with np.errstate(all="ignore"):
        middle = medians(rows)
        gaps = np.where(np.isfinite(rows), np.abs(rows - middle), np.nan)
        largest = np.fmax.reduce(gaps, 0, initial=0)
        # The median deviation is under a limit just if most of them are.
        limit = np.abs(middle) / _FAR
        most = np.isfinite(gaps).sum(0) / 2
        is_mostly_equal = (gaps == 0).sum(0) > most
        spread = np.where(largest > 0, largest, largest.max())
        is_far = np.where(is_mostly_equal, spread < limit, (gaps < limit).sum(0) > most)
    return np.where(is_far, middle, 0) if is_far.any() and largest.any() else None


def origin_in(values: Stored, mask: Stored | None = None) -> Origin | None:
    """`far_origin` of a glimpse. Of sparse rows, only the fullest columns are looked at."""
    if mask is not None or (matrix := storage(values).matrix) is None:
        return far_origin(glimpse(values, mask))
    few = matrix[:: -(-len(values) // GLIMPSE)]
    stored = np.bincount(few.indices, minlength=few.shape[1])
    # Those that are mostly stored, and one more, by which to judge a constant one.
    columns = np.argsort(-stored)[: np.count_nonzero(2 * stored >= few.shape[0]) + 1]
    if (found := far_origin(few[:, columns].toarray().astype(float))) is None:
        return None
    return np.bincount(columns, found, few.shape[1])


def in_two_parts(origin: Origin, dtype: np.dtype) -> Float[np.ndarray, "2 d"]:
    """The nearest row of this type, and what that leaves, for a device that has no wider type."""
    high = origin.astype(dtype)
    return np.stack([high, origin - high]).astype(dtype)
