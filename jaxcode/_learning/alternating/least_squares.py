"""Alternating least squares for a linear decoder, with a rule for what an atom may be."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxcode._core import (
    MOST_NUMBERS,
    epsilon,
    has_users_part,
    kernel,
    namespace,
    profile,
    relative,
    small_job,
    squared_error,
    static,
)
from jaxcode._encoding import prepare
from jaxcode._learning.alternating.atom_rule import AtomRule, Sums
from jaxcode._learning.alternating.atom_updates import AtomProblem
from jaxcode._learning.alternating.loop import (
    Alternating,
    after_rounds,
    alternate,
    remaining,
)
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._rows import Leaders, Rows, TrainingBatch, sample_with_far_rows
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import Linear
from jaxcode.sets import Set
from jaxcode.sets._codes import Codes, as_vectors, compact
from jaxcode.sets._set import nearest_to_zero, structure
from jaxcode.solvers import default
from jaxcode.solvers._admm import BURST
from jaxcode.solvers._default import default_with_admm
from jaxcode.solvers._reduction import centred_atoms
from jaxcode.solvers._solver import Batch, BatchSpec, FirstMethod, Solution

SWEEPS = 3  # Over the atoms, for each unit of effort.
_THOROUGH = 8  # A thorough round makes this many times the effort.
_MOST_EFFORT = 32
_LAGGING = 0.01  # A true risk this far under the last round's shows that its codes were poor.
# Exact rounds then follow: this many, or as many as encode this many rows.
_EXACT_ROUNDS = 8
_EXACT_ROWS = 2**14
_SAMPLE_ROWS = 4096  # Most rounds are on so many rows, or on 32 for each atom.


class Factors(NamedTuple):
    """The state of alternating least squares."""

    rule: AtomRule
    atoms: Float[Array, "k d"]  # With any bias as a last atom, whose code is always 1.
    held: Bool[Array, " k"]
    lead: Float[Array, "k d"]
    rated: Float[Array, "k d"]  # The atoms whose risk the last round gave.
    momentum: Float[Array, ""]
    risk: Float[Array, ""]
    effort: Int[ArrayLike, ""]  # The bursts of solver steps in a round, and its sweeps in threes.
    boost: Int[ArrayLike, ""]  # What the effort is multiplied by, for the next round only.

    @classmethod
    def at(
        cls, rule: AtomRule, atoms: Float[np.ndarray, "k d"], held: Bool[np.ndarray, " k"]
    ) -> Self:
        """Before any round, at these atoms."""
        numbers = *np.array([0.5, np.inf], atoms.dtype), np.int32(1), np.int32(1)
        first, fixed, *scalars = jax.device_put((atoms, held, *numbers))
        return cls(rule, first, fixed, first, first, *scalars)


class Factorisation(Alternating):
    """Each round takes a few solver steps from the last codes, then sweeps over the atoms.

    Rows are encoded with atoms that lead the present ones along their last move, which turns
    the slow zigzag of plain alternation into an accelerated one. The lead grows while the risk
    falls, and is dropped when it rises.

    Attributes:
        biased: whether the last atom is a bias.
        exact: whether codes are found by the solver's finish, which is slow but sure.
        roomy: whether the codebook's radius was chosen to be out of the way.
    """

    codebook: Set
    biased: bool = static(default=False)
    masked: bool = static(default=False)
    exact: bool = static(default=False)
    roomy: bool = static(default=False)

    @property
    def greedy(self) -> bool:
        """Whether codes are found by pursuit, whose result can jump when the atoms barely move."""
        return structure(self.codebook).is_sparse and not self.codebook.convex

    @property
    def takes_threads(self) -> bool:
        return not has_users_part(self)

    def init(self, scheme: Scheme, rows: Float[Array, "sample d"], key: PRNGKeyArray) -> Factors:
        atoms = np.vstack(affine_parts(scheme)[: 1 + self.biased], dtype=rows.dtype)
        return Factors.at(AtomRule(), atoms, np.zeros(len(atoms), bool))

    def scheme(self, state: Factors) -> Scheme:
        return self._with_atoms(state.rated)

    def _with_atoms(self, atoms: Float[Array, "k d"]) -> Scheme:
        return Scheme(
            self.codebook, Linear(atoms[:-1], atoms[-1]) if self.biased else Linear(atoms)
        )

    def stages(self, data: Rows, k: int, random: np.random.Generator) -> list[Rows]:
        """A sample for most of the rounds, if the rows are many; and then the rows."""
        size = max(_SAMPLE_ROWS, 32 * k)
        return [sample_with_far_rows(data, random, size), data] if 2 * size < data.count else [data]

    def effort(self, state: Factors) -> int:
        return int(state.effort) * int(state.boost)  # type: ignore[arg-type]

    def update_numbers(self, state: Factors) -> float:
        k = len(state.atoms)
        return SWEEPS * _THOROUGH * state.atoms.size * (k if self.masked else 1)

    def thorough(self, state: Factors) -> Factors:
        return state._replace(boost=np.int32(_THOROUGH))

    def harder(self, state: Factors) -> Factors:
        return state._replace(effort=np.minimum(2 * np.asarray(state.effort), _MOST_EFFORT))

    def plan(self, state: Factors) -> PyTree:
        if profile().shares_host_memory:
            return self._plan(np.asarray(state.lead))
        return _plan(self, state.lead)

    def _plan(self, lead: Any) -> PyTree:
        # Atoms that have overflowed are left for the round's risk to report.
        scheme = self._with_atoms(namespace(lead).nan_to_num(lead))
        return prepare(scheme, default(scheme), BatchSpec(lead.dtype, True, self.masked))

    def first_memory(self, state: Factors, rows: int) -> tuple[np.ndarray, np.bool_]:
        sizes = self.codebook.sizes
        shape = rows, len(sizes) if sizes else self.codebook.dim
        return np.zeros(shape, np.int32 if sizes else state.atoms.dtype), np.False_

    def encode(
        self, state: Factors, plan: PyTree, batch: TrainingBatch, memory: tuple[Codes, Array]
    ) -> tuple[Codes, tuple[Codes, Bool[Array, ""]]]:
        scheme = self._with_atoms(state.lead)
        codes, warm = memory
        # Pursuit would keep an old code that it cannot find again, and so mislead the atoms.
        warm &= not self.greedy
        origin = compact(self.codebook, nearest_to_zero(self.codebook, batch.rows.dtype)[None])
        start = jnp.where(warm, codes, origin)
        rows = Batch(batch.rows, batch.shares > 0, start, relative(batch.mask))
        if self.greedy and self.roomy:
            rows = rows._replace(init=None)  # Without one, pursuit compiles no step for the radius.
        if self.exact:
            found = default(scheme).finish(scheme, plan, rows, Solution.of(start, True, 0))
        else:
            # With no codes yet, one burst of steps would leave them far from the best.
            bursts = state.effort * jnp.maximum(state.boost, jnp.where(warm, 1, 4))
            found = FirstMethod(default_with_admm(scheme, max_steps=BURST * bursts)).solve(
                scheme, plan, rows
            )
        codes = compact(self.codebook, found.codes)
        return codes, (codes, jnp.bool_(True))

    def statistics(self, state: Factors, batch: TrainingBatch) -> tuple[Sums, Leaders | None]:
        rows, shares, mask, codes = batch
        codes = as_vectors(self.codebook, codes, rows.dtype)
        full = jnp.pad(codes, ((0, 0), (0, int(self.biased))), constant_values=1)
        # Sums of residuals, unlike sums of rows, lose no digits to an offset.
        weight, bias = affine_parts(self._with_atoms(state.lead))
        weight, common = centred_atoms(self.codebook, weight)
        residuals = rows - (bias + common)[None] - codes @ weight
        weighted = (shares[:, None] * full).T
        error = shares @ squared_error(residuals, mask)
        grams = None
        if mask is not None:
            residuals = mask * residuals
            grams = lax.map(lambda entry: (weighted * entry[None]) @ mask, full.T)
        sums = Sums(error, weighted @ full, weighted @ residuals, grams)
        return sums, state.rule.scout(rows, residuals, shares)

    def advance(
        self, state: Factors, statistics: tuple[Sums, Leaders]
    ) -> tuple[Factors, Float[Array, ""], Float[Array, ""]]:
        sums, leaders = statistics
        problem = AtomProblem(sums, state.lead, state.atoms, state.held)
        sweeps = jnp.minimum(SWEEPS * state.effort * state.boost, state.rule.most_sweeps)
        moves, rule = problem.improve(state.rule.absorb(leaders), sweeps)
        risk = remaining(sums.error, problem.gain(moves))

        held = state.held[:, None]
        atoms = jnp.where(held, state.atoms, rule.settle(state.lead + moves, state.held))
        atoms, replaced = rule.repair(atoms, state.held, sums, leaders)
        fell = risk <= state.risk
        momentum = jnp.where(fell, jnp.minimum(state.momentum * 1.1, 0.95), state.momentum / 1.5)
        ahead = jnp.where(fell & ~replaced[:, None], momentum * (atoms - state.atoms), 0)
        floor = jnp.diag(sums.gram) @ jnp.sum((epsilon(atoms) * atoms) ** 2, 1)
        new = state._replace(
            rule=rule, atoms=atoms, lead=atoms + ahead, momentum=momentum, risk=risk
        )
        rated = atoms
        if self.greedy:  # Only the atoms that were just used have a known risk.
            rated = jnp.where(held, state.atoms, rule.settle(state.lead, state.held))
            risk = sums.error
        return new._replace(rated=rated, boost=jnp.ones_like(state.boost)), risk, floor


_plan = kernel(Factorisation._plan)


def factorise(
    data: Rows,
    codebook: Set,
    rule: AtomRule,
    atoms: Float[np.ndarray, "k d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
    run: Run,
    *,
    biased: bool = False,
    finish: Callable[[Scheme], Scheme] = lambda scheme: scheme,
    rivals: Sequence[tuple[AtomRule, Float[np.ndarray, "k d"]]] = (),
    exact: bool = False,
    roomy: bool = False,
    method: type[Factorisation] = Factorisation,
) -> Fit:
    """Learn a linear scheme from these atoms: most rounds on a sample, and the last on all rows.

    `finish` makes the user's scheme of a trained one, and `rivals` are other rules and atoms to
    start from. With `exact`, the atoms are nearly right, and get only a few exact rounds.
    `roomy` is as for `Factorisation`.
    """
    require_room_for_masks(data, len(atoms))
    learner = method(codebook, biased, data.mask is not None, roomy=roomy)
    stages = learner.stages(data, len(atoms), random)

    def scheme(state: Factors) -> Scheme:
        return finish(learner.scheme(state).replace(row_shape=data.row_shape))

    def exactly(state: Factors) -> Factors:
        most = min(run.max_steps, len(run.history) + max(_EXACT_ROUNDS, _EXACT_ROWS // data.count))
        still = state._replace(lead=state.atoms)
        with small_job(False):
            return alternate(run, learner.replace(exact=True), still, [data], scheme, most=most)

    state = Factors.at(rule, atoms, held)
    if exact:
        return run.result(scheme(exactly(state)), data)
    if rivals:
        starts = state, *(Factors.at(*rival, held) for rival in rivals)
        trials = [after_rounds(learner, start, stages[0]) for start in starts]
        _, state = min(trials, key=lambda trial: trial[0])
    state = alternate(run, learner, state, stages, scheme)
    fit = run.result(scheme(state), data)
    lagging = float(fit.risk) < (1 - max(_LAGGING, 4 * run.tolerance)) * run.estimate
    if run.converged and lagging and codebook.convex:
        state = exactly(state)
    elif learner.greedy and not (run.converged or run.stopped):  # Its last update is unmeasured.
        state = state._replace(rated=state.atoms)
    else:
        return fit
    other = run.result(scheme(state), data)
    return other if other.risk <= fit.risk else fit


def masks_fit(data: Rows, atoms: int) -> bool:
    """Whether there is room for what a mask needs: a Gram matrix for each coordinate."""
    return atoms**2 * data.width <= MOST_NUMBERS


def require_room_for_masks(data: Rows, atoms: int, *, always: bool = False) -> None:
    """Raise if there is no room for a mask, and the rows have one or the method `always` does."""
    if (always or data.mask is not None) and not masks_fit(data, atoms):
        raise ValueError(
            f"with a mask or Huber's loss, k^2 times the {data.width} entries of a row "
            "may be at most 2^28"
        )
