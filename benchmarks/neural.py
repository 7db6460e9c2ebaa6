"""Neural schemes: encoding, training and certifying."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxcode as jc
from benchmarks import adam
from benchmarks.harness import EQUAL, Row, cheapest, each, mean_error, race, residuals, sized, timed

WIDTHS = (16, 128, 256, 784)
DECODERS = [
    (WIDTHS, "relu"),
    ((20, 160, 320, 784), "relu"),
    ((8, 400, 784), "relu"),
    ((32, 256, 256, 784), "gelu"),
    ((12, 64, 128, 784), "tanh"),
]


def learn(train: np.ndarray, steps: int | None = None, mask: Any = None) -> jc.Fit:
    """The neural scheme that most parts use."""
    own = {"steps": sized(steps, 100), "mask": mask, "progress": False}
    return jc.autodecoder(train, 16, key=0, domain=jc.sets.Box(784), **own)


def held_out(rows: np.ndarray, scheme: jc.Scheme) -> float:
    return mean_error(scheme, rows, jc.encode(scheme, rows).codes)


def encoding(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Against projected Adam, on prepared decoders that Adam trained, and on jaxcode's own."""
    rows = test[:1024]
    for widths, activation in sized(DECODERS, []):
        rate = 0.02 if activation == "relu" else 0.01
        scheme = jc.prepare(
            adam.train(train, widths, activation, 250, rate, 0.02, 12), train, key=0
        )
        name = f"{activation} {'-'.join(map(str, widths))}"
        yield from _race_adam(f"Encode {len(rows):,} images, {name}", scheme, rows)
    scheme = learn(train).scheme
    yield from _race_adam(f"Encode {len(rows):,} images, its own decoder", scheme, rows)


