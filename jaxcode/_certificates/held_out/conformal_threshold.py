"""A conformal threshold on the error, for telling anomalies from ordinary rows."""

import fractions
import math

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._arguments import probability
from jaxcode._certificates.held_out.one_pass import measure_held_out
from jaxcode._certificates.rounding_allowance import (
    code_width,
    compact_codes,
    decode_with_drift,
    is_lookup,
    past_solver,
    past_summation,
)
from jaxcode._core import Mask, epsilon, kernel, masked, norm, public, require_concrete
from jaxcode._encoding.encode import encode
from jaxcode._encoding.operators import Operator
from jaxcode._encoding.problem import Problem
from jaxcode._rows import Rows, Stream, blocks, map_rows, working_type
from jaxcode._rows.precision import cast_noise, is_narrowed
from jaxcode._scheme import Scheme
from jaxcode.solvers._default import chosen
from jaxcode.solvers._solver import Solver


@public
def error_threshold(
    scheme: Scheme,
    held_out: Float[ArrayLike, "rows ..."],
    *,
    coverage: float = 0.99,
    solver: Solver | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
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
    problem = Problem.of(scheme, held_out, mask, operator, "held_out")
    require_concrete("error_threshold", problem, coverage)
    share = fractions.Fraction(str(probability("coverage", coverage)))

    def rank(count: int) -> int:
        if count < (least := math.ceil(share / (1 - share))):
            raise ValueError(
                f"a coverage of {coverage} needs at least {least} held-out rows, not {count}"
            )
        return math.ceil((count + 1) * share) - 1

    if not isinstance(problem.rows, Stream):
        rank(len(problem.rows))

    def measure(first: int, block: Rows, seen: Rows | None) -> list[np.ndarray]:
        return [_widened_errors(problem.scheme, block, solver, seen)]

    training = scheme._training_hashes if operator is None else ()
    (errors,) = measure_held_out(measure, 1, problem.rows, problem.mask, training)
    if not (finite := np.isfinite(errors)).all():
        raise ValueError(f"row {np.argmin(finite)} of held_out, or its error, is not finite")
    return float(np.partition(errors, rank(len(errors)))[rank(len(errors))])


def _widened_errors(
    scheme: Scheme, rows: Rows, solver: Solver | None, mask: Rows | None
) -> Float[np.ndarray, " rows"]:
    """For each row, at least the error that `encode` reports for it in any batch shape."""
    encoding, dtype = encode(scheme, rows, solver=solver, mask=mask), working_type(rows)
    errors, drift = np.asarray(encoding.errors, np.float64), np.zeros(len(rows))
    if not is_lookup(scheme):
        arrays = [compact_codes(encoding), mask]
        moves = map_rows(_moves_chunk, scheme, arrays, dtype, code_width(scheme))
        last_digit, drift = (np.asarray(move, np.float64) for move in moves)
        errors = (np.sqrt(errors) + last_digit + drift) ** 2
    if is_narrowed(rows):
        # `encode` measures some rows as given and others as cast, and the batch decides which.
        errors = (np.sqrt(errors) + _cast_distances(rows, mask)) ** 2
    errors = past_summation(errors, scheme._width, dtype)
    return past_solver(errors, drift, chosen(scheme, solver))


def _cast_distances(rows: Rows, mask: Rows | None) -> Float[np.ndarray, " rows"]:
    """How far the cast to float32 moves each row."""
    squares = np.zeros(len(rows))
    for start, block in blocks(rows):
        own = slice(start, start + len(block))
        with np.errstate(all="ignore"):
            noise = cast_noise(block)
            if mask is not None:
                noise = np.where(mask[own] > 0, noise * mask[own], 0)
        squares[own] = noise.reshape(len(block), -1).sum(1)
    return np.sqrt(squares)


@kernel
def _moves_chunk(
    scheme: Scheme, count: Array, codes: Float[Array, "rows k"], mask: Mask
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """How far the output moves if each entry's last digit does, and if its sums are reordered."""
    rows, drift = decode_with_drift(scheme, codes, mask)
    return epsilon(rows) * norm(masked(rows, mask)), drift
