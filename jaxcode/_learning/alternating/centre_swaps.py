"""Before k-means stops: move centres to the worst-fitted of all the rows, if that may pay."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from jaxcode._core import BLOCK_NUMBERS
from jaxcode._nearest import squared_distances
from jaxcode._rows import Rows

_DRAWS = 512  # Rows drawn by their error, on which a new centre's gain is estimated.
_CANDIDATES = 128
_MOST_SWAPS = 16
_WORTHWHILE = 3e-3  # The least share of the risk that a new centre must gain, for a small k.
# Lloyd's rounds add to a swap's gain and lessen its cost, so one that seems to lose is tried too.
_OPTIMISM = 2


def swapped(
    centres: Float[np.ndarray, "k d"],
    held: Bool[np.ndarray, " k"],
    data: Rows,
    labels: Int[np.ndarray, " rows"],
    errors: Float[np.ndarray, " rows"],
    random: np.random.Generator,
    spherical: bool,
) -> Float[np.ndarray, "k d"] | None:
    """The centres with the cheapest ones moved to the rows that gain most; None if none would.

    Rows are drawn in proportion to their part of the risk, so however rare a kind of row is, it is
    drawn if it matters.
    """
    parts = data.shares * np.where(data.shares > 0, errors, 0)
    risk = parts.sum()
    if not 0 < risk < np.inf or len(centres) == 1:
        return None
    marks = (np.arange(_DRAWS) + random.uniform(0.001, 0.999)) / _DRAWS * risk
    drawn, counts = np.unique(np.searchsorted(np.cumsum(parts), marks), return_counts=True)
    errors = errors[drawn].astype(np.float64)
    stands_for = counts / _DRAWS * risk / errors
    tried = np.argsort(-counts - random.random(len(drawn)))[:_CANDIDATES]
    candidates, distances = _candidates(data, drawn, tried, spherical)
    # A candidate gains its error at its own weight, not at that of the rows that it stands for.
    distances[np.arange(len(tried)), tried] = np.inf

    new = centres.astype(np.float64)
    masses = np.bincount(labels, data.shares, len(centres))
    open_, costs = ~held, None
    for _ in range(_MOST_SWAPS):
        gains = np.maximum(errors - distances, 0) @ stands_for
        gains += errors[tried] * data.shares[drawn[tried]]
        best = np.argmax(gains)
        if gains[best] < min(_WORTHWHILE, 0.5 / len(centres)) * risk:
            break
        if costs is None:
            costs, partners, pulls = _merges(new, masses, held)
        allowed = np.where(open_ & (open_ | held)[partners], costs, np.inf)
        source = np.argmin(allowed)
        if allowed[source] > _OPTIMISM * gains[best]:
            break
        partner = partners[source]
        new[partner] += pulls[source] * (new[source] - new[partner])
        new[source] = (
            candidates[[best]].toarray() if sparse.issparse(candidates) else candidates[best]
        )
        open_[[source, partner]] = False
        errors = np.minimum(errors, distances[best])
        errors[tried[best]] = 0
    return None if np.array_equal(open_, ~held) else new.astype(centres.dtype)


def _candidates(
    data: Rows, drawn: Int[np.ndarray, " m"], tried: Int[np.ndarray, " few"], spherical: bool
) -> tuple[Any, Float[np.ndarray, "few m"]]:
    """The tried ones among the drawn rows, sparse if those are, and their squared distances."""
    if data.matrix is None:
        rows = np.asarray(data.read(drawn), np.float64)
        if spherical:
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return rows[tried], squared_distances(rows[tried], rows)
    matrix = data.matrix[drawn].astype(float)
    if spherical:
        matrix = sparse.diags_array(matrix.power(2).sum(1) ** -0.5) @ matrix
    squares = matrix.power(2).sum(1)
    inner = (matrix[tried] @ matrix.T).toarray()
    return matrix[tried], np.maximum(squares[tried, None] - 2 * inner + squares, 0)


def _merges(
    centres: Float[np.ndarray, "k d"], masses: Float[np.ndarray, " k"], held: Bool[np.ndarray, " k"]
) -> tuple[Float[np.ndarray, " k"], Int[np.ndarray, " k"], Float[np.ndarray, " k"]]:
    """For each cluster: Ward's cost of its best merge, the partner, and how far that one moves."""
    merges = []
    for block in np.array_split(np.arange(len(centres)), -(-(len(centres) ** 2) // BLOCK_NUMBERS)):
        together = np.maximum(masses[block, None] + masses, np.finfo(float).tiny)
        pulls = np.where(held, 0, masses[block, None] / together)
        rests = np.where(held, 1, masses / together)
        costs = masses[block, None] * rests * squared_distances(centres[block], centres)
        costs[np.arange(len(block)), block] = np.inf
        best = np.arange(len(block)), np.argmin(costs, 1)
        merges.append((costs[best], best[1], pulls[best]))
    costs, partners, pulls = map(np.concatenate, zip(*merges, strict=True))
    return costs, partners, pulls
