"""A linear decoder on a ball, in closed form."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import LoopState, Scalar, divide, epsilon
from jaxcode._scheme import Scheme
from jaxcode.sets import Set
from jaxcode.sets._set import structure
from jaxcode.solvers._reducing import ReducedRow, Reducing
from jaxcode.solvers._reduction import (
    Atoms,
    Reduction,
    Regression,
    holds_for_real_atoms,
    not_linear,
    rounding_error,
)
from jaxcode.solvers._solver import Solution

_TRUSTED = 1e-3  # The share of the error that the decomposition's rounding may cost.


class ClosedForm(Reducing):
    """A linear decoder on a `Ball`: the least-norm least-squares code, or a ridge solution.

    This is the trust-region subproblem, solved from an SVD of the atoms, or with a mask by
    Cholesky's method. Only where the radius binds does it iterate, by Newton's method on the
    secular equation in one number per row: the ridge. Rows for which the atoms are too
    ill-conditioned for that are finished by an active-set method.

    Attributes:
        max_steps: the most Newton steps on the ridge, and steps of the finish.
        tolerance: how far the code's norm may exceed the radius, relatively, before it is shrunk.

    References:
        Moré and Sorensen (1983), Computing a trust region step.
    """

    max_steps: int = 100
    tolerance: Scalar = 0.0

    def objection(self, scheme: Scheme) -> str | None:
        if not structure(scheme.codebook).has_only("radius"):
            return f"ClosedForm needs a Ball as its codebook, not {scheme.codebook}"
        return not_linear(self, scheme)

    def _solve_reduced(
        self, codebook: Set, shared: Reduction, rows: ReducedRow, wanted: Bool[Array, " rows"]
    ) -> Solution:
        def solve_row(row: ReducedRow) -> tuple[Array, Array, Array]:
            atoms = row.atoms or shared
            found, inside, steps = trust_region_step(self, atoms, row.target, codebook.max_norm)
            code = codebook.project(atoms.code_of(found.scores))
            error = found.error + row.rest
            solved = found.excess <= _TRUSTED * error + rounding_error(atoms, code, row.target)
            trusted = holds_for_real_atoms(atoms, codebook, code, row.target, error, _TRUSTED)
            return code, inside & solved & trusted, steps

        return Solution.of(*jax.vmap(solve_row)(rows))


def trust_region_step(
    settings: ClosedForm, atoms: Atoms, target: Float[Array, " m"], radius: Scalar
) -> tuple[Regression, Bool[Array, ""], Int[Array, ""]]:
    """Minimise |target - atoms.decode(h)| over |h| <= radius, by a ridge regression."""
    regress = functools.partial(atoms.regress, target)
    return solve_secular_equation(
        regress, radius, settings.tolerance, settings.max_steps, target.dtype
    )


def solve_secular_equation(
    regress: Callable[[Array], Any],
    radius: Scalar,
    tolerance: Scalar,
    max_steps: Int[Array, ""] | int,
    dtype: np.dtype,
) -> tuple[Any, Bool[Array, ""], Int[Array, ""]]:
    """Find the least ridge at which a regression's code lies within the radius.

    1 / |h| is concave and increasing in the ridge, so Newton's method rises from 0 to the ridge at
    which |h| is the radius. `regress(ridge)` needs only a `length` and a `shrinkage`. If
    `max_steps` is -1 it is not called, and the result is all zeros.

    Returns:
        The regression, whether it lies within the radius, and the number of steps.
    """
    limit = radius * (1 + tolerance + 8 * epsilon(dtype))
    regress = jax.jit(regress)  # So that it is traced once, for its shapes and for the loop.

    def step(state: LoopState) -> LoopState:
        count, ridge, _ = state
        found = regress(ridge)
        return count + 1, ridge + divide(found.length / radius - 1, found.shrinkage), found

    def is_going(state: LoopState) -> Array:
        count, _, found = state
        return ((count < 0) | (found.length > limit)) & (count < max_steps)

    # The regression without a ridge is the loop's first pass, so the program holds only one.
    zero = jnp.zeros((), dtype)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(regress, zero))
    steps, _, found = lax.while_loop(is_going, step, (jnp.int32(-1), zero, blank))
    return found, found.length <= limit, steps
