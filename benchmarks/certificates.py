"""Certificates from the training rows alone, sharper uniform bounds, and proofs of encodings."""

import functools
from collections.abc import Iterator

import numpy as np

import jaxcode as jc
from benchmarks import data
from benchmarks.harness import Row, timed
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
        "PCA, k = 16": lambda: certified(jc.pca(train, 16).scheme),
        "k-means, k = 256": lambda: certified(jc.kmeans(train, 256, key=0, progress=False).scheme),
        "64 training rows": lambda: certified(
            jc.Scheme(jc.sets.Basis(64), jc.decoders.Linear(train[:64]))
        ),
        "autodecoder, k = 16": lambda: certified(
            jc.autodecoder(train, 16, key=0, domain=BOX, progress=False).scheme
        ),
    }
    for name, job in jobs.items():
        found, seconds = timed(job)
        note = (
            f"Certificate {found.upper:.4g} by {found.method}; training risk {found.empirical:.4g}"
        )
        note += f"; {found.bits} bits" if found.bits else ""
        yield Row(name, None, seconds, float(jc.risk(found.scheme, test)), note=note)


def uniform(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The paper's two-sided gap over jaxcode's, for the same class."""
    networks = {"2-8-4": ([2, 8, 4], 2.0), "16-128-256-784": ([16, 128, 256, 784], 28.0)}
    for name, (widths, diameter) in networks.items():
        for n in (6e4, 1e9):
            sample = {"n": n, "diameter": diameter}
            own = {"code_norm": 1.0, "widths": widths, "norms": 4.0, "lipschitz": 1.0}
            notes = []
            for theorem, l1 in ((bounds.paper.wide_net, True), (bounds.paper.deep_net, False)):
                covering = functools.partial(bounds.network_covering, **own, l1=l1)
                ours = bounds.uniform_gap(**sample, delta=0.025, log_covering=covering)
                theirs = theorem(**sample, delta=0.05, **own)
                notes.append(
                    f"{theorem.__name__} {theirs:.3g} against {ours:.3g} ({theirs / ours:.1f}x)"
                )
            yield Row(f"{name}, norms of 4, n = {n:g}", note="; ".join(notes))
    for n in (6e4, 1e9):
        sample, shared = {"n": n, "diameter": 28.0}, {"code_norm": 1.0, "norms": 4.0}
        dense = shared | {"widths": [16, 128, 784], "lipschitz": 0.25, "output_norms": [11.4, 28]}
        grids = {"widths": [49, 1568, 784], "parameters": [(128, 8), (128, 1)], "lipschitz": 1.0}
        cases = {
            "bounded_net, 16-128-784 with sigmoids": (
                bounds.paper.bounded_net(**sample, delta=0.05, **dense),
                dense | {"l1": True, "at_zero": [5.7, 14]},
            ),
            "conv_net, 1-8-1 channels": (
                bounds.paper.conv_net(
                    **sample, delta=0.05, filters=[(4, 4)] * 2, channels=[1, 8, 1], **shared
                ),
                shared | grids,
            ),
        }
        for name, (theirs, own) in cases.items():
            covering = functools.partial(bounds.network_covering, **own)
            ours = bounds.uniform_gap(**sample, delta=0.025, log_covering=covering)
            yield Row(
                f"{name}, n = {n:g}", note=f"{theirs:.3g} against {ours:.3g} ({theirs / ours:.1f}x)"
            )


def optimality(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """How near the lower and upper errors are, for linear decoders on convex sets."""
    some, patches, own = train[:5000], data.patches(5000, 0), {"key": 0, "progress": False}
    schemes = {
        "PCA": (jc.pca(some, 32), test[:1000]),
        "NMF": (jc.nmf(some, 32, **own), test[:1000]),
        "Archetypes": (jc.archetypes(some, 16, **own), test[:1000]),
        "An l1 dictionary": (jc.dictionary(patches, 256, radius=1.5, **own), data.patches(1000, 1)),
    }
    for name, (result, rows) in schemes.items():
        found = jc.certify_encoding(result.scheme, rows)
        widths = 1 - found.lower / found.upper
        note = f"Widest bracket {widths.max():.3%}; mean {widths.mean():.4%}"
        yield Row(f"{name}, 1,000 rows", error=float(found.upper.mean()), note=note)


PARTS = {part.__name__: part for part in (from_training, uniform, optimality)}
