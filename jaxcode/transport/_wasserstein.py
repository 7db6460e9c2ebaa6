"""`wasserstein`: its arguments, its units and its gradient."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxcode._arguments import nonnegative, step_limit, whole
from jaxcode._core import (
    Bracket,
    Scalar,
    add_at,
    binary_magnitude,
    divide,
    epsilon,
    in_float64,
    is_traced,
    is_tracing,
    namespace,
    norm,
    pairwise_sum,
    profile,
    public,
    rounded_outwards,
    static_kernel,
)
from jaxcode._rows import Data
from jaxcode.transport._clouds import centred_on_host, checked_clouds
from jaxcode.transport._line import solve_line
from jaxcode.transport._problem import PAIRS_PER_CALL, Cloud, Plan, in_parts, product_rounding, root
from jaxcode.transport._refinement import Setting, State, begin, outcome, refine

_FLOAT64 = np.dtype(np.float64)
# Rounding is blamed for a bracket once its margin on the squares is this share of their width.
_BLAMED_SHARE = 0.02


@public
def wasserstein(
    x: Data,
    y: Data,
    *,
    p: int = 2,
    x_weights: Float[ArrayLike, " n"] | None = None,
    y_weights: Float[ArrayLike, " m"] | None = None,
    tolerance: Scalar = 0.01,
    max_steps: int = 60,
) -> Bracket:
    """Bracket the Wasserstein distance W_p between two weighted clouds of points.

    Sinkhorn's algorithm runs on a sparse set of pairs, which each pass over all pairs renews. On an
    accelerator, it starts from ott-jax's iterations over all pairs. Its potentials, made feasible,
    give the lower end by Kantorovich duality. Its plan, rounded to a coupling, gives the upper: as
    in Altschuler, Weed and Rigollet it is shrunk under the marginals, but the missing mass is then
    paired off between nearby points.

    Memory grows with n + m, and time with n m. Points on a line are solved exactly, by sorting. If
    float32's rounding keeps the bracket wide, as a far point that the clouds share does, the search
    is repeated in float64. It works under `jit`, `vmap` and `grad`, where bad values give NaN and
    nothing is repeated.

    Args:
        x, y: one point per entry of the first axis.
        p: 1 or 2.
        x_weights, y_weights: a mass per point. Each cloud's masses are scaled to sum to 1.
        tolerance: the width to reach, as a share of the upper end.
        max_steps: the most passes over all pairs in a search.

    Returns:
        A `Bracket` on W_p itself, not its p-th power, which holds however early the search stops.
        It is `converged` if it met the tolerance, or if the distance cannot be told from 0.
        `estimate` has a gradient in the points, which holds the plan fixed.

    References:
        - Cuturi (2013), Sinkhorn distances.
        - Altschuler, Weed and Rigollet (2017), Near-linear time approximation algorithms for
          optimal transport.

    >>> round(float(wasserstein([[0.0, 0.0]], [[3.0, 4.0]]).estimate), 3)
    5.0
    """
    points, masses, dtype = checked_clouds(x, y, p, x_weights, y_weights)
    tolerance = nonnegative("tolerance", tolerance)
    max_steps = step_limit(max_steps if is_traced(max_steps) else whole("max_steps", max_steps))
    traced = is_traced((points, masses, tolerance, max_steps))
    concrete = not traced and not is_tracing()
    uniform = x_weights is y_weights is None
    is_line = points[0].shape[1] == 1

    def solve(inner: np.dtype, centred: bool) -> tuple[Bracket, Bool[Array, ""]]:
        moved = centred_on_host(points, masses, inner) if centred else points
        x, y = (cloud.astype(inner, copy=False) for cloud in moved)
        a, b, added = _cast_masses(masses, inner)
        if concrete and not is_line:  # A line's equal masses add up without rounding.
            x, y, a, b = map(_padded, (x, y, a, b))
        scaled, search = _begin(x, y, a, b, centred, tolerance, is_traced(masses), int(p))
        if search is not None:
            setting, state = search
            stride = max(1, PAIRS_PER_CALL // (len(x) * len(y)))
            for end in range(stride, int(max_steps) + stride, stride) if concrete else [0]:
                most = np.int32(min(end, max_steps)) if concrete else max_steps
                state, is_over = _refine(setting, state, int(p), most)
                if concrete and jax.device_get(is_over):
                    break
            search = setting, state
        return _bracket(x, y, scaled, search, added, tolerance, int(p), uniform)

    if concrete and is_line:
        with in_float64():  # On a line, the rounding of the running totals is all of the width.
            return _narrowed(jax.device_get(solve(_FLOAT64, True)[0]), dtype)

    # Centring before the cast keeps the digits of float64 and of large integers.
    is_cast = any(cloud.dtype != dtype for cloud in points)
    centred = not traced and (is_cast or profile().shares_host_memory)
    bracket, needs_digits = solve(dtype, centred)
    can_widen = concrete and dtype != _FLOAT64 and profile().has_float64
    if can_widen and jax.device_get(needs_digits):
        with jax.enable_x64(True):
            return _narrowed(jax.device_get(solve(_FLOAT64, True)[0]), dtype)
    return bracket


def _narrowed(found: Bracket, dtype: np.dtype) -> Bracket:
    """A float64 bracket in the working type. One that the type cannot hold has not converged."""
    limits = np.finfo(dtype)
    held = found.upper == 0 or float(limits.tiny) <= found.upper <= float(limits.max)
    converged = found.converged and held
    return rounded_outwards(found.lower, found.upper, found.estimate, converged, dtype)


def _padded(array: Any) -> Any:
    """With zeros up to a power of 2, so that nearby numbers of points share their kernels."""
    extra = 2 ** (len(array) - 1).bit_length() - len(array)
    return namespace(array).pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1))


def _cast_masses(masses: list[Any], dtype: np.dtype) -> tuple[Any, Any, Any]:
    """Both clouds' masses, with any that the type would lose raised; and how much that adds."""
    least, added, cast = np.finfo(dtype).tiny, 0, []
    for shares in masses:
        if not is_traced(shares):
            is_faint = (np.asarray(shares) > 0) & (np.asarray(shares) < least)
            shares, added = np.where(is_faint, least, shares), added + is_faint.sum()
        cast.append(shares.astype(dtype))
    return cast[0], cast[1], dtype.type(added * least)


