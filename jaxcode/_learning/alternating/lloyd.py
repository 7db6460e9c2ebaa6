"""Lloyd's rounds, with a repair that moves centres to where they gain most."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Mask, argmin, divide, epsilon, magnitude, norm, static
from jaxcode._learning.alternating.loop import Method, remaining
from jaxcode._learning.statistics import Statistics
from jaxcode._nearest import Table, nearest, tabulate
from jaxcode._rows import in_blocks


class _Sums(NamedTuple):
    error: Float[Array, ""]
    masses: Float[Array, "k 2"]  # For each half of each cluster.
    residuals: Float[Array, "k 2 d"]


class Lloyd(Method):
    """Each cluster is also kept cut in two by a plane through its centre, which follows the means
    of the halves. So every round knows what splitting any cluster would gain, and what merging any
    two would cost. Wherever the gain is the greater, both are done.

    Attributes:
        atoms: the centres.
        held: which centres never move.
        normals: each cluster's plane.
        lead: the centres, carried on along their last move. Rows are assigned to these, which
            about halves the rounds.
        spherical: whether centres keep a norm of 1.
    """

    atoms: Float[Array, "k d"]
    held: Bool[Array, " k"]
    normals: Float[Array, "k d"]
    lead: Float[Array, "k d"]
    momentum: Float[Array, ""]
    spherical: bool = static(default=False)

    def plan(self) -> Table:
        return tabulate(self.lead)

    def observe(
        self,
        plan: Table,
        rows: Float[Array, "rows d"],
        shares: Float[Array, " rows"],
        mask: Mask,
        codes: Any,
    ) -> tuple[Statistics, None]:
        k = len(self.atoms)
        if self.spherical:
            rows = divide(rows, norm(rows)[:, None])
        labels = nearest(plan, rows, shares > 0)
        # Sums of residuals, unlike sums of rows, lose no digits to an offset.
        residuals = rows - self.lead[labels]
        halves = 2 * labels + (jnp.sum(residuals * self.normals[labels], 1) > 0)
        weighted = shares[:, None] * residuals
        sums = _Sums(
            jnp.sum(weighted * residuals),
            jax.ops.segment_sum(shares, halves, 2 * k).reshape(k, 2),
            jax.ops.segment_sum(weighted, halves, 2 * k).reshape(k, 2, -1),
        )
        return Statistics(sums), None

    def update(self, statistics: Statistics) -> tuple[Self, Float[Array, ""], Float[Array, ""]]:
        error, masses, residuals = statistics.sums
        mass, free = masses.sum(1), ~self.held[:, None]
        shifts = jnp.where(free, divide(residuals.sum(1), mass[:, None]), 0)
        means = self.lead + shifts
        halves = self.lead[:, None] + divide(residuals, masses[..., None])
        apart = halves[:, 1] - halves[:, 0]
        gains = divide(masses[:, 0] * masses[:, 1], mass) * jnp.sum(apart**2, 1)
        # Any new plane will do for a cluster that its plane did not cut.
        turned = jnp.cos(100 * self.normals + jnp.arange(apart.shape[1], dtype=apart.dtype)[None])
        normals = jnp.where(gains[:, None] > 0, apart / magnitude(apart, 1), turned)

        centres, saved = self._exchange(means, mass, halves, masses, gains)
        steady = jnp.all(centres == means, 1, keepdims=True)
        if self.spherical:
            lengths = norm(centres)[:, None]
            centres = jnp.where(free & (lengths > 0), divide(centres, lengths), self.atoms)
            risk = error
        else:
            risk = remaining(error, mass @ jnp.sum(shifts**2, 1) + saved)
        floor = mass @ jnp.sum((epsilon(centres) * centres) ** 2, 1)
        lead = centres + jnp.where(steady, self.momentum * (centres - self.atoms), 0)
        lead = jnp.where(free, divide(lead, norm(lead)[:, None]), lead) if self.spherical else lead
        momentum = jnp.minimum(self.momentum + 0.4, 0.8)
        return (
            self.replace(atoms=centres, normals=normals, lead=lead, momentum=momentum),
            risk,
            floor,
        )

    def _exchange(
        self,
        centres: Float[Array, "k d"],
        mass: Float[Array, " k"],
        halves: Float[Array, "k 2 d"],
        masses: Float[Array, "k 2"],
        gains: Float[Array, " k"],
    ) -> tuple[Float[Array, "k d"], Float[Array, ""]]:
        """Merge the cheapest pairs and split the best clusters, for as long as that pays."""
        partners = _cheapest_partners(centres, mass)
        # The share of the way that a partner moves towards the cluster that it absorbs.
        pull = jnp.where(self.held[partners], 0, divide(mass, mass + mass[partners]))
        costs = mass * (1 - pull) * jnp.sum((centres - centres[partners]) ** 2, 1)
        alone = partners == jnp.arange(len(mass))
        costs = jnp.where(self.held | (alone & (mass > 0)), jnp.inf, costs)
        # A held centre serves one half where it stands, and only the other half gains.
        half_gains = masses * jnp.sum((halves - centres[:, None]) ** 2, 2)
        gains, given = jnp.where(self.held, half_gains.max(1), gains), jnp.argmax(half_gains, 1)

        def choice(touched: Array) -> tuple[Array, Array, Array]:
            open_costs = jnp.where(touched | (touched[partners] & (mass > 0)), jnp.inf, costs)
            source = jnp.argmin(open_costs)
            involved = touched.at[source].set(True).at[partners[source]].max(mass[source] > 0)
            open_gains = jnp.where(involved, 0, gains)
            target = jnp.argmax(open_gains)
            return source, target, open_gains[target] - open_costs[source]

        def exchange(state: tuple[Any, ...]) -> tuple[Any, ...]:
            new, touched, saved, (source, target, profit) = state
            partner, side = partners[source], given[target]
            new = new.at[partner].add(pull[source] * (centres[source] - centres[partner]))
            kept = jnp.where(self.held[target], centres[target], halves[target, 1 - side])
            new = new.at[source].set(halves[target, side]).at[target].set(kept)
            touched = touched.at[source].set(True).at[target].set(True)
            touched = touched.at[partner].max(mass[source] > 0)
            return new, touched, saved + profit, choice(touched)

        untouched = jnp.zeros(len(mass), bool)
        start = centres, untouched, jnp.zeros((), mass.dtype), choice(untouched)
        new, _, saved, _ = lax.while_loop(lambda state: state[3][2] > 0, exchange, start)
        return new, saved


def _cheapest_partners(centres: Float[Array, "k d"], mass: Float[Array, " k"]) -> Int[Array, " k"]:
    """For each cluster, about the cheapest other to merge with. The true cost is found later."""
    table, everyone = tabulate(centres), jnp.arange(len(mass))

    def search(block: Array) -> Array:
        own = block[:, 0]
        products = table.columns.T[own] @ table.columns
        distances = table.half_squares[own, None] + table.half_squares[None] - products
        costs = divide(mass[None], mass[None] + mass[own, None]) * distances
        return argmin(
            jnp.where((own[:, None] == everyone[None]) | (mass[None] == 0), jnp.inf, costs)
        )

    return in_blocks(search, everyone[:, None], len(mass))
