"""Reduce the rows to a few statistics, a chunk at a time, on whichever devices hold them."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxcode._core import (
    CACHE_NUMBERS,
    argmin,
    in_order,
    is_small_job,
    kernel,
    namespace,
    profile,
    static_kernel,
)
from jaxcode._rows.chunks import chunk_at, chunk_rows, even_cut, overlapping_chunks
from jaxcode._rows.residence import device_copy
from jaxcode._rows.rows import Rows
from jaxcode._rows.shards import Shards, sharded_array
from jaxcode._rows.training import TrainingBatch, training_chunks, weighted_blocks

# From what is shared, a chunk and that chunk's memory: its statistics and its new memory.
Observer: TypeAlias = Callable[[Any, TrainingBatch, Any], tuple[PyTree, PyTree]]


class Leaders(NamedTuple):
    """The row with the highest score in each of some groups of rows. A pass sums all but these."""

    scores: Float[Array, " *groups"]
    rows: Float[Array, "*groups d"]

    @classmethod
    def of(
        cls, scores: Float[Array, "*kinds rows"], rows: Float[Array, "rows d"], groups: int
    ) -> "Leaders":
        """The best row by each kind of score, in each of so many groups of the rows."""
        padding = [(0, 0)] * (scores.ndim - 1) + [(0, -len(rows) % groups)]
        dealt = jnp.pad(scores, padding, constant_values=-jnp.inf)
        dealt = dealt.reshape(*scores.shape[:-1], -1, groups).swapaxes(-1, -2)
        places = argmin(-dealt) * groups + jnp.broadcast_to(jnp.arange(groups), dealt.shape[:-1])
        return cls(jnp.max(dealt, -1), rows[places])


class Passes:
    """Repeated passes over the same rows, in chunks of at most `most`; by default, the usual.

    `threads` is as for `in_order`.
    """

    def __init__(self, data: Rows, most: int | None = None, *, threads: bool = False) -> None:
        self._data, self._most = data, most or chunk_rows(data.width)
        self._threads = threads and data.source.random_access and not is_small_job()
        self._memory: dict[int, PyTree] = {}
        self._resident: Any = None  # What stays on the device between passes.
        if isinstance(rows := data.values, Shards):
            mask = sharded_array(data.mask)
            self._resident = rows.array, rows.padded(data.shares.astype(data.dtype)), mask
            return
        data.keep_on_device()
        if most and rows.size <= CACHE_NUMBERS and data.source.random_access:
            self._resident = jax.device_put(list(training_chunks(data, most)))

    def run(
        self, observe: Observer, shared: PyTree, first: Callable[[int], PyTree] = lambda size: None
    ) -> PyTree:
        """One pass. `first(size)` is a chunk's memory before its first."""
        if isinstance(rows := self._data.values, Shards):
            return self._run_on_shards(rows, observe, shared, first)
        on_cpu = profile().shares_host_memory
        shared = shared if on_cpu else jax.device_put(shared)
        # Rows that are too many for an accelerator may have too many codes for it as well.
        stays = on_cpu or device_copy(rows) is not None

        def visit(numbered: tuple[int, TrainingBatch]) -> PyTree:
            place, chunk = numbered
            last = self._memory[place] if place in self._memory else first(len(chunk.rows))
            part, memory = _call(observe, shared, chunk, last)
            self._memory[place] = memory if stays else jax.device_get(memory)
            return part

        chunks = enumerate(self._resident or training_chunks(self._data, self._most))
        return functools.reduce(merge, in_order(visit, chunks, threads=self._threads))

    def _run_on_shards(
        self, rows: Shards, observe: Observer, shared: PyTree, first: Callable[[int], PyTree]
    ) -> PyTree:
        if not self._memory:
            pieces, size = even_cut(rows.room, self._most)
            count = pieces * rows.layout.parts
            self._memory[0] = jax.tree.map(
                lambda x: np.broadcast_to(x, (count, *x.shape)), first(size)
            )
        own = _OnEachDevice(observe, self._most, rows.axes)
        total, self._memory[0] = rows.layout.apply(own, shared, *self._resident, self._memory[0])
        return jax.device_get(total)

    def run_anywhere(self, observe: Observer, shared: PyTree) -> PyTree:
        """`run`, for an observer that has no memory and takes NumPy's arrays too.

        On a CPU it gets those: its products are as fast there, and nothing is compiled.
        """
        data = self._data
        if isinstance(data.values, Shards) or not profile().shares_host_memory:
            return self.run(observe, shared)
        with np.errstate(all="ignore"):
            parts = (observe(shared, batch, None)[0] for batch in weighted_blocks(data))
            return functools.reduce(_merged, parts)


