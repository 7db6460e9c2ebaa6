"""The finish for a linear decoder: the active-set method, on the real atoms and residuals."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import (
    LoopState,
    Mask,
    binary_magnitude,
    choose,
    divide,
    entries,
    epsilon,
    masked,
    norm,
    profile,
)
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.solvers._active_set import least_squares
from jaxcode.solvers._constraints import Constraints
from jaxcode.solvers._factorisations import gram_schmidt
from jaxcode.solvers._iterate import update_rows
from jaxcode.solvers._solver import Batch, Solution
from jaxcode.solvers._status import status_of

_SPOILT = 0.01  # A pass is repeated if the rounding of its move is this share of the residual.
_LEADING_BITS = 7  # Sums of 256 products of such numbers fit float32's 24 bits.


def refine(
    scheme: Scheme,
    limits: Constraints,
    batch: Batch,
    found: Solution,
    max_steps: Int[Array, ""] | int,
) -> Solution:
    """Take each wanted row from the code that was found to the best one.

    A pass solves for the change of code, so its rounding is in proportion to that change. After a
    long move, iterative refinement runs another from the new residual.
    """
    rows, wanted, _, mask, _ = batch
    weight, bias = affine_parts(scheme)
    shared = orthonormalise(weight) if mask is None else None

    def residual_at(code: Array, row: Array, mask: Mask) -> Array:
        large, small = _split_product(code, weight)
        return masked(row - bias - large - small, mask)

    def finish_row(arrays: tuple[Array, Mask], start: Solution) -> Solution:
        (row, mask), (code, _, steps) = arrays, start
        basis, atoms = shared or orthonormalise(masked(weight, entries(mask, None)))

        def another_pass(state: LoopState) -> LoopState:
            code, residual, steps, _, _ = state
            target = residual if basis is None else residual @ basis
            solved = least_squares(limits, atoms, target, code, max_steps - steps)
            left = residual_at(solved.code, row, mask)
            better = norm(left) < norm(residual)
            rounding = 4 * epsilon(code) * norm((solved.code - code) * norm(atoms))
            again = better & solved.optimal & (rounding > _SPOILT * norm(left))
            kept = choose(better, (solved.code, left), (code, residual))
            return *kept, steps + solved.steps, solved.optimal, again

        residual = residual_at(code, row, mask)
        exact = norm(residual) <= epsilon(code) * norm(masked(row - bias, mask))
        first = code, residual, steps, exact, ~exact
        code, _, steps, optimal, _ = lax.while_loop(lambda state: state[-1], another_pass, first)
        return Solution(code, status_of(optimal), steps)

    held = tableau_size(limits, weight.shape[1]) + (0 if mask is None else 3 * weight.size)
    lone_tableau = profile().lone_tableau
    alone = lone_tableau is not None and held >= lone_tableau
    block = 1 if alone else profile().finish_rows.count(held)
    return update_rows(finish_row, (rows, mask), found, wanted & (found.steps < max_steps), block)


def _split_product(
    code: Float[Array, " k"], weight: Float[Array, "k d"]
) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
    """code @ weight as a product of leading bits, which has no rounding, and a small remainder.

    This is Ozaki's splitting. It leaves a residual far less rounding than its terms have.
    """

    def leading(x: Array) -> Array:
        grid = binary_magnitude(x, 0) / 2**_LEADING_BITS
        return jnp.round(divide(x, grid)) * grid

    lengths = binary_magnitude(weight, 1)
    code = code * lengths[:, 0]
    weight = weight / lengths
    short_code, short_weight = leading(code), leading(weight)
    small = short_code @ (weight - short_weight) + (code - short_code) @ weight
    return lax.optimization_barrier((short_code @ short_weight, small))


def orthonormalise(
    atoms: Float[Array, "k d"],
) -> tuple[Float[Array, "d k"] | None, Float[Array, "k m"]]:
    """A basis for the atoms, unless they have no more than k entries, and the atoms in it."""
    if atoms.shape[1] <= len(atoms):
        return None, atoms
    basis, coordinates = gram_schmidt(atoms)
    return basis.T, coordinates


def tableau_size(limits: Constraints, width: int) -> int:
    """About how many numbers the active-set method holds for a row of this width."""
    n = len(limits.entries)
    return 4 * n * (min(limits.dim, width) + n * bool(len(limits.balls.sizes)))
