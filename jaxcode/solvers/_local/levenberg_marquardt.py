"""The finish for a local search: Levenberg-Marquardt steps within the codebook."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import (
    Mask,
    Scalar,
    choose,
    divide,
    entries,
    epsilon,
    magnitude,
    masked,
    norm,
    profile,
)
from jaxcode._scheme import Scheme, activations
from jaxcode.solvers._linear.active_set import least_squares
from jaxcode.solvers._linear.constraints import Constraints, constraints_of
from jaxcode.solvers._linear.iterative_refinement import orthonormalise, tableau_size
from jaxcode.solvers._local.projected_newton import (
    WIDEST_FOR_MATRICES,
    derivatives,
    face_step,
    linearise,
)
from jaxcode.solvers._local.stationarity import rounding
from jaxcode.solvers._pool import run_pool, slots_for
from jaxcode.solvers._solver import Batch, Solution
from jaxcode.solvers._status import status_of

_FIRST_DAMPING = 1e-2
_CORRECTIONS = 2  # Of a step, back to the floor of a curved valley.
_PROBES = 8  # Random directions from which the lengths of the derivatives are estimated.
_CG_ACCURACY = 1e-4
_CG_STEPS = 256


class _Step(NamedTuple):
    code: Float[Array, " k"]
    promised: Float[Array, ""]  # A share of the error.
    solved: Bool[Array, ""]


class _Trial(NamedTuple):
    code: Float[Array, " k"]
    residual: Float[Array, " d"]
    foreseen: Float[Array, " d"]  # The residual that the model expected of the uncorrected step.


class _Model(NamedTuple):
    """The decoder, linearised at a code."""

    lengths: Float[Array, " k"]  # Of the output's derivative in each entry of the code.
    change: Callable[[Array], Array]  # Of the output, for a move of the code.
    # From a member and its residual, lower the error plus |damping * move|^2.
    step: Callable[[Array, Array, Array], _Step]


class _Slot(NamedTuple):
    code: Float[Array, " k"]
    distance: Float[Array, ""]  # The root of the error.
    scales: Float[Array, " k"]  # The longest derivatives so far.
    damping: Float[Array, ""]
    refused: Bool[Array, ""]  # Whether a step has failed since the last good one.
    steps: Int[Array, ""]
    settled: Bool[Array, ""]


def exact_constraints(scheme: Scheme, dtype: jnp.dtype) -> Constraints | None:
    """The codebook's constraints, if steps can be solved exactly, from the whole Jacobian."""
    small = scheme.codebook.dim <= WIDEST_FOR_MATRICES
    return constraints_of(scheme.codebook, dtype) if small else None


