"""Rows that are not one array in this process's memory."""

import math
from collections.abc import Iterator

import numpy as np


class Source:
    """It has an array's `shape` and `dtype`, and gives some of its rows when it is indexed."""

    row_shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """This process's rows in order, a few million entries at a time, each after its number."""
        size = block_rows(self.row_shape)
        for start in range(0, len(self), size):
            yield start, self[start : start + size]

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of `values` over the processes that hold the rows."""
        return values

    def _numbers(self, which: slice | np.ndarray) -> np.ndarray:
        return np.arange(*which.indices(len(self))) if isinstance(which, slice) else which


def block_rows(row_shape: tuple[int, ...]) -> int:
    """How many rows are in a block: a power of 4, so that it splits into whole chunks."""
    return 4 ** int(math.log2(max(1, 2**22 // max(math.prod(row_shape), 64))) // 2)
