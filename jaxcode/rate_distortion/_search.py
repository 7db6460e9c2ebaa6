"""Narrow a bracket on D(rate) by moving reproduction points."""

import math
import sys

import jax
import numpy as np
from jaxtyping import Float

from jaxcode._arguments import nonnegative, whole
from jaxcode._core import FORMULA_MARGIN, cast_floats, in_float64
from jaxcode._learning.alternating.seeding import seed_atoms
from jaxcode._learning.principal_axes import water_filling
from jaxcode._rows import Rows
from jaxcode.rate_distortion._duals import BATCH, PART, highest_peak, on_the_rows
from jaxcode.rate_distortion._particles import Observed, Particles, Source, descend, settle
from jaxcode.rate_distortion._spectrum import principal

_SEARCHED = 4  # The most dimensions in which all of space is searched for the lower end.
_MOST_POINTS = 2048  # A step's time grows with the number of reproduction points.
_ROUND = 40  # Steps between two measurements of the bracket.
_ENTROPY_MARGIN = 1 + 1e-13  # For the rounding of a sum of positive float64 terms.


class Search:
    """The settings of a search. Points move in the working type; bounds are taken in float64."""

    def __init__(
        self, dtype: np.dtype, random: np.random.Generator, tolerance: float, max_steps: int
    ) -> None:
        self.dtype = dtype
        self.random = random
        self.tolerance = float(nonnegative("tolerance", tolerance))
        self.max_steps = whole("max_steps", max_steps)

    def bracket(
        self, rows: Float[np.ndarray, "n d"], shares: Float[np.ndarray, " n"], rate: float
    ) -> tuple[float, float]:
        """Bounds on D(rate), for centred float64 rows with positive shares."""
        unit = float(np.abs(rows).max())
        rows, shares = _distinct(rows, shares)
        entropy = float(-shares @ np.log(shares)) if len(shares) > 1 else 0.0
        if rate >= entropy * _ENTROPY_MARGIN:
            return 0.0, 0.0
        rows /= unit
        variances, axes = principal(rows, shares)
        total = float(shares @ np.einsum("nd,nd->n", rows, rows))
        lower, upper = total, total
        if rate > 0:
            # Turning the rows keeps their distances, and the search's cells then fit them better.
            turned = rows @ axes if rows.shape[1] <= _SEARCHED else rows
            lower, upper, beta = self._narrow(turned, shares, rate, entropy, variances)
            tails = np.cumsum(variances[::-1])[::-1]
            if rows.shape[1] > _SEARCHED and tails[_SEARCHED:].max(initial=0) < upper / 2:
                # Projecting the rows can only lower their distortion.
                kept = min(_SEARCHED, max(1, int(np.sum(tails > self.tolerance * upper / 4))))
                flat = rows @ axes[:, :kept]
                lower = self._narrow(flat, shares, rate, math.inf, variances[:kept])[0]
            if lower < upper * 0.75 and rate < math.log(PART):
                with in_float64():
                    lower = max(lower, on_the_rows(rows, shares, beta, rate, self.random))
        # Squared distances round in proportion to the variance, and sums to their own size.
        margin = 1e-14 * (rows.shape[1] + 100) * total + 1e-9 * upper
        lower, upper = float(lower - margin) * unit * unit, float(upper + margin) * unit * unit
        # The ends stay on their own sides of the truth where the squares leave float64's range.
        least, most = sys.float_info.min, sys.float_info.max
        return min(lower, most) if lower >= least else 0.0, max(upper, least)

    def _narrow(
        self,
        rows: Float[np.ndarray, "n d"],
        shares: Float[np.ndarray, " n"],
        rate: float,
        entropy: float,
        variances: Float[np.ndarray, " rank"],
    ) -> tuple[float, float, float]:
        """Move points until the bracket is narrow, or stops narrowing. Also gives the last beta."""
        # About 16 times as many points as a codebook of this rate has.
        count = min(len(rows), _MOST_POINTS, 2 ** math.ceil(math.log2(16) + rate / math.log(2)))
        count = max(count, min(len(rows), 64))
        exact = Source.of(rows, shares, max(count, BATCH))
        searched = rows.shape[1] <= _SEARCHED
        rough = jax.device_put(cast_floats(exact, self.dtype))
        # Seeds that ignore the shares reach the outlying rows, which the lower end depends on.
        evenly = Rows(rows.astype(self.dtype))
        points = seed_atoms(evenly, count, np.zeros((0, rows.shape[1]), self.dtype), self.random)
        gaussian, level = water_filling(variances, rate)
        particles = Particles(points, np.zeros(count), 1 / (2 * max(level, 1e-12)))  # type: ignore[arg-type]

        total = float(variances.sum())
        goal = min(rate, math.log(count))
        lower = 0.0
        upper = min(gaussian, total * (1 - rate / entropy))
        stalls = -1  # Rounds in a row that barely narrowed the bracket. The first is not counted.
        for start in range(0, self.max_steps, _ROUND):
            steps = np.int32(min(_ROUND, self.max_steps - start))
            moved = descend(rough, cast_floats(particles, self.dtype), self.dtype.type(goal), steps)
            with in_float64(exact, moved) as (source, moved):
                particles, seen, prices = jax.device_get(settle(source, moved, np.float64(goal)))
                beta = float(particles.beta)
                before = upper - lower
                upper = min(upper, _shared_time(rate, seen, total, entropy))
                if searched:
                    slack = max(self.tolerance / 3, 1e-4) * beta * upper
                    peak, places = highest_peak(source, prices, beta, slack)
                    lower = max(lower, (float(np.sum(exact.shares * prices)) - peak - rate) / beta)
                    particles = _reseed(particles, places)
            stalls = 0 if upper - lower < before * 0.98 else stalls + 1
            narrow = upper - lower <= max(0.999 * self.tolerance * upper, 1e-12 * total)
            if narrow or rate > goal or stalls > (3 if searched else 0):
                break
        return lower, upper, beta


