"""Share out bits among principal axes by reverse water-filling, and axes among a code's steps."""

import math

import numpy as np
from jaxtyping import Float, Int

from jaxcode._learning.principal_axes import water_filling
from jaxcode._learning.quantizers.sample import NATS_PER_BIT

SYMBOL_BITS = 4
BRANCHES = 2**SYMBOL_BITS
_MOST_RATE = 4.5  # The bits that one trellis gives an axis. More take another, on what it leaves.
_SLACK = 1.1  # A step may have this many times the mean number of axes, to balance the bits.


def rates_at(variances: Float[np.ndarray, " d"], bits: float) -> tuple[np.ndarray, float]:
    """The bits of each axis, and the error that is left on those that have any."""
    level = water_filling(variances, bits * NATS_PER_BIT)[1] or 1.0
    return np.log2(np.maximum(variances / level, 1)) / 2, level


def first_layer_bits(variances: Float[np.ndarray, " d"], bits: int) -> int:
    """All the bits, or those of a first, coarser trellis if an axis needs more than one gives."""
    rates, _ = rates_at(variances, bits)
    layers = math.ceil(rates.max() / _MOST_RATE)
    if layers <= 1:
        return bits
    coarse = np.maximum(rates - rates.max() * (1 - 1 / layers), 0).sum()
    first = SYMBOL_BITS * max(2, math.ceil(coarse / SYMBOL_BITS))
    return first if bits - first >= 2 * SYMBOL_BITS else bits


def trellis_groups(
    rates: Float[np.ndarray, " d"], steps: int, span: int, longest: float = math.inf
) -> Int[np.ndarray, "s r"]:
    """The axes of each step, padded with d. Their bits keep pace with the symbols shifted in."""
    active = rates[: max(1, np.count_nonzero(rates))]
    padding = len(rates)
    shares = np.ones(steps)
    # The register starts full and ends full, so the two ends have more bits to spend.
    np.add.at(shares, [0, -1], (span - 1) / 2)
    shares *= active.sum() / shares.sum()
    groups, loads = dealt(
        active, shares, int(min(longest, math.ceil(_SLACK * len(active) / steps))), padding
    )
    surplus = loads - shares
    order = [0]
    waiting = list(range(1, steps - 1))
    while waiting:
        debt = surplus[order].sum()
        order.append(waiting.pop(int(np.argmin(abs(debt + surplus[waiting])))))
    ordered = groups[[*order, steps - 1][:steps]]
    return ordered[:, (ordered < padding).any(0)]


def dealt(
    costs: Float[np.ndarray, " axes"], shares: Float[np.ndarray, " groups"], run: int, padding: int
) -> tuple[Int[np.ndarray, "groups run"], Float[np.ndarray, " groups"]]:
    """Give each axis in turn to the group that is farthest below its share; and their loads."""
    groups = np.full((len(shares), run), padding)
    counts = np.zeros(len(shares), int)
    loads = np.zeros(len(shares))
    for axis, cost in enumerate(costs):
        group = np.argmax(np.where(counts < run, shares - loads, -np.inf))
        groups[group, counts[group]] = axis
        counts[group] += 1
        loads[group] += cost
    return groups, loads


def picked(values: Float[np.ndarray, "d ..."], groups: Int[np.ndarray, "groups run"]) -> np.ndarray:
    """The entry for each axis of each group in turn, and zeros for padding."""
    return np.concatenate([values, np.zeros_like(values[:1])])[groups.ravel()]
