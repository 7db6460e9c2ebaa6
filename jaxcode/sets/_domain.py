"""A set that is declared to hold the rows: checks on it, and its extent for the bounds."""

from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxcode._core import FLOAT64_MARGIN, Scalar, in_float64, kernel
from jaxcode._rows import (
    Origin,
    Rows,
    far_origin,
    is_narrowed,
    less,
    map_blocks,
    map_rows,
)
from jaxcode.sets._set import Set, domain_in_columns, structure


def check_domain(domain: object, width: int, *, convex: bool) -> None:
    """Raise unless `domain` is a set that can hold flat rows of this width."""
    if not isinstance(domain, Set):
        raise ValueError(f"domain must be one of jaxcode.sets, such as Box, not {domain!r}")
    if domain.dim != width:
        raise ValueError(f"domain has dim {domain.dim}, but a flattened row has {width} entries")
    if convex and not domain.convex:
        raise ValueError(f"a scheme's domain must be convex, and {domain} is not")


def domain_for(domain: Set, rows: Rows, *, convex: bool) -> Set:
    """The user's domain, checked, and in the order of the rows' columns."""
    check_domain(domain, rows.width, convex=convex)
    return domain_in_columns(domain, rows.columns)


def domain_origin(domain: Set, rows: Rows) -> Origin | None:
    """The middle of a box, where it is too far from 0 for the cast of these rows.

    It depends on the rows' type, and on none of their values.
    """
    if not (structure(domain).is_box and is_narrowed(rows.values)):
        return None
    low, high = (np.broadcast_to(end, (domain.dim,)) for end in structure(domain)[:2])
    return far_origin(np.stack([low, low / 2 + high / 2, high]))


def centred_domain(domain: Set | None, origin: Origin | None) -> Any:
    """The domain of rows less this origin. If there is an origin, it must be a box."""
    if domain is None or origin is None:
        return domain
    low, high = structure(domain)[:2]
    return domain.replace(low=low - origin, high=high - origin)


def require_inside(domain: Set, rows: Rows, *, exact: bool = True) -> None:
    """Raise, naming the first row that lies outside the domain.

    If `exact`, the tolerance is that of the rows less `domain_origin`, and otherwise of their cast.
    """
    origin = domain_origin(domain, rows) if exact else None
    near = centred_domain(domain, origin)

    def contains(part: Rows) -> Bool[Array, " rows"]:
        return map_rows(_contains_chunk, near, [part.values], rows.dtype, domain.dim)

    if not (inside := rows.source.everyones(map_blocks(contains, near, less(rows, origin)))).all():
        bad = int(np.argmin(inside))
        row = rows.take(np.array([bad])).values.ravel()
        raise ValueError(
            f"row {rows.first + bad} of {rows.name} lies outside the domain {domain}: "
            f"{_how_outside(domain, row.astype(rows.dtype if origin is None else float))}"
        )


def _how_outside(domain: Set, row: Float[np.ndarray, " d"]) -> str:
    """What keeps the row out, in the set's own terms."""
    form = structure(domain)
    nearest = np.asarray(np.clip(row, *form[:2]) if form.is_box else domain.project(row), float)
    gaps = row - nearest
    if form.is_box:
        entry = int(np.argmax(np.abs(gaps)))
        digits = 7 if row.itemsize == 4 else 15
        side = "above" if gaps[entry] > 0 else "below"
        return (
            f"its entries run from {row.min()!s} to {row.max()!s}, "
            f"and entry {entry} is {side} {nearest[entry]:.{digits}g}, at {row[entry]!s}"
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
