"""Held-out errors that no other batch shape exceeds, for the guarantees that need no domain."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxcode._certificates.any_loss import allowances
from jaxcode._certificates.overlap import measure_held_out
from jaxcode._certificates.rounding_allowance import decode_with_drift, past_solver, past_summation
from jaxcode._certificates.sparse_allowance import past_sparse
from jaxcode._core import Mask, epsilon, kernel, masked, norm, squared_error
from jaxcode._encoding import (
    Encoding,
    Problem,
    decoding_width,
    encode,
    is_lookup,
    kept_codes,
    scores_of,
    solver_for,
)
from jaxcode._rows import (
    GAP_HINTS,
    Rows,
    Trained,
    is_narrowed,
    map_rows,
    read,
)
from jaxcode._scheme import Scheme
from jaxcode.sets._codes import Codes, code_type
from jaxcode.solvers import Solver


def held_out_errors(
    problem: Problem, solver: Solver | None, training: tuple[Trained, ...]
) -> tuple[Float[np.ndarray, "2 rows"], bool]:
    """Each row's error, or with a prior its score: as measured and widened; and if any had gaps."""
    scheme = problem.scheme
    is_sparse = problem.rows.matrix is not None

    def measure(block: Rows) -> list[np.ndarray]:
        encoding = encode(scheme, block, solver=solver, prior=scheme.prior is not None)
        errors = np.asarray(scores_of(scheme, encoding) if scheme.prior else encoding.errors, float)
        widened = _widened(*Problem(scheme, block).centred(), encoding, errors, solver)
        return [errors, past_sparse(widened, scheme, block) if is_sparse else widened]

    table, has_gaps = measure_held_out(measure, 2, problem.rows, training)
    if not (finite := np.isfinite(table[1])).all():
        hint = GAP_HINTS["held_out"] * (not has_gaps)
        raise ValueError(f"row {np.argmin(finite)} of held_out, or its error, is not finite{hint}")
    return table, has_gaps


def _widened(
    scheme: Scheme,
    rows: Rows,
    encoding: Encoding,
    errors: Float[np.ndarray, " rows"],
    solver: Solver | None,
) -> Float[np.ndarray, " rows"]:
    dtype = rows.dtype
    drift = np.zeros(len(rows))
    if scheme.loss or scheme.prior:
        noise = float(scheme.prior.noise) if scheme.prior else 1.0
        errors = errors + allowances(scheme, rows, kept_codes(encoding)) / noise
        errors = past_summation(errors, scheme.width + scheme.codebook.dim, dtype)
        return past_solver(errors, drift, solver_for(scheme, solver, dtype))
    if not is_lookup(scheme):
        codes = kept_codes(encoding)
        shared = (scheme, np.zeros((), dtype))
        arrays, types = [codes, rows.mask, rows.context], (code_type(codes, dtype), dtype, dtype)
        moves = map_rows(_moves_chunk, shared, arrays, types, decoding_width(scheme, types[0]))
        last_digit, drift = (np.asarray(move, np.float64) for move in moves)
        errors = (np.sqrt(errors) + last_digit + drift) ** 2
    if is_narrowed(rows.values):
        # `encode` measures some rows as given and others as cast, and the batch decides which.
        errors = (np.sqrt(errors) + _cast_distances(rows)) ** 2
    errors = past_summation(errors, scheme.width, dtype)
    return past_solver(errors, drift, solver_for(scheme, solver, dtype))


def _cast_distances(rows: Rows) -> Float[np.ndarray, " rows"]:
    """How far the cast to float32 moves each row."""
    squares = np.zeros(len(rows))
    for start, block in rows.blocks():
        own = slice(start, start + len(block))
        given: Any = read(block.values, slice(None), np.float64)
        weights: Any = block.read_mask(slice(None))
        with np.errstate(all="ignore"):
            squares[own] = squared_error(given - given.astype(np.float32), weights)
    return np.sqrt(squares)


@kernel
def _moves_chunk(
    shared: tuple[Scheme, Array], count: Array, codes: Codes, mask: Mask, context: Array | None
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """How far the output moves if each entry's last digit does, and if its sums are reordered."""
    scheme, zero = shared
    rows, drift = decode_with_drift(scheme, codes, zero.dtype, mask, context)
    return epsilon(rows) * norm(masked(rows, mask)), drift
