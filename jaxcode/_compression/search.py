"""`search`: each query's best rows, from their bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, UInt8

from jaxcode._arguments import whole
from jaxcode._binding import with_rows
from jaxcode._compression.candidates import checked_candidates, decoded_keys, ranked
from jaxcode._compression.lookup import are_in_range, has_sums, is_corrected, looked_up, tables_pay
from jaxcode._compression.packing import Packing, packed_rows
from jaxcode._compression.scan import Best, block_size, scan
from jaxcode._compression.screens import METRICS, has_tables, keys_of
from jaxcode._core import (
    BLOCK_NUMBERS,
    MOST_NUMBERS,
    committed_device,
    in_order,
    is_traced,
    is_tracing,
    namespace,
    public,
)
from jaxcode._core.display import columns_table, is_readable
from jaxcode._encoding import output_type
from jaxcode._origin import centred, origin_of
from jaxcode._rows import (
    Rows,
    Stored,
    blocks,
    bucket,
    fetch,
    in_blocks,
    is_array,
    is_on_accelerator,
    less,
    on_host,
    read,
    require_finite,
    require_no_underflow,
    spooled,
)
from jaxcode._scheme import Scheme, is_affine, is_all_built_in, operations, unannotated
from jaxcode.decoders._quantizer import as_quantizer

_MOST_ROWS = 2**31 - 1  # Row numbers are int32.
_SEGMENT_BYTES = 2**25  # Of packed rows, in one call of the kernel.
_LOOK_UP = 8  # Multiplications that take as long as one.
_SEGMENT_WORK = 2**35  # Multiplications in one call, so that Ctrl-C is heard in a second.
_SHORTLIST, _CORRECTED_SHORTLIST = 10, 100  # Times `count`.


class Neighbours(NamedTuple):
    """Each query's best rows, best first.

    Attributes:
        indices: their numbers.
        scores: their squared distances, inner products or cosines.
    """

    indices: Int[Array, "queries count"]
    scores: Float[Array, "queries count"]

    def _repr_html_(self) -> str | None:
        if not is_readable(self.scores, 2) or not len(self.scores):
            return None
        first = {"index": np.asarray(self.indices)[0], "score": np.asarray(self.scores)[0]}
        return columns_table(f"Neighbours of the first query, of {len(self.scores):,}", first)


class _Segment(NamedTuple):
    """A run of rows, padded to one of a few sizes; the number of its first, and its true length."""

    packed: UInt8[Any, "size nbytes"]
    first: np.int32
    length: np.int32


@public
def search(
    scheme: Scheme,
    packed: UInt8[ArrayLike, "rows nbytes"],
    queries: Float[ArrayLike, "queries ..."],
    count: int = 10,
    *,
    metric: str = "euclidean",
    candidates: Int[ArrayLike, "queries m"] | None = None,
    originals: Float[ArrayLike, "rows ..."] | None = None,
    shortlist: int | None = None,
) -> Neighbours:
    """Find each query's best rows by a scan of all the bytes, a chunk at a time.

    The result is that of brute force on `decompress(scheme, packed)`, apart from rounding and the
    choice among ties. Under `jit`, bytes that name no member are never found, and a query that is
    not finite gets the index -1 and the score NaN. For one query at a time, use an `Index`.

    Args:
        scheme: the one that `compress` was given.
        packed: uint8, of shape (rows, nbytes); or an iterable of such batches. Under 2^31 rows.
        queries: rows, which are not quantised.
        count: how many rows to find for each query.
        metric: "euclidean" for the least squared distance; "inner_product" or "cosine" for the
            greatest of those. A row of zeros has the cosine 0.
        candidates: the only rows to rank for each query, with -1 for none. A repeat counts once.
            If they are too few, the last places have the index -1 and the score NaN.
        originals: the rows that were compressed, in that order, such as a memory map. With
            them, each query's `shortlist` is ranked again, and the scores are the originals'.
        shortlist: by default, ten times `count`.

    Returns:
        `Neighbours`: `indices` and `scores`, each of shape (queries, count), best first.

    References:
        Jégou, Douze and Schmid (2011), Product quantization for nearest neighbor search.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Basis(3), jc.decoders.Linear([[0.0], [5.0], [9.0]]))
    >>> found = jc.search(scheme, jc.compress(scheme, [[9.0], [0.0], [5.0]]), [[6.0]], 2)
    >>> found.indices.tolist(), found.scores.tolist()
    ([[2, 0]], [[1.0, 9.0]])
    """
    codes = packed_rows(Packing.of(scheme), packed)
    if is_array(codes) and codes.ndim != 2:
        raise ValueError(f"packed must have shape (rows, nbytes), not {codes.shape}")
    return searched(scheme, codes, None, queries, count, metric, candidates, originals, shortlist)


def searched(
    scheme: Scheme,
    codes: Stored,
    norms: Float[np.ndarray, " rows"] | None,
    queries: Float[ArrayLike, "queries ..."],
    count: int,
    metric: str,
    candidates: Any,
    originals: Float[ArrayLike, "rows ..."] | None,
    shortlist: int | None,
) -> Neighbours:
    """`search` of bytes that have been checked, with the norms of their table sums if known."""
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"metric must be one of {METRICS}, not {metric!r}")
    scheme, given = with_rows(scheme, queries, "queries", empty=True)
    given = given.whole()
    if not is_traced(given):
        require_finite(given)
    dtype = np.result_type(given.dtype, output_type(scheme))
    count = whole("count", count)
    wanted = count
    exact = None
    if originals is not None:
        exact = Rows.of(originals, "originals", shape=scheme.decoded_shape, columns=given.columns)
        exact = exact.whole(gaps=True) if is_traced((given, codes)) else spooled(exact)
        wanted = _SHORTLIST * count if shortlist is None else whole("shortlist", shortlist, count)
        wanted = max(count, min(wanted, len(exact)))
    elif shortlist is not None and not (norms is not None and is_corrected(scheme)):
        raise ValueError("a shortlist is ranked again by the original rows; pass originals=")
    listed = 0 if shortlist is None else whole("shortlist", shortlist, count)
    least = count if candidates is None else 0
    if is_array(codes):
        _require_rows(len(codes), least, exact)
    if candidates is not None:
        if not is_array(codes):
            raise ValueError("candidates need packed as one array, such as a memory map")
        candidates = checked_candidates(candidates, len(given), len(codes))
    if len(given) * wanted > MOST_NUMBERS:
        raise ValueError(
            f"{len(given):,} queries with {wanted:,} rows each are over 2^28 results; "
            "pass fewer queries at a time"
        )

    def find(near: Scheme, flat: Any) -> tuple[Best, int]:
        if candidates is not None:
            return ranked(near, codes, flat, candidates, wanted, metric), len(codes)
        if not _suits_tables(near, codes, norms, flat, metric):
            return _scanned(near, codes, flat, wanted, metric)
        rough = max(wanted, listed, _CORRECTED_SHORTLIST * count)
        return _by_tables(near, on_host(codes), norms, flat, wanted, rough, metric), len(codes)

    best, total = _about_origin(find, unannotated(scheme), given, dtype, metric)
    _require_rows(total, least, exact)
    if exact is not None:
        best = Best(_true_keys(exact, given, dtype, best.rows, metric), best.rows)
    xp = namespace(*best)
    order = xp.lexsort((best.rows, best.keys), axis=1)[:, :count]
    keys, rows = (xp.take_along_axis(own, order, 1) for own in best)
    scores = xp.where(rows < 0, np.nan, keys if metric == "euclidean" else 0 - keys)
    if not is_traced(rows):
        expected = count if candidates is None else np.minimum(count, (candidates >= 0).sum(1))
        if (lost := (np.asarray(rows) >= 0).sum(1) < expected).any():
            raise ValueError(f"the scores of query {np.argmax(lost)} overflow {dtype}")
    scores = scores.astype(dtype)
    if not is_traced((scores, given)):
        require_no_underflow(given.values, abs(scores))
    return jax.device_put(Neighbours(rows, scores), _device_of(given.values))


def _device_of(array: Any) -> Any:
    return None if is_traced(array) else committed_device(array)


def _about_origin(
    find: Callable[[Scheme, Any], tuple[Best, int]],
    scheme: Scheme,
    queries: Rows,
    dtype: np.dtype,
    metric: str,
) -> tuple[Best, int]:
    """`find` about the scheme's origin. That changes no distance, and no order of products."""
    origin = origin_of(scheme) if dtype == np.float32 and metric != "cosine" else None
    asked = less(queries, origin).whole() if metric == "euclidean" else queries
    flat = asked.values.reshape(len(asked), scheme.width)
    near = centred(scheme, origin).replace(starts=None)
    best, total = find(near, flat.astype(dtype))
    if origin is None or metric == "euclidean":
        return best, total
    keys = best.keys if is_traced(best) else np.asarray(best.keys)
    return best._replace(keys=keys - (flat @ origin)[:, None]), total


