"""Time jaxcode beside a peer, and report the ratio at equal quality."""

import dataclasses
import functools
import importlib.metadata
import math
import multiprocessing
import os
import platform
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

import jaxcode as jc

EQUAL = 1.002  # Errors this close count as equal.
Call = Callable[[], Any]
T = TypeVar("T")


class Settings:
    """What the command line asked for."""

    quick = False
    once = False
    output = Path("benchmarks/results")


def sized(full: T, quick: T) -> T:
    """One value for a real run, and another for a quick one."""
    return quick if Settings.quick else full


def each(cases: Iterable[T]) -> list[T]:
    """All the cases, or in a quick run only the last."""
    return list(cases)[sized(0, -1) :]


@dataclasses.dataclass
class Row:
    """One line of the report. Times are seconds, and errors are mean squared distances."""

    job: str
    time: float | None = None
    first_call: float | None = None
    error: float | None = None
    peer: str = ""
    peer_time: float | None = None
    peer_error: float | None = None
    note: str = ""
    holds: bool = True  # What the part checked of the result.

    @property
    def failed(self) -> bool:
        """Whether the result was wrong."""
        return not (self.holds and math.isfinite(self.error or 0))

    @property
    def ratio(self) -> float | None:
        """How many times faster jaxcode was."""
        return self.peer_time / self.time if self.time and self.peer_time else None

    @property
    def cold_ratio(self) -> float | None:
        """The same for jaxcode's first call, which compiles, against the peer's usual time."""
        return self.peer_time / self.first_call if self.first_call and self.peer_time else None


def timed(call: Call) -> tuple[Any, float]:
    """The finished result of a call, and the seconds that it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def in_fresh_process(call: Callable[[], T]) -> T:
    """The result of a call that can be pickled, from a process in which nothing is compiled."""
    # A process that this one started directly would inherit its peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(call).result()


def in_own_process(call: Call) -> tuple[float, float]:
    """The seconds that a call takes in a fresh process, and that process's peak memory in MB."""
    return in_fresh_process(functools.partial(_time_and_peak, call))


def _time_and_peak(call: Call) -> tuple[float, float]:
    return timed(call)[1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def race(
    job: str,
    ours: Call,
    peers: Mapping[str, Call | None],
    error: Callable[[Any], float],
    *,
    peer_error: Callable[[Any], float] | None = None,
    repeats: int = 3,
    allowed: float = 1.1,
) -> list[Row]:
    """Run all sides in turn, and give a row per peer with the median times.

    A peer that is None is not installed. jaxcode's first call starts with nothing compiled, and
    is reported apart. A row fails if jaxcode's error is over `allowed` times the peer's.
    """
    if not Settings.quick:
        jax.clear_caches()
    result, first = timed(ours)
    own_error = error(result)
    present = {name: call for name, call in peers.items() if call is not None}
    errors, times = {}, {name: [] for name in ["", *present]}
    for _ in range(1 if Settings.once or Settings.quick else repeats):
        times[""].append(timed(ours)[1])
        for name, call in present.items():
            result, seconds = timed(call)
            if name not in errors:
                errors[name] = (peer_error or error)(result)
                if seconds < sized(
                    5, 0
                ):  # Then compilation or cold caches may have been much of it.
                    seconds = timed(call)[1]
            times[name].append(seconds)
    own = Row(job, statistics.median(times[""]), first, own_error)
    rows = [dataclasses.replace(own, peer=name) for name in peers]
    for row in rows:
        if row.peer not in present:
            row.note = "peer not installed"
            continue
        row.peer_time, row.peer_error = statistics.median(times[row.peer]), errors[row.peer]
        row.holds = bool(allowed == math.inf or own_error <= allowed * row.peer_error)
        if own_error > EQUAL * row.peer_error:
            row.note = "jaxcode's error is higher"
    return rows or [own]


def cheapest(
    run: Callable[[Any, int], float], settings: Sequence[Any], efforts: Sequence[int], goal: float
) -> tuple[Any, int]:
    """Tune a peer: the least effort at which some setting reaches the goal, and that setting.

    If none does, the best setting at the greatest effort.
    """
    for effort in efforts:
        errors = [run(setting, effort) for setting in settings]
        if min(errors) <= goal:
            break
    return settings[int(np.nanargmin(errors))], effort


def residuals(rows: Any, decoded: Any) -> np.ndarray:
    """Each row's squared distance from its reconstruction, in float64."""
    return np.sum((np.asarray(rows, float) - np.asarray(decoded, float)) ** 2, 1)


def mean_error(scheme: jc.Scheme, rows: Any, codes: Any) -> float:
    """The mean error of these codes, which must lie in the codebook."""
    if not scheme.codebook.contains(np.asarray(codes, np.float32)).all():
        raise ValueError("some codes lie outside the codebook")
    return float(residuals(rows, jc.decode(scheme, codes)).mean())


def environment() -> dict[str, Any]:
    """The device, and the versions of all that is timed."""
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    names = "jaxcode jax jaxlib optax flax ott-jax numpy scikit-learn faiss-cpu spams-bin POT"
    names += " superkmeans optimistix"
    return {
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "versions": {name: installed.get(name) for name in names.split()},
    }


def table(rows: Sequence[Row]) -> str:
    """The rows as a Markdown table."""

    def number(value: float | None, digits: int = 3) -> str:
        return "" if value is None else f"{value:.{digits}g}"

    lines = [
        "| Job | Time (s) | First call (s) | Error | Peer | Its time (s) | Its error | Cold ratio | Warm ratio | Note |",  # noqa: E501
        "|---" * 10 + "|",
    ]
    for row in rows:
        ours = [row.job, number(row.time), number(row.first_call), number(row.error, 5)]
        theirs = [row.peer, number(row.peer_time), number(row.peer_error, 5)]
        note = "WRONG. " * row.failed + row.note
        ratios = [number(row.cold_ratio), number(row.ratio)]
        lines.append("| " + " | ".join([*ours, *theirs, *ratios, note]) + " |")
    return "\n".join(lines)
