"""Errors and their largest value under a loss that is not plain squared distance.

Such a loss has no triangle inequality, so each output is moved by its own rounding, both ways.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxcode._certificates.rounding_allowance import decode_with_moves, past_summation
from jaxcode._core import Mask, cast_floats, epsilon, in_float64, kernel, static_kernel
from jaxcode._encoding import decoding_width
from jaxcode._prior import whitened
from jaxcode._rows import Rows, map_rows
from jaxcode._scheme import Scheme, decode_rows, start_codes
from jaxcode.losses import Loss, Squared
from jaxcode.sets import Set
from jaxcode.sets._codes import Codes, as_vectors, code_type
from jaxcode.sets._domain import domain_slack
from jaxcode.sets._set import structure

_WHITENING_ROUNDINGS = 8


def losses_of_codes(scheme: Scheme, rows: Rows, codes: Codes) -> Float[np.ndarray, "3 rows"]:
    """The `exact`, `measured` and `upper` of `Errors`."""
    dtype = rows.dtype
    width = decoding_width(scheme, code_type(codes, dtype))
    parts = []
    for start, part in rows.blocks():
        block, seen = part.values, part.mask
        own = codes[start : start + len(block)]
        shared = scheme, np.zeros((), dtype)
        arrays, types = [own, part.context], [code_type(own, dtype), dtype]
        found = jax.device_get(map_rows(_decoded, shared, arrays, tuple(types), width))
        with in_float64(scheme) as (wide,):
            arrays = [block, block.astype(dtype, copy=False), own, *found, seen, part.context]
            types = [float, float, code_type(own, float), float, float, float, float]
            parts.append(np.vstack(map_rows(_losses_chunk, wide, arrays, tuple(types), width)))
    exact, measured, upper = np.hstack(parts)
    return np.stack([exact, measured, past_summation(upper, scheme.width + 1, dtype)])


def worst_loss(scheme: Scheme, domain: Set, dtype: np.dtype) -> float:
    """`worst_error`, over a box that holds the domain."""
    starts = jax.device_get(_decoded_starts(scheme, dtype))
    with in_float64(scheme, domain, starts) as (scheme, domain, starts):
        worst = float(_least_largest(scheme, domain, *starts, dtype))
    return past_summation(worst, scheme.width + 1, dtype)


def allowances(scheme: Scheme, rows: Rows, codes: Codes) -> np.ndarray:
    """What rounding may add to each row's error and penalty, in another batch shape."""
    dtype = rows.dtype
    arrays = [rows.values, codes, rows.mask, rows.context]
    types = dtype, code_type(codes, dtype), dtype, dtype
    width = max(scheme.width, scheme.codebook.dim)
    return np.asarray(map_rows(_allowance_chunk, scheme, arrays, types, width), float)


@kernel
def _decoded(
    shared: tuple[Scheme, Array], count: Array, codes: Codes, context: Array | None
) -> tuple[Array, Array]:
    scheme, zero = shared
    return _with_moves(scheme, codes, zero.dtype, context)


@static_kernel("dtype")
def _decoded_starts(scheme: Scheme, dtype: np.dtype) -> tuple[Array, Array, Array]:
    codes = start_codes(cast_floats(scheme, dtype), dtype)
    return codes, *_with_moves(scheme, codes, dtype)


def _with_moves(
    scheme: Scheme, codes: Codes, dtype: DTypeLike, context: Array | None = None
) -> tuple[Array, Array]:
    outputs, moves = decode_with_moves(scheme, codes, dtype, context)
    return outputs, jnp.abs(moves) + epsilon(dtype) * jnp.abs(outputs)


def _nearby(outputs: Float[Array, "rows d"], moves: Float[Array, "rows d"]) -> list[Array]:
    return [outputs, outputs - moves, outputs + moves]


