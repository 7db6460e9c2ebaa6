"""Greedy k-means++, in float64 on the host: a chain of small steps, with nothing to compile."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxcode._core import BLOCK_NUMBERS, magnitude, norm, normalised

_MOST_DISTANCES = 2**25  # In all. With many centres, each has fewer trials, down to one.
_STALE = 8  # Trials are drawn ahead for one centre in this many, and share one product.
_ROUNDING = 1e-14  # Of a squared distance, as a share of the two squared lengths.


def greedy_kmeans_plus_plus(
    rows: Float[np.ndarray, "rows d"],
    shares: Float[np.ndarray, " rows"],
    given: Float[np.ndarray, "given d"],
    k: int,
    random: np.random.Generator,
    *,
    rays: bool,
) -> Int[np.ndarray, " k-given"]:
    """Which rows to add to the given atoms. For each, a few are drawn and the best is kept.

    Rows are drawn by their squared distance from the atoms so far; with `rays`, from their lines.
    """
    count = len(rows)
    points: Any = np.vstack([rows, given])
    if rays:
        lengths = norm(points[:count])
        shares = shares * (lengths / magnitude(lengths)) ** 2
        shares = shares if shares.any() else np.ones(count)
        points = normalised(points)
    else:
        points = points - np.median(rows[:: -(-count // 64)], 0)
        points /= magnitude(points)
    squares = np.einsum("nd,nd->n", points, points)

    def distances_from(which: Int[np.ndarray, " m"]) -> Float[np.ndarray, "m rows"]:
        values = points[which] @ points[:count].T
        if rays:
            return (1 - _ROUNDING) - values**2
        values *= -2
        values += (1 - _ROUNDING) * squares[which, None]
        values += (1 - _ROUNDING) * squares[:count]
        return values

    most = max(1, BLOCK_NUMBERS // 8 // count)
    nearest = np.full(count, np.inf)
    for first in range(count, len(points), most):
        block = distances_from(np.arange(first, min(first + most, len(points))))
        nearest = np.clip(block.min(0), 0, nearest)

    trials = max(1, min(2 + int(math.log(k)), _MOST_DISTANCES // (k * count)))
    chosen: list[int] = []
    while (placed := len(given) + len(chosen)) < k:
        odds = shares * nearest if placed else shares
        odds = odds if odds.any() else shares
        ahead = max(1, min(placed // _STALE, most // trials, k - placed))
        groups = random.choice(count, (ahead, trials), p=odds / odds.sum())
        blocks = distances_from(groups.ravel()).reshape(ahead, trials, count)
        for place, (tried, block) in enumerate(zip(groups, blocks, strict=True)):
            best = np.argmin(np.minimum(block, nearest, out=block) @ shares)
            if place and nearest[tried[best]] == 0:  # An atom was put there since the draw.
                break
            chosen.append(tried[best])
            nearest = np.maximum(block[best], 0)
    return np.array(chosen)
