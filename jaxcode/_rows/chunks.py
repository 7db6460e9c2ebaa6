"""Run a kernel over any number of rows in bounded memory, with few compilations."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import is_traced, is_tracing, profile, warn
from jaxcode._rows.inputs import Rows, row_width, working_type
from jaxcode._rows.layout import Layout
from jaxcode._rows.masks import repeated
from jaxcode._rows.shards import Shards
from jaxcode._rows.source import Source
from jaxcode._rows.stream import Stream

T = TypeVar("T")


def chunk_rows(width: int) -> int:
    """The most rows in one chunk, if each needs `width` numbers: a power of 4."""
    return 4 ** int(math.log2(max(1, profile().chunk_numbers // max(width, 256))) // 2)


def bucket(count: int) -> int:
    """The padded size for `count` rows: a power of 4, from 16 up."""
    return 4 ** math.ceil(math.log2(max(count, 16)) / 2)


def chunks(count: int, most: int) -> Iterator[tuple[slice, int]]:
    """Cut `count` rows into slices, each with the size that it is padded to.

    All have one size, since compiling for another takes far longer than the padding does.
    """
    size = min(bucket(count), most)
    if size >= 4096 and count <= size // 2:
        size //= 4
    for start in range(0, max(count, 1), size):
        yield slice(start, min(start + size, count)), size


def in_blocks(function: Callable[[Any], T], rows: Any, width: int) -> T:
    """Apply `function` to blocks of rows, few enough that `width` numbers each stay in cache.

    `rows` is an array, or a pytree of arrays with an entry for each row.
    """
    most = max(16, profile().chunk_numbers // width)
    count = len(jax.tree.leaves(rows)[0])
    if count <= most:
        return function(rows)
    blocks = -(-count // most)
    size = -(-count // blocks)

    def cut(x: Array) -> Array:
        padded = jnp.pad(x, [(0, blocks * size - count)] + [(0, 0)] * (x.ndim - 1), mode="edge")
        return padded.reshape(blocks, size, *x.shape[1:])

    results = lax.map(function, jax.tree.map(cut, rows))
    return jax.tree.map(lambda x: x.reshape(blocks * size, *x.shape[2:])[:count], results)


def read(
    rows: Rows, which: slice | np.ndarray, dtype: Any, size: int = 0
) -> Float[Array | np.ndarray, "size d"]:
    """Some rows, flat and in the working type, padded with zeros up to `size`."""
    # A view on the host costs no compilation; rows on an accelerator stay there.
    on_accelerator = isinstance(rows, jax.Array) and not profile().shares_host_memory
    direct = isinstance(rows, Source) or on_accelerator
    part = (rows if direct else np.asarray(rows))[which]
    with np.errstate(over="ignore"):
        part = part.reshape(len(part), row_width(rows)).astype(dtype, copy=False)
    if len(part) >= size:
        return part
    module = part.__array_namespace__()
    return module.concatenate([part, module.zeros((size - len(part), part.shape[1]), dtype)])


def map_rows(
    function: Callable[..., T], shared: Any, arrays: Sequence[Rows | None], dtype: Any, width: int
) -> T:
    """Apply `function(shared, count, *chunks)` and join its results, which have one entry per row.

    Chunks are flat, of type `dtype`, and all but their first `count` rows are padding. `width` is
    how many numbers the function holds per row. Outside `jit` the loop runs on the host, so that
    only a chunk is ever cast or moved to the device; inside, the same function is scanned.

    The first array decides the route. If it is sharded, each device scans its own part. If it is a
    `Stream` or `Shards`, the others may have a single row, which serves for all.
    """
    first, others = arrays[0], arrays[1:]
    parts: list[Any]
    if isinstance(first, Stream):
        return map_blocks(
            lambda *block: map_rows(function, shared, block, dtype, width), shared, first, others
        )
    if isinstance(first, Shards):
        parts = [
            None if own is None else first.alike(repeated(own, len(first.numbers)))
            for own in others
        ]
        scan = _Scan(function, np.dtype(dtype), chunk_rows(width))
        return jax.tree.map(first.mine, first.layout.apply(scan, shared, first.array, *parts)[1])
    assert first is not None
    count = len(first)
    arrays = [first, *(repeated(other, count) for other in others)]
    if (layout := Layout.of(first)) is not None:
        return layout.apply(_Scan(function, np.dtype(dtype), chunk_rows(width)), shared, *arrays)[1]
    if is_traced((shared, arrays)) or is_tracing():
        return _scan_rows(function, shared, arrays, dtype, count, chunk_rows(width))

    joined: Any = None

    def collect(which: slice, result: T) -> None:
        nonlocal joined
        if joined is None:
            joined = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), result)
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(result), strict=True):
            whole[which] = np.asarray(part)[: which.stop - which.start]

    running: list[tuple[slice, T]] = []
    for which, size in chunks(count, chunk_rows(width)):
        parts = [None if array is None else read(array, which, dtype, size) for array in arrays]
        running.append((which, function(shared, np.int32(which.stop - which.start), *parts)))
        if len(running) == 2:  # One chunk computes while the next is read.
            collect(*running.pop(0))
    collect(*running.pop())
    return jax.device_put(joined)


def map_blocks(function: Callable[..., T], shared: Any, rows: Stream, others: Any) -> T:
    """Join `function(block, *parts of the others)` over a stream. It may use what is `shared`."""
    dtype = working_type(rows)
    if is_traced((shared, others)) or is_tracing():
        raise ValueError("a source of batches is read outside jit, vmap and grad; pass one batch")
    lengths, results = {len(own) for own in others if own is not None} - {1}, []
    for start, block in rows.blocks():
        end = start + len(block)
        if any(length < end for length in lengths):
            break
        if working_type(block).itemsize > np.dtype(dtype).itemsize:
            warn(
                f"the first batch set the working type to {np.dtype(dtype)}, so later ones of "
                f"{block.dtype} lose digits; give all batches one type",
            )
        parts = [own if own is None or len(own) == 1 else own[start:end] for own in others]
        results.append(jax.device_get(function(block, *parts)))
    if lengths - {end}:
        raise ValueError(f"mask and init must have an entry for each row, but have {min(lengths)}")
    return jax.tree.map(lambda *parts: jax.device_put(np.concatenate(parts)), *results)


@dataclasses.dataclass(frozen=True)
class _Scan:
    """`_scan_rows` for one device. Equal ones share a compilation."""

    function: Callable[..., Any]
    dtype: np.dtype
    most: int

    def __call__(self, shared: Any, *arrays: Any) -> tuple[None, Any]:
        return None, _scan_rows(
            self.function, shared, arrays, self.dtype, len(arrays[0]), self.most
        )


def _scan_rows(
    function: Callable[..., T],
    shared: Any,
    arrays: Sequence[Rows | None],
    dtype: Any,
    count: int,
    most: int,
) -> T:

    def on_device(array: Rows) -> Array:
        # JAX would wrap 64-bit integers into 32 bits.
        wide = isinstance(array, np.ndarray) and (array.itemsize > 4 or not array.dtype.isnative)
        if isinstance(array, np.ndarray) and len(array) > 1 and array.strides[0] == 0:
            return jnp.broadcast_to(on_device(array[:1]), array.shape)
        return jnp.asarray(array.astype(dtype) if wide else array)

    # Without the barrier, XLA folds whatever the caller's jit closed over, very slowly.
    shared, whole = lax.optimization_barrier((shared, jax.tree.map(on_device, list(arrays))))
    pieces = max(1, -(-count // most))
    size = max(1, -(-count // pieces))
    if count == 0:
        whole = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), whole)

    def apply(start: Array) -> T:
        def cut(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, size).reshape(size, -1).astype(dtype)

        return function(shared, jnp.int32(size), *jax.tree.map(cut, whole))

    if pieces == 1:
        return jax.tree.map(lambda x: x[:count], apply(jnp.int32(0)))

    def join(x: Array) -> Array:
        head = x[:-1].reshape((pieces - 1) * size, *x.shape[2:])
        return jnp.concatenate([head, x[-1, pieces * size - count :]])

    # The last chunk overlaps the one before it, so that the rows need no padded copy. A gradient
    # recomputes all but the codes, so that it holds one chunk of activations at a time.
    starts = jnp.minimum(jnp.arange(pieces) * size, count - size)
    policy = jax.checkpoint_policies.save_only_these_names("solution")
    return jax.tree.map(join, lax.map(jax.checkpoint(apply, policy=policy), starts))
