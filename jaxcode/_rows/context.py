"""Each row's context, which may be any pytree of arrays, as one flat row of floats.

In that form it is cut, padded, sharded and differentiated as a mask is.
"""

import dataclasses
import itertools
import math
from numbers import Number
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxcode._core import BLOCK_NUMBERS, is_float, is_traced, namespace
from jaxcode._rows.arrays import Contents, as_array, repeated
from jaxcode._rows.labels import in_row_order, index_of
from jaxcode._rows.layout import on_host
from jaxcode._rows.numbers import working_type
from jaxcode._rows.precision import are_merged
from jaxcode._rows.reading import read_per_row
from jaxcode._rows.shards import Shards

_HALF = 16  # An integer is kept as its lowest so many bits and the rest. Float32 holds each.
_GLIMPSE = 256


@dataclasses.dataclass(frozen=True)
class Form:
    """The structure of one row's context.

    Attributes:
        types: that of each leaf of integers or booleans, and None for each leaf of floats.
    """

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    types: tuple[np.dtype | None, ...]

    @property
    def width(self) -> int:
        """The length of a flat context."""
        return sum(self._sizes)

    @property
    def _sizes(self) -> list[int]:
        pairs = zip(self.shapes, self.types, strict=True)
        return [math.prod(shape) * (1 if dtype is None else 2) for shape, dtype in pairs]

    def split(self, flat: Float[Any, "*rows c"]) -> list[Any]:
        """The entries that belong to each leaf."""
        ends = itertools.pairwise([0, *itertools.accumulate(self._sizes)])
        return [flat[..., start:stop] for start, stop in ends]

    def unflatten(self, flat: Float[Array, " c"]) -> PyTree:
        """One row's context as the user gave it."""

        def leaf(part: Array, shape: tuple[int, ...], dtype: np.dtype | None) -> Array:
            if dtype is None:
                return part.reshape(shape)
            high, low = part.reshape(-1, 2).astype(jnp.int32).T
            return (high << _HALF | low).astype(dtype).reshape(shape)

        return self.tree.unflatten(map(leaf, self.split(flat), self.shapes, self.types))

    def __str__(self) -> str:
        pairs = zip(self.shapes, self.types, strict=True)
        leaves = [f"{'float' if dtype is None else dtype}{list(shape)}" for shape, dtype in pairs]
        return str(self.tree.unflatten(leaves)).replace("'", "")


class Context(NamedTuple):
    """The leaves of the user's context, with any labels of their rows, and its form."""

    leaves: list[Any]
    form: Form

    @classmethod
    def of(cls, context: PyTree) -> Self:
        """Check the arrays. Each has a leading axis of rows, of length 1 if it serves for all."""
        leaves, tree = jax.tree.flatten(context, _is_list_of_numbers)
        arrays = jax.tree.leaves(context_arrays(context))
        leaves = [
            array if index_of(leaf) is None else leaf
            for leaf, array in zip(leaves, arrays, strict=True)
        ]
        if not arrays or any(array.ndim == 0 or 0 in array.shape[1:] for array in arrays):
            raise ValueError(
                "context must be arrays that have a leading axis of rows, and entries for each, "
                f"but its shapes are {[array.shape for array in arrays]}"
            )
        types = [None if is_float(x) else jax.dtypes.canonicalize_dtype(x.dtype) for x in arrays]
        return cls(leaves, Form(tree, tuple(array.shape[1:] for array in arrays), tuple(types)))

    def beside(self, data: Contents) -> Float[Any, "#rows c"]:
        """The flat contexts of these rows, in their order. One array of floats is not copied."""
        arrays = [
            as_array(leaf, "context")
            if np.shape(leaf)[0] == 1
            else read_per_row(leaf, "context", data)
            for leaf in self.leaves
        ]
        for array in arrays:
            _require_held(array, working_type(data.values))
        if len(counts := {array.shape[0] for array in arrays} - {1}) > 1:
            raise ValueError(f"the arrays of context have unlike numbers of rows: {sorted(counts)}")
        if len(arrays) > 1 and not is_traced(arrays):
            arrays = list(map(on_host, arrays))
        parts = [_flat_floats(array) for array in arrays]
        if len(parts) == 1:
            return parts[0]
        count = next(iter(counts), 1)
        return namespace(*parts).concatenate([repeated(part, count) for part in parts], 1)


def context_arrays(context: PyTree, index: Any = None) -> PyTree:
    """The user's context with arrays as its leaves, in the order of the rows' labels."""

    def convert(leaf: Any) -> Any:
        own = leaf.on_host() if isinstance(leaf, Shards) else in_row_order(leaf, index, "context")
        return as_array(own, "context")

    return jax.tree.map(convert, context, is_leaf=_is_list_of_numbers)


def with_finite_padding(
    context: Float[Any, "#rows c"], form: Form, mask: Any
) -> Float[Any, "rows c"]:
    """Where a point was not observed and its context is not finite, an observed point's stands in.

    That holds for each leaf that has an entry for each of a row's points, which are the mask's
    second axis. Otherwise a gradient of 0 would be multiplied by NaN.
    """
    if mask.ndim < 2 or not (is_traced(context) or not np.isfinite(on_host(context)).all()):
        return context
    if not is_traced((context, mask)):
        context, mask = on_host(context), on_host(mask)
    xp, points = namespace(context, mask), mask.shape[1]
    count = context.shape[0] if mask.shape[0] == 1 else mask.shape[0]
    seen = (repeated(mask, count) > 0).reshape(count, points, -1).any(2, keepdims=True)

    def mended(part: Any, shape: tuple[int, ...]) -> Any:
        if shape[:1] != (points,):
            return part
        part = part.reshape(count, points, -1)
        first = xp.take_along_axis(part, xp.argmax(seen, 1, keepdims=True), 1)
        first = xp.where(xp.isfinite(first), first, 0)
        return xp.where(seen | xp.isfinite(part), part, first).reshape(count, -1)

    return xp.concatenate(list(map(mended, form.split(repeated(context, count)), form.shapes)), 1)


def _is_list_of_numbers(node: object) -> bool:
    return isinstance(node, list) and all(isinstance(x, Number) for x in jax.tree.leaves(node))


def _flat_floats(array: Any) -> Float[Any, "rows c"]:
    flat = array.reshape(array.shape[0], math.prod(array.shape[1:]))
    if is_float(flat):
        return flat if flat.itemsize >= 4 else flat.astype(np.float32)
    bits = flat.astype(np.int32)
    halves = namespace(bits).stack([bits >> _HALF, bits & (2**_HALF - 1)], -1)
    return halves.astype(np.float32).reshape(flat.shape[0], 2 * flat.shape[1])


def _require_held(array: Any, dtype: np.dtype) -> None:
    """Raise if 32 bits cannot tell the values apart, as for timestamps. `dtype` is the rows'."""
    if is_traced(array) or not array.size or array.itemsize <= 4:
        return
    if is_float(array):
        # The last axis may hold different quantities, or one quantity at a row's several points.
        flat, columns = on_host(array).flat, array.shape[-1] if array.ndim > 1 else 1
        by_column = flat[: min(_GLIMPSE, 1 + BLOCK_NUMBERS // columns) * columns]
        glimpses = by_column.reshape(-1, columns), flat[:_GLIMPSE][:, None]
        is_lost = dtype == np.float32 and any(map(are_merged, glimpses))
    else:
        is_lost = max(-int(array.min()), int(array.max())) >= 2**31
    if is_lost:
        raise ValueError(
            f"context holds {array.dtype} values that 32 bits cannot tell apart, up to "
            f"{abs(array).max()}; subtract their offset first"
        )
