"""`sinkhorn`: its units, its gradient and its plan. The iterations are ott-jax's."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxcode._arguments import nonnegative
from jaxcode._core import (
    MOST_NUMBERS,
    Pytree,
    Scalar,
    is_traced,
    kernel,
    magnitude,
    norm,
    public,
    static,
    static_kernel,
)
from jaxcode._rows import as_array
from jaxcode.transport._clouds import centred_on_host, checked_clouds
from jaxcode.transport._entropic import Targets, softened
from jaxcode.transport._problem import Cloud

_EPSILON = 0.01
_FAR = 1e6  # A point with no mass is brought within this many times the others' extent.


class SinkhornEstimate(Pytree):
    """An estimate of W_p, which is no bound, and the entropic plan behind it.

    Attributes:
        estimate: of W_p itself, not its p-th power.
        converged: whether all three of its plans have under 0.1% of their mass out of place.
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
        return _applied(self, None)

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
        return _applied(self, array.astype(self.estimate.dtype))


@kernel
def _applied(found: SinkhornEstimate, values: Array | None) -> Array:
    if found.estimate.ndim:  # `vmap` or `scan` stacked several.
        return jax.vmap(_applied)(found, values)

    def moved(logs: Array) -> Array:
        _, shares = softened(logs)
        return shares if values is None else shares @ values

    points, masses = found._sources
    return masses[:, None] * found._targets.over_tiles(moved, points, found._p)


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
    """Estimate W_p by ott-jax's debiased Sinkhorn divergence, as a loss to train with.

    The estimate is the p-th root of OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2, where OT is the least
    cost of a plan plus epsilon times its relative entropy. It is raised to the distance between
    the means if it falls below that, since no W_p does. For a proved bracket, use `wasserstein`.

    It works under `jit`, `vmap` and `grad`, where bad values give NaN. Large clouds are taken in
    tiles, so memory grows with n + m, and each iteration's time with n m.

    Args:
        x, y, p, x_weights, y_weights: as for `wasserstein`.
        epsilon: in units of s^p, and 0.01 by default. s is the points' root mean square distance
            from their own cloud's mean; for p = 1, from the mean of both. A lower epsilon is
            nearer to W_p, and takes more iterations, of which there are at most 2,000. Distances
            under about s epsilon^(1/p) are blurred. So with a far point, or clusters far apart, the
            estimate can be several times too low unless epsilon is lowered.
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
    epsilon = nonnegative("epsilon", _EPSILON if epsilon is None else epsilon)
    if not is_traced(epsilon) and epsilon == 0:
        raise ValueError("epsilon must be positive; for exact transport, use wasserstein")
    # Centring before the cast keeps the digits of float64 and of large integers.
    if any(own.dtype != dtype for own in points) and not is_traced((points, masses)):
        points = centred_on_host(points, masses, dtype)
    clouds = (
        Cloud(*(own.astype(dtype) for own in pair)) for pair in zip(points, masses, strict=True)
    )
    return _estimate(*clouds, epsilon, int(p))


@static_kernel("p")
def _estimate(x: Cloud, y: Cloud, epsilon: Scalar, p: int) -> SinkhornEstimate:
    from jaxcode.transport._ott import divergence  # ott takes seconds to import.

    # The barrier keeps XLA from folding clouds that the caller's jit closed over.
    x, y = lax.optimization_barrier((x, y))
    epsilon = lax.stop_gradient(jnp.asarray(epsilon, x.masses.dtype))
    x, y, extent = _bounded(x, y)
    x, y, spread, shift = _standardised(x, y, p)
    fixed_x, fixed_y = lax.stop_gradient((x, y))
    found = divergence(fixed_x, fixed_y, p, epsilon)

    between, within_x, within_y = found.potentials
    dual = functools.partial(_semi_dual, p=p, epsilon=epsilon)
    follower = dual(x, y, *between) - (dual(x, x, *within_x) + dual(y, y, *within_y)) / 2
    value = found.value + (follower - lax.stop_gradient(follower))
    if p == 2:  # Moving a cloud adds the square of the move to W2^2, and to the divergence too.
        estimate = norm(jnp.append(shift, spread * _root(value)))
    else:
        estimate = jnp.maximum(norm(shift), spread * value)
    valid = jnp.isfinite(found.value + spread + jnp.sum(shift)) & (epsilon > 0)
    estimate = extent * estimate + jnp.where(valid, 0, jnp.nan)
    targets = Targets(fixed_y.points, between[1], epsilon)
    return SinkhornEstimate(estimate, found.converged & valid, found.steps, fixed_x, targets, p)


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


def _semi_dual(x: Cloud, y: Cloud, f: Array, g: Array, p: int, epsilon: Array) -> Array:
    """With the best potentials held fixed, this has the gradient of OT(x, y), by Danskin's theorem.

    Unlike ott-jax's own, that gradient is finite at a point with no mass.
    """
    on_x = Targets(y.points, g, epsilon).soft_least(x.points, p)
    on_y = lax.stop_gradient(Targets(x.points, f, epsilon)).soft_least(
        lax.stop_gradient(y.points), p
    )
    return x.masses @ on_x + y.masses @ on_y


def _root(square: Array) -> Array:
    """The root, or 0 with the derivative 0 where there is none."""
    positive = square > jnp.finfo(square.dtype).tiny
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, square, 1)), 0)
