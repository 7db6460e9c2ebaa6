"""Activations by name, so that a saved network needs no code."""

import math
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array


class Activation(NamedTuple):
    """A function of one number, and what the bounds need to know of it.

    Attributes:
        function: applies it to each entry of an array.
        lipschitz: an upper bound on its slope.
        at_zero: its value at 0.
        range: an interval that holds all its values.
    """

    function: Callable[[Array], Array]
    lipschitz: float
    at_zero: float
    range: tuple[float, float]


ACTIVATIONS: Mapping[str, Activation] = types.MappingProxyType(
    {
        "identity": Activation(lambda x: x, 1.0, 0.0, (-math.inf, math.inf)),
        "relu": Activation(jax.nn.relu, 1.0, 0.0, (0.0, math.inf)),
        "leaky_relu": Activation(jax.nn.leaky_relu, 1.0, 0.0, (-math.inf, math.inf)),
        "tanh": Activation(jnp.tanh, 1.0, 0.0, (-1.0, 1.0)),
        "sigmoid": Activation(jax.nn.sigmoid, 0.25, 0.5, (0.0, 1.0)),
        # In its tanh form, GELU is steepest at 1.42 (1.12899) and least at -0.75 (-0.17004).
        "gelu": Activation(jax.nn.gelu, 1.13, 0.0, (-0.171, math.inf)),
        "softplus": Activation(jax.nn.softplus, 1.0, math.log(2), (0.0, math.inf)),
    }
)
"""By name: each activation's `function`, `lipschitz`, `at_zero` and `range`."""


def activation_named(name: str | None) -> Activation:
    """The activation of this name; None is the identity."""
    if name is not None and not (isinstance(name, str) and name in ACTIVATIONS):
        raise ValueError(
            f"an activation is one of {list(ACTIVATIONS)}, not {name!r}; "
            "for another, use from_function"
        )
    return ACTIVATIONS[name or "identity"]
