"""The fully connected decoder."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._arguments import as_key, whole
from jaxcode._pytree import static
from jaxcode.decoders._activations import activation_named
from jaxcode.decoders._decoder import Decoder


class MLP(Decoder):
    """A stack of flax `Dense` layers. `widths` starts with the code's and ends with the row's.

    Attributes:
        layers: each layer's flax parameters: `kernel`, and `bias` if it has one.
        scale, shift: if set, the output is `scale * network(h) + shift`, entry by entry. They
            carry the data's units, and are never trained.

    >>> MLP([2, 8, 5], key=0, final_activation="sigmoid")(jnp.zeros(2)).tolist()
    [0.5, 0.5, 0.5, 0.5, 0.5]
    """

    layers: tuple[dict[str, Float[Array, "..."]], ...]
    activation: str | None = static()
    final_activation: str | None = static()
    scale: Float[Array, " d"] | None
    shift: Float[Array, " d"] | None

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
            layers=_draw_layers(as_key(key), sizes, bool(bias)),
            activation=activation,
            final_activation=final_activation,
            scale=None,
            shift=None,
        )
        self.__post_init__()

    def __post_init__(self) -> None:
        activation_named(self.activation)
        activation_named(self.final_activation)
        self._set(layers=tuple(self.layers))

    @property
    def widths(self) -> tuple[int, ...]:
        """The length of a code, then each layer's output."""
        return self._code_dim, *(layer["kernel"].shape[-1] for layer in self.layers)

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, " d"]:
        x: Any = jnp.asarray(code)
        for depth, layer in enumerate(self.layers, 1):
            dense = linen.Dense(layer["kernel"].shape[1], "bias" in layer, precision="highest")
            name = self.final_activation if depth == len(self.layers) else self.activation
            x = dense.apply({"params": layer}, x)
            x = activation_named(name)(x)
        if self.scale is not None:
            x = x * jnp.broadcast_to(lax.stop_gradient(self.scale), x.shape)
        if self.shift is not None:
            x = x + jnp.broadcast_to(lax.stop_gradient(self.shift), x.shape)
        return x

    def _rescaled(self, gain: Float[Array, ""], offset: Float[Array, " d"]) -> Self:
        *hidden, last = self.layers
        plain = self.final_activation is None and self.scale is None and self.shift is None
        if not plain or "bias" not in last:
            return self
        last = {"kernel": gain * last["kernel"], "bias": gain * last["bias"] + offset}
        return self.replace(layers=(*hidden, last))

    @property
    def _code_dim(self) -> int:
        return self.layers[0]["kernel"].shape[-2]

    @property
    def _trainable(self) -> Any:
        return self.layers

    def _trained(self, trainable: Any) -> Self:
        return self.replace(layers=trainable)

    def __repr__(self) -> str:
        ends = f"activation={self.activation!r}, final_activation={self.final_activation!r}"
        try:
            return f"MLP({list(self.widths)}, {ends})"
        except (AttributeError, IndexError):  # The leaves are placeholders, as in a tree of axes.
            return super().__repr__()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw_layers(key: PRNGKeyArray, widths: tuple[int, ...], bias: bool) -> tuple[Any, ...]:
    """Normal weights of variance 1 / inputs, and zero biases. One draw compiles fastest."""
    shapes = list(itertools.pairwise(widths))
    sizes = [inputs * outputs for inputs, outputs in shapes]
    normal = jax.random.normal(key, (sum(sizes),), jnp.float32)
    parts = jnp.split(normal, list(itertools.accumulate(sizes[:-1])))
    return tuple(
        {"kernel": part.reshape(inputs, outputs) / inputs**0.5}
        | ({"bias": jnp.zeros(outputs, jnp.float32)} if bias else {})
        for part, (inputs, outputs) in zip(parts, shapes, strict=True)
    )
