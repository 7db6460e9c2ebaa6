"""How many numbers a quantizer's weights may take, and what its parts cost."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxcode._arguments import whole
from jaxcode._learning.quantizers.allocation import (
    BRANCHES,
    SYMBOL_BITS,
    rates_at,
    trellis_groups,
)
from jaxcode._rows import Rows

_SMALL = 10**6  # Rows of fewer bytes set no limit.
_HEADER = 2**12  # The most bytes of a file that are no array, apart from its columns' labels.


class Budget(NamedTuple):
    """The numbers that are left, and the length of a row."""

    numbers: float
    width: int

    @classmethod
    def of(cls, rows: Rows, nbytes: int, weight_bytes: int | None) -> "Budget":
        """The weights may take what the codes save of the rows in float32, or the user's less."""
        raw = 4 * len(rows) * rows.width
        saved = raw - len(rows) * nbytes
        most = math.inf if raw < _SMALL else saved if saved > 0 else raw
        if weight_bytes is not None:
            most = min(most, whole("weight_bytes", weight_bytes))
        return cls.within(most, rows)

    @classmethod
    def within(cls, most: float, rows: Rows) -> "Budget":
        """For a file of so many bytes."""
        most -= _HEADER + len(ascii(rows.columns))
        # The mean and a domain's two ends may be in float64.
        return cls((most - 24 * rows.width) / rows.dtype.itemsize, rows.width)

    def less(self, *parts: object) -> "Budget":
        """What is left after the arrays of these parts."""
        return self._replace(numbers=self.numbers - sum(map(np.size, jax.tree.leaves(parts))))

    def centres(self, variances: Float[np.ndarray, " d"], bits: int) -> int:
        """How many centres leave room for a trellis of short memory for all the bits."""
        steps = max(1, bits // SYMBOL_BITS - 1)
        trellis = trellis_groups(rates_at(variances, bits)[0], steps, 2).size
        return self.rows_after(trellis * (self.width + BRANCHES**2))

    def rows_after(self, numbers: float) -> int:
        """How many arrays of a row's length fit beside so many numbers."""
        return int(np.clip((self.numbers - numbers) / self.width, 0, 2**31))

    def axes(self, span: int) -> int:
        """How many axes a trellis may have, with its entries for each."""
        return int(np.clip((self.numbers - BRANCHES) / (self.width + BRANCHES**span), 0, 2**31))
