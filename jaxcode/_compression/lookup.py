"""A few queries against a quantizer's bytes, by look-up tables.

A query's inner product with a row's table sum y is a sum of one entry from each table. With |y|^2
that bounds every key from below, so only the few rows whose bound is low enough are decoded.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxcode._compression.packing import Packing
from jaxcode._compression.scan import Best
from jaxcode._core import cast_floats, epsilon, in_order, kernel, norm, normalised, static_kernel
from jaxcode._encoding import decoding_width, output_type
from jaxcode._rows import chunks, map_rows, read
from jaxcode._scheme import Scheme, quantizer_of
from jaxcode.decoders import Quantizer
from jaxcode.decoders._quantizer import as_quantizer, is_own_grid, table_sum

_MOST_TERMS = 512  # Each is a part of one fused sum, which takes long to compile.
_WIDEST_FIELD = 16  # In bits, so that it lies within three bytes.
_LEAST_ROWS = 4096  # Fewer are decoded sooner than the tables are built.
_TERMS_PER_ENTRY = 8  # Decoding one entry of a row takes about as long as so many look-ups.
_LARGEST = 1e14
_SEGMENT_ROWS = 2**16
_ROUNDINGS = 16  # By which a sum of look-ups may be off, in units of its largest terms.
_FIRST_ROUND = (
    4  # Times `count`: the rows that are settled first. Each later round has twice those.
)

Settle = Callable[[Int[np.ndarray, " few"], Float[np.ndarray, " few"]], Float[np.ndarray, " few"]]


class _Tables(NamedTuple):
    """Some vectors' inner products with each entry, in the order of the bits that name it."""

    stages: Float[Array, "vectors stages size"]
    trellises: tuple[Float[Array, "vectors steps entries"], ...]
    gains: tuple[Float[Array, " levels"], ...]
    reaches: Float[Array, " vectors"]  # A bound on the sum of any row's absolute terms.
    constants: Float[Array, " 2"]


def has_sums(scheme: Scheme) -> bool:
    """Whether the scheme is a quantizer whose tables are each named by a short run of bits."""
    decoder = as_quantizer(scheme.decoder)
    if decoder is None or not is_own_grid(decoder, scheme.codebook):
        return False
    entries = [decoder.centres.shape[1], *(own.tables.shape[1] for own in decoder.trellises)]
    is_binary = all(size & (size - 1) == 0 for size in decoder.sizes)
    is_confined = scheme.domain is not None or decoder.limits is not None
    is_short = _terms(decoder) <= _MOST_TERMS and max(entries) <= 2**_WIDEST_FIELD
    return is_binary and is_short and (is_corrected(scheme) or not is_confined)


def is_corrected(scheme: Scheme) -> bool:
    """Whether a network moves the rows off their table sums."""
    decoder = as_quantizer(scheme.decoder)
    return decoder is not None and decoder.network is not None


def tables_pay(scheme: Scheme, queries: int, rows: int) -> bool:
    """Whether look-ups for each query take less time than decoding every row once."""
    is_few = 0 < queries * _terms(quantizer_of(scheme)) <= _TERMS_PER_ENTRY * scheme.width
    return rows >= _LEAST_ROWS and (queries == 1 or is_few)


def are_in_range(scheme: Scheme, norms: np.ndarray, queries: np.ndarray) -> bool:
    """Whether float32 holds the squares from which bounds are made."""
    largest = max(float(np.abs(x).max()) for x in (norms, queries, quantizer_of(scheme).mean))
    return float(norms.max()) > 1 / _LARGEST and largest < _LARGEST


def _terms(decoder: Quantizer) -> int:
    return len(decoder.centres) + sum(len(trellis.tables) for trellis in decoder.trellises)


def sum_norms(scheme: Scheme, packed: UInt8[np.ndarray, "rows nbytes"]) -> np.ndarray:
    """|y| for each row, in float32. Unlike its square, that has the range of the rows."""
    shared = quantizer_of(scheme), np.zeros((), output_type(scheme))
    width = decoding_width(scheme, np.int32)
    return np.asarray(map_rows(_norms_chunk, shared, [packed], np.uint8, width, threads=True))


@kernel
def _norms_chunk(shared: tuple[Quantizer, Array], count: Array, packed: Array) -> Array:
    decoder = cast_floats(shared[0], shared[1].dtype)
    sums = jax.vmap(functools.partial(table_sum, decoder))(Packing(decoder.sizes).unpack(packed))
    return norm(sums).astype(jnp.float32)


