"""A linear decoder on any convex set."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import LoopState, Scalar, choose, divide, epsilon, profile, squared_error
from jaxcode._scheme import Scheme
from jaxcode.sets import Set
from jaxcode.sets._set import has_support, nearest_to_zero
from jaxcode.solvers._constraints import constraints_of
from jaxcode.solvers._inexact_projection import make_feasible, outward_normal, project_inexactly
from jaxcode.solvers._iterate import Method, iterate
from jaxcode.solvers._reducing import ReducedRow, Reducing
from jaxcode.solvers._reduction import (
    ROUNDINGS,
    Atoms,
    Reduction,
    holds_for_real_atoms,
    not_linear,
    rounding_error,
    within_reach,
)
from jaxcode.solvers._solver import Solution, first_share

BURST = 8  # Steps between measurements of the gap.
_RELAXATION = 1.7
_COLD_RELAXATION = 1.5  # With curvature in every direction, more overshoots from a cold start.
_ADAPTING = 256  # Steps for which the penalty moves freely.
_FEWEST_ROWS = 128  # In a block. With fewer, the products with the atoms run slowly.
_STALLED = 1e3  # A stalled gap within this many times the rounding is left to the finish.
_TRUSTED = 10  # The decomposition's rounding may cost this many tolerances, at the very worst.


class ADMM(Reducing):
    """The alternating direction method of multipliers, for a linear decoder on a convex codebook.

    It alternates a least-squares step with a projection, over-relaxed, in at most k dimensions.
    One SVD of the decoder serves all rows without a mask, whatever its rank, and each row tunes its
    own penalty. Rows that are slow, or for which the atoms are too ill-conditioned, are finished by
    an active-set method.

    Attributes:
        max_steps: the most steps for a row, of both methods. ADMM takes eight at a time.
        tolerance: a row ends when its duality gap, which bounds how far its error is above the
            minimum, is under this share of the error, plus rounding.

    References:
        Boyd et al. (2011), Distributed optimization and statistical learning via the alternating
        direction method of multipliers.
    """

    max_steps: int = 3000
    tolerance: Scalar = 1e-4

    def objection(self, scheme: Scheme) -> str | None:
        if not scheme.codebook.convex:
            return f"ADMM needs a convex codebook, not {scheme.codebook}"
        if not has_support(scheme.codebook):
            return f"ADMM needs the method `support`, which {scheme.codebook} does not have"
        return not_linear(self, scheme)

    def _solve_reduced(
        self, codebook: Set, shared: Reduction, rows: ReducedRow, wanted: Bool[Array, " rows"]
    ) -> Solution:
        method = _Bursts(
            codebook, shared, self.tolerance, self._steps_before_finish(codebook, shared)
        )
        budget = profile().admm_rows
        # A masked row brings its atoms, which are read in order and so need less of the cache.
        numbers = codebook.dim + (0 if rows.atoms is None else shared.left.size // 16)
        block = len(wanted) if budget is None else budget.count(numbers, least=_FEWEST_ROWS)
        ends = iterate(method, rows, wanted, block)

        def is_trusted(row: ReducedRow, end: _State) -> Array:
            error, share = end.best_error + row.rest, _TRUSTED * self.tolerance
            atoms = row.atoms or shared
            near = within_reach(codebook, atoms, row.target, end.best)
            return holds_for_real_atoms(atoms, near, end.best, row.target, error, share)

        return Solution.of(ends.best, ends.converged & jax.vmap(is_trusted)(rows, ends), ends.steps)

    def _steps_before_finish(self, codebook: Set, shared: Reduction) -> Int[Array, ""]:
        """The steps after which the finish takes over: about when it becomes the cheaper."""
        if constraints_of(codebook, shared.gains.dtype) is None:  # There is no finish.
            return jnp.asarray(self.max_steps)
        return jnp.minimum(first_share(self.max_steps), BURST * (8 + len(shared.gains) // 2))


class _State(NamedTuple):
    point: Float[Array, " k"]  # The code plus the multiplier over the penalty.
    threshold: Float[Array, " 1"]  # For `project_inexactly`.
    penalty: Float[Array, ""]
    best: Float[Array, " k"]
    best_error: Float[Array, ""]
    lower: Float[Array, ""]  # The best dual bound so far.
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]  # Whether so little is left that rounding may hide the proof.


@dataclasses.dataclass(frozen=True)
class _Bursts(Method[ReducedRow, _State]):
    """ADMM for one row. A step is a burst of iterations, a test of the gap and a new penalty."""

    codebook: Set
    shared: Reduction
    tolerance: Scalar
    max_steps: Int[Array, ""]

    def init(self, row: ReducedRow) -> _State:
        atoms = row.atoms or self.shared
        penalty = _first_penalty(atoms, warm=row.init is not None)
        code = nearest_to_zero(self.codebook, penalty.dtype) if row.init is None else row.init
        residual = row.target - atoms.decode(code)
        if row.init is None:
            # A least-squares code that lies in the codebook is the answer, if it is unique.
            ridge = penalty if len(code) > len(residual) else None
            point = atoms.code_of(atoms.regress(row.target, ridge).scores)
        else:
            # An optimal start is a fixed point with this multiplier.
            point = code + atoms.correlate(residual) / penalty
        threshold = lax.fori_loop(
            0,
            2,
            lambda _, threshold: project_inexactly(self.codebook, point, threshold)[1],
            jnp.zeros_like(point[:1]),
        )
        error, no = squared_error(residual), jnp.bool_(False)
        return _State(point, threshold, penalty, code, error, 0 * error, jnp.int32(0), no, no)

    def done(self, state: _State) -> Bool[Array, ""]:
        failed = ~jnp.isfinite(state.best_error)
        return state.converged | state.stalled | failed | (state.steps >= self.max_steps)

    def step(self, row: ReducedRow, state: _State) -> _State:
        codebook, atoms, penalty = self.codebook, row.atoms or self.shared, state.penalty
        solve = atoms.resolvent(penalty)
        curved = codebook.dim <= len(row.target)
        relaxation = _COLD_RELAXATION if curved and row.init is None else _RELAXATION

        def split(point: Array, threshold: Array) -> tuple[LoopState, LoopState]:
            code, threshold = project_inexactly(codebook, point, threshold)
            # Times the penalty, this is the residual of the least-squares step.
            dual = solve(row.target - atoms.decode(2 * code - point))
            push = atoms.correlate(dual)
            return (point + relaxation * (code - point + push), threshold), (code, dual, push)

        previous, threshold = lax.fori_loop(0, BURST - 1, lambda _, now: split(*now)[0], state[:2])
        (point, threshold), (previous_code, dual, push) = split(previous, threshold)
        projected, threshold = project_inexactly(codebook, point, threshold)
        code, multiplier = make_feasible(codebook, projected), point - projected
        residual = row.target - atoms.decode(code)
        error = squared_error(residual)

        near = within_reach(codebook, atoms, row.target, code)
        kept = _dual_bound(near, code, residual, penalty * dual, penalty * push)
        lower = kept = jnp.fmax(kept, state.lower)
        if curved:
            # This one is not kept. It is a difference, whose rounding a later error may be under.
            normal = penalty * outward_normal(codebook, point, projected, threshold)
            gap = _curvature_gap(near, atoms, code, residual, normal)
            lower = jnp.fmax(lower, (1 - ROUNDINGS * epsilon(code)) * error - gap)

        # With fewer steps left than a burst, the row ends as it was.
        steps = jnp.minimum(state.steps + BURST, self.max_steps).astype(jnp.int32)
        improved = (error < state.best_error) & (steps == state.steps + BURST)
        best, best_error = choose(improved, (code, error), (state.best, state.best_error))
        floor = rounding_error(atoms, best, row.target)
        converged = best_error - lower <= self.tolerance * (best_error + row.rest) + floor
        stalled = (best_error - lower <= _STALLED * floor) & (best_error > state.best_error / 2)

        # The penalty follows the curvature seen: the change of multiplier per change of code.
        size = jnp.sqrt(jnp.sum(row.target**2)) + jnp.sqrt(jnp.sum(code**2))
        noise = (4 * epsilon(code) * size) ** 2
        moved = jnp.sum((projected - previous_code) ** 2) + noise
        pulled = jnp.sum((multiplier - previous + previous_code) ** 2) + noise
        changed = _next_penalty(penalty, jnp.where(moved > 0, pulled / moved, 1), steps)
        point = projected + multiplier * (penalty / changed)
        threshold = threshold * (penalty / changed)
        return _State(point, threshold, changed, best, best_error, kept, steps, converged, stalled)


def _first_penalty(atoms: Atoms, *, warm: bool) -> Float[Array, ""]:
    """About the geometric mean of the curvatures.

    From a cold start it is lowered for the directions that have none. From a warm one, so low a
    penalty would throw the code far from where it was.
    """
    positive = atoms.gains > 0
    rank = jnp.maximum(jnp.sum(positive, dtype=atoms.gains.dtype), 1)
    mean = jnp.exp(2 * jnp.sum(jnp.log(jnp.where(positive, atoms.gains, 1))) / rank)
    return mean * (0.8 if warm else 1.6 * rank / len(atoms.lengths))


def _next_penalty(
    penalty: Float[Array, ""], ratio: Float[Array, ""], steps: Int[Array, ""]
) -> Float[Array, ""]:
    """A move towards penalty * sqrt(ratio). The moves must die out, or a row can cycle for ever."""
    rate = 0.15 * jnp.minimum(1, _ADAPTING / steps.astype(ratio.dtype)) ** 2
    return jnp.clip(penalty * jnp.clip(ratio, 1e-4, 1e4) ** rate, 1e-12, 1e6)


def _dual_bound(
    codebook: Set,
    code: Float[Array, " k"],
    residual: Float[Array, " m"],
    dual: Float[Array, " m"],
    correlations: Float[Array, " k"],
) -> Float[Array, ""]:
    """A lower bound on the least error, from any vector u and its correlations p = W u.

    For h in H, <u, residual at h> = <u, residual> - <p, h - code>, and <p, h> <= support(p).
    Cauchy-Schwarz turns that into a bound on the residual at h.
    """
    product = jnp.sum(dual * residual) + jnp.sum(correlations * code)
    product -= codebook.support(correlations)
    return divide(jnp.maximum(product, 0), squared_error(dual)) * product


def _curvature_gap(
    codebook: Set,
    atoms: Atoms,
    code: Float[Array, " k"],
    residual: Float[Array, " m"],
    normal: Float[Array, " k"],
) -> Float[Array, ""]:
    """A bound on what a member can still gain, given roughly an outward normal of H there.

    With v = W r - normal, a move s within H gains 2 <normal, s> + 2 <v, s> - |s W|^2. The support
    function bounds the first term, and the atoms' curvature the others.
    """
    slack = codebook.support(normal) - jnp.sum(normal * code)
    return 2 * slack + atoms.possible_gain(residual, normal, codebook.diameter)
