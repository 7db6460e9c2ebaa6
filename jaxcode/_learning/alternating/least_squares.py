"""Alternating least squares for a linear decoder, with a rule for what an atom may be."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Mask, Pytree, divide, epsilon, static
from jaxcode._encoding.problem import relative, squared_error
from jaxcode._learning.alternating.loop import Method, Run, most_promising, remaining
from jaxcode._learning.result import Fit
from jaxcode._learning.statistics import Leaders, Statistics
from jaxcode._learning.training_set import TrainingSet
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.sets import Set
from jaxcode.solvers._default import default
from jaxcode.solvers._linear.admm import ADMM, BURST
from jaxcode.solvers._linear.matching_pursuit import MatchingPursuit
from jaxcode.solvers._linear.reduction import affine_parts
from jaxcode.solvers._solver import Solution, Solver

_SWEEPS = 3  # Over the atoms, for each unit of effort.
_THOROUGH = 8  # A thorough round makes this many times the effort.
_MOST_EFFORT = 32
_LAGGING = 0.01  # A true risk this far under the last round's shows that its codes were poor.
# Exact rounds then follow: this many, or as many as encode this many rows.
_EXACT_ROUNDS = 8
_EXACT_ROWS = 2**14


class Sums(NamedTuple):
    """Weighted sums over the rows, for codes h and residuals r."""

    error: Float[Array, ""]
    gram: Float[Array, "k k"]  # Of h' h.
    pull: Float[Array, "k d"]  # Of h' r.
    grams: Float[Array, "k k d"] | None = None  # With a mask, each coordinate has its own.


class AtomRule(Pytree):
    """What an atom may be. By default, anything."""

    @property
    def separable(self) -> bool:
        """Whether `constrain` treats each entry on its own."""
        return True

    @property
    def most_sweeps(self) -> int:
        """The most sweeps over the atoms that are worth taking in one round."""
        return 96

    def constrain(
        self, index: Array, target: Float[Array, " d"]
    ) -> tuple[Float[Array, " d"], Self]:
        """The allowed atom nearest to `target`, and the rule with what it learned from that."""
        return target, self

    def settle(self, atoms: Float[Array, "k d"], held: Bool[Array, " k"]) -> Float[Array, "k d"]:
        """The atoms as they are kept between rounds. They may be rescaled if codes can follow."""
        return atoms

    def scout(
        self, rows: Float[Array, "rows d"], residuals: Float[Array, "rows d"], shares: Array
    ) -> Leaders | None:
        """Rows that `absorb` or `repair` could use."""
        return None

    def absorb(self, leaders: Any) -> Self:
        """The rule, before an update, with what `scout` found."""
        return self

    def repair(
        self, atoms: Float[Array, "k d"], held: Bool[Array, " k"], sums: Sums, leaders: Any
    ) -> tuple[Float[Array, "k d"], Bool[Array, " k"]]:
        """The atoms with useless ones replaced, and which those were."""
        return atoms, jnp.zeros_like(held)


class Factorisation(Method):
    """Each round takes a few solver steps from the last codes, then sweeps over the atoms.

    Rows are encoded with atoms that lead the present ones along their last move, which turns
    the slow zigzag of plain alternation into an accelerated one. The lead grows while the risk
    falls, and is dropped when it rises.

    Attributes:
        atoms: with the bias as a last atom, whose code is always 1, if `biased`.
        rated: the atoms whose risk the last round gave.
        effort: the bursts of solver steps in a round, and its sweeps in threes.
        boost: what the effort is multiplied by, for the next round only.
        exact: whether codes are found by the solver's finish, which is slow but sure.
    """

    codebook: Set
    rule: AtomRule
    atoms: Float[Array, "k d"]
    held: Bool[Array, " k"]
    lead: Float[Array, "k d"]
    rated: Float[Array, "k d"]
    momentum: Float[Array, ""]
    risk: Float[Array, ""]
    effort: Int[Array | np.ndarray, ""]
    boost: Int[Array | np.ndarray, ""]
    biased: bool = static(default=False)
    masked: bool = static(default=False)
    exact: bool = static(default=False)

    def scheme(self, atoms: Float[Array, "k d"]) -> Scheme:
        """The scheme with these atoms."""
        decoder = Linear(atoms[:-1], atoms[-1]) if self.biased else Linear(atoms)
        return Scheme(self.codebook, decoder)

    @property
    def greedy(self) -> bool:
        """Whether codes are found by pursuit, whose result can jump when the atoms barely move."""
        return isinstance(default(self.scheme(self.lead)), MatchingPursuit)

    def thorough(self) -> Self:
        return self.replace(boost=np.int32(_THOROUGH))

    def harder(self) -> Self:
        return self.replace(effort=np.int32(min(2 * int(self.effort), _MOST_EFFORT)))

    def _solver(self, scheme: Scheme, bursts: Any = None) -> Solver:
        solver = default(scheme)
        if bursts is not None and isinstance(solver, ADMM):
            solver = solver.replace(max_steps=BURST * bursts)
        return solver._for_masks() if self.masked else solver

    def plan(self) -> Any:
        scheme = self.scheme(self.lead)
        return self._solver(scheme)._prepare(scheme, self.atoms.dtype, True)

    def first_codes(self, rows: int) -> Any:
        return np.zeros((rows, self.codebook.dim), self.atoms.dtype), np.False_

    def observe(
        self,
        plan: Any,
        rows: Float[Array, "rows d"],
        shares: Float[Array, " rows"],
        mask: Mask,
        codes: Any,
    ) -> tuple[Statistics, tuple[Float[Array, "rows k"], Bool[Array, ""]]]:
        scheme, wanted = self.scheme(self.lead), shares > 0
        codes, warm = codes
        # Pursuit would keep an old code that it cannot find again, and so mislead the atoms.
        warm &= not self.greedy
        start = jnp.where(warm, codes, scheme._origin(rows.dtype)[None])
        problem = scheme, plan, rows, start, wanted, relative(mask)
        if self.exact:
            none = jnp.zeros(len(rows), jnp.int32)
            codes = self._solver(scheme)._finish(*problem, Solution(start, none, none)).codes
        else:
            # With no codes yet, one burst of steps would leave them far from the best.
            bursts = self.effort * jnp.maximum(self.boost, jnp.where(warm, 1, 4))
            codes = self._solver(scheme, bursts)._approach(*problem).codes
        if jnp.issubdtype(codes.dtype, jnp.integer):
            codes = self.codebook._select(codes, rows.dtype)
        full = jnp.pad(codes, ((0, 0), (0, int(self.biased))), constant_values=1)
        # Sums of residuals, unlike sums of rows, lose no digits to an offset.
        weight, bias = affine_parts(scheme)
        weight, common = self.codebook._centre(weight)
        residuals = rows - (bias + common)[None] - codes @ weight
        weighted = (shares[:, None] * full).T
        error, grams = shares @ squared_error(residuals, mask), None
        if mask is not None:
            residuals = mask * residuals
            grams = lax.map(lambda own: (weighted * own[None]) @ mask, full.T)
        sums = Sums(error, weighted @ full, weighted @ residuals, grams)
        return Statistics(sums, self.rule.scout(rows, residuals, shares)), (codes, jnp.bool_(True))

    def update(self, statistics: Statistics) -> tuple[Self, Float[Array, ""], Float[Array, ""]]:
        sums, k = statistics.sums, len(self.atoms)

        def times_gram(index: Any, moves: Array) -> Array:
            if sums.grams is None:
                return sums.gram[index] @ moves
            return jnp.einsum("...jd,jd->...d", sums.grams[index], moves)

        def improve(step: Array, state: tuple[Array, AtomRule]) -> tuple[Array, AtomRule]:
            moves, rule = state
            index = step % k
            weight = (sums.gram if sums.grams is None else sums.grams)[index, index]
            weight = weight if rule.separable else jnp.max(weight)
            move = moves[index] + divide(sums.pull[index] - times_gram(index, moves), weight)
            atom, rule = rule.constrain(index, self.lead[index] + move)
            atom = jnp.where(self.held[index], self.atoms[index], atom)
            return moves.at[index].set(atom - self.lead[index]), rule

        start = self.atoms - self.lead, self.rule.absorb(statistics.leaders)
        sweeps = jnp.minimum(_SWEEPS * self.effort * self.boost, self.rule.most_sweeps)
        moves, rule = lax.fori_loop(0, sweeps * k, improve, start)
        risk = remaining(
            sums.error, jnp.sum(moves * (2 * sums.pull - times_gram(slice(None), moves)))
        )

        held = self.held[:, None]
        atoms = jnp.where(held, self.atoms, rule.settle(self.lead + moves, self.held))
        atoms, replaced = rule.repair(atoms, self.held, sums, statistics.leaders)
        fell = risk <= self.risk
        momentum = jnp.where(fell, jnp.minimum(self.momentum * 1.1, 0.95), self.momentum / 1.5)
        ahead = jnp.where(fell & ~replaced[:, None], momentum * (atoms - self.atoms), 0)
        floor = jnp.diag(sums.gram) @ jnp.sum((epsilon(atoms) * atoms) ** 2, 1)
        new = self.replace(rule=rule, atoms=atoms, lead=atoms + ahead, momentum=momentum, risk=risk)
        rated = atoms
        if self.greedy:  # Only the atoms that were just used have a known risk.
            rated, risk = jnp.where(held, self.atoms, rule.settle(self.lead, self.held)), sums.error
        return new.replace(rated=rated, boost=jnp.ones_like(self.boost)), risk, floor


def factorise(
    data: TrainingSet,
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
) -> Fit:
    """Learn a linear scheme from these atoms: most rounds on a sample, and the last on all rows.

    `finish` makes the user's scheme of a trained one, and `rivals` are other rules and atoms to
    start from. With `exact`, the atoms are nearly right, and get only a few exact rounds.
    """
    if data.mask is not None and len(atoms) ** 2 * data.width > 2**28:
        raise ValueError(
            f"with a mask, k^2 times the {data.width} entries of a row may be at most 2^28"
        )
    first, fixed, momentum, risk, one = jax.device_put(
        (atoms, held, *np.array([0.5, np.inf], data.dtype), np.int32(1))
    )
    method = Factorisation(
        codebook,
        rule,
        first,
        fixed,
        first,
        first,
        momentum,
        risk,
        one,
        one,
        biased,
        data.mask is not None,
    )
    size = max(4096, 32 * len(atoms))
    stages = [data.sample_with_far_rows(random, size), data] if 2 * size < data.count else [data]

    def scheme(method: Factorisation) -> Scheme:
        learned = method.scheme(method.rated)
        return finish(learned.replace(codebook=codebook, row_shape=data.row_shape))

    def exactly(method: Factorisation) -> Factorisation:
        most = min(run.max_steps, len(run.history) + max(_EXACT_ROUNDS, _EXACT_ROWS // data.count))
        return run.alternate(
            method.replace(exact=True, lead=method.atoms), [data], scheme, most=most
        )

    if exact:
        return Fit._of(scheme(exactly(method)), data, run.history, run.converged)
    others = [method.replace(rule=own, atoms=x, lead=x) for own, x in jax.device_put(rivals)]
    method = run.alternate(most_promising([method, *others], stages), stages, scheme)
    fit = Fit._of(scheme(method), data, run.history, run.converged)
    lagging = float(fit.risk) < (1 - max(_LAGGING, 4 * run.tolerance)) * run.estimate
    if run.converged and lagging and codebook.convex:
        method = exactly(method)
    elif method.greedy and not (run.converged or run.stopped):  # Its last update is unmeasured.
        method = method.replace(rated=method.atoms)
    else:
        return fit
    other = Fit._of(scheme(method), data, run.history, run.converged)
    return other if other.risk <= fit.risk else fit
