"""`wasserstein`: its arguments, its units and its gradient."""

import functools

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
from jaxcode.transport._problem import Cloud, Plan, in_parts, product_rounding
from jaxcode.transport._refinement import refine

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
    uniform = x_weights is y_weights is None
    concrete = not traced and not is_tracing()

    def solve(inner: np.dtype, centred: bool) -> tuple[Bracket, Bool[Array, ""]]:
        moved = centred_on_host(points, masses, inner) if centred else points
        arrays = [array.astype(inner, copy=False) for array in (*moved, *masses)]
        return _bracket(*arrays, centred, is_traced(masses), tolerance, max_steps, int(p), uniform)

    if concrete and points[0].shape[1] == 1:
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


@static_kernel("summed", "p", "uniform")
def _bracket(
    x: Float[Array, "n d"],
    y: Float[Array, "m d"],
    a: Float[Array, " n"],
    b: Float[Array, " m"],
    centred: Array,
    summed: bool,
    tolerance: Array,
    max_steps: Array,
    p: int,
    uniform: bool,
) -> tuple[Bracket, Bool[Array, ""]]:
    """The bracket, and whether it is rounding that keeps it from being narrow."""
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
    if x.shape[1] == 1:
        found = solve_line(*clouds, p, uniform)
    else:
        found = refine(*clouds, p, slack, tolerance.astype(a.dtype), max_steps)

    unit = jnp.where(
        largest == 0, 0, jnp.where(jnp.isfinite(largest + a.sum() + b.sum()), unit, jnp.nan)
    )
    lower = unit * found.lower * (1 - epsilon(a))
    upper = unit * found.upper * (1 + epsilon(a))
    vanishes = (lower == 0) & found.vanishes
    value = jnp.where(vanishes, 0, jnp.clip(unit * found.estimate, lower, upper))
    estimate = _following(p, value, x, y, clouds, found.plan)
    narrow = upper - lower <= tolerance * upper
    margin = product_rounding(x) * sum(cloud.masses @ cloud.squares for cloud in clouds)
    blamed = margin >= _BLAMED_SHARE * (found.upper**2 - found.lower**2)
    # Points too small for the type seem to coincide: a CPU flushes them to 0, a GPU their squares.
    needs_digits = (~narrow & blamed) | (largest < jnp.finfo(a.dtype).tiny)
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
