"""Rows that arrive in batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from jaxcode._rows.frames import column_names, in_columns
from jaxcode._rows.inputs import as_array, same_shape
from jaxcode._rows.source import Source, block_rows


def is_stream(data: Any, name: str, row_shape: tuple[int, ...] | None) -> TypeGuard[Iterable[Any]]:
    """Whether `data` is batches of rows. `row_shape` is that of a row, if it is known."""
    if hasattr(data, "__array__") or hasattr(data, "shape") or isinstance(data, Mapping):
        return False
    if not isinstance(data, Sequence):
        return isinstance(data, Iterable) or callable(data)
    if not len(data) or not all(len(getattr(item, "shape", ())) >= 2 for item in data):
        return False
    if len({item.shape[0] for item in data}) > 1:
        return True
    if row_shape is None:
        raise ValueError(
            f"{name} is a list of arrays of shape {data[0].shape}, which could be rows or batches; "
            f"pass numpy.stack({name}) for rows, or lambda: {name} for batches"
        )
    return not same_shape(data[0].shape, row_shape) and same_shape(data[0].shape[1:], row_shape)


class Stream(Source):
    """An iterable of batches, or a function that gives one. Only a block is ever in memory.

    Its length and any of its rows each cost a pass, unless an earlier pass has told the length.
    Its `dtype` widens to hold each batch that has been read, so no batch loses a digit.
    """

    random_access = False
    lasting = False

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        name: str,
        columns: tuple[str, ...] | None = None,
    ) -> None:
        """Frames are put in the order of `columns`; by default, those of the first that has any."""
        self.columns = columns
        self._source = source
        self._name = name
        self._count = None
        batches = self._open()
        if (first := next(batches, None)) is None:
            raise ValueError(f"{name} has no batches; an iterator is used up after one pass")
        opening = [first]  # Up to the first batch with rows, since an empty one sets no type.
        while not len(opening[-1]) and (batch := next(batches, None)) is not None:
            opening.append(batch)
        self.row_shape = first.shape[1:]
        self.dtype = np.promote_types(opening[-1].dtype, np.float32)
        self._begun: Iterator[np.ndarray] | None = itertools.chain(opening, batches)

    def require_passes(self) -> None:
        """Raise, before any more of it is read, if the source can only be read once."""
        if isinstance(self._source, Iterator):
            raise ValueError(
                f"{self._name} is an iterator, which is used up after one pass, and this needs "
                "several; pass a function that makes the iterator, or a re-iterable source"
            )

    @property
    def own_count(self) -> None:
        return None

    def __len__(self) -> int:
        if self._count is None:
            self.require_passes()
            return sum(len(block) for _, block in self.blocks())
        return self._count

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        numbers = self._numbers(which)
        order = np.argsort(numbers)
        rows = np.empty((len(numbers), *self.row_shape), self.dtype)
        ordered = numbers[order]
        for start, block in self.blocks():
            own = slice(*np.searchsorted(ordered, [start, start + len(block)]))
            rows = rows.astype(self.dtype, copy=False)
            rows[order[own]] = block[ordered[own] - start]
        return rows

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        # Rows are copied, since a source may write its next batch over its last.
        batches = self._begun or self._open()
        self._begun = None
        shape = block_rows(self.row_shape), *self.row_shape
        start = 0
        block = np.empty(shape, self.dtype)
        filled = 0
        for number, batch in enumerate(batches):
            if batch.shape[1:] != self.row_shape:
                raise ValueError(
                    f"batch {number} of {self._name} has rows of shape {batch.shape[1:]}, "
                    f"but the first has {self.row_shape}"
                )
            if len(batch):
                self.dtype = np.promote_types(self.dtype, batch.dtype)
            if block.dtype != self.dtype:
                narrow = block
                block = np.empty(shape, self.dtype)
                block[:filled] = narrow[:filled]
            while len(batch):
                part, batch = batch[: len(block) - filled], batch[len(block) - filled :]
                block[filled : filled + len(part)] = part
                filled += len(part)
                self._require_count(start + filled, ended=False)
                if filled == len(block):
                    yield start, block
                    start = start + filled
                    block = np.empty(shape, self.dtype)
                    filled = 0
        self._require_count(start + filled, ended=True)
        self._count = start + filled  # type: ignore[assignment]
        if filled or not start:
            yield start, block[:filled]

    def _open(self) -> Iterator[np.ndarray]:
        source = self._source if isinstance(self._source, Iterable) else self._source()
        for number, batch in enumerate(source):
            name = f"batch {number} of {self._name}"
            nested = isinstance(batch, list) and any(getattr(x, "ndim", 0) > 1 for x in batch[:1])
            if nested or isinstance(batch, tuple | Mapping):
                raise ValueError(f"{name} is a {type(batch).__name__}; give the rows alone")
            self.columns = self.columns or column_names(batch)
            if (
                rows := as_array(in_columns(batch, self.columns, name), name)
            ).ndim < 2 or 0 in rows.shape[1:]:
                raise ValueError(f"{name} must have rows and entries, not shape {rows.shape}")
            yield np.asarray(rows)

    def _require_count(self, count: int, *, ended: bool) -> None:
        if self._count is not None and (count > self._count or (ended and count < self._count)):
            raise ValueError(
                f"{self._name} gave {self._count} rows on its first pass and "
                f"{count if ended else 'more'} on a later one; is it a used-up iterator?"
            )
