"""The one loop over rounds: its history, its cap, its callback and its result."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from jaxcode._arguments import nonnegative, whole
from jaxcode._learning.progress import Callback, reporting
from jaxcode._learning.result import Fit, fit_of
from jaxcode._rows import Rows, overflow_message
from jaxcode._scheme import Scheme


class Round(NamedTuple):
    """What a method has to show after one pass over the rows."""

    risk: float
    converged: bool
    state: PyTree
    best: PyTree = None  # The state to keep, for a method whose risk may rise.


@dataclasses.dataclass
class Run:
    """One call's settings and history, over all its stages."""

    tolerance: float
    max_steps: int
    callback: Callback | None = None
    progress: bool | None = None
    history: list[float] = dataclasses.field(default_factory=list)
    estimate: float = np.inf  # The least risk of the last stage.
    converged: bool = False
    stopped: bool = False

    def __post_init__(self) -> None:
        self.tolerance = float(nonnegative("tolerance", self.tolerance))
        self.max_steps = whole("max_steps", self.max_steps)

    def take(
        self,
        rounds: Iterator[Round],
        data: Rows,
        scheme: Callable[[Any], Scheme],
        most: int | None = None,
    ) -> Round:
        """Take rounds until one converges, the callback says stop, or the history is full.

        Args:
            scheme: the scheme that a round's state stands for, for the callback.
            most: how many rounds the history may have, if fewer than `max_steps`. There must be
                room for one.

        Returns:
            The last round.
        """
        self.estimate = np.inf
        with reporting(self.max_steps, self.callback, self.progress) as report:
            while True:
                last = next(rounds)
                if not np.isfinite(last.risk):
                    raise ValueError(
                        f"the risk of round {len(self.history) + 1} is not finite: either a "
                        f"learner of your own diverged, or {overflow_message(data.dtype)}"
                    )
                self.history.append(last.risk)
                self.estimate = min(self.estimate, last.risk)
                self.converged = last.converged
                wish = report(len(self.history), last.risk, functools.partial(scheme, last.state))
                self.stopped = data.anywhere(wish)
                if self.converged or self.stopped or len(self.history) >= (most or self.max_steps):
                    return last

    def result(self, scheme: Scheme, data: Rows, **options: Any) -> Fit:
        """This scheme, with the run's history. The options are those of `fit_of`."""
        return fit_of(scheme, data, self.history, self.converged, **options)
