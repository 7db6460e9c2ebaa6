"""A set that is declared to hold the rows: checks on it, and its extent for the bounds."""

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxcode._core import FLOAT64_MARGIN, Scalar, in_float64, kernel
from jaxcode._rows import (
    Rows,
    all_entries,
    map_rows,
    read,
    working_type,
)
from jaxcode.sets._set import Set, structure


def check_domain(domain: object, width: int, *, convex: bool) -> None:
    """Raise unless `domain` is a set that can hold flat rows of this width."""
    if not isinstance(domain, Set):
        raise ValueError(f"domain must be one of jaxcode.sets, such as Box, not {domain!r}")
    if domain.dim != width:
        raise ValueError(f"domain has dim {domain.dim}, but a flattened row has {width} entries")
    if convex and not domain.convex:
        raise ValueError(f"a scheme's domain must be convex, and {domain} is not")


def require_inside(domain: Set, rows: Rows, name: str, first: int = 0) -> None:
    """Raise, naming the first row that lies outside the domain. `first` is the number of row 0."""
    found = map_rows(_contains_chunk, domain, [rows], working_type(rows), domain.dim)
    if not (inside := all_entries(found, rows)).all():
        bad = int(np.argmin(inside))
        (row,) = np.asarray(read(rows, np.array([bad]), working_type(rows)))
        raise ValueError(
            f"row {first + bad} of {name} lies outside the domain {domain}: "
            f"{_how_outside(domain, row)}"
        )


def _how_outside(domain: Set, row: Float[np.ndarray, " d"]) -> str:
    """What keeps the row out, in the set's own terms."""
    nearest = np.asarray(domain.project(row), np.float64)
    gaps = row - nearest
    form = structure(domain)
    if form.is_box:
        entry = int(np.argmax(np.abs(gaps)))
        side = "above" if gaps[entry] > 0 else "below"
        return (
            f"its entries run from {row.min()!s} to {row.max()!s}, "
            f"and entry {entry} is {side} {nearest[entry]:.7g}, at {row[entry]!s}"
        )
    order, name = (1, "l1 norm") if form.is_simplex or form.has_only("l1_radius") else (2, "norm")
    return (
        f"its {name} is {np.linalg.norm(row.astype(np.float64), order):.7g}, its least entry is "
        f"{row.min()!s}, and its distance from the domain is {np.linalg.norm(gaps):.3g}"
    )


@kernel
def _contains_chunk(domain: Set, count: Array, rows: Float[Array, "rows d"]) -> Array:
    # The proofs count on `domain_slack`, so a subclass's own `contains` has no say.
    return Set.contains(domain, rows)


def domain_slack(domain: Set, dtype: DTypeLike) -> Scalar:
    """How far outside a row of this type may lie: the check's tolerance, and its rounding."""
    return 2 * domain._tolerance(dtype)


def centre_of(domain: Set) -> Float[np.ndarray, " d"]:
    """A point from which no row of the domain is far. It depends on the domain alone."""
    with in_float64(domain) as (domain,):
        return np.asarray(domain._middle(), np.float64)


def reach_of(domain: Set, dtype: DTypeLike) -> tuple[float, float]:
    """A float64 domain's diameter and largest norm, widened by `domain_slack`."""
    slack = float(domain_slack(domain, dtype))
    diameter, largest = (float(x) * FLOAT64_MARGIN for x in (domain.diameter, domain.max_norm))
    return diameter + 2 * slack, largest + slack
