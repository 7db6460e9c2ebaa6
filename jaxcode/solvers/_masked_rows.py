"""Masks for the linear solvers: each row has a small linear problem of its own."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import CACHE_NUMBERS, Scalar, divide, epsilon, magnitude, norm, profile
from jaxcode._rows import in_blocks
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.sets._set import affine_dim
from jaxcode.solvers._factorisations import (
    cholesky,
    gram_schmidt,
    invert,
    largest_eigenvalue_bound,
)
from jaxcode.solvers._iterate import update_rows
from jaxcode.solvers._reduction import ROUNDINGS, Reduction, Regression, centred_atoms
from jaxcode.solvers._solver import Batch

T = TypeVar("T")

_WELL_CONDITIONED = 300  # A Gram matrix serves only if its condition number is under this.
_QR_ROWS = 4  # On a CPU, so few that their atoms stay in cache.


class MaskedProblem(NamedTuple):
    """A row's error is |target - h @ atoms|^2 + rest. The atoms' columns fall in size."""

    atoms: Float[Array, "*rows k m"]
    target: Float[Array, "*rows m"]
    rest: Float[Array, " *rows"]  # An estimate, on the low side.
    backward_error: Float[Array, " *rows"]  # Relative to the longest column.

    @classmethod
    def of(cls, atoms: Float[Array, "k d"], row: Float[Array, " d"]) -> "MaskedProblem":
        """Reduce |row - h @ atoms|^2 by Gram-Schmidt, which is accurate for any atoms."""
        basis, coordinates = gram_schmidt(atoms)
        target = basis @ row
        rounding = jnp.asarray(ROUNDINGS * epsilon(row), row.dtype)
        rest = jnp.sum((row - target @ basis) ** 2) - rounding**2 * jnp.sum(row**2)
        return cls(coordinates, target, jnp.maximum(rest, 0), rounding)

    def factored(self) -> tuple["RowAtoms", Float[Array, " m"], Float[Array, ""]]:
        """The atoms, the target and the rest, in units of the longest column."""
        unit = magnitude(self.atoms)
        matrix = self.atoms / unit
        gains = jnp.sqrt(jnp.sum(matrix**2, 0))
        largest = jnp.maximum(jnp.max(gains), 1)
        unit, gains = unit * largest, gains / largest
        gains = jnp.where(gains > self.backward_error, gains, 0)
        matrix = jnp.where(gains[None] > 0, matrix / largest, 0)
        gram, lengths = matrix.T @ matrix, jnp.sqrt(jnp.sum(matrix**2, 1))
        atoms = RowAtoms(matrix, gram, invert(gram), gains, lengths, self.backward_error)
        target = self.target / unit
        rest = self.rest / unit / unit + jnp.sum(jnp.where(gains > 0, 0, target) ** 2)
        return atoms, jnp.where(gains > 0, target, 0), rest


class RowAtoms(NamedTuple):
    """The `Atoms` of one row, which are solved by Cholesky's method.

    The matrix F is a well-conditioned one with scaled columns. So F'F is factored accurately,
    however ill-conditioned the atoms are.
    """

    matrix: Float[Array, "k m"]
    gram: Float[Array, "m m"]
    inverse: Float[Array, "m m"]  # Of the Gram matrix.
    gains: Float[Array, " m"]
    lengths: Float[Array, " k"]
    backward_error: Float[Array, ""]

    def decode(self, code: Float[Array, " k"]) -> Float[Array, " m"]:
        return code @ self.matrix

    def correlate(self, residual: Float[Array, " m"]) -> Float[Array, " k"]:
        return self.matrix @ residual

    def resolvent(self, ridge: Float[Array, ""] | None) -> Callable[[Array], Float[Array, " m"]]:
        identity = jnp.eye(len(self.gram), dtype=self.gram.dtype)
        inverse = self.inverse if ridge is None else invert(self.gram + ridge * identity)
        return lambda residual: inverse @ residual

    def regress(self, target: Float[Array, " m"], ridge: Float[Array, ""] | None) -> Regression:
        solve = self.resolvent(ridge)
        weight = 0 if ridge is None else ridge
        dual = solve(target)
        code = self.correlate(dual)
        fitted, length = self.decode(code), norm(code)
        shrinkage = divide(fitted, length) @ solve(divide(dual, length))
        # The code is exact for a target that differs by this much.
        excess = jnp.sum((target - fitted - weight * dual) ** 2)
        return Regression(code, length, jnp.sum((target - fitted) ** 2), shrinkage, excess)

    def code_of(self, scores: Float[Array, " k"]) -> Float[Array, " k"]:
        return scores

    def least_gain(self, rank: int) -> Float[Array, ""]:
        has_rank = jnp.sum(jnp.diag(self.inverse) > 0) >= rank
        return divide(1, jnp.where(has_rank, jnp.sqrt(largest_eigenvalue_bound(self.inverse)), 0))

    def possible_gain(
        self, residual: Float[Array, " m"], normal: Float[Array, " k"], diameter: Scalar
    ) -> Float[Array, ""]:
        # A slope F w gives at most |w|^2. The diameter or the least gain bounds the remainder.
        slope = self.correlate(residual) - normal
        dual = self.inverse @ self.decode(slope)
        along = jnp.sqrt(jnp.sum(dual**2))
        across = jnp.sqrt(jnp.sum((slope - self.correlate(dual)) ** 2))
        least = self.least_gain(len(normal))
        curved = jnp.where(least > 0, (along + divide(across, least)) ** 2, jnp.inf)
        return jnp.minimum(curved, along**2 + 2 * across * diameter)


def in_masked_blocks(solve: Callable[[Batch], T], scheme: Scheme, batch: Batch) -> T:
    """Apply `solve` to few enough rows at a time that each can hold its own atoms."""
    k = scheme.codebook.dim
    batch = batch._replace(rows=jnp.where(batch.wanted[:, None], batch.rows, 0))
    return in_blocks(solve, batch, 4 * min(k, scheme.width) * k)


def masked_problems(
    scheme: Scheme, shared: Reduction, batch: Batch, accuracy: float
) -> MaskedProblem:
    """Each row's problem: by a Gram matrix where that is accurate enough, and otherwise by QR.

    Args:
        accuracy: the share of the atoms' least gain by which a Gram matrix may change them.
    """
    rows, wanted, _, mask, _ = batch
    assert mask is not None
    atoms = centred_atoms(scheme.codebook, affine_parts(scheme)[0])[0] / shared.unit
    rows = (rows - shared.origin[None]) / shared.unit

    def by_qr(row: Array, mask: Array) -> MaskedProblem:
        return MaskedProblem.of(atoms * jnp.sqrt(mask)[None], row * jnp.sqrt(mask))

    if scheme.width <= len(atoms):
        return jax.vmap(by_qr)(rows, mask)
    grams = _grams(mask, shared.right)
    problems, conditions = jax.vmap(_by_gram, (None, 0, 0, 0))(shared, grams, rows, mask)
    least = shared.gains[: affine_dim(scheme.codebook)].min(initial=1)
    accurate = (conditions <= _WELL_CONDITIONED) & (problems.backward_error <= accuracy * least)
    block = _QR_ROWS if profile().serial_steps else profile().finish_rows.count(3 * atoms.size)
    return update_rows(
        lambda row, _: by_qr(*row), (rows, mask), problems, wanted & ~accurate, block
    )


def _by_gram(
    shared: Reduction, gram: Float[Array, "m m"], row: Float[Array, " d"], mask: Float[Array, " d"]
) -> tuple[MaskedProblem, Float[Array, ""]]:
    """Reduce by the Gram matrix of the shared basis; and how many times that magnifies rounding."""
    whitening = cholesky(gram).whitening
    condition = jnp.max(jnp.diag(gram)) * largest_eigenvalue_bound(whitening.T @ whitening)
    condition = jnp.where(jnp.all(jnp.diag(whitening) > 0), condition, jnp.inf)
    capped = jnp.fmin(condition, _WELL_CONDITIONED)
    # The gains fall and the factor is lower triangular, so the product's columns fall likewise.
    atoms = (shared.left * shared.gains[None]) @ jnp.tril(gram @ whitening.T)
    target = whitening @ ((mask * row) @ shared.right)
    rest = (1 - 16 * epsilon(row) * capped) * jnp.sum(mask * row**2) - jnp.sum(target**2)
    error = shared.backward_error * capped
    return MaskedProblem(atoms, target, jnp.maximum(rest, 0), error), condition


def _grams(mask: Float[Array, "rows d"], basis: Float[Array, "d m"]) -> Float[Array, "rows m m"]:
    """basis' diag(weights) basis for each row. One large product is fastest, if it fits."""
    width, rank = basis.shape
    if rank > 64 or width * rank**2 > 2 * CACHE_NUMBERS:
        block = None if profile().serial_steps else profile().finish_rows.count(basis.size)
        return lax.map(lambda weights: (basis.T * weights[None]) @ basis, mask, batch_size=block)
    products = (basis[:, :, None] * basis[:, None, :]).reshape(width, -1)
    return (mask @ products).reshape(-1, rank, rank)
