"""Upper bounds on the logarithm of covering numbers. Every cover lies in the set that it covers."""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxcode._core import public, widen
from jaxcode._covering import maurey
from jaxcode.bounds._logs import NONNEGATIVE, POSITIVE, Logs, at_least


@public
def volumetric_covering(
    eps: Float[ArrayLike, "..."], *, dim: ArrayLike, radius: ArrayLike = 1.0
) -> Float[Array, "..."]:
    """log N(eps) <= dim log(1 + 2 radius / eps), for the ball of any norm in `dim` dimensions.

    This is the volume argument: balls of radius eps / 2 around a packing are disjoint.

    Args:
        eps: the radius of the cover, in the ball's own norm.
        dim, radius: those of the ball.

    Returns:
        The bound, in nats. From eps = radius up, the centre alone is a cover and the result is 0.

    >>> round(float(volumetric_covering(1.0, dim=2, radius=4.0)), 2)  # log 81
    4.39
    """
    count, ratio, excess = _ball(eps, dim, radius)
    return jnp.where(excess <= 0, 0, widen(count * jnp.logaddexp(0, jnp.log(2.0) + ratio)))


@public
def maurey_covering(
    eps: Float[ArrayLike, "..."], *, dim: ArrayLike, radius: ArrayLike = 1.0
) -> Float[Array, "..."]:
    """log N(eps) for the l1 ball in Euclidean distance, by Maurey's empirical method.

    It is Lee and Raginsky's equation 3.3, with the factor e that is missing from its logarithm.

    Args:
        eps: the Euclidean radius of the cover.
        dim, radius: those of the l1 ball.

    Returns:
        The upper bound m min(log(2 dim), 1 + log(1 + (2 dim - 1) / m)), for
        m = ceil(radius^2 / eps^2). From eps = radius up it is 0.

    References:
        - Pisier (1981), Remarques sur un resultat non publie de B. Maurey.
        - Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.

    >>> round(float(maurey_covering(0.8, dim=500)), 2)  # 2 log 1000
    13.82
    """
    count, ratio, excess = _ball(eps, dim, radius)
    return jnp.where(excess <= 0, 0, maurey(2 * count, jnp.exp(ratio), 1.0))


def _ball(eps: ArrayLike, dim: ArrayLike, radius: ArrayLike) -> list[Array]:
    """Upper bounds on dim and log(radius / eps), and a number with the sign of radius - eps."""
    logs, own = Logs(), Logs()
    ratio, width = jnp.broadcast_arrays(
        logs.of("radius", radius, NONNEGATIVE), logs.of("eps", eps, POSITIVE)
    )
    count = own.result(own.of("dim", dim, at_least(1)))
    ratio = logs.raised(ratio - width)
    # Numbers that both underflow or overflow compare equal, so their logarithms must agree too.
    equal = jnp.equal(*jnp.broadcast_arrays(jnp.asarray(radius, float), jnp.asarray(eps, float)))
    count, ratio, equal = jnp.broadcast_arrays(count, ratio, equal & (ratio < 1e-2))
    return [count, ratio, jnp.where(equal, 0, ratio) + 0 * count]
