"""k-means of a sparse matrix: greedy k-means++, then Lloyd's algorithm."""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from jaxcode._core import CACHE_NUMBERS, normalised
from jaxcode._learning.run import Round
from jaxcode._rows import Products


def seeded(
    products: Products,
    shares: Float[np.ndarray, " rows"],
    k: int,
    given: Float[np.ndarray, "given d"],
    random: np.random.Generator,
) -> Float[np.ndarray, "k d"]:
    """The given centres, then for each other the best of a few rows drawn by their error."""
    first = (
        given if len(given) else products.matrix[random.choice(len(shares), 1, p=shares)].toarray()
    )
    centres = list(first)
    errors = _nearest(products, first)[1]
    while len(centres) < k:
        chances = shares * errors if (shares * errors).any() else shares
        trials = random.choice(len(shares), 2 + int(math.log(k)), p=chances / chances.sum())
        rows = products.matrix[trials].toarray()
        left = np.minimum(errors[:, None], _distances(products, rows))
        best = np.argmin(shares @ left)
        centres.append(rows[best])
        errors = left[:, best]
    return np.array(centres, float)


def rounds(
    products: Products,
    shares: Float[np.ndarray, " rows"],
    centres: Float[np.ndarray, "k d"],
    held: Bool[np.ndarray, " k"],
    tolerance: float,
    spherical: bool,
) -> Iterator[Round]:
    """Endless rounds. Only the rows that change centre are summed again."""
    k, count = len(centres), len(shares)
    sums = np.zeros_like(centres)
    labels = np.full(count, k)  # Every row starts in a cluster that is thrown away.
    last = np.inf
    while True:
        new, errors = _nearest(products, centres)
        risk = float(shares @ errors)
        empty = np.flatnonzero((np.bincount(new, shares, k) == 0) & ~held)
        worst = np.argsort(-shares * errors)[: len(empty)] if len(empty) else empty
        worst = worst[(shares * errors)[worst] > tolerance * risk / count]
        new[worst] = empty[: len(worst)]
        moved = np.flatnonzero(new != labels)
        yield Round(
            risk, not len(moved) or (last - risk <= tolerance * risk and not len(worst)), centres
        )

        places = np.r_[new[moved], labels[moved]], np.tile(np.arange(len(moved)), 2)
        changes = sparse.csr_array(
            (np.r_[shares[moved], -shares[moved]], places), (k + 1, len(moved))
        )
        sums += (changes[:k] @ products.matrix[moved]).toarray()
        labels, last = new, risk
        masses = np.bincount(labels, shares, k)[:, None]
        means = sums / np.where(masses > 0, masses, 1)
        stays = held[:, None] | (masses == 0) | (spherical & ~means.any(1, keepdims=True))
        centres = np.where(stays, centres, normalised(means) if spherical else means)


def _distances(
    products: Products, centres: Float[np.ndarray, "k d"]
) -> Float[np.ndarray, "rows k"]:
    lengths = np.sum(np.square(centres, dtype=float), 1)
    return np.maximum(products.squares[:, None] - 2 * products.times(centres.T) + lengths, 0)


def _nearest(
    products: Products, centres: Float[np.ndarray, "k d"]
) -> tuple[Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    count = len(products.squares)
    labels, errors = np.zeros(count, int), np.full(count, np.inf)
    size = max(1, CACHE_NUMBERS // count)
    for start in range(0, len(centres), size):
        distances = _distances(products, centres[start : start + size])
        best = distances.argmin(1)
        least = distances[np.arange(count), best]
        labels = np.where(least < errors, start + best, labels)
        errors = np.minimum(errors, least)
    return labels, errors
