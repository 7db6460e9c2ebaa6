"""Checks on a set that is declared to hold the rows."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import kernel
from jaxcode._rows import (
    Rows,
    all_entries,
    map_rows,
    read,
    working_type,
)
from jaxcode.sets._box import Box
from jaxcode.sets._set import Set
from jaxcode.sets._simplex import L1Ball, Simplex


def check_domain(domain: Any, width: int, *, convex: bool) -> None:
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
    if isinstance(domain, Box):
        entry = int(np.argmax(np.abs(gaps)))
        side = "above" if gaps[entry] > 0 else "below"
        return (
            f"its entries run from {row.min()!s} to {row.max()!s}, "
            f"and entry {entry} is {side} {nearest[entry]:.7g}"
        )
    order, name = (1, "l1 norm") if isinstance(domain, L1Ball | Simplex) else (2, "norm")
    return (
        f"its {name} is {np.linalg.norm(row.astype(np.float64), order):.7g}, its least entry is "
        f"{row.min()!s}, and its distance from the domain is {np.linalg.norm(gaps):.3g}"
    )


@kernel
def _contains_chunk(domain: Set, count: Array, rows: Float[Array, "rows d"]) -> Array:
    return domain.contains(rows)
