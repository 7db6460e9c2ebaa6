"""Tell the user how training is going: a history, a callback and a progress bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tqdm.std import TqdmDefaultWriteLock, tqdm

from jaxcode._core import Pytree, compilation_scope, small_job
from jaxcode._scheme import Scheme


class Progress(Pytree):
    """What a training callback is given after each round.

    Attributes:
        step: the steps taken so far.
        steps: the most that training will take.
        estimate: the newest entry of the history.
        scheme: the scheme as it stands.
    """

    step: int
    steps: int
    estimate: float
    scheme: Scheme


class _Bar(tqdm):
    """A bar that leaves the process alone.

    tqdm's own starts a thread that never ends, and makes a lock between processes, which fixes the
    start method of `multiprocessing`. This takes only the lock between threads that all bars share.
    """

    monitor_interval = 0
    _lock = TqdmDefaultWriteLock.th_lock


Callback: TypeAlias = Callable[[Progress], bool | None]
Report: TypeAlias = Callable[[int, float, Callable[[], Scheme]], bool]


@contextlib.contextmanager
def reporting(
    steps: int, callback: Callback | None, progress: bool | None, planned: int | None = None
) -> Iterator[Report]:
    """Give `report(step, estimate, build_scheme)`, which says whether the callback wants a stop.

    If far fewer than `steps` are `planned`, the bar is that long, and doubles when it is full.
    """
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of one Progress, not {callback!r}")
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    total = planned or steps
    # With no monitor thread, a bar that skipped updates would stall once rounds grow slower.
    bar = _Bar(
        total=total, desc="training", unit="step", leave=False, miniters=1, disable=not progress
    )
    with bar, compilation_scope(on_trace=lambda: _describe(bar, "compiling")):

        def report(step: int, estimate: float, scheme: Callable[[], Scheme]) -> bool:
            _describe(bar, "training")
            bar.set_postfix_str(f"risk about {estimate:.4g}", refresh=False)
            if step > bar.total:
                bar.total = min(2 * bar.total, steps)
            bar.update(step - bar.n)
            if callback is None:
                return False
            now = Progress(step, steps, estimate, scheme())
            with small_job(False):  # The user's own calls are no part of this job.
                return bool(callback(now))

        yield report


def _describe(bar: tqdm, activity: str) -> None:
    if not bar.disable and bar.desc != activity:
        bar.set_description_str(activity)
