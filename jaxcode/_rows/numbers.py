"""Arrays of real numbers, and what their types can hold."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxcode._core import is_integer, is_traced, namespace, profile


def real_array(value: object, name: str) -> Any:
    """`value` as a NumPy or JAX array of real numbers, with no copy if it is one."""
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    array: Any
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: pad its rows, and mask the padding") from error
    if array.dtype == object:
        if array.ndim == 1 and len(array) and np.ndim(array[0]):
            return real_array(list(array), name)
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
    is_real = any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))
    if not is_real or array.dtype.kind == "m":  # NumPy counts durations, and NaT, as integers.
        held = "text" if np.issubdtype(array.dtype, np.character) else array.dtype
        raise ValueError(f"{name} must hold real numbers, but holds {held}")
    return array


def working_type(array: Any) -> np.dtype:
    """float64 where the array is, JAX's x64 is on and the device has it; and float32 otherwise."""
    double = array.dtype.type is np.float64 and jax.enable_x64.value and profile().has_float64
    return np.dtype(np.float64 if double else np.float32)


def is_narrowed(array: Any) -> bool:
    """Whether the cast to the working type can round this array."""
    kind = array.dtype
    return working_type(array) == np.float32 and (
        kind.itemsize > 4 or (kind.kind in "iu" and kind.itemsize == 4)
    )


def epsilon_of(dtype: np.dtype) -> float:
    """The relative spacing of this type's numbers. Integers are read as float64."""
    return float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else float).eps)


def with_fills(given: Any, seen: Bool[Any, "..."], fills: Float[Any, "..."]) -> Any:
    """An array with its gaps filled: as floats, unless those would change an observed integer."""
    xp = namespace(given)
    filled = xp.where(seen, given, xp.asarray(fills))
    if is_traced(filled) or not is_integer(given):
        return filled
    if xp.where(seen, abs(filled), 0).max(initial=0) < 2.0 ** (jnp.finfo(filled.dtype).nmant + 1):
        return filled
    limits = np.iinfo(given.dtype)
    ends = np.nextafter(np.array([limits.min, limits.max], filled.dtype), 0)
    return xp.where(seen, given, xp.clip(xp.round(filled), *ends).astype(given.dtype))
