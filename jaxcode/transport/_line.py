"""Transport on a line, where the sorted order is the best plan."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import epsilon, pairwise_sum
from jaxcode.transport._problem import Cloud, Outcome, Plan, pair_off, root


def solve_line(x: Cloud, y: Cloud, p: int, uniform: bool) -> Outcome:
    """The exact distance, in a bracket as wide as its rounding. `uniform` says so of all masses."""
    orders = [jnp.argsort(cloud.points[:, 0]).astype(jnp.int32) for cloud in (x, y)]
    u, v = x.points[orders[0], 0], y.points[orders[1], 0]
    eps, levels = epsilon(u), (len(u) + len(v)).bit_length()
    if uniform and (units := math.lcm(len(u), len(v))) * eps <= 2:
        # In these units every running total is a whole number, so none is rounded.
        plan = pair_off(
            *(jnp.arange(1, len(w) + 1, dtype=u.dtype) * (units // len(w)) for w in (u, v))
        )
        plan, doubt = plan._replace(masses=plan.masses / units), jnp.zeros((), u.dtype)
    else:
        first, second = _totals(x.masses[orders[0]], uniform), _totals(y.masses[orders[1]], uniform)
        plan, drift = pair_off(first, second), (2 if uniform else 2 * levels + 4) * eps
        doubt = drift * (
            _sway(u, first, v, second, p, drift) + _sway(v, second, u, first, p, drift)
        )
    cost = pairwise_sum(plan.masses * jnp.abs(u[plan.sources] - v[plan.targets]) ** p)
    doubt += (levels + 8) * eps * cost + 4 * jnp.finfo(u.dtype).tiny
    # Centring moved each point by at most eps times its size.
    moved = eps * sum(root(cloud.masses @ jnp.abs(cloud.points[:, 0]) ** p, p) for cloud in (x, y))
    lower, upper = root(jnp.maximum(cost - doubt, 0), p) - moved, root(cost + doubt, p) + moved
    plan = Plan(orders[0][plan.sources], orders[1][plan.targets], plan.masses)
    return Outcome(jnp.maximum(lower, 0), upper, root(cost, p), plan, root(cost, p) <= moved)


def _totals(masses: Float[Array, " n"], uniform: bool) -> Float[Array, " n"]:
    """Running totals that end at 1. A tree of sums rounds each only 2 log2(n) times."""
    ones = jnp.arange(1, len(masses) + 1, dtype=masses.dtype)
    totals = ones if uniform else lax.cummax(lax.associative_scan(jnp.add, masses))
    return jnp.minimum(totals / totals[-1], 1).at[-1].set(1)


def _sway(u: Array, own: Array, v: Array, other: Array, p: int, drift: float) -> Float[Array, ""]:
    """How fast the cost can change as the totals of the sorted points u move.

    Moving one total swaps a point for its neighbour, against the points v that lie near that total.
    """
    ends = (own[:-1] + side * 3 * drift for side in (-1, 1))
    low, high = (v[jnp.minimum(jnp.searchsorted(other, end), len(v) - 1)] for end in ends)
    return p * jnp.sum(jnp.diff(u) * jnp.maximum(u[1:] - low, high - u[:-1]) ** (p - 1))