def projected_gradient(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The same race on the first of those decoders, by `ProjectedGradient`."""
    scheme = adam.train(train, WIDTHS, "relu", 250, 0.02, 0.02, sized(12, 1))
    rows = test[: sized(1024, 16)]
    job = f"Encode {len(rows):,} images by ProjectedGradient"
    yield from _race_adam(
        job, jc.prepare(scheme, train, key=0), rows, jc.solvers.ProjectedGradient()
    )


def one_row(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Rows one at a time under `jit`, beside the same scheme unprepared. Times are for all."""
    plain = adam.train(train, WIDTHS, "relu", 250, 0.02, 0.02, sized(12, 1))
    rows, encode = test[: sized(100, 2)], jax.jit(jc.encode)

    def one_by_one(scheme: jc.Scheme) -> np.ndarray:
        return np.concatenate([np.asarray(encode(scheme, row[None]).codes) for row in rows])

    ours = functools.partial(one_by_one, jc.prepare(plain, train, key=0))
    peers = {"Not prepared": sized(functools.partial(one_by_one, plain), None)}
    error = functools.partial(mean_error, plain, rows)
    yield from race(f"Encode {len(rows)} images, one at a time", ours, peers, error)


def _race_adam(
    job: str, scheme: jc.Scheme, rows: np.ndarray, solver: jc.solvers.Solver | None = None
) -> list[Row]:
    error = functools.partial(mean_error, scheme, rows)
    ours = lambda: jc.encode(scheme, rows, solver=solver).codes
    goal = EQUAL * error(ours())

    @jax.jit
    def nearest(scheme: jc.Scheme, rows: Any) -> Any:
        decoded = jax.vmap(scheme.decoder)(scheme.starts)
        return scheme.starts[((decoded**2).sum(1) - 2 * rows @ decoded.T).argmin(1)]

    def run(start: str, rate: float, steps: int, cosine: bool = True) -> Any:
        codes = (
            np.zeros((len(rows), scheme.codebook.dim), "f")
            if start == "0"
            else nearest(scheme, rows)
        )
        return adam.encode(scheme, rows, codes, rate, steps, cosine)

    peers = {"Adam from 0, rate 0.01, 1,000 steps": lambda: run("0", 0.01, 1000, False)}
    for start in ("0", "the nearest start"):
        rate, steps = cheapest(
            lambda rate, steps, start=start: error(run(start, rate, steps)),
            [0.0125, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6],
            sized([35, 50, 70, 100, 140, 200, 280, 400, 560], [35]),
            goal,
        )
        name = f"Tuned Adam from {start}: cosine {rate}, {steps} steps"
        peers[name] = functools.partial(run, start, rate, steps)

    thorough = jc.solvers.QuasiNewton(restarts=15, tolerance=1e-5)
    found = [jc.encode(scheme, rows, solver=thorough).codes, *(call() for call in peers.values())]
    best = np.min([residuals(rows, jc.decode(scheme, codes)) for codes in found], 0).mean()
    results = race(job, ours, peers, error, repeats=5)
    results[0].note += f" {results[0].error / best - 1:.2%} above the best known, {best:.5g}"
    return results


def training(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Against Adam on stored codes, tuned to reach jaxcode's error in the fewest passes."""
    error = functools.partial(held_out, test[:2048])

    def run(setting: tuple[str, int, float, float], epochs: int) -> jc.Scheme:
        return adam.train(train, WIDTHS, *setting, epochs)

    grid = list(itertools.product(["relu"], [250], [0.02, 0.04, 0.06], [0.015]))
    goal, passes = EQUAL * error(learn(train).scheme), each([8, 9, 10, 11, 12, 14, 17, 20, 24])
    setting, epochs = cheapest(lambda *a: error(run(*a)), each(grid), passes, goal)
    name = "Tuned Adam: {}, batches of {}, rates {} and {}, ".format(*setting) + f"{epochs} passes"
    peers = {name: lambda: run(setting, epochs)}
    yield from race(f"Train on {len(train):,} images", lambda: learn(train).scheme, peers, error)


def convolution(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """A convolutional decoder beside a dense one, through the same `fit` and `encode`."""
    decoders = {
        "MLP": jc.decoders.MLP(WIDTHS, key=0, activation="gelu", final_activation="sigmoid"),
        "Conv": jc.decoders.Conv(16, (28, 28), key=0, final_activation="sigmoid"),
    }
    own = {"key": 0, "steps": sized(None, 20), "progress": False}
    for name, decoder in each(decoders.items()):
        scheme = jc.Scheme(jc.sets.Ball(16), decoder, jc.sets.Box(784))
        result, seconds = timed(lambda s=scheme: jc.fit(s, train, **own).scheme)
        weights = sum(leaf.size for leaf in jax.tree.leaves(decoder))
        row = Row(f"Train {name}, k = 16", first_call=seconds, note=f"{weights:,} weights")
        yield dataclasses.replace(row, error=held_out(test[:2048], result))


def certificate(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """How far the certificate lies above the measured error."""
    scheme = learn(train).scheme
    (row,) = race(
        f"Certify on {len(test):,} images",
        lambda: jc.certify(scheme, test),
        {},
        lambda c: c.empirical,
    )
    upper = jc.certify(scheme, test).upper
    row.note = f"Bound {upper:.5g}, {upper / row.error - 1:.2%} above the error"
    row.holds = row.error < upper
    yield row


def scaling(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Time and compiled working memory, for ten times the rows."""
    scheme, results = learn(train).scheme, []
    for rows in (train[: len(train) // 10], train):
        (row,) = race(
            f"Encode {len(rows):,} images",
            lambda rows=rows: jc.encode(scheme, rows).codes,
            {},
            functools.partial(mean_error, scheme, rows),
        )
        memory = jax.jit(jc.encode).lower(scheme, rows).compile().memory_analysis()
        row.note = f"{memory.temp_size_in_bytes / 2**20:.0f} MB of working memory under jit"
        results.append(row)
    results[1].note += f"; {results[1].time / results[0].time:.1f} times the time"
    yield from results


def digits(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """A small data set, against the error of PCA."""
    rows = np.random.default_rng(0).permutation(jc.datasets.digits().reshape(-1, 64))
    train, test, box = rows[359:], rows[:359], jc.sets.Box(64)
    (row,) = race(
        "Train on 1,438 digits, k = 8",
        lambda: jc.autodecoder(train, 8, key=0, domain=box, progress=False).scheme,
        {},
        functools.partial(held_out, test),
    )
    gain = held_out(test, jc.pca(train, 8).scheme) / row.error
    row.note, row.holds = f"PCA's error is {gain:.2f} times this", gain > 1
    yield row


PARTS = {
    part.__name__: part
    for part in (
        encoding,
        projected_gradient,
        one_row,
        training,
        convolution,
        certificate,
        scaling,
        digits,
    )
}
