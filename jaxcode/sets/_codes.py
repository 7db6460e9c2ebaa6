"""Codes as they are kept: a finite codebook's as integer indices, and any other's as vectors."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode._core import is_integer, is_traced, namespace
from jaxcode._rows import as_array
from jaxcode.sets._set import Set, structure

Codes: TypeAlias = Float[Array, "rows k"] | Int[Array, "rows factors"]
NO_INDEX = -1


def compact(codebook: Set, codes: Codes) -> Codes:
    """Members as they are kept, from either form."""
    if codebook.sizes is None:
        return codes
    named = codes if is_integer(codes) else codebook.locate(codes)
    return named.reshape(codes.shape[0], len(codebook.sizes)).astype(jnp.int32)


def as_vectors(codebook: Set, codes: Codes, dtype: DTypeLike) -> Float[Array, "rows k"]:
    """Members as vectors, from either form."""
    return codebook.members(compact(codebook, codes), dtype) if is_integer(codes) else codes


def as_indices(
    codebook: Set, value: ArrayLike | None, name: str, *, may_lack: bool
) -> Int[Array, "*batch factors"]:
    """Indices in the form in which `encode` gives them, checked, and with an axis of factors.

    `may_lack` says whether a row may have no code.
    """
    indices = as_array(value, name)
    indices = indices if indices.size else indices.astype(np.int32)
    if codebook.sizes is None or not is_integer(indices):
        raise ValueError(f"{name} must be integers that name members of a finite codebook")
    factors = len(codebook.sizes)
    indices = indices[..., None] if factors == 1 else indices
    if indices.shape[-1:] != (factors,):
        raise ValueError(f"{name} must have a last axis of {factors}, not shape {indices.shape}")
    if is_traced(indices):
        return indices
    given = np.asarray(indices)
    if not (in_range(codebook.sizes, given) | (may_lack & lacks_code(given))).all():
        hint = "; -1 marks a row with no code, so pass the Encoding itself" * bool(
            lacks_code(given).any()
        )
        raise ValueError(
            f"{name} must lie from 0 to under the codebook's sizes, {codebook.sizes}{hint}"
        )
    return indices


def lacks_code(indices: Int[Array | np.ndarray, "*batch factors"]) -> Any:
    """Which rows have the index -1, which `encode` gives to a row that it cannot encode."""
    return (indices == NO_INDEX).all(-1)


def in_range(
    sizes: Sequence[int] | None, indices: Int[Array | np.ndarray, "*batch factors"]
) -> Any:
    """Which indices name a member of a codebook of these sizes."""
    return ((indices >= 0) & (indices < np.broadcast_to(sizes or 0, indices.shape))).all(-1)


def combine(
    codebook: Set, indices: Int[Array, " factors"], atoms: Float[Array, "k d"]
) -> Float[Array, " d"]:
    """member @ atoms, for the member that these indices name. One-hot members are never built."""
    form = structure(codebook)
    if form.factors:
        own_indices = split(indices, [len(factor.sizes or ()) for factor in form.factors], 0)
        parts = map(combine, form.factors, own_indices, factor_atoms(form.factors, atoms))
        return jnp.stack(list(parts)).sum(0)
    if form.is_one_hot:
        return atoms[indices[0]]
    return jnp.matmul(codebook.members(indices, atoms.dtype), atoms, precision="highest")


def factor_atoms(factors: Sequence[Set], atoms: Float[Array, "k d"]) -> list[Float[Array, "_ d"]]:
    """The atoms that belong to each factor of a product."""
    return split(atoms, [factor.dim for factor in factors], 0)


def split(x: Array, lengths: Sequence[int], axis: int) -> list[Array]:
    """An array, cut into runs of these lengths."""
    return namespace(x).split(x, list(itertools.accumulate(lengths))[:-1], axis)


def code_type(codes: Codes | np.ndarray, dtype: DTypeLike) -> DTypeLike:
    """The type in which kernels take these codes, if they take floats in `dtype`."""
    return np.int32 if is_integer(codes) else dtype
