"""The paper's network with one hidden layer."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._arguments import as_key, whole
from jaxcode._core import static
from jaxcode.decoders._activations import activation_named
from jaxcode.decoders._network import Network, apply_dense, draw_layers
from jaxcode.decoders._norms import Geometry, Layer, dense_layer


class Shallow(Network):
    """f(h) = sum_i c_i activation(A_i h + b_i) over `terms` terms: the paper's equation 2.6.

    Each A_i is a d x k matrix, and each c_i is one number.

    Attributes:
        layers: the first has a `kernel` of shape (k, terms * d), which holds the transposed A_i
            side by side, and the b_i as its `bias`. The second's (terms, 1) `kernel` is the c_i.

    >>> Shallow(2, 5, 3, key=0)(jnp.zeros(2)).tolist()
    [0.0, 0.0, 0.0, 0.0, 0.0]
    """

    activation: str | None = static()

    def __init__(
        self,
        k: int,
        d: int,
        terms: int,
        *,
        key: PRNGKeyArray | int,
        activation: str | None = "relu",
        bias: bool = True,
    ) -> None:
        k, d, terms = whole("k", k), whole("d", d), whole("terms", terms)
        (first,) = draw_layers(as_key(key), ((k, terms * d),), (k,), bool(bias))
        # Signs that alternate let the sum take either sign, whatever the activation's range.
        signs = jnp.resize(jnp.array([1.0, -1.0], jnp.float32), (terms, 1))
        self._set(layers=(first, {"kernel": signs / terms**0.5}), activation=activation)
        self.__post_init__()

    def __post_init__(self) -> None:
        activation_named(self.activation)
        self._set(layers=tuple(self.layers))

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, " d"]:
        first, second = self.layers
        hidden = activation_named(self.activation).function(apply_dense(first, jnp.asarray(code)))
        return apply_dense(second, hidden.reshape(len(second["kernel"]), -1).T)[:, 0]

    def rescaled(self, gain: Float[Array, ""], offset: Float[Array, " d"]) -> Any:
        first, second = self.layers
        return self.replace(layers=(first, jax.tree.map(lambda x: gain * x, second)))

    def _summary(self) -> dict[str, Any]:
        return {"activation": self.activation, "weights": self._weight_count}

    def as_layers(self) -> tuple[Layer, ...]:
        first, second = self.layers
        hidden = dense_layer(first["kernel"], first.get("bias"), self.activation)
        # The sum is a convolution with one tap, from `terms` channels to one.
        d = hidden.geometry.outputs // len(second["kernel"])
        return hidden, Layer(second["kernel"], None, Geometry(hidden.geometry.outputs, d, d, d))
