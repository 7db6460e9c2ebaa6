"""A threshold on the error, for telling anomalies from ordinary rows."""

from __future__ import annotations

import bisect
import fractions
import math

import numpy as np
from jaxtyping import ArrayLike, Float, PyTree
from scipy.special import bdtrc

from jaxcode._arguments import probability
from jaxcode._certificates.groups import Groups
from jaxcode._certificates.held_out.widened_errors import held_out_errors
from jaxcode._core import FLOAT64_MARGIN, public, require_concrete
from jaxcode._encoding import Operator, Problem
from jaxcode._scheme import Scheme, training_hashes
from jaxcode.bounds._means import risk_bound
from jaxcode.solvers import Solver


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
    delta: float | None = None,
    groups: ArrayLike | None = None,
    context: PyTree = None,
) -> float:
    """A threshold on the error of a new row, by split conformal prediction.

    It is the ceil((m + 1) coverage)-th least of the m held-out errors. If the new row and the
    held-out ones are exchangeable, its error is equally likely to take each of the m + 1 ranks,
    with ties broken at random; a tie only raises the coverage. The rows must be encoded alike, and
    unseen in training; it raises if they are training rows.

    Each error is first widened by what rounding and the solver's tolerance may add in another batch
    shape, so that a row which ties with the threshold stays under it.

    Args:
        held_out: given as for `certify`. It needs coverage / (1 - coverage) rows or groups, or with
            `delta`, log(delta) / log(coverage).
        coverage: strictly between 0 and 1.
        scheme, solver, mask, operator, context: as for `encode`.
        prior: whether the threshold is for `anomaly_scores`, in place of errors.
        delta: if given, the chance allowed for this sample's threshold to cover too little. It is
            then a higher one of the errors, by the binomial law.
        groups: as for `certify`. The coverage is then that of a random row of a new group.

    Returns:
        An error that a new row does not exceed, with probability at least `coverage`. Without
        `delta`, that is over the new row and the held-out ones together, so about half of all
        samples give a threshold that covers a little less. With it, it is over the new row alone,
        except for a share delta of the samples.

    References:
        - Vovk, Gammerman and Shafer (2005), Algorithmic learning in a random world.
        - Wilks (1941), Determination of sample sizes for setting tolerance limits.
        - Angelopoulos et al. (2022), Conformal risk control.

    >>> import jaxcode as jc
    >>> origin = jc.Scheme(jc.sets.Basis(1), jc.decoders.Linear([[0.0]]))
    >>> jc.error_threshold(origin, np.arange(1.0, 10.0), coverage=0.8)
    64.0
    """
    beside = {"mask": mask, "context": context}
    problem = Problem.of(scheme, held_out, "held_out", operator=operator, prior=prior, **beside)
    require_concrete("error_threshold", problem, coverage, delta)
    share = fractions.Fraction(str(probability("coverage", coverage)))
    delta = None if delta is None else probability("delta", delta)
    units = Groups.of(groups, problem.rows)
    if problem.rows.source.own_count is not None:
        _require_enough(units.count(len(problem.rows)), units.noun, share, delta)

    (_, errors), _ = held_out_errors(
        problem, solver, training_hashes(scheme) if operator is None else ()
    )
    _require_enough(units.count(len(errors)), units.noun, share, delta)
    if units.numbers is not None:
        return _for_groups(errors, units, float(1 - share), delta)
    rank = _rank(len(errors), share, delta)
    return float(np.partition(errors, rank - 1)[rank - 1])


def _require_enough(count: int, noun: str, share: fractions.Fraction, delta: float | None) -> None:
    if delta is None:
        least = math.ceil(share / (1 - share))
    else:
        least = math.ceil(math.log(delta) / math.log(share) * FLOAT64_MARGIN**2)
    if count < least:
        sure = "" if delta is None else f" at delta = {delta}"
        raise ValueError(
            f"a coverage of {float(share)}{sure} needs at least {least} held-out {noun}, "
            f"not {count}"
        )


def _rank(count: int, share: fractions.Fraction, delta: float | None) -> int:
    """Which of so many errors to take, counting from 1 for the least."""
    if delta is None:
        return math.ceil((count + 1) * share)

    def is_safe(rank: int) -> bool:
        # That error is under the true quantile only if so many errors are.
        return bool(bdtrc(rank - 1, count, float(share)) * FLOAT64_MARGIN <= delta)

    return bisect.bisect_left(range(count), True, lo=1, key=is_safe)


def _for_groups(
    errors: Float[np.ndarray, " rows"], units: Groups, allowed: float, delta: float | None
) -> float:
    """The least error at which a bound on the share of a new group's rows above it is allowed."""

    def is_safe(threshold: float) -> bool:
        shares = units.means(errors > threshold)
        if delta is None:  # Conformal risk control: the new group may lie wholly above.
            return bool((shares.sum() + 1) / (len(shares) + 1) <= allowed)
        return risk_bound(shares, 1.0, -math.log(delta)) <= allowed

    candidates = np.unique(errors)
    place = bisect.bisect_left(candidates, True, key=is_safe)
    if place == len(candidates):
        raise ValueError(
            f"{units.count(len(errors))} held-out groups are just too few for this coverage and "
            "delta; pass a third more"
        )
    return float(candidates[place])
