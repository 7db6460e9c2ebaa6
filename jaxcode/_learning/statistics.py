"""Reduce the rows to a few statistics, a chunk at a time, on whichever devices hold them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import argmin, choose, kernel, static_kernel
from jaxcode._learning.training_set import TrainingSet
from jaxcode._rows import Shards, Stream, chunk_rows

_RESIDENT = 2**24  # Rows with no more entries than this stay on the device between passes.

# From what is shared, and a chunk's rows, shares, mask and memory: its statistics and memory.
Observer = Callable[..., tuple["Statistics", Any]]


class Leaders(NamedTuple):
    """The row with the highest score in each of some contests."""

    scores: Float[Array, " *contests"]
    rows: Float[Array, "*contests d"]

    @classmethod
    def of(
        cls, scores: Float[Array, "*kinds rows"], rows: Float[Array, "rows d"], groups: int
    ) -> "Leaders":
        """Hold a contest for each kind of score in each of `groups` runs of the rows."""
        padding = [(0, 0)] * (scores.ndim - 1) + [(0, -len(rows) % groups)]
        dealt = jnp.pad(scores, padding, constant_values=-jnp.inf)
        dealt = dealt.reshape(*scores.shape[:-1], -1, groups).swapaxes(-1, -2)
        places = argmin(-dealt) * groups + jnp.broadcast_to(jnp.arange(groups), dealt.shape[:-1])
        return cls(jnp.max(dealt, -1), rows[places])


class Statistics(NamedTuple):
    """All that an update needs to know of the rows."""

    sums: Any
    leaders: Leaders | None = None


class Passes:
    """Repeated passes over the same rows, for work of `width` numbers per row."""

    def __init__(self, data: TrainingSet, width: int = 0) -> None:
        self._data, self._width, self._memory = data, width, dict[int, Any]()
        self._resident: Any = None
        if isinstance(rows := data.rows, Shards):
            self._resident = rows.padded(data.shares.astype(data.dtype))
        elif width and rows.size <= _RESIDENT and not isinstance(rows, Stream):
            self._resident = jax.device_put(list(data.chunks(width)))

    @property
    def only_chunk(self) -> Any:
        """The rows, shares and mask, if they are one chunk on the device; otherwise None."""
        single = isinstance(self._resident, list) and len(self._resident) == 1
        return self._resident[0] if single else None

    def run(
        self, observe: Observer, shared: Any, first: Callable[[int], Any] = lambda size: None
    ) -> Statistics:
        """One pass. `first(size)` is a chunk's memory before its first; sharded rows keep none."""
        if isinstance(rows := self._data.rows, Shards):
            most = chunk_rows(max(self._data.width, self._width))
            own = _OnEachDevice(observe, most, rows.layout.axes)
            return jax.device_get(rows.layout.apply(own, shared, rows.array, self._resident)[0])
        parts = self._parts(observe, shared, first)
        # Waiting for the chunk before keeps at most two of them in memory.
        return functools.reduce(
            lambda total, part: _merge(jax.block_until_ready(total), part), parts
        )

    def _parts(self, observe: Observer, shared: Any, first: Any) -> Iterator[Statistics]:
        for place, chunk in enumerate(self._resident or self._data.chunks(self._width)):
            last = self._memory[place] if place in self._memory else first(len(chunk[0]))
            part, self._memory[place] = _call(observe, shared, *chunk, last)
            yield part


@static_kernel("observe")
def _call(observe: Observer, *arguments: Any) -> tuple[Statistics, Any]:
    return observe(*arguments)


@kernel
def _merge(first: Statistics, second: Statistics) -> Statistics:
    sums, leaders = jax.tree.map(jnp.add, first.sums, second.sums), first.leaders
    if leaders is not None and second.leaders is not None:
        leaders = choose(leaders.scores >= second.leaders.scores, leaders, second.leaders)
    return Statistics(sums, leaders)


@dataclasses.dataclass(frozen=True)
class _OnEachDevice:
    """A pass over one device's rows. Only its statistics leave the device."""

    observe: Observer
    most: int
    axes: tuple[str, ...]

    def __call__(self, shared: Any, rows: Array, shares: Array) -> tuple[Statistics, None]:
        pieces = -(-len(rows) // self.most)
        size = -(-len(rows) // pieces)

        def part(piece: Array) -> Statistics:
            # The last chunk overlaps the one before it, where its rows get no share.
            start = jnp.minimum(piece * size, len(rows) - size)
            own, weights = (lax.dynamic_slice_in_dim(x, start, size) for x in (rows, shares))
            weights = jnp.where(start + jnp.arange(size) >= piece * size, weights, 0)
            return self.observe(
                shared, own.reshape(size, -1).astype(shares.dtype), weights, None, None
            )[0]

        shapes = jax.eval_shape(part, np.int32(0))
        total = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
        if total.leaders is not None:
            total = total._replace(
                leaders=total.leaders._replace(scores=total.leaders.scores - jnp.inf)
            )
        total = lax.fori_loop(0, pieces, lambda piece, total: _merge(total, part(piece)), total)
        leaders = None
        if total.leaders is not None:
            scores, winners = lax.all_gather(total.leaders, self.axes)
            best = jnp.argmax(scores, 0, keepdims=True)[..., None]
            leaders = Leaders(jnp.max(scores, 0), jnp.take_along_axis(winners, best, 0)[0])
        return Statistics(lax.psum(total.sums, self.axes), leaders), None
