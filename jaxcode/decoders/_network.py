"""What the decoders that are stacks of flax layers share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxcode._arguments import float_array
from jaxcode._core import decoder_precision, is_brief, small_job, static, static_kernel
from jaxcode.decoders._activations import Activation, activation_named
from jaxcode.decoders._decoder import Decoder
from jaxcode.decoders._norms import Layer
from jaxcode.sets import Set


class Network(Decoder):
    """A decoder whose weights are `layers`: for each, a `kernel` and perhaps a `bias`."""

    layers: tuple[dict[str, Float[Array, "..."]], ...]

    @property
    def code_dim(self) -> int:
        return self.layers[0]["kernel"].shape[-2]

    def trainable_weights(self) -> PyTree:
        return self.layers

    def with_weights(self, trainable: PyTree) -> Self:
        return self.replace(layers=trainable)

    def with_layers(self, layers: Sequence[Layer]) -> Self:
        return self.with_weights(
            tuple(
                {"kernel": layer.kernel} | ({} if layer.bias is None else {"bias": layer.bias})
                for layer in layers
            )
        )


class Stack(Network):
    """A network with one activation for its hidden layers, and another for its last."""

    activation: str | None = static()
    final_activation: str | None = static()
    scale: Float[Array, " d"] | None
    shift: Float[Array, " d"] | None

    def __post_init__(self) -> None:
        activation_named(self.activation)
        activation_named(self.final_activation)
        self._set(layers=tuple(self.layers))
        for name in ("scale", "shift"):
            if isinstance(value := getattr(self, name), int | float | list | tuple):
                self._set(**{name: float_array(name, value)})

    @property
    def _units(self) -> tuple[Array | None, Array | None]:
        return self.scale, self.shift

    def _offsets(self, codebook: Set) -> tuple[str, ...]:
        return ("shift",)

    @property
    def _plain(self) -> bool:
        """Whether the last layer's linear map gives the output itself."""
        return self.final_activation is None and self.scale is None and self.shift is None

    def _in_units(self, row: Float[Array, " d"]) -> Float[Array, " d"]:
        if self.scale is not None:
            row = row * jnp.broadcast_to(jax.lax.stop_gradient(self.scale), row.shape)
        if self.shift is not None:
            row = row + jnp.broadcast_to(jax.lax.stop_gradient(self.shift), row.shape)
        return row

    def _activation_name(self, depth: int) -> str | None:
        return self.final_activation if depth == len(self.layers) - 1 else self.activation

    def _activation(self, depth: int) -> Activation:
        return activation_named(self._activation_name(depth))


def apply_dense(layer: dict[str, Array], x: Float[Array, "*batch inputs"]) -> Any:
    """flax's `Dense` with these parameters."""
    # flax traces the initialiser to check shapes, and this one takes no time.
    dense = linen.Dense(
        layer["kernel"].shape[1],
        "bias" in layer,
        precision=decoder_precision(),
        kernel_init=linen.initializers.zeros,
    )
    return dense.apply({"params": layer}, x)


def draw_layers(
    key: PRNGKeyArray, shapes: tuple[tuple[int, ...], ...], fans: tuple[float, ...], bias: bool
) -> tuple[Any, ...]:
    """Normal kernels of variance 1 / fan, and zero biases. One draw compiles fastest."""
    with small_job(is_brief(sum(map(math.prod, shapes)))):
        return _draw_layers(key, shapes, fans, bias)


@static_kernel("shapes", "fans", "bias")
def _draw_layers(
    key: PRNGKeyArray, shapes: tuple[tuple[int, ...], ...], fans: tuple[float, ...], bias: bool
) -> tuple[Any, ...]:
    sizes = [math.prod(shape) for shape in shapes]
    normal = jax.random.normal(key, (sum(sizes),), jnp.float32)
    parts = jnp.split(normal, list(itertools.accumulate(sizes[:-1])))
    return tuple(
        {"kernel": part.reshape(shape) / fan**0.5}
        | ({"bias": jnp.zeros(shape[-1], jnp.float32)} if bias else {})
        for part, shape, fan in zip(parts, shapes, fans, strict=True)
    )
