"""Accelerated projected gradient descent."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Scalar, divide, epsilon, norm, where
from jaxcode.sets import Set
from jaxcode.solvers._local_search import LocalSearch
from jaxcode.solvers._search import Search, backtrack

_WINDOW = 16


class _Memory(NamedTuple):
    size: Float[Array, ""]
    run: Int[Array, ""]  # Steps accepted since the momentum was last dropped.
    anchor: Float[Array, " k"]  # Where the last gradient step led, before momentum.
    mark: Float[Array, ""]  # The error when this window of steps began.


class ProjectedGradient(LocalSearch):
    """Nesterov's method with projections, for any set and any decoder, in O(k) memory per row.

    It finds its own step size, and drops its momentum whenever the error rises (adaptive restart).
    Unlike FISTA, it projects the extrapolated point too, so it evaluates the decoder only on the
    codebook. Levenberg-Marquardt steps finish the rows that have not converged.

    Attributes:
        max_steps: the most steps in one search.
        tolerance: the descent ends when 16 steps together gain less than this share of the error.
            A row has converged once its own Gauss-Newton model promises less than 20 times that.
        restarts: how many further searches to run from other starts, keeping the best.

    References:
        - Beck and Teboulle (2009), A fast iterative shrinkage-thresholding algorithm for linear
          inverse problems.
        - O'Donoghue and Candès (2015), Adaptive restart for accelerated gradient schemes.
    """

    max_steps: int = 2000
    tolerance: Scalar = 1e-4

    def start(self, study: None, code: Float[Array, " k"]) -> _Memory:
        return _Memory(
            jnp.zeros((), code.dtype), jnp.int32(0), code, jnp.full((), jnp.inf, code.dtype)
        )

    def step(
        self, codebook: Set, memory: _Memory, search: Search
    ) -> tuple[_Memory, Float[Array, " k"], Bool[Array, ""]]:
        point, trial, step, slack = search
        accepted, best = search.accepted, search.best
        slope = norm(best.gradient)

        # The first size would reach an error of 0 along a parabola. After that it grows gently,
        # or to a share of the inverse curvature just seen, until a step fails.
        moved = trial.code - point.code
        secant = divide(moved @ moved, moved @ (trial.gradient - point.gradient))
        grown = memory.size * where((memory.run == 0) & (secant > 4 * memory.size), 2, 1.1)
        shrunk = memory.size * where(memory.run > 1, 0.6, backtrack(search))
        size = where(accepted, grown, shrunk)
        size = where(step == 0, divide(divide(2 * best.error, slope), slope), size)
        size = jnp.minimum(size, divide(1e3 * codebook.max_norm, slope))

        run = where(accepted, memory.run + 1, 0)
        anchor = codebook.project(best.code - size * best.gradient)
        momentum = (jnp.maximum(run - 1, 0) / (run + 2)).astype(size.dtype)
        code = codebook.project(anchor + momentum * (anchor - memory.anchor))

        stuck = jnp.all(jnp.abs(anchor - best.code) <= epsilon(size) * jnp.abs(best.code))
        review = step % _WINDOW == 0
        settled = stuck | (review & (memory.mark - best.error <= slack))
        return _Memory(size, run, anchor, where(review, best.error, memory.mark)), code, settled
