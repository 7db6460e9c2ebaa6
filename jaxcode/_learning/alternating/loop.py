"""Alternating minimisation: encode the rows and update the atoms, until the risk is level.

A slow round can look like convergence, since an ordinary one takes only a few solver steps. So only
a thorough round, with more of them, can end training. One also follows a stall or two rises, and if
it gains much more than the ordinary rounds did, their effort is doubled.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxcode._core import epsilon, is_brief, is_small_job, small_job, static_kernel
from jaxcode._learning.learner import Learner
from jaxcode._learning.run import Round, Run
from jaxcode._rows import Passes, Rows, TrainingBatch, chunk_rows
from jaxcode._scheme import Scheme

_REVIEW = 16  # One round in this many is thorough, to see whether the others fall short.
_TRIAL_ROUNDS = 4  # Rounds in which rival starts show what they are worth.
RISEN = 1.01  # A run that levels off this far above its best goes back there, and works harder.
_RETREATS = 2
_LONG = 256  # After so much effort on one stage, optimised kernels repay their compilation.
_FULL_PRICE_ROWS = 40_000  # A round on fewer is cheap, and worth taking for a smaller gain.


class Alternating(Learner):
    """A learner that also finds its own codes and estimates its own risk, which saves passes."""

    @property
    def takes_threads(self) -> bool:
        """Whether batches may run side by side, as `in_order` allows."""
        return False

    def observer(self, state: PyTree, data: Rows) -> Callable[[Any], PyTree]:
        """What takes a state's statistics, in a pass over these rows."""
        passes = Passes(data, self.chunk_rows(state, data.width), threads=self.takes_threads)

        def observe(state: PyTree) -> PyTree:
            first_memory = functools.partial(self.first_memory, state)
            return passes.run(_observe, (self, state, self.plan(state)), first_memory)

        return observe

    def strictness(self, data: Rows) -> float:
        """The share of the run's tolerance that applies to rounds on these rows."""
        return float(np.clip(data.count / _FULL_PRICE_ROWS, 0.1, 1))

    def plan(self, state: PyTree) -> PyTree:
        """The work that all batches of a round share. It runs outside any kernel."""
        return None

    def first_memory(self, state: PyTree, rows: int) -> PyTree:
        """What `encode` remembers of a batch before the first round."""
        return None

    @abstractmethod
    def encode(
        self, state: PyTree, plan: PyTree, batch: TrainingBatch, memory: PyTree
    ) -> tuple[Any, PyTree]:
        """The batch's codes, and what to remember of it for the next round."""

    @abstractmethod
    def advance(
        self, state: PyTree, statistics: PyTree
    ) -> tuple[Any, Float[Array, ""], Float[Array, ""]]:
        """The next state, an estimate of its risk, and the gain that is too small to see."""

    def update(self, state: PyTree, statistics: PyTree) -> PyTree:
        return self.advance(state, statistics)[0]

    def chunk_rows(self, state: PyTree, width: int) -> int:
        """The most rows of this width in a batch."""
        return chunk_rows(max(width, len(state.atoms)))

    def update_numbers(self, state: PyTree) -> float:
        """About how many numbers `advance` goes over."""
        return math.inf

    def effort(self, state: PyTree) -> int:
        """The work of the next round, as a multiple of the least."""
        return 1

    def thorough(self, state: PyTree) -> PyTree | None:
        """The state with no shortcuts in its next round, if it takes any."""
        return None

    def harder(self, state: PyTree) -> PyTree:
        """The state with more work in every round."""
        return state


