"""The fully connected decoder."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._arguments import as_key, whole
from jaxcode.decoders._network import Stack, apply_dense, draw_layers
from jaxcode.decoders._norms import Layer, dense_layer


class MLP(Stack):
    """A stack of flax `Dense` layers. `widths` starts with the code's and ends with the row's.

    Attributes:
        layers: each layer's flax parameters: `kernel`, and `bias` if it has one.
        scale, shift: if set, the output is `scale * network(h) + shift`, entry by entry. They
            carry the data's units, and are never trained.

    >>> MLP([2, 8, 5], key=0, final_activation="sigmoid")(jnp.zeros(2)).tolist()
    [0.5, 0.5, 0.5, 0.5, 0.5]
    """

    def __init__(
        self,
        widths: Sequence[int],
        *,
        key: PRNGKeyArray | int,
        activation: str | None = "relu",
        final_activation: str | None = None,
        bias: bool = True,
    ) -> None:
        if not hasattr(widths, "__len__") or len(widths) < 2:
            raise ValueError(f"widths must list at least the code's and the row's, not {widths}")
        sizes = tuple(whole("each of widths", width) for width in widths)
        self._set(
            layers=draw_layers(
                as_key(key), tuple(itertools.pairwise(sizes)), sizes[:-1], bool(bias)
            ),
            activation=activation,
            final_activation=final_activation,
            scale=None,
            shift=None,
        )
        self.__post_init__()

    @property
    def widths(self) -> tuple[int, ...]:
        """The length of a code, then each layer's output."""
        kernels = [layer["kernel"] for layer in self.layers]
        return kernels[0].shape[-2], *(kernel.shape[-1] for kernel in kernels)

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, " d"]:
        x: Any = jnp.asarray(code)
        for depth, layer in enumerate(self.layers):
            x = self._activation(depth).function(apply_dense(layer, x))
        return self._in_units(x)

    def rescaled(self, gain: Float[Array, ""], offset: Float[Array, " d"]) -> Self:
        *hidden, last = self.layers
        if not self._plain or "bias" not in last:
            return self
        last = {"kernel": gain * last["kernel"], "bias": gain * last["bias"] + offset}
        return self.replace(layers=(*hidden, last))

    def as_layers(self) -> tuple[Layer, ...]:
        return tuple(
            dense_layer(layer["kernel"], layer.get("bias"), self._activation_name(depth))
            for depth, layer in enumerate(self.layers)
        )

    def __repr__(self) -> str:
        ends = f"activation={self.activation!r}, final_activation={self.final_activation!r}"
        try:
            return f"MLP({list(self.widths)}, {ends})"
        except (AttributeError, IndexError):  # The leaves are placeholders, as in a tree of axes.
            return super().__repr__()
