"""Which entries of the rows were observed, and how much each counts."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._core import namespace, warn
from jaxcode._rows.alignment import aligned
from jaxcode._rows.frames import column_names, in_columns, is_frame, nulls
from jaxcode._rows.inputs import (
    Data,
    Rows,
    as_array,
    row_shape,
    row_width,
    same_shape,
    working_type,
)
from jaxcode._rows.shards import Shards, sharded_array
from jaxcode._rows.source import Source, is_array, storage
from jaxcode._rows.stream import Stream, is_stream


def with_gaps(
    data: Any, mask: Any, columns: tuple[str, ...] | None, name: str = "data", *, nan: bool = False
) -> tuple[Any, Any]:
    """The data's values, and a mask that also hides a frame's nulls or an array's masked entries.

    `nan` says whether NaN in a frame is a gap too. Data with no gaps is only put in order.
    """
    data = in_columns(data, columns, name)
    mask = in_columns(mask, columns or column_names(data), "mask")
    if is_frame(data):
        values, gaps = as_array(data, name), nulls(data, nan=nan)
    elif isinstance(data, np.ma.MaskedArray) and data.ndim:
        values, gaps = data.data, np.ma.getmaskarray(data)
    else:
        return data, mask
    if not gaps.any():
        return values, mask
    return values, ~gaps if mask is None else ~gaps * as_mask(mask, len(gaps), gaps.shape[1:])


def mask_for(mask: Data, rows: Rows) -> Rows:
    """A checked mask for these rows. Batches and shards may have one in their own form."""
    source = storage(rows)
    if not source.random_access and is_stream(mask, "mask", source.row_shape):
        mask = _MaskStream(mask, "mask")
    if callable(mask) or isinstance(mask, Iterator):
        raise ValueError("mask may be a source of batches only if the data is one too")
    if not isinstance(mask, Source):
        return as_mask(mask, source.own_count, source.row_shape)  # type: ignore[arg-type]
    if mask.axes != source.axes or (mask.axes and not _is_cut_alike(mask, rows)):
        raise ValueError("mask must be an array, or be sharded exactly as the data is")
    if not same_shape(mask.row_shape, source.row_shape):
        raise ValueError(
            f"the rows of mask have shape {mask.row_shape}, but the data's have {source.row_shape}"
        )
    if mask.axes:
        require_weights(mask)
    return mask


class _MaskStream(Stream):
    """Batches of a mask, which are checked as they are read."""

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start, block in super().blocks():
            require_weights(block, start)
            yield start, block


def _is_cut_alike(first: Any, second: Any) -> bool:
    return first.layout == second.layout and np.array_equal(first.counts, second.counts)


def require_weights(mask: Rows, first: int = 0) -> None:
    """Raise unless all of a mask's entries are finite and not negative."""
    if mask.dtype == bool:
        return
    with storage(mask).together():
        for start, block in storage(mask).blocks():
            part = block.reshape(len(block), row_width(mask))
            if not (fine := ((part >= 0) & (part < np.inf)).all(1)).all():
                bad = first + start + np.argmin(fine)
                raise ValueError(f"mask must be finite and not negative; row {bad} is not")


def as_mask(mask: ArrayLike, count: int | None, shape: tuple[int, ...]) -> Rows:
    """A mask with an entry for each entry of `count` rows, or with one row that serves for all.

    `count` is None if it is not known yet.
    """
    array = as_array(mask, "mask")
    if array.ndim <= len(shape) and same_shape(array.shape, shape):
        array = array.reshape(1, *shape)
    elif array.ndim > 1 and same_shape(array.shape[1:], shape):
        array = array.reshape(array.shape[0], *shape)
    array = array.reshape((1,) * (len(shape) + 1 - array.ndim) + array.shape)
    wanted = (array.shape[0] if count is None or array.shape[0] == 1 else count, *shape)
    if array.ndim != len(wanted) or any(a not in (1, b) for a, b in zip(array.shape, wanted)):  # noqa: B905
        raise ValueError(
            f"mask must have the data's shape {(count or 'rows', *shape)}, or broadcast to it, "
            f"but has shape {np.shape(mask)}{_missing_axis(np.shape(mask), count, shape)}"
        )
    if isinstance(array, np.ndarray):
        require_weights(array)
    return array if array.shape == wanted else namespace(array).broadcast_to(array, wanted)


