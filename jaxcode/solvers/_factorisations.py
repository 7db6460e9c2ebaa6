"""Factorisations of one row's small matrices, as plain loops that `vmap` runs for many at once.

The library's routines do not batch well. On a CPU, two threads that each hand LAPACK a batch can
deadlock, and CUDA decomposes any but the smallest matrices one at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import LoopState, binary_magnitude, divide, epsilon, repeat_while, where

_DEPENDENT = 2  # So many roundings are all that is left of a vector in the span of others.
_SHIFT = 16  # In eps, for each vector.
_VISIBLE_SHIFT = 0.1  # As a share of the least eigenvalue.
_VISIBLE_FLOOR = 0.01  # Likewise.
_MOST_PASSES = 4


class Cholesky(NamedTuple):
    """The upper triangle U for which U' U is some matrix, and the inverse of U'."""

    upper: Float[Array, "k k"]
    whitening: Float[Array, "k k"]

    def times(self, v: Float[Array, " k"]) -> Float[Array, " k"]:
        return (self.upper @ v) @ self.upper

    def solve(self, v: Float[Array, " k"]) -> Float[Array, " k"]:
        return (self.whitening @ v) @ self.whitening

    def is_rank_deficient(self) -> Bool[Array, ""]:
        """Whether `whitening` leaves out a direction."""
        return jnp.sum(self.whitening * self.upper) < len(self.upper) - 0.5


def cholesky(matrix: Float[Array, "k k"]) -> Cholesky:
    """Factor a semidefinite matrix a row at a time, by bordering. A pivot that is lost gives zeros.

    Its accuracy depends on the matrix's condition number once the diagonal is scaled to 1.
    """
    places = np.arange(len(matrix), dtype=np.int32)

    def entry(array: Array, place: Array) -> Array:
        return lax.dynamic_index_in_dim(array, place, keepdims=False, allow_negative_indices=False)

    def border(place: Array, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        inverse = factors[1]
        row = entry(matrix, place)
        parts, diagonal = inverse @ row, entry(row, place)
        pivot = diagonal - parts @ parts
        scale = where(pivot <= _DEPENDENT * epsilon(matrix) * diagonal, 0, lax.rsqrt(pivot))
        rows = (
            where(places == place, pivot * scale, parts),
            where(places == place, 1, -parts @ inverse) * scale,
        )
        return jax.tree.map(
            lambda whole, new: lax.dynamic_update_index_in_dim(
                whole, new, place, 0, allow_negative_indices=False
            ),
            factors,
            rows,
        )

    lower, inverse = lax.fori_loop(0, len(matrix), border, (jnp.zeros_like(matrix),) * 2)
    return Cholesky(lower.T, inverse)


def cholesky_qr(
    vectors: Float[Array, "k d"], lengths: Float[Array, " k"], ridges: Float[Array, " k"]
) -> Cholesky:
    """Factor the vectors' Gram matrix plus diag(ridges^2), to the accuracy of a QR factorisation.

    This is shifted CholeskyQR. One pass needs a shift of about eps, which hides singular values
    under its root. Where there may be some, further passes on the whitened vectors find them.
    Directions in which the vectors are dependent are filtered out of the inverse, so that a solve
    gives the solution that is shortest in units of the vectors' lengths.
    """
    identity, shift = np.eye(len(vectors), dtype=vectors.dtype), safe_shift(vectors)
    sizes = jnp.sqrt(lengths**2 + ridges**2)
    sizes = where(sizes > 0, sizes, 1)[None]
    floors = _DEPENDENT * epsilon(vectors) * sizes
    ridges = jnp.maximum(ridges[None], floors)

    def gram_after(whitening: Array) -> Array:
        whitened = jnp.concatenate([whitening @ vectors, whitening * ridges], 1)
        return whitened @ whitened.T

    def refine(state: LoopState) -> LoopState:
        passes, _, gram, (upper, whitening) = state
        factors = cholesky(gram * (1 + shift * identity))
        is_rough = shift * jnp.sum(factors.whitening**2 @ (identity * gram)) > _VISIBLE_SHIFT
        is_rough &= passes < _MOST_PASSES
        upper, whitening = factors.upper @ upper, factors.whitening @ whitening
        gram = _if_any(is_rough, lambda _: gram_after(whitening), gram)
        return passes + 1, is_rough, gram, (upper, whitening)

    gram = (vectors @ vectors.T + identity * ridges**2) / sizes / sizes.T
    first = np.int32(1), np.True_, gram, (identity * sizes, identity / sizes)
    upper, whitening = lax.while_loop(lambda state: state[1], refine, first)[3]
    # An eigenvalue of floored @ floored.T is the share of a direction's curvature that is a floor.
    floored = whitening * floors

    def filtered(whitening: Array) -> Array:
        filters = identity - floored @ floored.T
        filters = filters @ filters
        return filters @ (filters @ whitening)

    return Cholesky(upper, _if_any(jnp.sum(floored**2) > _VISIBLE_FLOOR, filtered, whitening))


def _if_any(condition: Bool[Array, ""], update: Callable[[Array], Array], value: Array) -> Array:
    """A conditional update. Unlike `lax.cond` under `vmap`, a CPU skips it if no row takes it."""
    first: LoopState = condition, value
    return repeat_while(lambda now: now[0], lambda now: (np.False_, update(now[1])), first, 1)[1]


def safe_shift(matrix: Float[Array, "k m"]) -> float:
    """By what share to raise the diagonal of a rounded Gram matrix, for it to be definite."""
    return _SHIFT * len(matrix) * epsilon(matrix)


def invert(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The inverse of a semidefinite matrix, on the coordinates that are independent."""
    factor = cholesky(matrix).whitening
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