def alternate(
    run: Run,
    learner: Alternating,
    state: PyTree,
    stages: Sequence[Rows],
    scheme: Callable[[Any], Scheme],
    *,
    offset: float = 0.0,
    most: int | None = None,
) -> Any:
    """The best state, after training on each set of rows in turn until the risk there levels off.

    Args:
        stages: cheap stand-ins for the rows, if any, and then the rows.
        scheme: the user's scheme for a state, for the callback.
        offset: the part of the risk that these rows leave out.
        most: how many rounds the history may have by the end, if fewer than `max_steps`.
    """
    most = run.max_steps if most is None else most
    for data in stages:
        # A stand-in leaves a fifth of the rounds for the real rows.
        limit = most if data is stages[-1] else 4 * most // 5
        run.stopped = data.anywhere(run.stopped)
        run.converged = False
        if not run.stopped and len(run.history) < limit:
            stage = _Stage(learner, state, data)
            tolerance = run.tolerance * learner.strictness(data)
            rounds = _rounds(stage, tolerance, offset, late=bool(run.history))
            state = run.take(rounds, data, scheme, limit).best
    return state


def after_rounds(
    learner: Alternating, state: PyTree, data: Rows, count: int = _TRIAL_ROUNDS
) -> tuple[float, Any]:
    """The risk and the state after a few rounds on these rows, outside any history."""
    stage = _Stage(learner, state, data)
    return [stage.take(review=False)[0] for _ in range(count)][-1], stage.state


def remaining(error: Float[Array, ""], gain: Float[Array, ""]) -> Float[Array, ""]:
    """The error less a gain, but never so low that cancellation would pass for a perfect fit."""
    return jnp.maximum(error - gain, 256 * epsilon(error) * error)


class _Stage:
    """A learner at work on some rows."""

    def __init__(self, learner: Alternating, state: PyTree, data: Rows) -> None:
        self.learner, self.state = learner, state
        self._observe = learner.observer(state, data)
        self._effort = 0

    def take(self, review: bool) -> tuple[float, float, bool]:
        """One round: its risk, the gain that is too small to see, and whether it was thorough."""
        learner = self.learner
        careful = learner.thorough(self.state)
        state = careful if review and careful is not None else self.state
        self._effort += learner.effort(state)
        is_long = self._effort > _LONG
        with small_job(is_small_job() and not is_long):
            statistics = self._observe(state)
            with small_job(is_brief(learner.update_numbers(state)) and not is_long):
                self.state, risk, floor = _advance(learner, state, statistics)
        return float(risk), float(floor), review or careful is None


def _rounds(stage: _Stage, tolerance: float, offset: float, *, late: bool) -> Iterator[Round]:
    """Endless rounds. Only a thorough one can find that the risk has levelled off.

    Momentum makes gains uneven, so they are judged over a few rounds, unless the stage comes `late`
    and has little left to do.
    """
    risks: list[float] = []
    review, retreats = False, 0
    best = stage.state
    while True:
        risk, floor, thorough = stage.take(review)
        risk += offset
        risks.append(risk)
        small = tolerance * risk + floor
        level = _gain(risks, max(1 if late else 3, len(risks) // 8)) <= small
        best = stage.state if risk <= min(risks) + small else best
        converged = level and thorough
        if converged and risk > RISEN * min(risks) + floor and retreats < _RETREATS:
            stage.state = stage.learner.harder(best)
            risks = [min(risks)]
            converged = False
            retreats += 1
        if review and _gain(risks, 1) > 2 * max(_gain(risks[:-1], 3), small):
            stage.state = stage.learner.harder(stage.state)
        rising = len(risks) > 2 and risks[-1] > risks[-2] > risks[-3]
        review = level or rising or len(risks) % _REVIEW == 0 or (late and len(risks) == 1)
        yield Round(risk, converged, stage.state, best)


def _gain(risks: Sequence[float], window: int) -> float:
    """By how much each of the last rounds lowered the least risk; infinite if there are too few."""
    return (min(risks[:-window]) - min(risks)) / window if len(risks) > window else np.inf


def _observe(
    shared: tuple[Alternating, PyTree, PyTree], batch: TrainingBatch, memory: PyTree
) -> tuple[PyTree, PyTree]:
    learner, state, plan = shared
    codes, memory = learner.encode(state, plan, batch, memory)
    return learner.statistics(state, batch._replace(codes=codes)), memory


@static_kernel(light=True)
def _advance(learner: Alternating, state: PyTree, statistics: PyTree) -> PyTree:
    return learner.advance(state, statistics)
