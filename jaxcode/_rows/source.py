"""The forms in which rows are stored, behind one interface."""

import contextlib
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Shaped

from jaxcode._core import BLOCK_NUMBERS, viewed
from jaxcode._rows.layout import on_host


class Source(ABC):
    """It has an array's `shape` and `dtype`, and gives some of its rows when it is indexed.

    The defaults are those of rows that one process can read in any order.
    """

    row_shape: tuple[int, ...]
    dtype: np.dtype
    random_access = True  # Whether some rows can be read without a pass over all.
    axes: tuple[str, ...] = ()  # Those of the mesh, if the rows are spread over devices.
    matrix: Any = None  # The rows as SciPy's `csr_array`, if they are sparse.
    has_gaps = False  # Whether `masked_blocks` has given a mask of their own.
    in_memory = True  # Whether a copy of the rows is likely to fit beside them.

    @abstractmethod
    def __len__(self) -> int:
        """The rows of all processes."""

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        """Some rows, if there is random access. Every process must ask for the same."""
        raise TypeError(f"a {type(self).__name__} is read in order")

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def own_count(self) -> int | None:
        """How many entries an array that goes with these rows has, or None if a pass must tell."""
        return len(self)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """This process's rows in order, a few million entries at a time, each after its number."""
        size = block_rows(self.row_shape)
        for start in range(0, len(self), size):
            yield start, self[start : start + size]

    def masked_blocks(self) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        """`blocks`, each with its own mask if it has one: a stream's gaps come in the same pass."""
        for start, block in self.blocks():
            yield start, block, None

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of `values` over the processes that hold the rows."""
        return values

    def everyones(self, values: Shaped[ArrayLike, "own ..."]) -> Shaped[np.ndarray, "rows ..."]:
        """The entries for all rows, from those for this process's."""
        return on_host(values)

    def own_entries(self, values: Shaped[np.ndarray, "rows ..."]) -> Shaped[np.ndarray, "own ..."]:
        """The entries for this process's rows, from those for all."""
        return values

    def together(self) -> contextlib.AbstractContextManager[None]:
        """If one process raises inside this, all do, so that none waits for it for ever."""
        return contextlib.nullcontext()


class Dense(Source):
    """One array. Callers hold the array itself, and `storage` puts it in this form."""

    def __init__(self, array: Shaped[Array | np.ndarray, "rows ..."]) -> None:
        self.array, self.row_shape, self.dtype = array, array.shape[1:], array.dtype

    def __len__(self) -> int:
        return len(self.array)

    @property
    def own_count(self) -> int:
        return self.array.shape[0]  # Unlike `len`, this may be an exported function's symbol.

    @property
    def in_memory(self) -> bool:  # type: ignore[override]
        owner: Any = self.array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return not isinstance(owner, mmap.mmap)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        return np.asarray(viewed(self.array)[which])


def is_array(rows: object) -> bool:
    """Whether rows are one array, which can be reshaped and traced."""
    return not isinstance(rows, Source)


def storage(rows: Any) -> Source:
    """Rows in any form, as a `Source`."""
    return Dense(rows) if is_array(rows) else rows


def block_rows(row_shape: tuple[int, ...]) -> int:
    """How many rows are in a block: a power of 4, so that it splits into whole chunks."""
    return 4 ** int(math.log2(max(1, BLOCK_NUMBERS // max(math.prod(row_shape), 64))) // 2)


def row_numbers(which: slice | np.ndarray, count: int) -> np.ndarray:
    """The rows that this picks among so many."""
    return np.arange(*which.indices(count)) if isinstance(which, slice) else which
