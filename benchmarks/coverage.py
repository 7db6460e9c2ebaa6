"""How often each certificate is wrong, on laws whose true risk is known exactly."""

from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy import stats

import jaxcode as jc
from benchmarks.harness import Row, each, sized
from jaxcode._certificates.training.certify import METHODS
from jaxcode._certificates.training.claims import Setting
from jaxcode._rows import Rows
from jaxcode.decoders import Linear

WIDTH, CENTRES = 8, 4
BOX = jc.sets.Box(WIDTH)
NETWORK = jc.decoders.MLP([CENTRES, CENTRES, WIDTH], key=0, bias=False)
WRONG = "the training risk, taken for a bound", "a normal approximation on held-out rows"
Trial = Iterator[tuple[str, float]]  # Each kind of certificate, and whether it failed.


class Law(NamedTuple):
    """Finitely many rows with their chances, and how many are drawn."""

    atoms: np.ndarray
    chances: np.ndarray
    n: int

    def draw(self, random: np.random.Generator) -> np.ndarray:
        return self.atoms[random.choice(len(self.atoms), self.n, p=self.chances)]

    def errors(self, scheme: jc.Scheme) -> np.ndarray:
        """Each atom's least error, for a line segment or finitely many outputs.

        A curve is searched on a fine grid, which can only make a certificate look worse.
        """
        if isinstance(scheme.codebook, jc.sets.Ball) and scheme.domain is None:
            (axis,), bias = (
                np.asarray(x, float) for x in (scheme.decoder.weight, scheme.decoder.bias)
            )
            scores = (self.atoms - bias) @ axis / (axis @ axis or 1)
            codes = np.clip(scores, -scheme.codebook.radius, scheme.codebook.radius)
            return np.sum((self.atoms - bias - codes[:, None] * axis) ** 2, 1)
        finite = isinstance(scheme.codebook, jc.sets.Basis)
        codes = np.eye(scheme.codebook.dim) if finite else np.linspace([-1], [1], 1001)
        outputs = np.asarray(jc.decode(scheme, codes), float)
        return np.min(np.sum((self.atoms[:, None] - outputs) ** 2, 2), 1)

    def breaks(self, upper: float, scheme: jc.Scheme) -> bool:
        return bool(upper < self.chances @ self.errors(scheme))


def laws() -> dict[str, Law]:
    random = np.random.default_rng(0)
    corners = ((np.arange(2**WIDTH)[:, None] >> np.arange(WIDTH)) % 2).astype("f")
    cluster = (0.1 * random.random((20, WIDTH))).astype("f")
    rare = np.append(np.full(20, 0.99 / 20), 0.01)
    # Most of the mass is on a few rows, so a sample often holds nothing else.
    few = np.append(np.full(CENTRES, 0.97 / CENTRES), np.full(252, 0.03 / 252))
    return {
        "finite support": Law(0.2 + 3 * cluster, random.dirichlet(np.ones(20)), 1000),
        "rare large errors": Law(np.vstack([cluster, corners[-1:]]), rare, 100),
        "very few rows": Law(cluster * 9, np.full(20, 1 / 20), 5),
        "a memorised sample": Law(corners, np.full(256, 1 / 256), CENTRES + 1),
        "memorised common rows": Law(corners, few, 100),
    }


def _commonest(train: np.ndarray) -> jc.Scheme:
    distinct, counts = np.unique(train, axis=0, return_counts=True)
    centres = np.resize(distinct[np.argsort(-counts)], (CENTRES, WIDTH))
    return jc.Scheme(jc.sets.Basis(CENTRES), Linear(centres))


