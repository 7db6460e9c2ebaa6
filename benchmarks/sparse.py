"""Learning from sparse counts, against scikit-learn on the same sparse matrix."""

import tracemalloc
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import cluster, decomposition

import jaxcode as jc
from benchmarks.harness import Row, each, race, sized, timed

TOPICS = 20


def documents(count: int, words: int, length: int) -> sparse.csr_array:
    """Counts from a topic model, whose words' frequencies follow Zipf's law."""
    random = np.random.default_rng(0)
    topics = random.gamma(0.3, size=(TOPICS, words)) / (np.arange(words) + 20)
    sizes = random.poisson(length * random.dirichlet(np.full(TOPICS, 0.1), count))
    matrix = sparse.csr_array((count, words), dtype=np.float32)
    for topic, own in zip(topics, sizes.T, strict=True):
        rows = np.repeat(np.arange(count, dtype=np.int32), own)
        columns = random.choice(words, len(rows), p=topic / topic.sum()).astype(np.int32)
        matrix += sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), matrix.shape)
    return matrix


def _squared(matrix: sparse.csr_array, codes: Any, atoms: Any, bias: Any = None) -> float:
    codes, atoms = np.asarray(codes, float), np.asarray(atoms, float)
    if bias is not None:
        codes, atoms = np.c_[codes, np.ones(len(codes))], np.vstack([atoms, bias])
    fitted = np.vdot(codes, codes @ (atoms @ atoms.T) - 2 * (matrix @ atoms.T))
    return float(np.sum(np.square(matrix.data, dtype=float)) + fitted) / len(codes)


def _divergence(matrix: sparse.csr_array, codes: Any, atoms: Any, bias: Any = None) -> float:
    codes, atoms = np.asarray(codes, float), np.asarray(atoms, float)
    rows, columns = matrix.nonzero()
    rates = np.maximum(np.vecdot(codes[rows], atoms.T[columns]), 1e-7 * matrix.data)
    logs = np.sum(matrix.data * (np.log(matrix.data / rates) - 1))
    return float(logs + codes.sum(0) @ atoms.sum(1)) / len(codes)


def counts(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    matrix = documents(*sized((4000, 16_000, 1000), (200, 300, 50)))
    k = sized(10, 3)

    def peer_nmf(**options: Any) -> tuple[Any, ...]:
        model = decomposition.NMF(k, random_state=0, **options)
        with warnings.catch_warnings(action="ignore"):  # It warns when its iterations run out.
            return model.fit_transform(matrix), model.components_

    def peer_kmeans() -> tuple[Any, ...]:
        model = cluster.KMeans(k, random_state=0).fit(matrix)
        return np.eye(k)[model.labels_], model.cluster_centers_

    def by_pca(model: decomposition.PCA) -> float:
        return _squared(matrix, model.transform(matrix), model.components_, model.mean_)

    def measured(fit: jc.Fit) -> float:
        error = _squared if fit.scheme.loss is None else _divergence
        return error(matrix, jc.encode(fit.scheme, matrix).codes, *fit.scheme.decoder.affine_form())

    jobs = {
        "PCA": (
            lambda: jc.pca(matrix, k),
            lambda: decomposition.PCA(k, random_state=0).fit(matrix),
            by_pca,
        ),
        "k-means": (
            lambda: jc.kmeans(matrix, k, key=0),
            peer_kmeans,
            lambda own: _squared(matrix, *own),
        ),
        "NMF": (lambda: jc.nmf(matrix, k, key=0), peer_nmf, lambda own: _squared(matrix, *own)),
        "Poisson NMF": (
            lambda: jc.nmf(matrix, k, key=0, loss="poisson"),
            lambda: peer_nmf(beta_loss="kullback-leibler", solver="mu"),
            lambda own: _divergence(matrix, *own),
        ),
    }
    for name, (ours, theirs, peer_error) in jobs.items():
        job = f"{name}, {matrix.shape[0]:,} x {matrix.shape[1]:,}, {matrix.nnz:,} nonzeros, k = {k}"
        yield from race(job, ours, {"scikit-learn": theirs}, measured, peer_error=peer_error)


def many_counts(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """NumPy's peak memory, in a few rounds of each learner. The matrix itself is not counted."""
    matrix = documents(*sized((200_000, 50_000, 115), (400, 300, 20)))
    k = sized(20, 3)
    learners = {
        "Poisson NMF": lambda: jc.nmf(matrix, k, key=0, loss="poisson", max_steps=3),
        "NMF": lambda: jc.nmf(matrix, k, key=0, max_steps=3),
        "k-means": lambda: jc.kmeans(matrix, k, key=0, max_steps=3),
        "PCA": lambda: jc.pca(matrix, k, max_steps=3),
    }
    for name in each(learners):
        tracemalloc.start()
        fit, seconds = timed(learners[name])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        job = f"{name}, {matrix.shape[0]:,} x {matrix.shape[1]:,}, {matrix.nnz:,} nonzeros"
        yield Row(job, None, seconds, float(fit.risk), note=f"{peak / 1e6:.0f} MB")


PARTS = {"counts": counts, "many_counts": many_counts}
