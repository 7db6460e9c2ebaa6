"""Confidence bounds on the mean of a bounded law, in float64 on the host."""

import math

import numpy as np
from jaxtyping import Float
from scipy.special import rel_entr

from jaxcode._core import FLOAT32_MARGIN, FLOAT64_MARGIN

_STAKES = 16  # Their average wealth is within log(16) nats of that of the best of them.
_BISECTIONS = 50
_TERM_ROUNDING = 1e-12  # What each loss may add to the rounding of the log wealth.


def risk_bound(errors: Float[np.ndarray, " m"], worst: float, surprise: float) -> float:
    """`betting_bound` for errors whose true values are at most `worst`."""
    if not 0 < worst < math.inf:
        return worst
    # The margin is for rounding in the errors.
    return worst * min(1.0, betting_bound(np.minimum(errors / worst, 1), surprise) * FLOAT32_MARGIN)


def betting_bound(losses: Float[np.ndarray, " m"], surprise: float) -> float:
    """A bound on the mean of i.i.d. losses in [0, 1]. It fails with chance delta = exp(-surprise).

    For a candidate mean u and a stake s in [0, 1), let the wealth be the product over the losses
    x of 1 + s (u - x) / (1 - u). At the true mean it has expectation 1, and so has its average W
    over stakes fixed in advance. By Markov's inequality W < 1 / delta there, except with
    probability delta. W increases with u, so any u with W(u) >= 1 / delta is above the mean.
    W decreases with each loss, so upper bounds on the losses may stand in for them.
    """
    # The best stake is near sqrt(2 log(1 / delta) / (m variance)), and the variance is at most
    # 1 / 4. The grid depends on m and delta alone.
    odds = np.geomspace(min(1.0, math.sqrt(2 * surprise / len(losses))), 1e4, _STAKES)
    # Many losses are taken one stake at a time, to fit a cache.
    groups = (odds / (1 + odds)).reshape(_STAKES if len(losses) > 4096 else 1, -1)

    def log_wealth(mean: float) -> float:
        gains = (mean - losses) / (1 - mean)
        return np.logaddexp.reduce(
            np.concatenate([np.log1p(own[:, None] * gains).sum(1) for own in groups])
        ) - math.log(_STAKES)

    low = float(np.mean(losses))
    high = 1.0
    while high - low > 1e-7 * high:
        middle = (low + high) / 2
        # `high` is always on the safe side, so the search may stop anywhere.
        if log_wealth(middle) >= surprise + _TERM_ROUNDING * len(losses):
            high = middle
        else:
            low = middle
    return high


def mean_floor(mean: float, count: int, worst: float, surprise: float) -> float:
    """A lower bound on the expectation of errors in [0, worst], from the mean of so many.

    It is the kl form of the Chernoff-Hoeffding bound, and fails with chance exp(-surprise). It
    rises with the mean and falls with `worst`, so a lower mean or a higher `worst` may stand in.
    """
    if not (mean > 0 and worst < math.inf):
        return 0.0
    share = min(mean / worst, 1.0)
    low, high = 0.0, share
    for _ in range(_BISECTIONS):  # `low` is always on the safe side.
        middle = (low + high) / 2
        divergence = rel_entr(share, middle) + rel_entr(1 - share, 1 - middle)
        is_refuted = divergence > surprise / count + _TERM_ROUNDING
        low, high = (middle, high) if is_refuted else (low, middle)
    return worst * low / FLOAT64_MARGIN
