"""The volume argument and Maurey's, which sets and `bounds` share. They check no argument."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxcode._core import widen


def volumetric(dim: ArrayLike, radius: ArrayLike, eps: ArrayLike) -> Float[Array, "..."]:
    """For any subset of a ball of this radius, in an affine space of `dim` dimensions.

    A largest set of members more than eps apart is a cover. Balls of radius eps / 2 around them
    are disjoint and lie within radius + eps / 2, so there are at most (1 + 2 radius / eps)^dim.
    """
    ratio = 2 * jnp.asarray(radius) / eps
    logarithm = jnp.where(jnp.isinf(ratio), jnp.log(4.0 * radius) - jnp.log(eps), jnp.log1p(ratio))
    return widen(dim * logarithm)


def maurey(atoms: ArrayLike, radius: ArrayLike, eps: ArrayLike) -> Float[Array, "..."]:
    """For the convex hull of this many atoms, each of norm at most `radius`.

    A member is the mean of a law on the atoms. The average of m draws from that law is within
    radius / sqrt(m) of it in mean square, so some average is. There are C(atoms + m - 1, m)
    averages, which is at most atoms^m and at most (e (1 + (atoms - 1) / m))^m.
    """
    draws = jnp.maximum(jnp.ceil(widen((jnp.asarray(radius) / eps) ** 2)), 1)
    count = jnp.asarray(atoms, draws.dtype)
    return widen(draws * jnp.minimum(jnp.log(count), 1 + jnp.log1p((count - 1) / draws)))