class _Scaled(NamedTuple):
    """Centred clouds in a unit near `largest`, which was their largest entry."""

    x: Cloud
    y: Cloud
    largest: Float[Array, ""]


@static_kernel("summed", "p", light=True)
def _begin(
    x: Float[Array, "n d"],
    y: Float[Array, "m d"],
    a: Float[Array, " n"],
    b: Float[Array, " m"],
    centred: Array,
    tolerance: Array,
    summed: bool,
    p: int,
) -> tuple[_Scaled, tuple[Setting, State] | None]:
    """The clouds, and the start of their search. A line needs none."""
    # The barrier keeps XLA from folding clouds that the caller's jit closed over.
    u, v, a, b, tolerance = lax.optimization_barrier(lax.stop_gradient((x, y, a, b, tolerance)))
    slack = jnp.asarray(epsilon(a), a.dtype)
    if summed:  # Traced masses were normalised in the working type, in an order that XLA chose.
        a, b = a / pairwise_sum(a), b / pairwise_sum(b)
        slack *= 3 + max(len(a), len(b)).bit_length() / 2
    u, v = jnp.where(a[:, None] == 0, 0, u), jnp.where(b[:, None] == 0, 0, v)
    centre = jnp.where(centred, 0, a @ u / 2 + b @ v / 2)[None]
    u, v = jnp.where(a[:, None] == 0, 0, u - centre), jnp.where(b[:, None] == 0, 0, v - centre)
    # A power of 2 scales the points without rounding them.
    largest = jnp.maximum(jnp.max(jnp.abs(u)), jnp.max(jnp.abs(v)))
    unit = binary_magnitude(largest)
    clouds = Cloud(u / unit, a), Cloud(v / unit, b)
    search = None if x.shape[1] == 1 else begin(*clouds, p, slack, tolerance.astype(a.dtype))
    return _Scaled(*clouds, largest), search


