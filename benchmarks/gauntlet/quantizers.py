"""`quantizer` against product and residual quantizers from scikit-learn, on held-out rows."""

import functools
import warnings
from collections.abc import Iterator

import numpy as np
from sklearn import cluster

import jaxcode as jc
from benchmarks.gauntlet import judge
from benchmarks.gauntlet.judge import EPS, Residuals, Rows, Verdict, float64
from benchmarks.gauntlet.problem import Problem
from benchmarks.gauntlet.tables import STANDARD_TABLES, TALL_TABLES, table

CENTRES = 256
HELD_OUT_SHARE = 5
FEW = "cancer-raw", "camera-raw", "mixed-units", "offset", "tall-heavy-tails"


def _split(name: str) -> tuple[Rows, Rows]:
    rows = table(name)
    return rows[len(rows) // HELD_OUT_SHARE :], rows[: len(rows) // HELD_OUT_SHARE]


def _left(rows: Rows, decoded: Rows) -> Residuals:
    # Any column may take part in a rotation, so each is blurred by the row's largest entry.
    blur = EPS * np.abs(decoded).max(1, keepdims=True) + 0 * rows
    return judge.residuals(rows - decoded, blur, np.zeros(len(rows)))


def _nearest(train: Rows, *parts: Rows) -> list[Rows]:
    """For each part, its rows' nearest centres among those that k-means finds in `train`."""
    with warnings.catch_warnings(action="ignore"):  # It warns of too few distinct rows.
        model = cluster.KMeans(min(CENTRES, len(train)), random_state=0).fit(train)
    return [model.cluster_centers_[model.predict(part)] for part in parts]


@functools.cache
def _product(name: str, nbytes: int) -> Residuals:
    train, test = _split(name)
    runs = zip(*(np.array_split(part, nbytes, 1) for part in (train, test)), strict=True)
    return _left(test, np.hstack([_nearest(own, held)[0] for own, held in runs]))


@functools.cache
def _residual(name: str, nbytes: int) -> Residuals:
    train, test = _split(name)
    left = test
    for _ in range(nbytes):
        own, held = _nearest(train, train, left)
        train, left = train - own, left - held
    return _left(test, test - left)


def _against_peers(name: str, nbytes: int, method: str | None) -> Verdict:
    train, test = _split(name)
    peers = {"product": [_product], "residual": [_residual]}.get(method, [_product, _residual])
    theirs = min((peer(name, nbytes) for peer in peers), key=lambda own: own.errors.mean())
    scheme = jc.quantizer(np.float32(train), nbytes, key=0, method=method).scheme
    packed = jc.compress(scheme, np.float32(test))
    ours = _left(test, float64(jc.decompress(scheme, packed)))
    faults = judge.misreported_errors(jc.encode(scheme, np.float32(test)).errors, ours)
    faults += [f"a row takes {packed.shape[1]} bytes"] * (packed.shape[1] != nbytes)
    return judge.compare([ours], [theirs], judge.NONCONVEX, faults)


def problems() -> Iterator[Problem]:
    cases = [(name, 4, None) for name in [*STANDARD_TABLES, *TALL_TABLES, "faces-raw"]]
    cases += [(name, 24, None) for name in ("cancer-raw", "steep", "heavy-tails")]
    cases += [(name, 4, method) for method in ("product", "residual") for name in FEW]
    cases += [(name, 4, method) for method in ("trellis", "neural") for name in FEW[:2]]
    for name, nbytes, method in cases:
        family = f"quantizer-{method}" if method else "quantizer"
        attempt = functools.partial(_against_peers, name, nbytes, method)
        yield Problem(family, f"{name}/{nbytes}-bytes", attempt)
