"""How far a row's error may move when the row is encoded and decoded in another batch shape.

XLA orders its sums by the shapes of their arrays, so each shape rounds in its own way.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxcode._core import Mask, cast_floats, epsilon, masked, norm
from jaxcode._encoding.result import Encoding
from jaxcode._scheme import Scheme
from jaxcode.decoders import Blockwise, Linear
from jaxcode.sets import Basis, Box, Product
from jaxcode.solvers._local.loop import LocalSearch
from jaxcode.solvers._solver import Iterative, Solver

# In roundings of each entry of the code: how far the decoder's own sums may move its output,
_DECODER_ROUNDINGS = 4
# and how far a solver's may move the code. At a minimum that adds to the error only its square.
_SOLVER_ROUNDINGS = 16
_NUDGE = 1024  # The step of the finite difference, in the same unit.
_SUM_ROUNDINGS = 8  # Times the root of a sum's length, since its roundings mostly cancel.
_LOCAL_TOLERANCES = 2  # A local search only estimates how far above the minimum it stops.


def compact_codes(encoding: Encoding) -> Shaped[np.ndarray, "rows ..."]:
    """The codes on the host; for a finite codebook, their indices."""
    return np.asarray(encoding.codes if encoding.indices is None else encoding.indices)


def code_width(scheme: Scheme) -> int:
    """How many numbers `decode_with_drift` holds for each row."""
    return max(scheme._width, 1 if is_lookup(scheme) else scheme.codebook.dim)


def is_lookup(scheme: Scheme) -> bool:
    """Whether decoding reads a table and sums nothing, so that every batch shape agrees."""
    codebook, decoder = scheme.codebook, scheme.decoder
    if not (scheme.domain is None or isinstance(scheme.domain, Box)):
        return False
    if type(decoder) is Blockwise and isinstance(codebook, Product):
        return decoder._follows(codebook) and all(type(own) is Basis for own in codebook.sets)
    return type(decoder) is Linear and type(codebook) is Basis


def decode_compact(scheme: Scheme, compact: Float[Array, "rows k"]) -> Float[Array, "rows d"]:
    """The flat rows for a chunk of `compact_codes`, in its float type."""
    if scheme.codebook._choices is None:
        return jax.vmap(scheme._row)(compact)
    return jax.vmap(lambda named: scheme._member(named, compact.dtype))(compact.astype(jnp.int32))


def decode_with_drift(
    scheme: Scheme, compact: Float[Array, "rows k"], mask: Mask = None
) -> tuple[Float[Array, "rows d"], Float[Array, " rows"]]:
    """`decode_compact`, and how far another order of the decoder's sums may move each row."""
    scheme = cast_floats(scheme, compact.dtype)
    rows, codes = decode_compact(scheme, compact), compact
    if is_lookup(scheme):
        return rows, jnp.zeros(len(rows), rows.dtype)
    if scheme.codebook._choices is not None:
        codes = scheme.codebook._select(compact.astype(jnp.int32), compact.dtype)
    return rows, drift_at(scheme, codes, rows, mask)


def drift_at(
    scheme: Scheme, codes: Float[Array, "rows k"], rows: Float[Array, "rows d"], mask: Mask = None
) -> Float[Array, " rows"]:
    """How far a few roundings of each entry of the codes move their decoded rows."""
    # The entries shrink by unequal shares, so that terms which cancel in the row do not here.
    shares = 1 + np.cos(np.arange(codes.shape[1])) / 2
    factors = jnp.asarray(1 - _NUDGE * epsilon(codes) * shares, codes.dtype)
    moves = masked(jax.vmap(scheme._row)(codes * factors[None]) - rows, mask)
    # A nudged code may have left the codebook, and the decoder need not work there.
    return norm(jnp.where(jnp.isfinite(moves), moves, 0)) * (_DECODER_ROUNDINGS / _NUDGE)


def past_summation(errors: Any, width: int, dtype: Any) -> Any:
    """Raise errors past what another order of summing their `width` squares may give."""
    return errors * (1 + _SUM_ROUNDINGS * math.sqrt(width - 1) * epsilon(dtype))


def past_solver(
    errors: Float[np.ndarray, " rows"], drift: Float[np.ndarray, " rows"], solver: Solver
) -> Float[np.ndarray, " rows"]:
    """Raise errors past those of the other codes at which the solver may stop."""
    if not isinstance(solver, Iterative):
        return errors
    tolerances = _LOCAL_TOLERANCES if isinstance(solver, LocalSearch) else 1
    rounding = drift * (_SOLVER_ROUNDINGS / _DECODER_ROUNDINGS)
    return errors * (1 + tolerances * float(solver.tolerance)) + rounding**2
