"""The checks that every certificate makes before it computes anything."""

from jaxcode._arguments import probability
from jaxcode._core import require_concrete
from jaxcode._rows import Data, Rows, as_rows, require_finite
from jaxcode._scheme import Scheme, check_scheme, rows_for
from jaxcode.sets import Set
from jaxcode.sets._domain import check_domain, require_inside


def checked_rows(
    scheme: Scheme, data: Data, name: str, delta: float, first: int = 0
) -> tuple[Rows, float]:
    """Finite rows that suit the scheme, and delta. `first` is the number of row 0."""
    check_scheme(scheme)
    require_concrete("a certificate", scheme, delta)
    rows = as_rows(rows_for(scheme, data, name), name)
    delta = probability("delta", delta)
    require_finite(rows, name, first)
    return rows, delta


def checked_domain(domain: Set | None, rows: Rows, name: str, first: int = 0) -> Set:
    """The declared domain, which must hold every row."""
    width = rows.size // len(rows)
    if domain is None:
        raise ValueError(
            "a certificate needs a domain, a set known to hold every possible row, such as "
            f"domain=jaxcode.sets.Box({width}, low, high): without one, a rare row could "
            "have any error"
        )
    require_concrete("a certificate", domain)
    check_domain(domain, width, convex=False)
    require_inside(domain, rows, name, first)
    return domain
