"""Cut rows into chunks of a few sizes, which bound memory and share their compilations."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from jaxcode._core import SMALL_ROWS, is_small_job, profile
from jaxcode._rows.arrays import Stored, row_width
from jaxcode._rows.source import storage

T = TypeVar("T")
# A small job's chunks all have one of two sizes, so data sets of any length share their kernels.
_FEW_ROWS = 16
_SMALL_CHUNK = 256


def chunk_rows(width: int) -> int:
    """The most rows in one chunk, if each needs `width` numbers: a power of 4."""
    return 4 ** int(math.log2(max(1, profile().chunk_numbers // max(width, 256))) // 2)


def bucket(count: int) -> int:
    """The padded size for `count` rows: a power of 4, from 16 up."""
    return 4 ** math.ceil(math.log2(max(count, 16)) / 2)


def padded_size(count: int) -> int:
    """`bucket`; or in a small job, where padding costs little, the most that it may have."""
    return SMALL_ROWS if is_small_job() and _FEW_ROWS < count <= SMALL_ROWS else bucket(count)


def chunks(count: int, most: int) -> Iterator[tuple[slice, int]]:
    """Cut `count` rows into slices, each with the size that it is padded to.

    All have one size, since compiling for another takes far longer than the padding does.
    """
    size = min(padded_size(count), most, _SMALL_CHUNK if is_small_job() else most)
    if size >= 4096 and count <= size // 2:
        size //= 4
    for start in range(0, max(count, 1), size):
        yield slice(start, min(start + size, count)), size


def in_blocks(function: Callable[[Any], T], rows: PyTree, width: int) -> T:
    """Apply `function` to blocks of rows, few enough that `width` numbers each stay in cache.

    `rows` is an array, or a pytree of arrays with an entry for each row.
    """
    return in_blocks_of(function, rows, max(16, profile().chunk_numbers // width))


def in_blocks_of(function: Callable[[Any], T], rows: PyTree, most: int) -> T:
    """`in_blocks`, for blocks of at most so many rows."""
    count = len(jax.tree.leaves(rows)[0])
    if count <= most:
        return function(rows)
    blocks, size = even_cut(count, most)

    def cut(x: Array) -> Array:
        padded = jnp.pad(x, [(0, blocks * size - count)] + [(0, 0)] * (x.ndim - 1), mode="edge")
        return padded.reshape(blocks, size, *x.shape[1:])

    # A gradient recomputes each block, so that it holds only one at a time.
    results = lax.map(jax.checkpoint(function), jax.tree.map(cut, rows))
    return jax.tree.map(lambda x: x.reshape(blocks * size, *x.shape[2:])[:count], results)


def even_cut(count: int, most: int) -> tuple[int, int]:
    """How many equal pieces of at most `most` rows cover `count`, and their size."""
    pieces = max(1, -(-count // most))
    return pieces, max(1, -(-count // pieces))


def fold_blocks(function: Callable[[T, Any], T], start: T, rows: PyTree, width: int) -> T:
    """Fold `function(total, block)` over such blocks."""
    count = len(jax.tree.leaves(rows)[0])
    size = chunk_rows(width)
    if count <= size:
        return function(start, rows)
    whole = count - count % size
    blocks = jax.tree.map(lambda x: x[:whole].reshape(-1, size, *x.shape[1:]), rows)
    total = lax.scan(lambda total, block: (function(total, block), None), start, blocks)[0]
    return total if whole == count else function(total, jax.tree.map(lambda x: x[whole:], rows))


def read(
    rows: Stored, which: slice | np.ndarray, dtype: DTypeLike, size: int = 0
) -> Float[np.ndarray, "size d"]:
    """Some rows on the host, flat and in the working type, padded with zeros up to `size`."""
    part = storage(rows)[which]
    with np.errstate(over="ignore"):
        part = part.reshape(len(part), row_width(rows)).astype(dtype, copy=False)
    if len(part) >= size:
        return part
    return np.concatenate([part, np.zeros((size - len(part), part.shape[1]), dtype)])


def overlapping_chunks(count: int, most: int) -> tuple[Int[Array, " chunks"], int]:
    """Where equal chunks of a traced array start, and their size.

    The last overlaps the one before it, so that the rows need no padded copy.
    """
    pieces, size = even_cut(count, most)
    return jnp.minimum(jnp.arange(pieces) * size, count - size), size


def chunk_at(array: Array, start: Int[Array, ""], size: int, dtype: DTypeLike) -> Array:
    """One of those chunks, flat and in this type."""
    part = array if size == len(array) else lax.dynamic_slice_in_dim(array, start, size)
    return part.reshape(size, -1).astype(dtype)
