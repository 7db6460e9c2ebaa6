"""A sparse codebook's codes as they are kept: the places of their nonzeros, and those values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int
from scipy import sparse

from jaxcode._core import Pytree, static, where
from jaxcode.sets._codes import NO_INDEX
from jaxcode.sets._set import Set, structure


class SparseCodes(Pytree):
    """A slot that is not used has the place -1 and the value 0. A row with no code has NaN."""

    support: Int[Array, "*rows nonzeros"]
    values: Float[Array, "*rows nonzeros"]
    dim: int = static()


def most_nonzeros(codebook: Set) -> int:
    """The most entries of a member that are not 0."""
    return structure(codebook).nonzeros or codebook.dim


def parts_of_codes(codes: Any) -> tuple[Array, Int[Array, "*rows nonzeros"] | None]:
    """Sparse codes' values and support; or other codes, and None."""
    return (codes.values, codes.support) if isinstance(codes, SparseCodes) else (codes, None)


def as_sparse(codebook: Set, codes: Float[Array, "rows k"] | SparseCodes) -> SparseCodes:
    """Members of a sparse codebook, from either form."""
    if isinstance(codes, SparseCodes):
        return codes
    sizes = where(jnp.isnan(codes), jnp.inf, jnp.abs(lax.stop_gradient(codes)))
    sizes, support = lax.top_k(sizes, most_nonzeros(codebook))
    values = jnp.take_along_axis(codes, support, 1)
    return SparseCodes(where(sizes > 0, support, NO_INDEX), values, codebook.dim)


def as_dense(codes: Any) -> Any:
    """Sparse codes as vectors. Codes in any other form are left as they are."""
    if not isinstance(codes, SparseCodes):
        return codes

    def spread(support: Array, values: Array) -> Array:
        zeros = jnp.full(codes.dim, jnp.sum(0 * lax.stop_gradient(values)))
        return zeros.at[support].add(values, mode="drop", wrap_negative_indices=False)

    for _ in codes.values.shape[:-1]:
        spread = jax.vmap(spread)
    return spread(codes.support, codes.values)


def as_matrix(codes: SparseCodes) -> sparse.csr_array:
    """Concrete codes as SciPy's matrix."""
    support, values = jax.device_get((codes.support, codes.values))
    rows, slots = (support != NO_INDEX).nonzero()
    entries = values[rows, slots], (rows, support[rows, slots])
    return sparse.csr_array(entries, (len(support), codes.dim))
