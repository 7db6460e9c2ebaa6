"""A copy of the rows with other values, in the form that suits their size and their devices."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
from jax.typing import DTypeLike

from jaxcode._rows.alignment import aligned
from jaxcode._rows.inputs import Rows, row_width
from jaxcode._rows.shards import Shards
from jaxcode._rows.source import Source, storage
from jaxcode._rows.spool import spooled

# From some flat rows and their mask, if there is one, to their new values.
Rewrite: TypeAlias = Callable[[np.ndarray, np.ndarray | None], np.ndarray]


def rewritten(rows: Rows, mask: Rows | None, rewrite: Rewrite, dtype: DTypeLike) -> Rows:
    """Shards stay shards. Many rows that were not in memory go to a temporary file."""
    source = _Rewritten(storage(rows), mask, rewrite, np.dtype(dtype))
    if isinstance(rows, Shards):
        return rows.holding(rows.alike(source[:]))
    in_memory = storage(rows).lasting and not isinstance(rows, np.memmap)
    return source[:] if in_memory else spooled(source)


class _Rewritten(Source):
    random_access = False

    def __init__(self, rows: Source, mask: Rows | None, rewrite: Rewrite, dtype: np.dtype) -> None:
        self._rows, self._mask, self._rewrite = rows, mask, rewrite
        self.row_shape = rows.row_shape
        self.dtype = dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        empty = np.zeros((0, *self.row_shape), self.dtype)
        return np.concatenate([empty, *(block for _, block in self.blocks())])[which]

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        flat = -1, row_width(self)
        for start, block, seen in aligned(self._rows.blocks(), [self._mask]):
            seen = None if seen is None else np.asarray(seen).reshape(flat)
            new = self._rewrite(block.reshape(flat), seen)
            yield start, new.astype(self.dtype, copy=False).reshape(block.shape)
