"""A certificate from rows that played no part in making the scheme."""

import math

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._arguments import probability
from jaxcode._certificates.certificate import Certificate
from jaxcode._certificates.errors import measured_errors, worst_error
from jaxcode._certificates.inputs import checked_domain, checked_rows
from jaxcode._certificates.overlap import measure_held_out
from jaxcode._certificates.rounding_allowance import past_solver
from jaxcode._core import public, require_concrete, warn
from jaxcode._rows import Rows, working_type
from jaxcode._scheme import Scheme, rows_for, training_hashes
from jaxcode.bounds._means import risk_bound
from jaxcode.sets import Set
from jaxcode.solvers import Solver
from jaxcode.solvers._default import chosen


@public
def certify(
    scheme: Scheme,
    held_out: Float[ArrayLike, "rows ..."],
    *,
    delta: float = 0.05,
    domain: Set | None = None,
    solver: Solver | None = None,
) -> Certificate:
    """Bound the risk on new rows, E min_h |z - f(h)|^2, from held-out rows.

    The rows must be independent draws from the law in question, unseen when the scheme was made
    and chosen. It warns if they seem to be its training rows. The bound holds with any solver, and
    covers what `encode` and `decode` return with that one; a better one makes it lower.

    It is a betting confidence bound on the mean of bounded errors. The wealth is averaged over 16
    constant stakes that are fixed in advance, so no bet adapts to the rows.

    Args:
        scheme: the scheme to certify. Its loss may be any that has the method `largest`.
        held_out: one row per entry of the first axis; or an iterable of such batches.
        delta: the chance allowed for the bound to be wrong.
        domain: a set that holds every row that the law can give; by default, the scheme's. It
            must be known in advance, never read off the rows. It does not change the scheme.
        solver: as for `encode`.

    Returns:
        A `Certificate`. With probability at least 1 - delta over the held-out rows, the risk is at
        most its `upper`.

    References:
        Waudby-Smith and Ramdas (2024), Estimating means of bounded random variables by betting.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Finite([[0.25], [0.75]]), jc.decoders.Linear([[1.0]]))
    >>> rows = np.random.default_rng(0).random((10_000, 1))
    >>> 1 / 48 < jc.certify(scheme, rows, domain=jc.sets.Box(1)).upper < 0.022
    True
    """
    rows = rows_for(scheme, held_out, "held_out")
    require_concrete("certify", rows, delta)
    domain = scheme.domain if domain is None else domain
    delta = probability("delta", delta)
    # The check on the domain is loosest for the narrowest block, and a stream's only widen.
    dtype = working_type(rows)

    def measure(first: int, block: Rows, mask: Rows | None) -> tuple[np.ndarray, np.ndarray]:
        checked_rows(scheme, block, "held_out", delta, first)
        checked_domain(domain, block, "held_out", first)
        errors = measured_errors(scheme, block, "held_out", solver, first)
        return errors.measured, past_solver(errors.upper, errors.drift, chosen(scheme, solver))

    measured, widened = measure_held_out(measure, 2, rows, None, training_hashes(scheme))
    if domain is None or not len(measured):
        raise ValueError("held_out has no rows")
    worst = worst_error(scheme, domain, dtype)
    if not math.isfinite(worst):
        raise ValueError("the decoder's output is not finite at any of the scheme's starts")
    upper = risk_bound(widened, worst, -math.log(delta))
    empirical = float(measured.mean())
    if empirical > upper:
        warn(
            f"the solver's codes have a mean error of {empirical:.4g}, which is worse than the "
            "scheme's best start would give, so the bound holds only for a better solver",
        )
    return Certificate(
        upper=upper,
        empirical=empirical,
        delta=delta,
        trivial=worst,
        method="betting",
        assumptions=(
            f"the {len(rows):,} held-out rows are independent draws from a law on {domain}, "
            "unseen when the scheme was chosen"
        ),
        scheme=scheme,
    )
