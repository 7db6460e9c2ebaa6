"""True errors for rows that the cast to float32 changed by about as much as their error."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcode._core import squared_error
from jaxcode._encoding.decode import decode
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.result import Encoding
from jaxcode._rows import (
    UNAVOIDABLE,
    block_rows,
    glimpse,
    is_harmful,
    read,
    repeated,
    variances,
    warn_of_cast,
)
from jaxcode._scheme import affine_parts, is_linear
from jaxcode.decoders import Linear
from jaxcode.losses._loss import column_weights
from jaxcode.solvers._solver import Solution


def remeasure(
    problem: Problem,
    solution: Solution | None,
    errors: Float[Array, " rows"],
    blurred: Bool[np.ndarray, " rows"],
    encode: Callable[[Problem, np.ndarray], Encoding],
) -> tuple[Solution | None, Float[Array, " rows"]]:
    """Encode the blurred rows again, centred first, and measure them as they were given.

    `encode` is given a smaller problem, and the numbers of its rows. A warning names x64 if the
    cast's noise is still a noticeable part of the errors.
    """
    scheme, rows, mask = problem
    mask = repeated(mask, len(rows))
    scales = np.asarray(1.0 if scheme.loss is None else column_weights(scheme.loss), float) ** 0.5
    spread = variances(scales * glimpse(rows, mask))
    inner = scheme
    origin = np.zeros(1)
    if is_linear(scheme):
        weight, bias = affine_parts(scheme)
        inner = scheme.replace(decoder=Linear(weight, 0 * bias))
        origin = np.asarray(bias)

    solution, true = jax.tree.map(np.array, (solution, errors))
    noise = 0.0
    numbers = np.flatnonzero(blurred)
    size = block_rows((max(scheme.width, scheme.codebook.dim),))
    for which in np.array_split(numbers, -(-len(numbers) // size)):
        given: Any = read(rows, which, np.float64)
        weights: Any = None if mask is None else read(mask, which, np.float32)
        given = given if weights is None else np.where(weights > 0, given, 0)
        lost = squared_error(scales * (given - given.astype(np.float32)), weights)
        if lost.mean() <= UNAVOIDABLE * spread.sum():
            continue
        found = encode(Problem(inner, np.float32(given - origin), weights), which)
        decoded = np.asarray(decode(scheme, found)).reshape(given.shape)
        true[which] = squared_error(scales * (given - decoded), weights)
        noise += float(lost.sum()) / len(rows)
        if solution is not None:
            codes = found.codes if found.indices is None else found.indices
            for whole, part in zip(solution, (codes, found.status, found.steps), strict=True):
                whole[which] = part

    if is_harmful(noise, spread):
        warn_of_cast(noise, float(np.nanmean(true)))
    return jax.device_put((solution, true))
