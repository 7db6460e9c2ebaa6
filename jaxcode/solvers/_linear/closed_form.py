"""A linear decoder on a ball, in closed form."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Mask, Scalar, divide, epsilon, norm
from jaxcode._scheme import Scheme
from jaxcode.sets import Ball
from jaxcode.solvers._linear.masked_rows import Reducing
from jaxcode.solvers._linear.reduction import Reduction, not_linear, reduce
from jaxcode.solvers._solver import Solution
from jaxcode.solvers._status import status_of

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

    def _objection(self, scheme: Scheme) -> str | None:
        if not isinstance(scheme.codebook, Ball):
            return f"ClosedForm needs a Ball as its codebook, not {scheme.codebook}"
        return not_linear(self, scheme)

    def _prepare(self, scheme: Scheme, dtype: Any, warm: bool) -> Reduction:
        return reduce(scheme)

    def _solve(
        self,
        scheme: Scheme,
        prepared: Reduction,
        rows: Float[Array, "rows d"],
        init: Float[Array, "rows k"] | None,
        wanted: Bool[Array, " rows"],
        mask: Mask = None,
    ) -> Solution:
        targets, rest = prepared.targets(rows)
        solve = jax.vmap(self._in_ball, (None, 0, None))
        scores, settled, steps = solve(prepared.gains, targets, scheme.codebook.max_norm)
        codes = scheme.codebook._project(scores @ prepared.left.T)
        errors = jnp.sum((targets - prepared.gains[None] * scores) ** 2, 1) + rest
        settled &= prepared.vouches(scheme.codebook, codes, targets, errors, _TRUSTED)
        return Solution(codes, status_of(settled), steps)

    def _in_ball(
        self, gains: Float[Array, " rank"], target: Float[Array, " rank"], radius: Scalar
    ) -> tuple[Float[Array, " rank"], Bool[Array, ""], Int[Array, ""]]:
        """Minimise |target - gains * x| over |x| <= radius.

        The solution is x = gains * target / (gains^2 + ridge). 1 / |x| is concave and increasing
        in the ridge, so Newton's method rises from 0 to the ridge at which |x| is the radius.
        """
        limit = radius * (1 + self.tolerance + 8 * epsilon(target))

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
            lambda state: (norm(state[2]) > limit) & (state[0] < self.max_steps),
            step,
            (jnp.int32(0), zero, solution(zero)),
        )
        return x, norm(x) <= limit, steps
