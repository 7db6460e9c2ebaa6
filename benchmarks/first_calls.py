"""Jobs in a fresh process: learn on 1,438 digits and encode 359 others, or try many values of k."""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

import jaxcode as jc
from benchmarks.harness import EQUAL, Row, each, in_own_process, sized, timed

LEARNERS = {
    "autodecoder, k = 8": lambda rows: jc.autodecoder(rows, 8, key=0),
    "dictionary, 3 of 16 atoms": lambda rows: jc.dictionary(rows, 16, key=0, nonzeros=3),
    "nmf, k = 8": lambda rows: jc.nmf(rows, 8, key=0),
    "kmeans, k = 10": lambda rows: jc.kmeans(rows, 10, key=0),
    "pca, k = 8": lambda rows: jc.pca(rows, 8),
}


def _jobs(name: str) -> list[tuple[float, float]]:
    """The error and the time of the job; of the job on 900 rows; and of the first job again."""
    rows = np.random.default_rng(0).permutation(jc.datasets.digits().reshape(-1, 64))

    def job(count: int) -> float:
        errors = jc.encode(LEARNERS[name](rows[:count]).scheme, rows[-359:]).errors
        return float(np.mean(np.asarray(errors, float)))

    return [timed(lambda count=count: job(count)) for count in (1438, 900, 1438)]


def _in_fresh_process(*arguments: str) -> list:
    command = [sys.executable, "-m", "benchmarks.first_calls", *arguments]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def first_calls(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for name in each(LEARNERS):
        with tempfile.TemporaryDirectory() as cache:
            (error, first), (_, shorter), (_, warm) = _in_fresh_process(name, cache)
            (again, cached), *_ = _in_fresh_process(name, cache)
        note = f"then 900 rows: {shorter:.3g} s; a second process with the cache: {cached:.3g} s"
        yield Row(
            f"Fresh process: {name}", warm, first, error, note=note, holds=again <= EQUAL * error
        )


def _sweep(name: str, count: int) -> list[float]:
    learn = functools.partial(getattr(jc, name), jc.datasets.digits()[:500], key=0, max_steps=10)
    return [float(learn(k).risk) for k in range(2, 2 + count)]


def sweep(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    count = sized(200, 2)
    for name in each(["nmf", "kmeans"]):
        seconds, peak = in_own_process(functools.partial(_sweep, name, count))
        yield Row(f"{name} for {count} values of k", first_call=seconds, note=f"{peak:.0f} MB")


PARTS = {"first_calls": first_calls, "sweep": sweep}


if __name__ == "__main__":
    jc.enable_cache(sys.argv[2])
    print(json.dumps(_jobs(sys.argv[1])))
