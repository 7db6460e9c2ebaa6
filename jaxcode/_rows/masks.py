"""Which entries of the rows were observed, and how much each counts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcode._core import namespace
from jaxcode._rows.arrays import Contents, Stored, as_array, contents_of, row_width, same_shape
from jaxcode._rows.labels import places_of, series_labels
from jaxcode._rows.shards import Shards
from jaxcode._rows.source import storage
from jaxcode._rows.stream import Stream, in_order_of, is_stream


def mask_beside(mask: Any, data: Contents) -> Stored | None:
    """The user's mask and the data's own gaps as one, with its columns in the order of the data's.

    A mask that has labels is matched by them. One that has none is laid out as the data was given.
    """
    if mask is None:
        return data.seen
    source = storage(data.values)
    if not source.random_access and is_stream(mask, "mask", source.row_shape):
        return _in_batches(mask, data)
    if callable(mask) or isinstance(mask, Iterator):
        raise ValueError("mask may be a source of batches only if the data is one too")
    if isinstance(mask, Shards):
        return _in_shards(mask, data)
    if (labels := series_labels(mask, "mask") if source.row_shape else None) is not None:
        places = places_of(data.columns, labels, "mask")
        array = as_array(mask, "mask")[slice(None) if places is None else places]
    else:
        found = contents_of(
            in_order_of(mask, "mask", data.values, data.index), "mask", data.columns
        )
        if found.seen is not None:
            raise ValueError("mask has gaps of its own; fill them, with False for unobserved")
        array, labels = found.values, found.columns
    if not set(data.columns or ()) & set(labels or ()):
        array = _following(array, data)
    array = as_mask(array, source.own_count, source.row_shape)
    return array if data.seen is None else array * data.seen


def _following(array: Any, data: Contents) -> Any:
    """A mask with no labels, with the columns picked that were picked of the data."""
    if array.shape[-1:] in ((), (1,)):
        return array
    if isinstance(data.values, Stream):
        data.values.fixed_columns = "mask"
    places = _places_in(array.shape[-1], data)
    return array if places is None else array[..., places]


def _places_in(width: int, data: Contents) -> np.ndarray | None:
    """Where the data's columns are in a mask of this width that has no labels."""
    if data.places is None or width == data.width:
        return data.places
    if (np.diff(data.places) < 0).any():
        raise ValueError(
            f"mask has no labels, so it must have all {data.width} columns of the data, in the "
            f"same order, but it has {width}"
        )
    return None


def _in_batches(mask: Any, data: Contents) -> Stream:
    stream = Stream(mask, "mask", data.columns)
    if stream.head.columns is None:
        data.values.fixed_columns = "mask"
        if (places := _places_in(stream.row_shape[-1], data)) is not None:
            stream.pick(places)
    _require_alike(stream, data)
    return stream


def _in_shards(mask: Shards, data: Contents) -> Stored:
    rows = data.values
    is_cut_alike = isinstance(rows, Shards) and rows.layout == mask.layout
    if not (is_cut_alike and np.array_equal(rows.counts, mask.counts)):
        raise ValueError("mask must be an array, or be sharded exactly as the data is")
    found = mask.contents("mask", data.columns)
    mask = found.values
    if found.columns is None and (places := _places_in(row_width(mask), data)) is not None:
        mask = mask.picked(places)
    _require_alike(mask, data)
    require_weights(mask)
    return mask if data.seen is None else mask.on_host().reshape(data.seen.shape) * data.seen


def _require_alike(mask: Stored, data: Contents) -> None:
    shapes = storage(mask).row_shape, storage(data.values).row_shape
    if not same_shape(*shapes):
        raise ValueError(
            f"the rows of mask have shape {shapes[0]}, but the data's have {shapes[1]}"
        )


def require_weights(mask: Stored, first: int = 0) -> None:
    """Raise unless all of a mask's entries are finite and not negative."""
    if mask.dtype == bool:
        return
    with storage(mask).together():
        for start, block in storage(mask).blocks():
            part = block.reshape(len(block), row_width(mask))
            if not (fine := ((part >= 0) & (part < np.inf)).all(1)).all():
                bad = first + start + np.argmin(fine)
                raise ValueError(f"mask must be finite and not negative; row {bad} is not")


def as_mask(array: Any, count: int | None, shape: tuple[int, ...]) -> Any:
    """A mask with an entry for each entry of `count` rows, or with one row that serves for all.

    `count` is None if it is not known yet.
    """
    given = array.shape
    if array.ndim <= len(shape) and same_shape(array.shape, shape):
        array = array.reshape(1, *shape)
    elif array.ndim > 1 and same_shape(array.shape[1:], shape):
        array = array.reshape(array.shape[0], *shape)
    array = array.reshape((1,) * (len(shape) + 1 - array.ndim) + array.shape)
    wanted = (array.shape[0] if count is None or array.shape[0] == 1 else count, *shape)
    if array.ndim != len(wanted) or any(a not in (1, b) for a, b in zip(array.shape, wanted)):  # noqa: B905
        raise ValueError(
            f"mask must have the data's shape {(count or 'rows', *shape)}, or broadcast to it, "
            f"but has shape {given}{_missing_axis(given, count, shape)}"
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
