"""Encoding with a linear decoder: against the exact minimum, or scikit-learn's pursuit."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize
from sklearn.linear_model import orthogonal_mp

import jaxcode as jc
from benchmarks.gauntlet import judge
from benchmarks.gauntlet.atoms import FEW, KINDS, OVERCOMPLETE, atoms_and_rows
from benchmarks.gauntlet.judge import Atoms, Codes, Mask, Rows, Verdict, float64, representable
from benchmarks.gauntlet.membership import strays
from benchmarks.gauntlet.optima import best_codes
from benchmarks.gauntlet.problem import SEEDS, Problem
from benchmarks.gauntlet.tables import generator, random_mask
from jaxcode import sets, solvers
from jaxcode.decoders import Blockwise, Linear

ROOMY = 1e4  # A radius that only the codes of the shortest atoms come near.
MEASUREMENTS = 12
BLOCKS = 3
NONZEROS = 4
FACES = 32

CODEBOOKS: dict[str, Callable[[int], sets.Set]] = {
    "ball": lambda k: sets.Ball(k, ROOMY),
    "tight-ball": lambda k: sets.Ball(k, 0.5),
    "nonnegative": lambda k: sets.NonnegativeBall(k, ROOMY),
    "tight-nonnegative": lambda k: sets.NonnegativeBall(k, 0.5),
    "box": lambda k: sets.Box(k, -0.125, 0.75),
    "wide-box": lambda k: sets.Box(k, 0.0, ROOMY),
    "simplex": sets.Simplex,
    "l1": lambda k: sets.L1Ball(k, 1.0),
    "product": lambda k: sets.Product(sets.Simplex(k // 2), sets.Box(k // 2, -0.5, 0.5)),
    "basis": sets.Basis,
    "finite": lambda k: sets.Finite(np.float32(generator("finite").dirichlet(np.ones(k), 200))),
}


def against_optimum(
    scheme: jc.Scheme, atoms: Atoms, rows: Rows, mask: Mask = None, **options: Any
) -> Verdict:
    """Judge `encode` on a scheme that, with any operator, decodes h to `h @ atoms`."""
    encoding = jc.encode(scheme, np.float32(rows), mask=mask, **options)
    codes = float64(encoding.codes)
    found = judge.linear_residuals(rows, codes, atoms, mask=mask)
    optimal = best_codes(scheme.codebook, atoms, rows, mask)
    best = judge.linear_residuals(rows, optimal, atoms, mask=mask)
    faults = [
        *strays(scheme.codebook, codes),
        *judge.misreported_errors(encoding.errors, found),
        *judge.false_convergence(encoding.converged, found, best),
    ]
    return judge.compare([found], [best], judge.CONVEX, faults)


def _scheme(codebook: str, atoms: Atoms) -> jc.Scheme:
    return jc.Scheme(CODEBOOKS[codebook](len(atoms)), Linear(np.float32(atoms)))


def _plain(codebook: str, kind: str, k: int, solver: solvers.Solver | None = None) -> Verdict:
    atoms, rows = atoms_and_rows(kind, k)
    return against_optimum(_scheme(codebook, atoms), atoms, rows, solver=solver)


def _masked(codebook: str, kind: str, k: int) -> Verdict:
    atoms, rows = atoms_and_rows(kind, k)
    return against_optimum(_scheme(codebook, atoms), atoms, rows, random_mask(rows))


def _masked_axes(codebook: str, kind: str, k: int) -> Verdict:
    """Principal axes, whose orthogonality a mask destroys by hiding a large column."""
    rows = atoms_and_rows(kind, k)[1]
    rows = representable(rows - rows.mean(0))
    axes = representable(linalg.svd(rows, full_matrices=False)[2][:k])
    return against_optimum(_scheme(codebook, axes), axes, rows, random_mask(rows))


def _through_matrix(codebook: str, kind: str, k: int) -> Verdict:
    atoms, rows = atoms_and_rows(kind, k)
    matrix = representable(generator("operator").random((rows.shape[1], MEASUREMENTS)))
    measured = representable(rows @ matrix)
    scheme = _scheme(codebook, atoms)
    return against_optimum(scheme, atoms @ matrix, measured, operator=np.float32(matrix))


def _through_function(codebook: str, kind: str, k: int) -> Verdict:
    """Running totals, given as a function so that the problem is not seen to be linear."""
    atoms, rows = atoms_and_rows(kind, k)
    measured = representable(rows.cumsum(1))
    return against_optimum(_scheme(codebook, atoms), atoms.cumsum(1), measured, operator=jnp.cumsum)


def _blocks(layout: str, kind: str, k: int) -> Verdict:
    atoms, rows = atoms_and_rows(kind, k)
    diagonal = linalg.block_diag(*np.array_split(atoms, BLOCKS, 1))
    dense = layout == "dense"
    decoder = Linear(np.float32(diagonal)) if dense else Blockwise(np.float32(atoms), BLOCKS)
    scheme = jc.Scheme(sets.Product(*[sets.Basis(k)] * BLOCKS), decoder)
    mask = random_mask(rows) if layout == "masked" else None
    return against_optimum(scheme, diagonal, rows, mask, solver=solvers.BlockByBlock())


def pursuit_codes(atoms: Atoms, rows: Rows, nonzeros: int) -> Codes:
    """scikit-learn's orthogonal matching pursuit, which wants atoms of norm 1."""
    lengths = np.linalg.norm(atoms, axis=1)
    lengths[lengths == 0] = 1
    with warnings.catch_warnings(action="ignore"):  # It warns when a row needs fewer atoms.
        codes = orthogonal_mp(atoms.T / lengths, rows.T, n_nonzero_coefs=nonzeros)
    return codes.T / lengths


