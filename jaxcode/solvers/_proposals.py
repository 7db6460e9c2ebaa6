"""Starts from a prepared scheme's encoder, for as long as that knows the decoder."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcode._core import (
    cast_floats,
    choose,
    epsilon,
    finite_rows,
    is_brief,
    is_traced,
    is_tracing,
    kernel,
    small_job,
)
from jaxcode._encoder import WITNESSES
from jaxcode._scheme import Scheme, over_rows

_DRIFT = 0.02  # How far an output may have moved, in the encoder's unit,
_ROUNDINGS = 8  # beyond so many roundings.


def some_starts(scheme: Scheme, count: int) -> Float[Array, "count k"]:
    """So many of a prepared scheme's starts, evenly spaced, as members of the codebook."""
    assert scheme.starts is not None
    places = np.linspace(0, len(scheme.starts) - 1, count).astype(int)
    return scheme.codebook.project(scheme.starts[places])


def witnesses(scheme: Scheme) -> Float[Array, "witnesses d"]:
    """A few decoded starts, with 0 for an entry that is not finite."""
    rows = jax.vmap(scheme.row)(some_starts(scheme, WITNESSES))
    return jnp.where(jnp.isfinite(rows), rows, 0)


def is_current(scheme: Scheme) -> bool | Bool[Array, ""]:
    """Whether a prepared scheme still decodes its starts about as it did then."""
    encoder = scheme.encoder
    assert encoder is not None
    if encoder.witnesses is None:
        return True
    rounding = _ROUNDINGS * epsilon(encoder.witnesses) * jnp.abs(encoder.witnesses)
    moves = jnp.abs(witnesses(scheme) - encoder.witnesses)
    return jnp.all(moves <= _DRIFT * encoder.unit + rounding)


@kernel
def _is_current(scheme: Scheme) -> Bool[Array, ""]:
    assert scheme.encoder is not None
    return jnp.asarray(is_current(cast_floats(scheme, scheme.encoder.unit.dtype)))


def with_checked_encoder(scheme: Scheme) -> Scheme:
    """Outside `jit`, settle whether the encoder is current, so that only one case is compiled."""
    if (
        scheme.encoder is None
        or scheme.encoder.witnesses is None
        or is_traced(scheme)
        or is_tracing()
    ):
        return scheme
    with small_job(is_brief(scheme.width)):
        current = _is_current(scheme)
    return scheme.replace(encoder=scheme.encoder.replace(witnesses=None) if current else None)


def proposed(scheme: Scheme, rows: Float[Array, "rows d"]) -> Float[Array, "rows k"]:
    """For each row, the better of the encoder's guess and the nearest start.

    Where distant codes decode alike, a guess falls between them, and the start does not.
    """
    assert scheme.encoder is not None and scheme.starts is not None
    guesses, nearest = scheme.encoder(rows)
    starts = scheme.starts[nearest]
    codes = scheme.codebook.project(
        jnp.stack([choose(finite_rows(guesses), guesses, starts), starts])
    )
    guessed, stored = over_rows(
        scheme, jax.vmap(scheme.error, (0, None)), codes.swapaxes(0, 1), rows
    ).T
    return choose(guessed < jnp.nan_to_num(stored, nan=jnp.inf), *codes)
