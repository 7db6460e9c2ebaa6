"""Keep each query's best rows while chunks go by.

A chunk's scores are first bounded, and only groups of rows whose bound could beat a query's worst
are scored directly. A query whose best rows have many exact ties is scored on the whole chunk.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxcode._compression.screens import Screen, by_decoding, by_tables, has_tables
from jaxcode._core import LoopState, argmin, cast_floats, is_integer, profile, static_kernel
from jaxcode._encoding import decoding_width
from jaxcode._rows import bucket, chunk_rows
from jaxcode._scheme import Scheme

_GROUP = 8  # Rows are looked at only if the least bound of their group is low enough.
_HELD_CHUNKS = 16  # The rows that are being settled may take the memory of so many chunks.
_PATIENCE = 4  # The rounds in a chunk that may bring a query nothing.
_TABLE_QUERIES = 64
_DECODING_QUERIES = 1024


class Best(NamedTuple):
    """The least keys so far, rising, and their rows. A place that is not yet filled has row -1."""

    keys: Float[Array, "queries count"]
    rows: Int[Array, "queries count"]


def block_size(scheme: Scheme, metric: str, queries: int, count: int) -> int:
    """How many queries go through the rows together."""
    most = _TABLE_QUERIES if has_tables(scheme, metric) else _DECODING_QUERIES
    most = min(
        most, max(1, _HELD_CHUNKS * profile().chunk_numbers // (_settled(count) * scheme.width))
    )
    return 1 if queries == 1 else min(most, bucket(queries))


def _settled(count: int) -> int:
    """How many rows of a chunk get their true keys at a time, for each query."""
    return _GROUP * max(1, count // 16)


@static_kernel("metric")
def scan(
    scheme: Scheme,
    packed: UInt8[Array, "rows nbytes"],
    first: Int[Array, ""],
    length: Int[Array, ""],
    queries: Float[Array, "queries d"],
    best: Best,
    metric: str,
) -> Best:
    """Take in the first `length` of these rows, whose numbers begin at `first`."""
    scheme, packed = lax.optimization_barrier((cast_floats(scheme, queries.dtype), packed))
    tabular = has_tables(scheme, metric)
    most = 4 * chunk_rows(
        packed.shape[1] if tabular else max(len(queries), decoding_width(scheme, np.int32))
    )
    size = _GROUP * -(-min(most, len(packed)) // _GROUP)
    packed = jnp.pad(packed, [(0, max(0, size - len(packed))), (0, 0)])

    screener = (by_tables if tabular else by_decoding)(scheme, queries, metric)

    def one_chunk(number: Array, best: Best) -> Best:
        start = jnp.minimum(number * size, len(packed) - size)  # The last overlaps another.
        screen = screener(lax.dynamic_slice_in_dim(packed, start, size))
        places = start + jnp.arange(size, dtype=jnp.int32)
        fresh = (places >= number * size) & (places < length)
        return _merged(best, screen, fresh, first + start)

    return lax.fori_loop(jnp.int32(0), -(-length // size), one_chunk, best)


def _merged(best: Best, screen: Screen, fresh: Bool[Array, " rows"], first: Int[Array, ""]) -> Best:
    """Settle the groups with the least bounds, until no bound is under a query's worst key.

    A settled group's bound is struck out, so there are at most as many rounds as groups. Where ties
    or loose bounds make a query's rounds fruitless, it settles all its other groups at once.
    """
    size, queries = screen.raw.shape
    count = best.keys.shape[1]
    few = min(size, _settled(count)) // _GROUP
    everyone = jnp.arange(queries)

    def settle(best: Best, bounds: Array, own: Array, groups: Int[Array, "own n"]) -> Best:
        """These queries' best rows, once they have seen these groups."""
        places = _GROUP * groups[..., None] + np.arange(_GROUP, dtype=np.int32)[None, None]
        is_new = fresh[places] & (bounds[own[:, None], groups] < jnp.inf)[..., None]
        places = places.reshape(len(own), -1)
        keys = screen.keys(own, places)
        keys = jnp.where(is_new.reshape(keys.shape) & jnp.isfinite(keys), keys, jnp.inf)
        values, order = lax.top_k(-jnp.concatenate([best.keys[own], keys], 1), count)
        rows = jnp.concatenate([best.rows[own], first + places], 1)
        return Best(-values, jnp.take_along_axis(rows, order, 1))

    def is_open(best: Best, bounds: Array) -> Bool[Array, " queries"]:
        return bounds.min(1) < best.keys[:, -1]

    def one_round(state: LoopState) -> LoopState:
        best, bounds, _, misses = state
        groups = argmin(bounds)[:, None] if few == 1 else lax.top_k(-bounds, few)[1]
        new = settle(best, bounds, everyone, groups)
        misses += jnp.all(new.rows == best.rows, 1)
        bounds = bounds.at[everyone[:, None], groups].set(jnp.inf)
        return new, bounds, is_open(new, bounds), misses

    def one_query(state: tuple[Best, Array]) -> tuple[Best, Array]:
        best, waiting = state
        own = jnp.argmax(waiting)[None]
        new = settle(best, bounds, own, jnp.arange(size // _GROUP, dtype=jnp.int32)[None])
        best = Best(*(whole.at[own].set(part) for whole, part in zip(best, new, strict=True)))
        return best, waiting.at[own].set(False)

    # XLA would fuse a plain minimum with the sums before it, and then not vectorise either.
    top = np.iinfo(np.int16).max if is_integer(screen.raw) else np.inf
    window = _GROUP, 1
    least = lax.reduce_window(screen.raw, screen.raw.dtype.type(top), lax.min, window, window).T
    bounds = least * screen.scale[:, None] + screen.offset[:, None]
    bounds = jnp.where(jnp.isnan(bounds), -jnp.inf, bounds)
    bounds = jnp.where(fresh.reshape(1, -1, _GROUP).any(2), bounds, jnp.inf)
    best, bounds, waiting, _ = lax.while_loop(
        lambda state: jnp.any(state[2] & (state[3] < _PATIENCE)),
        one_round,
        (best, bounds, is_open(best, bounds), jnp.zeros(queries, jnp.int32)),
    )
    return lax.while_loop(lambda state: jnp.any(state[1]), one_query, (best, waiting))[0]
