"""`save` and `load`: one safetensors file, with the structure as JSON metadata."""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxcode._compression.index import Index, arrays_of, restored
from jaxcode._core import public, require_concrete
from jaxcode._origin import keeping_digits
from jaxcode._registry import LATER_FIELDS
from jaxcode._rows import Trained
from jaxcode._scheme import Scheme, check_scheme, trained_on
from jaxcode._storage.structure import NeedsTemplate, class_names, describe, rebuild
from jaxcode._storage.tensors import mapped_tensors
from jaxcode._storage.writing import write_files

FORMAT_VERSION = 5
# The first format to hold a class or a field. A file gets the oldest that will do.
_SINCE = {"Grid": 3, "Quantizer": 3, "Union": 4, "Bernoulli": 5, "Field": 5, **LATER_FIELDS}
# Labels other than text, those of a box or a loss, nonnegative sparse codes, and an index.
_VALUES_SINCE = 5
_INDEX_TENSORS = "index.packed", "index.norms"


@public
def save(scheme: Scheme | Index, path: str | os.PathLike[str]) -> None:
    """Write a scheme, or an `Index`, to one safetensors file.

    If the write fails, a file that was there stays whole. The new one holds no hashes of the
    training rows.

    Args:
        scheme: its arrays must be finite. Of your own function or module only the numbers are
            written, so `load` will need `like`.
        path: the regular file to create or replace, in a folder that exists. A symbolic link is
            followed.
    """
    write_files({Path(path): serialised(scheme)})


@public
def serialised(saved: Scheme | Index) -> bytes:
    """The content of a scheme's file, or of an index's."""
    scheme, rows = (saved.scheme, arrays_of(saved)) if isinstance(saved, Index) else (saved, [])
    check_scheme(scheme)
    require_concrete("save", scheme)
    arrays: dict[str, np.ndarray] = {}
    structure = describe(scheme, arrays)
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite, so the scheme was not saved")
    try:  # Pytrees that JAX has stacked or mapped over were never checked, and may not load.
        rebuild(structure, arrays, scheme)
    except ValueError as error:
        raise ValueError(f"the scheme is not valid, so it was not saved: {error}") from error
    version = max(_SINCE.get(name, 1) for name in [*structure["fields"], *class_names(structure)])
    version = _VALUES_SINCE if rows or _has_new_values(structure) else version
    for name, array in zip(_INDEX_TENSORS, rows, strict=False):
        arrays[name] = np.ascontiguousarray(array)
    header = {"version": version, "scheme": structure}
    header["crc32"] = _content_checksum(structure, arrays)
    header["layout_crc32"] = _layout_checksum(header, arrays)
    return safetensors.numpy.save(arrays, {"jaxcode": json.dumps(header)})


@public
def load(path: str | os.PathLike[str], *, like: Scheme | None = None) -> Any:
    """Read what `save` wrote. Nothing in the file is ever run or imported.

    Args:
        path: the file.
        like: for a scheme around your own function, one built around the same function. It gives
            the code; every number comes from the file.

    Returns:
        The `Scheme`. Arrays that were saved in float64 stay so. If JAX's x64 mode is off, they
        are NumPy's. Or the `Index`, whose bytes are checked and then mapped from the file.
    """
    if like is not None:
        check_scheme(like)
    source = Path(path).expanduser()
    if source.is_dir():
        raise ValueError(f"{path} is a folder, not a jaxcode file")
    try:
        with safetensors.safe_open(source, "numpy") as file:
            text = (file.metadata() or {}).get("jaxcode")
        if text is None:
            raise ValueError(f"{path} is a safetensors file, but not a jaxcode one")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a jaxcode file ({error})") from error

    try:
        header = json.loads(text)
        if not header["version"] > FORMAT_VERSION:
            return _restore(header, mapped_tensors(source), like)
    except NeedsTemplate as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    raise ValueError(
        f"{path} has format {header['version']}, from a newer jaxcode; "
        f"this one reads up to format {FORMAT_VERSION}, so upgrade it"
    )


def _restore(header: dict[str, Any], arrays: dict[str, np.ndarray], like: Scheme | None) -> Any:
    if header["crc32"] != _content_checksum(header["scheme"], arrays):
        raise ValueError("its checksum does not match")
    has_layout = header.keys() != {"version", "scheme", "crc32"}
    if has_layout and header["layout_crc32"] != _layout_checksum(header, arrays):
        raise ValueError("the checksum of its types and shapes does not match")
    packed, norms = (arrays.pop(name, None) for name in _INDEX_TENSORS)
    arrays = {name: np.array(array) for name, array in arrays.items()}
    # With x64 off, float64 arrays would be narrowed here, and lost if saved again.
    with jax.enable_x64(True):
        scheme = rebuild(header["scheme"], jax.device_put(arrays), like)
    check_scheme(scheme)
    if not has_layout:
        _require_plausible_types(arrays, like)
    scheme = scheme if jax.enable_x64.value else jax.tree.map(keeping_digits, scheme)
    # Only the files of earlier releases hold hashes of training rows.
    scheme = trained_on(scheme, *(Trained(arrays[name]) for name in header.get("training", ())))
    return scheme if packed is None else restored(scheme, packed, norms)


def _has_new_values(node: Any) -> bool:
    """Whether a description holds a nonnegative set, or labels but a scheme's own, as text."""
    labels = node["fields"].get("columns") if isinstance(node, dict) and "fields" in node else None
    if isinstance(node, dict) and "class" in node and node.get("fields", {}).get("nonnegative"):
        return True
    if labels and (node["class"] != "Scheme" or not all(isinstance(x, str) for x in labels)):
        return True
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return any(map(_has_new_values, children))


def _content_checksum(structure: object, arrays: dict[str, np.ndarray]) -> int:
    total = zlib.crc32(json.dumps(structure, sort_keys=True).encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return total


def _layout_checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    """It covers the rest of the header, and each tensor's name, type and shape."""
    rest = {key: value for key, value in header.items() if key != "layout_crc32"}
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    return zlib.crc32(json.dumps([rest, layout], sort_keys=True).encode())


def _require_plausible_types(arrays: dict[str, np.ndarray], like: Scheme | None) -> None:
    """Where no checksum covers the types, refuse floats that are labelled as integers.

    A float's exponent fills its high bits, so as an integer it is huge unless it is 0. Only a
    parameter that is an integer in `like` is taken to be so large.
    """
    expected: dict[str, np.ndarray] = {}
    describe(like, expected)
    for name, array in arrays.items():
        declared = name in expected and expected[name].dtype.kind in "iu"
        if array.dtype.kind in "iu" and array.itemsize > 1 and array.any() and not declared:
            least = np.abs(array[array != 0].astype(np.float64)).min()
            if least >= 2 ** np.finfo(f"f{array.itemsize}").nmant:
                raise ValueError(f"{name} is labelled {array.dtype}, but holds floats")
