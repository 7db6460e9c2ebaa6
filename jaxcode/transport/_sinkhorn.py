"""`sinkhorn`: its units, its gradient and its plan. The iterations are ott-jax's.

Epsilon's schedule, the costs and the gradient are not, since ott-jax's are wrong under an offset,
at coincident points or at a weight of 0. The iterations barely move a little mass between far
clusters, so the default estimate is checked against the exact distance along the line that the
misplaced mass points to. If that is over 1.2 times the divergence, it becomes the estimate.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxcode._arguments import nonnegative
from jaxcode._core import (
    MOST_NUMBERS,
    Pytree,
    Scalar,
    is_traced,
    is_tracing,
    kernel,
    magnitude,
    norm,
    normalised,
    profile,
    public,
    static,
    static_kernel,
)
from jaxcode._core.display import Tabulated
from jaxcode._rows import as_array
from jaxcode.transport._annealing import Annealing
from jaxcode.transport._clouds import centred_on_host, checked_clouds
from jaxcode.transport._divergence import MOST_ITERATIONS, Problem, Search, advance
from jaxcode.transport._entropic import Targets, softened
from jaxcode.transport._line import solve_line
from jaxcode.transport._problem import PAIRS_PER_CALL, Cloud

_EPSILON = 0.01  # The default's first value.
_SHORT = 1.2  # A divergence this many times under a lower bound has missed something.
_FAR = 1e6  # A point with no mass is brought within this many times the others' extent.


class SinkhornEstimate(Pytree, Tabulated):
    """An estimate of W_p, which is no bound, and the entropic plan behind it.

    Attributes:
        estimate: of W_p itself, not its p-th power.
        converged: whether all three of its plans have under 0.1% of their mass out of place, and
            the default epsilon became as low as it should.
        steps: the iterations that the plan between x and y took.
    """

    estimate: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    _sources: Cloud
    _targets: Targets
    _p: int = static()

    @property
    def plan(self) -> Float[Array, "n m"]:
        """The mass that goes from each x to each y. It is built when asked for, with no gradient.

        Each row sums to its x's mass. Past 2^28 entries it is refused; `apply` has no such limit.
        """
        pairs = self._sources.masses.size * self._targets.potential.shape[-1]
        if pairs > MOST_NUMBERS:
            raise ValueError(f"the plan has {pairs:,} entries, more than 2^28; use apply")
        return self._times(None)

    def apply(self, values: Float[ArrayLike, "m c"]) -> Float[Array, "n c"]:
        """`plan @ values`, in memory that grows with n + m.

        Args:
            values: a row for each point of y. With y itself, a row of the result over its x's mass
                is the mean place to which that x goes.

        Returns:
            A row for each point of x.
        """
        array = as_array(values, "values")
        wanted = self._targets.potential.shape
        if array.shape[:-1] != wanted:
            raise ValueError(f"values must have shape {(*wanted, 'columns')}, not {array.shape}")
        return self._times(array.astype(self.estimate.dtype))

    def _times(self, values: Any) -> Array:
        is_wide = self._targets.points.dtype == np.float64  # As when float32 was too coarse.
        with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
            return _applied(self, values)


@kernel
def _applied(found: SinkhornEstimate, values: Array | None) -> Array:
    if found.estimate.ndim:  # `vmap` or `scan` stacked several.
        return jax.vmap(_applied)(found, values)

    def moved(logs: Array) -> Array:
        _, shares = softened(logs)
        return shares if values is None else shares @ values

    points, masses = found._sources
    product = masses[:, None] * found._targets.over_tiles(moved, points, found._p)
    return product.astype(found.estimate.dtype)


@public
def sinkhorn(
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "m ..."],
    *,
    p: int = 2,
    epsilon: Scalar | None = None,
    x_weights: Float[ArrayLike, " n"] | None = None,
    y_weights: Float[ArrayLike, " m"] | None = None,
) -> SinkhornEstimate:
    """Estimate W_p by the debiased Sinkhorn divergence on ott-jax's iterations, as a training loss.

    The estimate is the p-th root of OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2, where OT is the least
    cost of a plan plus epsilon times its relative entropy. It is raised to the distance between
    the means if it falls below that, since no W_p does. Where the clouds are so near that rounding
    or epsilon hides the divergence, it is the cost of sending each x to its nearest y. For a proved
    bracket, use `wasserstein`.

    It works under `jit`, `vmap` and `grad`, where bad values give NaN. Large clouds are taken in
    tiles, so memory grows with n + m, and each iteration's time with n m.

    Args:
        x, y, p, x_weights, y_weights: as for `wasserstein`.
        epsilon: in units of s^p. s is the points' root mean square distance from their own cloud's
            mean; for p = 1, from the mean of both. Distances under about s epsilon^(1/p) are
            blurred. A lower epsilon takes more iterations, of which there are at most 2,000. By
            default it starts at 0.01, and is halved until it is under a quarter of the divergence,
            or a twentieth for p = 1. Give a number for a smooth loss at a steady cost.

    Returns:
        A `SinkhornEstimate`. Its `estimate` has a gradient in the points and in the weights.

    References:
        Feydy et al. (2019), Interpolating between optimal transport and MMD using Sinkhorn
        divergences.

    >>> found = sinkhorn([[0.0, 0.0], [1.0, 0.0]], [[4.0, 4.0], [3.0, 4.0]])
    >>> round(float(found.estimate), 3), found.plan.round(3).tolist()
    (5.0, [[0.0, 0.5], [0.5, 0.0]])
    """
    points, masses, dtype = checked_clouds(x, y, p, x_weights, y_weights)
    adapts = epsilon is None
    epsilon = nonnegative("epsilon", _EPSILON if epsilon is None else epsilon)
    if not is_traced(epsilon) and epsilon == 0:
        raise ValueError("epsilon must be positive; for exact transport, use wasserstein")
    traced = is_traced((points, masses))
    concrete = not (traced or is_traced(epsilon) or is_tracing())
    stride = max(1, PAIRS_PER_CALL // sum(map(len, points)) ** 2) if concrete else MOST_ITERATIONS

    def solve(inner: np.dtype) -> tuple[SinkhornEstimate, Bool[Array, ""]]:
        # Centring before the cast keeps the digits of float64 and of large integers.
        is_cast = not traced and any(cloud.dtype != inner for cloud in points)
        moved: list[Any] = centred_on_host(points, masses, inner) if is_cast else points
        x, y = (Cloud(u.astype(inner), a.astype(inner)) for u, a in zip(moved, masses, strict=True))
        problem, search = _start(x, y, epsilon, adapts, int(p))
        for most in range(stride, MOST_ITERATIONS + stride, stride):
            search = _advance(problem, search, int(p), np.int32(min(most, MOST_ITERATIONS)))
            if not concrete or jax.device_get(search.is_over):
                break
        return _estimate(x, y, problem, search, int(p), adapts, dtype)

    found, needs_digits = solve(dtype)
    can_widen = concrete and adapts and dtype != np.float64 and profile().has_float64
    if can_widen and jax.device_get(needs_digits):
        with jax.enable_x64(True):
            found, _ = solve(np.dtype(np.float64))
        sources, targets = jax.device_get((found._sources, found._targets))
        return found.replace(_sources=sources, _targets=targets)
    return found


_advance = static_kernel("p")(advance)


@static_kernel("p", light=True)
def _start(x: Cloud, y: Cloud, epsilon: Scalar, adapts: Array, p: int) -> tuple[Problem, Search]:
    # The barrier keeps XLA from folding clouds that the caller's jit closed over.
    x, y = lax.optimization_barrier(lax.stop_gradient((x, y)))
    x, y, spread, shift = _standardised(*_bounded(x, y)[:2], p)
    problem = Problem.of(x, y, p, (norm(shift) / jnp.where(spread > 0, spread, 1)) ** p, adapts)
    return problem, Search.before(problem, lax.stop_gradient(jnp.asarray(epsilon, spread.dtype)))


@static_kernel("p", "adapts", "dtype", light=True)
def _estimate(
    x: Cloud, y: Cloud, problem: Problem, search: Search, p: int, adapts: bool, dtype: np.dtype
) -> tuple[SinkhornEstimate, Bool[Array, ""]]:
    """The result with its gradient, and whether it is rounding that kept epsilon high."""
    x, y, extent = _bounded(*lax.optimization_barrier((x, y)))
    x, y, spread, shift = _standardised(x, y, p)
    between, within_x, within_y = search.plans
    dual = functools.partial(_semi_dual, p=p)
    follower = dual(x, y, between) - (dual(x, x, within_x) + dual(y, y, within_y)) / 2
    value = search.value + (follower - lax.stop_gradient(follower))

    squares = jnp.sum((x.points - y.points[problem.partners]) ** 2, 1)
    is_hidden = ~(search.is_clear & search.is_sharp)
    by_partners = is_hidden & (problem.is_matched | (problem.adapts & ~search.is_clear))
    value = jnp.where(by_partners, x.masses @ (squares if p == 2 else _root(squares)), value)
    is_balanced = search.is_balanced
    if adapts:
        projected = _along_misplaced_mass(x, y, between, p)
        is_short = projected > _SHORT * value
        value = jnp.where(is_short, projected, value)
        is_balanced &= ~(is_short & (projected > problem.shift))
    if p == 2:  # Moving a cloud adds the square of the move to W2^2, and to the divergence too.
        estimate = norm(jnp.append(shift, spread * _root(value)))
    else:
        estimate = jnp.maximum(norm(shift), spread * value)
    valid = jnp.isfinite(search.value + spread + jnp.sum(shift)) & (search.target > 0)
    estimate = (extent * estimate + jnp.where(valid, 0, jnp.nan)).astype(dtype)
    is_blurred = ~(search.is_sharp | problem.is_matched)
    converged = valid & is_balanced & ~is_blurred
    targets = Targets(problem.y.points, between.g, between.epsilon)
    found = SinkhornEstimate(estimate, converged, between.steps, problem.x, targets, p)
    return found, valid & is_blurred & (between.steps < MOST_ITERATIONS)


def _along_misplaced_mass(x: Cloud, y: Cloud, plan: Annealing, p: int) -> Float[Array, ""]:
    """The cost between the clouds' shadows on a line, which is at most the true one.

    Sinkhorn's iterations barely move a little mass that must go far. The line follows that mass.
    """
    (u, _), (v, b) = lax.stop_gradient((x, y))
    balancing = Targets(u, plan.f, plan.epsilon).soft_least(v, p)
    reached = jnp.exp(jnp.minimum((plan.g - balancing) / plan.epsilon, 0))
    axis = normalised(jnp.where(b > 0, reached - b, 0) @ v)[:, None]
    shadows = [cloud._replace(points=cloud.points @ axis) for cloud in (x, y)]
    found = solve_line(shadows[0], shadows[1], p, uniform=False)
    cost = found.plan.masses @ jnp.abs(found.plan.gaps(*shadows)[:, 0]) ** p
    return lax.stop_gradient(found.lower) ** p + (cost - lax.stop_gradient(cost))


def _bounded(x: Cloud, y: Cloud) -> tuple[Cloud, Cloud, Float[Array, ""]]:
    """The clouds about one of their points, so that no square overflows, and their new unit."""
    origin = lax.stop_gradient(x.points[jnp.argmax(x.masses)])[None]
    counted = [jnp.where(own.masses[:, None] > 0, own.points - origin, 0) for own in (x, y)]
    extent = magnitude(jnp.concatenate(counted))

    def scaled(cloud: Cloud) -> Cloud:
        points = (cloud.points - origin) / extent
        tamed = jnp.clip(jnp.nan_to_num(points), -_FAR, _FAR)
        return cloud._replace(points=jnp.where(cloud.masses[:, None] > 0, points, tamed))

    return scaled(x), scaled(y), extent


def _standardised(
    x: Cloud, y: Cloud, p: int
) -> tuple[Cloud, Cloud, Float[Array, ""], Float[Array, " d"]]:
    """The clouds centred and in units of their spread, that spread, and their means' difference.

    All of it is differentiated, since epsilon follows the spread.
    """
    means = [own.masses @ own.points for own in (x, y)]
    centres = means if p == 2 else [(means[0] + means[1]) / 2] * 2
    x, y = (
        own._replace(points=own.points - centre[None])
        for own, centre in zip((x, y), centres, strict=True)
    )
    spread = _root((x.masses @ x.squares + y.masses @ y.squares) / 2)
    unit = jnp.where(spread > 0, spread, 1)
    x, y = (own._replace(points=own.points / unit) for own in (x, y))
    return x, y, spread, means[0] - means[1]


def _semi_dual(x: Cloud, y: Cloud, plan: Annealing, p: int) -> Array:
    """With the best potentials held fixed, this has the gradient of OT(x, y), by Danskin's theorem.

    Unlike ott-jax's own, that gradient is finite at a point with no mass.
    """
    f, g, epsilon = plan.f, plan.g, plan.epsilon
    on_x = Targets(y.points, g, epsilon).soft_least(x.points, p)
    on_y = lax.stop_gradient(Targets(x.points, f, epsilon)).soft_least(
        lax.stop_gradient(y.points), p
    )
    return x.masses @ on_x + y.masses @ on_y


def _root(square: Array) -> Array:
    """The root, or 0 with the derivative 0 where there is none."""
    positive = square > jnp.finfo(square.dtype).tiny
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, square, 1)), 0)
