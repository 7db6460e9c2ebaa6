"""Activations by name, so that a saved network needs no code."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "gelu": jax.nn.gelu,
}


def activation_named(name: str | None) -> Callable[[Array], Array]:
    """The activation of this name; None is the identity."""
    if name is not None and not (isinstance(name, str) and name in ACTIVATIONS):
        raise ValueError(
            f"an activation is one of {list(ACTIVATIONS)}, not {name!r}; "
            "for another, use from_function"
        )
    return ACTIVATIONS[name or "identity"]
