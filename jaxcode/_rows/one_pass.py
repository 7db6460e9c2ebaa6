"""A stream that is read once, by a learner that keeps uniform samples of it."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxcode._rows.checks import require_finite
from jaxcode._rows.rows import Rows, joined
from jaxcode._rows.stream import Stream
from jaxcode._rows.training import TrainingBatch


def allows_passes(rows: Rows) -> bool:
    """Whether the rows and their mask can be read more than once."""
    return not any(isinstance(x, Stream) and x.is_iterator for x in (rows.values, rows.mask))


def opening(rows: Rows, count: int) -> tuple[Rows, Iterator[TrainingBatch] | None]:
    """At least so many of a stream's first rows, as an array; and all its blocks, if it has more.

    Rows that have no weight are left out.
    """
    blocks = _counted_blocks(rows)
    first: list[Rows] = []
    while sum(map(len, first[:-1])) < count and (block := next(blocks, None)) is not None:
        first.append(block)
    if not first:
        raise ValueError(f"{rows.name} has no rows")
    head = joined(first)
    rest = None if block is None else map(_as_batch, itertools.chain([head], blocks))
    return head.with_shares(head.shares / head.shares.sum()) if _is_weighted(head) else head, rest


def _is_weighted(rows: Rows) -> bool:
    return "weights" in rows.extras


def _counted_blocks(rows: Rows) -> Iterator[Rows]:
    for _, block in rows.blocks():
        if len(block):
            require_finite(block)
            block = block.take(np.flatnonzero(block.shares)) if _is_weighted(block) else block
        if len(block):
            yield block


def _as_batch(block: Rows) -> TrainingBatch:
    values, mask = block.read(slice(None)), block.read_mask(slice(None))
    weights = block.shares if _is_weighted(block) else np.ones(len(block))
    return TrainingBatch(values if mask is None else np.where(mask > 0, values, 0), weights, mask)  # type: ignore[arg-type]


class Reservoir:
    """A uniform sample of the rows so far, by Vitter's Algorithm R."""

    def __init__(self, size: int, like: Rows, random: np.random.Generator) -> None:
        self._random, self._seen = random, 0
        self._values = np.empty((size, like.width), like.dtype)
        self._weights = np.empty(size)
        self._mask: np.ndarray | None = None

    def __len__(self) -> int:
        return min(self._seen, len(self._values))

    def offer(self, block: TrainingBatch) -> None:
        """Give each of these rows its chance."""
        numbers = self._seen + np.arange(len(block.rows))
        size, self._seen = len(self._values), self._seen + len(numbers)
        places = np.where(numbers < size, numbers, self._random.integers(numbers + 1))
        taken = np.flatnonzero(places < size)
        places = places[taken]
        if block.mask is not None and self._mask is None:
            self._mask = np.ones_like(self._values)
        self._values[places], self._weights[places] = block.rows[taken], block.shares[taken]
        if self._mask is not None:
            self._mask[places] = 1 if block.mask is None else block.mask[taken]

    def joined_by_draws(self, part: TrainingBatch, size: int) -> TrainingBatch:
        """Some rows that were offered, and random ones of the sample, to a total of `size`."""
        which = self._random.integers(len(self), size=size - len(part.rows))
        rows = np.concatenate([part.rows, self._values[which]], dtype=self._values.dtype)
        weights = np.r_[part.shares, self._weights[which]] / self._weights[: len(self)].mean()
        mask = None
        if self._mask is not None:
            own = np.ones_like(part.rows) if part.mask is None else part.mask
            mask = np.concatenate([own, self._mask[which]], dtype=rows.dtype)
        return TrainingBatch(rows, weights.astype(rows.dtype), mask)  # type: ignore[arg-type]

    def rows(self) -> Rows:
        """The sample, with its weights as shares."""
        kept = slice(len(self))
        weights = self._weights[kept] / self._weights[kept].sum()
        mask = None if self._mask is None else self._mask[kept]
        return Rows(self._values[kept]).carrying(mask=mask, weights=weights)
