"""Hashes by which a row is recognised again, in any type, layout or order. None is ever saved."""

import functools
import hashlib
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32, UInt64

from jaxcode._core import kernel
from jaxcode._rows.chunks import chunk_rows
from jaxcode._rows.origin import Origin
from jaxcode._rows.residence import fetch, is_on_accelerator
from jaxcode._rows.rows import Rows
from jaxcode._rows.sparse import row_sums
from jaxcode._rows.views import less

Hashes: TypeAlias = UInt32[np.ndarray, " rows"]

# So many take 32 kB, and are enough to notice 100 training rows among 1,000, if 60,000 trained.
_SAMPLE = 8192
_CACHED_ENTRIES = 2**17  # Hashed at a time, so that the temporaries stay in cache.


class Trained(NamedTuple):
    """The sorted hashes of a sample of training rows.

    Attributes:
        hashes: of the rows as float32 holds them, by which they are known in any type.
        origin, centred: if float32 blurs the rows, their origin and the hashes of the rows less it.
    """

    hashes: Hashes
    origin: Origin | None = None
    centred: Hashes | None = None


def row_hashes(rows: Rows, origin: Origin | None, which: np.ndarray | None = None) -> Hashes:
    """A multiply-shift hash of each row's float32 bits, with 0 for an unobserved entry.

    Args:
        rows: one array.
        origin: it is subtracted first, so that rows with a large offset stay apart.
        which: the numbers of the rows to hash; by default, all.
    """
    rows = less(rows, origin)
    which = np.arange(len(rows)) if which is None else which
    width = rows.width
    size = max(1, _CACHED_ENTRIES // width)
    hashes = np.empty(len(which), np.uint32)
    for start in range(0, len(which), size):
        part = which[start : start + size]
        few = rows.take(part)
        values = few.values if few.mask is None else np.where(few.mask > 0, few.values, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            # Adding 0 turns -0 into 0.
            flat = np.add(values.astype(np.float32, copy=False), 0).reshape(-1, width)
        sums = np.einsum("nd,d->n", flat.view(np.uint32), _multipliers(width))
        hashes[start : start + size] = sums >> 32
    return hashes


@functools.lru_cache(maxsize=4)
def _multipliers(width: int) -> UInt64[np.ndarray, " width"]:
    """Random odd numbers, from a standard that no release of NumPy can change."""
    return np.frombuffer(hashlib.shake_128(b"jaxcode").digest(8 * width), "<u8") | 1


def sample_hashes(rows: Rows) -> Trained:
    """Those of a random sample of the rows that have a share."""
    shares = rows.shares
    random = np.random.default_rng(0)
    equal = shares.strides == (0,)
    pool = len(shares) if equal else np.flatnonzero(shares)
    size = min(_SAMPLE, int(np.count_nonzero(shares)))
    chosen = np.sort(random.choice(pool, size, replace=False))

    def about(origin: Origin | None) -> Hashes:
        hashes = _hashes_of(rows, chosen, origin)
        return np.sort(hashes if equal else _with_repeats(hashes, shares[chosen], random))

    return Trained(about(None), rows.origin, None if rows.origin is None else about(rows.origin))


def _hashes_of(rows: Rows, chosen: Int[np.ndarray, " few"], origin: Origin | None) -> Hashes:
    """Those of some rows in any form, whose numbers are in order."""
    is_plain = rows.mask is None and origin is None
    if is_plain and is_on_accelerator(rows.values):
        parts = np.array_split(chosen, -(-len(chosen) // chunk_rows(4 * rows.width)))
        with jax.enable_x64(True):
            multipliers = jax.device_put(_multipliers(rows.width))
            return np.concatenate(
                [_hash(fetch(rows.values, own, "float32"), multipliers) for own in parts]
            )
    if rows.mask is None and rows.matrix is not None:
        matrix = less(rows, origin).matrix
        few = matrix if len(chosen) == len(rows) else matrix[chosen]
        bits = np.add(few.data.astype(np.float32), 0).view(np.uint32)
        sums = row_sums(few, bits * _multipliers(rows.width)[few.indices])
        return (sums >> 32).astype(np.uint32)
    hashes = np.zeros(len(chosen), np.uint32)
    for start, block in rows.blocks():
        own = slice(*np.searchsorted(chosen, [start, start + len(block)]))
        hashes[own] = row_hashes(block, origin, chosen[own] - start)
    return rows.source.total(hashes)


@kernel
def _hash(rows: Float[Array, "rows d"], multipliers: UInt64[Array, " d"]) -> UInt32[Array, " rows"]:
    """`row_hashes`, on a device."""
    bits = rows.view(jnp.uint32)
    bits = jnp.where(bits == np.float32(-0.0).view(np.uint32), 0, bits).astype(jnp.uint64)
    return (jnp.sum(bits * multipliers[None], 1) >> 32).astype(jnp.uint32)


def _with_repeats(
    hashes: Hashes, shares: Float[np.ndarray, " rows"], random: np.random.Generator
) -> Hashes:
    """Distinct rows with whole weights are a tally, so sample the rows that it stands for."""
    if shares.min() * 2**32 < shares.max() or len(np.unique(hashes)) < len(hashes):
        return hashes
    counts = shares / shares.min()
    if not np.allclose(counts, np.round(counts), rtol=1e-6):
        return hashes
    ends = np.cumsum(np.round(counts).astype(np.int64))
    places = random.choice(ends[-1], min(_SAMPLE, ends[-1]), replace=False)
    return hashes[np.searchsorted(ends, places, "right")]
