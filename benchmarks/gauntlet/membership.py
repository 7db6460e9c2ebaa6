"""Whether codes lie in their codebook, by each set's definition and not by its own methods."""

import numpy as np
from jaxtyping import Bool

from benchmarks.gauntlet.judge import EPS, SUM_ROUNDINGS, Codes, float64
from jaxcode import sets

SLACK = SUM_ROUNDINGS * EPS


def strays(codebook: sets.Set, codes: Codes) -> list[str]:
    """A fault if any code lies outside the codebook."""
    outside = ~_inside(codebook, codes)
    return [f"{outside.sum()} codes lie outside the codebook"] if outside.any() else []


def _inside(codebook: sets.Set, codes: Codes) -> Bool[np.ndarray, " rows"]:
    nonnegative = np.all(codes >= 0, 1)
    nonzeros = np.count_nonzero(codes, axis=1)

    def short(order: int) -> Bool[np.ndarray, " rows"]:
        return np.linalg.norm(codes, order, axis=1) <= float(codebook.radius) * (1 + SLACK)

    match codebook:
        case sets.Product():
            ends = np.cumsum([factor.dim for factor in codebook.sets])[:-1]
            return np.all(list(map(_inside, codebook.sets, np.split(codes, ends, 1))), 0)
        case sets.Box():
            low, high = float64(codebook.low), float64(codebook.high)
            return np.all(
                (codes >= low - SLACK * abs(low)) & (codes <= high + SLACK * abs(high)), 1
            )
        case sets.Basis():
            return (nonzeros == 1) & (codes.sum(1) == 1)
        case sets.Finite():
            return np.all(codes[:, None] == float64(codebook.points), 2).any(1)
        case sets.Simplex():
            return nonnegative & (np.abs(codes.sum(1) - 1) <= SLACK)
        case sets.L1Ball():
            return short(1)
        case sets.NonnegativeBall():
            return nonnegative & short(2)
        case sets.SparseBall():
            allowed = nonnegative | (not codebook.nonnegative)
            return allowed & (nonzeros <= codebook.nonzeros) & short(2)
        case sets.Ball():
            return short(2)
    raise TypeError(f"no definition of {codebook}")
