"""How far a row's error may move when the row is encoded and decoded in another batch shape.

XLA orders its sums by the shapes of their arrays, so each shape rounds in its own way.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxcode._core import Mask, cast_floats, epsilon, masked, norm
from jaxcode._encoding import is_lookup
from jaxcode._scheme import Scheme, decode_rows
from jaxcode._union import part_codes, parts_of
from jaxcode.decoders._quantizer import as_quantizer
from jaxcode.sets._codes import Codes, as_vectors
from jaxcode.solvers._solver import Solver, stopping_slack

# In roundings of each entry of the code: how far the decoder's own sums may move its output,
_DECODER_ROUNDINGS = 4
# and how far a solver's may move the code. At a minimum that adds to the error only its square.
_SOLVER_ROUNDINGS = 16
_NUDGE = 1024  # The step of the finite difference, in the same unit.
_SUM_ROUNDINGS = 8  # Times the root of a sum's length, since its roundings mostly cancel.


def decode_with_drift(
    scheme: Scheme, codes: Codes, dtype: DTypeLike, mask: Mask = None, context: Array | None = None
) -> tuple[Float[Array, "rows d"], Float[Array, " rows"]]:
    """The flat rows, and how far another order of the decoder's sums may move each."""
    rows, moves = decode_with_moves(scheme, codes, dtype, context)
    if is_lookup(scheme):  # XLA would take the norms of these zeros while it compiles, slowly.
        return rows, jnp.zeros(len(rows), rows.dtype)
    return rows, norm(masked(moves, mask))


def decode_with_moves(
    scheme: Scheme, codes: Codes, dtype: DTypeLike, context: Array | None = None
) -> tuple[Float[Array, "rows d"], Float[Array, "rows d"]]:
    """The same, entry by entry."""
    scheme = cast_floats(scheme, dtype)
    rows = decode_rows(scheme, codes, dtype, context)
    if is_lookup(scheme):
        return rows, jnp.zeros_like(rows)
    if parts := parts_of(scheme):
        chosen = [codes[:, 0] == tag for tag in range(len(parts))]
        by_part = [
            decode_with_moves(part, part_codes(part, codes[:, 1:], own), dtype)[1]
            for part, own in zip(parts, chosen, strict=True)
        ]
        return rows, jnp.select([own[:, None] for own in chosen], by_part)
    # The entries shrink by unequal shares, so that terms which cancel in the row do not here.
    if as_quantizer(scheme.decoder):  # Its codes only name the terms.
        weights = scheme.decoder.trainable_weights()
        weights = jax.tree.map(lambda own: own * _shrinking(own.shape, dtype), weights)
        nudged = decode_rows(
            scheme.replace(decoder=scheme.decoder.with_weights(weights)), codes, dtype
        )
    else:
        factors = _shrinking((1, scheme.codebook.dim), dtype)
        vectors = as_vectors(scheme.codebook, codes, dtype)
        nudged = decode_rows(scheme, vectors * factors, dtype, context)
    moves = nudged - rows
    # A nudged code may have left the codebook, and the decoder need not work there.
    return rows, jnp.where(jnp.isfinite(moves), moves, 0) * (_DECODER_ROUNDINGS / _NUDGE)


def _shrinking(shape: tuple[int, ...], dtype: DTypeLike) -> Float[Array, "..."]:
    shares = 1 + jnp.cos(jnp.arange(math.prod(shape), dtype=dtype)).reshape(shape) / 2
    return 1 - _NUDGE * epsilon(dtype) * shares


def past_summation(errors: Any, width: int, dtype: DTypeLike) -> Any:
    """Raise errors past what another order of summing their `width` squares may give."""
    return errors * (1 + _SUM_ROUNDINGS * math.sqrt(width - 1) * epsilon(dtype))


def past_solver(
    errors: Float[np.ndarray, " rows"], drift: Float[np.ndarray, " rows"], solver: Solver
) -> Float[np.ndarray, " rows"]:
    """Raise errors past those of the other codes at which the solver may stop."""
    if (slack := stopping_slack(solver)) is None:
        return errors
    rounding = drift * (_SOLVER_ROUNDINGS / _DECODER_ROUNDINGS)
    return errors * (1 + float(slack)) + rounding**2
