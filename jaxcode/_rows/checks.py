"""Refusals that name the first row at fault."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcode._core import require_concrete
from jaxcode._rows.layout import on_host
from jaxcode._rows.rows import Rows
from jaxcode._rows.source import is_array
from jaxcode._rows.views import rewritten

GAP_HINTS = {  # By the name of the argument.
    "data": "; for missing entries, pca, nmf, dictionary, fit and autodecoder take mask=",
    "held_out": "; for missing entries, pass mask=",
    "context": "; padding, as in a field's points, needs a mask that leaves it out",
}


def require_finite(rows: Rows) -> None:
    """Raise unless every observed entry is finite."""
    require_concrete(f"the function that was given {rows.name}", rows)
    hint = GAP_HINTS.get(rows.name, "") if rows.mask is None else ""
    is_plain = rows.mask is None and rows.source.random_access
    observed = rows if is_plain else rewritten(rows, _observed)
    if (bad := observed.fingerprint[1]) is not None:
        raise not_finite(rows, bad, hint)


def require_finite_context(rows: Rows) -> None:
    """Raise unless every row's context is finite, if rows have one."""
    if rows.context is not None and is_array(rows.context):
        with rows.source.together():
            require_finite(Rows(on_host(rows.context), name="context"))


def _observed(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return values if mask is None else np.where(mask > 0, values, 0)


def not_finite(rows: Rows, row: int, hint: str = "") -> ValueError:
    """The refusal of this row."""
    return ValueError(
        f"row {rows.first + row} of {rows.name} is not finite: NaN, infinite or past "
        f"{rows.dtype}{hint}"
    )


def require_nonnegative(rows: Rows, by: str, most: float = np.inf) -> None:
    """Raise if an observed entry is negative, or is above the most."""
    if rows.matrix is not None and ((entries := rows.matrix.data).clip(0, most) == entries).all():
        return
    with rows.source.together():
        for _, block in rows.blocks():
            outside = block.values < 0
            if most < np.inf:
                outside |= block.values > most
            if block.mask is not None:
                outside &= block.mask > 0
            if outside.any():
                what = "a negative entry" if most == np.inf else f"an entry outside [0, {most}]"
                raise ValueError(
                    f"row {block.first + np.argmax(outside) // rows.width} of {rows.name} has "
                    f"{what}, which {by} cannot take"
                )


def require_each(rows: Rows, holds: Callable[[np.ndarray], Any], complaint: str) -> None:
    """Raise unless a condition on flat rows holds for each."""
    if not (fine := rows.each(holds)).all():
        raise ValueError(f"row {np.argmin(fine)} of {rows.name} {complaint}")
