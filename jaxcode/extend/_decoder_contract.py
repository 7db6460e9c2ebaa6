"""The contract of a decoder, tested against its own `__call__`."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import cast_floats, is_own, supplies
from jaxcode._encoding import decode, decode_kept
from jaxcode._scheme import Scheme
from jaxcode.decoders import Decoder
from jaxcode.decoders._decoder import has_layers
from jaxcode.extend._contract import PROBES, agree, naming_failures, require, require_instance
from jaxcode.sets import Ball, Set


@naming_failures
def check_decoder(decoder: Decoder, codebook: Set | None = None) -> None:
    """Test that a decoder is pure and differentiable, and that its optional members describe it.

    A check can find a fault, but passing it proves nothing. Bounds take `affine_form` and
    `as_layers` on trust.

    Args:
        decoder: an instance of a subclass of `decoders.Decoder`.
        codebook: where to try it; by default the unit ball, if the decoder has a `code_dim`.

    Raises:
        AssertionError: names the first member that is wrong.

    >>> import jaxcode as jc
    >>> check_decoder(jc.decoders.Linear([[1.0, 2.0]]))
    """
    require_instance(decoder, Decoder)
    holds = functools.partial(require, owner=decoder)
    if codebook is None and decoder.code_dim is None:
        raise ValueError("the decoder has no code_dim, so pass the codebook that it is for")
    codebook = codebook or Ball(decoder.code_dim or 1)
    scheme = Scheme(codebook, cast_floats(decoder, np.float32))
    codes = codebook.sample(0, PROBES).astype(np.float32)

    def outputs(decoder: Decoder) -> Float[Array, "probes d"]:
        return decode(scheme.replace(decoder=decoder), codes).reshape(PROBES, -1)

    rows = outputs(decoder)
    weights = decoder.trainable_weights()
    holds(np.isfinite(rows), breach="`__call__` must be finite on the codebook")
    with jax.default_matmul_precision("highest"):
        holds(agree(scheme.row(codes[0]), rows[0]), breach="`__call__` must be a pure function")
    slopes = jax.grad(lambda x: jnp.sum(decode(scheme, x)))(codes)
    holds(np.isfinite(slopes), breach="`__call__` must have a finite derivative")
    doubled = jax.tree.map(lambda leaf: 2 * leaf, weights)
    stored = decoder.with_weights(doubled).trainable_weights()
    holds(agree(stored, doubled), breach="`with_weights` must set the `trainable_weights`")
    if (form := decoder.affine_form()) is not None:
        affine = np.asarray(codes) @ np.asarray(form[0]) + np.asarray(form[1])
        holds(agree(affine, rows), breach="`affine_form` must agree with `__call__`")
    if codebook.sizes is not None:
        named = decode_kept(scheme, codebook.locate(codes), np.float32).reshape(PROBES, -1)
        holds(agree(named, rows), breach="`decode_member` must agree with `__call__`")
    if not is_own(type(decoder).as_layers):
        x = np.asarray(codes)
        for layer in decoder.as_layers():
            bias = 0 if layer.bias is None else np.asarray(layer.bias)
            x = np.asarray(layer.activation.function(x @ np.asarray(layer.kernel) + bias))
        holds(agree(x, rows), breach="`as_layers` must agree with `__call__`")
    if supplies(decoder, Decoder.with_layers) and has_layers(decoder):
        halved = jax.tree.map(lambda leaf: leaf / 2, decoder.as_layers())
        stored = decoder.with_layers(halved).as_layers()
        holds(agree(stored, halved), breach="`with_layers` must set the weights of `as_layers`")
