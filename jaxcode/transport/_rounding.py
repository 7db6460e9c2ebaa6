"""From masses that nearly have the right marginals to a proved upper bound."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import divide, epsilon, pairwise_sum, segment_summer, widen
from jaxcode.transport._problem import (
    Cloud,
    Orders,
    Plan,
    in_parts,
    pair_off,
    power,
    product_rounding,
    root,
    uniform,
)

_SKETCH = 8  # Wider points are ordered by a random projection to this many dimensions.
_SUM_DEPTH = 64  # A pairwise sum of any length rounds each term fewer times than this.


class Rounded(NamedTuple):
    """A plan with marginals just under the true ones, and what it proves."""

    plan: Plan  # Its last n + m pairs are the patch, which pairs off what Sinkhorn's masses missed.
    cost: Float[Array, ""]  # The plan's own, with no margins.
    upper: Float[Array, ""]  # On the least cost.
    unplaced: Float[Array, ""]  # The part of that which is for mass outside the plan.


def nearby_order(x: Cloud, y: Cloud) -> Orders:
    """An order for each cloud, along one tree of cuts. Neighbours in it are near in space."""
    points = jnp.concatenate([x.points, y.points])
    count, width = points.shape
    if width > _SKETCH:
        points = points @ (uniform(width * _SKETCH, 0, points) - 0.5).reshape(width, _SKETCH)
    levels = max(1, math.floor(math.log2(count)))

    def cut(level: Array, cells: Int[Array, " n+m"]) -> Array:
        by_cell = segment_summer(cells, 2**levels)

        def mean(values: Array) -> Array:
            sums = by_cell(jnp.pad(values, ((0, 0), (0, 1)), constant_values=1))
            return (sums[:, :-1] / sums[:, -1:])[cells]

        # Each cell is cut through its mean, roughly across its longest direction.
        centred = points - mean(points)
        scores = centred @ (uniform(points.shape[1], level + 1, points) - 0.5)
        scores = jnp.sum(centred * mean(centred * jnp.sign(scores)[:, None]), 1)
        return 2 * cells + (scores > 0)

    cells = lax.fori_loop(0, levels, cut, jnp.zeros(count, jnp.int32))
    of_x, of_y = jnp.split(cells, [len(x.points)])
    return jnp.argsort(of_x).astype("int32"), jnp.argsort(of_y).astype("int32")


def pair_along(order: Orders, x: Cloud, y: Cloud) -> tuple[Plan, Float[Array, " n+m"]]:
    """Pair off the clouds' masses in this order. Also gives the pairs' squared distances."""
    plan = pair_off(jnp.cumsum(x.masses[order[0]]), jnp.cumsum(y.masses[order[1]]), order)
    return plan, jnp.sum(plan.gaps(x, y) ** 2, 1)


def round_plan(
    x: Cloud,
    y: Cloud,
    plan: Plan,
    squares: Float[Array, " pairs"],
    order: Orders,
    p: int,
    slack: Array,
) -> tuple[Rounded, Float[Array, " pairs+n+m"]]:
    """Shrink the plan under the marginals, and pair off what is missing along `order`.

    Rounding still leaves masses u and v unplaced. Any coupling of those costs at most
    2^(p - 1) (sum u |x|^p + sum v |y|^p), which is added.

    Args:
        squares: lower bounds on the pairs' squared distances, from a sweep.
        slack: how far the masses may be from the true ones, relatively.

    Returns:
        The rounded plan, and `squares` followed by those of its patch.
    """
    # Every term of a marginal adds to its rounding, so negligible masses are left to the patch.
    capacity = jnp.minimum(x.masses[plan.sources], y.masses[plan.targets])
    plan = plan._replace(masses=jnp.where(plan.masses > 1e-5 * capacity, plan.masses, 0))
    plan, missing = _shrink(plan, x, y, slack)
    patch, patched = pair_along(order, x._replace(masses=missing[0]), y._replace(masses=missing[1]))
    plan, missing = _shrink(jax.tree.map(jnp.append, plan, patch), x, y, slack)

    squares = jnp.append(squares, patched)
    margins = 2 * product_rounding(x.points) * (x.squares[plan.sources] + y.squares[plan.targets])
    margins += 8 * x.points.shape[1] * jnp.finfo(squares.dtype).tiny  # For squares that underflow.
    unplaced = [
        p * own * power(cloud.squares, p) for own, cloud in zip(missing, (x, y), strict=True)
    ]
    terms = jnp.concatenate([plan.masses * power(squares + margins, p), *unplaced])
    upper, rest = (
        widen(pairwise_sum(part), x.points.shape[1] + _SUM_DEPTH)
        for part in (terms, terms[len(squares) :])
    )
    return Rounded(plan, plan.masses @ power(squares, p), upper, rest), squares


def remeasure(x: Cloud, y: Cloud, rounded: Rounded, p: int) -> tuple[Array, Array]:
    """A plan's own cost and a bound on W_p, from differences, which do not cancel."""

    def costs(part: Plan) -> Array:
        squares = jnp.sum(part.gaps(x, y) ** 2, 1)
        return part.masses * power(squares + x.points.shape[1] * jnp.finfo(squares.dtype).tiny, p)

    cost = pairwise_sum(lax.map(costs, in_parts(rounded.plan, x.points.shape[1])).ravel())
    # Centring moved each point by at most eps times its size.
    moved = epsilon(cost) * sum(root(own.masses @ power(own.squares, p), p) for own in (x, y))
    return cost, root(widen(cost + rounded.unplaced, x.points.shape[1] + _SUM_DEPTH), p) + moved


def _shrink(plan: Plan, x: Cloud, y: Cloud, slack: Array) -> tuple[Plan, list[Array]]:
    """A plan that exceeds neither marginal, and upper bounds on what it lacks of each."""
    sides = [
        (x.masses, plan.sources, plan.targets, len(y.masses)),
        (y.masses, plan.targets, plan.sources, len(x.masses)),
    ]
    masses = plan.masses
    for wanted, own, other, others in sides:
        total, error = _marginal(masses, own, other, len(wanted), others)
        masses *= jnp.minimum(1, divide(wanted * (1 - slack - error), total))[own]
    missing = []
    for wanted, own, other, others in sides:
        total, error = _marginal(masses, own, other, len(wanted), others)
        missing.append(jnp.maximum(wanted - total, 0) + wanted * (slack + error))
    return plan._replace(masses=masses), missing


def _marginal(
    masses: Float[Array, " pairs"],
    own: Int[Array, " pairs"],
    other: Int[Array, " pairs"],
    count: int,
    others: int,
) -> tuple[Float[Array, " count"], Float[Array, " count"]]:
    """Each point's mass, and a bound on its relative rounding, with three more operations."""
    # A point with thousands of partners sums them in several lanes, which round less.
    lanes = max(1, math.isqrt(others // count))
    by_lane = segment_summer(own * lanes + other % lanes, count * lanes)
    totals, terms = (
        by_lane(values).reshape(count, lanes)
        for values in (masses, (masses > 0).astype(masses.dtype))
    )
    return totals.sum(1), (terms.max(1) + lanes + 2) * epsilon(masses) / 2
