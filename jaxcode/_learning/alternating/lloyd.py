"""Lloyd's rounds, with a repair that moves centres to where they gain most."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxcode._arguments import generator
from jaxcode._core import (
    CACHE_NUMBERS,
    argmin,
    divide,
    epsilon,
    kernel,
    magnitude,
    norm,
    normalised,
    profile,
    repeat_while,
    static,
)
from jaxcode._learning.alternating.loop import Alternating, remaining
from jaxcode._nearest import Table, nearest, tabulate, with_repeats
from jaxcode._rows import TrainingBatch, bucket, chunk_rows, fold_blocks, in_blocks
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import Linear
from jaxcode.sets import Basis

_UPDATE_SWEEPS = 16  # About how often an update goes over the centres.


class HalfSums(NamedTuple):
    """Weighted sums over the rows, for each half of each cluster."""

    error: Float[Array, ""]
    masses: Float[Array, "k 2"]
    residuals: Float[Array, "k 2 d"]


class Centres(NamedTuple):
    """The state of Lloyd's rounds."""

    atoms: Float[Array, "k d"]
    held: Bool[Array, " k"]  # Which centres never move.
    normals: Float[Array, "k d"]  # Each cluster's plane.
    # The centres, carried on along their last move. Assigning rows to these halves the rounds.
    lead: Float[Array, "k d"]
    momentum: Float[Array, ""]
    k: Int[Array, ""]  # Any further centres are padding: held, and never found.

    @classmethod
    def at(cls, atoms: Any, held: Any, random: np.random.Generator) -> Self:
        """At rest at these atoms, with random planes."""
        normals: Any = random.standard_normal(atoms.shape, atoms.dtype)
        return cls(atoms, held, normals, atoms, atoms.dtype.type(0), np.int32(len(atoms)))  # type: ignore[arg-type]

    def padded(self) -> Self:
        """A state that is `at` its atoms, in a size that shares its kernels with nearby k."""
        atoms, normals = (with_repeats(np.asarray(part)) for part in (self.atoms, self.normals))
        held = np.pad(self.held, (0, len(atoms) - len(self.held)), constant_values=True)
        return self._replace(atoms=atoms, held=held, normals=normals, lead=atoms)  # type: ignore[arg-type]

    @property
    def real(self) -> Float[np.ndarray, "k d"]:
        """The atoms without their padding."""
        return np.asarray(self.atoms)[: int(self.k)]


