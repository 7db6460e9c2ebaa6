"""A scheme as JSON and named arrays, and back. Only jaxcode's own classes can be named."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxcode._core import from_fields
from jaxcode._registry import BY_NAME, CLASSES, LATER_FIELDS
from jaxcode._storage.tensors import as_tensor, from_tensor


class NeedsTemplate(ValueError):
    """The file is sound, but `like` is missing or does not match it."""


def describe(value: Any, arrays: dict[str, np.ndarray], path: str = "scheme") -> Any:
    """JSON for `value`. Its arrays are added to `arrays`, named by their paths."""
    if value is None or (
        isinstance(value, bool | int | float | str) and not hasattr(value, "dtype")
    ):
        return value
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        arrays[path], details = as_tensor(value, path)
        return {"array": path, **details}
    if isinstance(value, tuple):
        return [describe(item, arrays, f"{path}.{place}") for place, item in enumerate(value)]
    if isinstance(value, dict):
        return {"dict": {key: describe(value[key], arrays, f"{path}.{key}") for key in value}}
    if type(value) in CLASSES:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        fields = {
            name: x for name, x in fields.items() if x is not None or name not in LATER_FIELDS
        }
        if fields.get("nonnegative") is False:  # The formats before 5 lack this field.
            del fields["nonnegative"]
        return {"class": type(value).__name__, "fields": describe(fields, arrays, path)["dict"]}
    leaves = jax.tree.leaves_with_path(value)
    if any(leaf is value for _, leaf in leaves):
        raise ValueError(f"{path} cannot be saved: it is not an array or a number, but {value!r}")
    named = {jax.tree_util.keystr(keys): leaf for keys, leaf in leaves}
    return {"own": {key: describe(leaf, arrays, path + key) for key, leaf in named.items()}}


def class_names(node: Any) -> Iterator[str]:
    """Those of the classes in a description."""
    if isinstance(node, dict) and isinstance(node.get("class"), str):
        yield node["class"]
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from class_names(child)


def rebuild(node: Any, arrays: dict[str, Any], like: Any, path: str = "scheme") -> Any:
    """The value that `node` describes. `like` supplies the code of the user's own parts."""
    if isinstance(node, list):
        likes = like if isinstance(like, tuple) and len(like) == len(node) else [None] * len(node)
        return tuple(rebuild(n, arrays, own, path) for n, own in zip(node, likes, strict=True))
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return from_tensor(arrays[node["array"]], node)
    if "dict" in node:
        return {key: rebuild(item, arrays, None, path) for key, item in node["dict"].items()}
    if "class" in node:
        fields = {
            name: rebuild(item, arrays, getattr(like, name, None), f"{path}.{name}")
            for name, item in node["fields"].items()
        }
        return from_fields(BY_NAME[node["class"]], fields)
    return _refill(like, rebuild({"dict": node["own"]}, arrays, None), path)


def _refill(like: Any, saved: dict[str, Any], path: str) -> Any:
    if like is None:
        raise NeedsTemplate(
            f"{path} was your own code, which a file does not hold; "
            "pass like=, a scheme built around the same function"
        )
    leaves, structure = jax.tree.flatten_with_path(like)
    wanted = {jax.tree_util.keystr(keys): np.shape(leaf) for keys, leaf in leaves}
    found = {key: np.shape(leaf) for key, leaf in saved.items()}
    if wanted != found or type(like) in CLASSES:
        raise NeedsTemplate(f"{path} has the parameters {found} in the file, but {wanted} in like")
    return jax.tree.unflatten(structure, [saved[key] for key in wanted])
