"""The Sinkhorn divergence of clouds with a spread of 1, and the search for its epsilon."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import argmin, epsilon, segment_summer
from jaxcode._rows import in_blocks
from jaxcode.transport._annealing import MISPLACED, Annealer, Annealing
from jaxcode.transport._entropic import cancels, costs
from jaxcode.transport._problem import Cloud, power

MOST_ITERATIONS = 2000
# For each p, the default epsilon is halved until it is at most this share of the divergence.
_BLUR = {1: 1 / 20, 2: 1 / 4}
_MOST_HALVINGS = 3  # At once.
_ROUNDINGS = 16  # In a cost or a potential.
_MATCHED = 0.01  # A plan counts as a coupling if completing it can add only this share to its cost.


class Problem(NamedTuple):
    """Two clouds, and what is known of their distance before any iteration.

    Attributes:
        shift: the distance between their means, to the power p. For p = 2 it was taken out.
        adapts: whether epsilon may be lowered.
        partners: each x's nearest y.
        is_matched: whether going to those is a coupling, and so the best one.
    """

    x: Cloud
    y: Cloud
    shift: Float[Array, ""]
    adapts: Bool[Array, ""]
    partners: Int[Array, " n"]
    is_matched: Bool[Array, ""]

    @classmethod
    def of(cls, x: Cloud, y: Cloud, p: int, shift: Array, adapts: Array) -> Self:
        partners = in_blocks(lambda tile: argmin(costs(tile, y.points, 2)), x.points, len(y.masses))
        received = segment_summer(partners, len(y.masses))(x.masses)
        unmatched = jnp.abs(received - y.masses) - _ROUNDINGS * epsilon(shift) * y.masses
        reach = jnp.max(jnp.where(y.masses > 0, y.squares, 0))
        cost = x.masses @ power(jnp.sum((x.points - y.points[partners]) ** 2, 1), p)
        is_matched = jnp.sum(jnp.maximum(unmatched, 0)) * power(4 * reach, p) <= _MATCHED * cost
        return cls(x, y, shift, adapts, partners, is_matched)

    @property
    def pairs(self) -> tuple[tuple[Cloud, Cloud], ...]:
        return (self.x, self.y), (self.x, self.x), (self.y, self.y)


class Search(NamedTuple):
    """The three entropic problems in progress.

    Attributes:
        value: OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2, when that was last measured.
        is_clear: whether it stands clear of its rounding.
        is_sharp: whether epsilon was as low as it should be.
    """

    plans: tuple[Annealing, ...]
    target: Float[Array, ""]
    value: Float[Array, ""]
    is_clear: Bool[Array, ""]
    is_sharp: Bool[Array, ""]
    is_over: Bool[Array, ""]

    @classmethod
    def before(cls, problem: Problem, target: Float[Array, ""]) -> Self:
        """With no iteration taken."""
        plans = tuple(Annealing.before(*pair, target) for pair in problem.pairs)
        return cls(plans, target, 0 * target, *[jnp.bool_(False)] * 3)

    @property
    def is_balanced(self) -> Bool[Array, ""]:
        met = [plan.has_met(self.target) & (plan.error < MISPLACED) for plan in self.plans]
        return jnp.stack(met).all()


def advance(problem: Problem, search: Search, p: int, most: Int[Array, ""]) -> Search:
    """Go on until the search is over, or a plan needs more than `most` iterations in all."""
    annealers = [Annealer(*pair, p) for pair in problem.pairs]

    def is_due(search: Search) -> Bool[Array, ""]:
        return jnp.stack(
            [plan.has_met(search.target) | (plan.steps >= MOST_ITERATIONS) for plan in search.plans]
        ).all()

    def stage(state: tuple[Search, Array]) -> tuple[Search, Array]:
        search, _ = state
        pairs = zip(annealers, search.plans, strict=True)
        search = search._replace(plans=tuple(a.run(plan, search.target, most) for a, plan in pairs))
        due = is_due(search)
        return lax.cond(due, lambda: _reviewed(problem, search, p), lambda: search), due

    first = search, jnp.bool_(True)
    return lax.while_loop(lambda state: state[1] & ~state[0].is_over, stage, first)[0]


def _reviewed(problem: Problem, search: Search, p: int) -> Search:
    """Measure the divergence, and lower the target if epsilon blurs it.

    Halving keeps epsilon constant under small moves of the clouds, so it needs no derivative.
    """
    pairs = zip(search.plans, problem.pairs, strict=True)
    between, within_x, within_y = (plan.value(*pair, p) for plan, pair in pairs)
    value = between - (within_x + within_y) / 2
    share = _ROUNDINGS * epsilon(value)
    masses, potential = problem.y.masses, search.plans[0].g
    rounding = power(jnp.full_like(value, share if cancels(problem.x.points) else share**2), p)
    rounding += share * masses @ jnp.where(masses > 0, jnp.abs(potential), 0)

    is_clear = value > rounding
    seen = jnp.where(is_clear, value, 0)
    wanted = _BLUR[p] * (seen + problem.shift if p == 2 else jnp.maximum(seen, problem.shift))
    is_sharp = ~problem.adapts | (search.target <= wanted)
    is_spent = jnp.stack([plan.steps for plan in search.plans]).max() >= MOST_ITERATIONS
    is_over = is_sharp | problem.is_matched | is_spent | ~(search.target > rounding)
    # The divergence rises as epsilon falls, so this stops short of what it now calls for.
    halvings = jnp.clip(jnp.floor(jnp.log2(search.target / wanted) / 2), 1, _MOST_HALVINGS)
    target = jnp.where(is_over, search.target, search.target * 0.5**halvings)
    return Search(search.plans, target, value, is_clear, is_sharp, is_over | jnp.isnan(value))
