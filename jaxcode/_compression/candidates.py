"""The keys of a few given rows for each query, from their bytes."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, UInt8

from jaxcode._compression.compress import decoded_bytes
from jaxcode._compression.scan import Best
from jaxcode._compression.screens import METRICS, keys_of
from jaxcode._core import BLOCK_NUMBERS, is_integer, is_traced, is_tracing, static_kernel
from jaxcode._encoding import decoding_width
from jaxcode._rows import as_array, map_rows, on_host
from jaxcode._scheme import Scheme, is_all_built_in


def checked_candidates(candidates: ArrayLike, queries: int, rows: int) -> Int[Any, "queries m"]:
    """The user's row numbers, with -1 in place of each repeat. Under `jit`, also of each stray."""
    given = as_array(candidates, "candidates")
    if not is_integer(given) or given.ndim != 2 or len(given) != queries:
        raise ValueError(
            f"candidates must be integers of shape ({queries}, m), with a row for each query, "
            f"not {given.dtype}{list(given.shape)}"
        )
    xp: Any = jnp if is_traced(given) else np
    given = on_host(given) if xp is np else given
    if xp is np and given.size and (int(given.min()) < -1 or int(given.max()) >= rows):
        raise ValueError(f"candidates must be row numbers from 0 to {rows - 1:,}, or -1 for none")
    is_row = (given >= 0) & (given.astype(xp.result_type(given, xp.int32)) < rows)
    ordered = xp.sort(xp.where(is_row, given.astype(xp.int32), -1), axis=1)
    earlier = xp.pad(ordered, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    return xp.where(ordered == earlier, -1, ordered)


def ranked(
    scheme: Scheme,
    packed: UInt8[Any, "rows nbytes"],
    queries: Float[Any, "queries d"],
    candidates: Int[Any, "queries m"],
    count: int,
    metric: str,
) -> Best:
    """The best of each query's candidates."""
    xp: Any = jnp if is_traced((scheme, packed, queries, candidates)) or is_tracing() else np
    keys = decoded_keys(scheme, packed, queries, candidates, metric)
    is_found = (candidates >= 0) & xp.isfinite(keys)
    spare = (0, 0), (0, max(0, count - keys.shape[1]))
    keys = xp.pad(xp.where(is_found, keys, np.inf), spare, constant_values=np.inf)
    rows = xp.pad(xp.where(is_found, candidates, -1), spare, constant_values=-1)
    order = xp.argsort(keys, axis=1, stable=True)[:, :count]
    return Best(*(xp.take_along_axis(array, order, 1) for array in (keys, rows)))


def decoded_keys(
    scheme: Scheme,
    packed: UInt8[Any, "rows nbytes"],
    queries: Float[Any, "queries d"],
    rows: Int[Any, "queries m"],
    metric: str,
) -> Float[Any, "queries m"]:
    """Each query's key with each of its rows."""
    xp: Any = jnp if is_traced((scheme, packed, queries, rows)) or is_tracing() else np
    if not (rows.size and len(packed)):
        return xp.full(rows.shape, np.inf, queries.dtype)
    width, flat = decoding_width(scheme, np.int32), rows.ravel()
    if xp is jnp:
        owners = jnp.arange(len(flat), dtype=jnp.int32) // rows.shape[1]
        arrays, types = [jnp.asarray(packed)[flat], owners], (np.uint8, np.int32)
        keys = map_rows(_KERNELS[metric], (scheme, queries), arrays, types, width)
        return keys.reshape(rows.shape)
    # Each pair carries its query, so that any number of queries share a program.
    queries, parts = on_host(queries), []
    size = max(1, 4 * BLOCK_NUMBERS // scheme.width)
    for start in range(0, len(flat), size):
        pairs = np.arange(start, min(start + size, len(flat)))
        arrays = [on_host(packed[flat[pairs]]), queries[pairs // rows.shape[1]]]
        types, threads = (np.uint8, queries.dtype), is_all_built_in(scheme)
        keys = map_rows(_KERNELS[metric], (scheme, None), arrays, types, width, threads=threads)
        parts.append(np.asarray(keys))
    return np.concatenate(parts).reshape(rows.shape)


@static_kernel("metric")
def _keys(shared: Any, count: Array, packed: Array, asked: Array, *, metric: str) -> Array:
    """`asked` is each pair's query; or its number, if the queries are shared."""
    scheme, queries = shared
    asked = asked if queries is None else queries[asked[:, 0]]
    return keys_of(metric, asked, decoded_bytes(scheme, packed, asked.dtype)[:, None])[:, 0]


_KERNELS = {metric: functools.partial(_keys, metric=metric) for metric in METRICS}
