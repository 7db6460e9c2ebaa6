"""A linear decoder on a ball, in closed form."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Scalar, divide, epsilon, norm, squared_error
from jaxcode._scheme import Scheme
from jaxcode.sets._set import structure
from jaxcode.solvers._linear.masked_rows import Reducing
from jaxcode.solvers._linear.reduction import Reduction, not_linear
from jaxcode.solvers._solver import Batch, Solution

_TRUSTED = 1e-3  # The share of the error that the decomposition's rounding may cost.


class ClosedForm(Reducing):
    """A linear decoder on a `Ball`: the least-norm least-squares code, or a ridge solution.

    This is the trust-region subproblem, solved from an SVD of the atoms. Only where the radius
    binds does it iterate, by Newton's method on the secular equation in one number per row: the
    ridge. Rows for which the atoms are too ill-conditioned for that are finished by an active-set
    method.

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

    def _solve_unmasked(self, scheme: Scheme, prepared: Reduction, batch: Batch) -> Solution:
        targets, rest = prepared.targets(batch.rows)
        solve = jax.vmap(functools.partial(trust_region_step, self), (None, 0, None))
        scores, settled, steps = solve(prepared.gains, targets, scheme.codebook.max_norm)
        codes = scheme.codebook.project(scores @ prepared.left.T)
        errors = squared_error(targets - prepared.gains[None] * scores) + rest
        settled &= prepared.vouches(scheme.codebook, codes, targets, errors, _TRUSTED)
        return Solution.of(codes, settled, steps)


def trust_region_step(
    settings: ClosedForm,
    gains: Float[Array, " rank"],
    target: Float[Array, " rank"],
    radius: Scalar,
) -> tuple[Float[Array, " rank"], Bool[Array, ""], Int[Array, ""]]:
    """Minimise |target - gains * x| over |x| <= radius.

    The solution is x = gains * target / (gains^2 + ridge). 1 / |x| is concave and increasing
    in the ridge, so Newton's method rises from 0 to the ridge at which |x| is the radius.
    """
    limit = radius * (1 + settings.tolerance + 8 * epsilon(target))

    def solution(ridge: Array) -> Array:
        return divide(gains * target, gains**2 + ridge)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, ridge, x = state
        length = norm(x)
        slope = jnp.sum(divide((x / length) ** 2, gains**2 + ridge))
        ridge += (length / radius - 1) / slope
        return count + 1, ridge, solution(ridge)

    zero = jnp.zeros((), target.dtype)
    steps, _, x = lax.while_loop(
        lambda state: (norm(state[2]) > limit) & (state[0] < settings.max_steps),
        step,
        (jnp.int32(0), zero, solution(zero)),
    )
    return x, norm(x) <= limit, steps
