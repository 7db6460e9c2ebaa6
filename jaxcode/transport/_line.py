"""Transport on a line, where the sorted order is the best plan."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import epsilon, pairwise_sum
from jaxcode.transport._problem import Cloud, Outcome, pair_off, root


def solve_line(x: Cloud, y: Cloud, p: int, uniform: bool) -> Outcome:
    """The exact distance, in a bracket as wide as its rounding. `uniform` says so of all masses."""
    first, second = (jnp.argsort(cloud.points[:, 0]).astype(jnp.int32) for cloud in (x, y))
    u = x.points[first, 0]
    v = y.points[second, 0]
    eps = epsilon(u)
    levels = (len(u) + len(v)).bit_length()  # The depth of a tree of sums.
    if uniform and (units := math.lcm(len(u), len(v))) * eps <= 2:
        # In these units every running total is a whole number, so none is rounded.
        a, b = (jnp.arange(1, len(w) + 1, dtype=u.dtype) * (units // len(w)) for w in (u, v))
        plan = pair_off(a, b, (first, second))
        plan = plan._replace(masses=plan.masses / units)
        doubt = jnp.zeros((), u.dtype)
    else:
        a, b = _totals(x.masses[first], uniform), _totals(y.masses[second], uniform)
        plan = pair_off(a, b, (first, second))
        drift = (2 if uniform else 2 * levels + 4) * eps  # The most that a total has rounded by.
        doubt = drift * (_sway(u, a, v, b, p, drift) + _sway(v, b, u, a, p, drift))
    cost = pairwise_sum(plan.masses * jnp.abs(plan.gaps(x, y)[:, 0]) ** p)
    doubt += (levels + 8) * eps * cost + 4 * jnp.finfo(u.dtype).tiny
    # Centring moved each point by at most eps times its size.
    moved = eps * sum(root(cloud.masses @ jnp.abs(cloud.points[:, 0]) ** p, p) for cloud in (x, y))
    lower = root(jnp.maximum(cost - doubt, 0), p) - moved
    upper = root(cost + doubt, p) + moved
    return Outcome(jnp.maximum(lower, 0), upper, root(cost, p), plan, root(cost, p) <= moved)


def _totals(masses: Float[Array, " n"], uniform: bool) -> Float[Array, " n"]:
    """Running totals that end at 1. A tree of sums rounds each only 2 log2(n) times."""
    ones = jnp.arange(1, len(masses) + 1, dtype=masses.dtype)
    totals = ones if uniform else lax.cummax(lax.associative_scan(jnp.add, masses))
    return jnp.minimum(totals / totals[-1], 1).at[-1].set(1)


def _sway(
    u: Float[Array, " n"],
    own: Float[Array, " n"],
    v: Float[Array, " m"],
    other: Float[Array, " m"],
    p: int,
    drift: float,
) -> Float[Array, ""]:
    """How fast the cost can change as the totals of the sorted points u move.

    Moving one total swaps a point for its neighbour, against the points v that lie near that total.
    """
    ends = (own[:-1] + side * 3 * drift for side in (-1, 1))
    low, high = (v[jnp.minimum(jnp.searchsorted(other, end), len(v) - 1)] for end in ends)
    return p * jnp.sum(jnp.diff(u) * jnp.maximum(u[1:] - low, high - u[:-1]) ** (p - 1))
