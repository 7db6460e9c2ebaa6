"""The classical learners against their peers, and against themselves at a smaller k."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import linalg, sparse

import jaxcode as jc
from benchmarks.gauntlet import judge, peers
from benchmarks.gauntlet.judge import Atoms, Mask, Residuals, Rows, Verdict, float64
from benchmarks.gauntlet.membership import SLACK, strays
from benchmarks.gauntlet.optima import mixture
from benchmarks.gauntlet.problem import SEEDS, Problem
from benchmarks.gauntlet.tables import (
    SMALL_TABLES,
    STANDARD_TABLES,
    TALL_TABLES,
    WIDE_TABLES,
    generator,
    random_mask,
    table,
)

BELOW_RANK, ABOVE_RANK = 4, 12
LADDER = (BELOW_RANK, ABOVE_RANK, 16)
FACES_LADDER = (16, 32)


@dataclasses.dataclass(frozen=True)
class Learner:
    """A learner of jaxcode's and its peer, both called as `(rows, k, seed)`.

    Attributes:
        allows: whether atoms meet the problem's constraints, given the rows.
        masked: whether both sides also take a `mask`.
        container: what holds the rows for jaxcode, in training and in encoding.
    """

    learn: Callable[..., jc.Fit]
    peer: Callable[..., Residuals]
    allows: Callable[[Atoms, Rows], bool] = lambda atoms, rows: True
    margin: float = judge.NONCONVEX
    seeds: Sequence[int] = SEEDS
    masked: bool = False
    container: Callable[[Rows], Any] = np.asarray


def _nonnegative(atoms: Atoms, rows: Rows) -> bool:
    return bool(np.all(atoms >= 0))


def _short(atoms: Atoms, rows: Rows) -> bool:
    return bool(np.all(np.linalg.norm(atoms, axis=1) <= 1 + SLACK))


def _in_hull(atoms: Atoms, rows: Rows) -> bool:
    nearest = np.array([mixture(rows, atom) for atom in atoms]) @ rows
    longest = np.linalg.norm(rows, axis=1).max()
    return bool(np.all(np.linalg.norm(atoms - nearest, axis=1) <= SLACK * longest))


def _fit_subspace(rows: Rows, k: int, seed: int) -> jc.Fit:
    """Free atoms can grow until the radius does not bind, so the optimum is that of PCA."""
    atoms = np.float32(rows.std(0) * generator("atoms", seed).normal(size=(k, rows.shape[1])))
    scheme = jc.Scheme(jc.sets.Ball(k, 100.0), jc.decoders.Linear(atoms, rows.mean(0)))
    return jc.fit(scheme, rows, key=seed)


def _fit_centres(rows: Rows, k: int, seed: int) -> jc.Fit:
    return jc.fit(jc.Scheme(jc.sets.Basis(k), jc.decoders.Linear(rows[:k])), rows, key=seed)


_svd = lambda rows, k, seed: peers.svd(rows, k)
LEARNERS = {
    "pca": Learner(lambda rows, k, seed: jc.pca(rows, k), _svd, margin=judge.CONVEX, seeds=[0]),
    "kmeans": Learner(lambda rows, k, seed: jc.kmeans(rows, k, key=seed), peers.kmeans),
    "product-quantizer": Learner(
        lambda rows, k, seed: jc.product_quantizer(rows, peers.BLOCKS, k, key=seed),
        peers.product_quantizer,
    ),
    "nmf": Learner(lambda rows, k, seed: jc.nmf(rows, k, key=seed), peers.nmf, _nonnegative),
    "dictionary-l1": Learner(
        lambda rows, k, seed: jc.dictionary(
            rows, k, key=seed, radius=peers.l1_radius(float64(rows))
        ),
        peers.l1_dictionary,
        _short,
    ),
    "dictionary-sparse": Learner(
        lambda rows, k, seed: jc.dictionary(rows, k, key=seed, nonzeros=peers.NONZEROS),
        peers.sparse_dictionary,
        _short,
    ),
    "archetypes": Learner(
        lambda rows, k, seed: jc.archetypes(rows, k, key=seed), peers.archetypes, _in_hull
    ),
    "pca-mask": Learner(
        lambda rows, k, seed, mask: jc.pca(rows, k, mask=mask, prior=False),
        lambda rows, k, seed, mask: peers.masked_pca(rows, k, mask),
        seeds=[0],
        masked=True,
    ),
    "nmf-mask": Learner(
        lambda rows, k, seed, mask: jc.nmf(rows, k, key=seed, mask=mask, prior=False),
        peers.masked_nmf,
        _nonnegative,
        masked=True,
    ),
    "fit-subspace": Learner(_fit_subspace, _svd),
    "fit-centres": Learner(_fit_centres, peers.kmeans),
}


def _on_sparse_rows(learner: Learner) -> Learner:
    return dataclasses.replace(learner, container=sparse.csr_array)


LEARNERS |= {f"{name}-sparse": _on_sparse_rows(LEARNERS[name]) for name in ("pca", "kmeans", "nmf")}


def _affine_form(decoder: jc.decoders.Decoder) -> tuple[Atoms, np.ndarray | float]:
    if isinstance(decoder, jc.decoders.Blockwise):
        return linalg.block_diag(*np.array_split(float64(decoder.atoms), decoder.blocks, 1)), 0.0
    return float64(decoder.weight), 0.0 if decoder.bias is None else float64(decoder.bias)


def _mask(learner: Learner, rows: Rows) -> dict[str, Mask]:
    return {"mask": random_mask(rows)} if learner.masked else {}


@functools.cache
def _learned(learner_name: str, name: str, k: int) -> tuple[list[Residuals], list[str]]:
    """For each seed, what jaxcode's scheme and codes leave of the table; and any faults."""
    learner, rows = LEARNERS[learner_name], table(name)
    mask, given = _mask(learner, rows), learner.container(np.float32(rows))
    runs, faults = [], []
    for seed in learner.seeds:
        fit = learner.learn(given, k, seed, **mask)
        atoms, bias = _affine_form(fit.scheme.decoder)
        codes = float64(jc.encode(fit.scheme, given, **mask).codes)
        runs.append(judge.linear_residuals(rows, codes, atoms, bias, **mask))
        faults += strays(fit.scheme.codebook, codes) + judge.misreported_risk(fit.risk, runs[-1])
        if not learner.allows(atoms, rows):
            faults.append("the atoms break their constraint")
    return runs, faults


