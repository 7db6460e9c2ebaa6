"""Projected BFGS: the default for nonlinear decoders."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcode._core import supplies, where
from jaxcode._encoder import Encoder
from jaxcode._scheme import Scheme
from jaxcode.sets import Set
from jaxcode.solvers._curvature import Metric, as_metric, gauss_newton
from jaxcode.solvers._local_search import LocalSearch
from jaxcode.solvers._newton_step import newton_step
from jaxcode.solvers._search import Search, backtrack

_WIDEST = 512
# On a network's plateaus, steps gain little for a while, and no local test shows what lies beyond.
# So the descent goes on until they gain only this share of what is negligible.
_PLATEAU = 1 / 30


class _Memory(NamedTuple):
    metric: Metric
    length: Float[Array, ""]  # The share of the Newton step to take.


class QuasiNewton(LocalSearch):
    """Damped BFGS on the codebook's active face, with two k x k matrices per row in progress.

    The matrices begin as the decoder's Gauss-Newton matrix, averaged over a few starts. There is
    no inner line search: a step that fails is shortened, and informs the matrices all the same.
    Levenberg-Marquardt steps finish the rows that have not converged. Codes may have at most 512
    entries.

    Attributes:
        max_steps: the most steps in one search.
        tolerance: the descent ends when the next step promises less than 1/30 of this share of the
            error, and the last one gained less than 4/30. A row has converged once its own
            Gauss-Newton model promises less than twenty times this share.
        restarts: how many further searches to run from other starts, keeping the best.

    References:
        Nocedal and Wright (2006), Numerical Optimization, procedure 18.2.
    """

    def objection(self, scheme: Scheme) -> str | None:
        if scheme.codebook.dim > _WIDEST:
            return (
                f"QuasiNewton takes codes of at most {_WIDEST} entries, not "
                f"{scheme.codebook.dim}; use ProjectedGradient"
            )
        return None

    def study(self, scheme: Scheme, codes: Float[Array, "probes k"], unit: Array) -> Metric:
        return as_metric(gauss_newton(scheme, codes, unit))

    def _recall(self, scheme: Scheme, encoder: Encoder) -> Metric:
        if encoder.curvature is None or supplies(self, QuasiNewton.study):
            return super()._recall(scheme, encoder)
        return as_metric(encoder.curvature)

    def start(self, study: Metric, code: Float[Array, " k"]) -> _Memory:
        return _Memory(study, jnp.ones((), code.dtype))

    def step(
        self, codebook: Set, memory: _Memory, search: Search
    ) -> tuple[_Memory, Float[Array, " k"], Bool[Array, ""]]:
        point, trial, step, slack = search
        accepted, best = search.accepted, search.best
        moved = where(jnp.isfinite(trial.error), trial.code - point.code, 0)
        metric = _update(memory.metric, moved, trial.gradient - point.gradient)
        # The update has shortened a rejected step already, so the parabola's factor is eased.
        shorter = memory.length * 1.5 * backtrack(search)
        length = where(accepted | (step == 0), 1, shorter)

        target, predicted = newton_step(codebook, metric, best.code, best.gradient)
        code = codebook.project(best.code + length * (target - best.code))
        least = _PLATEAU * slack
        slow = (point.error - best.error <= 4 * least) & (step > 0)
        settled = (slow & (length * predicted <= least)) | (predicted <= 0)
        return _Memory(metric, length), code, settled


def _update(metric: Metric, moved: Float[Array, " k"], change: Float[Array, " k"]) -> Metric:
    """The BFGS update of both matrices for a step and the change of gradient along it."""
    expected = metric.matrix @ moved
    assumed, seen = moved @ expected, moved @ change
    curved = assumed > 0
    assumed = where(curved, assumed, 1)
    # BFGS is slow to unlearn too much curvature, so finding less softens the whole matrix.
    scale = where(seen > 0, jnp.sqrt(jnp.minimum(jnp.maximum(seen / assumed, 0.3), 1)), 1)
    expected, assumed = scale * expected, scale * assumed
    # Powell's damping keeps the matrices definite where the error curves downwards.
    damped = jnp.maximum(seen, 0.2 * assumed)
    blend = where(seen < damped, 0.8 * assumed / (assumed - jnp.minimum(seen, damped)), 1)
    change = blend * change + (1 - blend) * expected

    weight = where(curved, 1 / damped, 0)  # Of the blended change, along the step.
    learned = jnp.outer(weight * change, change) - jnp.outer(expected / assumed, expected)
    back = metric.inverse @ change / scale
    half = weight * ((1 + weight * (change @ back)) / 2 * moved - back)
    inverse = metric.inverse / scale + jnp.outer(half, moved) + jnp.outer(moved, half)
    return Metric(scale * metric.matrix + learned, inverse)
