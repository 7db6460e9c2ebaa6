"""Costs between all pairs, and what a potential makes of them, a tile of rows at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import epsilon
from jaxcode._rows import in_blocks

_FEW_COORDINATES = 4  # For so many, differences are as fast as a product, and do not cancel.
_ROUNDINGS = 8  # A squared distance within so many roundings of the squared lengths counts as 0.


def cancels(points: Float[Array, "n d"]) -> bool:
    """Whether the costs of such points come from products, and so round as their squares do."""
    return points.shape[1] > _FEW_COORDINATES


def costs(x: Float[Array, "n d"], y: Float[Array, "m d"], p: int) -> Float[Array, "n m"]:
    """Distances to the power p, for points near the origin. At 0 the derivative is 0."""
    if not cancels(x):
        squares = sum((u[:, None] - v[None]) ** 2 for u, v in zip(x.T, y.T, strict=True))
        apart = squares > jnp.finfo(x.dtype).tiny
    else:
        lengths = jnp.sum(x**2, 1)[:, None] + jnp.sum(y**2, 1)[None]
        squares = lengths - 2 * x @ y.T
        apart = squares > _ROUNDINGS * epsilon(x) * lengths
    if p == 2:
        return jnp.asarray(squares)
    return jnp.where(apart, jnp.sqrt(jnp.where(apart, squares, 1)), 0)


def softened(logs: Float[Array, "n m"]) -> tuple[Float[Array, " n"], Float[Array, "n m"]]:
    """Each row's log-sum-exp, and its softmax, both finite however far its point is.

    XLA may compute the logs twice and round them differently, so that none equals their maximum.
    """
    top = lax.stop_gradient(jnp.max(logs, 1, keepdims=True))
    weights = jnp.exp(logs - top - lax.stop_gradient(jnp.maximum(logs - top, 0)))
    total = jnp.sum(weights, 1, keepdims=True)
    total += lax.stop_gradient(jnp.maximum(1 - total, 0))
    return (top + jnp.log(total))[:, 0], weights / total


class Targets(NamedTuple):
    """Points with a potential g, which draws a point x to each in proportion to its Gibbs weight.

    That is exp((g - cost) / epsilon). As in ott-jax, g includes epsilon times the log of the mass.
    """

    points: Float[Array, "m d"]
    potential: Float[Array, " m"]
    epsilon: Float[Array, ""]

    def soft_least(self, x: Float[Array, "n d"], p: int) -> Float[Array, " n"]:
        """The soft c-transform: the potential at x that balances this one."""
        return -self.epsilon * self.over_tiles(lambda logs: softened(logs)[0], x, p)

    def over_tiles(self, function: Callable[[Array], Array], x: Array, p: int) -> Array:
        """A function of each point's log weights, which are never all held at once."""
        potential = lax.stop_gradient(self.potential)[None]

        def tile(part: Array) -> Array:
            return function((potential - costs(part, self.points, p)) / self.epsilon)

        return in_blocks(tile, x, len(self.points))
