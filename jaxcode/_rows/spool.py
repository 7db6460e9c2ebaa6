"""Batches as rows that can be read in any order: in memory if they are few, or else in a file."""

import itertools
import tempfile
import threading
import weakref
from typing import Any

import numpy as np

from jaxcode._core import CACHE_NUMBERS
from jaxcode._rows.inputs import Rows, row_width
from jaxcode._rows.source import Source, storage

_PAGE_BYTES = 4096  # A larger buffer would be filled again for each row that is read.


def spooled(rows: Rows) -> Rows:
    """The same rows, with random access."""
    if storage(rows).random_access:
        return rows
    return rows[:] if rows.size <= CACHE_NUMBERS else _Spool(storage(rows))


class _Spool(Source):
    """A temporary file of rows, which is deleted with this object."""

    lasting = False

    def __init__(self, rows: Source) -> None:
        self._count = len(rows)  # After a pass, the type holds every batch.
        self.row_shape = rows.row_shape
        self.dtype = rows.dtype
        self._lock = threading.Lock()
        self._file: Any = tempfile.TemporaryFile(buffering=_PAGE_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for _, block in rows.blocks():
            self._write(np.ascontiguousarray(block, self.dtype))

    def _write(self, block: np.ndarray) -> None:
        try:
            self._file.write(block.data)
            self._file.flush()
        except OSError as error:
            error.add_note(
                f"This training copies its batches to a file of "
                f"{self.size * self.dtype.itemsize:,} bytes in {tempfile.gettempdir()}. "
                "Set TMPDIR to a folder with room, or pass a memory map."
            )
            raise

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        numbers = self._numbers(which)
        rows = np.empty((len(numbers), *self.row_shape), self.dtype)
        edges = [*np.flatnonzero(np.diff(numbers, prepend=-2) != 1), len(numbers)]
        row_bytes = row_width(self) * self.dtype.itemsize
        with self._lock:
            for start, stop in itertools.pairwise(edges):  # Each run of neighbours is one read.
                self._file.seek(int(numbers[start]) * row_bytes)
                self._file.readinto(rows[start:stop].data)
        return rows