def _missing_axis(given: tuple[int, ...], count: int | None, shape: tuple[int, ...]) -> str:
    """Advice for a mask that would fit but for one axis of the rows, if it is such a mask."""
    for axis in reversed(range(len(shape))):
        rest = shape[:axis] + shape[axis + 1 :]
        per_row = given[1:] == rest and (count is None or given[0] in (1, count))
        if given and (given == rest or per_row):
            back = axis - len(shape)
            mended = "mask[..., None]" if back == -1 else f"numpy.expand_dims(mask, {back})"
            is_channel = len(shape) > 1 and shape[axis] == min(shape)
            lacks = "the channel axis" if is_channel else "an axis"
            return f"; it lacks {lacks}, of length {shape[axis]}, so pass {mended}"
    return ""


def filled(
    rows: Rows, mask: Rows, shares: Float[np.ndarray, " rows"], columns: tuple[str, ...] | None
) -> Rows:
    """Rows with each unobserved entry replaced by its column's mean, for a first guess at them."""
    if isinstance(rows, Shards):
        means = _observed_means(rows, mask, shares, columns).astype(working_type(rows))
        return rows.holding(
            rows.layout.apply(_fill_part, means, rows.array, sharded_array(mask))[1]
        )
    rows = np.asarray(rows) if is_array(rows) else rows
    return Filled(rows, mask, _observed_means(rows, mask, shares, columns))


def _observed_means(
    rows: Rows, mask: Rows, shares: np.ndarray, columns: tuple[str, ...] | None
) -> Float[np.ndarray, "..."]:
    source = storage(rows)
    totals = np.zeros((2, *source.row_shape))
    for start, block, seen in aligned(source.blocks(), [mask]):
        own = shares[start : start + len(block)]
        with np.errstate(all="ignore"):
            block = np.where(seen > 0, block.astype(working_type(rows), copy=False), 0)
            totals[0] += np.einsum("n,n...,n...->...", own, seen, block)
        totals[1] += np.einsum("n,n...->...", own, seen)
    sums, masses = source.total(totals)
    if not masses.any():
        raise ValueError("mask leaves no entry observed")
    if len(unseen := np.flatnonzero(masses == 0)):
        first = int(unseen[0]) if columns is None else columns[unseen[0]]
        warn(
            f"column {first!r} of data has no observed entry, so nothing can be learned of it, and "
            f"it starts from the mean of all entries; that holds for {len(unseen)} of the columns"
        )
    sums = np.where(np.isfinite(sums), sums, 0)
    return np.where(masses > 0, sums, sums.sum()) / np.where(masses > 0, masses, masses.sum())


def _fill_part(means: Array, rows: Array, mask: Array) -> tuple[None, Array]:
    return None, jnp.where(mask.reshape(rows.shape) > 0, rows.astype(means.dtype), means[None])


class Filled(Source):
    """An array or batches, whose gaps are filled as they are read."""

    def __init__(self, rows: Rows, mask: Rows, means: Float[np.ndarray, "..."]) -> None:
        self._rows, self._mask, self._means = rows, mask, means
        self.row_shape = row_shape(rows)
        self.dtype = working_type(rows)
        self.random_access = storage(rows).random_access
        self.lasting = storage(rows).lasting

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        return self._fill(self._rows[which], self._mask[which])

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start, block, seen in aligned(storage(self._rows).blocks(), [self._mask]):
            yield start, self._fill(block, seen)

    def _fill(self, rows: Rows, mask: Rows) -> np.ndarray:
        with np.errstate(over="ignore"):
            rows = rows.astype(self.dtype, copy=False)
        return np.where(mask.reshape(rows.shape) > 0, rows, self._means.astype(self.dtype))
