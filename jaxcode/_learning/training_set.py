"""Checked, weighted training rows, which are read a chunk at a time and never copied whole."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from jaxcode._rows import Rows, as_rows, as_weights, read, require_finite, row_width, working_type


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """Finite rows, and their shares of the risk, which sum to 1."""

    rows: Rows
    shares: Float[np.ndarray, " rows"]

    @classmethod
    def of(cls, data: Any, weights: Any) -> "TrainingSet":
        """Check what the user passed."""
        rows = as_rows(data)
        require_finite(rows)
        return cls(rows, np.asarray(as_weights(weights, len(rows))))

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
