"""Greedy k-means++, in float64 on the host: a chain of small steps, with nothing to compile."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxcode._core import BLOCK_NUMBERS, magnitude, norm, normalised

_MOST_DISTANCES = 2**25  # In all. With many centres, each has fewer trials, down to one.
_STALE = 8  # Trials are drawn ahead for one centre in this many, and share one product.
_ROUNDING = 1e-14  # Of a squared distance, as a share of the two squared lengths.


def greedy_kmeans_plus_plus(
    rows: Float[np.ndarray, "rows d"] | sparse.csr_array,
    shares: Float[np.ndarray, " rows"],
    given: Float[np.ndarray, "given d"],
    k: int,
    random: np.random.Generator,
    *,
    rays: bool,
) -> Int[np.ndarray, " k-given"]:
    """Which rows to add to the given atoms. For each, a few are drawn and the best is kept.

    Rows are drawn by their squared distance from the atoms so far; with `rays`, from their lines.
    Only dense rows may be rays.
    """
    count = len(shares)
    points: Any
    if is_sparse := sparse.issparse(rows):
        points = sparse.vstack([rows, sparse.csr_array(given)], "csr", float)
        points.data /= magnitude(np.r_[points.data, 0])
    elif rays:
        lengths = norm(rows)  # type: ignore[arg-type]
        shares = shares * (lengths / magnitude(lengths)) ** 2
        shares = shares if shares.any() else np.ones(count)
        points = normalised(np.vstack([rows, given]))  # type: ignore[arg-type]
    else:
        points = np.vstack([rows, given]) - np.median(rows[:: -(-count // 64)], 0)
        points /= magnitude(points)
    squares = points.power(2).sum(1) if is_sparse else np.einsum("nd,nd->n", points, points)
    columns = points[:count].T.tocsr() if is_sparse else points[:count].T

    def distances_from(which: Int[np.ndarray, " m"]) -> Float[np.ndarray, "m rows"]:
        values = (points[which] @ columns).toarray() if is_sparse else points[which] @ columns
        if rays:
            return (1 - _ROUNDING) - values**2
        values *= -2
        values += (1 - _ROUNDING) * squares[which, None]
        values += (1 - _ROUNDING) * squares[:count]
        return values

    most = max(1, BLOCK_NUMBERS // 8 // count)
    nearest = np.full(count, np.inf)
    for first in range(count, len(squares), most):
        block = distances_from(np.arange(first, min(first + most, len(squares))))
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
    return np.array(chosen, int)
