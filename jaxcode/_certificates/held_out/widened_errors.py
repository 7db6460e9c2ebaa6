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
    Hashes,
    Rows,
    blocks,
    is_narrowed,
    map_rows,
    read,
    storage,
    working_type,
)
from jaxcode._scheme import Scheme
from jaxcode.sets._codes import Codes, code_type
from jaxcode.solvers import Solver


def held_out_errors(
    problem: Problem, solver: Solver | None, training: tuple[Hashes, ...]
) -> Float[np.ndarray, "2 rows"]:
    """Each row's error, or with a prior its score: as it was measured, and widened."""
    scheme = problem.scheme
    is_sparse = storage(problem.rows).matrix is not None

    def measure(first: int, block: Rows, seen: Rows | None) -> list[np.ndarray]:
        encoding = encode(scheme, block, solver=solver, mask=seen, prior=scheme.prior is not None)
        errors = np.asarray(scores_of(scheme, encoding) if scheme.prior else encoding.errors, float)
        widened = _widened(scheme, block, encoding, errors, solver, seen)
        return [errors, past_sparse(widened, scheme, block, seen) if is_sparse else widened]

    table = measure_held_out(measure, 2, problem.rows, problem.mask, training)
    if not (finite := np.isfinite(table[1])).all():
        hint = GAP_HINTS["held_out"] if problem.mask is None else ""
        raise ValueError(f"row {np.argmin(finite)} of held_out, or its error, is not finite{hint}")
    return table


def _widened(
    scheme: Scheme,
    rows: Rows,
    encoding: Encoding,
    errors: Float[np.ndarray, " rows"],
    solver: Solver | None,
    mask: Rows | None,
) -> Float[np.ndarray, " rows"]:
    dtype = working_type(rows)
    drift = np.zeros(len(rows))
    if scheme.loss or scheme.prior:
        noise = float(scheme.prior.noise) if scheme.prior else 1.0
        errors = errors + allowances(scheme, rows, kept_codes(encoding), mask) / noise
        errors = past_summation(errors, scheme.width + scheme.codebook.dim, dtype)
        return past_solver(errors, drift, solver_for(scheme, solver, dtype))
    if not is_lookup(scheme):
        codes = kept_codes(encoding)
        shared = (scheme, np.zeros((), dtype))
        types = code_type(codes, dtype), dtype
        moves = map_rows(
            _moves_chunk, shared, [codes, mask], types, decoding_width(scheme, types[0])
        )
        last_digit, drift = (np.asarray(move, np.float64) for move in moves)
        errors = (np.sqrt(errors) + last_digit + drift) ** 2
    if is_narrowed(rows):
        # `encode` measures some rows as given and others as cast, and the batch decides which.
        errors = (np.sqrt(errors) + _cast_distances(rows, mask)) ** 2
    errors = past_summation(errors, scheme.width, dtype)
    return past_solver(errors, drift, solver_for(scheme, solver, dtype))


def _cast_distances(rows: Rows, mask: Rows | None) -> Float[np.ndarray, " rows"]:
    """How far the cast to float32 moves each row."""
    squares = np.zeros(len(rows))
    for start, block in blocks(rows):
        own = slice(start, start + len(block))
        given: Any = read(block, slice(None), np.float64)
        weights: Any = None if mask is None else np.asarray(read(mask, own, np.float64))
        with np.errstate(all="ignore"):
            squares[own] = squared_error(given - given.astype(np.float32), weights)
    return np.sqrt(squares)


@kernel
def _moves_chunk(
    shared: tuple[Scheme, Array], count: Array, codes: Codes, mask: Mask
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """How far the output moves if each entry's last digit does, and if its sums are reordered."""
    scheme, zero = shared
    rows, drift = decode_with_drift(scheme, codes, zero.dtype, mask)
    return epsilon(rows) * norm(masked(rows, mask)), drift
