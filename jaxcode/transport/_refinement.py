"""Narrow the bracket: sweep all pairs, iterate on the useful few, round, and repeat."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcode._core import choose, divide, epsilon, norm, pairwise_sum, profile
from jaxcode._rows import in_blocks
from jaxcode.transport._annealing import dense_potentials
from jaxcode.transport._problem import (
    Cloud,
    Orders,
    Outcome,
    Plan,
    power,
    product_rounding,
    root,
    scramble,
    uniform,
)
from jaxcode.transport._rounding import Rounded, nearby_order, pair_along, remeasure, round_plan
from jaxcode.transport._sparse import Pairs, balance, least_by_row
from jaxcode.transport._sweep import FAR, GROUPS, Partners, sweep

_KEPT = 8  # Partners that a point keeps from one round to the next.
_SAMPLE = 512  # Points of each cloud that give the first potentials and the typical cost.
_BULK_REACH = 100  # A spread of more than this many typical costs is due to a few far points.
_SHARPER = 4  # Iterations over all the points can afford an epsilon this many times lower.


class State(NamedTuple):
    """The gap between the bounds is blur + patch + what the next sweep finds to be violated."""

    round: Int[Array, ""]
    potentials: tuple[Array, Array]  # Sinkhorn's.
    feasible: tuple[Array, Array]  # The same, made to hold on every pair in hand.
    kept: tuple[Partners, Partners]
    epsilon: Float[Array, ""]
    error: Float[Array, ""]
    blur: Float[Array, ""]  # The reduced cost of Sinkhorn's masses, which a lower epsilon cuts.
    patch: Float[Array, ""]  # That of the mass out of place, which more iterations cut.
    lower: Float[Array, ""]
    best: Rounded


class Setting(NamedTuple):
    """What stays the same in every round."""

    x: Cloud
    y: Cloud
    slack: Float[Array, ""]  # How far the masses may be from the true ones, relatively.
    tolerance: Float[Array, ""]
    order: Orders
    finest: Float[Array, ""]  # An epsilon under this would be lost in the costs' rounding.
    negligible: Float[Array, ""]  # A plan that costs no more cannot be told from one that is free.


def begin(x: Cloud, y: Cloud, p: int, slack: Array, tolerance: Array) -> tuple[Setting, State]:
    """Before any round."""
    a, b = x.masses, y.masses
    order = nearby_order(x, y)
    spread = a @ power(x.squares, p) + b @ power(y.squares, p)
    finest = epsilon(a) * spread + math.sqrt(jnp.finfo(a.dtype).tiny)
    samples = _sample(x, 0), _sample(y, 1)
    # A few far points raise `finest`, and a distance is not 0 for being small beside theirs.
    bulk = _BULK_REACH * epsilon(a) * _typical_cost(*samples, p)
    f, g, first = _first_potentials(x, y, *samples, p, finest)
    zero = jnp.zeros_like(spread)
    nobody = Partners.empty(_KEPT, a), Partners.empty(_KEPT, b)
    # Beside those found and those kept, a point has a pair from the last patch and from the new.
    pairs = sum((min(GROUPS, len(v)) + _KEPT + 2) * len(u) for u, v in ((a, b), (b, a)))
    plan = Plan(*(jnp.zeros(pairs, dtype) for dtype in (jnp.int32, jnp.int32, a.dtype)))
    state = State(
        round=jnp.int32(0),
        potentials=(f, g),
        feasible=(f, g),
        kept=_stack(nobody, _as_partners(*pair_along(order, x, y), a, b)),
        epsilon=first,
        error=zero,
        blur=zero,
        patch=zero,
        lower=_between_means(x, y, slack) ** p,
        best=Rounded(plan, cost=zero, upper=zero + jnp.inf, unplaced=zero),
    )
    return Setting(x, y, slack, tolerance, order, finest, 8 * jnp.fmin(finest, bulk)), state


def refine(setting: Setting, state: State, p: int, most: Array) -> tuple[State, Bool[Array, ""]]:
    """Take rounds until there have been `most` in all. Say whether the search ended before."""
    x, y = setting.x, setting.y
    a, b = x.masses, y.masses

    def is_settled(state: State) -> Bool[Array, ""]:
        # Margins for rounding may leave nothing that further rounds could gain.
        is_stuck = state.best.cost - state.lower <= 0.1 * (state.best.upper - state.best.cost)
        is_over = (state.round > 0) & (_is_narrow(setting, state, p) | is_stuck)
        return is_over | jnp.isnan(setting.finest)

    def step(state: State) -> State:
        f, g = state.feasible
        (low_f, low_g), found = sweep(x, y, f, g, p, state.epsilon, state.round)
        terms = jnp.concatenate([a * low_f, b * low_g])
        rounding = setting.slack + (len(terms).bit_length() + 4) * epsilon(a) / 2
        lower = pairwise_sum(terms) - rounding * jnp.sum(jnp.abs(terms))
        state = state._replace(lower=jnp.fmax(state.lower, lower))
        violated = a @ (f - low_f) + b @ (g - low_g)
        improved = functools.partial(_improved, setting, p)
        state = lax.cond(is_settled(state), lambda same, *_: same, improved, state, found, violated)
        return state._replace(round=state.round + 1)

    state = lax.while_loop(lambda now: ~is_settled(now) & (now.round < most), step, state)
    return state, is_settled(state)


def outcome(setting: Setting, state: State, p: int) -> Outcome:
    """The bracket that the rounds so far have proved."""
    lower, upper = root(state.lower, p), root(state.best.upper, p)
    # A narrow bracket has its middle as the estimate. In a wide one the plan is the better guess.
    cost, again = lax.cond(
        _is_narrow(setting, state, p) & (lower > 0),
        lambda: ((state.lower + state.best.cost) / 2, upper),
        lambda: remeasure(setting.x, setting.y, state.best, p),
    )
    vanishes = cost <= setting.negligible
    return Outcome(lower, jnp.minimum(upper, again), root(cost, p), state.best.plan, vanishes)


def _is_narrow(setting: Setting, state: State, p: int) -> Bool[Array, ""]:
    # The aim is just inside the tolerance, since the ends are rounded outwards afterwards.
    return state.lower >= state.best.upper * (1 - setting.tolerance * 0.999) ** p


def _improved(
    setting: Setting, p: int, state: State, found: tuple[Partners, Partners], violated: Array
) -> State:
    x, y, slack, tolerance, order, finest, _ = setting
    a, b = x.masses, y.masses
    partners = [_merge(*both) for both in zip(state.kept, found, strict=True)]
    partners = [_spread_out(*both) for both in zip(partners, (len(b), len(a)), strict=True)]
    indices, squares = (Pairs(*parts) for parts in zip(*partners, strict=True))
    costs = jax.tree.map(lambda part: power(part, p), squares)

    def reduced(f: Array, g: Array) -> Pairs:
        return jax.tree.map(lambda cost, f, g: cost - f - g, costs, *indices.ends(f, g))

    first, last, goal = _schedule(state, violated, p * tolerance * state.lower, finest)
    moved, masses = balance(indices, reduced(*state.potentials), a, b, first, last, goal)
    f, g = jax.tree.map(jnp.add, state.potentials, (moved.f, moved.g))
    # A common shift changes nothing but the potentials' rounding.
    shift = (a @ f - b @ g) / 2
    f = f - shift
    g = g + shift
    # Two c-transforms, over the pairs in hand.
    low_f = jnp.where(a > 0, least_by_row(indices, reduced(0 * f, g)), 0)
    low_g = jnp.where(b > 0, least_by_row(indices.turned, reduced(low_f, 0 * g).turned), 0)

    sources, targets = indices.ends(*(jnp.arange(len(side), dtype=jnp.int32) for side in (a, b)))
    plan = Plan(sources.flat(), targets.flat(), masses.flat())
    rounded, lengths = round_plan(x, y, plan, squares.flat(), order, p, slack)
    plan = rounded.plan
    patching, patched = jax.tree.map(lambda part: part[-len(a) - len(b) :], (plan, lengths))
    kept = _stack(tuple(map(_heaviest, partners, masses)), _as_partners(patching, patched, a, b))
    excess = plan.masses * (power(lengths, p) - low_f[plan.sources] - low_g[plan.targets])
    blur, patch = (jnp.sum(part) for part in jnp.split(excess, [len(excess) - len(a) - len(b)]))
    return state._replace(
        potentials=(f, g),
        feasible=(low_f, low_g),
        kept=kept,
        epsilon=last,
        error=moved.error,
        blur=blur,
        patch=patch,
        best=choose(rounded.upper < state.best.upper, rounded, state.best),
    )


def _typical_cost(u: Float[Array, "n d"], v: Float[Array, "m d"], p: int) -> Float[Array, ""]:
    """The median cost among some pairs of distinct points, or NaN if there are none."""
    partners = scramble(jnp.arange(len(u)), 0) % len(v)
    squares = jnp.sum((u - v[partners]) ** 2, 1)
    middle = jnp.maximum(jnp.sum(squares > 0) - 1, 0) // 2
    return power(jnp.sort(jnp.where(squares > 0, squares, jnp.nan))[middle], p)


def _sample(cloud: Cloud, seed: int) -> Float[Array, "sample d"]:
    """A stratified sample of the points, drawn by their masses."""
    count = min(_SAMPLE, len(cloud.masses))
    totals = jnp.cumsum(cloud.masses)
    marks = (jnp.arange(count) + uniform(count, seed, totals)) / count * totals[-1]
    return cloud.points[jnp.minimum(jnp.searchsorted(totals, marks), len(totals) - 1)]


def _as_partners(
    plan: Plan, squares: Float[Array, " n+m"], a: Float[Array, " n"], b: Float[Array, " m"]
) -> tuple[Partners, Partners]:
    """Pairs from `pair_along`, each of which is the last of its x or the last of its y."""
    squares = jnp.where((a[plan.sources] > 0) & (b[plan.targets] > 0), squares, FAR)
    steps = jnp.arange(len(squares), dtype=jnp.int32)
    by_row = jnp.zeros(len(a), jnp.int32).at[plan.sources].max(steps)[None]
    by_column = jnp.zeros(len(b), jnp.int32).at[plan.targets].max(steps)[None]
    return (
        Partners(plan.targets[by_row], squares[by_row]),
        Partners(plan.sources[by_column], squares[by_column]),
    )


def _between_means(x: Cloud, y: Cloud, slack: Array) -> Float[Array, ""]:
    """A lower bound on the distance between the means, which no W_p is under."""
    means = [pairwise_sum(own.masses[:, None] * own.points) for own in (x, y)]
    reach = x.masses @ jnp.sqrt(x.squares) + y.masses @ jnp.sqrt(y.squares)
    rounding = slack + (max(len(x.masses), len(y.masses)).bit_length() + 4) * epsilon(reach) / 2
    distance = norm(means[0] - means[1]) * (1 - product_rounding(x.points))
    return jnp.maximum(distance - rounding * reach, 0)


def _schedule(state: State, violated: Array, allowed: Array, finest: Array) -> tuple[Array, ...]:
    """This round's first and last epsilon, and how much mass may stay out of place.

    The factors share the `allowed` gap among its three parts. They set the speed, and no bound
    rests on them.
    """
    opening = state.round == 0
    # A lower epsilon slows the iterations, so it waits until blur is most of the gap.
    is_blurry = state.blur > jnp.maximum(0.4 * allowed, jnp.maximum(violated / 2, 2 * state.patch))
    factor = jnp.where(is_blurry, jnp.clip(divide(0.4 * allowed, state.blur), 1 / 3, 0.8), 1)
    factor = jnp.where(opening, jnp.clip(0.3 * allowed / state.epsilon, 1 / 8, 1), factor)
    last = jnp.maximum(factor * state.epsilon, finest)
    first = jnp.clip(jnp.where(opening, 0, 0.3 * violated), state.epsilon, 1e4 * last)
    bearable = jnp.maximum(0.3 * allowed, 0.1 * (state.blur + violated))
    goal = jnp.where(state.patch > 0, divide(bearable, state.patch) * state.error, 1e-2)
    return first, last, jnp.clip(goal, 4 * epsilon(goal), 1e-2)


def _merge(kept: Partners, found: Partners) -> Partners:
    known = (found.indices[:, None] == kept.indices[None]) & (kept.squares[None] < FAR)
    fresh = found._replace(squares=jnp.where(known.any(1), FAR, found.squares))
    return _stack(kept, fresh)


def _spread_out(partners: Partners, others: int) -> Partners:
    """With empty slots pointing at different points. Adding to one again and again is slow."""
    spread = jnp.arange(partners.indices.shape[1], dtype=jnp.int32)[None] % others
    return partners._replace(indices=jnp.where(partners.squares < FAR, partners.indices, spread))


def _stack(first: PyTree[Array], second: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map(lambda *both: jnp.concatenate(both), first, second)


def _heaviest(partners: Partners, masses: Float[Array, "slots n"]) -> Partners:
    slots = lax.top_k(jnp.where(partners.squares < FAR, masses, -1).T, _KEPT)[1].T
    return jax.tree.map(lambda own: jnp.take_along_axis(own, slots, 0), partners)


def _first_potentials(
    x: Cloud, y: Cloud, u: Float[Array, "few d"], v: Float[Array, "some d"], p: int, finest: Array
) -> tuple[Float[Array, " n"], Float[Array, " m"], Float[Array, ""]]:
    """Smooth potentials and their epsilon. Unless all pairs are cheap, they come from samples."""

    def costs(u: Array, v: Array) -> Array:
        squares = jnp.sum(u**2, 1)[:, None] + jnp.sum(v**2, 1)[None] - 2 * u @ v.T
        return power(jnp.maximum(squares, 0), p)

    matrix = costs(u, v)
    # What a row or a column has in common does not affect the plan.
    spread = jnp.std(matrix - matrix.mean(0, keepdims=True) - matrix.mean(1, keepdims=True))
    scale = 0.1 * spread + 1e-3 * jnp.std(matrix) + 16 * finest
    if len(x.masses) * len(y.masses) <= profile().dense_pairs:
        scale = jnp.maximum(scale / _SHARPER, 16 * finest)
        return *dense_potentials(x, y, p, scale), scale

    def soft_least(costs: Array, potential: Array) -> Array:
        logs = jax.nn.logsumexp((potential[None] - costs) / scale, 1)
        return -scale * (logs - math.log(len(potential)))

    def iterate(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        f = soft_least(matrix, pair[1])
        return f, soft_least(matrix.T, f)

    f, g = lax.fori_loop(0, 40, iterate, (matrix.mean(1), matrix.mean(0)))
    return (
        in_blocks(lambda block: soft_least(costs(block, v), g), x.points, _SAMPLE),
        in_blocks(lambda block: soft_least(costs(block, u), f), y.points, _SAMPLE),
        scale,
    )
