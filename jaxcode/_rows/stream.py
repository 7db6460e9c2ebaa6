"""Rows that arrive in batches."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from jaxcode._rows.arrays import Contents, Stored, contents_of, same_shape
from jaxcode._rows.labels import Labels, are_in_step, goes_by_position, in_row_order, index_of
from jaxcode._rows.source import Source, block_rows
from jaxcode._rows.tables import is_table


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
    if row_shape is not None and same_shape(data[0].shape, row_shape):
        return is_table(data[0]) and len(data[0]) == 1
    if row_shape is None and not is_table(data[0]):
        raise ValueError(
            f"{name} is a list of arrays of shape {data[0].shape}, which could be rows or batches; "
            f"pass numpy.stack({name}) for rows, or lambda: {name} for batches"
        )
    return is_table(data[0]) or same_shape(data[0].shape[1:], row_shape or ())


class Stream(Source):
    """An iterable of batches, or a function that gives one. Only a block is ever in memory.

    Its length costs a pass, unless an earlier pass has told it. Its `dtype` widens to hold each
    batch that has been read, so no batch loses a digit.

    Attributes:
        head: the contents of the first batch that has rows, less the rows.
        fixed_order: the argument, if any, that needs the same rows in the same order in each pass.
        fixed_columns: the argument, if any, that needs the columns of all batches in one order.
        in_block: the index of each batch in the latest block, and the part of it that is there.
        indexes: by the name of an argument, pandas's labels of the rows that it goes with.
    """

    random_access = False
    in_memory = False
    fixed_order: str | None = None
    fixed_columns: str | None = None

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        name: str,
        columns: Labels | None = None,
    ) -> None:
        """Tables are put in the order of `columns`; by default, those of the first that has any."""
        self._source, self._name, self._columns = source, name, columns
        self._count: int | None = None
        self._picked: np.ndarray | None = None
        self.indexes: dict[str, Any] = {}
        self.in_block: list[tuple[Any, slice]] = []
        self._checksums: dict[int, int] = {}
        batches = self._open()
        if (first := next(batches, None)) is None:
            raise ValueError(f"{name} has no batches; an iterator is used up after one pass")
        opening = [first]  # Up to the first batch with rows, since an empty one sets no type.
        while not len(opening[-1].values) and (batch := next(batches, None)) is not None:
            opening.append(batch)
        self.head = opening[-1]._replace(values=None, seen=None, index=None)
        self.row_shape = opening[-1].values.shape[1:]
        self.dtype = np.promote_types(opening[-1].values.dtype, np.float32)
        self._begun: Iterator[Contents] | None = itertools.chain(opening, batches)

    def pick(self, places: np.ndarray) -> None:
        """Before the first pass: from now on, give only these columns of each batch."""
        self._picked, self.row_shape = places, (len(places),)

    def require_in_step(self, data: "Stream", first: int) -> None:
        """Raise if the labels of the rows in the latest block are not those in the data's."""
        if not are_in_step([self.in_block, data.in_block], first):
            raise _out_of_order(self._name, data._name)

    @property
    def is_iterator(self) -> bool:
        """Whether the source can only be read once."""
        return isinstance(self._source, Iterator)

    def require_passes(self) -> None:
        """Raise, before any more of it is read, if the source can only be read once."""
        if self.is_iterator:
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

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start, block, _ in self.masked_blocks():
            yield start, block

    def masked_blocks(self) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        for start, block, seen in self._joined_batches():
            if self.fixed_order:
                checksum = zlib.crc32(block.astype(float, copy=False).data)
                if self._checksums.setdefault(start, checksum) != checksum:
                    raise ValueError(
                        f"{self._name} gave other rows, or another order, than on its first pass, "
                        f"so {self.fixed_order} no longer goes with them; do not shuffle the source"
                    )
            yield start, block, seen

    def _joined_batches(self) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        # Rows are copied, since a source may write its next batch over its last.
        batches = self._begun or self._open()
        self._begun = None
        shape = block_rows(self.row_shape), *self.row_shape
        block, seen = np.empty(shape, self.dtype), None
        start = filled = 0
        self.in_block = []
        for number, batch in enumerate(batches):
            if self._picked is not None:
                batch = batch._replace(values=batch.values[:, self._picked])
            self._admit(batch, number, start + filled)
            if block.dtype != self.dtype:
                narrow, block = block, np.empty(shape, self.dtype)
                block[:filled] = narrow[:filled]
            taken = 0
            while size := min(len(block) - filled, len(batch.values) - taken):
                part, room = slice(taken, taken + size), slice(filled, filled + size)
                block[room] = batch.values[part]
                self.in_block.append((batch.index, part))
                if batch.seen is not None:
                    seen = np.ones(shape, bool) if seen is None else seen
                    seen[room], self.has_gaps = batch.seen[part], True
                taken, filled = part.stop, room.stop
                self._require_count(start + filled, ended=False)
                if filled == len(block):
                    yield start, block, seen
                    block, seen = np.empty(shape, self.dtype), None
                    start, filled, self.in_block = start + filled, 0, []
        self._require_count(start + filled, ended=True)
        self._count = start + filled
        if filled or not start:
            yield start, block[:filled], None if seen is None else seen[:filled]

    def _open(self) -> Iterator[Contents]:
        source = self._source if isinstance(self._source, Iterable) else self._source()
        for number, batch in enumerate(source):
            name = f"batch {number} of {self._name}"
            nested = isinstance(batch, list) and any(getattr(x, "ndim", 0) > 1 for x in batch[:1])
            if nested or isinstance(batch, tuple | Mapping):
                raise ValueError(f"{name} is a {type(batch).__name__}; give the rows alone")
            found = contents_of(batch, name, self._columns)
            if found.values.size:
                self._columns = self._columns or found.columns
            if found.values.shape[:1] != (0,) and (found.values.ndim < 2 or not found.values.size):
                raise ValueError(
                    f"{name} must have rows and entries, not shape {found.values.shape}"
                )
            yield found._replace(values=np.asarray(found.values))

    def _admit(self, batch: Contents, number: int, first: int) -> None:
        if not len(batch.values):
            return
        name = f"batch {number} of {self._name}"
        if (shape := batch.values.shape[1:]) != self.row_shape:
            raise ValueError(
                f"{name} has rows of shape {shape}, but the first has {self.row_shape}"
            )
        for other, index in self.indexes.items() if batch.index is not None else ():
            if not goes_by_position(batch.index, index, first):
                raise _out_of_order(other, name)
        if self.fixed_columns and not np.array_equal(batch.places, self.head.places):  # type: ignore[arg-type]
            raise ValueError(
                f"{name} has its columns in another order than the first, and "
                f"{self.fixed_columns} has no labels to say which order is its own"
            )
        self.dtype = np.promote_types(self.dtype, batch.values.dtype)

    def _require_count(self, count: int, *, ended: bool) -> None:
        if self._count is not None and (count > self._count or (ended and count < self._count)):
            raise ValueError(
                f"{self._name} gave {self._count} rows on its first pass and "
                f"{count if ended else 'more'} on a later one; is it a used-up iterator?"
            )


def _out_of_order(name: str, batches: str) -> ValueError:
    return ValueError(
        f"the index of {name} differs from that of {batches}, and batches are read in order; "
        "put it in theirs, or to go by position, pass its .to_numpy()"
    )


def in_order_of(value: Any, name: str, values: Stored, index: Any) -> Any:
    """`in_row_order` for rows in any form. Batches can only be checked, as they are read."""
    if isinstance(values, Stream) and (own := index_of(value)) is not None:
        values.indexes[name] = own
    return in_row_order(value, index, name)
