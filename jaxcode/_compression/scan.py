"""Keep each query's best rows while chunks go by."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Num, UInt8

from jaxcode._compression.screens import Screen, by_decoding, by_tables, has_tables
from jaxcode._core import LoopState, cast_floats, profile, static_kernel
from jaxcode._rows import bucket, chunk_rows
from jaxcode._scheme import Scheme

_GROUP = 16  # Rows are looked at only if the least bound of their group is low enough.
_TABLE_QUERIES = 64
_DECODING_QUERIES = 1024


class Best(NamedTuple):
    """The least keys so far, rising, and their rows. A place that is not yet filled has row -1."""

    keys: Float[Array, "*blocks queries count"]
    rows: Int[Array, "*blocks queries count"]


def block_size(scheme: Scheme, metric: str, queries: int, count: int) -> int:
    """How many queries go through the rows together."""
    most = _TABLE_QUERIES if has_tables(scheme, metric) else _DECODING_QUERIES
    most = min(most, max(1, 4 * profile().chunk_numbers // (_settled(count) * scheme.width)))
    return 1 if queries == 1 else min(most, bucket(queries))


def _settled(count: int) -> int:
    """How many rows of a chunk get their true keys at a time, for each query."""
    return max(4, count // 4)


@static_kernel("metric")
def scan(
    scheme: Scheme,
    packed: UInt8[Array, "rows nbytes"],
    first: Int[Array, ""],
    length: Int[Array, ""],
    queries: Float[Array, "blocks queries d"],
    best: Best,
    metric: str,
) -> Best:
    """Take in the first `length` of these rows, whose numbers begin at `first`."""
    scheme, packed = lax.optimization_barrier((cast_floats(scheme, queries.dtype), packed))
    tabular = has_tables(scheme, metric)
    most = 4 * chunk_rows(packed.shape[1] if tabular else max(queries.shape[1:]))
    size = _GROUP * -(-min(most, len(packed)) // _GROUP)
    packed = jnp.pad(packed, [(0, max(0, size - len(packed))), (0, 0)])

    def one_block(block: tuple[Array, Best]) -> Best:
        screener = (by_tables if tabular else by_decoding)(scheme, block[0], metric)

        def one_chunk(number: Array, best: Best) -> Best:
            start = jnp.minimum(number * size, len(packed) - size)  # The last overlaps another.
            screen = screener(lax.dynamic_slice_in_dim(packed, start, size))
            places = start + jnp.arange(size, dtype=jnp.int32)
            fresh = (places >= number * size) & (places < length)
            raw = jnp.where(fresh[:, None], screen.raw, _largest(screen.raw))
            return _merged(best, screen._replace(raw=raw), first + start)

        return lax.fori_loop(jnp.int32(0), -(-length // size), one_chunk, block[1])

    return lax.map(one_block, (queries, best))


def _largest(raw: Num[Array, "..."]) -> np.generic:
    return raw.dtype.type(np.iinfo(raw.dtype).max if raw.dtype.kind == "i" else np.inf)


def _merged(best: Best, screen: Screen, first: Int[Array, ""]) -> Best:
    """Settle the rows with the least bounds, until no bound is under a query's worst key.

    A settled row's bound is struck out, so there are at most as many rounds as rows.
    """
    size, queries = screen.raw.shape
    groups = size // _GROUP
    count = best.keys.shape[1]
    few = min(groups, _settled(count))
    struck = _largest(screen.raw)
    own = jnp.arange(queries)[:, None]

    def bounds(raw: Num[Array, "queries n"]) -> Float[Array, "queries n"]:
        values = raw * screen.scale[:, None] + screen.offset[:, None]
        return jnp.where((raw < struck) & (values < jnp.inf), values, jnp.inf)

    def is_open(state: LoopState) -> Array:
        best, _, least = state
        return jnp.any(least.min(1) < best.keys[:, -1])

    def settle(state: LoopState) -> LoopState:
        best, raw, least = state
        _, chosen = lax.top_k(-least, few)
        members = chosen[..., None] + groups * np.arange(_GROUP, dtype=np.int32)[None, None]
        members = members.reshape(queries, -1)
        lows, which = lax.top_k(-bounds(raw[members, own]), few)
        places = members[own, which]
        raw = raw.at[places, own].set(struck)
        remaining = bounds(raw[members, own]).reshape(queries, few, _GROUP).min(2)
        keys = screen.keys(places)
        keys = jnp.where((lows > -jnp.inf) & (keys < jnp.inf), keys, jnp.inf)
        values, order = lax.top_k(-jnp.concatenate([best.keys, keys], 1), count)
        rows = jnp.concatenate([best.rows, first + places], 1)[own, order]
        return Best(-values, rows), raw, least.at[own, chosen].set(remaining)

    least = bounds(screen.raw.reshape(_GROUP, groups, queries).min(0).T)
    return lax.while_loop(is_open, settle, (best, screen.raw, least))[0]
