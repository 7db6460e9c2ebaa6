"""Rows in any of their forms, and the arrays that go with them."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from scipy import sparse

from jaxcode._core import expect_work, is_traced
from jaxcode._rows.frames import in_columns
from jaxcode._rows.inputs import Data, Rows, as_array, as_rows, as_weights, row_width
from jaxcode._rows.layout import on_host
from jaxcode._rows.shards import Shards
from jaxcode._rows.source import Source, storage
from jaxcode._rows.sparse import Sparse
from jaxcode._rows.stream import Stream, is_stream


def as_source(
    data: Data,
    name: str = "data",
    shape: tuple[int, ...] | None = None,
    columns: tuple[str, ...] | None = None,
    *,
    empty: bool = False,
) -> Rows:
    """`as_rows`, but batches, shards and sparse rows are welcome too.

    `shape` and `columns` are those of a row, if they are known.
    """
    if isinstance(data, Source):
        return data
    if sparse.issparse(data) and np.shape(data)[0]:  # type: ignore[arg-type]
        return Sparse(data, name)
    if is_stream(data, name, shape):
        return Stream(data, name, columns)
    return as_rows(in_columns(data, columns, name), name, empty=empty)


def some_rows(rows: Rows, which: np.ndarray) -> Rows:
    """A copy of these rows on the host. Sparse ones stay sparse."""
    source = storage(rows)
    return source[which] if source.matrix is None else Sparse(source.matrix[which])


def own_count(rows: Rows) -> int | None:
    """How many entries an array that goes with these rows has, or None if a pass must tell."""
    return storage(rows).own_count


def shares_of(weights: ArrayLike | None, rows: Rows) -> Any:
    """A share for every row, in whichever process it is, from the weights as the user has them."""
    if len(rows) == 0:
        raise ValueError("data has no rows")
    if weights is not None and not is_traced(weights):
        weights = on_host(as_array(weights, "weights"))
        if isinstance(rows, Shards) and rows.own:
            if weights.shape != rows.numbers.shape:
                raise ValueError(
                    f"weights must have shape {rows.numbers.shape}, not {weights.shape}"
                )
            weights = rows.everyones(weights.astype(np.float64))
    return as_weights(weights, len(rows))


def all_entries(values: ArrayLike, rows: Rows) -> np.ndarray:
    """A result of `map_rows` for every row, in whichever process it is."""
    return storage(rows).everyones(values)


def expect_rows(rows: Rows, mask: Rows | None, weights: int, k: int, *, linear: bool) -> None:
    """Declare a job on these rows, for a decoder of so many weights and codes of length k."""
    source = storage(rows)
    count = source.own_count if source.random_access and not source.axes else None
    count = count if isinstance(count, int) else None  # An exported function may have a symbol.
    # With a mask, each row has its own Gram matrix.
    expect_work(
        count, weights if mask is None else weights + row_width(rows) * k * k, linear=linear
    )
