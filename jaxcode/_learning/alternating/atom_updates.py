"""Better atoms for fixed codes: one at a time on a CPU, and all at once on an accelerator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import LoopState, divide, profile
from jaxcode._learning.alternating.atom_rule import AtomRule, Sums

_STEPS_PER_SWEEP = 8  # So many steps on all the atoms at once stand in for a sweep.


class AtomProblem(NamedTuple):
    """Least squares in the atoms' moves from `lead`, with which the sums were taken."""

    sums: Sums
    lead: Float[Array, "k d"]
    atoms: Float[Array, "k d"]  # Where the search starts, and where held atoms stay.
    held: Bool[Array, " k"]

    def gain(self, moves: Float[Array, "k d"]) -> Float[Array, ""]:
        """By how much these moves lower the error."""
        return jnp.sum(moves * (2 * self.sums.pull - _times(self._gram, moves)))

    def improve(
        self, rule: AtomRule, sweeps: Int[Array, ""]
    ) -> tuple[Float[Array, "k d"], AtomRule]:
        """The moves after so many sweeps, and the rule with what it learned."""
        if profile().serial_steps or rule.learns or len(self.atoms) <= _STEPS_PER_SWEEP:
            return self._by_coordinate_descent(rule, sweeps)
        return self._by_projected_gradient(rule, sweeps), rule

    @property
    def _gram(self) -> Float[Array, "k k *d"]:
        return self.sums.gram if self.sums.grams is None else self.sums.grams

    def _by_coordinate_descent(self, rule: AtomRule, sweeps: Array) -> tuple[Array, AtomRule]:
        gram = self._gram

        def improve(index: Array, carry: tuple[Array, AtomRule]) -> tuple[Array, AtomRule]:
            moves, rule = carry
            weight = gram[index, index] if rule.separable else jnp.max(gram[index, index])
            slope = self.sums.pull[index] - _times(gram[index][None], moves)[0]
            move = moves[index] + divide(slope, weight)
            atom, rule = rule.constrain(index, self.lead[index] + move)
            atom = jnp.where(self.held[index], self.atoms[index], atom)
            return moves.at[index].set(atom - self.lead[index]), rule

        def sweep(_: Array, carry: tuple[Array, AtomRule]) -> tuple[Array, AtomRule]:
            return lax.fori_loop(0, len(gram), improve, carry)

        return lax.fori_loop(0, sweeps, sweep, (self.atoms - self.lead, rule))

    def _by_projected_gradient(self, rule: AtomRule, sweeps: Array) -> Float[Array, "k d"]:
        """FISTA (Beck and Teboulle, 2009), with O'Donoghue and Candès's restarts."""
        gram = self._gram
        places = jnp.arange(len(gram))
        roots = jnp.sqrt(gram[places, places]).reshape(len(gram), -1)
        # By Gershgorin's theorem for the matrix of correlations, this diagonal lies above `gram`.
        stiffness = roots * _times(jnp.abs(gram), divide(1, roots))
        stiffness = stiffness if rule.separable else jnp.max(stiffness, 1, keepdims=True)
        constrain = jax.vmap(lambda index, target: rule.constrain(index, target)[0])

        def step(_: Array, carry: LoopState) -> LoopState:
            moves, ahead, run = carry
            move = ahead + divide(self.sums.pull - _times(gram, ahead), stiffness)
            atoms = constrain(places, self.lead + move)
            new = jnp.where(self.held[:, None], self.atoms, atoms) - self.lead
            run = jnp.where(jnp.sum(stiffness * (new - ahead) * (new - moves)) < 0, 0, run)
            return new, new + run / (run + 3) * (new - moves), run + 1

        def sweep(_: Array, carry: LoopState) -> LoopState:
            return lax.fori_loop(0, _STEPS_PER_SWEEP, step, carry)

        first = self.atoms - self.lead
        return lax.fori_loop(0, sweeps, sweep, (first, first, jnp.zeros((), first.dtype)))[0]


def _times(gram: Float[Array, "m k *d"], moves: Float[Array, "k d"]) -> Float[Array, "m d"]:
    return gram @ moves if gram.ndim == 2 else jnp.einsum("ijd,jd->id", gram, moves)