@static_kernel("observe", light=True)
def _call(observe: Observer, shared: PyTree, chunk: TrainingBatch, memory: PyTree) -> PyTree:
    return observe(shared, chunk, memory)


def _each(
    on_sums: Callable[..., Array], on_leaders: Callable[..., Leaders], *trees: PyTree
) -> PyTree:
    def apply(*parts: Any) -> Array | Leaders:
        return on_leaders(*parts) if isinstance(parts[0], Leaders) else on_sums(*parts)

    return jax.tree.map(apply, *trees, is_leaf=lambda node: isinstance(node, Leaders))


def _merged(first: PyTree, second: PyTree) -> PyTree:
    """The statistics of two sets of rows together."""

    def better(a: Leaders, b: Leaders) -> Leaders:
        xp, wins = namespace(*a), a.scores >= b.scores
        along = wins.reshape(wins.shape + (1,) * (a.rows.ndim - wins.ndim))
        return Leaders(xp.where(wins, a.scores, b.scores), xp.where(along, a.rows, b.rows))

    return _each(operator.add, better, first, second)


merge = kernel(_merged)


@dataclasses.dataclass(frozen=True)
class _OnEachDevice:
    """A pass over one device's rows. Only its statistics leave the device."""

    observe: Observer
    most: int
    axes: tuple[str, ...]

    def __call__(
        self, shared: PyTree, rows: Array, shares: Array, mask: Array | None, memories: PyTree
    ) -> tuple[PyTree, PyTree]:
        starts, size = overlapping_chunks(len(rows), self.most)

        def part(piece: Int[Array, ""], memory: PyTree) -> tuple[PyTree, PyTree]:
            own, weights, seen = jax.tree.map(
                lambda x: chunk_at(x, starts[piece], size, shares.dtype), (rows, shares, mask)
            )
            unseen = starts[piece] + jnp.arange(size) >= piece * size
            weights = jnp.where(unseen[:, None], weights, 0)
            chunk = TrainingBatch(jnp.where(weights > 0, own, 0), weights[:, 0], seen)
            return self.observe(shared, chunk, memory)

        def add(total: PyTree, piece: tuple[Array, PyTree]) -> tuple[PyTree, PyTree]:
            statistics, memory = part(*piece)
            return merge(total, statistics), memory

        def overall(leaders: Leaders) -> Leaders:
            scores, winners = lax.all_gather(leaders, self.axes)
            best = jnp.argmax(scores, 0, keepdims=True)
            best = best.reshape(best.shape + (1,) * (winners.ndim - best.ndim))
            return Leaders(jnp.max(scores, 0), jnp.take_along_axis(winners, best, 0)[0])

        pieces = jnp.arange(len(starts)), memories
        shapes, _ = jax.eval_shape(part, *jax.tree.map(lambda x: x[0], pieces))
        zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
        total = _each(jnp.asarray, lambda own: own._replace(scores=own.scores - jnp.inf), zeros)
        total, memories = lax.scan(add, total, pieces)
        return _each(lambda own: lax.psum(own, self.axes), overall, total), memories
