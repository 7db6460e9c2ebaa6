"""A number that is known to lie between two others."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxcode._core.display import Tabulated, is_readable, rounded_down, rounded_up
from jaxcode._core.numerics import Scalar
from jaxcode._core.pytree import Pytree

_DIGITS = 6  # The ends often agree in four.


class Bracket(Pytree, Tabulated):
    """`lower` <= the true value <= `upper`, whether or not the method converged.

    Attributes:
        estimate: a best guess between them.
        converged: whether the bracket is as narrow as was asked.
    """

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    estimate: Float[Array, ""]
    converged: Bool[Array, ""]

    def _lines(self) -> dict[str, Any]:
        if not is_readable(self.lower, 0):
            return self._summary()
        ends = {
            "lower": rounded_down(self.lower, _DIGITS),
            "upper": rounded_up(self.upper, _DIGITS),
        }
        return self._summary() | ends | {"estimate": f"{float(self.estimate):.{_DIGITS}g}"}


def rounded_outwards(
    lower: Scalar, upper: Scalar, estimate: Scalar, converged: ArrayLike, dtype: np.dtype
) -> Bracket:
    """The bracket for nonnegative float64 ends, rounded outwards to `dtype`."""
    with np.errstate(over="ignore"):
        low, high, middle = np.array([lower, upper, estimate], dtype)
    if float(low) > lower:
        low = np.nextafter(low, dtype.type(0))
    if float(high) < upper:
        high = max(np.nextafter(high, dtype.type(np.inf)), np.finfo(dtype).tiny)
    return Bracket(*jax.device_put([low, high, middle, np.bool_(converged)]))