def _reseed(particles: Particles, places: Float[np.ndarray, "peaks d"]) -> Particles:
    """Merge the points that add least, and move them to places where a point would gain most."""
    points = np.array(particles.points)
    masses = np.exp(particles.logs)
    apart = float(particles.beta) * np.sum((points[:, None] - points[None]) ** 2, 2)
    np.fill_diagonal(apart, np.inf)
    for _ in range(max(1, len(masses) // 8)):
        costs = np.where(np.isinf(apart.min(1)), np.inf, masses * np.minimum(apart.min(1), 1e6))
        index = np.argmin(costs)
        if not len(places) or costs[index] > 1e-3 / len(masses):
            break
        masses[np.argmin(apart[index])] += masses[index]
        points[index] = places[0]
        masses[index] = 0.01 / len(masses)
        apart[index], apart[:, index] = np.inf, np.inf
        places = places[particles.beta * np.sum((places - places[0]) ** 2, 1) > 1]
    return Particles(points, np.log(masses), particles.beta)  # type: ignore[arg-type]


def _distinct(
    rows: Float[np.ndarray, "n d"], shares: Float[np.ndarray, " n"]
) -> tuple[np.ndarray, np.ndarray]:
    """A copy with equal rows merged."""
    whole_rows = np.ascontiguousarray(rows).view(np.dtype((np.void, rows[0].nbytes)))[:, 0]
    _, first, which = np.unique(whole_rows, return_index=True, return_inverse=True)
    return rows[first], np.bincount(which, shares)


def _shared_time(rate: float, seen: Observed, total: float, entropy: float) -> float:
    """A distortion at `rate`, from using a channel part of the time.

    The rest of the time goes to the mean, at no rate, or to the row itself, at its entropy.
    """
    # The absolute margin is for a rate near 0, which is a difference of larger terms.
    spent = float(seen.rate) * FORMULA_MARGIN + 1e-14
    distortion = float(seen.distortion)
    if spent >= rate:
        return distortion + (1 - rate / spent) * (total - distortion)
    return distortion * min(1.0, 1 - (rate - spent) / (entropy * _ENTROPY_MARGIN - spent))