def _suits_tables(scheme: Scheme, codes: Stored, norms: Any, queries: Any, metric: str) -> bool:
    if is_traced((scheme, codes, queries)) or is_tracing() or not is_array(codes):
        return False
    if not has_sums(scheme) or has_tables(scheme, metric) or is_on_accelerator(codes):
        return False
    has_enough = norms is not None or (metric == "inner_product" and not is_corrected(scheme))
    pays = has_enough and tables_pay(scheme, len(queries), len(codes))
    return pays and (norms is None or are_in_range(scheme, norms, on_host(queries)))


def _by_tables(
    scheme: Scheme, codes: Any, norms: Any, queries: Any, count: int, shortlist: int, metric: str
) -> Best:
    """Each query's best rows; or with a network, the best of a shortlist by their table sums."""
    queries = on_host(queries)

    def best_rows(query: Float[np.ndarray, " d"]) -> Best:
        def decoded(rows: np.ndarray, bounds: np.ndarray) -> np.ndarray:
            return decoded_keys(scheme, codes, query[None], rows[None], metric)[0]

        if is_corrected(scheme):
            size = min(shortlist, len(codes))
            return looked_up(scheme, codes, norms, query, size, metric, lambda _, bounds: bounds)
        return looked_up(scheme, codes, norms, query, count, metric, decoded)

    best = jax.tree.map(lambda *parts: np.stack(parts), *map(best_rows, queries))
    return (
        ranked(scheme, codes, queries, best.rows, count, metric) if is_corrected(scheme) else best
    )