def nonnegative_pursuit_codes(atoms: Rows, rows: Rows, nonzeros: int) -> Rows:
    """Orthogonal matching pursuit with SciPy's NNLS at each step."""
    lengths = np.linalg.norm(atoms, axis=1)
    units = atoms / np.where(lengths > 0, lengths, 1)[:, None]
    codes = np.zeros((len(rows), len(atoms)))
    for row, code in zip(rows, codes, strict=True):
        for _ in range(nonzeros):
            best = np.argmax(units @ (row - code @ units))
            support = np.union1d(np.flatnonzero(code), best)
            code[support] = optimize.nnls(units[support].T, row)[0]
    return codes / np.where(lengths > 0, lengths, 1)


def _pursuit(layout: str, kind: str, k: int) -> Verdict:
    ours, theirs, faults = [], [], []
    for seed in SEEDS:
        atoms, rows = atoms_and_rows(kind, k, seed)
        mask = random_mask(rows) if layout == "masked" else None
        if nonnegative := layout == "nonnegative":
            peer = nonnegative_pursuit_codes(atoms, rows, NONZEROS)
        elif mask is None:
            peer = pursuit_codes(atoms, rows, NONZEROS)
        else:
            pairs = zip(rows, mask, strict=True)
            peer = np.array([pursuit_codes(atoms[:, m], row[m], NONZEROS) for row, m in pairs])
        # The peer has no radius, so ours must not bind.
        radius = 10 * np.linalg.norm(peer, axis=1).max()
        codebook = sets.SparseBall(k, NONZEROS, radius, nonnegative=nonnegative)
        scheme = jc.Scheme(codebook, Linear(np.float32(atoms)))
        encoding = jc.encode(scheme, np.float32(rows), mask=mask)
        codes = float64(encoding.codes)
        ours.append(judge.linear_residuals(rows, codes, atoms, mask=mask))
        theirs.append(judge.linear_residuals(rows, peer, atoms, mask=mask))
        faults += strays(codebook, codes) + judge.misreported_errors(encoding.errors, ours[-1])
    return judge.compare(ours, theirs, judge.NONCONVEX, faults)


def _cross(
    family: str,
    attempt: Callable[[str, str, int], Verdict],
    variants: Sequence[str],
    kinds: Sequence[str],
    k: int = FEW,
) -> Iterator[Problem]:
    for variant in variants:
        for kind in kinds:
            yield Problem(
                family, f"{variant}/{kind}/k{k}", functools.partial(attempt, variant, kind, k)
            )


def problems() -> Iterator[Problem]:
    hard = ("baseline", "parallel-mixed-lengths", "cancer-raw")
    polytopes = ("box", "simplex", "l1")
    by = lambda solver: functools.partial(_plain, solver=solver)

    yield from _cross("closed-form", _plain, ["ball"], KINDS)
    yield from _cross("closed-form", _plain, ["tight-ball"], hard)
    yield from _cross("closed-form", _plain, ["ball"], hard, OVERCOMPLETE)

    yield from _cross("admm", _plain, ["nonnegative", *polytopes], KINDS)
    yield from _cross("admm", _plain, ["tight-nonnegative", "wide-box", "product"], hard)
    yield from _cross("admm", by(solvers.ADMM()), ["ball", "tight-ball"], hard)
    yield from _cross("admm", _plain, ["nonnegative", *polytopes], [*hard, "parts"], OVERCOMPLETE)
    yield from _cross("admm", _plain, ["nonnegative", "simplex"], ["faces-raw"], FACES)

    masked = ("ball", "nonnegative", *polytopes)
    yield from _cross("mask", _masked, masked, [*hard, "mixed-units"])
    yield from _cross("mask", _masked, ["nonnegative"], hard, OVERCOMPLETE)
    yield from _cross("mask-axes", _masked_axes, ["ball"], ["cancer-raw", "redundant", "steep"])

    measured = ("parts", "mixed-lengths", "cancer-raw")
    yield from _cross("operator-matrix", _through_matrix, ["ball", "nonnegative"], measured)
    yield from _cross("operator-function", _through_function, ["wide-box"], measured)

    searched = ("parts", "mixed-lengths", "cancer-scaled", "camera-raw")
    quasi_newton, gradient = by(solvers.QuasiNewton()), by(solvers.ProjectedGradient())
    yield from _cross("quasi-newton", quasi_newton, ["nonnegative", "simplex"], searched + hard)
    curved = (*hard, "steep", "repeated", "mixed-lengths")
    yield from _cross("quasi-newton", quasi_newton, ["ball", "tight-ball"], curved)
    yield from _cross("quasi-newton", quasi_newton, ["ball", "box"], ["cancer-raw"], OVERCOMPLETE)
    yield from _cross("newton", by(solvers.Newton()), ["ball", "tight-ball", *polytopes], hard)
    yield from _cross("projected-gradient", gradient, ["box", "simplex"], searched)

    listed = (*hard, "repeated", "far-rows")
    yield from _cross("exhaustive", _plain, ["basis", "finite"], listed, OVERCOMPLETE)
    yield from _cross("exhaustive-mask", _masked, ["basis"], listed, OVERCOMPLETE)
    yield from _cross("block-by-block", _blocks, ["blockwise", "dense", "masked"], hard)

    yield from _cross("pursuit", _pursuit, ["whole", "nonnegative"], KINDS, OVERCOMPLETE)
    yield from _cross("pursuit", _pursuit, ["masked"], hard, OVERCOMPLETE)
