"""Every learner on a stream of batches, and on one ten times as long."""

import functools
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np

import jaxcode as jc
from benchmarks.harness import Row, each, sized, timed

LEARNERS = {
    "kmeans, k = 64": lambda data: jc.kmeans(data, 64, key=0),
    "pca, k = 16": lambda data: jc.pca(data, 16),
    "dictionary, 4 of 32 atoms": lambda data: jc.dictionary(data, 32, key=0, nonzeros=4),
    "archetypes, k = 8": lambda data: jc.archetypes(data, 8, key=0),
    "product_quantizer, 4 blocks, k = 16": lambda data: jc.product_quantizer(data, 4, 16, key=0),
    "autodecoder, k = 8": lambda data: jc.autodecoder(data, 8, key=0, hidden=(32, 64)),
    "nmf, k = 16": lambda data: jc.nmf(data, 16, key=0),
}
CLOSE = 1.02  # How far the risk on a stream may lie above that on the same rows in memory.


def _measured(learn: Callable[..., jc.Fit], data: object) -> jc.Fit:
    """A fit whose risk has been read, which some learners put off."""
    fit = learn(data)
    float(fit.risk)
    return fit


def _peak_megabytes(job: Callable[[], object]) -> float:
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def long_streams(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The rows are images shrunk to 7 x 7, twice over and twenty times over."""
    rows = train.reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49)

    def stream(copies: int) -> Callable[[], Iterator[np.ndarray]]:
        return lambda: (part for _ in range(copies) for part in np.array_split(rows, 12))

    copies = sized(2, 1)
    for name, learn in each(LEARNERS.items()):
        expected = float(learn(np.tile(rows, (10 * copies, 1))).risk)
        short, long = (
            functools.partial(_measured, learn, stream(n)) for n in (copies, 10 * copies)
        )
        peaks = [_peak_megabytes(job) for job in (short, long)]  # These runs compile, too.
        (first, before), (second, seconds) = timed(short), timed(long)
        risk = float(second.risk)
        note = (
            f"{seconds / before:.1f} times the time for a tenth, in {len(second.history)} rounds "
        )
        note += f"against {len(first.history)}; NumPy's peak memory "
        note += f"{peaks[0]:.0f} MB, then {peaks[1]:.0f} MB; the risk in memory is {expected:.5g}"
        job = f"{name}, on a stream of {10 * copies * len(rows):,} rows"
        yield Row(job, seconds, None, risk, note=note, holds=risk <= CLOSE * expected)


PARTS = {"long_streams": long_streams}
