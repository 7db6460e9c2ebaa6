"""Missing entries, measurements, and rows that arrive in batches."""

import functools
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxcode as jc
from benchmarks import adam, neural
from benchmarks.harness import Row, cheapest, each, race, residuals, sized, timed


def inpainting(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The error on hidden pixels, with half of each test image hidden."""
    random, rows = np.random.default_rng(0), test[:2048]
    seen, gaps = (random.integers(2, size=x.shape, dtype=bool) for x in (rows, train))
    learners = {
        "autodecoder": functools.partial(neural.learn, train),
        "pca": functools.partial(jc.pca, train, 16),
    }
    for how, mask in each({"whole images": None, "half of each image": gaps}.items()):
        for name, learn in learners.items():
            scheme, seconds = timed(lambda f=learn, mask=mask: f(mask=mask).scheme)
            (row,) = race(
                f"Inpaint {len(rows):,} images by {name}, k = 16, trained on {how}",
                lambda scheme=scheme: jc.decode(scheme, jc.encode(scheme, rows, mask=seen).codes),
                {},
                lambda imputed: residuals(rows * ~seen, imputed * ~seen).mean(),
            )
            row.note = f"Training took {seconds:.0f} s with compilation"
            row.holds = row.error < residuals(rows * ~seen, train.mean(0) * ~seen).mean()
            yield row


def sensing(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Recover 128 of a decoder's own images from 100 Gaussian measurements each."""
    scheme = neural.learn(train).scheme
    targets = np.asarray(jc.decode(scheme, jc.encode(scheme, test[:128]).codes))
    matrix = np.random.default_rng(0).standard_normal((784, 100), np.float32) / 10
    rows, zeros = targets @ matrix, np.zeros((128, 16), np.float32)

    def missed(codes: Any) -> float:
        return float(np.sum(residuals(targets, jc.decode(scheme, codes)) >= 0.01))

    def ours() -> Any:
        return jc.encode(scheme, rows, operator=matrix).codes

    def run(rate: float, steps: int) -> Any:
        return adam.encode(scheme, rows, zeros, rate, steps, True, matrix)

    rates, efforts = [0.025, 0.05, 0.1, 0.2, 0.4], [50, 70, 100, 140, 200, 280, 400, 560, 800]
    rate, steps = cheapest(
        lambda *own: missed(run(*own)), each(rates), each(efforts), missed(ours())
    )
    peers = {f"Tuned Adam: cosine {rate}, {steps} steps": lambda: run(rate, steps)}
    (row,) = race("Compressed sensing", ours, peers, missed, repeats=5, allowed=np.inf)
    row.note, row.holds = "Errors count the targets that were missed", row.error <= 6
    yield row


def streaming(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """An 8 GB stream of batches, against the rows per second on 1.9 GB in memory."""
    whole, copies = np.tile(train, (10, 1)), sized(43, 10)

    def batches() -> Iterator[np.ndarray]:
        return (part for _ in range(copies) for part in np.array_split(train, 12))

    scheme = jc.kmeans(train, 64, key=0, progress=False).scheme
    jobs = {
        "k-means, k = 64": lambda data: jc.kmeans(data, 64, key=0, progress=False).risk,
        "Encode with 64 centres": lambda data: np.mean(jc.encode(scheme, data).errors),
    }
    for name, job in jobs.items():
        expected = float(job(whole))
        (_, before), (error, seconds), (_, after) = (
            timed(functools.partial(job, data)) for data in (whole, batches, whole)
        )
        tracemalloc.start()
        job(batches)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        scaled = (before + after) / 2 * copies / 10
        note = f"NumPy's peak memory {peak:.0f} MB"
        holds = bool(error < 1.05 * expected)
        yield Row(
            name, seconds, None, float(error), "In memory, scaled", scaled, expected, note, holds
        )


PARTS = {part.__name__: part for part in (inpainting, sensing, streaming)}
