"""Before archetypal analysis stops: exchange atoms for badly fitted rows, where that pays.

Alternation cannot do it. The rows inside the hull hold each atom where it is, although other
codes would serve them as well.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcode._encoding import encode
from jaxcode._rows import Rows
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.sets import Simplex

Atoms = Float[np.ndarray, "k d"]

_WORTHWHILE = 0.01  # The least share of the risk that the first exchange must gain.
_NOTICEABLE = 0.002  # The least that a later one must be measured to gain.
_MOST_FAILURES = 8
_CANDIDATES = 32  # The least used atoms, of which one is given up.


class _Measured(NamedTuple):
    atoms: Atoms
    codes: Float[np.ndarray, "rows k"]
    parts: Float[np.ndarray, " rows"]  # Each row's part of the risk.


def exchanged(
    atoms: Atoms, held: Bool[np.ndarray, " k"], data: Rows, refit: Callable[[Atoms], Atoms]
) -> Atoms | None:
    """Atoms with a lower risk on these rows, or None.

    One exchange that is sure to pay shows that alternation was stuck. Others are then tried too.
    An exchange that is not sure may pay once the other atoms have moved, so it is tried with
    `refit`, which alternates for a while.
    """
    counted = np.flatnonzero(data.shares)
    rows = np.asarray(data.read(counted))
    shares = data.shares[counted]

    def measure(atoms: Atoms) -> _Measured:
        encoding = encode(Scheme(Simplex(len(atoms)), Linear(atoms)), rows)
        return _Measured(atoms, np.asarray(encoding.codes), shares * np.asarray(encoding.errors))

    def exchange(now: _Measured, row: int) -> tuple[Atoms, float]:
        index, cost = _cheapest(now, held, rows, shares, row)
        return np.where(np.arange(len(atoms))[:, None] == index, rows[row], now.atoms), cost

    if held.all():
        return None
    first = measure(atoms)
    sure = first.parts.max() - _WORTHWHILE * first.parts.sum()
    if not sure > 0:
        return None
    changed, cost = exchange(first, int(np.argmax(first.parts)))
    best = measure(changed if cost < sure else refit(changed))
    if not best.parts.sum() < (1 - _WORTHWHILE) * first.parts.sum():
        return None
    failures = 0
    tried = np.zeros(len(rows), bool)
    for _ in range(min(len(rows), 2 * len(atoms) + _MOST_FAILURES) - 1):
        row = int(np.argmax(np.where(tried, -1, best.parts)))
        trial = measure(exchange(best, row)[0])
        if trial.parts.sum() < (1 - _NOTICEABLE) * best.parts.sum():
            best = trial
            continue
        failures = failures + 1
        tried[row] = True
        if failures == _MOST_FAILURES:
            break
    return best.atoms


def _cheapest(
    now: _Measured,
    held: Bool[np.ndarray, " k"],
    rows: Float[np.ndarray, "rows d"],
    shares: Float[np.ndarray, " rows"],
    row: int,
) -> tuple[int, float]:
    """The atom to give up for a row, and the most that this costs the other rows.

    Their codes can use a mixture of the new atoms in place of the one that is lost.
    """
    origin, codes = rows[row].astype(np.float64), now.codes.astype(np.float64)
    points = now.atoms - origin
    weighted = np.where(np.arange(len(rows)) == row, 0, shares) * codes.T
    gram = weighted @ codes
    pulls = weighted @ (rows - origin) - gram @ points

    def cost(index: int) -> float:
        edges = np.where(np.arange(len(points))[:, None] == index, 0, points) - points[index]
        move = _shortest_mixture(edges)
        return float(gram[index, index] * move @ move - 2 * pulls[index] @ move)

    free = np.flatnonzero(~held)
    least_used = free[np.argsort(np.diag(gram)[free])[:_CANDIDATES]]
    return min(((index, cost(index)) for index in least_used), key=lambda pair: pair[1])


def _shortest_mixture(points: Float[np.ndarray, "k d"]) -> Float[np.ndarray, " d"]:
    """The point of their hull that is nearest to 0, by Lawson and Hanson's reduction to NNLS."""
    from scipy.optimize import nnls  # Slow to import, and seldom needed.

    system = np.vstack([points.T / (np.abs(points).max() or 1), np.ones(len(points))])
    target = np.r_[np.zeros(points.shape[1]), 1]
    weights, _ = nnls(system, target, maxiter=100 * len(points))
    return weights @ points / weights.sum()
