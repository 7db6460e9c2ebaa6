"""Rows as a learner takes them: finite, surveyed, with their gaps filled, and in chunks."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import Mask, expect_work, is_traced, kernel, namespace
from jaxcode._rows import sampling
from jaxcode._rows.arrays import repeated
from jaxcode._rows.checks import GAP_HINTS, not_finite, require_finite, require_finite_context
from jaxcode._rows.chunks import chunks, read
from jaxcode._rows.layout import on_host
from jaxcode._rows.numbers import is_narrowed
from jaxcode._rows.origin import GLIMPSE, Glimpse, glimpse
from jaxcode._rows.passes import squared_lengths
from jaxcode._rows.residence import fetch
from jaxcode._rows.rows import Rows, require_no_gaps
from jaxcode._rows.shards import Shards, as_shards
from jaxcode._rows.source import is_array
from jaxcode._rows.sparse import Products
from jaxcode._rows.stream import Stream
from jaxcode._rows.views import rewritten

ROOM = 10  # In training, a radius is this many times what the rows need.
_FAR = 32  # A row is far if its part of the variance is that of this many rows of a sample.


class TrainingBatch(NamedTuple):
    """Some training rows, for a learner to sum over.

    Attributes:
        rows: flat and finite. An entry that was not observed holds its column's mean.
        shares: each row's part of the risk. They sum to 1 over all batches, and are 0 for padding.
        mask: None, or a weight for each entry.
        codes: each row's code in the present scheme; for a finite codebook, `Encoding.indices`.
    """

    rows: Float[Array, "rows d"]
    shares: Float[Array, " rows"]
    mask: Mask
    codes: Any = None


def for_training(rows: Rows, *, gaps: bool = False) -> Rows:
    """Finite rows that can be read many times, with a glimpse of them.

    `gaps` says whether the learner takes a mask. Each gap then holds its column's mean.
    """
    if is_traced(rows):
        raise ValueError(
            "an argument is traced, but this runs outside jit, vmap and grad; "
            "for a training step that runs inside them, see jaxcode.training"
        )
    for own in rows.values, rows.mask:
        if isinstance(own, Stream):
            own.require_passes()
    require_finite_context(rows)
    rows = _laid_out(rows)
    if not gaps:
        require_no_gaps(rows)
        rows = rows.carrying(mask=None)
    if rows.mask is None and rows.source.random_access:
        # The methods for sparse rows square them as they are, so those gain even in float64.
        gains = is_narrowed(rows.values) or (rows.matrix is not None and rows.dtype == np.float64)
        few = Glimpse.of(rows.values, None, rows.shares) if gains else None
        require_finite(rows := dataclasses.replace(rows, glimpse=few))
        return rows
    means, sample = _survey(rows, gaps)
    few = Glimpse(sample, np.arange(rows.width), rows.width) if is_narrowed(rows.values) else None
    return dataclasses.replace(rows if means is None else _filled(rows, means), glimpse=few)


def _laid_out(rows: Rows) -> Rows:
    """An array that is cut over a mesh as shards, with a mask and a context laid out alike."""
    extras: dict[str, Any] = {
        key: on_host(own) for key, own in rows.extras.items() if is_array(own)
    }
    wide = extras.keys() & {"mask", "context"}
    for key in wide if rows.source.random_access else ():
        extras[key] = repeated(extras[key], rows.source.own_count)  # type: ignore[arg-type]
    if (shards := as_shards(rows.values)) is not None:
        # Such an array has one mask for all processes, as it has one array of weights.
        extras = {key: shards.own_entries(own) for key, own in extras.items()}
        rows = rows.holding(shards)
    elif isinstance(rows.values, jax.Array) and len(rows.values.devices()) > 1:
        rows = rows.holding(on_host(rows.values))
    if isinstance(shards := rows.values, Shards):
        extras |= {key: shards.holding(shards.alike(extras[key])) for key in sorted(wide)}
    return rows.carrying(**extras)


def _survey(
    rows: Rows, gaps: bool
) -> tuple[Float[np.ndarray, " d"] | None, Float[np.ndarray, "few d"]]:
    """Check the rows in one pass. It gives the columns' means, if there are gaps, and a glimpse."""
    totals = np.zeros((2, rows.width))
    few = np.zeros((0, rows.width))
    has_mask = rows.mask is not None
    with rows.source.together():
        for _, block in rows.blocks():
            if not gaps:
                require_no_gaps(block)
            values = block.values.reshape(len(block), rows.width)
            mask = None if block.mask is None else block.mask.reshape(values.shape)
            has_mask |= mask is not None
            values = values if mask is None else np.where(mask > 0, values, 0)
            if (bad := Rows(values).fingerprint[1]) is not None:
                raise not_finite(block, bad, "" if has_mask else GAP_HINTS.get(rows.name, ""))
            if gaps:
                weights = block.extras.get("weights", np.ones(len(block)))
                seen = np.broadcast_to(True, values.shape) if mask is None else mask
                totals[0] += np.einsum("n,nd,nd->d", weights, seen, values)
                totals[1] += np.einsum("n,nd->d", weights, seen)
            if len(block) and is_narrowed(rows.values):
                few = np.vstack(
                    [
                        few[:: 1 + len(few) // GLIMPSE],
                        glimpse(values, mask, block.extras.get("weights")),
                    ]
                )
    if not len(rows):
        raise ValueError(f"{rows.name} has no rows")
    if rows.source.axes and is_narrowed(rows.values):  # Every process must find the same origin.
        few = glimpse(rows.values, rows.mask, rows.shares)
    if not has_mask:
        return None, few
    sums, masses = rows.source.total(totals)
    if not masses.any():
        raise ValueError("mask leaves no entry observed")
    if rows.context is not None:  # A column is then no one quantity, and may be all padding.
        return np.full(rows.width, sums.sum() / masses.sum()), few
    if unseen := np.flatnonzero(masses == 0).tolist():
        raise ValueError(
            f"column {rows.columns[unseen[0]] if rows.columns else unseen[0]!r} of {rows.name} has "
            "no observed entry, so nothing can be learned of it; drop every such column"
        )
    return sums / masses, few


def _filled(rows: Rows, means: Float[np.ndarray, " d"]) -> Rows:
    if rows.mask is None:  # Only some batches have gaps.
        rows = rows.carrying(mask=np.ones((1, *rows.row_shape), bool))
    if isinstance(shards := rows.values, Shards):
        return rows.holding(shards.filled(rows.mask.array, means))  # type: ignore[union-attr]
    means = means if is_narrowed(rows.values) else means.astype(rows.dtype)
    return rewritten(rows, lambda own, mask: np.where(mask > 0, own, means))  # type: ignore[operator]


def expect_rows(rows: Rows, weights: int, k: int, *, linear: bool, once: bool = False) -> None:
    """Declare a job on these rows, for a decoder of so many weights and codes of length k."""
    source = rows.source
    count = source.own_count if source.random_access and not source.axes else None
    count = count if isinstance(count, int) else None  # An exported function may have a symbol.
    # With a mask, each row has its own Gram matrix.
    expect_work(
        count,
        weights if rows.mask is None else weights + rows.width * k * k,
        linear=linear,
        entries=rows.width + k * k if once else None,
    )


def expect_atoms(rows: Rows, k: int) -> None:
    """Declare a job that learns k atoms from these rows."""
    expect_rows(rows, k * rows.width, k, linear=True)
    rows.keep_on_device()


def training_chunks(rows: Rows, most: int) -> Iterator[TrainingBatch]:
    """Padded chunks of rows, shares and mask, with at most so many rows."""
    if not rows.source.random_access:
        for first, block in rows.blocks():
            own = block.holding(block.values.astype(rows.values.dtype, copy=False))
            yield from training_chunks(own.with_shares(rows.shares[first:][: len(own)]), most)
        return
    for which, size in chunks(len(rows), most):
        values, mask = rows.fetch(which, size)
        shares = fetch(rows.shares, which, rows.dtype, size)[:, 0]
        if rows.count < len(rows):  # Squaring an idle row might overflow.
            on_cpu = namespace(values, shares) is np
            values = (
                np.where(shares[:, None] > 0, values, 0)
                if on_cpu
                else _idle_as_zeros(values, shares)
            )
        yield TrainingBatch(values, shares, mask)  # type: ignore[arg-type]


@kernel
def _idle_as_zeros(rows: Float[Array, "rows d"], shares: Float[Array, " rows"]) -> Array:
    return jnp.where(shares[:, None] > 0, rows, 0)


def weighted_blocks(rows: Rows) -> Iterator[TrainingBatch]:
    """The rows that have a share, on the host, a block at a time, with no padding or mask."""
    for first, block in rows.source.blocks():
        shares = rows.shares[first : first + len(block)].astype(rows.dtype)
        which = slice(None) if shares.all() else np.flatnonzero(shares)
        if shares.any():
            yield TrainingBatch(read(block, which, rows.dtype), shares[which], None)  # type: ignore[arg-type]


def longest(rows: Rows) -> float:
    """The largest norm of a row with a positive weight, or 1 if that is 0."""
    is_sparse = rows.matrix is not None
    squares = Products(rows.matrix, rows.dtype).squares if is_sparse else rows.each(squared_lengths)
    return float(np.sqrt(squares[rows.shares > 0].max())) or 1.0


def sample_with_far_rows(rows: Rows, random: np.random.Generator, size: int) -> Rows:
    """A sample, joined by the rows that are too far out to miss, with their own shares."""
    sample = rows.sample(random, size)
    if rows.count <= size:
        return sample
    centre = np.median(np.asarray(sample.read(slice(2 * _FAR))), 0)
    squares = rows.each(lambda own: squared_lengths(own - centre[None]))
    parts = rows.shares * np.where(rows.shares > 0, squares, 0)
    far = parts > _FAR / size * parts.sum()
    if not far.any() or far.sum() == rows.count:
        return sample
    rest = np.where(far, 0, rows.shares)
    which, counts = np.unique(sampling.draw(rest, random, size - far.sum()), return_counts=True)
    shares = np.r_[counts / counts.sum() * rest.sum(), rows.shares[far]]
    return rows.subset(np.r_[which, np.flatnonzero(far)], shares)
