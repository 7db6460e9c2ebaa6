"""`decode`: rows from codes, or from a finite codebook's indices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxcode._binding import with_context
from jaxcode._core import cast_floats, finite_rows, is_integer, is_traced, kernel, public
from jaxcode._encoding.derivative import borrowing
from jaxcode._encoding.on_support import on_support
from jaxcode._encoding.result import Encoding, stored_codes
from jaxcode._origin import centred, origin_of
from jaxcode._rows import Rows, Stored, as_array, context_arrays, map_rows, on_host, working_type
from jaxcode._scheme import Scheme, check_scheme, decode_rows, output_domain, unannotated
from jaxcode.decoders._blockwise import picks_one_atom_per_block
from jaxcode.decoders._decoder import has_affine_form, is_built_in
from jaxcode.sets import Set
from jaxcode.sets._codes import NO_INDEX, Codes, as_indices, code_type, in_range
from jaxcode.sets._set import structure
from jaxcode.sets._sparse_codes import SparseCodes


@public
def decode(
    scheme: Scheme,
    codes: Float[ArrayLike, "*batch k"] | Encoding | None = None,
    *,
    indices: Int[ArrayLike, "..."] | None = None,
    support: Int[ArrayLike, "*batch nonzeros"] | None = None,
    values: Float[ArrayLike, "*batch nonzeros"] | None = None,
    context: PyTree = None,
) -> Float[Array, "..."]:
    """The row f(h) for each code h on the last axis, projected onto the scheme's domain.

    Args:
        scheme: the decoder and its domain.
        codes: of shape (*batch, k), which are not projected onto the codebook; or an `Encoding`,
            in which a row with no code gives a row of NaN.
        indices: in place of `codes`, members of a finite codebook as `Encoding.indices` names
            them. No one-hot code is built. Under `jit`, an index out of range gives a row of NaN.
        support, values: in place of `codes`, their nonzero entries, as an `Encoding` has them. The
            values at a place that is named twice add up.
        context: as for `encode`. Its rows go with the first axis of the codes. Beside a single
            code, it has no axis of rows.

    Returns:
        An array of shape (*batch, *row_shape). If the scheme keeps an origin, then outside `jit`
        it is NumPy's, in float64.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Ball(1), jc.decoders.Linear([[2.0, 4.0]]), jc.sets.Box(2))
    >>> jc.decode(scheme, [[0.125], [0.5]]).tolist()
    [[0.25, 0.5], [1.0, 1.0]]
    >>> centres = jc.Scheme(jc.sets.Basis(2), jc.decoders.Linear([[3.0], [7.0]]))
    >>> jc.decode(centres, indices=[1, 1, 0]).tolist()
    [[7.0], [7.0], [3.0]]
    """
    check_scheme(scheme)
    is_sparse = support is not None or values is not None
    if (codes is not None) + (indices is not None) + is_sparse != 1:
        raise ValueError("decode takes either codes or indices, or else support and values")
    dtype = output_type(scheme)
    read_as: DTypeLike
    if is_encoding := isinstance(codes, Encoding):
        dtype = working_type(codes.errors)
        indices, support, values = codes.indices, codes.support, codes.values
        if support is not None and (k := stored_codes(codes).dim) != scheme.codebook.dim:
            raise ValueError(f"codes must have a last axis of {scheme.codebook.dim}, not {k}")
        is_sparse = support is not None
        codes = codes.codes if indices is None and not is_sparse else None
    places = None
    if is_sparse:
        places, array = _as_sparse_codes(scheme.codebook, support, values)
        read_as = dtype = working_type(array)
    elif codes is not None:
        array = _as_codes(scheme.codebook, codes)
        read_as = dtype = working_type(array)
    else:
        array = as_indices(scheme.codebook, indices, "indices", may_lack=is_encoding)
        read_as = code_type(array, dtype)
    scheme, context = for_each_code(scheme, array, context)
    return _decode(scheme, array, read_as, dtype, context, places)


def for_each_code(scheme: Scheme, codes: Codes, context: PyTree) -> tuple[Scheme, Stored]:
    """The scheme for this context, and a flat one for each code or for all."""
    if context is None:
        return scheme, None
    if codes.ndim == 1:
        codes, context = codes[None], jax.tree.map(lambda x: x[None], context_arrays(context))
    scheme, found = with_context(scheme, context)
    flat: Any = Rows.of(codes, "codes", empty=True, context=found).context
    copies = math.prod(codes.shape[1:-1])
    return scheme, flat if copies == 1 or flat.shape[0] == 1 else flat.repeat(copies, 0)


def output_type(scheme: Scheme) -> np.dtype:
    """The type of rows that are decoded from indices: the decoder's own."""
    leaves = jax.tree.leaves(scheme.decoder)
    return np.result_type(np.float32, *(working_type(x) for x in leaves if hasattr(x, "dtype")))


