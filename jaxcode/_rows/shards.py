"""Rows that are spread over devices, and perhaps over processes."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float

from jaxcode._core import is_traced, public
from jaxcode._rows.arrays import Contents, Stored, contents_of, in_column_order, row_width
from jaxcode._rows.labels import Labels
from jaxcode._rows.layout import Layout
from jaxcode._rows.numbers import epsilon_of, is_narrowed, working_type
from jaxcode._rows.origin import Glimpse, Origin
from jaxcode._rows.source import Source, block_rows, row_numbers, storage
from jaxcode._rows.stream import is_stream


class Shards(Source):
    """Rows on the devices of a mesh. Each part of `array` holds some rows, and then padding.

    Every process must make the same calls, since they exchange their results.
    """

    def __init__(
        self, array: Array, layout: Layout, counts: np.ndarray, origin: Origin | None = None
    ) -> None:
        """With an `origin`, the array holds the rows less that, and the host reads float64."""
        self._held, self.layout, self.counts, self._origin = array, layout, counts, origin
        self._given = Contents(None, None, epsilon_of(array.dtype))
        self.row_shape = array.shape[1:]
        self.dtype = array.dtype if origin is None else np.dtype(float)
        self.axes = layout.axes
        self.room = len(array) // layout.parts
        self.starts = np.cumsum(counts) - counts

    @functools.cached_property
    def array(self) -> Array:
        """The rows as a kernel takes them."""
        return self._held if self._origin is None else self.less(0 * self._origin).array

    def less(self, origin: Origin) -> Shards:
        """The rows less this origin. Where it is near their own, that costs no digits."""
        shift = (0 if self._origin is None else self._origin) - origin
        shift = shift.reshape(1, *self.row_shape).astype(working_type(self._held))
        return self.holding(self.layout.apply(_plus, shift, self._held)[1])

    def filled(self, mask: Array, means: Float[np.ndarray, " d"]) -> Shards:
        """The rows with these values wherever the mask, which is laid out as they are, is 0."""
        means = means if self._origin is None else means - self._origin
        means = means.reshape(1, *self.row_shape).astype(working_type(self._held))
        array = self.layout.apply(_filled, means, self._held, mask)[1]
        return Shards(array, self.layout, self.counts, self._origin)

    def picked(self, places: np.ndarray) -> Shards:
        """These entries of each flat row."""
        array = self.layout.apply(_columns, places.astype(np.int32), self._held)[1]
        origin = None if self._origin is None else self._origin[places]
        return Shards(array, self.layout, self.counts, origin)

    def contents(self, name: str, columns: Labels | None) -> Contents:
        """As `contents_of` would give for the container that was sharded."""
        return in_column_order(self._given._replace(values=self), columns, name)

    def __len__(self) -> int:
        return int(self.counts.sum())

    @property
    def own_count(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        numbers = row_numbers(which, len(self))
        mark = np.array([zlib.crc32(numbers.tobytes())])
        if not self._held.is_fully_addressable and np.ptp(_from_all(mark)):
            raise ValueError("the processes chose different rows; give them all the same key")
        rows = np.zeros((len(numbers), *self.row_shape), self.dtype)
        parts, places = self.locate(numbers)
        for part, data in self._local(self._held):
            rows[parts == part] = self._as_given(storage(data)[places[parts == part]])
        mine = np.flatnonzero(np.isin(parts, [part for part, _ in self._local(self._held)]))
        return self._joined(rows, mine)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        size = block_rows(self.row_shape)
        for part, data in self._local(self._held):
            for start in range(0, self.counts[part], size):
                block = data[start : min(start + size, self.counts[part])]
                yield int(self.starts[part]) + start, self._as_given(np.asarray(block))

    def on_host(self) -> np.ndarray:
        """This process's rows."""
        empty = np.zeros((0, *self.row_shape), self.dtype)
        return np.concatenate([empty, *(block for _, block in self.blocks())])

    def _as_given(self, held: np.ndarray) -> np.ndarray:
        return held if self._origin is None else held + self._origin.reshape(self.row_shape)

    def total(self, values: np.ndarray) -> np.ndarray:
        return values if self._held.is_fully_addressable else _from_all(values).sum(0, values.dtype)

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part that holds each of these rows, and its place there."""
        parts = np.searchsorted(self.starts + self.counts, numbers, "right")
        return parts, numbers - self.starts[parts]

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """Which rows are this process's."""
        runs = [
            self.starts[part] + np.arange(self.counts[part]) for part, _ in self._local(self._held)
        ]
        return np.concatenate([np.zeros(0, int), *runs])

    def holding(self, array: Array) -> Shards:
        """Other values for the same rows, from an array that is laid out as theirs is."""
        return Shards(array, self.layout, self.counts)

    def alike(self, values: ArrayLike) -> Array:
        """An entry for each of this process's rows, laid out as they are."""
        parts = [part for part, _ in self._local(self._held)]
        return _deal(np.asarray(values), parts, self.counts, self.layout)

    def mine(self, result: Array) -> Array:
        """This process's entries of a result that is laid out as the rows are."""
        if is_traced(result):
            raise ValueError("rows from jaxcode.shard are for use outside jit, vmap and grad")
        runs = [np.asarray(data)[: self.counts[part]] for part, data in self._local(result)]
        return jnp.asarray(np.concatenate([np.zeros((0, *result.shape[1:]), result.dtype), *runs]))

    def everyones(self, values: ArrayLike) -> np.ndarray:
        values = np.asarray(values)
        whole = np.zeros((len(self), *values.shape[1:]), values.dtype)
        whole[self.numbers] = values
        return self._joined(whole, self.numbers)

    def own_entries(self, values: np.ndarray) -> np.ndarray:
        return values[self.numbers]

    def padded(self, values: np.ndarray) -> Array:
        """An entry for every row, which every process has, laid out as the rows are."""
        whole = np.zeros((len(self.counts), self.room), values.dtype)
        whole[np.arange(self.room) < self.counts[:, None]] = values
        return self.layout.place(whole.ravel())

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except ValueError:
            self.total(np.ones(1))
            raise
        if self.total(np.zeros(1)).any():
            raise ValueError("the rows of another process were refused; its error says why")

    def _joined(self, values: np.ndarray, mine: np.ndarray) -> np.ndarray:
        """`values`, of which this process knows those at `mine`, with everyone else's filled in."""
        if self._held.is_fully_addressable:
            return values
        counts = _from_all(np.array([len(mine)]))[:, 0]
        places = np.resize(mine, counts.max())
        for count, where, known in zip(
            counts, _from_all(places), _from_all(values[places]), strict=True
        ):
            values[where[:count]] = known[:count]
        return values

    def _local(self, array: Array) -> list[tuple[int, Array]]:
        """The parts for which this process answers. Of several copies, that is the first."""
        first = (shard for shard in array.addressable_shards if shard.replica_id == 0)
        parts = (((shard.index[0].start or 0) // self.room, shard.data) for shard in first)
        return sorted(parts, key=lambda part: part[0])

    def __repr__(self) -> str:
        return f"Shards({self.dtype}{list(self.shape)} in {self.layout.parts} parts)"


def _plus(shift: Array, rows: Array) -> tuple[None, Array]:
    return None, rows.astype(shift.dtype) + shift


def _filled(means: Array, rows: Array, mask: Array) -> tuple[None, Array]:
    return None, jnp.where(mask.reshape(rows.shape) > 0, rows.astype(means.dtype), means)


def _columns(places: Array, rows: Array) -> tuple[None, Array]:
    return None, rows.reshape(len(rows), -1)[:, places]


def sharded_array(values: Stored | None) -> Array | None:
    """The padded array of a mask or a context that is sharded as its rows are, if there is one."""
    return None if values is None else cast(Shards, values).array


def as_shards(array: Stored) -> Shards | None:
    """An array as `Shards`, if it is cut over a mesh."""
    if (layout := Layout.of(array)) is None:
        return None
    return Shards(layout.place(array), layout, np.full(layout.parts, len(array) // layout.parts))


@public
def shard(data: Float[ArrayLike, "rows ..."], mesh: Mesh | None = None) -> Shards:
    """Spread any number of rows over all the devices of a mesh, for use in place of an array.

    With several processes, each passes its own rows. Arrays with an entry per row, such as weights
    and the result of `encode`, are then each process's own too.

    Args:
        data: one row per entry of the first axis. A table's labels and gaps go with the rows.
        mesh: by default, all devices.

    Returns:
        The rows on the devices, for use as `data` outside `jit`, `vmap` and `grad`. It is not a JAX
        array. Its `len` and `shape` count the rows of all processes.
    """
    if is_stream(data, "data", ()):
        raise ValueError("shard takes one array or table, not a source of batches")
    given = contents_of(data, "data")
    if is_traced(given.values) or given.values.ndim == 0:
        raise ValueError("shard takes an array of rows, outside jit, vmap and grad")
    rows = np.asarray(given.values)
    mesh = Mesh(np.array(jax.devices()), "rows") if mesh is None else mesh
    layout = Layout(mesh, tuple(mesh.axis_names))
    counts = np.zeros(mesh.size, np.int64)
    parts = np.flatnonzero([device in mesh.local_devices for device in mesh.devices.flat])
    counts[parts] = (len(rows) + np.arange(len(parts))[::-1]) // len(parts)
    origin = Glimpse.of(rows, given.seen).origin() if is_narrowed(rows) and len(rows) else None
    if len(parts) < mesh.size:
        counts = _from_all(counts).sum(0)
        given, origin = _agreed(given, origin)
    shards = Shards(_deal(rows, parts, counts, layout, origin), layout, counts, origin)
    shards._given = given._replace(values=None)
    return shards


def _agreed(given: Contents, origin: Origin | None) -> tuple[Contents, Origin | None]:
    """What every process must have alike: its columns, whether there is a mask, and the origin."""
    mine = np.array([zlib.crc32(repr(given.columns).encode()), given.seen is not None])
    labels, has_gaps = _from_all(mine).T
    if np.ptp(labels):
        raise ValueError("every process must give shard the same columns, in the same order")
    if has_gaps.any() and given.seen is None:
        given = given._replace(seen=np.ones(given.values.shape, bool))
    origins = _from_all(np.zeros(row_width(given.values)) if origin is None else origin)
    return given, next((own for own in origins if own.any()), None)


def _deal(
    values: np.ndarray, parts: Any, counts: np.ndarray, layout: Layout, origin: Origin | None = None
) -> Array:
    room = max(1, int(counts.max()))
    ends = dict(zip(parts, np.cumsum(counts[parts]), strict=True))
    # Bytes stay bytes, and JAX would wrap 64-bit integers.
    dtype = values.dtype if values.itemsize == 1 else working_type(values)

    def piece(index: Any) -> np.ndarray:
        part = (index[0].start or 0) // room
        padded = np.zeros((room, *values.shape[1:]), dtype)
        own = values[ends[part] - counts[part] : ends[part]]
        with np.errstate(over="ignore"):
            if origin is None:
                padded[: counts[part]] = own
            else:
                np.subtract(own, origin.reshape(own.shape[1:]), padded[: counts[part]], dtype=float)
        return padded

    sharding = NamedSharding(layout.mesh, PartitionSpec(layout.axes))
    return jax.make_array_from_callback((room * layout.parts, *values.shape[1:]), sharding, piece)


def _from_all(values: np.ndarray) -> np.ndarray:
    """Every process's array, stacked. They travel as bytes, which JAX does not narrow."""
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return multihost_utils.process_allgather(raw).view(values.dtype).reshape(-1, *values.shape)
