"""Arrays of any of JAX's types as tensors of safetensors' types, and back."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# By safetensors' names. Its own NumPy reader knows no float8.
_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def as_tensor(value: Any, path: str) -> tuple[np.ndarray, dict[str, str]]:
    """An array that safetensors can hold, and what `from_tensor` needs to undo the change."""
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        words = np.array(jax.random.key_data(value), order="C")
        return words, {"key": str(jax.random.key_impl(value))}
    # safetensors writes an array's memory as it lies, whatever its strides.
    array = np.array(value, order="C", copy=None)
    if array.dtype.name in _TYPES.values():
        return array, {}
    if array.itemsize == 1 and jnp.issubdtype(array.dtype, jnp.number):
        # float32 holds every value of a one-byte type, such as int4, exactly.
        return array.astype(np.float32), {"dtype": array.dtype.name}
    raise ValueError(f"{path} cannot be saved: a file holds no arrays of type {array.dtype}")


def from_tensor(tensor: Any, details: dict[str, str]) -> Any:
    """The array that `as_tensor` was given."""
    if "key" in details:
        return jax.random.wrap_key_data(tensor, impl=details["key"])
    if "dtype" in details:
        return jax.device_put(np.asarray(tensor).astype(details["dtype"]))
    return tensor


def mapped_tensors(path: Path) -> dict[str, np.ndarray]:
    """The tensors of a file that safetensors has accepted, as read-only views of its memory map.

    The file is the length of its header in 8 bytes, the header as JSON, and then the tensors.
    """
    file = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    entries = json.loads(file[8:start].tobytes())
    del entries["__metadata__"]
    return {
        name: file[start:][slice(*entry["data_offsets"])]
        .view(_TYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in entries.items()
    }
