"""A proof of how near an encoding is to the best, for a linear decoder."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._arguments import nonnegative
from jaxcode._certificates.errors import errors_of_codes
from jaxcode._certificates.inputs import checked_rows
from jaxcode._code_radius import best_code_ratio
from jaxcode._core import (
    LEAST_POSITIVE,
    Bracket,
    epsilon,
    in_float64,
    kernel,
    norm,
    normalised,
    public,
)
from jaxcode._encoding import Encoding, Problem, encode
from jaxcode._rows import Rows, map_rows
from jaxcode._scheme import Scheme, affine_parts, is_linear, require_squared
from jaxcode.solvers._default import default_with_admm


@public
def certify_encoding(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    encoding: Encoding | None = None,
    *,
    tolerance: float = 1e-3,
) -> Bracket:
    """Bracket each row's true least error, for an affine decoder without a domain.

    The lower end is by weak duality: it is the squared distance to a hyperplane that supports the
    decoder's range, normal to a code's residual. If the codebook is not convex, it is at most the
    least error over its convex hull. It runs outside `jit`.

    Args:
        scheme: as for `encode`.
        data: one row per entry of the first axis.
        encoding: the result of `encode` for these rows, whose codes then give `upper`. The ends
            are then moved apart to hold their errors as `encode` and `decode` round them. By
            default the rows are encoded here, in float64 where the tolerance needs it.
        tolerance: the duality gap to reach, as a share of the upper end.

    Returns:
        A `Bracket` with an entry per row, whose ends are float64. Some code has an error of at most
        `upper`, which is the estimate too, and none has one under `lower`. `converged` marks the
        rows whose gap met `tolerance`, with about (8 eps |z|)^2 more for rounding, before the ends
        were moved apart.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Box(1), jc.decoders.Linear([[1.0]]))
    >>> found = jc.certify_encoding(scheme, [[5.0]])
    >>> found.lower.round(6).tolist(), found.upper.round(6).tolist()
    ([16.0], [16.0])
    """
    require_squared(scheme, "certify_encoding")
    scheme, rows = checked_rows(scheme, data, "data")
    tolerance = float(nonnegative("tolerance", tolerance))
    if not is_linear(scheme):
        raise ValueError("a lower bound needs an affine_form, as Linear has, without a domain")
    judged = encoding is not None
    if encoding is None:
        tight = default_with_admm(scheme, tolerance=min(1e-4, tolerance / 2))
        encoding = encode(scheme, rows, solver=tight)
    if not isinstance(encoding, Encoding) or encoding.errors.shape != (len(rows),):
        raise ValueError(f"encoding must be the result of encode for these {len(rows)} rows")
    errors = errors_of_codes(scheme, rows, encoding)
    upper = errors.exact.copy()
    eps = epsilon(rows.dtype)
    scheme, rows = Problem(scheme, rows).centred(np.float64)
    lower, floor = np.zeros((2, len(rows)))
    with in_float64(scheme) as (wide,):
        ratio = best_code_ratio(wide)
    for start, block in rows.source.blocks():
        own = slice(start, start + len(block))
        flat = block.reshape(len(block), -1).astype(float)
        codes = _codes(encoding, own)
        with in_float64(scheme) as (wide,):
            distances = np.linalg.norm(flat - np.asarray(affine_parts(wide)[1]), axis=1)
            radii = np.minimum(float(wide.codebook.max_norm), ratio * (distances + LEAST_POSITIVE))
            sizes = np.linalg.norm(codes, axis=1)
            margin = _rounding(wide, flat, np.maximum(radii, sizes))
            floor[own] = np.sum((8 * eps * flat) ** 2, 1) + (2 * margin) ** 2
            goal = np.sqrt(np.maximum(upper[own] * (1 - tolerance) - floor[own], 0)) + 2 * margin
            goal = np.where(upper[own] > floor[own], goal, -np.inf)
            apart, closer = _solved_closely(wide, flat, codes, radii, goal)
            code_margin = _rounding(wide, flat, np.maximum(sizes, np.linalg.norm(codes, axis=1)))
        lower[own] = np.maximum(apart - margin, 0) ** 2
        least = upper[own] if judged else np.fmin(upper[own], closer)
        upper[own] = (np.sqrt(least) + code_margin) ** 2
    if np.any(lower > upper):
        raise ValueError(
            "the lower bound is above a code's error, so a `support` or an `affine_form` of your "
            "own is wrong; see jaxcode.extend.check_set and check_decoder"
        )
    closed = upper - lower <= tolerance * upper + floor
    if judged:  # The decoder that runs may round the error of a code to either side.
        allowance = np.sqrt(errors.upper) - np.sqrt(errors.exact)
        lower = np.minimum(lower, np.maximum(np.sqrt(errors.exact) - allowance, 0) ** 2)
        upper = np.maximum(upper, errors.upper)
    return Bracket(lower, upper, upper, closed)  # type: ignore[arg-type]


def _codes(encoding: Encoding, which: slice) -> Float[np.ndarray, "rows k"]:
    """Some rows' codes. Those of a finite codebook are built for these rows alone."""
    if encoding.indices is None:
        return np.array(np.asarray(encoding.codes)[which], float)
    return np.array(encoding.replace(indices=encoding.indices[which]).codes, float)


def _rounding(scheme: Scheme, rows: np.ndarray, sizes: np.ndarray) -> Float[np.ndarray, " rows"]:
    """How far float64's rounding can move each row's distance from a code of at most its size."""
    weight, bias = affine_parts(scheme)
    reach = float(norm(bias)) + float(norm(weight.ravel())) * sizes
    return 2 * (sum(weight.shape) + 8) * epsilon(weight) * (np.linalg.norm(rows, axis=1) + reach)


def _solved_closely(
    scheme: Scheme, rows: np.ndarray, codes: np.ndarray, radii: np.ndarray, goal: np.ndarray
) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """The lower bound is exact at the best code, so rows under their goal are solved again.

    Returns:
        Lower bounds on the rows' distances, and the errors of the new codes, or infinity.
    """
    width = max(scheme.width, scheme.codebook.dim)
    apart = np.array(map_rows(_separate, scheme, [rows, codes, radii], np.float64, width))
    errors = np.full(len(rows), np.inf)
    for tolerance in (1e-7, 1e-12) if scheme.codebook.convex else ():
        if not len(short := np.flatnonzero(np.maximum(apart, 0) < goal)):
            break
        tight = default_with_admm(scheme, max_steps=20_000, tolerance=tolerance)
        found = encode(scheme, rows[short], solver=tight, init=codes[short])
        codes[short] = found.codes
        errors[short] = errors_of_codes(scheme, Rows(rows[short]), found).exact
        arrays = [rows[short], codes[short], radii[short]]
        again = map_rows(_separate, scheme, arrays, np.float64, width)
        apart[short] = np.maximum(apart[short], again)
    return apart, errors


@kernel
def _separate(
    scheme: Scheme, count: Array, rows: Array, codes: Array, radii: Array
) -> Float[Array, " rows"]:
    """For a unit vector u and any h in H, |z - f(h)| >= <u, z - bias> - support(weight u).

    H may be scaled down to each row's radius, within which it has a best code.
    """
    weight, bias = affine_parts(scheme)
    residuals = rows - jax.vmap(scheme.row)(codes)
    units = normalised(residuals)
    radii = radii[:, 0]
    scales = jnp.where(radii < scheme.codebook.max_norm, radii / scheme.codebook.max_norm, 1)
    supports = scales * scheme.codebook.support(units @ weight.T)
    return jnp.sum(units * (rows - bias[None]), 1) - supports
