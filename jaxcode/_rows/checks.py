"""Refusals that name the first row at fault."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcode._core import require_concrete
from jaxcode._rows.rows import Rows
from jaxcode._rows.views import rewritten

GAP_HINTS = {  # By the name of the argument.
    "data": "; for missing entries, pca, nmf, fit and autodecoder take mask=",
    "held_out": "; for missing entries, pass mask=",
}


def require_finite(rows: Rows) -> None:
    """Raise unless every observed entry is finite."""
    require_concrete(f"the function that was given {rows.name}", rows)
    hint = GAP_HINTS.get(rows.name, "") if rows.mask is None else ""
    is_plain = rows.mask is None and rows.source.random_access
    observed = rows if is_plain else rewritten(rows, _observed)
    if (bad := observed.fingerprint[1]) is not None:
        raise not_finite(rows, bad, hint)


def _observed(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return values if mask is None else np.where(mask > 0, values, 0)


def not_finite(rows: Rows, row: int, hint: str = "") -> ValueError:
    """The refusal of this row."""
    return ValueError(
        f"row {rows.first + row} of {rows.name} is not finite: NaN, infinite or past "
        f"{rows.dtype}{hint}"
    )


def require_nonnegative(rows: Rows, by: str) -> None:
    """Raise if an observed entry is negative."""
    if rows.matrix is not None and not (rows.matrix.data < 0).any():
        return
    with rows.source.together():
        for _, block in rows.blocks():
            negative = block.values < 0
            if block.mask is not None:
                negative &= block.mask > 0
            if negative.any():
                raise ValueError(
                    f"row {block.first + np.argmax(negative) // rows.width} of {rows.name} has a "
                    f"negative entry, which {by} cannot take"
                )


def require_each(rows: Rows, holds: Callable[[np.ndarray], Any], complaint: str) -> None:
    """Raise unless a condition on flat rows holds for each."""
    if not (fine := rows.each(holds)).all():
        raise ValueError(f"row {np.argmin(fine)} of {rows.name} {complaint}")
