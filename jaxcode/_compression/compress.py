"""`compress` and `decompress`."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, UInt8

from jaxcode._compression.packing import Packing, packed_rows
from jaxcode._core import Mask, cast_floats, is_traced, kernel, masked, public, static_kernel
from jaxcode._encoding import (
    Chunk,
    Problem,
    Shared,
    about_origin,
    decoding_width,
    encode_chunk,
    output_type,
    run_solver,
    solve_chunk,
)
from jaxcode._rows import Rows, is_array, map_blocks, map_rows
from jaxcode._scheme import Scheme, decode_rows, unannotated
from jaxcode.solvers import Solver


@public
def compress(
    scheme: Scheme, data: Float[ArrayLike, "rows ..."], *, solver: Solver | None = None
) -> UInt8[Array, "rows nbytes"]:
    """Encode rows with a finite codebook, and pack each row's indices into a few bytes.

    Each index takes the fewest bits that hold its range, least significant bit first, with no gaps.
    Every row takes the same whole number of bytes, so any row can be read alone.

    Args:
        scheme: one from `quantizer`, `kmeans` or `product_quantizer`; its codebook is finite.
        data: one row per entry of the first axis; or an iterable of such batches. A row with gaps,
            as for `encode`, gets the code that best fits its observed entries.
        solver: as for `encode`. For a quantizer, `solvers.Beam(width)` trades time for error.

    Returns:
        A uint8 array of shape (rows, nbytes).

    Raises:
        ValueError: names the first row that is not finite. Under `jit`, the call fails with that
            message when it runs, by a callback to the host.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Basis(3), jc.decoders.Linear([[0.0], [5.0], [9.0]]))
    >>> packed = jc.compress(scheme, [[8.0], [4.0]])
    >>> packed.tolist(), jc.decompress(scheme, packed).tolist()
    ([[2], [1]], [[9.0], [5.0]])
    """
    packing = Packing.of(scheme)
    problem = Problem.of(scheme, data)
    rows = problem.rows
    is_plain = isinstance(rows.values, np.ndarray) and rows.mask is None
    if is_plain and (bad := rows.fingerprint[1]) is not None:
        raise _refusal(bad, rows.dtype)  # Before a long search, rather than after it.
    packed, flags = run_solver(_PackingKernel(packing), problem, solver)
    if is_traced(flags):
        return packed + _guard(jnp.isnan(flags), rows.dtype)
    if (refused := np.isnan(rows.source.everyones(flags))).any():
        raise _refusal(int(np.argmax(refused)), rows.dtype)
    return packed


def _refusal(row: int, dtype: DTypeLike) -> ValueError:
    return ValueError(
        f"row {row} of data is not finite, so it has no code: it holds NaN or an infinity, "
        f"or its square is past {np.dtype(dtype)}"
    )


def _guard(refused: Bool[Array, " rows"], dtype: DTypeLike) -> UInt8[Array, ""]:
    """0, or an exception at run time. Any bytes may be a code, so none can mark a fault."""

    def check(row: np.ndarray) -> np.uint8:
        if row < len(refused):
            raise _refusal(int(row), dtype)
        return np.uint8(0)

    first = jnp.min(
        jnp.where(refused, jnp.arange(len(refused)), len(refused)), initial=len(refused)
    )
    zero = jnp.zeros((), np.uint8)
    return lax.cond(
        first < len(refused),
        lambda: jax.pure_callback(check, zero, first, vmap_method="sequential"),
        lambda: zero,
    )


@dataclasses.dataclass(frozen=True)
class _PackingKernel:
    """Equal ones share a compilation."""

    packing: Packing

    def __call__(
        self, shared: Shared, count: Array, rows: Array, init: None, mask: Mask, context: None
    ) -> Chunk:
        return _compress_chunk(shared, count, rows, mask, self.packing)


_search = functools.partial(solve_chunk, measures=False)


@static_kernel("packing")
def _compress_chunk(
    shared: Shared, count: Array, rows: Array, mask: Mask, packing: Packing
) -> Chunk:
    """Bytes in place of a solution, and 1 or NaN in place of errors, so that nothing is decoded."""
    rows = lax.stop_gradient(rows)
    indices = encode_chunk(shared, count, rows, None, mask, None, solve=_search).solution.codes
    rows = masked(rows, mask)
    flags = jnp.where(jnp.isfinite(jnp.sum(rows**2, 1)), jnp.ones(len(rows), rows.dtype), jnp.nan)
    return Chunk(packing.pack(indices.reshape(len(rows), -1)), flags, jnp.zeros(len(rows), bool))


@public
def decompress(scheme: Scheme, packed: UInt8[ArrayLike, "*batch nbytes"]) -> Float[Array, "..."]:
    """The rows that these bytes stand for.

    Args:
        scheme: the one that `compress` was given.
        packed: uint8, with a row's bytes on the last axis; or an iterable of such batches of rows.

    Returns:
        An array of shape (*batch, *row_shape), as from `decode`.

    Raises:
        ValueError: for bytes of the wrong width or type, or that name no member of the codebook.
            Under `jit`, bytes that name no member give a row of NaN.
    """
    packing = Packing.of(scheme)
    given = packed_rows(packing, packed)
    flat = Rows(given.reshape(-1, packing.nbytes) if is_array(given) else given)
    dtype, width = output_type(scheme), decoding_width(scheme, np.int32)

    def outputs(near: Scheme) -> Array:
        shared = near, np.zeros((), dtype)
        rows = map_blocks(
            lambda own: map_rows(_decompress_chunk, shared, [own.values], np.uint8, width),
            shared,
            flat,
        )
        return rows.reshape(given.shape[:-1] + scheme.decoded_shape) if is_array(given) else rows

    return about_origin(outputs, unannotated(scheme).replace(starts=None), dtype)


def decoded_bytes(
    scheme: Scheme, packed: UInt8[Array, "rows nbytes"], dtype: DTypeLike
) -> Float[Array, "rows d"]:
    """The flat rows, with NaN for bytes that name no member."""
    packing = Packing.of(scheme)
    rows = decode_rows(cast_floats(scheme, dtype), packing.unpack(packed), dtype)
    return (
        rows if packing.is_full else jnp.where(packing.names_member(packed)[:, None], rows, jnp.nan)
    )


@kernel
def _decompress_chunk(shared: tuple[Scheme, Array], count: Array, packed: Array) -> Array:
    scheme, zero = shared
    return decoded_bytes(scheme, packed, zero.dtype).reshape(len(packed), *scheme.decoded_shape)
