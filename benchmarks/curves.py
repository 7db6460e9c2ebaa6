"""Error against time for the main jobs, with each side stopped after more and more work."""

import functools
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from sklearn import cluster, decomposition

import jaxcode as jc
from benchmarks import adam, classical, neural
from benchmarks.harness import Row, Settings, cheapest, each, mean_error, sized, timed


class Side(NamedTuple):
    """A way to do a job, and the efforts to try it at. jaxcode's default is the last of its own."""

    run: Callable[[Any], Any]
    efforts: Sequence[Any]


Job = tuple[str, Callable[[Any], float], dict[str, Side]]
Points = dict[str, dict[str, list[tuple[float, float]]]]  # By job and side: seconds and error.


def _encoding(train: np.ndarray, test: np.ndarray) -> Job:
    scheme, rows = neural.learn(train).scheme, test[:1024]
    error, zeros = functools.partial(mean_error, scheme, rows), np.zeros((len(rows), 16), "f")

    def ours(steps: int) -> Any:
        return jc.encode(scheme, rows, solver=jc.solvers.QuasiNewton(max_steps=steps)).codes

    def theirs(setting: tuple[float, int]) -> Any:
        return adam.encode(scheme, rows, zeros, *setting)

    tuned = [
        cheapest(lambda *setting: error(theirs(setting)), each([0.025, 0.05, 0.1, 0.2]), [steps], 0)
        for steps in each([25, 50, 100, 200, 400])
    ]
    sides = {
        "jaxcode": Side(ours, [2, 4, 8, 500]),
        "Adam from 0, at its best rate": Side(theirs, tuned),
    }
    return f"Encode {len(rows):,} images", error, sides


def _training(train: np.ndarray, test: np.ndarray) -> Job:
    def theirs(passes: int) -> jc.Scheme:
        return adam.train(train, neural.WIDTHS, "relu", 250, 0.04, 0.015, passes)

    sides = {
        "jaxcode": Side(lambda steps: neural.learn(train, steps).scheme, [300, 600, 1200, None]),
        "Adam on stored codes": Side(theirs, [1, 2, 4, 8]),
    }
    return f"Train on {len(train):,} images", functools.partial(neural.held_out, test[:2048]), sides


def _kmeans(train: np.ndarray, test: np.ndarray) -> Job:
    k = sized(256, 16)

    def ours(steps: int) -> Any:
        return jc.kmeans(train, k, key=0, max_steps=steps, progress=False).scheme.decoder.weight

    def by_sklearn(steps: int) -> Any:
        return cluster.KMeans(k, max_iter=steps, random_state=0).fit(train).cluster_centers_

    sides = {
        "jaxcode": Side(ours, [5, 10, 20, 300]),
        "scikit-learn": Side(by_sklearn, [3, 15, 300]),
    }
    if classical.faiss:
        sides["faiss"] = Side(functools.partial(classical.by_faiss, train, k), [3, 10, 25, 60])
    return (
        f"k-means, k = {k}",
        functools.partial(classical.error_of_atoms, jc.sets.Basis(k), train),
        sides,
    )


def _nmf(train: np.ndarray, test: np.ndarray) -> Job:
    k = sized(32, 4)

    def ours(steps: int) -> Any:
        return jc.nmf(train, k, key=0, max_steps=steps, progress=False).scheme.decoder.weight

    def theirs(steps: int) -> Any:
        with warnings.catch_warnings(action="ignore"):  # It is stopped early on purpose.
            return decomposition.NMF(k, max_iter=steps, random_state=0).fit(train).components_

    sides = {
        "jaxcode": Side(ours, [5, 10, 20, 1000]),
        "scikit-learn": Side(theirs, [10, 30, 80, 200]),
    }
    return f"NMF, k = {k}", functools.partial(classical.error_of_parts, train), sides


def _measure(run: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and a time without compilation. Long runs are not repeated."""
    result, seconds = timed(run)
    if seconds < 10 and not Settings.quick:
        seconds = statistics.median(timed(run)[1] for _ in range(3 if seconds < 2 else 1))
    return result, seconds


def curves(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Also draws `error_against_time.png`."""
    points: Points = {}
    for build in (_encoding, _training, _kmeans, _nmf):
        job, error, sides = build(train, test)
        for name, (run, efforts) in sides.items():
            if name.startswith(("jaxcode", "Adam")):
                run(efforts[0])  # A long run may be timed only once, so it must not compile.
            curve = points.setdefault(job, {}).setdefault(name, [])
            for effort in each(efforts):
                result, seconds = _measure(functools.partial(run, effort))
                curve.append((seconds, error(result)))
                yield Row(f"{job}: {name}, effort {effort}", seconds, error=curve[-1][1])
    draw(points).savefig(Settings.output / "error_against_time.png", dpi=90)


def draw(points: Points) -> Figure:
    figure = Figure((10, 6), layout="constrained")
    for ax, (job, sides) in zip(figure.subplots(2, 2).flat, points.items(), strict=True):
        for name, curve in sides.items():
            ax.semilogx(*np.transpose(curve), marker="o", label=name)
        ax.set(title=job, xlabel="seconds", ylabel="mean error")
        ax.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=""
        )
        ax.legend(loc="upper right", fontsize="small")
    return figure


PARTS = {"curves": curves}
