"""Certificates from one sample alone, floors, sharper uniform bounds, and proofs of encodings."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxcode as jc
from benchmarks import data, neural
from benchmarks.harness import Row, each, sized, timed
from jaxcode import bounds

BOX = jc.sets.Box(784)


def from_training(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """No row is held out. The error column holds the certified scheme's test error."""

    def certified(scheme: jc.Scheme) -> jc.Certificate:
        return jc.certify_training(scheme, train, domain=BOX)

    small = functools.partial(jc.fit_certified, train, key=0, domain=BOX, progress=False)
    jobs = {
        "fit_certified, k = 49": lambda: small(49),
        "fit_certified, k = 16": lambda: small(16),
        "autodecoder, k = 16": lambda: certified(neural.learn(train).scheme),
        "PCA, k = 16": lambda: certified(jc.pca(train, 16).scheme),
        "k-means, k = 256": lambda: certified(jc.kmeans(train, 256, key=0, progress=False).scheme),
        "64 training rows": lambda: certified(
            jc.Scheme(jc.sets.Basis(64), jc.decoders.Linear(train[:64]))
        ),
    }
    for name, job in each(jobs.items()):
        found, seconds = timed(job)
        note = (
            f"Certificate {found.upper:.4g} by {found.method}; training risk {found.empirical:.4g}"
        )
        note += f"; {found.bits} bits" if found.bits else ""
        error = float(jc.risk(found.scheme, test))
        yield Row(name, None, seconds, error, note=note, holds=error < found.upper)


def ladder(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """`certify_learning`, with no other rows. The error column holds the scheme's test error."""

    def network(steps: int | None) -> Any:
        own = {"domain": BOX, "steps": sized(steps, 50), "progress": False}
        return lambda rows, key: jc.autodecoder(rows, 16, key=key, **own)

    def centres(rows: np.ndarray, key: Any) -> jc.Fit:
        return jc.kmeans(rows, sized(256, 8), key=key, progress=False)

    few = {f"autodecoder, draw {i}": (network(None), train[2000 * i :][:2000]) for i in range(4)}
    jobs = {
        "k-means, k = 256": (centres, train),
        **few,
        "autodecoder, 10,000 steps": (network(10_000), train),
        "autodecoder": (network(None), train),
    }
    for name, (learner, rows) in each(jobs.items()):
        job = functools.partial(jc.certify_learning, learner, rows, key=0, domain=BOX)
        found, seconds = timed(job)
        error = float(jc.risk(found.scheme, test))
        note = f"Certificate {found.upper:.4g}; estimate {found.empirical:.4g}"
        # The test rows are a sample too, so a tight bound may be a little under their error.
        holds = error < 1.05 * found.upper
        yield Row(f"{name}, {len(rows):,} rows", None, seconds, error, note=note, holds=holds)


def floor(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The floors under k-means, beside its own error."""
    rows = train[: sized(3000, 100)]
    scheme = jc.kmeans(rows, sized(16, 3), key=0, progress=False).scheme
    steps = {"max_steps": sized(1000, 20)}
    floors, seconds = timed(lambda: jc.rate_distortion.floors(scheme, rows, key=0, **steps))
    note = "; ".join(f"{own.method} {own.value:.4g}" for own in floors)
    holds = all(own.value <= floors.risk for own in floors)
    yield Row(f"Floors, {len(rows):,} images", None, seconds, floors.risk, note=note, holds=holds)


def excess(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """How much better than PCA's and k-means's the best scheme of their class could be."""
    learners: dict[str, Any] = {"PCA": jc.pca, "k-means": functools.partial(jc.kmeans, key=0)}
    for name, learner in each(learners.items()):
        scheme = learner(train, 16, progress=False).scheme
        certify = functools.partial(jc.certify_excess, key=0, domain=BOX, train=train)
        found, seconds = timed(functools.partial(certify, scheme, test))
        share = found.upper / found.empirical
        note = f"Floor {found.floor:.4g}; excess at most {found.upper:.4g}, or {share:.1%}"
        holds = found.floor < found.empirical < found.floor + found.upper
        yield Row(f"Excess risk of {name}", None, seconds, found.empirical, note=note, holds=holds)


def uniform(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The paper's two-sided gap over jaxcode's, for the same class with norms of 4."""
    shared, paper = {"code_norm": 1.0, "norms": 4.0, "lipschitz": 1.0}, bounds.paper
    small, large = {"widths": [2, 8, 4]}, {"widths": [16, 128, 256, 784]}
    sigmoids = {"widths": [16, 128, 784], "lipschitz": 0.25, "output_norms": [11.4, 28]}
    filters = {"filters": [(4, 4)] * 2, "channels": [1, 8, 1]}
    grids = {"widths": [49, 1568, 784], "parameters": [(128, 8), (128, 1)]}
    # The theorem, the diameter, and the class as the theorem and `network_covering` take it.
    cases = [
        ("2-8-4", paper.wide_net, 2.0, small, small | {"l1": True}),
        ("2-8-4", paper.deep_net, 2.0, small, small),
        ("16-128-256-784", paper.wide_net, 28.0, large, large | {"l1": True}),
        ("16-128-256-784", paper.deep_net, 28.0, large, large),
        (
            "16-128-784",
            paper.bounded_net,
            28.0,
            sigmoids,
            sigmoids | {"l1": True, "at_zero": [5.7, 14]},
        ),
        ("1-8-1 channels", paper.conv_net, 28.0, filters, grids),
    ]
    for name, theorem, diameter, printed, covered in each(cases):
        sample = {"n": np.array([6e4, 1e9]), "diameter": diameter}
        covering = functools.partial(bounds.network_covering, **shared | covered)
        ours = bounds.uniform_gap(**sample, delta=0.025, log_covering=covering)
        theirs = theorem(**sample, delta=0.05, **shared | printed)
        for n, own, other in zip(sample["n"], ours.tolist(), theirs.tolist(), strict=True):
            note = f"{other:.3g} against {own:.3g} ({other / own:.1f}x)"
            yield Row(f"{theorem.__name__}, {name}, n = {n:g}", note=note, holds=own <= other)


def optimality(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """How near the lower and upper errors are, for linear decoders on convex sets."""
    some, patches, own = train[:5000], data.patches(5000, 0), {"key": 0, "progress": False}
    schemes = {
        "An l1 dictionary": (
            lambda: jc.dictionary(patches, 256, radius=1.5, **own),
            data.patches(1000, 1),
        ),
        "PCA": (lambda: jc.pca(some, 32), test[:1000]),
        "Archetypes": (lambda: jc.archetypes(some, 16, **own), test[:1000]),
        "NMF": (lambda: jc.nmf(some, 32, **own), test[:1000]),
    }
    for name, (learn, rows) in each(schemes.items()):
        found = jc.certify_encoding(learn().scheme, rows)
        exact = found.upper <= 1e-12 * np.sum(rows**2, 1)
        widths = (1 - found.lower / found.upper)[~exact]
        note = f"Widest bracket {widths.max():.3%}; {exact.sum()} rows fit to rounding"
        job, holds = f"{name}, {len(rows):,} rows", bool(found.converged.all())
        yield Row(job, error=float(found.upper.mean()), note=note, holds=holds)


PARTS = {
    part.__name__: part for part in (ladder, floor, excess, from_training, uniform, optimality)
}
