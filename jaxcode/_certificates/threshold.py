"""A conformal threshold on the error, for telling anomalies from ordinary rows."""

import fractions
import math

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._arguments import probability
from jaxcode._encoding.encode import errors_of
from jaxcode._encoding.operators import Operator
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.solver import Solver
from jaxcode._numerics import require_concrete
from jaxcode._rows import Stream
from jaxcode._scheme import Scheme


def error_threshold(
    scheme: Scheme,
    held_out: Float[ArrayLike, "rows ..."],
    *,
    coverage: float = 0.99,
    solver: Solver | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
) -> float:
    """The error that a new row does not exceed, with probability at least `coverage`.

    It is the ceil((m + 1) coverage)-th least of the m held-out errors. If the new row and the
    held-out ones are exchangeable, its error is equally likely to take each of the m + 1 ranks,
    with ties broken at random; a tie only raises the coverage. The probability is over all of
    those rows. They must be unseen in training, and encoded alike.

    The other arguments are those of `encode`.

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
    errors = np.asarray(errors_of(problem, solver))
    if not (finite := np.isfinite(errors)).all():
        raise ValueError(f"row {np.argmin(finite)} of held_out, or its error, is not finite")
    return float(np.partition(errors, rank(len(errors)))[rank(len(errors))])
