"""The damped Gauss-Newton method, for any loss. Its undamped step is the test of convergence."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import (
    Scalar,
    choose,
    divide,
    epsilon,
    profile,
    squared_error,
    supplies,
    where,
)
from jaxcode._scheme import Scheme, activations, is_affine, objective
from jaxcode.decoders._context import given, is_pointwise
from jaxcode.sets._codes import as_vectors
from jaxcode.sets._set import nearest_to_zero
from jaxcode.solvers._constrained_step import needs_active_set
from jaxcode.solvers._curvature import WIDEST_FOR_MATRICES
from jaxcode.solvers._quadratic_model import (
    FIRST_DAMPING,
    HUTCHINSON_PROBES,
    Damping,
    Model,
    is_cheap_nonlinear,
    model_at,
)
from jaxcode.solvers._restarts import RUNNING, Descent, End, Start, descend
from jaxcode.solvers._solver import Batch, BatchSpec, Solution
from jaxcode.solvers._starts import Multistart, Starts
from jaxcode.solvers._status import Status

_LENGTHS = np.array([1, 1 / 4, 1 / 16, 1 / 64])  # Of a step, all of which are tried.
_SHORTEST = float(_LENGTHS[-1])
_POOR, _GOOD = 0.25, 0.75  # Ratios of the actual reduction to the predicted one.
# What multiplies the damping after a good step, a fair one, a poor one and one that gains nothing.
_LOWERED, _EASED, _RAISED, _FAILED = 0.1, 0.7, 4, 30
_MOST_DAMPING = 1e30
_NEARLY = 10  # A damped step that promises under so many tolerances is followed by a test.
_STUCK = 0.01  # An undamped step along the face that gains so few tolerances is the last.
_ESTIMATED = 10  # Where steps converge slowly, so many tolerances may be left at the end.
_HELD_PER_POINT = 128  # Of a field. Its chunks are then few rows, and several threads share them.


class Newton(Multistart):
    """A damped, projected, generalised Gauss-Newton method, for any loss and any decoder.

    For squared error it is the Levenberg-Marquardt method. For another loss, the first steps are
    those of iteratively reweighted least squares, which for Poisson's loss is Fisher scoring, and
    as steps succeed the loss's own curvature takes over. A step costs a Jacobian and k^2 d.

    With a cheap nonlinear decoder, such as a fitted curve, every search is run twice: with
    Marquardt's damping and with Levenberg's, which often reach different basins. Otherwise, on a
    set with corners and without restarts, up to half of the steps follow the active face. The rows
    that these cannot prove to have converged go on with exact steps, by the active-set method.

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

    def numbers_per_row(self, scheme: Scheme) -> int:
        usual = super().numbers_per_row(scheme)
        return usual * _HELD_PER_POINT if is_pointwise(scheme.decoder) else usual

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> Starts | None:
        convex = is_affine(scheme) and scheme.codebook.convex and not self.restarts
        return None if convex else self._prepare_starts(scheme, spec)

    def solve(self, scheme: Scheme, prepared: Starts | None, batch: Batch) -> Solution:
        codebook, dtype = scheme.codebook, batch.rows.dtype
        if prepared is not None:
            starts = self._first_codes(scheme, prepared, batch, 1 + is_cheap_nonlinear(scheme))
        elif batch.init is not None:
            starts = as_vectors(codebook, batch.init, dtype)[:, None]
        else:
            shape = len(batch.rows), 1, codebook.dim
            starts = jnp.broadcast_to(nearest_to_zero(codebook, dtype), shape)
        inexact = self._steps_inexactly(scheme)
        method = GaussNewton(scheme, self.tolerance, tests_first=False, inexact=inexact)
        most = jnp.asarray(self.max_steps // 2 if inexact else self.max_steps)
        end = descend(method, batch, starts, most, method.block)
        return Solution(end.code, end.status, end.steps)

    def finish(
        self, scheme: Scheme, prepared: Starts | None, batch: Batch, found: Solution
    ) -> Solution:
        if not self._steps_inexactly(scheme):
            return found
        left = jnp.maximum(self.max_steps - found.steps, 0)
        return finish_by_gauss_newton(scheme, batch, found, self.tolerance, left)

    def _has_finish(self, scheme: Scheme) -> bool:
        return self._steps_inexactly(scheme) or supplies(self, Newton.finish)

    def _steps_inexactly(self, scheme: Scheme) -> bool:
        """Not where rival searches are compared, or where no bound could prove convergence."""
        provable = scheme.codebook.dim <= min(WIDEST_FOR_MATRICES, scheme.width)
        spares = provable and needs_active_set(scheme.codebook)
        return spares and not (self.restarts or is_cheap_nonlinear(scheme))


def finish_by_gauss_newton(
    scheme: Scheme, batch: Batch, found: Solution, tolerance: Scalar, left: Int[Array, " rows"]
) -> Solution:
    """Test each wanted row's code, and go on from those that fail with the steps that are left."""
    method = GaussNewton(scheme, tolerance, tests_first=True)
    end = descend(method, batch, found.codes[:, None], left, method.block)
    tested = batch.wanted & (end.status != int(Status.NONFINITE_ERROR))
    return choose(tested, Solution(end.code, end.status, found.steps + end.steps), found)


class _Control(NamedTuple):
    """What decides the next step's damping, and whether the search has stalled."""

    damping: Damping
    testing: Bool[Array, ""]  # Whether the next step is undamped.
    share: Float[Array, ""]  # What the last test predicted of the error, or 0 if it is out of date.
    rejected: Bool[Array, ""]  # Whether the last step that was long enough to measure failed.
    stalled: Bool[Array, ""]  # Whether the other kind of damping has stalled here already.


class _State(NamedTuple):
    end: End
    previous: Float[Array, " k"]  # To go back to, if the derivative at the code is not finite.
    control: _Control


@dataclasses.dataclass
class GaussNewton(Descent[_State]):
    """Each step linearises the decoder once, and tries several lengths of one damped step.

    Attributes:
        tolerance: the share of the error that the undamped step may promise at the end.
        tests_first: whether the start may be the end already, so that the first step is undamped.
        inexact: whether to spare the active-set method. Steps then follow the active face, and a
            row whose convergence a bound cannot prove is left at `MAX_STEPS` for a finish.
    """

    scheme: Scheme
    tolerance: Scalar
    tests_first: bool
    inexact: bool = False
    has_costly_steps = True

    @property
    def block(self) -> int:
        """How many rows take a step together."""
        scheme = self.scheme
        k = scheme.codebook.dim
        if is_pointwise(scheme.decoder):  # Its Jacobian costs about as much as a gradient.
            most = max(1, profile().field_points // scheme.width)
            return profile().fitting((len(_LENGTHS) + 2) * activations(scheme), most)
        tangents = profile().fitting(activations(scheme), profile().tangents.count(scheme.width))
        columns = k if k <= WIDEST_FOR_MATRICES else HUTCHINSON_PROBES
        return max(1, tangents // (columns + len(_LENGTHS)))

    def init(self, row: Start) -> _State:
        code, no = row.code, jnp.bool_(False)
        number = code.dtype.type
        damping = Damping(number(FIRST_DAMPING), jnp.zeros_like(code), (row.number & 1) == 1)
        testing = (row.max_steps == 0) | self.tests_first
        end = End(code, number(np.inf), jnp.int32(RUNNING), jnp.int32(0))
        return _State(end, code, _Control(damping, testing, number(0), no, no))

    def end(self, state: _State) -> End:
        return state.end

    def is_exact(self, start: Start, end: End) -> Bool[Array, ""]:
        rounding = squared_error(epsilon(start.row) * start.row, start.mask)
        return end.error <= (rounding if self.scheme.loss is None else 0)

    def step(self, row: Start, state: _State) -> _State:
        scheme, control = given(self.scheme, row.context), state.control
        code, _, _, steps = state.end
        damping = control.damping._replace(level=where(control.testing, 0, control.damping.level))
        model = model_at(
            scheme,
            row.row,
            row.mask,
            code,
            damping,
            self.tolerance,
            control.testing,
            not self.inexact,
        )
        move = model.target - code
        lengths = _LENGTHS.astype(code.dtype)[:, None]
        trials = scheme.codebook.project(code[None] + lengths * move[None])
        if model.corrected is not None:  # In turn, since XLA is slow at batches of tiny products.
            trials = jnp.concatenate([trials, lax.map(model.corrected, trials[:-1])])
        values = jax.vmap(objective, (None, 0, None, None))(scheme, trials, row.row, row.mask)
        gains = where(jnp.isfinite(values), model.value - values, -jnp.inf)
        gain = jnp.max(gains)
        slack = self.tolerance * model.value + model.rounding
        following, settled = self._review(control, model, gains, slack)

        going = may_move = steps < row.max_steps
        if self.inexact:
            going &= ~(control.testing & model.is_finite & (gain <= _STUCK * slack))
            going &= ~following.stalled
        status = where(going, np.int32(RUNNING), np.int32(Status.MAX_STEPS))
        status = where(settled & model.is_finite, int(Status.CONVERGED), status)
        status = where(model.is_flat & (model.value > slack), int(Status.FLAT), status)
        status = where(~model.is_finite & (steps == 0), int(Status.NONFINITE_ERROR), status)
        running = status == RUNNING

        # An undamped step may run far along a direction that does nothing, and gain by chance.
        is_far = epsilon(code) * jnp.sum((model.scales * move) ** 2) > model.value
        moves = gain > where(control.testing & is_far, model.rounding, 0)
        moves &= may_move & model.is_finite
        best = lax.dynamic_index_in_dim(
            trials, jnp.argmax(gains), 0, False, allow_negative_indices=False
        )
        goes_on = self.inexact or running
        kept = where(goes_on & ~model.is_finite, state.previous, code)
        error = where(moves, model.value - gain, model.value)
        end = End(where(moves, best, kept), error, status, steps + running)
        following = following._replace(testing=following.testing | (end.steps == row.max_steps))
        return _State(end, where(moves, code, state.previous), following)

    def _review(
        self,
        control: _Control,
        model: Model,
        gains: Float[Array, " trials"],
        slack: Float[Array, ""],
    ) -> tuple[_Control, Bool[Array, ""]]:
        """Compare actual reductions with the predicted one. Say whether the row has converged."""
        (level, scales, isotropic), testing, share, rejected, stalled_before = control
        predicted, gain = model.predicted, jnp.max(gains)
        is_idle = gain <= slack
        # A step too short to be measured says nothing, except that a longer one should be tried.
        faint = predicted <= model.rounding
        rejected = (
            where(faint | testing, rejected, gain < predicted * (_SHORTEST * _POOR)) & is_idle
        )
        share = where(is_idle, where(testing, divide(predicted, model.value), share), 0)
        # The more that the test predicted, the shorter must be the steps that have failed.
        at_shortest = (predicted - 2 * model.rounding) * (2 * _SHORTEST)
        stalled = rejected & ~testing & (share > 0)
        stalled &= at_shortest * share <= self.tolerance**2 * model.value
        # One kind of damping can fail on a smooth problem, so a kink must stall both.
        settled = (testing & is_idle & (predicted <= slack)) | (stalled & stalled_before)

        whole = jnp.max(gains[:: len(_LENGTHS)])  # The whole step's gain, corrected or not.
        held = whole > _GOOD * predicted
        raised = where(gain > 0, level * _RAISED, level * _FAILED)
        judged = where(testing, level, where(whole > _POOR * predicted, level * _EASED, raised))
        level = where(
            model.is_finite, where(faint | held, level * _LOWERED, judged), level * _FAILED
        )
        level = jnp.minimum(jnp.maximum(level, epsilon(level) ** 2), _MOST_DAMPING)
        scales = where(model.is_finite, model.scales, scales)
        following = _Control(
            Damping(where(stalled, FIRST_DAMPING, level), scales, isotropic ^ stalled),
            testing=where(testing, held, predicted <= _NEARLY * slack) & model.is_finite & ~stalled,
            share=share,
            rejected=rejected & ~stalled,
            stalled=(stalled_before | stalled) & is_idle,
        )
        return following, settled | (model.value == 0)
