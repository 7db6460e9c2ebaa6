"""A run of the rows' columns, in whichever form the rows are."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxcode._rows.inputs import Rows, row_width
from jaxcode._rows.precision import is_narrowed
from jaxcode._rows.residence import device_copy
from jaxcode._rows.shards import Shards
from jaxcode._rows.source import Source, is_array, storage
from jaxcode._rows.spool import spooled


def columns_of(rows: Rows, start: int, stop: int) -> Rows:
    """These entries of each flat row. Batches are read once for them."""
    cut = _Cut(start, stop)
    if isinstance(rows, Shards):
        return rows.holding(rows.layout.apply(cut, None, rows.array)[1])
    if not is_array(rows):
        return spooled(_Columns(storage(rows), cut))
    copy = None if is_narrowed(rows) else device_copy(rows)
    return cut(None, rows if copy is None else copy)[1]


@dataclasses.dataclass(frozen=True)
class _Cut:
    start: int
    stop: int

    def __call__(self, shared: None, rows: Rows) -> tuple[None, Rows]:
        return None, rows.reshape(len(rows), row_width(rows))[:, self.start : self.stop]


class _Columns(Source):
    random_access = False

    def __init__(self, rows: Source, cut: _Cut) -> None:
        self._rows, self._cut = rows, cut
        self.row_shape = (cut.stop - cut.start,)
        self.dtype = rows.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        return np.concatenate([block.copy() for _, block in self.blocks()])[which]

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start, block in self._rows.blocks():
            yield start, np.asarray(self._cut(None, block)[1])
