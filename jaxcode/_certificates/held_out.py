"""A certificate from rows that played no part in making the scheme."""

import contextlib
import math

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._arguments import probability
from jaxcode._certificates.certificate import Certificate
from jaxcode._certificates.errors import measured_errors, worst_error
from jaxcode._certificates.inputs import checked_domain, checked_rows
from jaxcode._encoding.solver import Solver
from jaxcode._numerics import is_traced, require_concrete
from jaxcode._rows import Layout, Shards, Source, working_type
from jaxcode._scheme import Scheme, check_scheme
from jaxcode.bounds._means import risk_bound
from jaxcode.sets import Set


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
    and chosen. The bound holds with any solver; a better one makes it lower.

    Args:
        scheme: the scheme to certify.
        held_out: one row per entry of the first axis; or an iterable of such batches.
        delta: the chance allowed for the bound to be wrong.
        domain: a set that holds every row that the law can give; by default, the scheme's. It
            must be known in advance, never read off the rows. It does not change the scheme.
        solver: as for `encode`.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Finite([[0.25], [0.75]]), jc.decoders.Linear([[1.0]]))
    >>> rows = np.random.default_rng(0).random((10_000, 1))
    >>> 1 / 48 < jc.certify(scheme, rows, domain=jc.sets.Box(1)).upper < 0.022
    True
    """
    check_scheme(scheme)
    require_concrete("certify", delta)
    rows = scheme._rows(held_out, "held_out")
    rows = (
        rows if (layout := Layout.of(rows)) is None or is_traced(rows) else Shards.of(rows, layout)
    )
    domain, parts = scheme.domain if domain is None else domain, [np.zeros(0)]
    delta = probability("delta", delta)
    # One pass does everything, so the rows may come from an iterator.
    with rows.together() if isinstance(rows, Shards) else contextlib.nullcontext():
        for first, block in rows.blocks() if isinstance(rows, Source) else [(0, rows)]:
            checked_rows(scheme, block, "held_out", delta, first)
            checked_domain(domain, block, "held_out", first)
            parts.append(measured_errors(scheme, block, "held_out", solver, first))
    errors = np.concatenate(parts)
    errors = rows.everyones(errors) if isinstance(rows, Shards) else errors
    if domain is None or not len(errors):
        raise ValueError("held_out has no rows")
    worst = worst_error(scheme, domain, working_type(rows))
    if not math.isfinite(worst):
        raise ValueError("the decoder's output is not finite at any of the scheme's starts")
    return Certificate(
        upper=risk_bound(errors, worst, -math.log(delta)),
        empirical=float(np.mean(errors)),
        delta=delta,
        trivial=worst,
        method="betting",
        assumptions=(
            f"the {len(rows):,} held-out rows are independent draws from a law on {domain}, "
            "unseen when the scheme was chosen"
        ),
        scheme=scheme,
    )
