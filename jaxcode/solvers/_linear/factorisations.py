"""Factorisations of one row's small matrices, as plain loops that `vmap` runs for many at once.

The library's routines do not batch well. On a CPU, two threads that each hand LAPACK a batch can
deadlock, and CUDA decomposes any but the smallest matrices one at a time.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import LoopState, binary_magnitude, divide, epsilon

_DEPENDENT = 2  # So many roundings are all that is left of a vector in the span of others.


def inverse_cholesky(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The inverse of a semidefinite matrix's lower Cholesky factor, with zeros for a lost pivot.

    Its accuracy depends on the matrix's condition number once the diagonal is scaled to 1.
    """
    places = jnp.arange(len(matrix))

    def border(place: Array, inverse: Array) -> Array:
        parts = inverse @ matrix[place]
        pivot = matrix[place, place] - jnp.sum(parts**2)
        is_lost = pivot <= _DEPENDENT * epsilon(matrix) * matrix[place, place]
        scale = jnp.where(is_lost, 0, lax.rsqrt(jnp.where(is_lost, 1, pivot)))
        return inverse.at[place].set(jnp.where(places == place, 1, -parts @ inverse) * scale)

    return lax.fori_loop(0, len(matrix), border, jnp.zeros_like(matrix))


def invert(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The inverse of a semidefinite matrix, on the coordinates that are independent."""
    factor = inverse_cholesky(matrix)
    return factor.T @ factor


def largest_eigenvalue_bound(matrix: Float[Array, "m m"]) -> Float[Array, ""]:
    """The lesser of Gershgorin's bound and the trace, for a semidefinite matrix."""
    return jnp.minimum(jnp.max(jnp.sum(jnp.abs(matrix), 1)), jnp.trace(matrix))


def gram_schmidt(atoms: Float[Array, "k d"]) -> tuple[Float[Array, "m d"], Float[Array, "k m"]]:
    """An orthonormal basis of m = min(k, d) vectors, and the atoms' coordinates in it.

    This is QR with pivoting, so each column of coordinates is led by the longest remainder. Every
    atom is reproduced to the rounding of its own length. Vectors beyond the rank are zero.
    """
    k, width = atoms.shape
    units = binary_magnitude(atoms, 1)
    atoms = atoms / units
    ones = jnp.ones_like(atoms[0])
    noise = (_DEPENDENT * epsilon(atoms)) ** 2 * (atoms**2 @ ones)

    def eliminate(place: Array, state: LoopState) -> LoopState:
        remainders, waiting, basis, coordinates = state
        squares = remainders**2 @ ones  # XLA's product is several times faster than its sum.
        waiting &= squares > noise
        pivot = jnp.argmax(jnp.where(waiting, jnp.sqrt(squares) * units[:, 0], -1))
        # A second pass keeps the basis orthogonal. If it removes much, the remainder was rounding.
        direction = remainders[pivot] - (basis @ remainders[pivot]) @ basis
        length = jnp.sqrt(jnp.sum(direction**2))
        is_new = waiting[pivot] & (4 * length**2 > squares[pivot])
        direction = divide(direction, jnp.where(is_new, length, 0))
        parts = jnp.where(waiting, remainders @ direction, 0)
        return (
            remainders - parts[:, None] * direction[None],
            waiting & (jnp.arange(k) != pivot),
            basis.at[place].set(direction),
            coordinates.at[place].set(parts),
        )

    size = min(k, width)
    empty = jnp.zeros((size, width), atoms.dtype), jnp.zeros((size, k), atoms.dtype)
    _, _, basis, coordinates = lax.fori_loop(0, size, eliminate, (atoms, jnp.ones(k, bool), *empty))
    return basis, coordinates.T * units


def back_substitute(
    upper: Float[Array, "m m"], values: Float[Array, " m"], rank: Array | int
) -> Float[Array, " m"]:
    """Solve upper @ x = values in the first `rank` entries. A zero on the diagonal gives a zero."""

    def solve(step: Array, x: Array) -> Array:
        place = rank - 1 - step
        return x.at[place].set(
            divide(values[place] - jnp.sum(upper[place] * x), upper[place, place])
        )

    return lax.fori_loop(0, rank, solve, jnp.zeros_like(values))
