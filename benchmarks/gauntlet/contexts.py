"""Rows that have their own points: fields against Gaussian processes, and intervals' coverage."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxcode as jc
from benchmarks.gauntlet import judge
from benchmarks.gauntlet.judge import Verdict, float64, representable
from benchmarks.gauntlet.problem import Problem
from benchmarks.gauntlet.tables import generator, table

TRAIN, NEW, POINTS, SEEN = 300, 60, 256, 48
BAND = 0.05  # To which distances are clamped.
LEAST_OVERLAP = 0.8  # Of the rebuilt shapes with the true ones: intersection over union.
COVERAGE, CALIBRATED = (0.82, 0.97), (0.87, 0.94)
Family = Callable[[np.random.Generator, np.ndarray], np.ndarray]


def _ellipsoids(rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
    shape = len(points), 1, points.shape[2]
    centres, axes = rng.uniform(-0.2, 0.2, shape), rng.uniform(0.45, 0.8, shape)
    return 0.6 * (np.linalg.norm((points - centres) / axes, axis=2) - 1)


def _pulses(rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
    places, heights = rng.uniform([-0.7, 0.5], [0.7, 1.5], (len(points), 2)).T[..., None]
    return heights / np.cosh(12 * (points[..., 0] - places)) ** 2


def _far_pulses(rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
    return 3e-3 + 1e-5 * _pulses(rng, points)


FAMILIES: dict[str, tuple[Family, int]] = {
    "pulses": (_pulses, 1),
    "pulses-offset": (_far_pulses, 1),
    "ellipses": (_ellipsoids, 2),
    "ellipsoids": (_ellipsoids, 3),
}


def _field(name: str) -> tuple[np.ndarray, np.ndarray]:
    (family, dim), rng = FAMILIES[name], generator(name)
    points = representable(rng.uniform(-1, 1, (TRAIN + NEW, POINTS, dim)))
    return representable(family(rng, points)), points


def _rebuilt(values: np.ndarray, points: np.ndarray, seen: int, **options: str) -> np.ndarray:
    """The new rows at the points after the first few, from those."""
    scheme = jc.neural_field(values[:TRAIN], 8, points=points[:TRAIN], key=0, **options).scheme
    found = jc.encode(scheme, values[TRAIN:, :seen], context=points[TRAIN:, :seen], prior=True)
    return float64(jc.decode(scheme, found, context=points[TRAIN:, seen:]))


def _against_kriging(name: str) -> Verdict:
    """The reference is a Gaussian process for each row, with the width that suits the answers."""
    values, points = _field(name)
    new, mean = values[TRAIN:], values[:TRAIN].mean()
    squares = np.sum((points[TRAIN:, :, None] - points[TRAIN:, None, :SEEN]) ** 2, 3)

    def by_kriging(width: float) -> np.ndarray:
        kernels = np.exp(-squares / (2 * width**2))
        system = kernels[:, :SEEN] + 1e-4 * np.eye(SEEN)
        weights = np.linalg.solve(system, new[:, :SEEN, None] - mean)
        return mean + (kernels[:, SEEN:] @ weights)[..., 0]

    error = lambda found: np.mean((found - new[:, SEEN:]) ** 2)
    best = min(error(by_kriging(width)) for width in np.geomspace(0.03, 3, 15))
    return Verdict(float(error(_rebuilt(values, points, SEEN)) / best), judge.NO_WORSE)


def _shapes(kind: str) -> Verdict:
    """Only the sign is left of a distance, or the sign and a narrow band."""
    distances, points = _field("ellipses")
    if kind == "clamped":
        inside = _rebuilt(distances.clip(-BAND, BAND), points, 2 * SEEN) < 0
    else:
        inside = _rebuilt(distances < 0, points, 2 * SEEN, loss="bernoulli") > 0
    truth = distances[TRAIN:, 2 * SEEN :] < 0
    overlap = (inside & truth).sum() / (inside | truth).sum()
    return Verdict(float(LEAST_OVERLAP / overlap), judge.NO_WORSE)


def _decays(xp: Any, code: np.ndarray, times: np.ndarray) -> np.ndarray:
    return code[0] * xp.exp(-code[1] * times) + code[2] * xp.exp(-code[3] * times)


def _own_times(solver: str) -> Verdict:
    """Curves against SciPy, which starts from each row's true parameters."""
    rng, box = generator("own times"), ([0, 0.05, 0, 1.5], [3, 1, 3, 8])
    truth = rng.uniform([0.5, 0.1, 0.5, 2], box[1], (NEW, 4))
    times = representable(rng.uniform(0, 4, (NEW, 24)))
    rows = _decays(np, truth.T[..., None], times)
    rows = representable(rows + 0.02 * rng.normal(size=rows.shape))
    decoder = jc.decoders.from_function(lambda _, code, times: _decays(jnp, code, times))
    scheme = jc.Scheme(jc.sets.Box(4, *box), decoder)
    chosen = None if solver == "default" else getattr(jc.solvers, solver)()
    codes = float64(jc.encode(scheme, rows, context=times, solver=chosen).codes)
    ours = np.sum((_decays(np, codes.T[..., None], times) - rows) ** 2)

    def least(start: np.ndarray, own: np.ndarray, row: np.ndarray) -> float:
        gaps = lambda code: _decays(np, code, own) - row
        return 2 * optimize.least_squares(gaps, start, bounds=box).cost

    return Verdict(float(ours / sum(map(least, truth, times, rows))), judge.NONCONVEX)


def _coverage(learner: str, name: str) -> Verdict:
    """The share of hidden entries inside 90% intervals, against the nearer end of its range."""
    rng = generator(f"{name} intervals")
    rows = np.float32(rng.permutation(table(name)))
    train, held, new = np.split(rows, [len(rows) // 2, 3 * len(rows) // 4])
    options = {} if learner == "pca" else {"key": 0}
    scheme = getattr(jc, learner)(train, 6, **options).scheme
    seen = [rng.random(part.shape) < 0.6 for part in (held, new)]
    scale = jc.posterior(scheme, held, key=1, mask=seen[0]).calibrate(held)
    found, ratios = jc.posterior(scheme, new, key=2, mask=seen[1]), []
    for factor, (least, most) in (1, COVERAGE), (scale, CALIBRATED):
        low, high = found.interval(scale=factor)
        share = np.mean(((low <= new) & (new <= high))[~seen[1]])
        ratios += [least / share, share / most]
    return Verdict(float(max(ratios)), judge.NO_WORSE)


def problems() -> Iterator[Problem]:
    for solver in "default", "QuasiNewton", "ProjectedGradient":
        yield Problem("context", f"own-times/{solver}", functools.partial(_own_times, solver))
    for name in FAMILIES:
        yield Problem("field", name, functools.partial(_against_kriging, name))
    for kind in "clamped", "occupancy":
        yield Problem("field", kind, functools.partial(_shapes, kind))
    for case in itertools.product(("pca", "nmf", "autodecoder"), ("digits-raw", "cancer-scaled")):
        if case != ("nmf", "cancer-scaled"):
            yield Problem("posterior", "/".join(case), functools.partial(_coverage, *case))
