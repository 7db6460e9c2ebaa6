"""Learners on rows whose structure is known, and that their defaults could easily miss."""

import functools
import warnings
from collections.abc import Iterator

import numpy as np
from scipy import optimize, special
from sklearn import cluster, decomposition

import jaxcode as jc
from benchmarks.gauntlet import judge
from benchmarks.gauntlet.judge import Rows, Verdict, float64
from benchmarks.gauntlet.problem import Problem
from benchmarks.gauntlet.tables import generator

CENTRES = 256


def _mean_square(rows: Rows, rebuilt: Rows) -> float:
    return float(np.mean(np.sum((float64(rebuilt) - rows) ** 2, 1)))


def _rebuilt(scheme: jc.Scheme, rows: Rows, **options: object) -> Rows:
    return float64(jc.decode(scheme, jc.encode(scheme, np.float32(rows), **options)))


def _copies(distinct: int, times: int, noise: float) -> Verdict:
    """A quantizer of repeated rows, on new ones, against a product quantizer."""
    rng = generator("copies")
    rows, new = np.split(rng.normal(size=(distinct + 500, 24)), [distinct])
    train = np.float32(np.repeat(rows, times, 0) + noise * rng.normal(size=(distinct * times, 24)))
    scheme = jc.quantizer(train, 6, key=0).scheme
    ours = jc.decompress(scheme, jc.compress(scheme, np.float32(new)))
    theirs = []
    for block, new_block in zip(np.split(float64(train), 6, 1), np.split(new, 6, 1), strict=True):
        with warnings.catch_warnings(action="ignore"):  # It warns of too few distinct rows.
            model = cluster.KMeans(CENTRES, random_state=0).fit(block)
        theirs.append(model.cluster_centers_[model.predict(new_block)])
    return Verdict(_mean_square(new, ours) / _mean_square(new, np.hstack(theirs)), judge.NONCONVEX)


def _ratings(users: int, items: int) -> Verdict:
    """NMF's guesses where a few users and items have most of the ratings, against column means."""
    rng, shape = generator("ratings"), (users, items)
    liking = 3.5 + 0.4 * rng.normal(size=(users, 1)) + 0.5 * rng.normal(size=items)
    stars = np.clip(np.round(liking + 0.9 * rng.normal(size=shape)), 1, 5)
    odds = np.outer(rng.lognormal(0, 1, users), rng.lognormal(0, 1.5, items))
    rated = rng.random(shape) < 0.15 * odds / odds.mean()
    seen = rated & (rng.random(shape) < 0.8)
    stars, rated, seen = (table[:, seen.any(0)] for table in (stars, rated, seen))
    given = np.float32(np.where(seen, stars, np.nan))
    filled = jc.impute(jc.nmf(given, 4, key=0, mask=seen).scheme, given)
    ours, theirs = (np.sum((x - stars)[rated & ~seen] ** 2) for x in (filled, np.nanmean(given, 0)))
    return Verdict(float(ours / theirs), judge.NO_WORSE)


def _atoms(k: int, width: int, nonzeros: int, *ways: str) -> Verdict:
    """A dictionary's error on new rows, against pursuit on the planted atoms."""
    rng = generator("planted atoms")
    atoms = rng.normal(size=(k, width))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    used = np.argsort(rng.random((6000, k)), 1)[:, :nonzeros]
    rows = np.einsum("ns,nsd->nd", rng.uniform(0.5, 1.5, used.shape), atoms[used])
    train, new = np.split(rows + 0.05 * rng.normal(size=rows.shape), [5000])
    mask = rng.random(train.shape) > 0.2 if "masked" in ways else None
    options = {"nonnegative": "nonnegative" in ways, "steps": 300 if "steps" in ways else None}
    given = np.float32(train if mask is None else np.where(mask, train, np.nan))
    scheme = jc.dictionary(given, k, key=0, nonzeros=nonzeros, mask=mask, **options).scheme
    codes = decomposition.sparse_encode(new, atoms, algorithm="omp", n_nonzero_coefs=nonzeros)
    ratio = _mean_square(new, _rebuilt(scheme, new)) / _mean_square(new, codes @ atoms)
    return Verdict(ratio, judge.NONCONVEX)


def _spectra(count: int) -> Rows:
    bands = np.linspace(0, 1, 60)
    peaks = np.exp(-(((bands - np.array([[0.2], [0.45], [0.8]])) / 0.1) ** 2))
    return generator("spectra").gamma(2, size=(count, 3)) @ peaks


