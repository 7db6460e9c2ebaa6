"""True errors for the rows that the cast to float32 moves by about as much as their error.

A scheme that keeps an origin leaves none. They are met by one that keeps none, or far from it.

Such rows are searched again about their own median, and measured as they were given, unless the
change is under 1e-13 of the rows' variance and makes no values equal.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcode._core import squared_error
from jaxcode._encoding.decode import decode_kept
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.result import Encoding, kept_codes, stored_codes
from jaxcode._origin import can_move
from jaxcode._rows import (
    UNAVOIDABLE,
    Rows,
    are_merged,
    block_rows,
    glimpse,
    medians,
    read,
    require_resolved,
    variances,
)
from jaxcode.losses._loss import column_weights
from jaxcode.solvers._solver import Solution


def remeasure(
    problem: Problem,
    solution: Solution | None,
    errors: Float[Array, " rows"],
    near_rounding: Bool[np.ndarray, " rows"],
    encode: Callable[[Problem], Encoding],
) -> tuple[Solution | None, Float[Array, " rows"]]:
    """Encode those rows again about their own origin, and measure them as they were given.

    It raises if the cast still spoils the codes.
    """
    scheme, rows = problem
    scales = np.asarray(1.0 if scheme.loss is None else column_weights(scheme.loss), float) ** 0.5
    spread = variances(scales * glimpse(rows.values, rows.mask))

    def lost(part: Rows) -> float:
        given: Any = read(part.values, slice(None), np.float64)
        with np.errstate(all="ignore"):
            moves = scales * (given - given.astype(np.float32))
        return float(squared_error(moves, part.read_mask(slice(None))).sum())  # type: ignore[arg-type]

    solution, true = jax.tree.map(np.array, (solution, errors))
    noise, merges = 0.0, False
    numbers = np.flatnonzero(near_rounding)
    size = block_rows((max(scheme.width, scheme.codebook.dim),))
    for which in np.array_split(numbers, -(-len(numbers) // size)):
        part = Problem(scheme, rows.carrying(weights=None).take(which))
        few = glimpse(part.rows.values, part.mask)
        if lost(part.rows) <= UNAVOIDABLE * spread.sum() * len(which) and not are_merged(few):
            continue
        found = encode(near := part.less(medians(few) if can_move(scheme) else None))
        merges |= are_merged(glimpse(near.rows.values, near.mask))
        given: Any = read(part.rows.values, slice(None), np.float64)
        decoded = decode_kept(scheme, kept_codes(found), rows.dtype, part.rows.context)
        gaps = given - np.asarray(decoded).reshape(given.shape)
        true[which] = squared_error(scales * gaps, part.rows.read_mask(slice(None)))  # type: ignore[arg-type]
        noise += lost(near.rows) / len(rows)
        if solution is not None:
            parts = stored_codes(found), found.status, found.steps
            for whole, entries in zip(*map(jax.tree.leaves, (solution, parts)), strict=True):
                whole[which] = entries
    require_resolved(noise, float(np.mean(true[np.isfinite(true)])), spread, merges=merges)
    return jax.device_put((solution, true))
