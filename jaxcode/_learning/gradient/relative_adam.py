"""The default optimizer: Adam with step sizes read off the decoder, so that units don't matter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxcode._core import divide, norm

_RATE = 0.12
_ADAM = optax.scale_by_adam(b1=0.85, b2=0.99, eps=1e-18)


class State(NamedTuple):
    """`responses` and `sizes` hold one number for each array of parameters."""

    adam: optax.OptState
    distance: Float[Array, ""]  # How far a batch's outputs lie from its rows.
    responses: PyTree  # How far the outputs move for a random step of 1 in each entry.
    sizes: PyTree  # The size of a full step in one entry.


def init(parameters: PyTree, dtype: DTypeLike) -> State:
    """The state before `calibrate`."""
    zeros = jax.tree.map(lambda _: jnp.zeros((), dtype), parameters)
    return State(_ADAM.init(parameters), jnp.full((), jnp.inf, dtype), zeros, zeros)


def calibrate(
    state: State,
    outputs: Callable[[Any], Float[Array, "batch d"]],
    parameters: PyTree,
    distance: Float[Array, ""],
    key: PRNGKeyArray,
) -> State:
    """Size the steps so that a random one would move the outputs by their distance from the rows.

    So steps are large where the outputs are insensitive, and small for a decoder that fits already.
    """
    decoded, pullback = jax.vjp(outputs, parameters)
    # Pulling back random signs estimates the Frobenius norm of each array's Jacobian. For a small
    # array one estimate can be far too low, so it may only fall slowly.
    (pulled,) = pullback(jax.random.rademacher(key, decoded.shape, decoded.dtype))
    responses = jax.tree.map(
        lambda new, old: jnp.maximum(norm(new.ravel()), 0.8 * old), pulled, state.responses
    )
    # If the distance could rise freely, a bad step would lead to longer ones.
    distance = jnp.minimum(distance, 1.1 * state.distance)
    entries = jax.tree.map(lambda x: norm(x.ravel()) / max(x.size, 1) ** 0.5, parameters)
    largest = jnp.max(jnp.array([0, *jax.tree.leaves(entries)], decoded.dtype))

    def size(response: Array, entry: Array) -> Array:
        wanted = divide(distance, response)
        # Steps far larger than the entries make the decoder rough, and so harder to encode with.
        # The floor lets an array that starts at zero get going.
        floor = jnp.where(largest > 0, jnp.minimum(wanted / 10, largest), wanted / 10)
        return jnp.minimum(wanted, jnp.maximum(0.85 * entry, floor))

    sizes = jax.tree.map(size, responses, entries)
    return State(state.adam, jnp.where(distance > 0, distance, jnp.inf), responses, sizes)


def update(
    gradient: PyTree, state: State, done: Float[Array, ""], *, projected: bool = False
) -> tuple[Any, State]:
    """Adam's update when this share of training is done: a short warm-up, then a linear decay.

    If the step is to be `projected`, all entries of an array share one second moment. With one
    each, the step and the Euclidean projection would balance at a point that is not a minimum.
    """
    rate = _RATE * jnp.minimum(jnp.minimum(done / 0.03, 1), jnp.maximum(1 - done, 0) / 0.7)
    directions, adam = _ADAM.update(gradient, state.adam)
    if projected:
        ratios = jax.tree.map(lambda nu: jnp.sqrt(divide(nu, jnp.mean(nu))), adam.nu)
        directions = jax.tree.map(jnp.multiply, directions, ratios)
    updates = jax.tree.map(lambda x, size: -rate * size * x, directions, state.sizes)
    return updates, state._replace(adam=adam)
