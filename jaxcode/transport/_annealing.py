"""Sinkhorn's iterations over all pairs, while epsilon falls to a target. They can be resumed."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import repeat_while
from jaxcode.transport._entropic import Targets
from jaxcode.transport._problem import Cloud

MISPLACED = 1e-3  # The mass that may be out of place at the end.
# Epsilon falls to its target from this multiple, by this factor per iteration: in 44 of them.
_FIRST_MULTIPLE = 100.0
_DECAY = 0.9
_LEAST_AT_TARGET = 8  # Where these converge fast, they give the gradient its digits.
# Lehmann et al.'s over-relaxation is tuned to the error's fall between these iterations at the
# target, and that fall is taken to be at least so fast.
_TUNED_FROM, _TUNED_AT = 20, 30
_SLOWEST = 0.99
_AVERAGED = 0.5  # A symmetric problem's potential moves so far towards its update.
_START_ITERATIONS = 200  # For potentials that are only a start.


class Annealing(NamedTuple):
    """One entropic problem in progress. As in ott-jax, potentials hold epsilon log(mass)."""

    f: Float[Array, " n"]
    g: Float[Array, " m"]
    epsilon: Float[Array, ""]
    error: Float[Array, ""]  # The mass that was out of place in the last iteration.
    earlier_error: Float[Array, ""]
    relaxation: Float[Array, ""]
    steps: Int[Array, ""]
    steps_at_target: Int[Array, ""]

    @classmethod
    def before(cls, x: Cloud, y: Cloud, target: Float[Array, ""]) -> Self:
        """With no iteration taken."""
        f, g, one = (jnp.zeros_like(x.masses), jnp.zeros_like(y.masses), jnp.ones_like(target))
        return cls(f, g, _FIRST_MULTIPLE * target, one, one, one, jnp.int32(0), jnp.int32(0))

    def has_met(self, target: Float[Array, ""]) -> Bool[Array, ""]:
        """Whether the plan is balanced at this epsilon. A NaN ends the iterations too."""
        is_there = ~(self.epsilon > target) & (self.steps_at_target >= _LEAST_AT_TARGET)
        return is_there & ~(self.error >= MISPLACED)

    def value(self, x: Cloud, y: Cloud, p: int) -> Float[Array, ""]:
        """The semi-dual objective, whose error is of the second order in that of g."""
        on_y = self.g - self.epsilon * jnp.log(y.masses)
        on_x = Targets(y.points, self.g, self.epsilon).soft_least(x.points, p)
        return x.masses @ on_x + y.masses @ jnp.where(y.masses > 0, on_y, 0)


class Annealer:
    """The iterations between two clouds, or between a cloud and itself."""

    def __init__(self, x: Cloud, y: Cloud, p: int) -> None:
        from jaxcode.transport._ott import iteration  # ott takes seconds to import.

        self._masses, self._symmetric = (x.masses, y.masses), x is y
        self._iterate = iteration(x, y, p, symmetric=self._symmetric)

    def run(self, state: Annealing, target: Array, most: Int[Array, ""] | int) -> Annealing:
        """Iterate until the target is met, or there have been `most` steps in all."""
        return repeat_while(
            lambda now: ~now.has_met(target) & (now.steps < most),
            lambda now: self._step(now, target),
            state,
        )

    def _step(self, state: Annealing, target: Array) -> Annealing:
        is_falling = state.epsilon > target
        epsilon = jnp.maximum(_DECAY * state.epsilon, target)
        relaxation = jnp.where(is_falling, 1, state.relaxation)
        weight = jnp.full_like(epsilon, _AVERAGED) if self._symmetric else relaxation
        potentials = self._iterate(state.f, state.g, epsilon, weight)

        def misplaced(masses: Array, old: Array, new: Array) -> Array:
            # A plain update moves a potential by epsilon times the log of its marginal's ratio.
            ratios = jnp.expm1((old - new) / (weight * epsilon))
            return jnp.sum(jnp.where(masses > 0, masses * jnp.abs(ratios), 0))

        error = jnp.maximum(*map(misplaced, self._masses, state[:2], potentials))
        count = jnp.where(is_falling, 0, state.steps_at_target + 1)
        fall = jnp.fmin(error / state.earlier_error, _SLOWEST) ** (1 / (_TUNED_AT - _TUNED_FROM))
        return Annealing(
            *potentials,
            epsilon,
            error,
            earlier_error=jnp.where(count == _TUNED_FROM, error, state.earlier_error),
            relaxation=jnp.where(count == _TUNED_AT, 2 / (1 + jnp.sqrt(1 - fall)), relaxation),
            steps=state.steps + 1,
            steps_at_target=count,
        )


def dense_potentials(
    x: Cloud, y: Cloud, p: int, epsilon: Float[Array, ""]
) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
    """Finite potentials from iterations over all pairs, which need not have converged."""
    found = Annealer(x, y, p).run(Annealing.before(x, y, epsilon), epsilon, _START_ITERATIONS)
    f = Targets(y.points, found.g, epsilon).soft_least(x.points, p)
    g = Targets(x.points, found.f, epsilon).soft_least(y.points, p)
    return f, g
