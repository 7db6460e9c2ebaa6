"""Checks on the small arguments of public functions. Traced values pass unchecked."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, UInt32

from jaxcode._core import Scalar, is_integer, is_traced
from jaxcode._rows import Glimpse, as_array, is_narrowed, working_type

# The generator that a raw key of each shape belongs to.
_RAW_KEYS: dict[tuple[int, ...], str] = {(2,): "threefry2x32", (4,): "rbg"}


def whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int of at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return number


def step_limit(value: Any) -> Any:
    """`max_steps` as an int. It is a leaf, so it may be traced."""
    return value if is_traced(value) else min(whole("max_steps", value, 0), 2**31 - 2)


def nonnegative(name: str, value: Scalar) -> Scalar:
    """`value` as a Python float, which takes on the float type of whatever it meets."""
    array = as_array(value, name)
    if array.ndim:
        raise ValueError(f"{name} must be one number, not an array of shape {array.shape}")
    if is_traced(array):
        return value
    if not 0 <= float(array) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(array)


def probability(name: str, value: ArrayLike) -> float:
    """`value` as a float strictly between 0 and 1."""
    array = as_array(value, name)
    if array.ndim or not 0 < float(array) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, not {value}")
    return float(array)


def float_array(name: str, value: object, *, finite: bool = True) -> Array:
    """`value` as floats that no later change to the caller's array can reach."""
    array = as_array(value, name)
    if is_traced(array):
        return jnp.asarray(array, working_type(array))
    if finite and not np.isfinite(np.asarray(array)).all():
        raise ValueError(f"{name} must be finite")
    if isinstance(array, jax.Array):
        return array.astype(working_type(array))
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.array(array, working_type(array), order="C"))


def points_array(name: str, value: object) -> Any:
    """`float_array`; but points that lie too far from 0 for float32 stay float64, on the host."""
    array = as_array(value, name)
    cast = float_array(name, array)
    if not (
        isinstance(array, np.ndarray) and array.ndim == 2 and array.size and is_narrowed(array)
    ):
        return cast
    is_blurred = (
        np.ptp(array, 0).any()
        and Glimpse.of(array).origin() is not None
        and (np.asarray(cast) != array).any()
    )
    return np.array(array, np.float64, order="C") if is_blurred else cast


def as_key(key: Any) -> PRNGKeyArray:
    """A typed JAX key from a key of either style or from an integer of any size."""
    if hasattr(key, "dtype"):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key
        if key.dtype == np.uint32 and key.shape in _RAW_KEYS:
            return _wrapped(key)
        if is_integer(key) and key.shape == ():
            return jax.random.key(key) if is_traced(key) else _seeded(int(key))
    if isinstance(key, int) and not isinstance(key, bool):
        return _seeded(key)
    raise ValueError(f"key must be one JAX key or an integer, not {key!r}")


def _wrapped(raw: UInt32[Array | np.ndarray, " words"]) -> PRNGKeyArray:
    """A raw key belongs to JAX's default generator if it has that one's length."""
    words = jnp.asarray(raw)
    try:
        return jax.random.wrap_key_data(words)
    except TypeError:
        return jax.random.wrap_key_data(words, impl=_RAW_KEYS[words.shape])


def _seeded(seed: int) -> PRNGKeyArray:
    """`jax.random.key` drops a seed's high bits unless x64 is on, and overflows from 2^63."""
    if -(2**31) <= seed < 2**32:
        return jax.random.key(seed)
    if 0 <= seed < 2**64:
        return _wrapped(np.array(divmod(seed, 2**32), np.uint32))
    return _wrapped(np.random.SeedSequence([int(seed < 0), abs(seed)]).generate_state(2))


def generator(key: PRNGKeyArray | int) -> np.random.Generator:
    """A host generator that the key determines, for choosing which rows to read."""
    if type(key) is int and 0 <= key < 2**32 and jax.default_prng_impl.value == _RAW_KEYS[2,]:
        return np.random.default_rng(np.array([0, key], np.uint32))  # Its data, with no compiling.
    return np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
