"""Other values for the same rows: computed as they are read, or kept where there is room."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from jaxcode._core import is_traced, kernel
from jaxcode._rows.numbers import is_narrowed
from jaxcode._rows.origin import Origin, in_two_parts
from jaxcode._rows.residence import device_copy
from jaxcode._rows.rows import Rows
from jaxcode._rows.shards import Shards
from jaxcode._rows.source import Source, is_array
from jaxcode._rows.sparse import Sparse, less_origin, with_entries
from jaxcode._rows.spool import room_for

# From some flat rows and their flat mask, if there is one, to their new values.
Rewrite: TypeAlias = Callable[[np.ndarray, np.ndarray | None], np.ndarray]


class _View(Source):
    """It holds nothing. Rows that the cast would round stay float64, and others are cast."""

    def __init__(self, rows: Rows, rewrite: Rewrite, row_shape: tuple[int, ...]) -> None:
        self._rows, self._rewrite, self.row_shape = rows, rewrite, row_shape
        source = rows.source
        self.random_access = source.random_access
        self.in_memory = source.in_memory

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return _unrounded_type(self._rows)

    @property
    def has_gaps(self) -> bool:  # type: ignore[override]
        return self._rows.source.has_gaps

    @property
    def own_count(self) -> int | None:
        return self._rows.source.own_count

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        return self._applied(self._rows.take(which))

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start, block, _ in self.masked_blocks():
            yield start, block

    def masked_blocks(self) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        passes_mask = not self.random_access and self.row_shape == self._rows.row_shape
        for start, block in self._rows.blocks():
            yield start, self._applied(block), block.mask if passes_mask else None

    def _applied(self, part: Rows) -> np.ndarray:
        flat = len(part), part.width
        mask = None if part.mask is None else part.mask.reshape(flat)
        with np.errstate(all="ignore"):
            values = self._rewrite(part.values.reshape(flat), mask)
            return values.astype(self.dtype, copy=False).reshape(len(part), *self.row_shape)


def _unrounded_type(rows: Rows) -> np.dtype:
    return np.dtype(float) if is_narrowed(rows.values) else rows.dtype


def rewritten(rows: Rows, rewrite: Rewrite, row_shape: tuple[int, ...] | None = None) -> Rows:
    """The rows with new values, which are computed on the host whenever they are read.

    Shards stay shards, so theirs are computed at once.
    """
    view = _View(rows, rewrite, rows.row_shape if row_shape is None else row_shape)
    if isinstance(shards := rows.values, Shards):
        empty = np.zeros((0, *view.row_shape), view.dtype)
        values = np.concatenate([empty, *(block for _, block in view.blocks())])
        return rows.holding(shards.holding(shards.alike(values)))
    if rows.mask is not None and not view.random_access:  # The view gives it, in the same pass.
        return rows.holding(view, mask=np.ones((1, *view.row_shape), bool))
    return rows.holding(view)


def masks_of(rows: Rows) -> Rows:
    """Rows whose values are the mask of these."""
    if rows.source.random_access:
        return Rows(rows.mask).carrying(weights=rows.extras.get("weights"))
    return rewritten(rows, lambda _, mask: mask)  # type: ignore[arg-type, return-value]


def less(rows: Rows, origin: Origin | None) -> Rows:
    """The rows less an origin, which is subtracted before they are cast."""
    values = rows.values
    if origin is None:
        return rows
    if isinstance(values, Shards):
        return rows.holding(values.less(origin))
    if rows.matrix is not None:
        return rows.holding(Sparse(less_origin(rows.matrix, origin).astype(_unrounded_type(rows))))
    is_for_host = is_narrowed(values) and getattr(values, "is_fully_addressable", True)
    if isinstance(values, jax.Array) and (is_traced(values) or not is_for_host):
        parts = in_two_parts(origin, rows.dtype)
        return rows.holding(_less_in_two_steps(values, parts.reshape(2, 1, *rows.row_shape)))
    return rewritten(rows, lambda own, _: own - origin)


@kernel
def _less_in_two_steps(values: jax.Array, parts: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier(values.astype(parts.dtype) - parts[0]) - parts[1]


def times(rows: Rows, scales: Float[np.ndarray, " d"]) -> Rows:
    """The rows, with each column multiplied by its scale."""
    if (matrix := rows.matrix) is None:
        return rewritten(rows, lambda own, _: own * scales)
    entries = (matrix.data * scales[matrix.indices]).astype(rows.dtype)
    return rows.holding(Sparse(with_entries(matrix, entries)))


def columns_of(rows: Rows, start: int, stop: int) -> Rows:
    """A run of the entries of each flat row that has no mask. Batches are read once for them."""
    if isinstance(values := rows.values, Shards):
        return rows.holding(values.picked(np.arange(start, stop)))
    if not is_narrowed(values) and (copy := device_copy(values)) is not None:
        values = copy
    if is_array(values):
        return rows.holding(values.reshape(len(values), rows.width)[:, start:stop])
    return stored(rewritten(rows, lambda own, _: own[:, start:stop], (stop - start,)), fits=False)


def stored(rows: Rows, *, fits: bool, cast: bool = True) -> Rows:
    """A copy of the rows, with random access, and if `cast` in the working type.

    It is in memory if it `fits` or is small, and otherwise in a temporary file. Shards and sparse
    rows stay as they are.
    """
    if rows.source.axes or rows.matrix is not None:
        return rows
    shape = len(rows), *rows.row_shape  # After this pass, the type holds every batch.
    values = room_for(shape, rows.dtype if cast else rows.values.dtype, fits=fits)
    keeps_mask = rows.source.random_access or (rows.mask is None and not rows.source.has_gaps)
    mask: Any = rows.mask if keeps_mask else room_for(shape, rows.dtype, fits=fits)
    for start, block in rows.blocks():
        own = slice(start, start + len(block))
        with np.errstate(over="ignore"):
            values[own] = block.values
        if not keeps_mask:
            mask[own] = np.ones(block.values.shape) if block.mask is None else block.mask
    return rows.holding(values, mask=mask)


def spooled(rows: Rows) -> Rows:
    """The same rows, of which any can be read at any time."""
    if rows.source.random_access:
        return rows
    return dataclasses.replace(stored(rows, fits=False, cast=False), glimpse=rows.glimpse)
