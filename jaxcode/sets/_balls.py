"""The Euclidean ball, its sphere, and its nonnegative and sparse parts."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._arguments import nonnegative, whole
from jaxcode._core import Scalar, magnitude, norm, static, where, widen
from jaxcode._covering import volumetric
from jaxcode.sets._set import Points, Set
from jaxcode.sets._structure import Structure


def shrink(x: Float[Array, "*batch k"], radius: Scalar) -> Float[Array, "*batch k"]:
    """Project onto the ball. The derivative is the identity inside it, at 0 too."""
    tiny = jnp.finfo(x.dtype).tiny
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), -1, keepdims=True)
    unit = lax.clamp(
        tiny, largest, tiny.dtype.type(0.5 / tiny)
    )  # As in `magnitude`, but with no case for 0.
    squared = jnp.sum((x / unit) ** 2, -1, keepdims=True)
    outside = lax.stop_gradient(squared) > (radius / unit) ** 2
    return where(outside, x / unit * (lax.rsqrt(where(outside, squared, 1)) * radius), x)


def _uniform_ball(key: PRNGKeyArray, n: int, dim: int) -> Float[Array, "n dim"]:
    # Dropping two coordinates of a uniform point on a sphere leaves a uniform point in the ball.
    normal = jax.random.normal(key, (n, dim + 2))
    return normal[:, :dim] / jnp.linalg.norm(normal, axis=1, keepdims=True)


class Centred(Set):
    """A set that reaches exactly `radius` from the origin; by default, in opposite directions."""

    dim: int = static()
    radius: Scalar = 1.0

    def __post_init__(self) -> None:
        self._set(dim=whole("dim", self.dim), radius=nonnegative("radius", self.radius))

    @property
    def convex(self) -> bool:
        return True

    @property
    def max_norm(self) -> Scalar:
        return self.radius

    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        # Every extreme point h has norm `radius`, so |x - h|^2 = |x|^2 + radius^2 + 2 <-x, h>.
        unit = magnitude(jnp.maximum(jnp.abs(x), self.radius), -1)
        x = x / unit
        unit = unit[..., 0]
        squared = jnp.sum(x**2, -1) + (self.radius / unit) ** 2 + 2 * self.support(-x) / unit
        return unit * jnp.sqrt(squared)

    def log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        return jnp.where(eps >= self.radius, 0, volumetric(self.dim, self.radius, eps))


class Ball(Centred):
    """{h : |h| <= radius}.

    >>> Ball(2, radius=5).project([0.0, 8.0]).tolist()
    [0.0, 5.0]
    """

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        return shrink(x, self.radius)

    def _structure(self) -> Structure:
        return Structure(radius=self.radius)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return self.radius * _uniform_ball(key, n, self.dim)

    def support(self, v: Points) -> Float[Array, " *batch"]:
        return self.radius * norm(v)

    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        return norm(x) + self.radius


class Sphere(Centred):
    """{h : |h| = radius}. The origin projects onto the first axis."""

    @property
    def convex(self) -> bool:
        return False

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        axis = jnp.broadcast_to(jax.nn.one_hot(0, self.dim, dtype=x.dtype), x.shape)
        # A CPU reads subnormal numbers as 0, and a GPU does not.
        is_zero = jnp.all(jnp.abs(x) < jnp.finfo(x.dtype).tiny, -1, keepdims=True)
        x = jnp.where(is_zero, axis, x / magnitude(x, -1))
        return x * lax.rsqrt(jnp.sum(x**2, -1, keepdims=True)) * self.radius

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return self.project(jax.random.normal(key, (n, self.dim)))

    def support(self, v: Points) -> Float[Array, " *batch"]:
        return self.radius * norm(v)

    log_covering = Set.log_covering


class NonnegativeBall(Centred):
    """{h : h >= 0, |h| <= radius}: the codebook of NMF."""

    @property
    def diameter(self) -> Scalar:
        return self.radius * math.sqrt(min(self.dim, 2))

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        return shrink(jnp.where(x < 0, 0, x), self.radius)

    def _structure(self) -> Structure:
        return Structure(low=0, radius=self.radius)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return self.radius * jnp.abs(_uniform_ball(key, n, self.dim))

    def support(self, v: Points) -> Float[Array, " *batch"]:
        return self.radius * norm(jnp.maximum(v, 0))

    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        return _farthest_nonnegative(self, x)


def _farthest_nonnegative(ball: Centred, x: Points) -> Float[Array, " *batch"]:
    # If x has a negative entry, the farthest member points along -x's positive part.
    # Otherwise it is the origin or lies on the axis of x's least entry.
    axis = jax.nn.one_hot(jnp.argmin(x, -1), ball.dim, dtype=x.dtype)
    on_axis = jnp.maximum(norm(x), norm(x - ball.radius * axis))
    return jnp.where(jnp.any(x < 0, -1), Centred.farthest(ball, x), on_axis)


class SparseBall(Centred):
    """{h : at most `nonzeros` entries of h are not 0, |h| <= radius}, and h >= 0 if `nonnegative`.

    >>> SparseBall(4, 2, radius=10).project([1.0, -3.0, 2.0, 0.5]).tolist()
    [0.0, -3.0, 2.0, 0.0]
    >>> SparseBall(4, 2, radius=10, nonnegative=True).project([1.0, -3.0, 2.0, 0.5]).tolist()
    [1.0, 0.0, 2.0, 0.0]
    """

    nonzeros: int = static(default=1)
    nonnegative: bool = static(default=False)

    def __init__(
        self, dim: int, nonzeros: int, radius: Scalar = 1.0, *, nonnegative: bool = False
    ) -> None:
        self._set(dim=dim, nonzeros=nonzeros, radius=radius, nonnegative=nonnegative)
        self.__post_init__()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(nonzeros=whole("nonzeros", self.nonzeros))
        if not isinstance(self.nonnegative, bool | np.bool_):
            raise ValueError(f"nonnegative must be True or False, not {self.nonnegative!r}")
        self._set(nonnegative=bool(self.nonnegative))
        if self.nonzeros > self.dim:
            raise ValueError(f"nonzeros must be at most dim = {self.dim}, not {self.nonzeros}")

    @property
    def convex(self) -> bool:
        return self.nonzeros == self.dim

    @property
    def diameter(self) -> Scalar:
        return self.radius * (math.sqrt(min(self.dim, 2)) if self.nonnegative else 2)

    def _largest(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        """x with zeros in place of all but its largest entries of an allowed sign."""
        x = jnp.where(x < 0, 0, x) if self.nonnegative else x
        _, positions = lax.top_k(jnp.abs(lax.stop_gradient(x)), self.nonzeros)
        kept = jnp.put_along_axis(jnp.zeros(x.shape, bool), positions, True, -1, inplace=False)
        return jnp.where(kept, x, 0)

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        return shrink(self._largest(x), self.radius)

    def _structure(self) -> Structure:
        return Structure(
            0 if self.nonnegative else None, radius=self.radius, nonzeros=self.nonzeros
        )

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        value_key, order_key = jax.random.split(key)
        values = self.radius * _uniform_ball(value_key, n, self.nonzeros)
        values = jnp.abs(values) if self.nonnegative else values
        padded = jnp.pad(values, ((0, 0), (0, self.dim - self.nonzeros)))
        return jax.random.permutation(order_key, padded, axis=1, independent=True)

    def support(self, v: Points) -> Float[Array, " *batch"]:
        return self.radius * norm(self._largest(v))

    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        return _farthest_nonnegative(self, x) if self.nonnegative else super().farthest(x)

    def log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        # The set is a union of balls, one for each support.
        supports = math.log(math.comb(self.dim, self.nonzeros))
        union = widen(supports + volumetric(self.nonzeros, self.radius, eps))
        return jnp.minimum(union, super().log_covering(eps))