def _against_peer(learner_name: str, name: str, k: int) -> Verdict:
    learner, rows = LEARNERS[learner_name], table(name)
    theirs = [learner.peer(rows, k, seed, **_mask(learner, rows)) for seed in learner.seeds]
    ours, faults = _learned(learner_name, name, k)
    return judge.compare(ours, theirs, learner.margin, faults)


def _against_smaller_k(learner_name: str, name: str, ladder: Sequence[int]) -> Verdict:
    runs, faults = zip(*(_learned(learner_name, name, k) for k in ladder), strict=True)
    verdicts = [
        judge.compare(larger, smaller, judge.NO_WORSE, list(itertools.chain(*faults)))
        for smaller, larger in itertools.pairwise(runs)
    ]
    return max(verdicts, key=lambda verdict: verdict.ratio)


def _cases(learner: str, names: Iterable[str], k: int) -> Iterator[Problem]:
    for name in names:
        yield Problem(learner, f"{name}/k{k}", functools.partial(_against_peer, learner, name, k))


def _ladders(learner: str, names: Iterable[str], ladder: Sequence[int]) -> Iterator[Problem]:
    for name in names:
        attempt = functools.partial(_against_smaller_k, learner, name, ladder)
        yield Problem(learner, f"{name}/larger-k", attempt)


def problems() -> Iterator[Problem]:
    few = ("cancer-raw", "cancer-scaled", "low-rank", "mixed-units", "far-rows")
    climbed = ("cancer-raw", "low-rank", "parallel")

    for learner in ("pca", "kmeans", "nmf"):
        yield from _cases(learner, [*STANDARD_TABLES, *SMALL_TABLES, *TALL_TABLES], BELOW_RANK)
        yield from _cases(learner, [*STANDARD_TABLES, "digits-raw"], ABOVE_RANK)
        yield from _cases(learner, WIDE_TABLES, FACES_LADDER[0])
        yield from _ladders(learner, climbed, LADDER)
    yield from _cases("nmf", ["faces-raw", "large-low-rank"], FACES_LADDER[1])
    yield from _ladders("nmf", ["faces-raw"], FACES_LADDER)
    for learner, k in itertools.product(("pca", "kmeans", "nmf"), (BELOW_RANK, ABOVE_RANK)):
        yield from _cases(f"{learner}-sparse", ["digits-raw", "large-low-rank", *WIDE_TABLES], k)
    yield from _cases("nmf-mask", few, BELOW_RANK)
    yield from _cases("pca-mask", few, BELOW_RANK)

    yield from _cases("product-quantizer", [*few, "camera-raw", "offset", "repeats"], ABOVE_RANK)
    yield from _cases("product-quantizer", ["tall-far-rows"], BELOW_RANK)
    yield from _ladders("product-quantizer", climbed[:1], LADDER[1:])

    for learner in ("dictionary-l1", "dictionary-sparse", "archetypes"):
        yield from _cases(learner, few, BELOW_RANK)
        yield from _cases(learner, STANDARD_TABLES, ABOVE_RANK)
        yield from _cases(learner, ["faces-raw"], FACES_LADDER[0])
        yield from _ladders(learner, climbed, LADDER)

    yield from _cases("fit-subspace", [*few, "offset", "steep"], BELOW_RANK)
    yield from _cases("fit-centres", few, BELOW_RANK)
