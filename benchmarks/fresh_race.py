"""A race as a newcomer runs it: each side in a fresh process, with its compilation."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Row, Settings, in_fresh_process, timed

Job = Callable[[], Any]
Build = Callable[..., Job]  # From the inputs. Neither it nor its imports are timed.


def _twice(build: Build, *inputs: Any) -> tuple[np.ndarray, float, float]:
    """The job's result, and the seconds of a first call and of a second."""
    job = build(*inputs)
    jnp.zeros(1).block_until_ready()
    result, first = timed(job)
    return np.asarray(result), first, timed(job)[1]


def race_afresh(
    job: str,
    ours: Build,
    peer: str,
    theirs: Build | None,
    error_of: Callable[[np.ndarray], float],
    *inputs: Any,
) -> Row:
    """The result holds if its error is within a tenth of the peer's."""

    def run(build: Build) -> tuple[float, float, float]:
        call = functools.partial(_twice, build, *inputs)
        runs = (in_fresh_process(call) for _ in range(1 if Settings.quick or Settings.once else 3))
        results, *times = zip(*runs, strict=True)
        return float(error_of(results[0])), *np.median(times, 1)

    error, first, warm = run(ours)
    if theirs is None:
        return Row(job, warm, first, error, peer, note="peer not installed")
    peer_error, peer_first, peer_warm = run(theirs)
    note = (
        f"The peer's first call takes {peer_first:.3g} s, {peer_first / first:.2f} times jaxcode's"
    )
    holds = error <= 1.1 * peer_error
    return Row(job, warm, first, error, peer, peer_warm, peer_error, note, holds)