def _require_rows(total: int, count: int, originals: Rows | None) -> None:
    if total > _MOST_ROWS:
        raise ValueError("packed must have under 2^31 rows; search it in parts")
    if count > total:
        raise ValueError(f"count is {count}, but packed has only {total} rows")
    if originals is not None and len(originals) != total:
        raise ValueError(f"packed has {total} rows, but originals has {len(originals)}")


def _scanned(
    scheme: Scheme, codes: Stored, queries: Float[Any, "queries d"], count: int, metric: str
) -> tuple[Best, int]:
    """Each query's best rows, and how many rows there were."""
    xp = namespace(queries)
    size = block_size(scheme, metric, len(queries), count)
    spare = -len(queries) % size if len(queries) else size
    padded = xp.pad(queries, [(0, spare), (0, 0)], "edge" if len(queries) else "constant")
    padded = padded.reshape(-1, size, scheme.width)
    empty: Any = np.full((size, count), np.inf, queries.dtype), np.full((size, count), -1, np.int32)

    def advance(segment: _Segment, block: tuple[Array, Best]) -> Best:
        return scan(scheme, *segment, *block, metric)

    if is_traced((scheme, codes, queries)) or is_tracing():
        if not is_array(codes):
            raise ValueError(
                "a source of batches is read outside jit, vmap and grad; pass one batch"
            )
        whole = _Segment(codes, np.int32(0), np.int32(len(codes)))
        stacked = lax.map(lambda own: advance(whole, (own, Best(*empty))), padded)
        return Best(*(own.reshape(-1, count)[: len(queries)] for own in stacked)), len(codes)

    device = _device_of(queries)
    scheme = jax.device_put(scheme, device)
    found = [Best(*empty)] * len(padded)
    total = 0
    for segment in _segments(codes, _SEGMENT_WORK // _work(scheme, size, metric), device):
        step = functools.partial(advance, segment)
        pairs = zip(padded, found, strict=True)
        found = list(in_order(step, pairs, threads=is_all_built_in(scheme)))
        total = int(segment.first + segment.length)
    xp = jnp if is_on_accelerator(queries) else np
    return Best(*(xp.concatenate(own)[: len(queries)] for own in zip(*found, strict=True))), total


def _work(scheme: Scheme, queries: int, metric: str) -> int:
    """About the multiplications for one row. A look-up counts for several."""
    if has_tables(scheme, metric):
        return _LOOK_UP * queries * len(scheme.codebook.sizes or ())
    is_sum = as_quantizer(scheme.decoder) or is_affine(scheme)
    return scheme.width * queries + (scheme.width**2 if is_sum else operations(scheme))


def _segments(codes: Stored, most: int, device: Any) -> Iterator[_Segment]:
    for first, part in [(0, codes)] if is_array(codes) else blocks(codes):
        _require_rows(first + len(part), 0, None)
        size = 2 ** (max(1, min(most, _SEGMENT_BYTES // part.shape[1])).bit_length() - 1)
        size = min(size, bucket(len(part)))
        for start in range(0, len(part), size):
            length = min(size, len(part) - start)
            packed = fetch(part, slice(start, start + length), np.uint8, size)
            packed = jax.device_put(packed, device)
            yield _Segment(packed, np.int32(first + start), np.int32(length))


def _true_keys(
    originals: Rows, given: Rows, dtype: np.dtype, found: Int[Any, "queries few"], metric: str
) -> Float[Any, "queries few"]:
    """The keys of the original rows. Only those that were found are read."""
    few, width = found.shape[1], given.width
    queries = given.values.reshape(len(given), width)
    if is_traced((originals, queries, found)) or is_on_accelerator(originals.values):
        rows = jnp.asarray(originals.whole().values).reshape(len(originals), width)
        keys = in_blocks(
            lambda own: keys_of(metric, own[0], rows[own[1]].astype(dtype)),
            (jnp.asarray(queries, dtype), jnp.asarray(found)),
            few * width,
        )
        return jnp.where(found < 0, jnp.inf, keys)
    found, queries = np.asarray(found), np.asarray(queries, float)
    keys = np.empty(found.shape)
    step = max(1, BLOCK_NUMBERS // (few * width))
    for start in range(0, len(found), step):
        own = slice(start, start + step)
        part = originals.take(np.maximum(found[own].ravel(), 0))
        shortlisted = read(part.values, slice(None), float)
        seen = True if part.mask is None else part.read_mask(slice(None)) > 0  # type: ignore[operator]
        finite = (np.isfinite(shortlisted) & seen).all(1) | (found[own].ravel() < 0)
        if not finite.all():
            raise ValueError(
                f"row {found[own].ravel()[np.argmin(finite)]} of originals is not finite, "
                "or has a gap"
            )
        keys[own] = keys_of(metric, queries[own], shortlisted.reshape(-1, few, width))
    return np.where(found < 0, np.inf, keys)
