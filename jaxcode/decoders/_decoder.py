"""The protocol of a decoder."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from jaxcode._core import Pytree, Scalar, drop_stale_members, is_float, is_own, supplies, widen
from jaxcode.decoders._norms import Layer, Norms, lipschitz, measure
from jaxcode.sets import Set


class Decoder(Pytree, ABC):
    """A pure function from one code to one row.

    A subclass declares its fields as a dataclass does, and supplies `__call__`. Its float fields
    are trained. The other members are optional, and `extend.check_decoder` tests each against
    `__call__`. Overriding a decoder's `__call__` drops its affine form and its layers.
    If rows have a context, `__call__` takes one row's share of it after the code.
    """

    def __init_subclass__(cls) -> None:
        derived = "code_dim", "affine_form", "as_layers", "decode_member", "rescaled"
        super().__init_subclass__()
        private = "_blocks", "_quantizer", "_offsets", "_is_pointwise"
        drop_stale_members(cls, Decoder, "__call__", (*derived, *private))

    @abstractmethod
    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        """The row for one code."""

    @property
    def code_dim(self) -> int | None:
        """The length of a code, if the decoder knows it."""
        return None

    def affine_form(self) -> tuple[Float[Array, "k d"], Float[Array, " d"]] | None:
        """If the flat row is `code @ weight + bias`, those two. The exact solvers then apply."""
        return None

    def decode_member(
        self, codebook: Set, indices: Int[Array, " factors"], dtype: DTypeLike
    ) -> Float[Array, "..."]:
        """The row for a member of a finite codebook. Supply it if the code need not be built."""
        return self(codebook.members(indices, dtype))

    def as_layers(self) -> tuple[Layer, ...]:
        """The decoder as a chain of `extend.dense_layer`, on which its norms and bounds rest."""
        self._lacks("as_layers")

    def with_layers(self, layers: Sequence[Layer]) -> Self:
        """This decoder with the `kernel` and the `bias` of each layer. A budget needs it."""
        self._lacks("with_layers")

    def trainable_weights(self) -> PyTree[Float[Array, "..."]]:
        """The pytree that training changes; by default, all the float leaves."""
        return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, self)

    def with_weights(self, trainable: PyTree[Float[Array, "..."]]) -> Self:
        """This decoder with new values for `trainable_weights`."""
        values = iter(jax.tree.leaves(trainable))
        return jax.tree.map(lambda leaf: next(values) if is_float(leaf) else leaf, self)

    def rescaled(self, gain: Float[Array, ""], offset: Float[Array, " d"]) -> Self:
        """About `gain * f + offset`, for training to start in the data's units; by default, f."""
        return self

    @property
    def norms(self) -> Norms:
        """Upper bounds on each layer's norms, for a decoder that has `as_layers`."""
        return measure(self.as_layers())

    @property
    def gains(self) -> tuple[Scalar, ...]:
        """For each layer, a Lipschitz constant of its activation, pooling and upsampling.

        The last includes the decoder's output scale, if it has one.
        """
        *hidden, last = (layer.gain for layer in self.as_layers())
        scale = self._units[0]
        return *hidden, last if scale is None else last * widen(abs(scale).max())

    @property
    def lipschitz(self) -> Float[Array, ""]:
        """An upper bound on |f(h) - f(g)| / |h - g|, over all codes h and g."""
        return lipschitz(self.as_layers(), self._units[0])

    def _lacks(self, name: str) -> NoReturn:
        raise ValueError(
            f"norms and budgets need a decoder's method `{name}`, which the built-in decoders "
            "have; this one is your own code, and lacks it"
        )

    @property
    def _units(self) -> tuple[Float[Array, " d"] | None, Float[Array, " d"] | None]:
        """A scale and a shift that the last layer's outputs go through, if any."""
        return None, None

    def _blocks(self) -> Float[Array, "blocks k run"] | None:
        return None

    def _offsets(self, codebook: Set) -> tuple[str, ...]:
        return ()

    def _quantizer(self) -> Any:
        return None

    def _later_parameters(self) -> list[inspect.Parameter]:
        """Those that the decoding function takes by position after the code."""
        return positional_parameters(self.__call__)[1:]

    def _as_context(self, context: PyTree) -> PyTree:
        return context

    def _ridge_form(self) -> tuple[Array, Array | None, Array]:
        """`affine_form`, with the last k columns apart if they are a diagonal matrix."""
        weight, bias = self.affine_form()  # type: ignore[misc]
        return weight, None, bias

    def _context_part(self) -> Any:
        return None

    def _is_pointwise(self) -> bool:
        return False

    @property
    def _weight_count(self) -> int:
        return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(self.trainable_weights()))


def positional_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those that can be given by position. One that gathers the rest stands for three."""
    found = inspect.signature(function).parameters.values()
    named = [own for own in found if own.kind < own.VAR_POSITIONAL]
    return named + 3 * [own for own in found if own.kind == own.VAR_POSITIONAL]


def has_layers(decoder: Decoder) -> bool:
    """Whether `as_layers` works, and with it the norms."""
    return supplies(decoder, Decoder.as_layers)


def output_units(decoder: Decoder) -> tuple[Float[Array, " d"] | None, Float[Array, " d"] | None]:
    """The scale and the shift that follow the last layer, if any."""
    return decoder._units


def has_output_units(decoder: Decoder) -> bool:
    """Whether a scale or a shift follows the last layer."""
    return any(part is not None for part in decoder._units)


def offset_fields(decoder: Decoder, codebook: Set) -> tuple[str, ...]:
    """The fields to which adding a row adds it to the output of every member; if there are any."""
    return decoder._offsets(codebook)


def is_built_in(decoder: Decoder) -> bool:
    """Whether none of the user's code decodes, or describes the decoder."""
    members = "__call__", "decode_member", "affine_form", "as_layers"
    return has_layers(decoder) and all(is_own(getattr(type(decoder), name)) for name in members)


def diagonal_blocks(decoder: Decoder) -> Float[Array, "blocks k run"] | None:
    """For a block-diagonal linear map, its blocks, as `split_runs` pads them; otherwise None."""
    return decoder._blocks()


def is_block_diagonal(decoder: Decoder) -> bool:
    """Whether it has `diagonal_blocks`. Unlike asking for them, this computes nothing."""
    return supplies(decoder, Decoder._blocks)


def ridge_form(decoder: Decoder) -> tuple[Array, Array | None, Array]:
    """An affine decoder's atoms, the ridge that each has in a column of its own, and its bias."""
    return decoder._ridge_form()


def has_affine_form(decoder: Decoder) -> bool:
    """Whether `affine_form` gives one. For a built-in decoder, this computes nothing."""
    if is_own(type(decoder).affine_form):
        return supplies(decoder, Decoder.affine_form)
    return decoder.affine_form() is not None


def decoding_cost(decoder: Decoder) -> int:
    """About how many multiplications one code takes."""
    if not is_built_in(decoder):
        return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(decoder))
    return sum(layer.kernel.size * layer.geometry.uses for layer in decoder.as_layers())
