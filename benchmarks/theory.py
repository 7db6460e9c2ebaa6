"""The paper's bounds: how fast they are, and what they say about real networks."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, optimize

import jaxcode as jc
from benchmarks.harness import Row, each, race, sized
from jaxcode.decoders import MLP, Conv, Norms


def integrals(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """1,000 entropy integrals, each with its own sample size, dimension and radius."""
    random = np.random.default_rng(0)
    cases = 10 ** random.uniform([4, 0, -1], [9, 3, 2], (1000, 3))

    @jax.jit
    @jax.vmap
    def ours(case: Any) -> Any:
        n, p, radius = case
        return jc.bounds.paper.entropy_integral(
            n=n, diameter=28.0, log_covering=lambda u: p * jnp.log1p(2 * radius / u)
        )

    def theirs(n: float, p: float, radius: float, tolerance: float) -> float:
        def height(u: float) -> float:
            return math.sqrt(p * math.log1p(2 * radius / u))

        cap, alpha = math.sqrt(n) / 6, 14.0
        if height(1e-12) <= cap:
            alpha = 0.0
        elif height(14.0) < cap:
            alpha = optimize.brentq(lambda u: height(u) - cap, 1e-12, 14.0, rtol=tolerance)
        return alpha * cap + integrate.quad(height, alpha, 14.0, epsrel=tolerance, full_output=1)[0]

    def loop(tolerance: float) -> np.ndarray:
        return np.array([theirs(*case, tolerance) for case in cases.tolist()])

    exact = loop(1e-10)
    peers = {"SciPy's quad": lambda: loop(1.49e-8), "quad, to 0.1%": lambda: loop(1e-3)}
    for row in race(
        "1,000 entropy integrals",
        lambda: ours(cases),
        peers,
        lambda values: float(np.max(np.abs(np.asarray(values, float) / exact - 1))),
        repeats=5,
        allowed=np.inf,
    ):
        row.note, row.holds = "Errors are the largest relative ones", row.error < 0.005
        yield row


def theorems(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Train inside each of the paper's classes, and evaluate the theorems that apply."""
    dense = MLP([16, 128, 256, 784], key=0, bias=False)
    classes = {
        "MLP, spectral norms of 4": (dense, Norms(spectral=4.0)),
        "MLP 16-32-784, l1 norms of 100 and 1,000": (
            MLP([16, 32, 784], key=0, bias=False),
            Norms(l1=[100.0, 1000.0]),
        ),
        "Conv, filter norms of 30": (Conv(16, (28, 28), key=0, bias=False), Norms(filters=30.0)),
        "Linear, a spectral norm of 20": (MLP([16, 784], key=0, bias=False), Norms(spectral=20.0)),
    }
    for name, (decoder, budget) in each(classes.items()):
        scheme = jc.Scheme(jc.sets.Ball(16), decoder, jc.sets.Box(784))
        scheme = jc.fit(
            scheme, train, key=0, budget=budget, steps=sized(None, 20), progress=False
        ).scheme
        table = jc.paper_bounds(scheme, train, budget=budget)
        gaps = [f"{line.theorem}: {line.gap:.3g}" for line in table.values() if line.gap]
        measured = float(jc.risk(scheme, test)) - table.empirical
        note = f"Measured gap {measured:.2g}; trivial 784; Theorem {'; '.join(gaps)}"
        holds = all(measured < line.gap for line in table.values() if line.gap)
        yield Row(name, error=table.empirical, note=note, holds=holds)


PARTS = {part.__name__: part for part in (integrals, theorems)}
