"""`LocalSearch`, which makes a solver of a descent's step, and checks where the descent ends."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcode._core import (
    Mask,
    Scalar,
    branch,
    choose,
    epsilon,
    magnitude,
    masked,
    profile,
    squared_error,
    where,
)
from jaxcode._encoder import Encoder
from jaxcode._nearest import unit_of
from jaxcode._rows import in_blocks_of
from jaxcode._scheme import Scheme, activations, over_rows
from jaxcode.decoders._context import given
from jaxcode.sets import Set
from jaxcode.solvers._curvature import WIDEST_FOR_MATRICES
from jaxcode.solvers._gauss_newton import finish_by_gauss_newton
from jaxcode.solvers._proposals import some_starts
from jaxcode.solvers._restarts import RUNNING, Descent, End, Start, descend
from jaxcode.solvers._search import Point, Search
from jaxcode.solvers._solver import Batch, BatchSpec, Solution, first_share
from jaxcode.solvers._starts import PROBES, Multistart, Starts
from jaxcode.solvers._status import Status

_CHECKED = 20  # The row's own curvature may still promise this many tolerances.
_ESTIMATED = 2  # A descent only estimates how far above the minimum it stops: so many tolerances.
_MATRICES = 8  # About how many of k x k a step holds for each row.


class _Study(NamedTuple):
    unit: Float[Array, ""]  # Residuals are measured in it, so that no product overflows.
    findings: PyTree


class _Prepared(NamedTuple):
    starts: Starts
    study: _Study | None  # None if each row has its own, in its context.


class LocalSearch(Multistart):
    """A descent from the nearest start. A subclass supplies `start` and `step`, for one row.

    Each step costs one gradient. The descent never decides that a row has converged. Its end is
    tested in the row's own curvature, and Levenberg-Marquardt steps go on from wherever that
    promises more.

    Attributes:
        max_steps: the most steps in one search.
        tolerance: the share of the error that makes a `Search`'s slack. A row has converged once
            its own Gauss-Newton model promises less than twenty times this share.
        restarts: how many further searches to run from other starts, keeping the best.
    """

    max_steps: int = 500
    tolerance: Scalar = 3e-4

    def numbers_per_row(self, scheme: Scheme) -> int:
        k = scheme.codebook.dim
        return max(scheme.width, min(k, WIDEST_FOR_MATRICES) * k)

    def study(
        self, scheme: Scheme, codes: Float[Array, "probes k"], unit: Float[Array, ""]
    ) -> PyTree:
        """What all searches should know of the decoder, from a few typical codes; by default, None.

        Residuals are divided by `unit` before they are squared. If rows have a context, it is
        called for each row, with that row's start.
        """
        return None

    @abstractmethod
    def start(self, study: PyTree, code: Float[Array, " k"]) -> PyTree:
        """The method's memory at the start of a search from this code."""

    @abstractmethod
    def step(
        self, codebook: Set, memory: PyTree, search: Search
    ) -> tuple[PyTree, Float[Array, " k"], Bool[Array, ""]]:
        """Learn from the trial. Return the memory, the next member to try, and whether to stop."""

    def _stopping_slack(self) -> Scalar:
        return _ESTIMATED * self.tolerance

    def _always_finishes(self) -> bool:
        return True

    def _recall(self, scheme: Scheme, encoder: Encoder) -> PyTree:
        """`study`, from what `jaxcode.prepare` kept if that will do."""
        return self.study(scheme, some_starts(scheme, PROBES), encoder.unit)

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> _Prepared:
        def probe(starts: Starts) -> _Study:
            assert starts.codes is not None
            some = slice(0, len(starts.codes) // PROBES * PROBES, len(starts.codes) // PROBES)
            probes = starts.codes[some]
            if starts.outputs is None:
                unit = unit_of(over_rows(scheme, scheme.row, probes))
            else:
                unit = unit_of(starts.outputs[some])
            return _Study(unit, self.study(scheme, probes, unit))

        starts, encoder = self._prepare_starts(scheme, spec), scheme.encoder
        if starts.codes is not None or encoder is None:
            return _Prepared(starts, None if spec.has_context else probe(starts))
        study = branch(
            True if starts.current is None else starts.current,
            lambda: _Study(encoder.unit, self._recall(scheme, encoder)),
            lambda: probe(self._decode_starts(scheme, spec._replace(has_init=True))),
        )
        return _Prepared(starts, study)

    def _study_each(self, scheme: Scheme, batch: Batch, codes: Float[Array, "rows k"]) -> _Study:
        def study(code: Array, row: Array, mask: Mask, context: Array) -> _Study:
            own = given(scheme, context)
            unit = magnitude(jnp.nan_to_num(masked(own.row(code) - row, mask), posinf=0, neginf=0))
            return _Study(unit, self.study(own, code[None], unit))

        block = profile().fitting(codes.shape[1] * activations(scheme), profile().search_rows)
        arrays = codes, batch.rows, batch.mask, batch.context
        return in_blocks_of(lambda part: jax.vmap(study)(*part), arrays, block)

    def solve(self, scheme: Scheme, prepared: _Prepared, batch: Batch) -> Solution:
        k = scheme.codebook.dim
        held = activations(scheme) + _MATRICES * min(k, WIDEST_FOR_MATRICES) * k
        block = profile().fitting(held, profile().search_rows)
        starts = self._first_codes(scheme, prepared.starts, batch)
        studies = None if prepared.study else self._study_each(scheme, batch, starts[:, 0])
        descent = _Steps(self, scheme, prepared.study)
        end = descend(descent, batch, starts, first_share(self.max_steps), block, studies)
        if scheme.codebook.sizes is not None:  # There is no curvature to check it in.
            ended = end.status == int(Status.CONVERGED)
            return Solution(end.code, where(ended, int(Status.APPROXIMATE), end.status), end.steps)
        failed = end.status == int(Status.NONFINITE_ERROR)
        return Solution(end.code, where(failed, end.status, int(Status.MAX_STEPS)), end.steps)

    def finish(
        self, scheme: Scheme, prepared: _Prepared, batch: Batch, found: Solution
    ) -> Solution:
        left = self.max_steps - jnp.minimum(found.steps, first_share(self.max_steps))
        return finish_by_gauss_newton(scheme, batch, found, _CHECKED * self.tolerance, left)


class _State(NamedTuple):
    trial: Float[Array, " k"]  # The code to evaluate next.
    point: Point  # The best so far.
    memory: PyTree
    trials: Int[Array, ""]  # How many have been evaluated, the start among them.
    status: Int[Array, ""]


@dataclasses.dataclass
class _Steps(Descent[_State]):
    """A `LocalSearch` as a method: each step evaluates one code, and asks for the next."""

    solver: LocalSearch
    scheme: Scheme
    shared: _Study | None

    def _study(self, row: Start) -> _Study:
        return self.shared or row.study

    def init(self, row: Start) -> _State:
        code = row.code
        point = Point(code, jnp.array(jnp.inf, code.dtype), code)
        memory = self.solver.start(self._study(row).findings, code)
        return _State(code, point, memory, jnp.int32(0), jnp.int32(RUNNING))

    def end(self, state: _State) -> End:
        return End(state.point.code, state.point.error, state.status, state.trials - 1)

    def is_exact(self, start: Start, end: End) -> Bool[Array, ""]:
        rounding = epsilon(start.row) * start.row / self._study(start).unit
        return end.error <= squared_error(rounding, start.mask)

    def step(self, row: Start, state: _State) -> _State:
        scheme, unit = given(self.scheme, row.context), self._study(row).unit

        def error(code: Array) -> Array:
            return squared_error((scheme.row(code) - row.row) / unit, row.mask)

        value, gradient = jax.value_and_grad(error)(state.trial)
        finite = jnp.isfinite(value + jnp.sum(0 * gradient))
        value = where(finite, value, jnp.inf)
        gradient = where(finite, gradient, state.point.gradient)
        trial, first = Point(state.trial, value, gradient), state.trials == 0
        before = choose(first, trial, state.point)
        slack = (self.solver.tolerance + epsilon(value)) * jnp.minimum(value, before.error)
        search = Search(before, trial, state.trials, slack)
        memory, code, settled = self.solver.step(self.scheme.codebook, state.memory, search)

        moved = _State(code, search.best, memory, state.trials + 1, state.status)
        status = where(state.trials < row.max_steps, RUNNING, int(Status.MAX_STEPS))
        settled |= self.is_exact(row, self.end(moved))
        status = where(settled, int(Status.CONVERGED), status)
        status = where(first & ~finite, int(Status.NONFINITE_ERROR), status)
        return moved._replace(status=status.astype(jnp.int32))
