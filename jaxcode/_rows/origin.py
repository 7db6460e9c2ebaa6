"""The origin: a row to subtract in float64, where the cast to float32 would blur the rows."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jaxcode._rows.arrays import Stored, row_width
from jaxcode._rows.source import storage

Origin: TypeAlias = Float[np.ndarray, " d"]

GLIMPSE = 256  # Rows from which an offset is judged.
_FAR = 256  # A column this many deviations from 0 loses eight of float32's 24 bits.


class Glimpse(NamedTuple):
    """A few flat rows in float64, with NaN for a gap. Of sparse rows, only the fullest columns."""

    rows: Float[np.ndarray, "few some"]
    columns: Int[np.ndarray, " some"]
    width: int

    @classmethod
    def of(cls, values: Stored, mask: Stored | None = None, shares: Any = None) -> "Glimpse":
        width = row_width(values)
        if mask is not None or (matrix := storage(values).matrix) is None:
            return cls(glimpse(values, mask, shares), np.arange(width), width)
        few = matrix[_evenly_spaced(len(values), shares)]
        stored = np.bincount(few.indices, minlength=width)
        # Those that are mostly stored, and one more, by which to judge a constant one.
        columns = np.argsort(-stored)[: np.count_nonzero(2 * stored >= few.shape[0]) + 1]
        return cls(few[:, columns].toarray().astype(float), columns, width)

    def origin(self) -> Origin | None:
        """`far_origin`, for all the columns."""
        found = far_origin(self.rows)
        return None if found is None else np.bincount(self.columns, found, self.width)


def _evenly_spaced(count: int, shares: Any) -> slice | Int[np.ndarray, " few"]:
    if shares is None or np.all(shares):
        return slice(None, None, -(-count // GLIMPSE))
    counted = np.flatnonzero(shares)
    return counted[:: max(1, -(-len(counted) // GLIMPSE))]


def glimpse(
    values: Stored, mask: Stored | None = None, shares: Any = None
) -> Float[np.ndarray, "few d"]:
    """A few flat rows that have a share, evenly spaced, in float64. Unobserved entries are NaN."""
    which = _evenly_spaced(len(values), shares)
    few = storage(values)[which].reshape(-1, row_width(values)).astype(np.float64)
    if mask is None:
        return few
    weights = storage(mask)[which if len(mask) > 1 else slice(None)]
    return np.where(weights.reshape(len(weights), few.shape[1]) > 0, few, np.nan)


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
    column is judged by the largest deviation of any other; if all are constant, by whether float32
    holds it.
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
        is_far &= largest.any() | (middle != middle.astype(np.float32))
    return np.where(is_far, middle, 0) if is_far.any() else None


def in_two_parts(origin: Origin, dtype: np.dtype) -> Float[np.ndarray, "2 d"]:
    """The nearest row of this type, and what that leaves, for a device that has no wider type."""
    high = origin.astype(dtype)
    return np.stack([high, origin - high]).astype(dtype)
