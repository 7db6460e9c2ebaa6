"""Encoding sparse rows with a linear decoder, at the cost of their nonzeros."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import CACHE_NUMBERS, entries
from jaxcode._encoding.problem import Problem
from jaxcode._rows import (
    Glimpse,
    Products,
    Rows,
    blocks,
    is_array,
    less_origin,
    row_sums,
    with_entries,
)
from jaxcode._scheme import Scheme, affine_parts, is_linear
from jaxcode.decoders import Linear
from jaxcode.losses._loss import column_weights, family
from jaxcode.sets._set import structure
from jaxcode.solvers._poisson import Effort, Lines
from jaxcode.solvers._solver import Solution
from jaxcode.solvers._status import Status

# The gap only shrinks like the root of the excess loss.
COUNTS_TOLERANCE = 5e-3
_COUNTS = Effort(sweeps=200, shrink=0.1, tolerance=COUNTS_TOLERANCE)


def is_reducible(problem: Problem) -> bool:
    """Whether `by_reduction` applies, and leaves far shorter rows."""
    scheme = problem.scheme
    shorter = 2 * (scheme.codebook.dim + 1) <= scheme.width
    plain = problem.mask is None and family(scheme.loss) == "squared"
    return _is_sparse_and_linear(problem) and plain and shorter


def by_reduction(
    problem: Problem, solve: Callable[[Problem], tuple[Any, Array]]
) -> tuple[Any, Float[Array, " rows"]]:
    """Solve in the span of the atoms and the bias, and add what each row has outside it."""
    scheme = problem.scheme
    dtype = problem.rows.dtype
    matrix = problem.rows.matrix
    outputs = np.vstack(affine_parts(scheme), dtype=float)
    if (
        origin := Glimpse.of(problem.rows.values).origin()
    ) is not None:  # Its square would bury the errors.
        matrix = less_origin(matrix, origin)
        outputs[-1] -= origin
    if (weights := column_weights(scheme.loss)) is not None:
        scales = np.sqrt(np.asarray(weights, float))
        outputs *= scales
        matrix = with_entries(matrix, matrix.data * scales[matrix.indices])
    basis, triangle = np.linalg.qr(outputs.T)
    short = Scheme(scheme.codebook, Linear(triangle.T[:-1].astype(dtype)), prior=scheme.prior)

    def part(which: slice) -> tuple[Any, np.ndarray]:
        rows = Products(matrix[which] if len(problem.rows) > size else matrix, float)
        with np.errstate(all="ignore"):
            targets = rows.times(basis)
            outside = np.maximum(rows.squares - np.vecdot(targets, targets), 0)
            reduced = Rows((targets - triangle.T[-1]).astype(dtype))
            reduced = reduced.carrying(init=entries(problem.rows.extras.get("init"), which))
            solution, errors = jax.device_get(solve(Problem(short, reduced)))
            return solution, (errors + outside).astype(dtype)

    size = max(1, CACHE_NUMBERS // len(triangle))
    parts = [part(slice(start, start + size)) for start in range(0, len(problem.rows), size)]
    return jax.device_put(jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts))


def is_nonnegative_poisson(problem: Problem) -> bool:
    """Whether `by_nonzero_counts` applies."""
    scheme = problem.scheme
    if not _is_sparse_and_linear(problem) or family(scheme.loss) != "poisson" or scheme.prior:
        return False
    if problem.mask is not None and not is_array(problem.mask):
        return False
    atoms, bias = jax.device_get(affine_parts(scheme))
    form = structure(scheme.codebook)
    orthant = form.has_only("low", "radius") and not np.any(form.low)
    finite = np.isfinite(problem.rows.matrix.data).all()
    return bool(orthant and finite and atoms.min() >= 0 and not bias.any())


def by_nonzero_counts(
    problem: Problem, solve: Callable[[Problem], tuple[Solution, Array]]
) -> tuple[Solution, Float[Array, " rows"]]:
    """Coordinate descent until the duality gap closes. `solve` gets the rows that are left."""
    scheme = problem.scheme
    dtype = problem.rows.dtype
    matrix = problem.rows.matrix
    atoms = np.asarray(affine_parts(scheme)[0], float)
    weights, totals = _observed_totals(problem, atoms)
    even = np.where(totals > 0, 1 / np.where(totals > 0, len(atoms) * totals, 1), 0)
    masses = matrix.data.astype(float) if weights is None else weights * matrix.data
    start = row_sums(matrix, masses)[:, None] * even
    lines = Lines(matrix, weights, len(atoms), dtype)
    codes, errors, settled, steps = lines.improve(start, atoms.T, totals, _COUNTS)
    solution = Solution(codes, np.full(len(codes), Status.CONVERGED, np.int32), steps)  # type: ignore[arg-type]
    inside = np.linalg.norm(codes, axis=1) <= float(scheme.codebook.max_norm)
    left = np.flatnonzero(~(settled & inside))
    size = max(1, CACHE_NUMBERS // scheme.width)
    for which in (left[start : start + size] for start in range(0, len(left), size)):
        found = solve(Problem(scheme, problem.rows.take(which)))
        for whole, part in zip(*map(jax.tree.leaves, ((solution, errors), found)), strict=True):
            whole[which] = part
    return jax.device_put((solution, errors))


def _observed_totals(
    problem: Problem, atoms: Float[np.ndarray, "k d"]
) -> tuple[Float[np.ndarray, " nonzeros"] | None, Float[np.ndarray, "#rows k"]]:
    """The mask's weight for each stored count, and each atom's sum under a row's mask."""
    if problem.mask is None:
        return None, atoms.sum(1)[None]
    matrix = problem.rows.matrix
    mask = np.asarray(problem.mask).reshape(len(problem.mask), -1)
    owners = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    weights = np.broadcast_to(mask, matrix.shape)[owners, matrix.indices].astype(float)
    return weights, np.concatenate([block @ atoms.T for _, block in blocks(mask)])


def _is_sparse_and_linear(problem: Problem) -> bool:
    sparse = problem.rows.matrix is not None and len(problem.rows) > 0
    return sparse and is_linear(problem.scheme)
