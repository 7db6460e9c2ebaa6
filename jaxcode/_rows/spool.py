"""Batches as rows that can be read in any order: in memory if they are few, or else in a file."""

import tempfile
import weakref

import numpy as np

from jaxcode._core import CACHE_NUMBERS
from jaxcode._rows.inputs import Rows
from jaxcode._rows.source import Source, storage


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
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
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
        # A map that lasted would keep every page that it has touched in the process's memory.
        return np.array(np.memmap(self._file, self.dtype, "r", shape=self.shape)[which])
