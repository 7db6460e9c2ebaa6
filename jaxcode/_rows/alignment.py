"""Blocks of rows, each with its part of the masks and starts that go with them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import export

from jaxcode._core import is_traced
from jaxcode._rows.inputs import Rows
from jaxcode._rows.source import Source, is_array


def repeated(mask: Any, count: int) -> Any:
    """A mask for `count` rows, with no copy of one that serves for all."""
    if mask is None or not is_array(mask) or mask.shape[0] == count:
        return mask
    if is_traced(mask) or export.is_symbolic_dim(count):
        return jnp.broadcast_to(mask, (count, *mask.shape[1:]))
    return np.broadcast_to(np.asarray(mask), (count, *mask.shape[1:]))


def aligned(
    numbered: Iterable[tuple[int, Rows]], others: Sequence[Rows | None]
) -> Iterator[tuple[Any, ...]]:
    """Each block after its number, and then its part of the others. One row may serve for all.

    Any other that is not an array must have blocks of the same size.
    """
    readers = {place: own.blocks() for place, own in enumerate(others) if isinstance(own, Source)}
    lengths = {len(own) for own in others if own is not None and is_array(own)} - {1}
    end = 0
    for first, block in numbered:
        start = end
        end = end + len(block)
        if any(length < end for length in lengths):
            break
        parts = [
            _next_part(readers[place], block) if place in readers else _part(own, start, end)
            for place, own in enumerate(others)
        ]
        yield first, block, *parts
    if lengths - {end}:
        raise ValueError(f"a mask or init must have an entry for each row, but has {min(lengths)}")
    if any(next(reader, None) for reader in readers.values()):
        raise ValueError(f"mask must have an entry for each row, but has more than the {end}")


def _part(array: Rows | None, start: int, end: int) -> Rows | None:
    return repeated(array if array is None or len(array) == 1 else array[start:end], end - start)


def _next_part(reader: Iterator[tuple[int, np.ndarray]], block: Rows) -> np.ndarray:
    _, part = next(reader, (0, np.zeros(0)))
    if len(part) != len(block):
        raise ValueError("mask must have an entry for each row, but its batches have another total")
    return part.reshape(block.shape)
