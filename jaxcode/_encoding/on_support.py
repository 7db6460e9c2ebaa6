"""A sparse code on its own atoms is a short dense one, whose context says which those are.

So its output and its derivatives cost as much as its nonzeros, by the rules that all codes follow.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode._core import where
from jaxcode._rows import Form
from jaxcode._scheme import Scheme, affine_parts, is_linear
from jaxcode.decoders import Decoder
from jaxcode.decoders._context import InContext
from jaxcode.sets import Ball
from jaxcode.sets._sparse_codes import SparseCodes, as_dense


class _Gathering(Decoder):
    weight: Float[Array, "k d"]
    bias: Float[Array, " d"]

    def __call__(self, code: Float[Array, " nonzeros"], support: Array) -> Float[Array, " d"]:  # type: ignore[override]
        atoms = self.weight[support.astype(jnp.int32)]
        return jnp.sum(where(support >= 0, code, 0)[:, None] * atoms, 0) + self.bias


def has_short_form(scheme: Scheme) -> bool:
    """Whether `on_support` gives a scheme of the values alone."""
    exact_places = scheme.codebook.dim <= 2**24  # A context is held in floats.
    return (
        is_linear(scheme) and scheme.prior is None and exact_places and not scheme.codebook.convex
    )


def on_support(scheme: Scheme, codes: Any, context: Array | None) -> tuple[Scheme, Any, Any]:
    """A scheme, codes and contexts with the same outputs, in which no code is `SparseCodes`."""
    if not (isinstance(codes, SparseCodes) and has_short_form(scheme)):
        return scheme, as_dense(codes), context
    nonzeros = codes.values.shape[1]
    form = Form(jax.tree.structure(0), ((nonzeros,),), (None,))
    decoder = InContext(_Gathering(*affine_parts(scheme)), form)
    # The entries on a nonnegative code's support are positive, so only the radius can bind.
    short = Scheme(Ball(nonzeros, scheme.codebook.max_norm), decoder, loss=scheme.loss)
    return short, codes.values, codes.support.astype(codes.values.dtype)