def levenberg_marquardt(
    scheme: Scheme,
    batch: Batch,
    starts: Float[Array, "rows searches k"],
    isotropic: Bool[Array, " searches"],
    budgets: Int[Array, "rows searches"],
    share: Scalar,
) -> tuple[Solution, Float[Array, "rows searches"]]:
    """Search from each start that has a budget of steps; give the results and their distances.

    A search ends when the undamped Gauss-Newton step promises under `share` of the error, or when
    steps fail however much they are damped. Damping is in proportion to the length of each
    derivative, as Marquardt has it, or where `isotropic` the same for all, as Levenberg has it.
    """
    rows, mask = batch.rows, batch.mask
    count, searches, k = starts.shape
    limits = exact_constraints(scheme, rows.dtype)
    starts, budgets = starts.reshape(-1, k), budgets.reshape(-1)

    def begin(search: Array) -> _Slot:
        code = starts[search]
        no = jnp.bool_(False)
        infinity, damping = (jnp.asarray(x, rows.dtype) for x in (jnp.inf, _FIRST_DAMPING))
        return _Slot(code, infinity, jnp.zeros_like(code), damping, no, jnp.int32(0), no)

    def advance(search: Array, slot: _Slot, busy: Array) -> tuple[_Slot, Array]:
        row = rows[search // searches]
        own = entries(mask, search // searches)
        slot = _iterate(scheme, limits, row, own, slot, isotropic[search % searches], share, busy)
        return slot, slot.settled | (slot.steps >= budgets[search]) | ~jnp.isfinite(slot.distance)

    def finish(slots: _Slot) -> tuple[Solution, Array]:
        return Solution(slots.code, status_of(slots.settled), slots.steps), slots.distance

    width = scheme.width
    held = _PROBES * (k + width) if limits is None else 2 * k * width + tableau_size(limits, k)
    tangents = _PROBES if limits is None else k + 1
    slots = profile().fitting(tangents * activations(scheme), slots_for(held))
    results = run_pool(jax.vmap(begin), jax.vmap(advance), finish, budgets > 0, slots)
    return jax.tree.map(lambda x: x.reshape(count, searches, *x.shape[1:]), results)


def _iterate(
    scheme: Scheme,
    limits: Constraints | None,
    row: Float[Array, " d"],
    mask: Mask,
    slot: _Slot,
    isotropic: Bool[Array, ""],
    share: Scalar,
    busy: Bool[Array, ""],
) -> _Slot:
    """Try the undamped step, the damped one, and that one corrected for the valley's bend."""

    def residual_at(code: Array) -> Array:
        return masked(row - scheme.row(code), mask)

    code = slot.code
    residual = residual_at(slot.code)
    distance = norm(residual)
    busy &= jnp.isfinite(distance)
    model = (
        _matrix_free(scheme, code, mask, busy)
        if limits is None
        else _factored(scheme, limits, code, mask, busy)
    )
    scales = jnp.maximum(slot.scales, model.lengths)
    damping = jnp.sqrt(slot.damping) * jnp.where(isotropic, jnp.max(scales), scales)

    def attempt(last: _Trial, number: Array) -> tuple[_Trial, Any]:
        # A correction undoes only what the model did not foresee, and goes no farther on.
        corrects = number >= 2
        origin = choose(corrects, (last.code, last.residual - last.foreseen), (code, residual))
        step = model.step(*origin, jnp.where(number == 0, 0, damping))
        left, pullback = jax.vjp(residual_at, step.code)
        usable = jnp.isfinite(jnp.sum(left * 0) + jnp.sum(pullback(left / magnitude(left))[0] * 0))
        step = step._replace(code=jnp.where(usable, step.code, code))
        left = jnp.where(usable, left, residual)
        foreseen = jnp.where(corrects, last.foreseen, residual - model.change(step.code - code))
        gain = divide(residual - left, distance) @ divide(residual + left, distance)
        return _Trial(step.code, left, foreseen), (step, gain, norm(left))

    first = _Trial(code, residual, residual)
    _, (steps, gains, distances) = lax.scan(attempt, first, jnp.arange(2 + _CORRECTIONS))
    whole, promised = steps.promised[:2]
    # The undamped step may leap into another basin, so it is taken only where the model held.
    gains = gains.at[0].set(jnp.where(gains[0] > 0.9 * whole, gains[0], 0))
    best = jnp.argmax(gains)

    blur = divide(rounding(row, mask, code, model.lengths), distance)
    noise = blur * (blur + 2 / len(row) ** 0.5) + epsilon(row)
    stationary = steps.solved[0] & (whole <= share + noise)
    stationary &= gains[best] <= share + jnp.minimum(noise, 0.25)

    # A step too short to be measured says nothing, except that a longer one should be tried.
    faint = promised <= noise
    ratio = divide(gains[best], promised)
    refused = jnp.where(faint, slot.refused, ratio < 0.1)
    factor = jnp.select([faint | (ratio > 0.75), ratio > 0.25, ratio > 0.1], [0.2, 1.0, 2.0], 6.0)
    # The more that the undamped step promises, the shorter must be the steps that have failed.
    stalled = refused & (promised <= divide(share**2, whole) + noise) & (gains[best] <= share)
    settled = (stationary | stalled | (distance == 0)) & jnp.isfinite(distance)
    kept = choose(gains[best] > 0, (steps.code[best], distances[best]), (code, distance))
    damping = jnp.clip(slot.damping * factor.astype(row.dtype), 1e-30, 1e30)
    return _Slot(*kept, scales, damping, refused, slot.steps + ~settled, settled)


def _factored(
    scheme: Scheme, limits: Constraints, code: Float[Array, " k"], mask: Mask, busy: Array
) -> _Model:
    """Exact steps, by the active-set method on a QR factorisation of the Jacobian."""
    jacobian = masked(linearise(scheme, code)[1], entries(mask, None))
    jacobian = jnp.where(jnp.isfinite(jacobian), jacobian, 0)
    basis, atoms = orthonormalise(jacobian)
    most = jnp.where(busy, 4 * len(limits.entries) + 32, 0)

    def step(origin: Array, residual: Array, damping: Array) -> _Step:
        target = residual if basis is None else residual @ basis
        damped = jnp.concatenate([atoms, jnp.diag(damping)], 1)
        found = least_squares(limits, damped, jnp.pad(target, (0, len(code))), origin, most)
        promised = found.gain * divide(norm(target), norm(residual)) ** 2
        return _Step(found.code, promised, found.optimal)

    return _Model(norm(jacobian), lambda move: move @ jacobian, step)


def _matrix_free(scheme: Scheme, code: Float[Array, " k"], mask: Mask, busy: Array) -> _Model:
    """Steps along the active face of any codebook, by conjugate gradients."""
    output, pull, push = derivatives(lambda code: masked(scheme.row(code), mask), code)
    probes = jax.random.normal(jax.random.key(0), (_PROBES, len(output)), output.dtype)
    lengths = norm(jax.vmap(pull)(probes).T) / _PROBES**0.5  # Hutchinson's estimate.
    unit = magnitude(lengths)
    most = jnp.where(busy, min(4 * len(code), _CG_STEPS), 0)

    def step(origin: Array, residual: Array, damping: Array) -> _Step:
        ridge = (damping / unit) ** 2
        diagonal = (lengths / unit) ** 2 + ridge
        found, gain = face_step(
            scheme.codebook,
            lambda v: pull(push(v / unit) / unit) + ridge * v,
            lambda v: divide(v, diagonal),
            2 * jnp.sum(diagonal) + epsilon(code),
            origin,
            -pull(residual / unit) / unit,
            _CG_ACCURACY,
            most,
        )
        return _Step(found, divide(2 * gain, (norm(residual) / unit) ** 2), jnp.isfinite(gain))

    return _Model(lengths, push, step)
