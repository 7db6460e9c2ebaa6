"""The checks that every certificate makes before it computes anything."""

import numpy as np
from jaxtyping import Float

from jaxcode._binding import with_rows
from jaxcode._core import in_float64, require_concrete
from jaxcode._rows import Data, Rows, is_narrowed, require_finite
from jaxcode._scheme import Scheme
from jaxcode.sets import Set
from jaxcode.sets._domain import centre_of, domain_for, domain_slack, require_inside
from jaxcode.sets._set import structure


def checked_rows(scheme: Scheme, data: Data, name: str) -> tuple[Scheme, Rows]:
    """`with_rows`, for one array of finite rows with no gaps."""
    scheme, rows = with_rows(scheme, data, name)
    require_concrete("a certificate", scheme, rows)
    require_finite(rows := rows.whole())
    return scheme, rows


def required_domain(domain: Set | None, rows: Rows) -> Set:
    """The declared domain, in the order of the rows' columns."""
    if domain is None:
        raise ValueError(
            "a certificate needs a domain, a set known to hold every possible row, such as "
            f"domain=jaxcode.sets.Box({rows.width}, low, high): without one, a rare row could "
            "have any error. certify_tail and error_threshold need none"
        )
    require_concrete("a certificate", domain)
    return domain_for(domain, rows, convex=False)


def checked_domain(domain: Set | None, rows: Rows) -> Set:
    """The declared domain, which must hold every row."""
    domain = required_domain(domain, rows)
    require_inside(domain, rows)
    return domain


def require_observed_inside(domain: Set, rows: Rows, *, exact: bool = True) -> None:
    """Raise unless rows are finite and in the domain.

    A box judges a row with gaps exactly. Any other set refuses one whose observed entries alone
    are further from its centre than any member is. `exact` is as for `require_inside`.
    """
    require_finite(rows)
    if rows.mask is None:
        return require_inside(domain, rows, exact=exact)
    centre = centre_of(domain)
    is_box = structure(domain).is_box
    member = centre if is_box else np.asarray(domain.project(centre))
    for _, block in rows.blocks():
        weights = np.asarray(block.mask).reshape(len(block), -1)
        if (weights > 1).any():
            raise ValueError("for a certificate, the weights in mask must be at most 1")
        observed = weights > 0
        filled = np.where(observed, block.values.reshape(weights.shape), member)
        filled = filled.astype(np.float64 if is_narrowed(block.values) else block.dtype)
        if not is_box:
            gappy = observed.sum(1) < observed.shape[1]
            offsets = np.where(observed & gappy[:, None], filled - centre, 0)
            far = np.linalg.norm(offsets, axis=1) > _reach(domain, centre, block.dtype)
            if far.any():
                raise ValueError(
                    f"row {block.first + np.argmax(far)} of {rows.name} lies outside the domain "
                    f"{domain}, whatever stands in its gaps"
                )
            filled[gappy] = member
        require_inside(domain, block.holding(filled, mask=None), exact=exact)


def _reach(domain: Set, centre: Float[np.ndarray, " d"], dtype: np.dtype) -> float:
    with in_float64(domain) as (domain,):
        return float(domain.farthest(centre) + domain_slack(domain, dtype) / 2)
