"""What every decoder offers."""

from collections.abc import Sequence
from typing import Any, Self

import jax
from jaxtyping import Array, Float, Int

from jaxcode._core import Pytree, Scalar, is_float, widen
from jaxcode.decoders._norms import Layer, Norms, lipschitz, measure
from jaxcode.sets import Set


class Decoder(Pytree):
    """A pure function from one code to one row. A subclass declares its fields and `__call__`."""

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        raise NotImplementedError

    @property
    def norms(self) -> Norms:
        """Upper bounds on each layer's norms. Only the built-in decoders know them."""
        return measure(self._layers)

    @property
    def gains(self) -> tuple[Scalar, ...]:
        """For each layer, a Lipschitz constant of its activation, pooling and upsampling.

        The last includes the decoder's output scale, if it has one.
        """
        *hidden, last = (layer.gain for layer in self._layers)
        scale = self._units[0]
        return *hidden, last if scale is None else last * widen(abs(scale).max())

    @property
    def lipschitz(self) -> Float[Array, ""]:
        """An upper bound on |f(h) - f(g)| / |h - g|, over all codes h and g."""
        return lipschitz(self._layers, self._units[0])

    @property
    def _is_built_in(self) -> bool:
        """Whether the decoder knows its `_layers`."""
        return type(self)._layers is not Decoder._layers

    @property
    def _layers(self) -> tuple[Layer, ...]:
        """The layers of which the decoder is made, apart from `_units` and any cropping."""
        raise ValueError(
            "only the built-in decoders know their layers and norms; this one is your own code"
        )

    def _with_layers(self, layers: Sequence[Layer]) -> Self:
        """This decoder with new weights for `_layers`."""
        raise NotImplementedError

    @property
    def _units(self) -> tuple[Array | None, Array | None]:
        """A scale and a shift that the last layer's outputs go through, if any."""
        return None, None

    def _member(self, codebook: Set, indices: Int[Array, " factors"], dtype: Any) -> Array:
        """The output for a member of a finite codebook, which may not need its code built."""
        return self(codebook._select(indices, dtype))

    def _rescaled(self, gain: Float[Array, ""], offset: Float[Array, " d"]) -> Self:
        """The decoder gain * f + offset, if its weights can say that; otherwise this one."""
        return self

    @property
    def _code_dim(self) -> int | None:
        """The length of a code, if the decoder knows it."""
        return None

    @property
    def _trainable(self) -> Any:
        """The pytree that training changes. Its leaves are floats."""
        return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, self)

    def _trained(self, trainable: Any) -> Self:
        """This decoder with new values for `_trainable`."""
        values = iter(jax.tree.leaves(trainable))
        return jax.tree.map(lambda leaf: next(values) if is_float(leaf) else leaf, self)

    @property
    def _weights(self) -> int:
        """How many numbers training changes."""
        return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(self._trainable))
