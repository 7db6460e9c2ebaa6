"""What a user passes as rows, and beside them, as checked arrays and sources."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from jaxcode._core import is_traced
from jaxcode._rows.arrays import (
    Contents,
    Stored,
    as_array,
    as_shares,
    contents_of,
    row_shape,
    row_width,
    same_shape,
)
from jaxcode._rows.labels import Labels
from jaxcode._rows.layout import on_host
from jaxcode._rows.numbers import epsilon_of
from jaxcode._rows.shards import Shards
from jaxcode._rows.source import is_array, storage
from jaxcode._rows.sparse import Sparse
from jaxcode._rows.stream import Stream, in_order_of, is_stream


def read_data(
    data: Any, name: str, shape: tuple[int, ...] | None, columns: Labels | None, *, empty: bool
) -> Contents:
    """Rows in any container. `shape` and `columns` are those of a row, if they are known."""
    if isinstance(data, Shards):
        found = data.contents(name, columns)
    elif sparse.issparse(data) and data.shape[0]:
        found = Contents(Sparse(data, name), None, epsilon_of(data.dtype))
    elif is_stream(data, name, shape):
        stream = Stream(data, name, columns)
        found = stream.head._replace(values=stream)
    else:
        found = contents_of(data, name, columns)
    values = found.values
    if is_array(values) and values.ndim == 0:
        raise ValueError(f"{name} must have one row per entry of its first axis, but is a scalar")
    if not empty and storage(values).random_access and values.shape[0] == 0:
        raise ValueError(f"{name} has no rows")
    if shape is not None and is_array(values) and values.shape == (0,):
        return found._replace(values=values.reshape(0, *shape))
    if row_width(values) == 0:
        raise ValueError(f"the rows of {name} have no entries: its shape is {values.shape}")
    return found


def require_shape(
    values: Stored, name: str, shape: tuple[int, ...], like: str | None = None
) -> None:
    """Raise unless the rows match this shape: that of the argument `like`, or else the scheme's."""
    if same_shape(own := row_shape(values), shape):
        return
    hint = _reshaping(values.shape, shape, name) if is_array(values) else ""
    if like is not None:
        raise ValueError(
            f"the rows of {like} have shape {shape}, but those of {name} have shape {own}{hint}"
        )
    raise ValueError(
        f"the rows of {name} have shape {own}, but the scheme's have shape {shape}{hint}"
    )


def _reshaping(given: tuple[int, ...], shape: tuple[int, ...], name: str) -> str:
    """Advice for an array that holds whole rows, but not along one first axis."""
    if math.prod(given) == math.prod(shape):
        return f"; for a single row, pass {name}[None], or in pandas, frame.iloc[[i]]"
    if shape and given[-len(shape) :] == shape:
        return f"; if the last axes hold a row, pass {name}.reshape{(-1, *shape)}"
    return ""


def read_per_row(value: Any, name: str, data: Contents) -> Any:
    """An array with an entry for each of this process's rows."""
    array = as_array(in_order_of(value, name, data.values, data.index), name)
    count = storage(data.values).own_count
    if array.ndim == 0 or count not in (None, array.shape[0]):
        raise ValueError(
            f"{name} must have shape ({'rows' if count is None else count}, ...), one per row, "
            f"not {array.shape}"
        )
    return array


def as_own_shares(weights: Any, name: str, values: Stored) -> Any:
    """This process's weights, scaled so that those of all processes sum to 1."""
    if weights.ndim != 1:
        raise ValueError(f"{name} must have shape ({len(weights)},), not {weights.shape}")
    if is_traced(weights):
        return as_shares(weights, name)
    weights = on_host(weights).astype(np.float64)
    if isinstance(values, Shards):
        return as_shares(values.everyones(weights), name)[values.numbers]
    return as_shares(weights, name)
