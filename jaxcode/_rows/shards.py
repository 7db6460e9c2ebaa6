"""Rows that are spread over devices, and perhaps over processes."""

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
from jaxcode._rows.inputs import Rows, as_array, working_type
from jaxcode._rows.layout import Layout
from jaxcode._rows.source import Source, block_rows, storage


class Shards(Source):
    """Rows on the devices of a mesh. Each part of `array` holds some rows, and then padding.

    Every process must make the same calls, since they exchange their results.
    """

    lasting = False

    def __init__(self, array: Array, layout: Layout, counts: np.ndarray, own: bool) -> None:
        """`own` says that each process gives weights for its own rows alone."""
        self.array, self.layout, self.counts, self.own = array, layout, counts, own
        self.row_shape = array.shape[1:]
        self.dtype = array.dtype
        self.axes = layout.axes
        self.room = len(array) // layout.parts
        self.starts = np.cumsum(counts) - counts

    def __len__(self) -> int:
        return int(self.counts.sum())

    @property
    def own_count(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        numbers = self._numbers(which)
        mark = np.array([zlib.crc32(numbers.tobytes())])
        if not self.array.is_fully_addressable and np.ptp(_from_all(mark)):
            raise ValueError("the processes chose different rows; give them all the same key")
        rows = np.zeros((len(numbers), *self.row_shape), self.dtype)
        parts, places = self.locate(numbers)
        for part, data in self._local(self.array):
            rows[parts == part] = storage(data)[places[parts == part]]
        mine = np.flatnonzero(np.isin(parts, [part for part, _ in self._local(self.array)]))
        return self._joined(rows, mine)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        size = block_rows(self.row_shape)
        for part, data in self._local(self.array):
            for start in range(0, self.counts[part], size):
                block = data[start : min(start + size, self.counts[part])]
                yield int(self.starts[part]) + start, np.asarray(block)

    def total(self, values: np.ndarray) -> np.ndarray:
        return values if self.array.is_fully_addressable else _from_all(values).sum(0, values.dtype)

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part that holds each of these rows, and its place there."""
        parts = np.searchsorted(self.starts + self.counts, numbers, "right")
        return parts, numbers - self.starts[parts]

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """Which rows are this process's."""
        runs = [
            self.starts[part] + np.arange(self.counts[part]) for part, _ in self._local(self.array)
        ]
        return np.concatenate([np.zeros(0, int), *runs])

    def holding(self, array: Array) -> "Shards":
        """Other values for the same rows, from an array that is laid out as theirs is."""
        return Shards(array, self.layout, self.counts, self.own)

    def alike(self, values: ArrayLike) -> Array:
        """An entry for each of this process's rows, laid out as they are."""
        parts = [part for part, _ in self._local(self.array)]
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
        if self.array.is_fully_addressable:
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


def sharded_array(values: Rows | None) -> Array | None:
    """The padded array of a mask that is sharded as its rows are, if there is a mask."""
    return None if values is None else cast(Shards, values).array


def spread_out(rows: Rows) -> Rows:
    """An array that is cut over a mesh as `Shards`, and any other rows as they are."""
    if (layout := Layout.of(rows)) is None:
        return rows
    counts = np.full(layout.parts, len(rows) // layout.parts)
    return Shards(layout.place(rows), layout, counts, own=False)


@public
def shard(data: Float[ArrayLike, "rows ..."], mesh: Mesh | None = None) -> Shards:
    """Spread any number of rows over all the devices of a mesh, for use in place of an array.

    With several processes, each passes its own rows. Arrays with an entry per row, such as weights
    and the result of `encode`, are then each process's own too.

    Args:
        data: one row per entry of the first axis.
        mesh: by default, all devices.

    Returns:
        The rows on the devices, for use as `data` outside `jit`, `vmap` and `grad`. It is not a JAX
        array. Its `len` and `shape` count the rows of all processes.
    """
    rows = as_array(data, "data")
    if is_traced(rows) or rows.ndim == 0:
        raise ValueError("shard takes an array of rows, outside jit, vmap and grad")
    mesh = Mesh(np.array(jax.devices()), "rows") if mesh is None else mesh
    layout = Layout(mesh, tuple(mesh.axis_names))
    counts = np.zeros(mesh.size, np.int64)
    parts = np.flatnonzero([device in mesh.local_devices for device in mesh.devices.flat])
    counts[parts] = (len(rows) + np.arange(len(parts))[::-1]) // len(parts)
    counts = _from_all(counts).sum(0) if len(parts) < mesh.size else counts
    return Shards(_deal(np.asarray(rows), parts, counts, layout), layout, counts, own=True)


def _deal(values: np.ndarray, parts: Any, counts: np.ndarray, layout: Layout) -> Array:
    room = max(1, int(counts.max()))
    ends = dict(zip(parts, np.cumsum(counts[parts]), strict=True))
    # Bytes stay bytes, and JAX would wrap 64-bit integers.
    dtype = values.dtype if values.itemsize == 1 else working_type(values)

    def piece(index: Any) -> np.ndarray:
        part = (index[0].start or 0) // room
        padded = np.zeros((room, *values.shape[1:]), dtype)
        with np.errstate(over="ignore"):
            padded[: counts[part]] = values[ends[part] - counts[part] : ends[part]]
        return padded

    sharding = NamedSharding(layout.mesh, PartitionSpec(layout.axes))
    return jax.make_array_from_callback((room * layout.parts, *values.shape[1:]), sharding, piece)


def _from_all(values: np.ndarray) -> np.ndarray:
    """Every process's array, stacked. They travel as bytes, which JAX does not narrow."""
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return multihost_utils.process_allgather(raw).view(values.dtype).reshape(-1, *values.shape)
