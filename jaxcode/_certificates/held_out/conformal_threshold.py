"""A conformal threshold on the error, for telling anomalies from ordinary rows."""

import fractions
import math
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._arguments import probability
from jaxcode._certificates.any_loss import allowances
from jaxcode._certificates.overlap import measure_held_out
from jaxcode._certificates.rounding_allowance import decode_with_drift, past_solver, past_summation
from jaxcode._core import (
    Mask,
    epsilon,
    kernel,
    masked,
    norm,
    public,
    require_concrete,
    squared_error,
)
from jaxcode._encoding import (
    Operator,
    Problem,
    decoding_width,
    encode,
    is_lookup,
    kept_codes,
    scores_of,
    solver_for,
)
from jaxcode._rows import Rows, blocks, is_narrowed, map_rows, own_count, read, working_type
from jaxcode._scheme import Scheme, training_hashes
from jaxcode.sets._codes import Codes, code_type
from jaxcode.solvers import Solver
from jaxcode.solvers._default import chosen


@public
def error_threshold(
    scheme: Scheme,
    held_out: Float[ArrayLike, "rows ..."],
    *,
    coverage: float = 0.99,
    solver: Solver | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
    prior: bool = False,
) -> float:
    """A threshold on the error of a new row, by split conformal prediction.

    It is the ceil((m + 1) coverage)-th least of the m held-out errors. If the new row and the
    held-out ones are exchangeable, its error is equally likely to take each of the m + 1 ranks,
    with ties broken at random; a tie only raises the coverage. The rows must be encoded alike, and
    unseen in training; it warns if they seem not to be.

    Each error is first widened by what rounding and the solver's tolerance may add in another batch
    shape, so that a row which ties with the threshold stays under it.

    Args:
        held_out: at least coverage / (1 - coverage) rows, given as for `certify`.
        coverage: strictly between 0 and 1.
        scheme, solver, mask, operator: as for `encode`.
        prior: whether the threshold is for `anomaly_scores`, in place of errors.

    Returns:
        An error that a new row does not exceed, with probability at least `coverage`. The
        probability is over the new row and the held-out ones together.

    References:
        Vovk, Gammerman and Shafer (2005), Algorithmic learning in a random world.

    >>> import jaxcode as jc
    >>> origin = jc.Scheme(jc.sets.Basis(1), jc.decoders.Linear([[0.0]]))
    >>> jc.error_threshold(origin, np.arange(1.0, 10.0), coverage=0.8)
    64.0
    """
    problem = Problem.of(scheme, held_out, mask, operator, "held_out", prior=prior, nan=prior)
    require_concrete("error_threshold", problem, coverage)
    share = fractions.Fraction(str(probability("coverage", coverage)))

    def rank(count: int) -> int:
        if count < (least := math.ceil(share / (1 - share))):
            raise ValueError(
                f"a coverage of {coverage} needs at least {least} held-out rows, not {count}"
            )
        return math.ceil((count + 1) * share) - 1

    if own_count(problem.rows) is not None:
        rank(len(problem.rows))

    def measure(first: int, block: Rows, seen: Rows | None) -> list[np.ndarray]:
        return [_widened_errors(problem.scheme, block, solver, seen)]

    training = training_hashes(scheme) if operator is None else ()
    (errors,) = measure_held_out(measure, 1, problem.rows, problem.mask, training)
    if not (finite := np.isfinite(errors)).all():
        raise ValueError(f"row {np.argmin(finite)} of held_out, or its error, is not finite")
    return float(np.partition(errors, rank(len(errors)))[rank(len(errors))])


def _widened_errors(
    scheme: Scheme, rows: Rows, solver: Solver | None, mask: Rows | None
) -> Float[np.ndarray, " rows"]:
    """For each row, at least the error, or with a prior the score, that any batch shape gives."""
    encoding = encode(scheme, rows, solver=solver, mask=mask, prior=scheme.prior is not None)
    dtype = working_type(rows)
    errors = np.asarray(scores_of(scheme, encoding) if scheme.prior else encoding.errors, float)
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
    return past_solver(errors, drift, chosen(scheme, solver))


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