def _error_bars(learner: str) -> Verdict:
    """The weighted error under inverse variances, against that of the clean rows' own span."""
    clean, rng = _spectra(400), generator("error bars")
    deviations = 0.05 * rng.lognormal(0, 1.5, clean.shape)
    rows = judge.representable(clean + deviations * rng.normal(size=clean.shape))
    weights = np.float32(deviations**-2)
    options = {"key": 0} if learner == "nmf" else {}
    scheme = getattr(jc, learner)(np.float32(rows), 3, mask=weights, **options).scheme
    ours = np.sum(weights * (_rebuilt(scheme, rows, mask=weights) - rows) ** 2)
    span = np.linalg.svd(clean, full_matrices=False)[2][:3].T
    theirs = sum(
        np.linalg.lstsq(span / sizes[:, None], row / sizes)[1][0]
        for row, sizes in zip(rows, deviations, strict=True)
    )
    return Verdict(float(ours / theirs), judge.NONCONVEX)


def _noise_below_zero() -> Verdict:
    """NMF of noisy rows, against the truncated SVD, which no factorisation can beat."""
    clean = _spectra(500)
    rows = judge.representable(clean + 0.3 * generator("dips").normal(size=clean.shape))
    ours = _mean_square(rows, _rebuilt(jc.nmf(np.float32(rows), 3, key=0).scheme, rows))
    theirs = np.sum(np.linalg.svd(rows, compute_uv=False)[3:] ** 2) / len(rows)
    return Verdict(float(ours / theirs), judge.NONCONVEX)


def _unequal_topics(k: int, decay: float) -> Verdict:
    """Poisson NMF's deviance, against that of the planted rates."""
    rng, sizes = generator("topics"), decay ** np.arange(k)
    rates = 200 * rng.dirichlet(np.full(120, 0.05), k)[rng.choice(k, 1200, p=sizes / sizes.sum())]
    counts = float64(rng.poisson(rates))
    scheme = jc.nmf(np.float32(counts), k, key=0, loss="poisson").scheme
    ours = special.kl_div(counts, np.maximum(_rebuilt(scheme, counts), 1e-30)).sum()
    return Verdict(float(ours / special.kl_div(counts, rates).sum()), judge.NO_WORSE)


def _share_near_one(left: float) -> Verdict:
    """How many axes keep all but this share of the variance, against the SVD's count."""
    rates = generator("snapshots").uniform(0.1, 3, (80, 1))
    rows = np.exp(-rates * np.linspace(0, 1, 300))
    variances = np.linalg.svd(rows - rows.mean(0), compute_uv=False) ** 2
    needed = np.argmax(np.cumsum(variances) >= (1 - left) * variances.sum()) + 1
    found = jc.pca(rows, 1 - left).scheme.codebook.dim
    return Verdict(float(found / needed), judge.NO_WORSE, ("too few axes",) * bool(found < needed))


def _far_new_rows(learner: str, times: float) -> Verdict:
    """The error on new rows far larger than the training rows, against free codes."""
    rows = _spectra(600) + 0.05 * generator("far new rows").random((600, 60))
    options = {"pca": {}, "nmf": {"key": 0}, "dictionary": {"key": 0, "nonzeros": 3}}[learner]
    scheme = getattr(jc, learner)(np.float32(rows[:500]), 3, **options).scheme
    new, atoms = judge.representable(times * rows[500:]), float64(scheme.decoder.weight)
    centred = new - float64(scheme.decoder.bias) if learner == "pca" else new
    solve = optimize.nnls if learner == "nmf" else np.linalg.lstsq
    codes = np.array([solve(atoms.T, row)[0] for row in centred])
    ratio = _mean_square(new, _rebuilt(scheme, new)) / _mean_square(centred, codes @ atoms)
    return Verdict(ratio, judge.CONVEX)


def problems() -> Iterator[Problem]:
    cases = {
        "quantizer-copies": (_copies, 300, 10, 0),
        "quantizer-near-copies": (_copies, 500, 4, 1e-3),
        "ratings-wide": (_ratings, 150, 400),
        "ratings-tall": (_ratings, 400, 200),
        "dictionary-atoms": (_atoms, 48, 24, 3),
        "dictionary-nonnegative": (_atoms, 48, 24, 3, "nonnegative"),
        "dictionary-masked": (_atoms, 48, 24, 3, "masked"),
        "dictionary-steps": (_atoms, 48, 24, 3, "steps"),
        "dictionary-steps-nonnegative-masked": (
            _atoms,
            48,
            24,
            3,
            "steps",
            "nonnegative",
            "masked",
        ),
        "pca-error-bars": (_error_bars, "pca"),
        "nmf-error-bars": (_error_bars, "nmf"),
        "nmf-noise-below-zero": (_noise_below_zero,),
        "nmf-unequal-topics": (_unequal_topics, 10, 0.6),
        "pca-share-near-one": (_share_near_one, 1e-9),
        "pca-far-new-rows": (_far_new_rows, "pca", 1e5),
        "nmf-far-new-rows": (_far_new_rows, "nmf", 1e5),
        "dictionary-far-new-rows": (_far_new_rows, "dictionary", 1e5),
    }
    for name, case in cases.items():
        yield Problem("planted", name, functools.partial(*case))
