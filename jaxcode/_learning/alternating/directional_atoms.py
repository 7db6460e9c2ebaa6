"""Atoms that stand for directions, as in NMF and dictionaries, and the repair of dead ones."""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import divide, epsilon, norm, normalised, squared_error, static
from jaxcode._learning.alternating.atom_rule import AtomRule, Sums
from jaxcode._rows import Leaders
from jaxcode.sets._balls import shrink

CANDIDATES = 16  # The worst-fitted rows of a pass, which may replace dead atoms.


class Directions(AtomRule):
    """Atoms of norm 1.

    Attributes:
        nonnegative: whether entries are kept at or above 0.
        bounded: whether an atom's norm stays at most 1 during an update too. It must, if the
            codebook's radius can bind; otherwise a free length converges faster.
        signed: whether an atom also serves for its opposite.
    """

    nonnegative: bool = static()
    bounded: bool = static(default=True)
    signed: bool = static(default=True)

    @property
    def separable(self) -> bool:
        return not self.bounded

    def constrain(
        self, index: Array, target: Float[Array, " d"]
    ) -> tuple[Float[Array, " d"], Self]:
        atom = jnp.maximum(target, 0) if self.nonnegative else target
        return shrink(atom, 1.0) if self.bounded else atom, self

    def settle(self, atoms: Float[Array, "k d"], held: Bool[Array, " k"]) -> Float[Array, "k d"]:
        atoms = jnp.maximum(atoms, 0) if self.nonnegative else atoms
        return normalised(atoms)

    def scout(
        self, rows: Float[Array, "rows d"], residuals: Float[Array, "rows d"], shares: Array
    ) -> Leaders:
        # A row with no positive entry would make an atom of zeros.
        usable = (shares > 0) & (jnp.any(rows > 0, 1) | (not self.nonnegative))
        errors = jnp.where(usable, squared_error(residuals), -jnp.inf)
        worst = Leaders.of(errors, jnp.arange(len(rows))[:, None], CANDIDATES)
        places = worst.rows[:, 0]
        return Leaders(worst.scores, jnp.stack([rows[places], residuals[places]], 1))

    def repair(
        self, atoms: Float[Array, "k d"], held: Bool[Array, " k"], sums: Sums, leaders: Leaders
    ) -> tuple[Float[Array, "k d"], Bool[Array, " k"]]:
        """Replace atoms that no code uses, or that repeat another, by the rows that fit worst."""
        usage = jnp.diag(sums.gram)
        order = jnp.arange(len(atoms))
        lengths = norm(atoms)
        units = divide(atoms, lengths[:, None])
        senior = held[None] | (order[None] < order[:, None])
        cosines = jnp.where(senior & (order[None] != order[:, None]), units @ units.T, 0)
        cosines = cosines if self.signed else jnp.maximum(cosines, 0)
        twin = jnp.argmax(jnp.abs(cosines), 1)
        apart = jnp.sum((units - jnp.sign(cosines[order, twin])[:, None] * units[twin]) ** 2, 1)
        # Rows far from the origin need atoms that are nearly parallel, so the cost counts too.
        repeated = (apart < 32 * epsilon(atoms)) & (usage * apart <= 1e-5 * sums.error)
        dead = ~held & (repeated | (lengths == 0) | (usage <= epsilon(atoms) ** 2 * usage.max()))
        rows, residuals = leaders.rows[:, 0], leaders.rows[:, 1]
        residuals = jnp.where(jnp.isfinite(leaders.scores)[:, None], residuals, 0)

        def replace(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            atoms, waiting, residuals = state
            index = jnp.argmax(waiting)
            sizes = norm(residuals)
            worst = jnp.argmax(sizes)
            worthwhile = waiting[index] & (sizes[worst] > 64 * epsilon(atoms) * norm(rows[worst]))
            atom = jnp.where(worthwhile, self.settle(rows[worst], held), atoms[index])
            # What the new atom explains no longer counts, so the next goes somewhere else.
            served = divide(residuals[worst], sizes[worst])
            residuals -= jnp.outer(residuals @ served, served)
            return atoms.at[index].set(atom), waiting.at[index].set(False), residuals

        count = jnp.minimum(jnp.sum(dead), CANDIDATES)
        atoms = lax.fori_loop(0, count, replace, (atoms, dead, residuals))[0]
        # An atom of zeros gets a direction even if no row is worth one.
        is_empty = dead & ~jnp.any(atoms, 1)
        return jnp.where(is_empty[:, None], atoms.shape[1] ** -0.5, atoms), dead
