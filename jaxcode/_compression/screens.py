"""Two ways to bound the scores of a chunk of rows for a block of queries, and to settle a few.

A key is a score whose sign makes the least the best.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Num, UInt8

from jaxcode._compression.compress import decoded_bytes
from jaxcode._compression.packing import Packing
from jaxcode._core import divide, epsilon, namespace, normalised, profile
from jaxcode._scheme import Scheme
from jaxcode.decoders._blockwise import picks_one_atom_per_block, split_runs
from jaxcode.decoders._decoder import diagonal_blocks
from jaxcode.decoders._quantizer import as_quantizer, is_own_grid

METRICS = "euclidean", "inner_product", "cosine"
_MOST_TABLES = 128  # Each is a term of one fused sum,
_MOST_ENTRIES = 2**15  # and together they should stay in cache.
_CAP = 8  # Times a table's mean,
_TRIMS = 3  # which is taken again so many times, of the capped entries.
_LEVELS = 32000  # For the sum of the rounded entries, which int16 holds.


class Screen(NamedTuple):
    """Each key is at least `raw * scale + offset`, to the key's own rounding.

    Attributes:
        keys: the true keys, given some queries' numbers, and for each some places in the chunk.
            Bytes that name no member have NaN.
    """

    raw: Num[Array, "rows queries"]
    scale: Float[Array, " queries"]
    offset: Float[Array, " queries"]
    keys: Callable[[Int[Array, " own"], Int[Array, "own few"]], Float[Array, "own few"]]


Screener = Callable[[UInt8[Array, "rows nbytes"]], Screen]


def keys_of(
    metric: str, queries: Float[Any, "queries d"], rows: Float[Any, "queries few d"]
) -> Float[Any, "queries few"]:
    """Straight from the definitions. NumPy's arrays stay on the host."""
    if metric == "euclidean":
        return ((rows - queries[:, None]) ** 2).sum(2)
    if metric == "cosine":
        rows, queries = normalised(rows), normalised(queries)
    return -namespace(rows, queries).sum(rows * queries[:, None], 2)


def by_decoding(scheme: Scheme, queries: Float[Array, "queries d"], metric: str) -> Screener:
    """Decode the chunk, and take one matrix product. It serves any scheme."""
    dtype = queries.dtype
    ones = jnp.ones(len(queries), dtype)
    # Distances are measured from the queries' middle, so that an offset costs no digits.
    middle = jnp.nan_to_num(jnp.nanmedian(queries[:: -(-len(queries) // 8)], 0, keepdims=True))
    trusted = 1 - (8 + math.sqrt(queries.shape[1])) * epsilon(dtype)

    def screen(packed: UInt8[Array, "rows nbytes"]) -> Screen:
        rows = decoded_bytes(scheme, packed, dtype)
        if metric == "euclidean":
            near, asked = rows - middle, queries - middle
            raw = trusted * jnp.sum(near**2, 1, keepdims=True) - near @ (2 * asked.T)
            offset = trusted * jnp.sum(asked**2, 1)
        else:
            unit = normalised if metric == "cosine" else jnp.asarray
            raw = unit(rows) @ -unit(queries).T
            offset = 0 * ones
        return Screen(
            raw, ones, offset, lambda own, places: keys_of(metric, queries[own], rows[places])
        )

    return screen


def has_tables(scheme: Scheme, metric: str) -> bool:
    """Whether a key is a sum of one small table's entry for each index, and that is faster."""
    sizes = scheme.codebook.sizes or ()
    decoder = as_quantizer(scheme.decoder)
    if decoder is None:
        separable = picks_one_atom_per_block(scheme.decoder, scheme.codebook)
    else:
        plain = len(decoder.trellises) == 1 and decoder.limits is None
        separable = plain and decoder.method == "product" and is_own_grid(decoder, scheme.codebook)
        separable = separable and len(decoder.trellises[0].gains) == 1
    small = len(sizes) <= _MOST_TABLES and sum(sizes) <= _MOST_ENTRIES
    pays = small and profile().shares_host_memory
    return separable and pays and scheme.domain is None and metric != "cosine"


def by_tables(scheme: Scheme, queries: Float[Array, "queries d"], metric: str) -> Screener:
    """Asymmetric distance computation, in int16 rounded down, with the queries side by side."""
    packing = Packing.of(scheme)
    tables, constant = _tables(scheme, queries, metric)
    lowest = tables.min(1, keepdims=True)
    # A capped entry is still a lower bound, and far centres then leave the others their digits.
    excess = tables - lowest
    typical = excess.mean(1, keepdims=True)
    for _ in range(_TRIMS):
        typical = jnp.minimum(excess, _CAP * typical).mean(1, keepdims=True)
    excess = jnp.minimum(excess, _CAP * typical)
    scale = jnp.sum(excess.max(1), 0) / _LEVELS
    rounded = jnp.floor(divide(excess, scale[None, None])).astype(jnp.int16)
    offset = constant + lowest.sum((0, 1))
    offset -= scale + len(tables) * epsilon(offset) * abs(offset)  # For the rounding of these sums.
    factors = jnp.arange(len(tables))[None, None]

    def screen(packed: UInt8[Array, "rows nbytes"]) -> Screen:
        indices = jnp.minimum(packing.unpack(packed), tables.shape[1] - 1)
        terms = [
            table.at[column].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for table, column in zip(rounded, indices.T, strict=True)
        ]
        raw = sum(terms[1:], terms[0])

        def keys(own: Int[Array, " own"], places: Int[Array, "own few"]) -> Array:
            found = tables[factors, indices[places], own[:, None, None]].sum(2)
            found += constant[own][:, None]
            return jnp.where(
                packing.is_full or packing.names_member(packed)[places], found, jnp.nan
            )

        return Screen(raw, scale, offset, keys)

    return screen


def _tables(
    scheme: Scheme, queries: Float[Array, "queries d"], metric: str
) -> tuple[Float[Array, "factors size queries"], Float[Array, " queries"]]:
    """Each entry's part of each query's key, and the part that all rows share."""
    constant = jnp.zeros(len(queries), queries.dtype)
    entries: Any = diagonal_blocks(scheme.decoder)
    if (decoder := as_quantizer(scheme.decoder)) is None:
        runs = split_runs(queries, len(entries)).swapaxes(1, 2)
    else:
        (product,) = decoder.trellises
        entries = product.tables * product.gains[0]
        asked = queries - decoder.mean[None] if metric == "euclidean" else queries
        along = asked @ product.axes.T
        runs = along.T.reshape(len(entries), -1, len(queries))
        across = jnp.sum((asked - along @ product.axes) ** 2, 1)
        constant = across if metric == "euclidean" else -queries @ decoder.mean
    if metric == "euclidean":
        return jnp.sum((entries[..., None] - runs[:, None]) ** 2, 2), constant
    return -entries @ runs, constant
