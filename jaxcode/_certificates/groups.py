"""Rows that come in groups. The groups are independent, and each one's mean counts as a row."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from jaxcode._rows import Rows


class Groups(NamedTuple):
    """Each row's group, numbered in order of first appearance; or None if rows stand alone."""

    numbers: Int[np.ndarray, " rows"] | None

    @classmethod
    def of(cls, labels: ArrayLike | None, rows: Rows) -> "Groups":
        """A series of labels is matched to the rows' index."""
        if labels is None:
            return cls(None)
        labels = rows.in_order(labels, "groups")
        array: Any = np.asarray(labels)
        if array.dtype.kind == "U":  # NumPy would write a list's NaN or numbers as text.
            array = np.asarray(labels, object)
        if array.ndim != 1:
            raise ValueError(f"groups must have one label for each row, not shape {array.shape}")
        try:
            missing = np.ma.is_masked(labels) or (array != array).any() or (array == None).any()  # noqa: E711
            _, first, numbers = np.unique(array, return_index=True, return_inverse=True)
        except TypeError:
            missing = True
        if missing:
            raise ValueError("groups must label every row, all by numbers or all by text")
        return cls(np.argsort(np.argsort(first))[numbers])

    @property
    def noun(self) -> str:
        """What is counted."""
        return "rows" if self.numbers is None else "groups"

    def count(self, rows: int) -> int:
        """How many groups there are among so many rows, which must all have a label."""
        if self.numbers is None:
            return rows
        if len(self.numbers) != rows:
            raise ValueError(
                f"groups has {len(self.numbers):,} labels, but there are {rows:,} rows"
            )
        return int(self.numbers.max(initial=-1)) + 1

    def weights(self, first: int, count: int) -> Float[np.ndarray, " count"] | None:
        """One over its group's size, for each of `count` rows from number `first` on."""
        if self.numbers is None:
            return None
        if (labels := len(self.numbers)) < first + count:
            raise ValueError(
                f"groups has {labels:,} labels, but there are {first + count:,} rows or more"
            )
        return 1 / np.bincount(self.numbers)[self.numbers[first : first + count]]

    def means(self, values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " groups"]:
        """Each group's mean of a value per row."""
        self.count(len(values))
        if self.numbers is None:
            return values.astype(float)
        return np.bincount(self.numbers, values) / np.bincount(self.numbers)
