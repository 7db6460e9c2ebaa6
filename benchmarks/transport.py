"""Wasserstein brackets, generative laws and rate-distortion."""

import importlib.util
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxcode as jc
from benchmarks import neural
from benchmarks.harness import Row, each, race, sized, timed
from jaxcode.transport import nearest_law, smooth_law, wasserstein


def _shown(bracket: jc.Bracket) -> str:
    lower, upper = float(bracket.lower), float(bracket.upper)
    return f"[{lower:.5g}, {upper:.5g}], width {1 - lower / upper:.2%}"


def _by_pot(x: np.ndarray, y: np.ndarray) -> float:
    import ot

    return math.sqrt(ot.emd2([], [], ot.dist(x.astype(float), y.astype(float)), numItermax=10**9))


@jax.jit
def _by_ott(x: Any, y: Any) -> Any:
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear

    # With a `PointCloud`, `primal_cost` asks for an array of n x m x d entries.
    costs = (x**2).sum(1)[:, None] + (y**2).sum(1)[None] - 2 * x @ y.T
    return linear.solve(Geometry(costs)).primal_cost ** 0.5


def distances(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """W2 against POT's exact solver, and ott-jax's defaults. The error column holds the value."""
    square, pot = (
        np.random.default_rng(0).random((2, sized(3000, 200), 2)),
        importlib.util.find_spec("ot"),
    )
    jobs = {
        "8,000 images": (train[:8000], test[:8000]),
        "2,000 images": (train[:2000], test[:2000]),
        f"{square.shape[1]:,} points in a square": square,
    }
    for name, (x, y) in each(jobs.items()):
        peers = {
            "POT, exact": (lambda x=x, y=y: _by_pot(x, y)) if pot else None,
            "ott-jax, with no bracket": lambda x=x, y=y: _by_ott(x, y),
        }
        job, bracket = f"W2 between two sets of {name}", wasserstein(x, y)
        for row in race(job, lambda x=x, y=y: wasserstein(x, y).estimate, peers, float):
            row.note = _shown(bracket) if row.peer_time else row.note
            if row.peer_time and row.peer.startswith("POT"):
                row.holds = bool(bracket.lower <= row.peer_error <= bracket.upper)
            yield row


def large_clouds(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Clouds whose cost matrix would take 10 GB."""
    x, y = np.random.default_rng(0).standard_normal((2, sized(50_000, 200), 64), np.float32)
    program = jax.jit(wasserstein).lower(x, y).compile()
    bracket, seconds = timed(lambda: program(x, y))
    memory = program.memory_analysis().temp_size_in_bytes / 2**20
    note = f"{_shown(bracket)}; {memory:.0f} MB of working memory"
    job = f"W2, {len(x):,} x 64 against as many"
    yield Row(job, seconds, None, float(bracket.estimate), note=note, holds=bool(bracket.converged))


def sinkhorn(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The estimate beside ott-jax's divergence as it comes, and then on shifted copies."""
    x, y = train[: sized(2000, 200)], test[: sized(2000, 200)]
    bracket = wasserstein(x, y, tolerance=1e-3)
    job = f"Sinkhorn's estimate of W2 between two sets of {len(x):,} images"
    ours = lambda: jc.transport.sinkhorn(x, y).estimate
    peers = {"ott-jax's default divergence": sized(lambda: _divergence_by_ott(x, y), None)}
    for row in race(job, ours, peers, float, allowed=math.inf):
        row.note = f"W2 is in {_shown(bracket)}"
        yield row
    for width, p in each(itertools.product((2, 64), (1, 2))):
        cloud = np.random.default_rng(0).standard_normal((sized(1000, 200), width))
        misses = []
        for length, (scale, offset) in itertools.product(
            (0.1, 1, 10), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e6)]
        ):
            pair = (scale * own + offset for own in (cloud, cloud + length / width**0.5))
            misses.append(abs(jc.transport.sinkhorn(*pair, p=p).estimate / scale / length - 1))
        note = f"At most {max(misses):.3%} from the shift's length"
        yield Row(f"W{p} to a shifted copy, d = {width}", note=note, holds=bool(max(misses) < 0.02))


@jax.jit
def _divergence_by_ott(x: Any, y: Any) -> Any:
    from ott.tools.sinkhorn_divergence import sinkdiv

    return sinkdiv(x, y)[0] ** 0.5


def generation(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Proposition 2.1 on 2,000 test images, and W2 from those to 2,000 drawn ones."""
    rows = test[:2000]
    schemes = {
        "k-means, k = 256": lambda: jc.kmeans(train, 256, key=0, progress=False),
        "PCA, k = 16": lambda: jc.pca(train, 16),
        "autodecoder, k = 16": lambda: neural.learn(train),
    }
    for name, learn in each(schemes.items()):
        scheme = learn().scheme
        law = nearest_law(scheme, rows)
        found = wasserstein(rows, law.rows, y_weights=law.weights, tolerance=1e-3)
        drawn = smooth_law(scheme, train[:20_000], key=0).distance(rows, key=1)
        squares = f"[{found.lower**2:.5g}, {found.upper**2:.5g}]"
        note = f"Nearest law's W2 squared {squares}; W2 to drawn rows {_shown(drawn)}"
        yield Row(name, error=float(law.risk), note=note, holds=bool(found.lower**2 <= law.risk))
    yield Row("Training images", note=f"W2 to them {_shown(wasserstein(train[: len(rows)], rows))}")


def rates(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """How W1 between two samples falls with their size."""
    random, sizes = np.random.default_rng(0), sized([250, 1000, 4000], [50, 200])
    waves = random.normal(size=(3, 20))
    laws = {f"A cube, d = {d}": lambda n, d=d: random.random((n, d)) for d in (3, 5, 20)}
    laws["A curved 3-dimensional manifold, d = 20"] = lambda n: np.sin(
        random.random((n, 3)) @ waves
    )
    for name, draw in each(laws.items()):
        means = [
            np.mean([wasserstein(draw(n), draw(n), p=1).estimate for _ in range(5)]) for n in sizes
        ]
        slope = np.polyfit(np.log(sizes), np.log(means), 1)[0]
        yield Row(
            name,
            error=float(means[-1]),
            note=f"W1 falls like n^(-1/{-1 / slope:.1f})",
            holds=slope < 0,
        )


def distortion(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """`distortion_rate` beside the risk of k-means at the same rate."""
    random = np.random.default_rng(0)
    plane = jc.encode(jc.pca(train, 2).scheme, test[:3000]).codes
    sources = {
        "images": test[:3000],
        "normal points in the plane": random.normal(size=(3000, 2)),
        "images' first two principal scores": np.asarray(plane),
    }
    for name, rows in each(sources.items()):
        for bits in each((1, 4)):
            (row,) = race(
                f"D({bits} bits) of {len(rows):,} {name}",
                lambda r=rows, b=bits: jc.rate_distortion.distortion_rate(
                    r, b * math.log(2), key=0
                ),
                {},
                lambda bracket: float(bracket.estimate),
            )
            bracket = jc.rate_distortion.distortion_rate(rows, bits * math.log(2), key=0)
            risk = jc.kmeans(rows, 2**bits, key=0, progress=False).risk
            row.note = f"{_shown(bracket)}; k-means {risk:.5g}"
            row.holds = bool(bracket.lower <= risk)
            yield row


PARTS = {
    part.__name__: part
    for part in (distances, large_clouds, sinkhorn, generation, rates, distortion)
}
