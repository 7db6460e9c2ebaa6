"""Hashes by which a row is recognised again, in any type, layout or order."""

import functools
import hashlib
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32, UInt64

from jaxcode._core import kernel
from jaxcode._rows.alignment import aligned
from jaxcode._rows.checks import blocks
from jaxcode._rows.chunks import chunk_rows
from jaxcode._rows.inputs import Rows, row_width
from jaxcode._rows.residence import fetch, is_on_accelerator
from jaxcode._rows.source import storage
from jaxcode._rows.sparse import row_sums

Hashes: TypeAlias = UInt32[np.ndarray, " rows"]

# So many take 32 kB, and are enough to notice 100 training rows among 1,000, if 60,000 trained.
_SAMPLE = 8192
_CACHED_ENTRIES = 2**17  # Hashed at a time, so that the temporaries stay in cache.


def row_hashes(
    rows: np.ndarray, mask: Rows | None = None, which: np.ndarray | None = None
) -> Hashes:
    """A multiply-shift hash of each row's float32 bits, with 0 for an unobserved entry.

    Saved files hold these hashes, so the function must never change.

    Args:
        rows: on the host.
        mask: an entry for each of theirs.
        which: the numbers of the rows to hash; by default, all.
    """
    which = np.arange(len(rows)) if which is None else which
    width = row_width(rows)
    size = max(1, _CACHED_ENTRIES // width)
    hashes = np.empty(len(which), np.uint32)
    for start in range(0, len(which), size):
        part = which[start : start + size]
        values = rows[part] if mask is None else np.where(mask[part] > 0, rows[part], 0)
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


def sample_hashes(rows: Rows, shares: Float[np.ndarray, " rows"], mask: Rows | None) -> Hashes:
    """The sorted hashes of a random sample of the rows that have a share."""
    random = np.random.default_rng(0)
    equal = shares.strides == (0,)
    pool = len(shares) if equal else np.flatnonzero(shares)
    size = min(_SAMPLE, int(np.count_nonzero(shares)))
    chosen = np.sort(random.choice(pool, size, replace=False))
    hashes = _hashes_of(rows, mask, chosen)
    return np.sort(hashes if equal else _with_repeats(hashes, shares[chosen], random))


def _hashes_of(rows: Rows, mask: Rows | None, chosen: Int[np.ndarray, " few"]) -> Hashes:
    """Those of some rows in any form, whose numbers are in order."""
    if is_on_accelerator(rows) and mask is None:
        parts = np.array_split(chosen, -(-len(chosen) // chunk_rows(4 * row_width(rows))))
        with jax.enable_x64(True):
            multipliers = jax.device_put(_multipliers(row_width(rows)))
            return np.concatenate(
                [_hash(fetch(rows, own, "float32"), multipliers) for own in parts]
            )
    if (matrix := storage(rows).matrix) is not None and mask is None:
        few = matrix if len(chosen) == len(rows) else matrix[chosen]
        bits = np.add(few.data.astype(np.float32), 0).view(np.uint32)
        sums = row_sums(few, bits * _multipliers(row_width(rows))[few.indices])
        return (sums >> 32).astype(np.uint32)
    hashes = np.zeros(len(chosen), np.uint32)
    for start, block, seen in aligned(blocks(rows), [mask]):
        own = slice(*np.searchsorted(chosen, [start, start + len(block)]))
        seen = None if seen is None else np.asarray(seen)
        hashes[own] = row_hashes(block, seen, chosen[own] - start)
    return storage(rows).total(hashes)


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
