"""The one loop behind the classical schemes: encode the rows, update the atoms, repeat."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._arguments import nonnegative, whole
from jaxcode._core import Mask, Pytree, epsilon, kernel
from jaxcode._learning.progress import Callback, Report, reporting
from jaxcode._learning.statistics import Passes, Statistics
from jaxcode._learning.training_set import TrainingSet
from jaxcode._rows.precision import overflow_message
from jaxcode._scheme import Scheme

_REVIEW = 16  # One round in this many is thorough, to see whether the others fall short.
_HEAT = 4  # Rounds in which rival starts show what they are worth.
_RISEN = 1.01  # A run that levels off this far above its best goes back there, and works harder.
_RETREATS = 2


class Method(Pytree):
    """The atoms of a scheme in training, and the two halves of a round."""

    def observe(
        self,
        plan: Any,
        rows: Float[Array, "rows d"],
        shares: Float[Array, " rows"],
        mask: Mask,
        codes: Any,
    ) -> tuple[Statistics, Any]:
        """Encode a chunk from its codes of the last round; give its statistics and new codes."""
        raise NotImplementedError

    def plan(self) -> Any:
        """The work that all chunks of a round share."""
        return None

    def first_codes(self, rows: int) -> Any:
        """What `observe` is given in the first round."""
        return None

    def update(self, statistics: Statistics) -> tuple[Self, Float[Array, ""], Float[Array, ""]]:
        """Better atoms, an estimate of their risk, and the gain that is too small to see."""
        raise NotImplementedError

    def thorough(self) -> Self | None:
        """The method with no shortcuts in its next round, if it takes any."""
        return None

    def harder(self) -> Self:
        """The method with more work in every round."""
        return self


@dataclasses.dataclass
class Run:
    """One call's settings and history, over all its stages."""

    tolerance: float
    max_steps: int
    callback: Callback | None = None
    progress: bool | None = None
    history: list[float] = dataclasses.field(default_factory=list)
    estimate: float = np.inf  # The risk of what the last stage returned.
    converged: bool = False
    stopped: bool = False

    def __post_init__(self) -> None:
        self.tolerance = float(nonnegative("tolerance", self.tolerance))
        self.max_steps = whole("max_steps", self.max_steps)

    def alternate(
        self,
        method: Any,
        stages: Sequence[TrainingSet],
        scheme: Callable[[Any], Scheme],
        *,
        offset: float = 0.0,
        most: int | None = None,
    ) -> Any:
        """Run `method` on each set of rows in turn, until its risk there levels off.

        Args:
            method: a `Method`.
            stages: cheap stand-ins for the rows, if any, and then the rows.
            scheme: the scheme that a method stands for, for the callback.
            offset: the part of the risk that these rows leave out.
            most: how many rounds the history may have by the end, if fewer than `max_steps`.
        """
        most = self.max_steps if most is None else most
        with reporting(self.max_steps, self.callback, self.progress) as report:
            for data in stages:
                self.stopped = data.anywhere(self.stopped)
                # A stand-in leaves a fifth of the rounds for the real rows.
                limit = most if data is stages[-1] else 4 * most // 5
                self.converged = False
                if not self.stopped and len(self.history) < limit:
                    rounds = _Rounds(method, data, alone=len(stages) == 1)
                    method = self._stage(rounds, data, scheme, report, offset, limit)
        return method

    def _stage(
        self,
        rounds: "_Rounds",
        data: TrainingSet,
        scheme: Callable[[Any], Scheme],
        report: Report,
        offset: float,
        limit: int,
    ) -> Any:
        # A cheap round is worth taking for a smaller gain. Momentum makes gains uneven, so they
        # are judged over a few rounds, except when an earlier stage has left little to do.
        tolerance = self.tolerance * float(np.clip(data.count / 40_000, 0.1, 1))
        late = bool(self.history)
        risks: list[float] = []
        review, best, retreats = False, rounds.method, 0
        while not (self.converged or self.stopped) and len(self.history) < limit:
            risk, floor, thorough = rounds.take(review)
            risks.append(risk + offset)
            if not np.isfinite(risks[-1]):
                raise ValueError(overflow_message(data.dtype))
            self.history.append(risks[-1])
            window, small = max(1 if late else 3, len(risks) // 8), tolerance * risks[-1] + floor
            level = _gain(risks, window) <= small
            best = rounds.method if risks[-1] <= min(risks) + small else best
            self.converged = level and thorough
            if self.converged and risks[-1] > _RISEN * min(risks) + floor and retreats < _RETREATS:
                rounds.method, retreats = best.harder(), retreats + 1
                risks, self.converged = [min(risks)], False
            if review and _gain(risks, 1) > 2 * max(_gain(risks[:-1], 3), small):
                rounds.method = rounds.method.harder()
            rising = len(risks) > 2 and risks[-1] > risks[-2] > risks[-3]
            review = level or rising or len(risks) % _REVIEW == 0 or (late and len(risks) == 1)
            wish = report(len(self.history), risks[-1], lambda now=rounds.method: scheme(now))  # type: ignore[misc]
            self.stopped = data.anywhere(wish)
        self.estimate = min(risks)
        return best


def most_promising(methods: Sequence[Any], stages: Sequence[TrainingSet]) -> Any:
    """Of several starts, the one that leads after a few rounds, as it is then."""

    def heat(method: Any) -> tuple[float, Any]:
        rounds = _Rounds(method, stages[0], alone=len(stages) == 1)
        return [rounds.take(False)[0] for _ in range(_HEAT)][-1], rounds.method

    return methods[0] if len(methods) == 1 else min(map(heat, methods), key=lambda end: end[0])[1]


def _gain(risks: Sequence[float], window: int) -> float:
    """By how much each of the last rounds lowered the least risk; infinite if there are too few."""
    return (min(risks[:-window]) - min(risks)) / window if len(risks) > window else np.inf


def remaining(error: Float[Array, ""], gain: Float[Array, ""]) -> Float[Array, ""]:
    """The error less a gain, but never so low that cancellation would pass for a perfect fit."""
    return jnp.maximum(error - gain, 256 * epsilon(error) * error)


class _Rounds:
    """A method at work on some rows. `alone` says that no other stage will run."""

    def __init__(self, method: Any, data: TrainingSet, *, alone: bool) -> None:
        self.method, self._passes = method, Passes(data, len(method.atoms))
        # On one chunk, calls cost more than the work. But other stages could not share this kernel.
        self._chunk = self._passes.only_chunk if alone else None
        self._codes = None if self._chunk is None else method.first_codes(len(self._chunk[0]))

    def take(self, review: bool) -> tuple[float, float, bool]:
        """One round: its risk, the gain that is too small to see, and whether it was thorough."""
        careful = self.method.thorough()
        method = careful if review and careful is not None else self.method
        if self._chunk is None:
            statistics = self._passes.run(_observe, (method, _plan(method)), method.first_codes)
            self.method, risk, floor = _update(method, statistics)
        else:
            (self.method, risk, floor), self._codes = _whole_round(method, self._chunk, self._codes)
        return float(risk), float(floor), review or careful is None


@kernel
def _whole_round(method: Method, chunk: tuple[Array, Array, Mask], codes: Any) -> Any:
    statistics, codes = method.observe(method.plan(), *chunk, codes)
    return method.update(statistics), codes


@kernel
def _plan(method: Method) -> Any:
    return method.plan()


def _observe(shared: tuple[Method, Any], rows: Array, shares: Array, mask: Mask, codes: Any) -> Any:
    method, plan = shared
    return method.observe(plan, rows, shares, mask, codes)


@kernel
def _update(method: Method, statistics: Statistics) -> Any:
    return method.update(statistics)
