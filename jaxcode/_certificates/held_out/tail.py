"""A bound on the share of rows whose error is above a tolerance."""

from __future__ import annotations

import math

from jaxtyping import ArrayLike, Float, PyTree
from scipy.special import betainccinv

from jaxcode._arguments import nonnegative, probability
from jaxcode._certificates.certificate import GAPS, Certificate
from jaxcode._certificates.groups import Groups
from jaxcode._certificates.held_out.widened_errors import held_out_errors
from jaxcode._core import FLOAT64_MARGIN, public, require_concrete
from jaxcode._encoding import Operator, Problem
from jaxcode._scheme import Scheme, training_hashes
from jaxcode.bounds._means import risk_bound
from jaxcode.solvers import Solver


@public
def certify_tail(
    scheme: Scheme,
    held_out: Float[ArrayLike, "rows ..."],
    tolerance: float,
    *,
    delta: float = 0.05,
    solver: Solver | None = None,
    groups: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
    context: PyTree = None,
) -> Certificate:
    """Bound the share of new rows whose error is above a tolerance. It needs no domain.

    The number of held-out rows above the tolerance is binomial, which gives the Clopper-Pearson
    bound. For groups it is the betting bound of `certify`, on each group's share.

    Args:
        held_out: as for `certify`.
        tolerance: an error, in the data's units squared. Fix it before you look at the held-out
            errors; to read one off them, use `error_threshold` with `delta`.
        delta, groups: as for `certify`.
        scheme, solver, mask, operator, context: as for `encode`.

    Returns:
        A `Certificate` whose `upper` is the bound on the share, and `empirical` the measured one.

    References:
        Clopper and Pearson (1934), The use of confidence or fiducial limits illustrated in the case
        of the binomial.

    >>> import numpy as np, jaxcode as jc
    >>> origin = jc.Scheme(jc.sets.Basis(1), jc.decoders.Linear([[0.0]]))
    >>> found = jc.certify_tail(origin, np.linspace(0, 1, 299), 2.0)
    >>> found.empirical, round(found.upper, 4)
    (0.0, 0.01)
    """
    problem = Problem.of(
        scheme, held_out, "held_out", operator=operator, mask=mask, context=context
    )
    require_concrete("certify_tail", problem, tolerance, delta)
    tolerance = float(nonnegative("tolerance", tolerance))
    delta = probability("delta", delta)
    units = Groups.of(groups, problem.rows)
    training = training_hashes(scheme) if operator is None else ()
    errors, has_gaps = held_out_errors(problem, solver, training)
    if not errors.size:
        raise ValueError("held_out has no rows")
    measured, widened = map(units.means, errors > tolerance)
    count, above = len(widened), widened.sum()
    if units.numbers is not None:
        upper = risk_bound(widened, 1.0, -math.log(delta))
    else:
        upper = (
            betainccinv(above + 1, count - above, delta) * FLOAT64_MARGIN if above < count else 1
        )
    return Certificate(
        upper=min(1.0, float(upper)),
        empirical=float(measured.mean()),
        delta=delta,
        trivial=1.0,
        method="Clopper-Pearson" if units.numbers is None else "betting",
        assumptions=(
            f"the {count:,} held-out {units.noun} are independent draws from the law to come, "
            "unseen when the scheme and the tolerance were chosen" + GAPS * has_gaps
        ),
        scheme=scheme,
        tolerance=tolerance,
        _counted=f"held-out {units.noun}",
    )
