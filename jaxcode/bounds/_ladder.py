"""A bound on the average conditional mean of a sequence of scores, in float64 on the host."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxcode._core import FLOAT32_MARGIN

_MARGINS = 2 ** (np.arange(5) / 2)  # In ceilings. Each is a bet, and their wealth is averaged.
_SHRUNK = 10  # A guess from fewer scores than this is pulled towards 0.
_TERM_ROUNDING = 1e-12  # What each score may add to the rounding of the log wealth.


def sequential_bound(
    segments: Sequence[Float[np.ndarray, " _"]], ceiling: float, surprise: float
) -> float:
    """It fails with chance exp(-surprise), for scores of at most `ceiling` and a mean from 0 up.

    Let score X_i have the mean m_i given the past, and let c_i >= ceiling depend on the past alone.
    The product of (c_i - X_i) / (c_i - m_i) then has the mean 1. A geometric mean is at most the
    arithmetic one, so each divisor may become mean(c) - mean(m). What is left rises with mean(m),
    and Markov's inequality bounds it.

    Args:
        segments: the scores in order, cut wherever their law changes.
        ceiling: positive, and fixed before the first score.
        surprise: log(1 / delta).
    """
    scores = np.concatenate(segments) / ceiling
    count = len(scores)
    guesses = np.concatenate([_running_means(segment) for segment in segments]) / ceiling
    tops = np.maximum(1, guesses + _MARGINS[:, None])
    with np.errstate(divide="ignore"):
        logs = np.log(tops - scores).sum(1)
    means = tops.mean(1)
    needed = surprise + math.log(len(_MARGINS)) + _TERM_ROUNDING * count

    low, high = 0.0, 1.0
    while high - low > 1e-7 * high + 1e-12:
        middle = (low + high) / 2
        # `high` is always on the safe side, so the search may stop anywhere.
        if np.logaddexp.reduce(logs - count * np.log(means - middle)) >= needed:
            high = middle
        else:
            low = middle
    return ceiling * min(1.0, high * FLOAT32_MARGIN)


def _running_means(scores: Float[np.ndarray, " m"]) -> Float[np.ndarray, " m"]:
    """For each score, about the mean of those before it."""
    earlier = np.append(0, np.cumsum(scores[:-1]))
    return earlier / np.maximum(np.arange(len(scores)), _SHRUNK)
