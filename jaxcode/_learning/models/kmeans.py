"""k-means."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxcode._arguments import generator
from jaxcode._core import SAMPLE_NUMBERS, kernel, normalised, public
from jaxcode._encoding import Encoding, encode, kept_codes, mean_error
from jaxcode._learning.alternating.centre_swaps import swapped
from jaxcode._learning.alternating.lloyd import Centres, Lloyd
from jaxcode._learning.alternating.loop import alternate
from jaxcode._learning.alternating.seeding import (
    atom_count,
    held_atoms,
    seed_atoms,
    seed_sparse_atoms,
)
from jaxcode._learning.alternating.sketched_centres import centres_by_sketch, sketch_pays
from jaxcode._learning.progress import Callback
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._learning.sparse.models import follows_nonzeros
from jaxcode._learning.sparse.statistics import SparseLloyd
from jaxcode._learning.units import Units
from jaxcode._rows import (
    Products,
    Rows,
    Sparse,
    expect_atoms,
    for_training,
    map_rows,
    require_each,
    with_entries,
)
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.sets import Basis

# Most rounds are on a sample: of so many rows, or of so many for each centre if that is more.
_SAMPLE_ROWS = 2**16
_ROWS_PER_CENTRE = 64


@public
def kmeans(
    data: Float[ArrayLike, "rows ..."],
    k: int,
    *,
    key: PRNGKeyArray | int,
    weights: Float[ArrayLike, " rows"] | None = None,
    metric: str = "euclidean",
    init: Float[ArrayLike, "given ..."] | None = None,
    fixed: ArrayLike | Sequence[int] | None = None,
    tolerance: float = 5e-4,
    max_steps: int = 300,
    callback: Callback | None = None,
    progress: bool | None = None,
    standardize: bool = False,
) -> Fit:
    """Learn k centres by Lloyd's algorithm, seeded by greedy k-means++ on a sample.

    Unlike plain Lloyd rounds, these have momentum, and merge two clusters to split another where
    that pays. Once they level off, centres are tried at badly fitted rows. The result may still be
    only a local minimum. The cosine metric gives spherical k-means. Sparse rows cost as much as
    their nonzeros.

    Args:
        data: one row per entry of the first axis; or a re-iterable source of such batches.
        k: the number of centres. If the rows have fewer distinct values, see `Fit.used`.
        key: a JAX key or an integer.
        weights: a weight per row. A weight of 2 acts as the row given twice.
        metric: "euclidean", or "cosine" to cluster the rows' directions with centres of norm 1.
            The nearest such centre is the one at the least angle, so `encode` takes rows of any
            length from about 1e-3 up. Errors are still |z - centre|^2: 2 - 2 cosine for unit rows.
        init: starting atoms. If there are fewer than k, the rest are seeded.
        fixed: which atoms of `init` never change, as indices or a boolean mask.
        tolerance: training ends when a round lowers the risk by less than this share. Rounds on
            fewer than 40,000 rows are cheap, and go on to a share that is up to ten times smaller.
        max_steps: the most rounds.
        callback: given a `Progress` after each round. Returning True stops training.
        progress: whether to show a bar; by default, if a terminal or a notebook is watching.
        standardize: whether to weigh each column by 1 over its variance, so that its unit does not
            matter. The weights are kept in `scheme.loss`, and the decoder is in the data's units.

    Returns:
        A `Fit` whose scheme has the codebook `Basis(k)` and the flattened centres in
        `decoder.weight`, of shape (k, d). `encode(...).indices` are the labels.

    References:
        - Lloyd (1982), Least squares quantization in PCM.
        - Arthur and Vassilvitskii (2007), k-means++: the advantages of careful seeding.
        - Dhillon and Modha (2001), Concept decompositions for large sparse text data using
          clustering.

    >>> import jaxcode as jc
    >>> result = jc.kmeans([[0.0], [1.0], [10.0], [11.0]], 2, key=0)
    >>> sorted(result.scheme.decoder.weight.ravel().tolist()), float(result.risk)
    ([0.5, 10.5], 0.25)
    """
    units = Units(
        for_training(Rows.of(data, weights=weights)), standardize, movable=metric == "euclidean"
    )
    rows = units.rows
    k = atom_count(k, rows, gram=False)
    run = Run(tolerance, max_steps, units.callback(callback), progress)
    expect_atoms(rows, k)
    given = units.atoms(init)
    held = held_atoms(given, k, fixed)
    if metric not in ("euclidean", "cosine"):
        raise ValueError(f'metric must be "euclidean" or "cosine", not {metric!r}')
    if metric == "cosine":
        if rows.matrix is None or not rows.matrix.count_nonzero(1).all():
            require_each(rows, lambda part: part.any(1), "is all zeros, so it has no direction")
        if not given.any(1).all():
            raise ValueError("an atom of init is all zeros, so it has no direction")
        given = np.asarray(normalised(given))  # type: ignore[arg-type]

    scheme = functools.partial(_clustering, data=rows)
    spherical = metric == "cosine"
    centres, encoding = learn_centres(rows, given, held, generator(key), run, scheme, spherical)
    return units.result(run.result(scheme(centres), rows, encoding=encoding), held=held)


def learn_centres(
    data: Rows,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
    run: Run,
    scheme: Callable[[Any], Scheme],
    spherical: bool = False,
) -> tuple[Float[np.ndarray, "k d"], Encoding]:
    """Seed the centres, spend most rounds on a cheaper problem, and finish on the real one.

    Returns:
        The centres, and the rows' encoding by them.
    """
    k = len(held)
    points, method = data, Lloyd(spherical)
    if is_sparse := follows_nonzeros(data, k):
        points, method = _sparse_directions(data) if spherical else data, SparseLloyd(spherical)
        atoms, stages = seed_sparse_atoms(points, k, given, random), [points]
    else:
        atoms, stages = _dense_start(data, k, given, random, run, scheme, spherical)

    def descend(atoms: Float[Array | np.ndarray, "k d"], stages: list[Rows]) -> _Clustering:
        start = Centres.at(atoms, held, random)
        start = start if is_sparse else start.padded()  # Sparse rows may be very wide.
        end = alternate(run, method, start, stages, lambda now: scheme(now.real))
        return _Clustering.of(end.real, points, spherical and points is data)

    best = descend(atoms, stages)
    while run.converged and not run.stopped:
        trial = swapped(best.centres, held, points, best.labels, best.errors, random, spherical)
        if trial is None:
            break
        rounds = len(run.history)
        other = descend(trial, [points])
        if other.risk >= best.risk * (1 - run.tolerance):
            run.converged &= len(run.history) > rounds
            del run.history[rounds:]
            break
        best = other
    return best.centres, best.encoding if points is data else encode(scheme(best.centres), data)


def _dense_start(
    data: Rows,
    k: int,
    given: Float[np.ndarray, "given d"],
    random: np.random.Generator,
    run: Run,
    scheme: Callable[[Any], Scheme],
    spherical: bool,
) -> tuple[Float[np.ndarray, "k d"], list[Rows]]:
    """The first centres, and the rows to train them on in turn."""
    wanted = max(_SAMPLE_ROWS, _ROWS_PER_CENTRE * k)
    sample = data.sample(random, max(4 * k, min(wanted, SAMPLE_NUMBERS // data.width)))
    if spherical:
        sample = sample.holding(
            map_rows(_directions, None, [sample.values], data.dtype, data.width)
        )
    if not len(given) and sketch_pays(data, k):
        return centres_by_sketch(sample, k, random, run, scheme, spherical), [data]
    stages = [sample, data] if 2 * len(sample) < data.count else [data]
    return seed_atoms(sample, k, given, random), stages


def _sparse_directions(data: Rows) -> Rows:
    matrix = data.matrix
    lengths = np.repeat(np.sqrt(Products(matrix, float).squares), np.diff(matrix.indptr))
    return data.holding(Sparse(with_entries(matrix, (matrix.data / lengths).astype(data.dtype))))


def _clustering(centres: Float[Array | np.ndarray, "k d"], data: Rows) -> Scheme:
    return Scheme(Basis(len(centres)), Linear(centres), row_shape=data.row_shape)


class _Clustering(NamedTuple):
    """Centres, and how they fit all the rows, or their directions."""

    centres: Float[np.ndarray, "k d"]
    encoding: Encoding
    labels: Int[np.ndarray, " rows"]
    errors: Float[np.ndarray, " rows"]
    risk: float

    @classmethod
    def of(cls, centres: Float[np.ndarray, "k d"], data: Rows, spherical: bool) -> "_Clustering":
        encoding = encode(_clustering(centres, data), data)
        labels = data.source.everyones(kept_codes(encoding))[:, 0]
        errors = data.source.everyones(encoding.errors)
        if spherical:
            errors = data.each(functools.partial(_chords, np.asarray(centres, np.float64)))
        return cls(centres, encoding, labels, errors, float(mean_error(errors, data.shares)))


def _chords(centres: Float[np.ndarray, "k d"], rows: Float[np.ndarray, "rows d"]) -> np.ndarray:
    """The squared distance from each row's direction to the nearest centre of norm 1."""
    rows = np.asarray(rows, np.float64)
    return np.maximum(2 - 2 * np.max(rows @ centres.T, 1) / np.linalg.norm(rows, axis=1), 0)


@kernel
def _directions(shared: None, count: Array, rows: Float[Array, "rows d"]) -> Array:
    return normalised(rows)