def looked_up(
    scheme: Scheme,
    packed: UInt8[np.ndarray, "rows nbytes"],
    norms: Float[np.ndarray, " rows"] | None,
    query: Float[np.ndarray, " d"],
    count: int,
    metric: str,
    settle: Settle,
) -> Best:
    """One query's best rows. `settle` gives rows' keys, from their numbers and their bounds."""
    decoder = quantizer_of(scheme)
    tables = _tables(decoder, query, metric)
    layout = Packing(decoder.sizes), tuple(trellis.span for trellis in decoder.trellises)
    keys, rows = np.full(count, np.inf, query.dtype), np.full(count, -1)

    def bounds(segment: tuple[slice, int]) -> Array:
        which, size = segment
        own = None if norms is None else read(norms[:, None], which, np.float32, size)
        return _bounds(tables, read(packed, which, np.uint8, size), own, layout, metric)

    segments = list(chunks(len(packed), _SEGMENT_ROWS))
    for (which, _), found in zip(segments, in_order(bounds, segments, threads=True), strict=True):
        low = np.asarray(found)[: which.stop - which.start]
        waiting = np.flatnonzero(low < keys[-1])
        for size in _round_sizes(count):
            if len(waiting) > size and rows[-1] >= 0:  # A copy of the worst row cannot beat it.
                waiting = waiting[(packed[which.start + waiting] != packed[rows[-1]]).any(1)]
            if not len(waiting):
                break
            order = np.argpartition(low[waiting], min(size, len(waiting)) - 1)
            taken, waiting = waiting[order[:size]], waiting[order[size:]]
            new = settle(which.start + taken, low[taken])
            keys = np.r_[keys, np.where(np.isfinite(new), new, np.inf)]
            rows = np.r_[rows, which.start + taken]
            best = np.lexsort((rows, keys))[:count]
            keys, rows = keys[best], rows[best]
            waiting = waiting[low[waiting] < keys[-1]]
    return Best(keys, rows.astype(np.int32))  # type: ignore[arg-type]


def _round_sizes(count: int) -> Iterator[int]:
    size = _FIRST_ROUND * count
    while True:
        yield size
        size *= 2


@static_kernel("metric", light=True)
def _tables(decoder: Quantizer, query: Float[Array, " d"], metric: str) -> _Tables:
    decoder = cast_floats(decoder, query.dtype)
    mean = decoder.mean
    if metric == "euclidean":
        vectors, constants = (query - mean)[None], [jnp.sum((query - mean) ** 2)] * 2
    elif metric == "inner_product":
        vectors, constants = query[None], [query @ mean] * 2
    else:  # A row's norm needs its product with the mean too.
        vectors = jnp.stack([normalised(query), mean])
        constants = list(vectors @ mean)
    stages = jnp.einsum("vd,sed->vse", vectors, decoder.centres)
    reaches = norm(vectors) * jnp.sum(jnp.max(norm(decoder.centres), 1))
    trellises = []
    for trellis in decoder.trellises:
        steps, _, run = trellis.tables.shape
        along = (vectors @ trellis.axes.T).reshape(-1, steps, run)
        table = jnp.einsum("vsr,ser->vse", along, trellis.tables)
        reaches += jnp.max(jnp.abs(trellis.gains)) * jnp.sum(jnp.max(jnp.abs(table), 2), 1)
        # A register's oldest symbol is its highest, and lies lowest in the bytes.
        digits = table.reshape(-1, *[trellis.branches] * trellis.span)
        trellises.append(digits.transpose(0, *range(trellis.span, 0, -1)).reshape(table.shape))
    gains = tuple(trellis.gains for trellis in decoder.trellises)
    return _Tables(stages, tuple(trellises), gains, reaches, jnp.stack(constants))


@static_kernel("layout", "metric")
def _bounds(
    tables: _Tables,
    packed: UInt8[Array, "rows nbytes"],
    norms: Float[Array, "rows 1"] | None,
    layout: tuple[Packing, tuple[int, ...]],
    metric: str,
) -> Float[Array, " rows"]:
    """A lower bound on each row's key, which is -inf where that overflows."""
    products = [_products(tables, vector, packed, *layout) for vector in range(len(tables.reaches))]
    (first, second), rounding = tables.constants, _ROUNDINGS * epsilon(tables.constants)
    slack = rounding * tables.reaches
    lengths = None if norms is None else norms[:, 0].astype(first.dtype)
    stored = _ROUNDINGS * epsilon(np.float32)
    if lengths is None or metric == "inner_product":
        low = -(products[0] + first) - slack[0] - rounding * abs(first)
    elif metric == "euclidean":
        low = (1 - stored) * lengths**2 + (1 - rounding) * first - 2 * (products[0] + slack[0])
    else:
        top = products[0] + first + slack[0] + rounding * abs(first)
        squares = lengths**2 + 2 * products[1] + second
        doubt = stored * lengths**2 + 2 * slack[1] + rounding * second
        squares = jnp.where(top > 0, jnp.maximum(squares - doubt, 0), squares + doubt)
        low = jnp.where(top == 0, 0, -top * jax.lax.rsqrt(squares))
    return jnp.where(jnp.isfinite(low), low, -jnp.inf)


def _products(
    tables: _Tables, vector: int, packed: Array, packing: Packing, spans: tuple[int, ...]
) -> Any:
    """Each row's table sum times one of the vectors."""

    def entry(table: Array, factor: int, span: int = 1) -> Array:
        first, skipped = divmod(int(packing.starts[factor]), 8)
        width = span * int(packing.widths[factor])
        reach = -(-(skipped + width) // 8)
        parts = [packed[:, first + byte].astype(jnp.int32) << 8 * byte for byte in range(reach)]
        field = sum(parts, jnp.zeros(len(packed), jnp.int32)) >> skipped & 2**width - 1
        return table.at[field].get(mode="promise_in_bounds", wrap_negative_indices=False)

    factor = tables.stages.shape[1]
    total: Any = sum(entry(table, stage) for stage, table in enumerate(tables.stages[vector]))
    for steps, gains, span in zip(tables.trellises, tables.gains, spans, strict=True):
        part = sum(entry(table, factor + step, span) for step, table in enumerate(steps[vector]))
        factor += steps.shape[1] + span - 1
        total += part * (entry(gains, factor) if len(gains) > 1 else gains[0])
        factor += len(gains) > 1
    return total
