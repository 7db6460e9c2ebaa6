"""The damped Gauss-Newton method, for any loss. Its undamped step is the test of convergence."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import (
    Mask,
    Scalar,
    choose,
    divide,
    epsilon,
    magnitude,
    profile,
    squared_error,
    where,
)
from jaxcode._prior import whitened
from jaxcode._scheme import Scheme, activations, is_affine, objective, operations
from jaxcode.losses._loss import total_loss
from jaxcode.sets._codes import as_vectors
from jaxcode.sets._set import nearest_to_zero, structure
from jaxcode.solvers._curvature import WIDEST_FOR_MATRICES, cholesky_qr, derivatives, linearise
from jaxcode.solvers._linear.active_set import least_squares
from jaxcode.solvers._linear.constraints import constraints_of
from jaxcode.solvers._newton_step import Hessian, face_step, projected_search
from jaxcode.solvers._restarts import RUNNING, Descent, End, Start, descend
from jaxcode.solvers._solver import Batch, BatchSpec, Solution
from jaxcode.solvers._starts import Multistart, Starts
from jaxcode.solvers._status import Status

_LENGTHS = np.array([1, 1 / 4, 1 / 16, 1 / 64])  # Of a step, all of which are tried.
_CORRECTIONS = 2  # Of a step, back to the floor of a curved valley.
_FIRST_DAMPING = 1e-2  # From this damping up, a loss's curvature gives way to its secant's.
_LEAST_SECANT = 1e-3  # The share of the secant that is always kept, for losses with flat parts.
_SMALL_RESIDUAL = 1e-3  # As a share of the row's mean one.
_NEARLY = 10  # A damped step that promises under so many tolerances is followed by a test.
_HUTCHINSON_PROBES = 8
_CG_ACCURACY = 1e-4
_CG_STEPS = 256
_CHEAP = 64  # Operations for each output, under which a Jacobian costs little beside its factors.
_ESTIMATED = 10  # Where steps converge slowly, so many tolerances may be left at the end.


class Newton(Multistart):
    """A damped, projected, generalised Gauss-Newton method, for any loss and any decoder.

    For squared error it is the Levenberg-Marquardt method. For another loss, the first steps are
    those of iteratively reweighted least squares, which for Poisson's loss is Fisher scoring, and
    as steps succeed the loss's own curvature takes over. A step costs a Jacobian and k^2 d.

    With a cheap nonlinear decoder, such as a fitted curve, every search is run twice: with
    Marquardt's damping and with Levenberg's, which often reach different basins.

    Attributes:
        max_steps: the most steps in one search.
        tolerance: a row has converged once the undamped step promises under this share of its
            error; or, as at a kink, once steps fail however short they are.
        restarts: how many further searches to run from other starts, keeping the best.

    References:
        - Moré (1978), The Levenberg-Marquardt algorithm: implementation and theory.
        - Green (1984), Iteratively reweighted least squares for maximum likelihood estimation, and
          some robust and resistant alternatives.
    """

    max_steps: int = 200
    tolerance: Scalar = 1e-4

    def _takes_any_loss(self) -> bool:
        return True

    def _stopping_slack(self) -> Scalar:
        return _ESTIMATED * self.tolerance

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> Starts | None:
        convex = is_affine(scheme) and scheme.codebook.convex and not self.restarts
        return None if convex else self._prepare_starts(scheme, spec)

    def solve(self, scheme: Scheme, prepared: Starts | None, batch: Batch) -> Solution:
        codebook, dtype = scheme.codebook, batch.rows.dtype
        if prepared is not None:
            starts = self._first_codes(scheme, prepared, batch, 1 + has_cheap_jacobian(scheme))
        elif batch.init is not None:
            starts = as_vectors(codebook, batch.init, dtype)[:, None]
        else:
            shape = len(batch.rows), 1, codebook.dim
            starts = jnp.broadcast_to(nearest_to_zero(codebook, dtype), shape)
        method = GaussNewton(scheme, self.tolerance, tests_first=False)
        end = descend(method, batch, starts, jnp.asarray(self.max_steps), method.block)
        return Solution(end.code, end.status, end.steps)


def has_cheap_jacobian(scheme: Scheme) -> bool:
    """Whether a Gauss-Newton step costs little more than its k x k algebra, as for a curve."""
    short = scheme.codebook.dim <= WIDEST_FOR_MATRICES
    return short and operations(scheme) <= _CHEAP * scheme.width


class _State(NamedTuple):
    end: End
    previous: Float[Array, " k"]  # To go back to, if the derivative at the code is not finite.
    scales: Float[Array, " k"]  # The longest derivatives so far.
    damping: Float[Array, ""]
    testing: Bool[Array, ""]  # Whether the next step is undamped.
    at_stake: Float[
        Array, ""
    ]  # The undamped step's promise as a share, or 0 if that is out of date.
    refused: Bool[Array, ""]  # Whether the last step that was long enough to measure failed.


class _Model(NamedTuple):
    """The objective near a code, and the step that this suggests."""

    value: Float[Array, ""]
    rounding: Float[Array, ""]  # Of the value.
    target: Float[Array, " k"]  # The member that does best in the damped model,
    promised: Float[Array, ""]  # and its gain there.
    is_finite: Bool[Array, ""]
    scales: Float[Array, " k"]
    is_flat: Bool[Array, ""]
    corrected: Callable[[Array], Array] | None  # Moves a step's end back into a curved valley.


@dataclasses.dataclass
class GaussNewton(Descent[_State]):
    """Each step linearises the decoder once, and tries several lengths of one damped step.

    Attributes:
        tolerance: the share of the error that the undamped step may promise at the end.
        tests_first: whether the start may be the end already, so that the first step is undamped.
    """

    scheme: Scheme
    tolerance: Scalar
    tests_first: bool

    @property
    def block(self) -> int:
        """How many rows take a step together."""
        scheme = self.scheme
        k = scheme.codebook.dim
        tangents = profile().fitting(activations(scheme), profile().tangents.count(scheme.width))
        columns = k if k <= WIDEST_FOR_MATRICES else _HUTCHINSON_PROBES
        return max(1, tangents // (columns + len(_LENGTHS)))

    def init(self, row: Start) -> _State:
        code = row.code
        one = jnp.ones((), code.dtype)
        end = End(code, jnp.inf * one, jnp.int32(RUNNING), jnp.int32(0))
        testing = (row.max_steps == 0) | self.tests_first
        no = jnp.bool_(False)
        return _State(end, code, jnp.zeros_like(code), _FIRST_DAMPING * one, testing, 0 * one, no)

    def end(self, state: _State) -> End:
        return state.end

    def is_exact(self, start: Start, end: End) -> Bool[Array, ""]:
        rounding = squared_error(epsilon(start.row) * start.row, start.mask)
        return end.error <= (rounding if self.scheme.loss is None else 0)

    def step(self, row: Start, state: _State) -> _State:
        scheme, testing = self.scheme, state.testing
        code, _, _, steps = state.end
        model = _model(scheme, row, code, where(testing, 0, state.damping), state.scales)
        target, promised = model.target, model.promised
        lengths = _LENGTHS.astype(code.dtype)[:, None]
        trials = scheme.codebook.project(code[None] + lengths * (target - code)[None])
        if model.corrected is not None:
            trials = jnp.concatenate([trials, jax.vmap(model.corrected)(trials[:-1])])
        values = jax.vmap(objective, (None, 0, None, None))(scheme, trials, row.row, row.mask)
        gains = where(jnp.isfinite(values), model.value - values, -jnp.inf)
        best, gain = jnp.argmax(gains), jnp.max(gains)

        slack = self.tolerance * model.value + model.rounding
        # A step too short to be measured says nothing, except that a longer one should be tried.
        faint = promised <= model.rounding
        refused = where(faint, state.refused, gain < promised * _LENGTHS[-1] / 4)
        at_stake = where(testing, divide(promised, model.value), state.at_stake)
        # The more that the undamped step promises, the shorter must be the steps that have failed.
        shortest = (promised - 2 * model.rounding) * 2 * float(_LENGTHS[-1])
        stalled = (
            refused & (at_stake > 0) & (shortest * at_stake <= self.tolerance**2 * model.value)
        )
        settled = where(testing, promised <= slack, stalled) & (gain <= slack)
        settled |= model.value == 0
        finite = model.is_finite
        moves = (gain > 0) & (steps < row.max_steps) & finite

        status = where(steps < row.max_steps, RUNNING, int(Status.MAX_STEPS))
        status = where(settled & finite, int(Status.CONVERGED), status)
        status = where(model.is_flat & (model.value > slack), int(Status.FLAT), status)
        status = where(~finite & (steps == 0), int(Status.NONFINITE_ERROR), status)
        code, previous = choose(moves, (trials[best], code), (code, state.previous))
        error = where(moves, values[best], model.value)
        end = End(
            where(finite, code, previous),
            where(finite, error, jnp.inf),
            status.astype(jnp.int32),
            steps + (status == RUNNING),
        )

        whole = jnp.max(gains[:: len(_LENGTHS)])  # Of the whole step, straight or bent.
        held = whole > 0.75 * promised
        factor = where(whole > 0.25 * promised, 0.7, where(gain > 0, 4, 30))
        factor = where(faint | held, 0.1, where(testing, 1, factor))
        factor = where(finite, factor, 100)
        tests_next = where(testing, held, promised <= _NEARLY * slack) & finite
        return _State(
            end=end,
            previous=previous,
            scales=where(finite, model.scales, state.scales),
            damping=jnp.clip(state.damping * factor.astype(code.dtype), epsilon(code) ** 2, 1e30),
            testing=tests_next | (end.steps == row.max_steps),
            at_stake=where(gain > slack, 0, at_stake),
            refused=where(testing, state.refused, refused) & (gain <= slack),
        )


def _model(
    scheme: Scheme,
    start: Start,
    code: Float[Array, " k"],
    damping: Float[Array, ""],
    scales: Float[Array, " k"],
) -> _Model:
    """From the whole Jacobian if codes are short, and otherwise from its products with vectors."""
    k, prior = len(code), scheme.prior
    if k <= WIDEST_FOR_MATRICES:
        output, jacobian = linearise(scheme, code)
    else:
        output, pull, push = derivatives(scheme.row, code)
    value, slopes, weights = _loss_terms(scheme, output, start.row, start.mask, damping)
    roots = jnp.sqrt(weights)
    if k <= WIDEST_FOR_MATRICES:
        # An entry that was not observed may have any derivative.
        jacobian = jacobian if start.mask is None else where(start.mask[None] > 0, jacobian, 0)
        gradient, root = jacobian @ slopes, jacobian * roots[None]
    else:
        probes = jax.random.normal(jax.random.key(0), (_HUTCHINSON_PROBES, len(output)), code.dtype)
        gradient = pull(slopes)
        root = jax.vmap(pull)(probes * roots[None]).T / _HUTCHINSON_PROBES**0.5
    axes = jnp.zeros((k, 0), code.dtype)
    if prior is not None:
        penalty, pulled = jax.value_and_grad(lambda code: prior.noise * prior.surprise(code))(code)
        value, gradient = value + penalty, gradient + pulled
        axes = jnp.sqrt(2 * prior.noise) * jax.jacfwd(lambda code: whitened(prior, code))(code).T
        root = jnp.concatenate([root, axes], 1)

    unit = magnitude(root)
    lengths = jnp.sqrt(jnp.sum((root / unit) ** 2, 1))
    # The curvature of another loss may fall by many orders of magnitude, as off a barrier.
    scales = jnp.maximum(scales, lengths * unit) if scheme.loss is None else lengths * unit
    # Marquardt damps each entry by the length of its derivative, and Levenberg damps all alike.
    ridges = jnp.sqrt(damping) * where(start.number % 2, jnp.max(scales), scales) / unit
    diagonal = lengths**2 + ridges**2
    diagonal = where(diagonal > 0, diagonal, 1)
    if k <= WIDEST_FOR_MATRICES:
        sizes = jnp.sqrt(diagonal)
        damped = jnp.concatenate([root / unit, jnp.diag(ridges)], 1)
        upper, whitening = cholesky_qr(damped / sizes[:, None])
        upper, whitening = upper * sizes[None], whitening / sizes[None]
        times, solve = (lambda v: (upper @ v) @ upper), (lambda v: (whitening @ v) @ whitening)
    else:

        def times(v: Array) -> Array:
            moved = where(weights > 0, weights * push(v / unit), 0)
            return pull(moved / unit) + (axes / unit) @ (v @ axes / unit) + ridges**2 * v

        def solve(v: Array) -> Array:
            return v / diagonal

    def corrected(trial: Array) -> Array:
        """Second-order corrections undo what the linearisation did not foresee, and no more."""
        foreseen = output + (trial - code) @ jacobian

        def correct(_: Array, point: Array) -> Array:
            excess = where(weights > 0, weights * (scheme.row(point) - foreseen), 0)
            move = solve(jacobian @ excess / unit / unit)
            return scheme.codebook.project(point - where(jnp.isfinite(move), move, 0))

        return lax.fori_loop(0, _CORRECTIONS, correct, trial)

    curved = has_cheap_jacobian(scheme) and not is_affine(scheme)
    limits = constraints_of(scheme.codebook, code.dtype)
    if (
        k <= WIDEST_FOR_MATRICES
        and limits is not None
        and not structure(scheme.codebook).has_only("radius")
    ):
        residual = -whitening @ (gradient / unit / unit)
        most = where(jnp.isfinite(jnp.sum(residual)), 4 * len(limits.entries) + 32, 0)
        solved = least_squares(limits, upper.T, residual, code, most)
        target, promised = solved.code, solved.gain * (residual @ residual) / 2
    else:
        hessian = Hessian(times, solve, 2 * jnp.sum(diagonal))
        newton = face_step(
            scheme.codebook,
            hessian,
            code,
            gradient / unit / unit,
            _CG_ACCURACY,
            min(2 * k, _CG_STEPS),
        )
        target, promised = projected_search(scheme.codebook, hessian, newton), newton.promised
    # Rounding moves each output, and the code too. The errors of the entries add up like noise.
    moved = where(weights > 0, epsilon(code) * output, 0)
    displaced = jnp.sum(weights * moved**2) + jnp.sum((epsilon(code) * unit * lengths * code) ** 2)
    rounding = displaced / 2 + jnp.sqrt(displaced) * jnp.sqrt(2 * jnp.abs(value) / len(output))
    return _Model(
        value=value,
        rounding=rounding + 2 * epsilon(code) * jnp.abs(value),
        target=target,
        promised=promised * unit * unit,
        is_finite=jnp.isfinite(value + jnp.sum(0 * gradient)),
        scales=scales,
        is_flat=jnp.sum(lengths + jnp.abs(gradient)) == 0,
        corrected=corrected if curved else None,
    )


def _loss_terms(
    scheme: Scheme,
    output: Float[Array, " d"],
    row: Float[Array, " d"],
    mask: Mask,
    damping: Float[Array, ""],
) -> tuple[Float[Array, ""], Float[Array, " d"], Float[Array, " d"]]:
    """The row's loss, its slope in each output, and each output's curvature in the model.

    That lies between the loss's curvature and that of its secant to the row, by the damping.
    """
    value, slopes = jax.value_and_grad(total_loss, 1)(scheme.loss, output, row, mask)
    if scheme.loss is None:
        return value, slopes, jnp.full_like(row, 2) if mask is None else 2 * mask
    curvature = jnp.maximum(scheme.loss.curvature(output, row), 0)
    distances = jnp.abs(output - row)
    if mask is not None:
        curvature = where(mask > 0, mask * curvature, 0)
        distances = where(mask > 0, distances, 0)
    least = _SMALL_RESIDUAL * jnp.mean(distances)
    secant = divide(jnp.abs(slopes), jnp.maximum(distances, least))
    # Once a step has failed, the model is never softer than the loss, which may be a barrier.
    trusted = (distances > least) & (damping <= _FIRST_DAMPING)
    secant = where(trusted, secant, jnp.maximum(secant, curvature))
    share = jnp.clip(damping / _FIRST_DAMPING, _LEAST_SECANT, 1)
    return value, slopes, jnp.nan_to_num((1 - share) * curvature + share * secant, posinf=0)
