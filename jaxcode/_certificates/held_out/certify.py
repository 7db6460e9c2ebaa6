"""A certificate from rows that played no part in making the scheme."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import ArrayLike, Float, PyTree

from jaxcode._arguments import probability
from jaxcode._binding import out_of_context, with_rows
from jaxcode._certificates.certificate import GAPS, Certificate
from jaxcode._certificates.errors import measured_errors, worst_error, worst_in_any_context
from jaxcode._certificates.fallback import WORTHWHILE, centre_scheme
from jaxcode._certificates.groups import Groups
from jaxcode._certificates.inputs import require_observed_inside, required_domain
from jaxcode._certificates.overlap import measure_held_out
from jaxcode._certificates.rounding_allowance import past_solver
from jaxcode._certificates.sparse_allowance import past_sparse
from jaxcode._certificates.usefulness import Baseline, rows_by_entropy
from jaxcode._core import public, require_concrete
from jaxcode._core.display import rounded_up
from jaxcode._encoding import solver_for
from jaxcode._origin import origin_of
from jaxcode._rows import Rows
from jaxcode._scheme import Scheme, training_hashes, unannotated
from jaxcode._union import merged
from jaxcode.bounds._means import risk_bound
from jaxcode.losses._standard import takes_logits
from jaxcode.sets import Set
from jaxcode.sets._domain import domain_origin
from jaxcode.solvers import Solver


@public
def certify(
    scheme: Scheme,
    held_out: Float[ArrayLike, "rows ..."],
    *,
    delta: float = 0.05,
    domain: Set | None = None,
    solver: Solver | None = None,
    groups: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    fallback: bool = False,
    context: PyTree = None,
) -> Certificate:
    """Bound the risk on new rows, E min_h |z - f(h)|^2, from held-out rows.

    The rows must be independent draws from the law in question, unseen when the scheme was made
    and chosen. It raises if they are its training rows. The bound holds with any solver, and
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
        groups: a label for each row, such as its patient. Then only the groups need be independent,
            and the bound is on the error of a random row of a new group.
        mask: as for `encode`, with weights of at most 1. The bound is then on the error of the
            observed entries, for new rows whose gaps arise in the same way.
        fallback: whether to add the domain's centre as a codeword, if that lowers the largest
            possible error. It helps most with few rows. The bound is then for the result's
            `scheme`, and its `changed` is true.
        context: as for `encode`. A row and its context are drawn together. Only projection limits
            the outputs in a rare context, so a scheme that has no domain is given this one, and
            the bound is for the result's `scheme`.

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
    scheme, rows = with_rows(scheme, held_out, "held_out", mask=mask, context=context)
    require_concrete("certify", scheme, rows, delta)
    delta = probability("delta", delta)
    if not isinstance(fallback, bool | np.bool_):
        raise ValueError(f"fallback must be True or False, not {fallback!r}")
    known = required_domain(scheme.domain if domain is None else domain, rows)
    units = Groups.of(groups, rows)
    # The check on the domain is loosest for the narrowest block, and a stream's only widen.
    narrowest = Rows(np.zeros((0, rows.width), rows.values.dtype))
    dtype = narrowest.dtype
    if rows.context is None:
        certified = scheme
        worst = worst_error(scheme, known, dtype, domain_origin(known, narrowest))
    else:
        certified = _confined(scheme, known, fallback=fallback)
        worst = worst_in_any_context(certified, known, dtype)
    if fallback:
        centre, capped = centre_scheme(known, scheme, narrowest)
        if capped < WORTHWHILE * worst:
            certified, worst = merged([centre, scheme]), capped
    baseline = Baseline(scheme)
    searcher = solver_for(certified, solver, dtype)

    def measure(block: Rows) -> tuple[np.ndarray, ...]:
        require_observed_inside(known, block, exact=origin_of(scheme) is not None)
        errors = measured_errors(certified, block, solver)
        widened = past_solver(errors.upper, errors.drift, searcher)
        if rows.matrix is not None:
            widened = past_sparse(widened, unannotated(certified), block)
        plain = baseline.errors(block, units.weights(block.first, len(block)))
        return errors.measured, np.minimum(widened, worst), plain

    table, has_gaps = measure_held_out(measure, 3, rows, training_hashes(scheme))
    if not table.size:
        raise ValueError("held_out has no rows")
    if not math.isfinite(worst):
        raise ValueError("the decoder's output is not finite at any of the scheme's starts")
    if (is_worse := table[0] > worst).any():
        raise ValueError(
            f"the solver's code for row {np.argmax(is_worse)} of held_out has an error of "
            f"{table[0][is_worse][0]:.4g}, which is worse than the scheme's best start gives any "
            "row of the domain, so its errors have no bound; use the default solver"
        )
    measured, widened, plain = map(units.means, table)
    upper = risk_bound(widened, worst, -math.log(delta))
    empirical = float(measured.mean())
    count = len(measured)
    cause = f"a rare row of the domain could have an error of {rounded_up(worst)}"
    if upper >= plain.mean() and not fallback and rows.context is None:
        _, capped = centre_scheme(known, scheme, narrowest)
        cause += f" ({rounded_up(capped)} with fallback=True)" * (capped < WORTHWHILE * worst)
    sizes = {"empirical": empirical, "upper": upper, "worst": worst, "least": -math.log(delta)}
    return Certificate(
        upper=upper,
        empirical=empirical,
        delta=delta,
        trivial=worst,
        method="betting",
        assumptions=(
            f"the {count:,} held-out {units.noun} are independent draws from a law on {known}, "
            "unseen when the scheme was chosen" + GAPS * has_gaps
        ),
        scheme=out_of_context(certified),
        baseline=float(plain.mean()),
        rows_needed=rows_by_entropy(float(plain.mean()), count=count, **sizes),
        changed=certified is not scheme,
        _cause=f"{cause}, which {count:,} {units.noun} cannot rule out",
        _counted=f"held-out {units.noun}",
    )


def _confined(scheme: Scheme, domain: Set, *, fallback: bool) -> Scheme:
    """A scheme for rows with a context, whose outputs are projected onto some domain."""
    if fallback:
        raise ValueError("fallback=True takes no context")
    if takes_logits(scheme.loss):
        raise ValueError(
            "in a rare context a logit could be of any size, so the risk has no bound; "
            "certify_tail and error_threshold need none"
        )
    return scheme.replace(domain=domain) if scheme.domain is None else scheme
