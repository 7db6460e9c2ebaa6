"""Accept arrays as users hold them, without copying, or say why they cannot work."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Shaped
from scipy import sparse

from jaxcode._core import is_traced
from jaxcode._rows.frames import frame_values, is_frame
from jaxcode._rows.source import Source, is_array, storage
from jaxcode._rows.sparse import densified

# What a user may pass as rows: an array, batches of rows, or a function that gives those.
Data: TypeAlias = ArrayLike | Iterable[ArrayLike] | Callable[[], Iterable[ArrayLike]] | Source
# Checked rows, in the user's own type and shape. They are cast and flattened a chunk at a time.
Rows: TypeAlias = Shaped[Array | np.ndarray, "rows ..."] | Any  # Or a `Source`.


def as_array(value: object, name: str) -> Any:
    """`value` as a NumPy or JAX array of real numbers."""
    if not is_array(value) and (value := storage(value).matrix) is None:
        raise ValueError(f"{name} must be one array here, not batches or shards")
    if sparse.issparse(value):
        value = densified(value, name)
    elif is_frame(value):
        value = frame_values(value, name)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(
            f"{name} has masked entries, which this cannot take; fill them first, as impute does"
        )
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    array: Any
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its rows must all have one shape") from error
    if array.dtype == object:
        for text in (entry for entry in array.flat if isinstance(entry, str | bytes)):
            raise ValueError(
                f"{name} must hold real numbers, but holds text, such as {text[:40]!r}"
            )
        if array.ndim == 0:
            raise ValueError(f"{name} must hold real numbers, not {type(value).__name__}")
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is ragged or holds something other than numbers") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        held = "text" if np.issubdtype(array.dtype, np.character) else array.dtype
        raise ValueError(f"{name} must hold real numbers, but holds {held}")
    return array


def as_rows(data: object, name: str = "data", *, empty: bool = False) -> Rows:
    """`data` as an array with one row per entry of its first axis."""
    rows = as_array(data, name)
    if rows.ndim == 0:
        raise ValueError(f"{name} must have one row per entry of its first axis, but is a scalar")
    if not empty and len(rows) == 0:
        raise ValueError(f"{name} has no rows")
    if row_width(rows) == 0:
        raise ValueError(f"the rows of {name} have no entries: its shape is {rows.shape}")
    return rows


def row_shape(rows: Rows) -> tuple[int, ...]:
    """The shape of one row."""
    return storage(rows).row_shape


def row_width(rows: Rows) -> int:
    """The number of entries in one row."""
    return math.prod(row_shape(rows))


def same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether rows of these shapes match. Flat rows fit any shape of their size."""
    # But (3, 32, 32) against (32, 32, 3) is a mistake.
    one, other = ([size for size in shape if size != 1] for shape in (first, second))
    return math.prod(one) == math.prod(other) and (min(len(one), len(other)) <= 1 or one == other)


def require_same_shape(first: Rows, first_name: str, second: Rows, second_name: str) -> None:
    """Raise unless the rows of two arrays match."""
    if not same_shape(first.shape[1:], second.shape[1:]):
        raise ValueError(
            f"the rows of {first_name} have shape {first.shape[1:]}, "
            f"but those of {second_name} have shape {second.shape[1:]}"
        )


def working_type(array: Any) -> np.dtype:
    """float64 where the array is float64 and JAX's x64 is on, and float32 otherwise."""
    double = array.dtype.type is np.float64
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if double else np.float32))


def as_weights(
    weights: ArrayLike | None, count: int, name: str = "weights"
) -> Float[Array | np.ndarray, " rows"]:
    """Sample weights that sum to 1. Traced weights that are not valid become NaN."""
    if weights is None:
        return np.broadcast_to(1 / count, (count,))
    array = as_array(weights, name)
    if array.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one per row, not {array.shape}")
    if is_traced(array):
        array = array.astype(working_type(array))
        array = jnp.where(array >= 0, array, jnp.nan)
    else:
        array = np.asarray(array, np.float64)
        valid = np.isfinite(array) & (array >= 0)
        if not valid.all():
            bad = int(np.argmin(valid))
            raise ValueError(f"{name} must be finite and not negative; row {bad} has {array[bad]}")
        if not array.any():
            raise ValueError(f"{name} are all zero")
    array = array / array.max()
    return array / array.sum()