_refine = static_kernel("p")(refine)


@static_kernel("p", "uniform", light=True)
def _bracket(
    x: Float[Array, "n d"],
    y: Float[Array, "m d"],
    scaled: _Scaled,
    search: tuple[Setting, State] | None,
    added: Float[Array, ""],
    tolerance: Array,
    p: int,
    uniform: bool,
) -> tuple[Bracket, Bool[Array, ""]]:
    """The bracket, and whether it is rounding that keeps it from being narrow."""
    clouds, largest = (scaled.x, scaled.y), scaled.largest
    a, b = scaled.x.masses, scaled.y.masses
    found = solve_line(*clouds, p, uniform) if search is None else outcome(*search, p)
    # Mass that was added travels at most the clouds' diameter, on the way there or back.
    diameter = 2 * jnp.sqrt(jnp.maximum(scaled.x.squares.max(), scaled.y.squares.max()))
    doubt = 2 * root(added, p) * diameter

    unit = binary_magnitude(largest)
    unit = jnp.where(
        largest == 0, 0, jnp.where(jnp.isfinite(largest + a.sum() + b.sum()), unit, jnp.nan)
    )
    lower = unit * jnp.maximum(found.lower - doubt, 0) * (1 - epsilon(a))
    upper = unit * (found.upper + doubt) * (1 + epsilon(a))
    vanishes = (lower == 0) & found.vanishes & (added == 0)
    value = jnp.where(vanishes, 0, jnp.clip(unit * found.estimate, lower, upper))
    estimate = _following(p, value, x, y, clouds, found.plan)
    narrow = upper - lower <= tolerance * upper
    margin = product_rounding(x) * sum(cloud.masses @ cloud.squares for cloud in clouds)
    blamed = margin >= _BLAMED_SHARE * (found.upper**2 - found.lower**2)
    # Points too small for the type seem to coincide: a CPU flushes them to 0, a GPU their squares.
    needs_digits = (~narrow & (blamed | (added > 0))) | (largest < jnp.finfo(a.dtype).tiny)
    return Bracket(lower, upper, estimate, narrow | vanishes), needs_digits


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _following(
    p: int, value: Array, x: Array, y: Array, clouds: tuple[Cloud, Cloud], plan: Plan
) -> Array:
    """`value`, with the derivative that the plan's own W_p has in x and y."""
    return value


@_following.defjvp
def _following_jvp(p: int, primals: PyTree[Array], tangents: PyTree[Array]) -> tuple[Array, Array]:
    value, _, _, (x, y), plan = primals

    def pull(sums: tuple[Array, Array, Array], part: Plan) -> tuple[PyTree[Array], None]:
        on_x, on_y, cost = sums
        gaps = part.gaps(x, y)
        forces = part.masses[:, None] * (gaps if p == 2 else divide(gaps, norm(gaps)[:, None]))
        on_x = add_at(on_x, part.sources, forces)
        on_y = add_at(on_y, part.targets, -forces)
        return (on_x, on_y, cost + jnp.sum(forces * gaps)), None

    start = jnp.zeros_like(x.points), jnp.zeros_like(y.points), jnp.zeros_like(value)
    on_x, on_y, cost = lax.scan(pull, start, in_parts(plan, x.points.shape[1]))[0]
    factor = divide(1, jnp.sqrt(cost)) if p == 2 else 1
    return value, factor * (jnp.sum(on_x * tangents[1]) + jnp.sum(on_y * tangents[2]))
