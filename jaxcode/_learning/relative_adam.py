"""The default optimizer: Adam with step sizes read off the decoder, so that units don't matter."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._numerics import divide, norm

_RATE = 0.12
ADAM = optax.scale_by_adam(b1=0.85, b2=0.99, eps=1e-18)


def step_sizes(
    outputs: Callable[[Any], Float[Array, "batch d"]],
    parameters: Any,
    rows: Float[Array, "batch d"],
    key: PRNGKeyArray,
) -> Any:
    """For each array of parameters, the size of a unit step in one of its entries.

    A random step of that size would move the outputs by about their distance from the rows. So
    steps are large where the outputs are insensitive, and small for a decoder that already fits.
    """
    decoded, pullback = jax.vjp(outputs, parameters)
    # Pulling back random signs estimates the Frobenius norm of each array's Jacobian.
    (responses,) = pullback(jax.random.rademacher(key, decoded.shape, decoded.dtype))
    distance = norm((decoded - rows).ravel())
    sizes = jax.tree.map(lambda x: norm(x.ravel()) / max(x.size, 1) ** 0.5, parameters)
    largest = jnp.max(jnp.array([0, *jax.tree.leaves(sizes)], rows.dtype))

    def step_size(response: Array, size: Array) -> Array:
        wanted = divide(distance, norm(response.ravel()))
        # Steps far larger than the entries make the decoder rough, and so harder to encode with.
        # The floor lets an array that starts at zero get going.
        floor = jnp.where(largest > 0, jnp.minimum(wanted / 10, largest), wanted / 10)
        return jnp.minimum(wanted, jnp.maximum(0.85 * size, floor))

    return jax.tree.map(step_size, responses, sizes)


def update(gradient: Any, state: Any, sizes: Any, done: Float[Array, ""]) -> tuple[Any, Any]:
    """Adam's update when this share of training is done: a short warm-up, then a linear decay."""
    rate = _RATE * jnp.minimum(jnp.minimum(done / 0.03, 1), (1 - done) / 0.7)
    directions, state = ADAM.update(gradient, state)
    return jax.tree.map(lambda x, size: -rate * size * x, directions, sizes), state
