"""Rows on an accelerator: those that fit go there once, and those that are there stay."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree, Shaped

from jaxcode._core import free_bytes, is_traced, kept_for_call, kernel, profile, static_kernel
from jaxcode._rows.arrays import Stored, row_width
from jaxcode._rows.chunks import read
from jaxcode._rows.numbers import working_type
from jaxcode._rows.source import block_rows, storage

_FREE_SHARE = 2  # Rows are kept if they take at most one part in this many of the free memory.


def is_on_accelerator(rows: object) -> bool:
    """Whether rows are one concrete array, on one device whose memory is not the host's."""
    if not isinstance(rows, jax.Array) or is_traced(rows):
        return False
    return len(rows.devices()) == 1 and not profile().shares_host_memory


def device_copy(rows: Stored | None) -> Shaped[Array, "rows ..."] | None:
    """The rows on an accelerator, if they are there."""
    if is_on_accelerator(rows):
        return cast(Array, rows)
    owner, copy = kept_for_call().get(_identity(rows), (lambda: None, None))
    return None if owner() is None else copy


def keep_on_device(rows: Stored | None) -> None:
    """Give an accelerator a copy, if it fits, for as long as the rows and the call last."""
    if rows is None or profile().shares_host_memory or isinstance(rows, jax.Array):
        return
    source = storage(rows)
    if not source.random_access or source.axes or device_copy(rows) is not None:
        return
    kept = kept_for_call()
    for key in [key for key, (owner, _) in kept.items() if owner() is None]:
        del kept[key]
    dtype = source.dtype if source.dtype.itemsize == 1 else working_type(rows)
    if source.size * dtype.itemsize <= free_bytes() // _FREE_SHARE:
        kept[_identity(rows)] = weakref.ref(rows), _uploaded(rows, dtype)


def fetch(
    rows: Stored, which: slice | np.ndarray, dtype: DTypeLike, size: int = 0
) -> Float[Array | np.ndarray, "size d"]:
    """`read`, for a kernel: from an accelerator's own memory, if the rows are there."""
    if (copy := device_copy(rows)) is None or not len(copy):
        return read(rows, which, dtype, size)
    if isinstance(which, slice):
        start, stop, _ = which.indices(len(copy))
        return _run(copy, np.int32(start), np.int32(stop), max(size, stop - start), np.dtype(dtype))
    numbers = np.pad(which, (0, max(0, size - len(which))), constant_values=len(copy))
    return _take(copy, numbers.astype(np.int32), np.dtype(dtype))


def _identity(rows: Any) -> Hashable:
    """Two views of the same memory in the same shape hold the same rows."""
    if isinstance(rows, np.ndarray):
        return rows.ctypes.data, rows.shape, rows.strides, rows.dtype
    return id(rows)


def _uploaded(rows: Stored, dtype: np.dtype) -> Shaped[Array, "rows d"]:
    """A block at a time, so that the host never holds a second copy of all."""
    shape = len(rows), row_width(rows)
    if isinstance(rows, np.ndarray) and rows.strides[0] == 0:
        return jnp.broadcast_to(read(rows, slice(1), dtype), shape)
    size = block_rows(shape[1:])
    whole = jnp.zeros(shape, dtype)
    for start in range(0, len(rows), size):
        block = read(rows, slice(start, start + size), dtype)
        whole = write_rows(whole, block, np.int32(start))
    return whole


@functools.partial(kernel, donate_argnums=0)
def write_rows(whole: PyTree, block: PyTree, start: Int[Array, ""]) -> PyTree:
    """Each array with a block written over it in place. Rows past its end are dropped."""

    def write(array: Array, part: Array) -> Array:
        places = start + jnp.arange(len(part), dtype=jnp.int32)
        return array.at[places].set(part, mode="drop", unique_indices=True)

    return jax.tree.map(write, whole, block)


@static_kernel("dtype")
def _take(rows: Array, numbers: Int[Array, " size"], dtype: np.dtype) -> Float[Array, "size d"]:
    """A number past the last row gives zeros."""
    taken = rows.at[numbers].get(mode="fill", fill_value=0)
    return taken.reshape(len(numbers), row_width(rows)).astype(dtype)


@static_kernel("size", "dtype")
def _run(rows: Array, start: Array, stop: Array, size: int, dtype: np.dtype) -> Array:
    numbers = start + jnp.arange(size, dtype=jnp.int32)
    return _take(rows, jnp.where(numbers < stop, numbers, len(rows)), dtype)
