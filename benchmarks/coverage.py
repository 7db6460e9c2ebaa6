"""How often each certificate is wrong, on laws whose true risk is known exactly."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import jaxcode as jc
from benchmarks.harness import Row
from jaxcode._certificates.from_training import METHODS
from jaxcode._certificates.setting import Setting
from jaxcode.decoders import Linear

WIDTH, CENTRES = 8, 4
BOX = jc.sets.Box(WIDTH)
NETWORK = jc.decoders.MLP([CENTRES, CENTRES, WIDTH], key=0, bias=False)
WRONG = "the training risk, taken for a bound"


class Law(NamedTuple):
    """Finitely many rows with their chances, and how many are drawn."""

    atoms: np.ndarray
    chances: np.ndarray
    n: int

    def draw(self, random: np.random.Generator) -> np.ndarray:
        return self.atoms[random.choice(len(self.atoms), self.n, p=self.chances)]

    def risk(self, scheme: jc.Scheme) -> float:
        """The risk under exact encoding, of finitely many outputs or of a line segment."""
        if isinstance(scheme.codebook, jc.sets.Basis):
            outputs = np.asarray(jc.decode(scheme, np.eye(scheme.codebook.dim)), float)
            return self.chances @ np.min(np.sum((self.atoms[:, None] - outputs) ** 2, 2), 1)
        assert scheme.domain is None
        (axis,), bias = (np.asarray(x, float) for x in (scheme.decoder.weight, scheme.decoder.bias))
        scores = (self.atoms - bias) @ axis / (axis @ axis or 1)
        codes = np.clip(scores, -scheme.codebook.radius, scheme.codebook.radius)
        return self.chances @ np.sum((self.atoms - bias - codes[:, None] * axis) ** 2, 1)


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


def trial(law: Law, random: np.random.Generator, delta: float) -> Iterator[tuple[str, float, Any]]:
    """One draw: the name of each kind of certificate, its bound, and the scheme that it is for."""
    train, fresh = law.draw(random), law.draw(random)
    distinct, counts = np.unique(train, axis=0, return_counts=True)
    centres = jc.Scheme(
        jc.sets.Basis(CENTRES), Linear(np.resize(distinct[np.argsort(-counts)], (CENTRES, WIDTH)))
    )
    axis = np.linalg.svd(train - train.mean(0), full_matrices=False)[2][:1]
    line = jc.Scheme(jc.sets.Ball(1, 3.0), Linear(axis, train.mean(0)))
    layers = ({"kernel": np.eye(CENTRES, dtype="f")}, {"kernel": centres.decoder.weight})
    network = centres.replace(decoder=NETWORK.replace(layers=layers))

    yield "held out", jc.certify(centres, fresh, delta=delta, domain=BOX).upper, centres
    # Any rows will do as the training ones here, and one pair of sizes compiles once.
    others = law._replace(n=100).draw(random)
    bound = jc.certify_transport(train[:5], others, domain=BOX, delta=delta, tolerance=0.5)
    yield "transport", bound.certify(centres).upper, centres
    best = jc.certify_training(centres, train, delta=delta, domain=BOX)
    yield "certify_training", best.upper, best.scheme
    # Each method gets all of delta here, which is a harder test than its share would be.
    for method in METHODS:
        scheme = {"by_subspace": line, "by_covering": network}.get(method.__name__, centres)
        if claims := list(method(scheme, Setting.of(train, BOX, delta))):
            claim = min(claims, key=lambda claim: claim.upper)
            yield method.__name__.replace("_", " "), claim.upper, claim.scheme
    yield WRONG, float(jc.risk(centres, train)), centres


def failures(law: Law, draws: int, delta: float, seed: int = 0) -> dict[str, tuple[int, int]]:
    """For each kind: how often its bound was under the true risk, and how often it gave one."""
    random, counts = np.random.default_rng(seed), dict[str, tuple[int, int]]()
    for _ in range(draws):
        for name, upper, scheme in trial(law, random, delta):
            failed, given = counts.get(name, (0, 0))
            counts[name] = failed + bool(upper < law.risk(scheme)), given + 1
    return counts


def coverage(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """A thousand draws from each law, at delta = 0.05."""
    for name, law in laws().items():
        counts = failures(law, 1000, 0.05)
        note = "; ".join(f"{kind}: {failed} of {given}" for kind, (failed, given) in counts.items())
        yield Row(f"Failures with {name}, n = {law.n}", note=note)


PARTS = {"coverage": coverage}
