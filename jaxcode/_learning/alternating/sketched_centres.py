"""A start for k-means from rounds on principal scores, along which centres differ most."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxcode._core import BLOCK_NUMBERS, epsilon, normalised, profile
from jaxcode._learning.alternating.lloyd import Centres, Lloyd
from jaxcode._learning.alternating.loop import alternate
from jaxcode._learning.alternating.seeding import seed_atoms
from jaxcode._learning.principal_axes import leading_axes, summarise
from jaxcode._learning.run import Round, Run
from jaxcode._rows import Rows, read
from jaxcode._scheme import Scheme

_RANK = 96
_LEAST_SAVING = 4  # A row has at least this many times as many entries as its sketch.


def sketch_pays(data: Rows, k: int) -> bool:
    """Whether rounds on a sketch save more than it costs to make, which is on the host."""
    large = _rank(data) >= _RANK // 2 and k >= 16 and data.count >= max(4096, 4 * k)
    return large and profile().shares_host_memory


def centres_by_sketch(
    data: Rows,
    k: int,
    random: np.random.Generator,
    run: Run,
    scheme: Callable[[Any], Scheme],
    spherical: bool,
) -> Float[np.ndarray, "k d"]:
    """Cluster the rows' scores, and end with a round that takes each cluster's mean in full."""
    summary = summarise(data, random)
    mean = np.asarray(summary.mean)
    axes, variances = leading_axes(summary, random, _rank(data))
    with np.errstate(all="ignore"):  # A row with no weight may overflow.
        scores = np.concatenate([centred @ axes for _, centred in _centred(data, mean)])
    sketch = Rows(scores).with_shares(data.shares)
    seeds = seed_atoms(sketch, k, np.zeros((0, axes.shape[1]), data.dtype), random)
    small = alternate(
        run,
        Lloyd(),
        Centres.at(seeds, np.zeros(k, bool), random).padded(),
        [sketch],
        lambda now: scheme(mean + now.real @ axes.T),
        offset=float(summary.spread) ** 2 * max(0, 1 - float(np.sum(variances))),
        most=4 * run.max_steps // 5,
    )
    centres = small.real
    atoms = centres @ axes.T
    if not run.stopped:
        with np.errstate(all="ignore"):
            means, masses, risk = _means(data, mean, _labels(scores, centres), k)
        atoms = np.where(masses[:, None] > 0, means, atoms).astype(data.dtype)
        run.take(iter([Round(risk, False, mean + atoms)]), data, scheme, len(run.history) + 1)
    return np.asarray(normalised(mean + atoms) if spherical else mean + atoms)


def _rank(data: Rows) -> int:
    return min(_RANK, data.width // _LEAST_SAVING)


def _centred(
    data: Rows, mean: Float[np.ndarray, " d"]
) -> Iterator[tuple[slice, Float[np.ndarray, "block d"]]]:
    for first, block in data.source.blocks():
        yield (
            slice(first, first + len(block)),
            np.asarray(read(block, slice(None), data.dtype)) - mean,
        )


def _labels(
    scores: Float[np.ndarray, "rows rank"], centres: Float[np.ndarray, "k rank"]
) -> Int[np.ndarray, " rows"]:
    """About the nearest centres. Rounds on the real rows mend what rounding decides here."""
    unit = np.abs(centres).max() or 1
    scores, centres = scores / unit, centres / unit
    columns = np.vstack([-2 * centres.T, np.vecdot(centres, centres)])
    parts = np.array_split(scores, -(-len(scores) * len(centres) // BLOCK_NUMBERS))
    padding = (0, 0), (0, 1)
    return np.concatenate(
        [np.argmin(np.pad(part, padding, constant_values=1) @ columns, 1) for part in parts]
    )


def _means(
    data: Rows, mean: Float[np.ndarray, " d"], labels: Int[np.ndarray, " rows"], k: int
) -> tuple[Float[np.ndarray, "k d"], Float[np.ndarray, " k"], float]:
    """Each cluster's mean less `mean`, its mass, and about the risk of those means."""
    from scipy import sparse  # It takes a while to import, and few jobs need it.

    sums, square = np.zeros((k, data.width)), 0.0
    for which, centred in _centred(data, mean):
        shares = data.shares[which].astype(data.dtype)
        centred[shares == 0] = 0
        places = labels[which], np.arange(len(shares))
        sums += sparse.csr_array((shares, places), (k, len(shares))) @ centred
        square += float(data.shares[which] @ np.einsum("nd,nd->n", centred, centred, dtype=float))
    masses = np.bincount(labels, data.shares, k)
    means = sums / np.where(masses > 0, masses, 1)[:, None]
    return means, masses, max(square - float(np.sum(means * sums)), epsilon(data.dtype) * square)
