"""Run a kernel over any number of rows, whether they are an array or shards.

`map_rows` keeps a result for each row, and `reduce.Passes` keeps their sum.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxcode._core import (
    BLOCK_NUMBERS,
    committed_device,
    in_order,
    is_traced,
    is_tracing,
    profile,
)
from jaxcode._rows.arrays import Stored, repeated
from jaxcode._rows.chunks import chunk_at, chunk_rows, chunks, overlapping_chunks
from jaxcode._rows.layout import Layout, on_host
from jaxcode._rows.residence import device_copy, fetch, write_rows
from jaxcode._rows.rows import Rows
from jaxcode._rows.shards import Shards, as_shards
from jaxcode._rows.source import is_array

T = TypeVar("T")


def map_rows(
    function: Callable[..., T],
    shared: PyTree,
    arrays: Sequence[Stored | None],
    dtype: DTypeLike | tuple[DTypeLike, ...],
    width: int,
    *,
    threads: bool = False,
) -> T:
    """Apply `function(shared, count, *chunks)` and join its results, which have one entry per row.

    Chunks are flat, and all but their first `count` rows are padding. `dtype` is their type, or one
    for each array. `width` is how many numbers the function holds per row. Outside `jit` the loop
    runs on the host, so that only a chunk is ever cast or moved to the device; inside, the same
    function is scanned. Results are on the first array's device. `threads` is as for `in_order`.

    The first array decides the route. If it is sharded, each device scans its own part. The others
    may have a single row, which serves for all. For batches, see `map_blocks`.
    """
    first, others = arrays[0], arrays[1:]
    types = tuple(
        np.dtype(own) for own in (dtype if isinstance(dtype, tuple) else [dtype] * len(arrays))
    )
    scan = _Scan(function, types, chunk_rows(width))
    parts: list[Any]
    assert first is not None
    if isinstance(first, Shards):
        parts = [None if own is None else _laid_out(own, first) for own in others]
        return jax.tree.map(first.mine, first.layout.apply(scan, shared, first.array, *parts)[1])
    count = first.shape[0]
    arrays = [first, *(repeated(other, count) for other in others)]
    if jax.export.is_symbolic_dim(count):
        return scan.for_any_count(shared, *arrays)
    if (layout := Layout.of(first)) is not None:
        return layout.apply(scan, shared, *arrays)[1]
    if is_traced((shared, arrays)) or is_tracing():
        return scan(shared, *arrays)[1]

    device = committed_device(first)
    on_cpu = profile().shares_host_memory
    shared = shared if on_cpu else jax.device_put(shared, device)

    def run(chunk: tuple[slice, int]) -> T:
        which, size = chunk
        pairs = zip(arrays, types, strict=True)
        parts = [None if array is None else fetch(array, which, own, size) for array, own in pairs]
        parts = parts if on_cpu else jax.device_put(parts, device)
        return function(shared, np.int32(which.stop - which.start), *parts)

    pieces = list(chunks(count, scan.most))
    results = zip(
        (which for which, _ in pieces), in_order(run, pieces, threads=threads), strict=True
    )
    return _joined(results, count, device, stays=device_copy(first) is not None)


def _joined(results: Iterable[tuple[slice, T]], count: int, device: Any, *, stays: bool) -> T:
    """The chunks' results as one, on the device.

    Small ones are joined on the host, which compiles nothing for a new number of rows, unless they
    must stay on an accelerator.
    """
    joined: Any = None
    for which, result in results:
        if joined is None:
            large = sum(x.size for x in jax.tree.leaves(result)) > BLOCK_NUMBERS
            stays = stays or (large and not profile().shares_host_memory)
            empty = functools.partial(jnp.zeros, device=device) if stays else np.empty
            joined = jax.tree.map(
                lambda x, make=empty: make((count, *x.shape[1:]), x.dtype), result
            )
        if stays:
            joined = write_rows(joined, result, np.int32(which.start))
            continue
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(result), strict=True):
            whole[which] = np.asarray(part)[: which.stop - which.start]
    return jax.device_put(joined, device)


def _laid_out(values: Stored, rows: Shards) -> Array:
    """An entry for each of this process's rows, or one for all, on the rows' devices."""
    if isinstance(values, Shards):
        return values.array
    return rows.alike(repeated(values, len(rows.numbers)))


def map_blocks(function: Callable[[Rows], T], shared: PyTree, rows: Rows) -> T:
    """`function(rows)`; for batches, joined over their blocks. It may use `shared`."""
    if rows.source.random_access:
        return function(rows)
    if is_traced((shared, rows)) or is_tracing():
        raise ValueError("a source of batches is read outside jit, vmap and grad; pass one batch")
    results = [jax.device_get(function(block)) for _, block in rows.blocks()]
    return jax.tree.map(lambda *parts: jax.device_put(np.concatenate(parts)), *results)


def gather_on_host(
    function: Callable[[Rows], Sequence[np.ndarray]], columns: int, rows: Rows
) -> Float[np.ndarray, "columns rows"]:
    """Some figures for the rows of every process, in one pass, so that an iterator will do.

    `function` is given one array of rows at a time.
    """
    if (shards := as_shards(rows.values)) is not None:
        extras = {key: on_host(repeated(own, len(rows))) for key, own in rows.extras.items()}
        rows = rows.holding(shards, **jax.tree.map(shards.own_entries, extras))
    parts = [np.zeros((0, columns))]
    with rows.source.together():
        for _, block in [(0, rows.whole(gaps=True))] if is_array(rows.values) else rows.blocks():
            if len(block):
                parts.append(np.column_stack(function(block)))
    return rows.source.everyones(np.concatenate(parts)).T


@dataclasses.dataclass(frozen=True)
class _Scan:
    """`map_rows` inside a trace, or on one device of a mesh. Equal ones share a compilation."""

    function: Callable[..., Any]
    types: tuple[np.dtype, ...]
    most: int

    def __call__(self, shared: PyTree, *arrays: Any) -> tuple[None, PyTree]:
        count = len(arrays[0])
        # Without the barrier, XLA folds whatever the caller's jit closed over, very slowly.
        shared, whole = lax.optimization_barrier(
            (shared, list(map(_on_device, arrays, self.types)))
        )
        starts, size = overlapping_chunks(count, self.most)
        if count == 0:
            whole = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), whole)

        def apply(start: Array) -> PyTree:
            pairs = zip(whole, self.types, strict=True)
            cut = (None if x is None else chunk_at(x, start, size, own) for x, own in pairs)
            return self.function(shared, jnp.int32(size), *cut)

        if len(starts) == 1:
            return None, jax.tree.map(lambda x: x[:count], apply(jnp.int32(0)))

        def join(x: Array) -> Array:
            head = x[:-1].reshape((len(starts) - 1) * size, *x.shape[2:])
            return jnp.concatenate([head, x[-1, len(starts) * size - count :]])

        # A gradient recomputes all but the codes, so that it holds one chunk of activations.
        policy = jax.checkpoint_policies.save_only_these_names("solution")
        return None, jax.tree.map(join, lax.map(jax.checkpoint(apply, policy=policy), starts))

    def for_any_count(self, shared: PyTree, *arrays: Any) -> PyTree:
        """The same for an exported function, whose number of rows is only known when it runs."""
        count = arrays[0].shape[0]
        size = min(self.most, profile().search_rows)  # A single row costs a whole chunk.
        shared, whole = lax.optimization_barrier(
            (shared, list(map(_on_device, arrays, self.types)))
        )

        def cut(array: Array, start: Array, dtype: np.dtype) -> Array:
            part = array.at[start + jnp.arange(size)].get(mode="fill", fill_value=0)
            return part.reshape(size, -1).astype(dtype)

        def apply(start: Array) -> PyTree:
            pairs = zip(whole, self.types, strict=True)
            parts = (None if x is None else cut(x, start, own) for x, own in pairs)
            return self.function(shared, jnp.minimum(count - start, size).astype("int32"), *parts)

        results = lax.map(apply, size * jnp.arange((count + size - 1) // size))
        numbers = jnp.arange(count)
        return jax.tree.map(lambda x: x[numbers // size, numbers % size], results)


def _on_device(array: Stored | None, dtype: np.dtype) -> Array | None:
    if not isinstance(array, np.ndarray):
        return array
    if len(array) > 1 and array.strides[0] == 0:
        return jnp.broadcast_to(cast(Array, _on_device(array[:1], dtype)), array.shape)
    # JAX would wrap 64-bit integers into 32 bits.
    wide = array.itemsize > 4 or not array.dtype.isnative
    return jnp.asarray(array.astype(dtype) if wide else array)
