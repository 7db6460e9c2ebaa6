"""Rows in a temporary file, for a job that reads in any order what may not fit in memory."""

import tempfile
import weakref

import numpy as np

from jaxcode._core import CACHE_NUMBERS
from jaxcode._rows.source import Dense, Source, block_rows


class Spool(Source):
    """It is written a block at a time, and the file is deleted with this object."""

    in_memory = False

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._count, self.row_shape, self.dtype = shape[0], shape[1:], dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __setitem__(self, which: slice, block: np.ndarray) -> None:
        """Blocks must come in order."""
        try:
            self._file.write(np.ascontiguousarray(block, self.dtype).data)
            self._file.flush()
        except OSError as error:
            error.add_note(
                f"This job copies its rows to a file of "
                f"{self.size * self.dtype.itemsize:,} bytes in {tempfile.gettempdir()}. "
                "Set TMPDIR to a folder with room."
            )
            raise

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        # A map that lasted would keep every page that it has touched in the process's memory.
        return np.array(self.mapped()[which])

    def mapped(self) -> np.memmap:
        """The rows as a memory map, which outlives this object."""
        return np.memmap(self._file, self.dtype, "c", shape=self.shape)


def room_for(shape: tuple[int, ...], dtype: np.dtype, *, fits: bool) -> Spool | np.ndarray:
    """Somewhere to write rows: in memory if they are few, or are known to fit."""
    is_small = np.prod(shape, dtype=float) <= CACHE_NUMBERS
    return np.empty(shape, dtype) if fits or is_small else Spool(shape, dtype)


def rows_at(array: np.ndarray, which: np.ndarray) -> np.ndarray:
    """`array[which]`; but many rows of a memory map give a memory map."""
    copy = room_for((len(which), *array.shape[1:]), array.dtype, fits=Dense(array).in_memory)
    size = block_rows(array.shape[1:])
    for start in range(0, len(which), size):
        copy[start : start + size] = array[which[start : start + size]]
    return copy.mapped() if isinstance(copy, Spool) else copy
