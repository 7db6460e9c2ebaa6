"""The checks that every certificate makes before it computes anything."""

import numpy as np
from jaxtyping import Float

from jaxcode._arguments import probability
from jaxcode._core import in_float64, require_concrete
from jaxcode._rows import Data, Rows, aligned, as_rows, blocks, require_finite, working_type
from jaxcode._scheme import Scheme, check_scheme, rows_for
from jaxcode.sets import Set
from jaxcode.sets._domain import centre_of, check_domain, domain_slack, require_inside
from jaxcode.sets._set import structure


def checked_rows(scheme: Scheme, data: Data, name: str, delta: float) -> tuple[Rows, float]:
    """Finite rows that suit the scheme, and delta."""
    check_scheme(scheme)
    require_concrete("a certificate", scheme, delta)
    rows = as_rows(rows_for(scheme, data, name), name)
    delta = probability("delta", delta)
    require_finite(rows, name)
    return rows, delta


def required_domain(domain: Set | None, width: int) -> Set:
    """The declared domain, for rows of this width."""
    if domain is None:
        raise ValueError(
            "a certificate needs a domain, a set known to hold every possible row, such as "
            f"domain=jaxcode.sets.Box({width}, low, high): without one, a rare row could "
            "have any error. certify_tail and error_threshold need none"
        )
    require_concrete("a certificate", domain)
    check_domain(domain, width, convex=False)
    return domain


def checked_domain(domain: Set | None, rows: Rows, name: str) -> Set:
    """The declared domain, which must hold every row."""
    domain = required_domain(domain, rows.size // len(rows))
    require_inside(domain, rows, name)
    return domain


def require_observed_inside(
    domain: Set, rows: Rows, mask: Rows | None, name: str, first: int = 0
) -> None:
    """Raise unless rows are finite and in the domain.

    A box judges a row with gaps exactly. Any other set refuses one whose observed entries alone
    are further from its centre than any member is.
    """
    if mask is None:
        require_finite(rows, name, first)
        return require_inside(domain, rows, name, first)
    centre = centre_of(domain)
    member = np.asarray(domain.project(centre))
    for start, block, seen in aligned(blocks(rows), [mask]):
        weights = np.asarray(seen).reshape(len(block), -1)
        if (weights > 1).any():
            raise ValueError("for a certificate, the weights in mask must be at most 1")
        observed = weights > 0
        filled = np.where(observed, block.reshape(weights.shape), member)
        filled = filled.astype(np.float64 if block.dtype == np.float64 else np.float32)
        require_finite(filled, name, first + start)
        if not structure(domain).is_box:
            gappy = observed.sum(1) < observed.shape[1]
            offsets = np.where(observed & gappy[:, None], filled - centre, 0)
            far = np.linalg.norm(offsets, axis=1) > _reach(domain, centre, working_type(filled))
            if far.any():
                raise ValueError(
                    f"row {first + start + np.argmax(far)} of {name} lies outside the domain "
                    f"{domain}, whatever stands in its gaps"
                )
            filled[gappy] = member
        require_inside(domain, filled, name, first + start)


def _reach(domain: Set, centre: Float[np.ndarray, " d"], dtype: np.dtype) -> float:
    with in_float64(domain) as (domain,):
        return float(domain.farthest(centre) + domain_slack(domain, dtype) / 2)