class Lloyd(Alternating):
    """Each cluster is also kept cut in two by a plane through its centre, which follows the means
    of the halves. So every round knows what splitting any cluster would gain, and what merging any
    two would cost. Wherever the gain is the greater, both are done.

    Attributes:
        spherical: whether centres keep a norm of 1.
        shrunk: whether means are drawn towards 0, as `shrinkage` has it. With few rows for each
            centre, plain means would fit those rows' noise. Each row's share must then be 0 or 1.
        least_half: the least mass of each half of a cluster that is split.
    """

    spherical: bool = static(default=False)
    shrunk: bool = static(default=False)
    least_half: int = static(default=0)

    @property
    def takes_threads(self) -> bool:
        return True

    def init(self, scheme: Scheme, rows: Float[Array, "sample d"], key: PRNGKeyArray) -> Centres:
        atoms = np.add(*affine_parts(scheme), dtype=rows.dtype)
        return Centres.at(atoms, np.zeros(len(atoms), bool), generator(key))

    def scheme(self, state: Centres) -> Scheme:
        return Scheme(Basis(len(state.atoms)), Linear(state.atoms))

    def plan(self, state: Centres) -> Table:
        if not profile().shares_host_memory:
            return _tabulate(state.lead, state.k)
        lead = np.array(state.lead)
        lead[int(state.k) :] = np.nan
        with np.errstate(all="ignore"):
            return jax.device_put(tabulate(lead))  # type: ignore[arg-type]

    def chunk_rows(self, state: Centres, width: int) -> int:
        # A batch's sums take two rows for each centre, so it should have more rows than that.
        wanted = min(bucket(2 * len(state.atoms)), bucket(CACHE_NUMBERS // width // 4))
        return max(chunk_rows(width), wanted)

    def update_numbers(self, state: Centres) -> float:
        k, width = state.atoms.shape
        return k * (_UPDATE_SWEEPS * width + k)

    def encode(
        self, state: Centres, plan: Table, batch: TrainingBatch, memory: None
    ) -> tuple[Int[Array, " rows"], None]:
        return nearest(plan, self._points(batch), batch.shares > 0), None

    def statistics(self, state: Centres, batch: TrainingBatch) -> HalfSums:
        k, width = state.atoms.shape

        def add(sums: HalfSums, block: TrainingBatch) -> HalfSums:
            labels = block.codes
            # Sums of residuals, unlike sums of rows, lose no digits to an offset.
            residuals = self._points(block) - state.lead[labels]
            sides = (jnp.sum(residuals * state.normals[labels], 1) > 0).astype(labels.dtype)
            weighted = block.shares[:, None] * residuals
            return HalfSums(
                sums.error + jnp.sum(weighted * residuals),
                _add_by_half(sums.masses, labels, sides, block.shares),
                _add_by_half(sums.residuals, labels, sides, weighted),
            )

        zeros = (jnp.zeros(shape, batch.rows.dtype) for shape in [(), (k, 2), (k, 2, width)])
        held = width if profile().scatter_adds else max(width, 2 * k)
        return fold_blocks(add, HalfSums(*zeros), batch, held)

    def advance(
        self, state: Centres, statistics: HalfSums
    ) -> tuple[Centres, Float[Array, ""], Float[Array, ""]]:
        error, masses, residuals = statistics
        mass = masses.sum(1)
        free = ~state.held[:, None]
        shifts = jnp.where(free, divide(residuals.sum(1), mass[:, None]), 0)
        means = state.lead + shifts
        halves = state.lead[:, None] + divide(residuals, masses[..., None])
        if self.shrunk:
            within = error - _weighted_squares(mass, shifts).sum()
            between = _weighted_squares(mass, means).sum()
            means *= shrinkage(mass, within, between)[:, None]
            halves *= shrinkage(masses, within, between)[..., None]
        apart = halves[:, 1] - halves[:, 0]
        gains = _weighted_squares(divide(masses[:, 0] * masses[:, 1], mass), apart)
        # Any new plane will do for a cluster that its plane did not cut.
        turned = jnp.cos(100 * state.normals + jnp.arange(apart.shape[1], dtype=apart.dtype)[None])
        normals = jnp.where(gains[:, None] > 0, apart / magnitude(apart, 1), turned)

        gains = jnp.where(masses.min(1) < self.least_half, 0, gains) if self.least_half else gains
        centres, saved = _exchange(state.held, means, mass, halves, masses, gains)
        steady = jnp.all(centres == means, 1, keepdims=True)
        if self.spherical:
            lengths = norm(centres)[:, None]
            centres = jnp.where(free & (lengths > 0), divide(centres, lengths), state.atoms)
            risk = error
        else:
            risk = remaining(error, _weighted_squares(mass, shifts).sum() + saved)
        floor = mass @ jnp.sum((epsilon(centres) * centres) ** 2, 1)
        lead = centres + jnp.where(steady, state.momentum * (centres - state.atoms), 0)
        lead = jnp.where(free, normalised(lead), lead) if self.spherical else lead
        momentum = jnp.minimum(state.momentum + 0.4, 0.8)
        return Centres(centres, state.held, normals, lead, momentum, state.k), risk, floor

    def _points(self, batch: TrainingBatch) -> Float[Array, "rows d"]:
        return normalised(batch.rows) if self.spherical else batch.rows


def shrinkage(
    counts: Float[Array, " *k"], within: Float[Array, ""], between: Float[Array, ""]
) -> Float[Array, " *k"]:
    """The factor that turns the mean of so many rows into its empirical Bayes estimate.

    The prior counts for as many rows as the ratio of the scatter within clusters to that between.
    """
    return divide(counts, counts + divide(jnp.maximum(within, 0), between))


@kernel
def _tabulate(centres: Float[Array, "padded d"], k: Int[Array, ""]) -> Table:
    # The padding is not NaN, at which `jax.debug_nans` would stop.
    return tabulate(jnp.where(jnp.arange(len(centres))[:, None] < k, centres, jnp.inf))


def _weighted_squares(
    masses: Float[Array, " *k"], moves: Float[Array, "*k d"]
) -> Float[Array, " *k"]:
    """Each mass times its move's squared length, which alone might overflow."""
    return jnp.sum(masses[..., None] * moves * moves, -1)


def _add_by_half(
    sums: Float[Array, "k 2 ..."],
    labels: Int[Array, " rows"],
    sides: Int[Array, " rows"],
    values: Float[Array, "rows ..."],
) -> Float[Array, "k 2 ..."]:
    """Add each value to its half of its cluster. On an accelerator, that is one product."""
    if profile().scatter_adds:
        return sums.at[labels, sides].add(values)
    members = jax.nn.one_hot(2 * labels + sides, 2 * len(sums), dtype=values.dtype)
    return sums + (members.T @ values).reshape(sums.shape)


def _exchange(
    held: Bool[Array, " k"],
    centres: Float[Array, "k d"],
    mass: Float[Array, " k"],
    halves: Float[Array, "k 2 d"],
    masses: Float[Array, "k 2"],
    gains: Float[Array, " k"],
) -> tuple[Float[Array, "k d"], Float[Array, ""]]:
    """Merge the cheapest pairs and split the best clusters, for as long as that pays."""
    partners = _cheapest_partners(centres, mass)
    # The share of the way that a partner moves towards the cluster that it absorbs.
    pull = jnp.where(held[partners], 0, divide(mass, mass + mass[partners]))
    rest = jnp.where(held[partners], 1, divide(mass[partners], mass + mass[partners]))
    costs = _weighted_squares(mass * rest, centres - centres[partners])  # 1 - pull may round to 0.
    alone = partners == jnp.arange(len(mass))
    costs = jnp.where(held | (alone & (mass > 0)), jnp.inf, costs)
    # A held centre serves one half where it stands, and only the other half gains.
    half_gains = _weighted_squares(masses, halves - centres[:, None])
    gains = jnp.where(held, half_gains.max(1), gains)
    given = jnp.argmax(half_gains, 1)

    def choice(touched: Array) -> tuple[Array, Array, Array]:
        open_costs = jnp.where(touched | (touched[partners] & (mass > 0)), jnp.inf, costs)
        source = jnp.argmin(open_costs)
        involved = touched.at[source].set(True).at[partners[source]].max(mass[source] > 0)
        open_gains = jnp.where(involved, 0, gains)
        target = jnp.argmax(open_gains)
        return source, target, open_gains[target] - open_costs[source]

    def exchange(state: tuple[Any, ...]) -> tuple[Any, ...]:
        new, touched, saved, (source, target, profit) = state
        partner = partners[source]
        side = given[target]
        new = new.at[partner].add(pull[source] * (centres[source] - centres[partner]))
        kept = jnp.where(held[target], centres[target], halves[target, 1 - side])
        new = new.at[source].set(halves[target, side]).at[target].set(kept)
        touched = touched.at[source].set(True).at[target].set(True)
        touched = touched.at[partner].max(mass[source] > 0)
        return new, touched, saved + profit, choice(touched)

    untouched = jnp.zeros(len(mass), bool)
    start = centres, untouched, jnp.zeros((), mass.dtype), choice(untouched)
    new, _, saved, _ = repeat_while(lambda state: state[3][2] > 0, exchange, start)
    return new, saved


def _cheapest_partners(centres: Float[Array, "k d"], mass: Float[Array, " k"]) -> Int[Array, " k"]:
    """For each cluster, about the cheapest other to merge with. The true cost is found later."""
    points = centres - centres[jnp.argmax(mass)][None]
    points /= magnitude(points)
    half_squares = jnp.sum(points**2, 1) / 2
    everyone = jnp.arange(len(mass))

    def search(block: Array) -> Array:
        which = block[:, 0]
        distances = half_squares[which, None] + half_squares[None] - points[which] @ points.T
        costs = divide(mass[None], mass[None] + mass[which, None]) * distances
        return argmin(
            jnp.where((which[:, None] == everyone[None]) | (mass[None] == 0), jnp.inf, costs)
        )

    return in_blocks(search, everyone[:, None], len(mass))
