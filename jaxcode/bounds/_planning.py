"""How many rows a bound needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcode._arguments import nonnegative
from jaxcode._core import in_float64, public, require_concrete

_MOST_ROWS = 1e30


@public
def rows_needed(bound: Callable[..., Any], target: float, **arguments: Any) -> int:
    """Find how many rows a bound needs to reach a target.

    It searches in float64, outside `jit`, and raises a `ValueError` if 1e30 rows are too few.

    Args:
        bound: any bound of `jaxcode.bounds` or `jaxcode.bounds.paper` that takes `n`, or a function
            like them. It is called with an array of sizes.
        target: the value to reach.
        arguments: its other arguments. Where one is a training risk, it is taken to stay the same.

    Returns:
        The least n at which `bound(n=n, **arguments)` is at most `target`, and stays so at every
        larger n that was tried. Past 1e12 rows it is rounded up to 12 digits.

    >>> from jaxcode.bounds import description_length
    >>> rows_needed(description_length, 0.01, delta=0.05, empirical=0.0, worst=1.0)
    299
    """
    require_concrete("rows_needed", target, arguments)
    if "n" in arguments:
        raise ValueError("rows_needed finds n itself, so it takes none")
    target = float(nonnegative("target", target))
    low = 1.0
    high = _MOST_ROWS
    with in_float64():
        while True:
            sizes = np.clip(np.round(np.geomspace(low, high, 128)), low, high)
            over = np.flatnonzero(~((values := np.asarray(bound(n=sizes, **arguments))) <= target))
            if not len(over):
                return math.ceil(low)
            if over[-1] == len(sizes) - 1:
                raise ValueError(
                    f"no n reaches {target}: with {_MOST_ROWS:g} rows the bound is {values[-1]:.6g}"
                )
            low, high = sizes[over[-1]], sizes[over[-1] + 1]
            if high - low <= max(1, 1e-12 * high):
                return math.ceil(high)