def given_schemes(law: Law, random: np.random.Generator, delta: float) -> Trial:
    """Every certificate for a scheme that was fitted to the sample beforehand."""
    train, fresh = law.draw(random), law.draw(random)
    centres = _commonest(train)
    axis = np.linalg.svd(train - train.mean(0), full_matrices=False)[2][:1]
    line = jc.Scheme(jc.sets.Ball(1, 3.0), Linear(axis, train.mean(0)))
    ray = line.replace(decoder=Linear(axis, np.zeros(WIDTH, "f")))
    layers = ({"kernel": np.eye(CENTRES, dtype="f")}, {"kernel": centres.decoder.weight})
    network = centres.replace(decoder=NETWORK.replace(layers=layers))

    yield "held out", law.breaks(jc.certify(centres, fresh, delta=delta, domain=BOX).upper, centres)
    # Any rows will do as the training ones here, and one pair of sizes compiles once.
    hundred = law._replace(n=100).draw(random)
    bound = jc.certify_transport(train[:5], hundred, domain=BOX, delta=delta, tolerance=0.5)
    yield "transport", law.breaks(bound.certify(centres).upper, centres)
    best = jc.certify_training(centres, train, delta=delta, domain=BOX)
    yield "certify_training", law.breaks(best.upper, best.scheme)
    # Each method gets all of delta here, which is a harder test than its share would be.
    for method in METHODS:
        others = {"by_subspace": line, "by_atoms": ray, "by_covering": network}
        scheme = others.get(method.__name__, centres)
        if claims := list(method(scheme, Setting.of(Rows.of(train), BOX, delta, movable=False))):
            claim = min(claims, key=lambda claim: claim.upper)
            yield method.__name__.replace("_", " "), law.breaks(claim.upper, claim.scheme)
    yield WRONG[0], law.breaks(float(jc.risk(centres, train)), centres)


def trained_networks(law: Law, random: np.random.Generator, delta: float) -> Trial:
    """`fit_certified`, with a short training."""
    own = {"key": int(random.integers(2**31)), "steps": 40, "progress": False}
    found = jc.fit_certified(law.draw(random), 1, domain=BOX, delta=delta, **own)
    yield "fit_certified", law.breaks(found.upper, found.scheme)


def held_out_errors(law: Law, random: np.random.Generator, delta: float) -> Trial:
    """A threshold fails by the exact chance that a new row is above it."""
    centres, fresh = _commonest(law.draw(random)), law._replace(n=max(law.n, 19)).draw(random)
    threshold = jc.error_threshold(centres, fresh, coverage=1 - delta)
    above = np.asarray(jc.encode(centres, law.atoms).errors) > threshold
    yield "error_threshold", law.chances @ above
    errors = np.asarray(jc.encode(centres, fresh).errors, float)
    margin = NormalDist().inv_cdf(1 - delta) * errors.std(ddof=1) / len(errors) ** 0.5
    yield WRONG[1], law.breaks(errors.mean() + margin, centres)


def distances(law: Law, random: np.random.Generator, delta: float) -> Trial:
    """On a line and with many fresh rows, the transport bound is near the true W1."""
    train, fresh = (law._replace(n=n).draw(random)[:, :1] for n in (5, 10_000))
    bound = jc.certify_transport(train, fresh, domain=jc.sets.Box(1), p=1, delta=delta)
    exact = stats.wasserstein_distance(train[:, 0], law.atoms[:, 0], v_weights=law.chances)
    yield "W1 on a line", bool(bound.upper < exact)


TRIALS = given_schemes, trained_networks, held_out_errors, distances


def failures(
    law: Law,
    draws: int,
    delta: float,
    trials: Sequence[Callable[..., Trial]] = TRIALS,
) -> dict[str, tuple[float, int]]:
    """For each kind: how often its bound was wrong, and how often it gave one."""
    counts = dict[str, tuple[float, int]]()
    for trial in trials:
        random = np.random.default_rng(0)
        for _ in range(draws):
            for name, wrong in trial(law, random, delta):
                failed, given = counts.get(name, (0, 0))
                counts[name] = failed + wrong, given + 1
    return counts


def coverage(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """A thousand draws from each law, at delta = 0.05."""
    for name, law in each(laws().items()):
        counts = failures(law, sized(1000, 10), 0.05)
        note = "; ".join(f"{kind}: {bad:.4g} of {given}" for kind, (bad, given) in counts.items())
        holds = all(
            bad <= 0.05 * given for kind, (bad, given) in counts.items() if kind not in WRONG
        )
        yield Row(f"Failures with {name}, n = {law.n}", note=note, holds=holds)


PARTS = {"coverage": coverage}
