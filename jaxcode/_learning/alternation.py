"""The one loop behind the classical schemes: encode the rows, update the atoms, repeat."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._arguments import nonnegative, whole
from jaxcode._learning.progress import Callback, Report, reporting
from jaxcode._learning.statistics import Passes, Statistics
from jaxcode._learning.training_set import TrainingSet
from jaxcode._numerics import Mask, epsilon, kernel
from jaxcode._pytree import Pytree
from jaxcode._scheme import Scheme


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


@dataclasses.dataclass
class Run:
    """One call's settings and history, over all its stages."""

    tolerance: float
    max_steps: int
    callback: Callback | None = None
    progress: bool | None = None
    history: list[float] = dataclasses.field(default_factory=list)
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
                    rounds = _rounds(method, data, alone=len(stages) == 1)
                    method = self._stage(rounds, data, scheme, report, offset, limit)
        return method

    def _stage(
        self,
        rounds: Iterator[tuple[Any, Array, Array]],
        data: TrainingSet,
        scheme: Callable[[Any], Scheme],
        report: Report,
        offset: float,
        limit: int,
    ) -> Any:
        # A cheap round is worth taking for a smaller gain. Momentum makes gains uneven, so they
        # are judged over a few rounds, except when an earlier stage has left little to do.
        tolerance = self.tolerance * float(np.clip(data.count / 40_000, 0.1, 1))
        window = 1 if self.history else 3
        risks: list[float] = []
        while not (self.converged or self.stopped) and len(self.history) < limit:
            method, risk, floor = next(rounds)
            risks.append(float(risk) + offset)
            if not np.isfinite(risks[-1]):
                raise ValueError(f"the squared distances between rows overflow {data.dtype}")
            self.history.append(risks[-1])
            if len(risks) > window:
                gain = (min(risks[:-window]) - min(risks)) / window
                self.converged = gain <= tolerance * risks[-1] + float(floor)
            wish = report(len(self.history), risks[-1], lambda now=method: scheme(now))  # type: ignore[misc]
            self.stopped = data.anywhere(wish)
        return method


def remaining(error: Float[Array, ""], gain: Float[Array, ""]) -> Float[Array, ""]:
    """The error less a gain, but never so low that cancellation would pass for a perfect fit."""
    return jnp.maximum(error - gain, 256 * epsilon(error) * error)


def _rounds(method: Any, data: TrainingSet, *, alone: bool) -> Iterator[tuple[Any, Array, Array]]:
    """The results of `update`, round after round. `alone` says that no other stage will run."""
    passes = Passes(data, len(method.atoms))
    # On one chunk, calls cost more than the work. But other stages could not share this kernel.
    chunk = passes.only_chunk if alone else None
    codes = None if chunk is None else method.first_codes(len(chunk[0]))
    while True:
        if chunk is None:
            statistics = passes.run(_observe, (method, _plan(method)), method.first_codes)
            method, risk, floor = _update(method, statistics)
        else:
            (method, risk, floor), codes = _whole_round(method, chunk, codes)
        yield method, risk, floor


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
