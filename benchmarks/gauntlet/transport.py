"""`wasserstein` against POT's network simplex, and `sinkhorn` against POT's own iterations."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special
from scipy.spatial import distance

import jaxcode as jc
from benchmarks.gauntlet import judge
from benchmarks.gauntlet.judge import Verdict
from benchmarks.gauntlet.problem import Problem, require
from benchmarks.gauntlet.tables import STANDARD_TABLES, generator, table

POINTS = 256
ENTROPIC_POINTS = 96  # POT's iterations in the log domain are slow.
FAR = 9999.0  # A common stand-in for a missing value.
MOST_PIVOTS = 10**7
MOST_ITERATIONS = 5000
EPSILON = 0.01
BLURRED = 1.1  # How far `sinkhorn`'s default may be from the exact distance.


def against_exact(bracket: jc.Bracket, exact: float) -> Verdict:
    """The bracket must hold, and its estimate be near the truth on either side."""
    lower, upper, estimate = float(bracket.lower), float(bracket.upper), float(bracket.estimate)
    faults = ()
    if not lower <= exact <= upper:
        faults = (f"[{lower:.7g}, {upper:.7g}] does not hold {exact:.7g}",)
    return Verdict(1 + abs(estimate - exact) / exact, judge.CONVEX, faults)


def _clouds(
    manner: str, name: str, count: int = POINTS
) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict]:
    """The points, their shares, and the arguments for their weights."""
    x, y = table(name)[: 2 * count].reshape(2, count, -1).copy()
    masses, weights = np.ones((2, count)), {}
    if manner == "weighted":
        masses = judge.representable(generator(name).lognormal(0, 2, masses.shape))
        weights = {"x_weights": masses[0], "y_weights": masses[1]}
    elif manner == "shared-far-point":
        x[0] = y[0] = FAR
    elif manner == "line":
        x, y = x[:, :1], y[:, :1]
    return x, y, masses / masses.sum(1, keepdims=True), weights


def _attempt(manner: str, name: str, p: int) -> Verdict:
    ot = require("ot")
    x, y, shares, weights = _clouds(manner, name)
    exact = ot.emd2(*shares, distance.cdist(x, y) ** p, numItermax=MOST_PIVOTS) ** (1 / p)
    bracket = jc.transport.wasserstein(np.float32(x), np.float32(y), p=p, **weights)
    return against_exact(bracket, exact)


def entropic_estimate(x: np.ndarray, y: np.ndarray, shares: Any, p: int, epsilon: float) -> float:
    """What `sinkhorn` is documented to give, from POT's plans in float64."""
    ot = require("ot")
    a, b = shares
    means = a @ x, b @ y
    first, second = means if p == 2 else [sum(means) / 2] * 2
    variance = (a @ np.sum((x - first) ** 2, 1) + b @ np.sum((y - second) ** 2, 1)) / 2
    weight = epsilon * variance ** (p / 2)

    def least(u: np.ndarray, v: np.ndarray, a: np.ndarray, b: np.ndarray) -> float:
        costs = distance.cdist(u, v) ** p
        own = {"method": "sinkhorn_log", "numItermax": MOST_ITERATIONS, "stopThr": 1e-6}
        plan = ot.sinkhorn(a, b, costs, weight, warn=False, **own)
        return np.sum(plan * costs) + weight * np.sum(special.rel_entr(plan, np.outer(a, b)))

    divergence = least(x, y, a, b) - (least(x, x, a, a) + least(y, y, b, b)) / 2
    return max(max(divergence, 0) ** (1 / p), np.linalg.norm(means[0] - means[1]))


def _attempt_sinkhorn(manner: str, name: str, p: int) -> Verdict:
    x, y, shares, weights = _clouds(manner, name, ENTROPIC_POINTS)
    wanted = entropic_estimate(x, y, shares, p, EPSILON)
    found = jc.transport.sinkhorn(np.float32(x), np.float32(y), p=p, epsilon=EPSILON, **weights)
    return Verdict(1 + abs(float(found.estimate) - wanted) / wanted, judge.CONVEX)


def _attempt_default_sinkhorn(manner: str, name: str, p: int) -> Verdict:
    x, y, shares, weights = _clouds(manner, name)
    costs = distance.cdist(x, y) ** p
    exact = require("ot").emd2(*shares, costs, numItermax=MOST_PIVOTS) ** (1 / p)
    found = jc.transport.sinkhorn(np.float32(x), np.float32(y), p=p, **weights)
    return Verdict(1 + abs(float(found.estimate) - exact) / exact, BLURRED)


def problems() -> Iterator[Problem]:
    few = ("cancer-raw", "cancer-scaled", "heavy-tails")
    cases = [
        *(("plain", name, 2) for name in STANDARD_TABLES),
        *(("plain", name, 1) for name in few),
        *(("shared-far-point", name, p) for name in few[1:] for p in (1, 2)),
        *((manner, name, 2) for manner in ("weighted", "line") for name in few),
    ]
    for manner, name, p in cases:
        attempt = functools.partial(_attempt, manner, name, p)
        yield Problem("wasserstein", f"{manner}/{name}/p{p}", attempt)
        attempt = functools.partial(_attempt_default_sinkhorn, manner, name, p)
        yield Problem("sinkhorn-default", f"{manner}/{name}/p{p}", attempt)
    entropic = [
        *(("plain", name, p) for name in (*few, "offset") for p in (1, 2)),
        *((manner, "cancer-scaled", 2) for manner in ("weighted", "line")),
    ]
    for manner, name, p in entropic:
        attempt = functools.partial(_attempt_sinkhorn, manner, name, p)
        yield Problem("sinkhorn", f"{manner}/{name}/p{p}", attempt)
