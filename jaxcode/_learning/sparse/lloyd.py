"""k-means of a sparse matrix: Lloyd's algorithm with local search."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from jaxcode._core import CACHE_NUMBERS, normalised
from jaxcode._learning.run import Round
from jaxcode._rows import Products

_CANDIDATES = 16  # Rows that are tried in place of a centre, before the rounds may end.


def rounds(
    products: Products,
    shares: Float[np.ndarray, " rows"],
    centres: Float[np.ndarray, "k d"],
    held: Bool[np.ndarray, " k"],
    tolerance: float,
    spherical: bool,
    random: np.random.Generator,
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
        settled = not len(moved) or (last - risk <= tolerance * risk and not len(worst))
        if settled and risk > 0 and not held.all():
            swapped, lower = _best_swap(products, shares, centres, held, random)
            if lower < (1 - tolerance) * risk:
                yield Round(risk, False, centres)
                centres = swapped
                continue
        yield Round(risk, settled, centres)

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


def _best_swap(
    products: Products,
    shares: Float[np.ndarray, " rows"],
    centres: Float[np.ndarray, "k d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
) -> tuple[Float[np.ndarray, "k d"], float]:
    """The centres with one moved to a row that was drawn by its error, and their risk."""
    labels, errors = _nearest(products, centres)
    seconds = _nearest(products, centres, barred=labels)[1]
    drawn = random.choice(len(shares), _CANDIDATES, p=shares * errors / (shares @ errors))
    rows = products.matrix[drawn].toarray()
    risks = []
    for distances in _distances(products, rows).T:
        kept = np.minimum(errors, distances)
        losses = np.bincount(labels, shares * (np.minimum(seconds, distances) - kept), len(held))
        risks.append(np.where(held, np.inf, shares @ kept + losses))
    row, centre = np.unravel_index(np.argmin(risks), np.shape(risks))
    swapped = centres.copy()
    swapped[centre] = rows[row]
    return swapped, float(np.min(risks))


def _distances(
    products: Products, centres: Float[np.ndarray, "k d"]
) -> Float[np.ndarray, "rows k"]:
    lengths = np.sum(np.square(centres, dtype=float), 1)
    return np.maximum(products.squares[:, None] - 2 * products.times(centres.T) + lengths, 0)


def _nearest(
    products: Products,
    centres: Float[np.ndarray, "k d"],
    barred: Int[np.ndarray, " rows"] | None = None,
) -> tuple[Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    count = len(products.squares)
    labels, errors = np.zeros(count, int), np.full(count, np.inf)
    size = max(1, CACHE_NUMBERS // count)
    for start in range(0, len(centres), size):
        distances = _distances(products, centres[start : start + size])
        if barred is not None:
            distances[barred[:, None] == start + np.arange(distances.shape[1])] = np.inf
        best = distances.argmin(1)
        least = distances[np.arange(count), best]
        labels = np.where(least < errors, start + best, labels)
        errors = np.minimum(errors, least)
    return labels, errors
