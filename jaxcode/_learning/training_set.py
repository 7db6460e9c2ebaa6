"""Checked, weighted training rows, which are read a chunk at a time and never copied whole."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from jaxcode._numerics import is_traced
from jaxcode._rows import (
    Rows,
    as_rows,
    as_weights,
    chunk_rows,
    chunks,
    read,
    require_finite,
    row_width,
    working_type,
)

# A default radius is this many times what the training rows need.
ROOM = 10


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """Finite rows, and their shares of the risk, which sum to 1."""

    rows: Rows
    shares: Float[np.ndarray, " rows"]
    fingerprint: int = 0

    @classmethod
    def of(cls, data: Any, weights: Any) -> "TrainingSet":
        """Check what the user passed."""
        rows = as_rows(data)
        if is_traced(weights):
            raise ValueError("weights are traced, but training runs outside jit, vmap and grad")
        shares = np.asarray(as_weights(weights, len(rows)))
        return cls(rows, shares, require_finite(rows))

    @property
    def dtype(self) -> np.dtype:
        return working_type(self.rows)

    @property
    def width(self) -> int:
        return row_width(self.rows)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.rows.shape[1:]

    @property
    def count(self) -> int:
        """How many rows have a positive weight."""
        return int(np.count_nonzero(self.shares))

    def read(self, which: Any, size: int = 0) -> Float[Array | np.ndarray, "size d"]:
        """Some flat rows in the working type, padded with zeros up to `size`."""
        return read(self.rows, which, self.dtype, size)

    def chunks(self, width: int = 0) -> Iterator[tuple[Any, Float[np.ndarray, " size"]]]:
        """Padded chunks of rows and of their shares, for work of `width` numbers per row."""
        for which, size in chunks(len(self.rows), chunk_rows(max(self.width, width))):
            shares = np.zeros(size, self.dtype)
            shares[: which.stop - which.start] = self.shares[which]
            yield self.read(which, size), shares

    def each(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """One value per row, from a NumPy function of flat rows."""
        pieces = chunks(len(self.rows), chunk_rows(self.width))
        return np.concatenate([function(np.asarray(self.read(which))) for which, _ in pieces])

    def require(self, holds: Callable[[np.ndarray], Any], complaint: str) -> None:
        """Raise, naming the first row for which a condition fails."""
        if not (fine := self.each(holds)).all():
            raise ValueError(f"row {np.argmin(fine)} of data {complaint}")

    def longest(self) -> float:
        """The largest norm of a row with a positive weight, or 1 if that is 0."""
        squares = self.each(lambda rows: np.einsum("nd,nd->n", rows, rows))
        return float(np.sqrt(squares[self.shares > 0].max())) or 1.0

    def sample(self, random: np.random.Generator, size: int) -> "TrainingSet":
        """At most `size` rows that stand for all of them."""
        if len(self.rows) <= size:
            return self
        if self.count <= size:
            which = np.flatnonzero(self.shares)
            return TrainingSet(self.read(which), self.shares[which])
        which, counts = np.unique(self.draw(random, size), return_counts=True)
        return TrainingSet(self.read(which), counts / size)

    def draw(self, random: np.random.Generator, size: int) -> Int[np.ndarray, " size"]:
        """`size` row numbers in random order, each as often as its share says, to within 1."""
        order = random.permutation(np.flatnonzero(self.shares))
        edges = np.cumsum(self.shares[order])
        marks = (np.arange(size) + random.uniform(0.001, 0.999)) / size * edges[-1]
        return random.permutation(order[np.searchsorted(edges, marks)])

    def stream(self, random: np.random.Generator, size: int) -> Iterator[Int[np.ndarray, " size"]]:
        """Endless blocks of `size` row numbers, running through one shuffled pass after another."""
        waiting, count = np.zeros(0, int), self.count
        while True:
            while len(waiting) < size:
                waiting = np.concatenate([waiting, self.draw(random, count)])
            yield waiting[:size]
            waiting = waiting[size:]
