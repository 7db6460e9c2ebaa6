"""A decoder that takes a context, as the function of a code alone that solvers know."""

import inspect
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxcode._core import static
from jaxcode._rows import Form
from jaxcode.decoders._decoder import Decoder

Tree = TypeVar("Tree")


class InContext(Decoder):
    """f(h) = decoder(h, context), for one row's flat context of this form.

    Until `given` supplies a row's, the outputs have their shape and are NaN.
    """

    decoder: Decoder
    form: Form = static()
    context: Float[Array, " c"] | None = None

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        flat = (
            jnp.full(self.form.width, jnp.nan * code[0]) if self.context is None else self.context
        )
        return self.decoder(code, self.form.unflatten(flat))  # type: ignore[call-arg]

    @property
    def code_dim(self) -> int | None:
        return self.decoder.code_dim

    def trainable_weights(self) -> PyTree:
        return self.decoder.trainable_weights()

    def with_weights(self, trainable: PyTree) -> Self:
        return self.replace(decoder=self.decoder.with_weights(trainable))

    def _context_part(self) -> "InContext":
        return self


def given(tree: Tree, context: Float[Array, " c"] | None) -> Tree:
    """A scheme or a decoder for the row that has this flat context, if rows have one."""
    if context is None:
        return tree

    def is_part(node: object) -> bool:
        return isinstance(node, InContext)

    return jax.tree.map(
        lambda node: node.replace(context=context) if is_part(node) else node, tree, is_leaf=is_part
    )


def context_part(decoder: Decoder) -> InContext | None:
    """The part of a decoder that is given each row's context, if there is one."""
    return decoder._context_part()


def takes_context(decoder: Decoder) -> bool:
    """Whether it names an argument after the code, which has no default or else None."""
    after = decoder._later_parameters()
    named = after and after[0].kind != inspect.Parameter.VAR_POSITIONAL
    return bool(named) and any(after[0].default is x for x in (None, inspect.Parameter.empty))


def accepts_context(decoder: Decoder) -> bool:
    """Whether it can be called with an argument after the code."""
    return bool(decoder._later_parameters())


def as_context(decoder: Decoder, context: PyTree) -> PyTree:
    """The user's context with a leading axis of rows, where the decoder knows another layout."""
    return decoder._as_context(context)


def is_pointwise(decoder: Decoder) -> bool:
    """Whether the context is a row's points, and each output depends on one of them alone."""
    part = context_part(decoder)
    return (decoder if part is None else part.decoder)._is_pointwise()
