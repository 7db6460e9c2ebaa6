"""The simplex and the l1 ball, which share a projection."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcode._arguments import whole
from jaxcode._core import Scalar, divide, epsilon, norm, profile, repeat_while, static
from jaxcode._covering import maurey, volumetric
from jaxcode.sets._balls import Centred
from jaxcode.sets._set import Points, Set
from jaxcode.sets._structure import Structure

# A point whose sum is this near the limit is a member. Projecting it would not always show that,
# since the roundings of many tiny entries add up.
_SUM_ROUNDINGS = 16
_FEW_ENTRIES = 64  # An accelerator compares all pairs of so many, which needs no loop.


def threshold_step(
    x: Float[Array, "*batch k"], level: Float[Array, "*batch 1"], total: Scalar
) -> Float[Array, "*batch 1"]:
    """A Newton step from any level towards the one at which max(x - level, 0) sums to `total`."""
    # One reduction takes both sums, so neither array of terms is ever stored.
    terms = (jnp.maximum(x - level, 0), (x > level).astype(x.dtype))
    zero = jnp.zeros((), x.dtype)
    above, count = lax.reduce(
        terms, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (x.ndim - 1,)
    )
    return level + ((above - total) / jnp.maximum(count, 1))[..., None]


def _level(x: Float[Array, "*batch k"]) -> Float[Array, "*batch 1"]:
    """The level at which max(x - level, 0) sums to 1, for entries of which the largest is 0."""
    if not profile().serial_steps and x.shape[-1] <= _FEW_ENTRIES:
        # Any group of the largest entries gives a lower level, unless it is the right group.
        counted = x[..., None, :] >= x[..., None]
        sums = jnp.sum(jnp.where(counted, x[..., None, :], 0), -1)
        return jnp.max((sums - 1) / jnp.sum(counted, -1, x.dtype), -1, keepdims=True)

    # The sum is convex and piecewise linear in the level, so from below Newton's method rises
    # to the root, dropping at least one entry with each step.
    def rise(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, level, _ = state
        higher = jnp.maximum(level, threshold_step(x, level, 1.0))
        return step + 1, higher, jnp.any(higher > level + epsilon(level) / 4)

    start = jnp.int32(0), jnp.full_like(x[..., :1], -1), jnp.bool_(True)
    return repeat_while(lambda state: state[2] & (state[0] <= x.shape[-1]), rise, start)[1]


def _onto_simplex(x: Float[Array, "*batch k"], total: Scalar) -> Float[Array, "*batch k"]:
    """Project onto {h >= 0 : sum h = total} without sorting, which is slow on every device."""
    # Entries more than `total` below the largest end at 0, so this loses nothing to an offset.
    x = x - jnp.max(lax.stop_gradient(x), -1, keepdims=True)
    x = jnp.maximum(x / jnp.where(total > 0, total, 1), -2)
    # One more step, from the level as origin, gives the last digits and the derivative.
    x = x - _level(lax.stop_gradient(x))
    count = jnp.sum((x > 0).astype(x.dtype), -1, keepdims=True)
    shares = x - (jnp.sum(jnp.maximum(x, 0), -1, keepdims=True) - 1) / jnp.maximum(count, 1)
    shares = jnp.where((x <= 0) | (shares < 0), 0, shares)
    return shares / jnp.sum(shares, -1, keepdims=True) * total


class Vertices(Set):
    """A set whose extreme points are the unit vectors."""

    dim: int = static()

    def __post_init__(self) -> None:
        self._set(dim=whole("dim", self.dim))

    @property
    def max_norm(self) -> Scalar:
        return 1.0

    @property
    def diameter(self) -> Scalar:
        return math.sqrt(2) if self.dim > 1 else 0.0

    def _middle(self) -> Float[Array, " dim"]:
        return jnp.full(self.dim, 1 / self.dim)

    def support(self, v: Points) -> Float[Array, " *batch"]:
        return jnp.max(v, -1)

    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        return norm(x - jax.nn.one_hot(jnp.argmin(x, -1), self.dim, dtype=x.dtype))


class Simplex(Vertices):
    """{h : h >= 0, sum h = 1}: the codebook of archetypal analysis.

    >>> Simplex(3).project([1000.5, 1000.0, 0.0]).tolist()
    [0.75, 0.25, 0.0]
    """

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        return _onto_simplex(x, 1.0)

    @property
    def convex(self) -> bool:
        return True

    def _contains(self, x: Points) -> Bool[Array, " *batch"]:
        summed = jnp.abs(jnp.sum(x, -1) - 1) <= _SUM_ROUNDINGS * epsilon(x)
        return (summed & jnp.all(x >= 0, -1)) | super()._contains(x)

    def _structure(self) -> Structure:
        return Structure(low=0, total=1.0)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return _uniform_simplex(key, n, self.dim)

    def log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        # The simplex lies within 1 of its centre, in a plane of dim - 1 dimensions.
        bound = jnp.minimum(volumetric(self.dim - 1, 1.0, eps), maurey(self.dim, 1.0, eps))
        return jnp.where(eps >= 1, 0, bound)


class L1Ball(Centred):
    """{h : sum |h| <= radius}: the codebook of sparse coding."""

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        inside = jnp.sum(jnp.abs(x), -1, keepdims=True) <= self.radius
        return jnp.where(inside, x, jnp.sign(x) * _onto_simplex(jnp.abs(x), self.radius))

    def _contains(self, x: Points) -> Bool[Array, " *batch"]:
        limit = self.radius * (1 + _SUM_ROUNDINGS * epsilon(x))
        return (jnp.sum(jnp.abs(x), -1) <= limit) | super()._contains(x)

    def _structure(self) -> Structure:
        return Structure(l1_radius=self.radius)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        size_key, sign_key = jax.random.split(key)
        sizes = _uniform_simplex(size_key, n, self.dim + 1)[:, 1:]
        return self.radius * sizes * jax.random.rademacher(sign_key, sizes.shape, sizes.dtype)

    def support(self, v: Points) -> Float[Array, " *batch"]:
        return self.radius * jnp.max(jnp.abs(v), -1)

    def log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        return jnp.minimum(super().log_covering(eps), maurey(2 * self.dim, self.radius, eps))


def _uniform_simplex(key: PRNGKeyArray, n: int, dim: int) -> Float[Array, "n dim"]:
    gaps = jax.random.exponential(key, (n, dim)) + 1e-30
    return divide(gaps, jnp.sum(gaps, 1, keepdims=True))
