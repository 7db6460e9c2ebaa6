"""The affine decoder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode._arguments import float_array, points_array
from jaxcode._core import decoder_precision, is_traced
from jaxcode.decoders._decoder import Decoder
from jaxcode.decoders._norms import Layer, dense_layer
from jaxcode.sets import Set
from jaxcode.sets._codes import combine
from jaxcode.sets._set import structure


class Linear(Decoder):
    """f(h) = h @ weight + bias. The rows of `weight` are the atoms.

    >>> Linear([[1.0, 1.0], [0.0, 1.0]], bias=[0.0, 10.0])(jnp.array([1.0, 2.0])).tolist()
    [1.0, 13.0]
    """

    weight: Float[Array, "k d"]
    bias: Float[Array, " d"] | None = None

    def __init__(
        self, weight: Float[ArrayLike, "k d"], bias: Float[ArrayLike, " d"] | None = None
    ) -> None:
        self._set(weight=weight, bias=bias)
        self.__post_init__()

    def __post_init__(self) -> None:
        weight = points_array("weight", self.weight)
        bias = None if self.bias is None else float_array("bias", self.bias)
        if weight.ndim != 2 or weight.size == 0:
            raise ValueError(f"weight must have shape (k, d), one atom per row, not {weight.shape}")
        if bias is not None and bias.shape != weight.shape[1:]:
            raise ValueError(f"bias must have shape {weight.shape[1:]}, not {bias.shape}")
        self._set(weight=weight, bias=bias)

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, " d"]:
        return self._shifted(jnp.matmul(code, self.weight, precision=decoder_precision()))

    def decode_member(
        self, codebook: Set, indices: Int[Array, " factors"], dtype: DTypeLike
    ) -> Array:
        return self._shifted(combine(codebook, indices, self.weight))

    def affine_form(self) -> tuple[Float[Array, "k d"], Float[Array, " d"]]:
        # Outside a kernel, NumPy's zeros compile nothing.
        zeros = jnp.zeros if is_traced(self.weight) else np.zeros
        no_bias: Any = zeros(self.weight.shape[1], self.weight.dtype)
        return self.weight, no_bias if self.bias is None else self.bias

    def _shifted(self, row: Float[Array, " d"]) -> Float[Array, " d"]:
        return row if self.bias is None else row + jnp.broadcast_to(self.bias, row.shape)

    def _offsets(self, codebook: Set) -> tuple[str, ...]:
        if self.bias is not None:
            return ("bias",)
        return () if structure(codebook).total is None else ("weight",)

    @property
    def code_dim(self) -> int:
        return self.weight.shape[0]

    def as_layers(self) -> tuple[Layer, ...]:
        return (dense_layer(self.weight, self.bias),)

    def with_layers(self, layers: Sequence[Layer]) -> Self:
        return self.replace(weight=layers[0].kernel, bias=layers[0].bias)
