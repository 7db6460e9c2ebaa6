"""A proof of how near an encoding is to the best, for a linear decoder."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._arguments import nonnegative
from jaxcode._bracket import Bracket
from jaxcode._certificates.errors import true_errors
from jaxcode._certificates.inputs import checked_rows
from jaxcode._encoding.admm import ADMM
from jaxcode._encoding.choice import default
from jaxcode._encoding.encode import encode
from jaxcode._encoding.reduction import affine_parts, is_linear
from jaxcode._encoding.result import Encoding
from jaxcode._numerics import divide, epsilon, in_float64, kernel, norm
from jaxcode._rows import blocks, map_rows, working_type
from jaxcode._scheme import Scheme


def certify_encoding(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    encoding: Encoding | None = None,
    *,
    tolerance: float = 1e-3,
) -> Bracket:
    """Bracket each row's true least error, for a `Linear` decoder without a domain.

    Some code has the error `upper`, and none has an error under `lower`. Both are float64 arrays
    with an entry per row. `converged` marks the rows where they are within `tolerance` of each
    other, or within (8 eps |z|)^2. If the codebook is not convex, `lower` is at most the least
    error over its convex hull. It runs outside `jit`.

    Args:
        encoding: the result of `encode` for these rows, whose codes then give `upper`. By default
            the rows are encoded here, in float64 where the tolerance needs it.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Box(1), jc.decoders.Linear([[1.0]]))
    >>> found = jc.certify_encoding(scheme, [[5.0]])
    >>> found.lower.round(6).tolist(), found.upper.round(6).tolist()
    ([16.0], [16.0])
    """
    rows, _ = checked_rows(scheme, data, "data", 0.5)
    tolerance, solver = float(nonnegative("tolerance", tolerance)), default(scheme)
    if not is_linear(scheme):
        raise ValueError("a lower bound needs a Linear decoder and a scheme without a domain")
    judged = encoding is not None
    if encoding is None:
        tight = ADMM(tolerance=min(1e-4, tolerance / 2)) if isinstance(solver, ADMM) else solver
        encoding = encode(scheme, rows, solver=tight)
    if not isinstance(encoding, Encoding) or encoding.errors.shape != (len(rows),):
        raise ValueError(f"encoding must be the result of encode for these {len(rows)} rows")
    upper, eps = true_errors(scheme, rows, encoding) * (1 + 1e-12), epsilon(working_type(rows))
    lower, floor = np.zeros((2, len(rows)))
    for start, block in blocks(rows):
        own, flat = slice(start, start + len(block)), block.reshape(len(block), -1).astype(float)
        part = (
            encoding
            if encoding.indices is None
            else encoding.replace(indices=encoding.indices[own])
        )
        codes = np.array(np.asarray(part.codes)[own] if part is encoding else part.codes, float)
        floor[own] = np.sum((8 * eps * flat) ** 2, 1)
        with in_float64(scheme) as (wide,):
            goal = upper[own] * (1 - tolerance) - floor[own]
            lower[own], closer = _solved_closely(wide, flat, codes, goal)
        if not judged:
            upper[own] = np.minimum(upper[own], closer)
    return Bracket(lower, upper, upper, upper - lower <= tolerance * upper + floor)  # type: ignore[arg-type]


def _solved_closely(
    scheme: Scheme, rows: np.ndarray, codes: np.ndarray, goal: np.ndarray
) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """The lower bound is exact at the best code, so rows under their goal are solved again.

    Returns:
        The lower bounds, and the errors of the new codes, or infinity.
    """
    solver, width = default(scheme), max(scheme._width, scheme.codebook.dim)
    lower = np.array(map_rows(_separate, scheme, [rows, codes], np.float64, width))
    upper = np.full(len(rows), np.inf)
    for tolerance in (1e-7, 1e-12) if scheme.codebook.convex else ():
        if not len(short := np.flatnonzero(lower < goal)):
            break
        tight = ADMM(20_000, tolerance) if isinstance(solver, ADMM) else solver
        found = encode(scheme, rows[short], solver=tight, init=codes[short])
        codes[short], upper[short] = found.codes, true_errors(scheme, rows[short], found)
        again = map_rows(_separate, scheme, [rows[short], codes[short]], np.float64, width)
        lower[short] = np.maximum(lower[short], again)
    return lower, np.maximum(upper * (1 + 1e-12), lower)


@kernel
def _separate(scheme: Scheme, count: Array, rows: Array, codes: Array) -> Float[Array, " rows"]:
    """For a unit vector u and any h in H, |z - f(h)| >= <u, z - bias> - support(weight u)."""
    (weight, bias), codebook = affine_parts(scheme), scheme.codebook
    residuals = rows - jax.vmap(scheme._row)(codes)
    units = divide(residuals, norm(residuals)[:, None])
    apart = jnp.sum(units * (rows - bias[None]), 1) - codebook._support(units @ weight.T)
    size = norm(rows) + norm(bias) + norm(weight.ravel()) * codebook.max_norm
    return jnp.maximum(apart - 2 * (sum(weight.shape) + 8) * epsilon(rows) * size, 0) ** 2