def decode_kept(
    scheme: Scheme, codes: Codes, dtype: DTypeLike, context: Stored | None = None
) -> Float[Array, "..."]:
    """`decode`, for codes as they are kept, and flat contexts."""
    return _decode(scheme, codes, code_type(codes, dtype), dtype, context)


def _decode(
    scheme: Scheme,
    codes: Codes,
    read_as: DTypeLike,
    dtype: DTypeLike,
    context: Stored | None,
    support: Array | None = None,
) -> Array:
    def outputs(near: Scheme) -> Array:
        shared = near, np.zeros((), dtype)
        flat = -1, codes.shape[-1]
        arrays = [codes.reshape(flat), context, None if support is None else support.reshape(flat)]
        width = decoding_width(scheme, read_as)
        rows = map_rows(_decode_chunk, shared, arrays, (read_as, dtype, np.int32), width)
        return rows.reshape(codes.shape[:-1] + scheme.decoded_shape)

    plain = unannotated(scheme).replace(starts=None, loss=None, domain=output_domain(scheme))
    return about_origin(outputs, plain, dtype)


def about_origin(outputs: Callable[[Scheme], Array], scheme: Scheme, dtype: DTypeLike) -> Any:
    """Some of a scheme's outputs, to which any origin that it keeps is added last, in float64."""
    origin = origin_of(scheme) if dtype == np.float32 else None
    rows = outputs(centred(scheme, origin))
    if origin is None:
        return rows
    origin = np.broadcast_to(origin.reshape(scheme.decoded_shape), rows.shape)
    return rows + origin.astype(dtype) if is_traced(rows) else on_host(rows) + origin


def decoding_width(scheme: Scheme, read_as: DTypeLike) -> int:
    """How many numbers decoding holds for each row, from codes of this type."""
    builds_no_codes = np.issubdtype(read_as, np.integer) and is_lookup(scheme)
    return max(scheme.width, 1 if builds_no_codes else scheme.codebook.dim)


def is_lookup(scheme: Scheme) -> bool:
    """Whether decoding reads a table and sums nothing, so that every batch shape agrees."""
    codebook, decoder = scheme.codebook, scheme.decoder
    if not is_built_in(decoder) or not (scheme.domain is None or structure(scheme.domain).is_box):
        return False
    one_atom = has_affine_form(decoder) and structure(codebook).is_one_hot
    return one_atom or picks_one_atom_per_block(decoder, codebook)


def _as_codes(codebook: Set, codes: ArrayLike) -> Float[Array, "*batch k"]:
    if hasattr(type(codes), "codes"):
        raise ValueError(f"codes must be an array, not {type(codes).__name__}; pass its .codes")
    array = as_array(codes, "codes")
    if array.shape[-1:] != (codebook.dim,):
        hint = "; pass indices as indices=" if codebook.sizes and is_integer(array) else ""
        raise ValueError(
            f"codes must have a last axis of {codebook.dim}, not shape {array.shape}{hint}"
        )
    return array


def _as_sparse_codes(
    codebook: Set, support: ArrayLike | None, values: ArrayLike | None
) -> tuple[Int[Array, "*batch nonzeros"], Float[Array, "*batch nonzeros"]]:
    if support is None or values is None:
        raise ValueError("decode takes support and values together")
    places, entries = as_array(support, "support"), as_array(values, "values")
    if not is_integer(places) or places.shape != entries.shape or places.shape[-1:] in ((), (0,)):
        raise ValueError(
            "support must be integers with the shape of values, which ends in an axis of nonzeros; "
            f"not {places.dtype}{list(places.shape)} beside {list(entries.shape)}"
        )
    if not (is_traced(places) or _names_atoms(codebook, on_host(places)).all()):
        raise ValueError(f"support must lie from 0 to {codebook.dim - 1}, or be -1 in a spare slot")
    return places, entries


def _names_atoms(codebook: Set, support: Any) -> Any:
    least = NO_INDEX if support.dtype.kind == "i" else 0
    return ((support < codebook.dim) & (support >= least)).all(-1)


@kernel
def _decode_chunk(
    shared: tuple[Scheme, Array],
    count: Array,
    codes: Codes,
    context: Array | None,
    support: Array | None,
) -> Array:
    scheme, zero = shared
    shape = len(codes), *scheme.decoded_shape
    is_code = in_range(scheme.codebook.sizes, codes) if is_integer(codes) else finite_rows(codes)
    if support is not None:
        is_code &= _names_atoms(scheme.codebook, support)
        sparse = SparseCodes(support, codes, scheme.codebook.dim)
        scheme, codes, context = on_support(scheme, sparse, context)
    # A row with no code borrows one that works, so that its gradient is 0 and not 0 * NaN.
    codes, context = borrowing(is_code, (codes, context))
    rows = decode_rows(cast_floats(scheme, zero.dtype), codes, zero.dtype, context)
    return jnp.where(is_code[:, None], rows, jnp.nan).reshape(shape)