@kernel
def _losses_chunk(
    scheme: Scheme,
    count: Array,
    rows: Array,
    cast: Array,
    codes: Codes,
    working: Array,
    moves: Array,
    mask: Mask,
    context: Array | None,
) -> tuple[Float[Array, " rows"], ...]:
    if scheme.codebook.sizes is None:
        codes = scheme.codebook.project(codes)
    loss = jax.vmap(scheme.loss or Squared())
    exact = decode_rows(scheme, codes, rows.dtype, context)
    outputs = _nearby(exact, jnp.abs(working - exact) + moves)
    upper = jnp.max(jnp.stack([loss(own, row) for own in outputs for row in (rows, cast)]), 0)

    def total(terms: Float[Array, "rows d"]) -> Float[Array, " rows"]:
        return (terms if mask is None else jnp.where(mask > 0, mask * terms, 0)).sum(1)

    errors = total(loss(exact, rows))
    return errors, jnp.maximum(errors, total(loss(working, rows))), total(upper)


@static_kernel("dtype")
def _least_largest(
    scheme: Scheme, domain: Set, codes: Array, working: Array, moves: Array, dtype: np.dtype
) -> Float[Array, ""]:
    low, high = _enclosing_box(domain, dtype)
    largest = jax.vmap(lambda output: (scheme.loss or Squared()).largest(output, low, high))
    exact = decode_rows(scheme, scheme.codebook.project(codes), codes.dtype)
    outputs = _nearby(exact, jnp.abs(working - exact) + moves)
    totals = jnp.max(jnp.stack([largest(own) for own in outputs]), 0).sum(1)
    return jnp.min(jnp.where(jnp.isnan(totals), jnp.inf, totals))


def largest_between(loss: Loss, outputs: Set, rows: Set, dtype: np.dtype) -> float:
    """A bound on the loss of any output in one set against any row in another.

    A loss never falls as an output moves away from its best value, so it is largest at an end.
    """
    with in_float64(loss, outputs, rows) as (loss, outputs, rows):
        box = _enclosing_box(rows, dtype)
        ends = (loss.largest(end, *box) for end in _enclosing_box(outputs, dtype))
        return past_summation(float(jnp.maximum(*ends).sum()), rows.dim + 1, dtype)


def _enclosing_box(domain: Set, dtype: np.dtype) -> list[Float[Array, " d"]]:
    form, reach = structure(domain), domain.max_norm
    slack = domain_slack(domain, dtype)
    low = jnp.maximum(-reach if form.low is None else form.low, -reach) - slack
    high = jnp.minimum(reach if form.high is None else form.high, reach) + slack
    return [jnp.broadcast_to(end, (domain.dim,)) for end in (low, high)]


@kernel
def _allowance_chunk(
    scheme: Scheme, count: Array, rows: Array, codes: Codes, mask: Mask, context: Array | None
) -> Array:
    scheme = cast_floats(scheme, rows.dtype)
    rows = rows if mask is None else jnp.where(mask > 0, rows, 0)
    outputs, moves = _with_moves(scheme, codes, rows.dtype, context)
    loss = jax.vmap(scheme.loss or Squared())
    losses = [loss(own, rows) for own in _nearby(outputs, moves + epsilon(rows) * jnp.abs(rows))]
    rises = jnp.max(jnp.stack(losses), 0) - losses[0]
    allowance = jnp.sum(rises if mask is None else mask * rises, 1)
    if (prior := scheme.prior) is None:
        return allowance
    vectors = as_vectors(scheme.codebook, codes, rows.dtype)
    sizes = jnp.abs(vectors) + (0 if prior.mean is None else jnp.abs(prior.mean)[None])
    sizes = whitened(jax.tree.map(jnp.abs, prior.replace(mean=None)), sizes)
    blur = _WHITENING_ROUNDINGS * epsilon(rows) * jnp.linalg.norm(sizes, axis=1)
    return allowance + prior.noise * blur * (2 * jnp.sqrt(prior.surprise(vectors)) + blur)
