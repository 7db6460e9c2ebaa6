"""A linear decoder on any convex set."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Scalar, choose, divide, epsilon, profile, squared_error
from jaxcode._scheme import Scheme
from jaxcode.sets import Set
from jaxcode.sets._codes import as_vectors
from jaxcode.sets._set import has_support, nearest_to_zero
from jaxcode.solvers._linear.constraints import constraints_of
from jaxcode.solvers._linear.inexact_projection import mend, track
from jaxcode.solvers._linear.masked_rows import Reducing
from jaxcode.solvers._linear.reduction import Reduction, not_linear
from jaxcode.solvers._pool import on_busy_slots, run_pool
from jaxcode.solvers._solver import Batch, Solution, first_share

BURST = 8  # Steps between measurements of the gap.
_RELAXATION = 1.7
_ADAPTING = 256  # Steps for which the penalty moves freely.
_SPENT = 1e3  # A stalled gap within this many times the rounding is left to the finish.
_COSTLY = 2**16  # A burst on so many numbers is compiled a second time, for the last few rows.
_TRUSTED = 10  # The decomposition's rounding may cost this many tolerances, at the very worst.


class _Slots(NamedTuple):
    total: Float[Array, "slots k"]  # The code plus the multiplier over the penalty.
    level: Float[Array, "slots 1"]  # For `track`.
    penalty: Float[Array, "slots 1"]
    best: Float[Array, "slots k"]
    best_error: Float[Array, " slots"]
    lower: Float[Array, " slots"]  # The best lower bound so far.
    steps: Int[Array, " slots"]
    settled: Bool[Array, " slots"]
    spent: Bool[Array, " slots"]  # Whether so little is left that rounding may hide the proof.


class ADMM(Reducing):
    """The alternating direction method of multipliers, for a linear decoder on a convex codebook.

    It alternates a least-squares step with a projection, over-relaxed, in at most k dimensions.
    One SVD of the decoder serves all rows, whatever its rank, and each row tunes its own penalty.
    Rows that are slow, or for which the atoms are too ill-conditioned, are finished by an
    active-set method.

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

    def _solve_unmasked(self, scheme: Scheme, prepared: Reduction, batch: Batch) -> Solution:
        codebook = scheme.codebook
        rows = batch.rows
        left, gains = prepared.left, prepared.gains[None]
        init = None if batch.init is None else as_vectors(codebook, batch.init, rows.dtype)
        targets, rest = prepared.targets(rows)
        penalty = _first_penalty(prepared, warm=init is not None)
        first = nearest_to_zero(scheme.codebook, rows.dtype)[None] if init is None else init
        residuals = targets - gains * (first @ left)
        if init is None:
            # A least-squares code that lies in the codebook is the answer, if it is unique.
            ridge = penalty if len(left) > len(prepared.right) else 0
            totals = divide(gains * targets, gains**2 + ridge) @ left.T
        else:
            # An optimal start is a fixed point with this multiplier.
            totals = init + (gains * residuals) @ left.T / penalty
        errors = squared_error(residuals)
        levels = jnp.zeros_like(rows[:, :1])
        levels = lax.fori_loop(0, 2, lambda _, level: track(codebook, totals, level)[1], levels)

        limit = self._own_steps(codebook, prepared)

        def begin(row: Array) -> _Slots:
            best = jnp.broadcast_to(first, (len(row), len(left))) if init is None else first[row]
            own = jnp.full((len(row), 1), penalty)
            steps = jnp.zeros_like(row)
            error = errors[row]
            return _Slots(
                totals[row], levels[row], own, best, error, 0 * error, steps, *[steps > 0] * 2
            )

        def burst(row: Array, slots: _Slots) -> _Slots:
            return self._burst(codebook, prepared, slots, targets[row], rest[row], limit)

        def advance(row: Array, slots: _Slots, busy: Array) -> tuple[_Slots, Array]:
            slots = on_busy_slots(burst, busy, (16,) * (slots.total.size >= _COSTLY), row, slots)
            failed = ~jnp.isfinite(slots.best_error)
            return slots, slots.settled | slots.spent | failed | (slots.steps >= limit)

        def finish(slots: _Slots) -> tuple[Array, ...]:
            return slots.best, slots.best_error, slots.settled, slots.steps

        budget = profile().admm_rows
        size = len(rows) if budget is None else budget.count(codebook.dim, least=16)
        codes, errors, settled, steps = run_pool(begin, advance, finish, batch.wanted, size)
        share = _TRUSTED * self.tolerance
        settled &= prepared.vouches(codebook, codes, targets, errors + rest, share)
        return Solution.of(codes, settled, steps)

    def _own_steps(self, codebook: Set, reduction: Reduction) -> Int[Array, ""]:
        """The steps after which the finish takes over: about when it becomes the cheaper."""
        if constraints_of(codebook, reduction.gains.dtype) is None:  # There is no finish.
            return jnp.asarray(self.max_steps)
        return jnp.minimum(first_share(self.max_steps), BURST * (8 + len(reduction.gains) // 2))

    def _burst(
        self,
        codebook: Set,
        reduction: Reduction,
        slots: _Slots,
        targets: Float[Array, "slots rank"],
        rest: Float[Array, " slots"],
        limit: Int[Array, ""],
    ) -> _Slots:
        """Take a few steps, then measure the gap and adjust the penalty."""
        left = reduction.left
        gains = reduction.gains[None]
        penalty = slots.penalty
        response = gains / (gains**2 + penalty)

        def step(total: Array, level: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
            code, level = track(codebook, total, level)
            residual = targets - gains * ((2 * code - total) @ left)
            push = (response * residual) @ left.T
            return (total + _RELAXATION * (code - total + push), level), (code, residual, push)

        state = lax.fori_loop(0, BURST - 1, lambda _, s: step(*s)[0], slots[:2])
        (total, level), (before, residual, push) = step(*state)
        # This minimises the error plus the penalty, so minus half its gradient is penalty * push.
        free = 2 * before - state[0] + push
        free_residual = residual * penalty / (gains**2 + penalty)
        lower = _tangent_bound(codebook, free, free_residual, penalty * push)

        rough, level = track(codebook, total, level)
        code = mend(codebook, rough)
        dual = total - rough
        residual = targets - gains * (code @ left)
        error = squared_error(residual)
        if len(left) <= len(reduction.right):
            gap = _curvature_gap(codebook, reduction, code, residual, penalty * dual)
            lower = jnp.maximum(lower, error - gap)
        lower = jnp.fmax(lower, slots.lower)

        # With fewer steps left than a burst, the row ends as it was.
        steps = jnp.minimum(slots.steps + BURST, limit).astype(jnp.int32)
        improved = (error < slots.best_error) & (steps == slots.steps + BURST)
        best, best_error = choose(improved, (code, error), (slots.best, slots.best_error))
        floor = reduction.rounding(best, targets)
        settled = best_error - lower <= self.tolerance * (best_error + rest) + floor
        spent = (best_error - lower <= _SPENT * floor) & (best_error > slots.best_error / 2)

        # The penalty follows the curvature seen: the change of multiplier per change of code.
        size = jnp.sqrt(jnp.sum(targets**2, 1)) + jnp.sqrt(jnp.sum(code**2, 1))
        rounding = 4 * epsilon(code) * size
        moved = jnp.sum((rough - before) ** 2, 1) + rounding**2
        pulled = jnp.sum((dual - state[0] + before) ** 2, 1) + rounding**2
        # Its changes must die out, or a row can cycle for ever.
        factor = jnp.clip(jnp.where(moved > 0, pulled / moved, 1), 1e-4, 1e4)
        factor **= 0.15 * jnp.minimum(1, _ADAPTING / steps.astype(factor.dtype)) ** 2
        changed = jnp.clip(penalty * factor[:, None], 1e-12, 1e6)
        total = rough + dual * (penalty / changed)
        level = level * (penalty / changed)
        return _Slots(total, level, changed, best, best_error, lower, steps, settled, spent)


def _first_penalty(reduction: Reduction, *, warm: bool) -> Float[Array, ""]:
    """About the geometric mean of the curvatures.

    From a cold start it is lowered for the directions that have none. From a warm one, so low a
    penalty would throw the code far from where it was.
    """
    positive = reduction.gains > 0
    rank = jnp.maximum(jnp.sum(positive, dtype=reduction.gains.dtype), 1)
    mean = jnp.exp(2 * jnp.sum(jnp.log(jnp.where(positive, reduction.gains, 1))) / rank)
    return 0.8 * mean * (1 if warm else rank / len(reduction.left))


def _tangent_bound(
    codebook: Set,
    point: Float[Array, "slots k"],
    residual: Float[Array, "slots rank"],
    pull: Float[Array, "slots k"],
) -> Float[Array, " slots"]:
    """A lower bound on the least error, from the residual r at any point and its pull p = W r.

    For h in H, <r, residual at h> = |r|^2 - <p, h - point> >= |r|^2 + <p, point> - support(p).
    Cauchy-Schwarz turns that into a bound on the residual at h.
    """
    error = squared_error(residual)
    product = error + jnp.sum(pull * point, 1) - codebook.support(pull)
    return divide(jnp.maximum(product, 0), error) * product


def _curvature_gap(
    codebook: Set,
    reduction: Reduction,
    code: Float[Array, "slots k"],
    residual: Float[Array, "slots rank"],
    normal: Float[Array, "slots k"],
) -> Float[Array, " slots"]:
    """A bound on what a member can still gain, given roughly an outward normal of H there.

    With v = W r - normal, a move s within H gains 2 <normal, s> + 2 <v, s> - |s W|^2. The support
    function bounds the first term. Along each singular direction the others are at most
    v^2 / gain^2, and also at most 2 |v| diameter.
    """
    gains = reduction.gains[None]
    slopes = jnp.abs(gains * residual - normal @ reduction.left)
    curved = jnp.where(gains > 0, divide(slopes, gains) ** 2, jnp.inf)
    slack = codebook.support(normal) - jnp.sum(normal * code, 1)
    return 2 * slack + jnp.sum(jnp.minimum(curved, 2 * slopes * codebook.diameter), 1)
