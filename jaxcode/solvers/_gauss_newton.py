"""The damped Gauss-Newton method, for any loss. Its undamped step is the test of convergence."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcode._core import (
    Scalar,
    choose,
    divide,
    epsilon,
    profile,
    squared_error,
    where,
)
from jaxcode._scheme import Scheme, activations, is_affine, objective
from jaxcode.sets._codes import as_vectors
from jaxcode.sets._set import nearest_to_zero
from jaxcode.solvers._curvature import WIDEST_FOR_MATRICES
from jaxcode.solvers._quadratic_model import (
    FIRST_DAMPING,
    HUTCHINSON_PROBES,
    Damping,
    has_cheap_jacobian,
    model_at,
)
from jaxcode.solvers._restarts import RUNNING, Descent, End, Start, descend
from jaxcode.solvers._solver import Batch, BatchSpec, Solution
from jaxcode.solvers._starts import Multistart, Starts
from jaxcode.solvers._status import Status

_LENGTHS = np.array([1, 1 / 4, 1 / 16, 1 / 64])  # Of a step, all of which are tried.
_NEARLY = 10  # A damped step that promises under so many tolerances is followed by a test.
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
        columns = k if k <= WIDEST_FOR_MATRICES else HUTCHINSON_PROBES
        return max(1, tangents // (columns + len(_LENGTHS)))

    def init(self, row: Start) -> _State:
        code = row.code
        one = jnp.ones((), code.dtype)
        end = End(code, jnp.inf * one, jnp.int32(RUNNING), jnp.int32(0))
        testing = (row.max_steps == 0) | self.tests_first
        no = jnp.bool_(False)
        return _State(end, code, jnp.zeros_like(code), FIRST_DAMPING * one, testing, 0 * one, no)

    def end(self, state: _State) -> End:
        return state.end

    def is_exact(self, start: Start, end: End) -> Bool[Array, ""]:
        rounding = squared_error(epsilon(start.row) * start.row, start.mask)
        return end.error <= (rounding if self.scheme.loss is None else 0)

    def step(self, row: Start, state: _State) -> _State:
        scheme, testing = self.scheme, state.testing
        code, _, _, steps = state.end
        damping = Damping(where(testing, 0, state.damping), state.scales, (row.number & 1) == 1)
        model = model_at(scheme, row.row, row.mask, code, damping)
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
        # An undamped step may run far along a direction that does nothing, and gain by chance.
        is_far = testing & (
            epsilon(code) * jnp.sum((model.scales * (target - code)) ** 2) > model.value
        )
        moves = (gain > where(is_far, model.rounding, 0)) & (steps < row.max_steps) & finite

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
