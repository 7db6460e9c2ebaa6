"""A certificate from the training rows alone: the best of several methods."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._arguments import probability
from jaxcode._certificates.certificate import Certificate
from jaxcode._certificates.errors import worst_error
from jaxcode._certificates.inputs import checked_domain, checked_rows
from jaxcode._certificates.training.claims import Claim, Setting
from jaxcode._certificates.training.description_length.occam_bound import by_description
from jaxcode._certificates.training.sample_compression import by_compression
from jaxcode._certificates.training.uniform_bounds import (
    by_atoms,
    by_centres,
    by_covering,
    by_subspace,
)
from jaxcode._certificates.usefulness import Baseline, rows_by_entropy, rows_by_square_root
from jaxcode._code_radius import narrowed
from jaxcode._core import public, require_concrete
from jaxcode._origin import can_move, centred
from jaxcode._scheme import Scheme, require_squared
from jaxcode.sets import Set
from jaxcode.solvers import Solver
from jaxcode.solvers._default import chosen

# Each gets its share of delta, whether or not it applies.
METHODS = {
    by_subspace: 0.2,
    by_compression: 0.2,
    by_centres: 0.1,
    by_atoms: 0.1,
    by_description: 0.2,
    by_covering: 0.2,
}
_BETS = "description length", "sample compression"


@public
def certify_training(
    scheme: Scheme,
    train: Float[ArrayLike, "rows ..."],
    *,
    delta: float = 0.05,
    domain: Set | None = None,
    solver: Solver | None = None,
) -> Certificate:
    """Bound the risk on new rows from the training rows alone, however the scheme was chosen.

    It takes the best of six methods, which share delta: Occam's razor (description length) and
    sample compression, both with the betting bound of `certify`; `bounds.subspace_gap`;
    `bounds.kmeans_gap`; `bounds.dictionary_gap`; and covering numbers, by `bounds.uniform_gap` and
    `bounds.one_step`. For a network of ordinary size it is poor or vacuous. If you can train again,
    `certify_learning` is far tighter.

    Args:
        scheme: the scheme to start from.
        train: independent draws from the law in question.
        delta: the chance allowed for the bound to be wrong.
        domain: a set that holds every row that the law can give; by default, the scheme's. It
            must be known in advance, never read off the rows.
        solver: as for `encode`.

    Returns:
        A `Certificate` for its own `scheme`, which may be quantised, projected onto the domain,
        made of training rows or given another radius. With probability at least 1 - delta over
        the rows, that scheme's risk under exact encoding is at most `upper`; a local solver may do
        worse. `method` names the best method, or is "trivial" if none beat the bound with no data.

    References:
        - Waudby-Smith and Ramdas (2024), Estimating means of bounded random variables by betting.
        - Langford (2005), Tutorial on practical prediction theory for classification.
        - Littlestone and Warmuth (1986), Relating data compression and learnability.

    >>> import numpy as np, jaxcode as jc
    >>> rows = np.random.default_rng(0).random((10_000, 1))
    >>> scheme = jc.Scheme(jc.sets.Basis(1), jc.decoders.Linear([[0.4987]]))
    >>> 1 / 12 < jc.certify_training(scheme, rows, domain=jc.sets.Box(1)).upper < 0.09
    True
    """
    require_squared(scheme, "certify_training")
    given, rows = checked_rows(scheme, train, "train")
    require_concrete("a certificate", delta)
    delta = probability("delta", delta)
    domain = checked_domain(given.domain if domain is None else domain, rows)
    chosen(given, solver)
    setting = Setting.of(rows, domain, delta, solver, movable=can_move(given))
    scheme = centred(given, setting.origin)
    trivial = worst_error(scheme, setting.domain, setting.dtype)
    if not math.isfinite(trivial):
        raise ValueError("the decoder's output is not finite at any of the scheme's starts")
    best = Claim(trivial, math.nan, scheme, "trivial")
    centre, radius = setting.ball()
    narrow = narrowed(scheme, float(np.linalg.norm(centre)) + radius)
    for method, share in METHODS.items():
        own = dataclasses.replace(setting, delta=delta * share, to_beat=best.upper)
        best = min([best, *method(narrow, own)], key=lambda claim: claim.upper)
    if best.method == "trivial":
        best = best._replace(empirical=setting.errors(scheme).empirical)
        return certificate_of(best, setting).replace(scheme=given)
    certified = setting.finished(best.scheme, rows)
    return certificate_of(best, setting).replace(
        scheme=certified, changed=best.scheme is not scheme
    )


def certificate_of(claim: Claim, setting: Setting) -> Certificate:
    """The claim in words, with `setting.delta` as all that was spent."""
    trivial = worst_error(claim.scheme, setting.domain, setting.dtype)
    baseline = float(Baseline(claim.scheme).errors(setting.rows).mean())
    sizes: dict[str, Any] = {"empirical": claim.empirical, "upper": claim.upper, "count": setting.n}
    if claim.method == "trivial":
        needed = None
    elif claim.method in _BETS and claim.upper < trivial:
        needed = rows_by_entropy(baseline, worst=trivial, least=0.0, **sizes)
    else:
        needed = rows_by_square_root(baseline, **sizes)
    return Certificate(
        upper=min(claim.upper, trivial),
        empirical=claim.empirical,
        delta=setting.delta,
        trivial=trivial,
        method=claim.method,
        assumptions=(
            f"the {setting.n:,} training rows are independent draws from a law on "
            f"{setting.declared}, and the certificate's own scheme is encoded exactly; a local "
            "solver may do worse"
        ),
        scheme=claim.scheme,
        _message=claim.message,
        baseline=baseline,
        rows_needed=needed,
        _cause=(
            "it must allow for every scheme that training might have chosen, which "
            "certify_learning need not"
        ),
        _counted="training rows",
    )
