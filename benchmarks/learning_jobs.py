"""Six learning jobs as a newcomer runs them. Each gives rows as it rebuilt them, or neighbours."""

import functools
import importlib.util
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import cluster, datasets, decomposition

import jaxcode as jc
from benchmarks import data
from benchmarks.fresh_race import Job, race_afresh
from benchmarks.harness import Row, each, residuals, sized

HIDDEN = 128, 256  # Those of `autodecoder`.
NEIGHBOURS = 10


def _learned(name: str, train: np.ndarray, test: np.ndarray, k: int) -> Job:
    def job() -> Any:
        scheme = getattr(jc, name)(train, k, key=0).scheme
        codes = jc.encode(scheme, test).codes
        return jc.decode(scheme, codes)

    return job


def _adam(loss: Any, start: Any, rate: float, steps: int) -> Any:
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def step(count: Any, carry: Any) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(carry[0], count), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]


def _network_by_adam(train: np.ndarray, test: np.ndarray, k: int, steps: int = 2000) -> Job:
    def decode(layers: Any, codes: Any) -> Any:
        for weight, bias in layers[:-1]:
            codes = jax.nn.gelu(codes @ weight + bias)
        return codes @ layers[-1][0] + layers[-1][1]

    @jax.jit
    def run(layers: Any, codes: Any, batches: Any, train: Any, test: Any) -> Any:
        def loss(learned: Any, count: Any) -> Any:
            which = batches[count]
            return jnp.sum((decode(learned[0], learned[1][which]) - train[which]) ** 2)

        layers, codes = _adam(loss, (layers, codes), 0.01, steps)
        outputs = decode(layers, codes)
        nearest = codes[jnp.argmin(jnp.sum(outputs**2, 1) - 2 * test @ outputs.T, 1)]
        error = lambda codes, _: jnp.sum((decode(layers, codes) - test) ** 2)
        return decode(layers, _adam(error, nearest, 0.05, 300))

    def job() -> Any:
        random = np.random.default_rng(0)
        layers = [
            (np.float32(random.normal(size=shape) / shape[0] ** 0.5), np.zeros(shape[1], "f"))
            for shape in itertools.pairwise((k, *HIDDEN, train.shape[1]))
        ]
        scores = np.linalg.svd(train - train.mean(0), full_matrices=False)[0][:, :k]
        batches = random.integers(len(train), size=(steps, 128))
        return run(layers, scores * len(train) ** 0.5, batches, train, test)

    return job


def _archetypes_by_spams(rows: np.ndarray, _: np.ndarray, k: int) -> Job:
    import spams

    def job() -> Any:
        columns = np.asfortranarray(rows.T, float)
        atoms, shares, _ = spams.archetypalAnalysis(columns, p=k, returnAB=True, robust=False)
        return (atoms @ shares).T

    return job


def _nmf_by_sklearn(rows: np.ndarray, _: np.ndarray, k: int) -> Job:
    model = decomposition.NMF(k, random_state=0)
    return lambda: model.fit_transform(rows) @ model.components_


def _kmeans_by_sklearn(rows: np.ndarray, _: np.ndarray, k: int) -> Job:
    model = cluster.KMeans(k, random_state=0)
    return lambda: model.fit(rows).cluster_centers_[model.labels_]


def _fill(rows: np.ndarray, k: int) -> Job:
    return lambda: jc.impute(jc.pca(rows, k, mask=np.isfinite(rows)).scheme, rows)


def _fill_by_sklearn(rows: np.ndarray, k: int) -> Job:
    importlib.import_module("sklearn.experimental.enable_iterative_imputer")
    from sklearn.impute import IterativeImputer

    return lambda: IterativeImputer(random_state=0).fit_transform(rows)


def _search(rows: np.ndarray, queries: np.ndarray, nbytes: int) -> Job:
    def job() -> Any:
        scheme = jc.quantizer(rows, nbytes, key=0).scheme
        return jc.search(scheme, jc.compress(scheme, rows), queries, NEIGHBOURS).indices

    return job


def _search_by_faiss(rows: np.ndarray, queries: np.ndarray, nbytes: int) -> Job:
    import faiss

    def job() -> Any:
        index = faiss.index_factory(rows.shape[1], f"OPQ{nbytes},PQ{nbytes}np")
        index.train(rows)
        index.add(rows)
        return index.search(queries, NEIGHBOURS)[1]

    return job


def _race_learner(name: str, peer: str, theirs: Any, train: Any, test: Any, k: int) -> Row:
    ours, error = functools.partial(_learned, name), lambda rows: residuals(test, rows).mean()
    job = f"{name}, {len(train):,} x {train.shape[1]}, k = {k}"
    return race_afresh(job, ours, peer, theirs, error, train, test, k)


def _network(images: np.ndarray) -> Row:
    rows = np.random.default_rng(0).permutation(jc.datasets.digits().reshape(-1, 64))
    return _race_learner("autodecoder", "Adam", _network_by_adam, rows[359:], rows[:359], 8)


def _archetypes(images: np.ndarray) -> Row:
    peer = _archetypes_by_spams if importlib.util.find_spec("spams") else None
    rows = data.patches(9000, 0)
    return _race_learner("archetypes", "SPAMS", peer, rows, rows, 4)


def _nmf(images: np.ndarray) -> Row:
    return _race_learner("nmf", "scikit-learn", _nmf_by_sklearn, images[:5000], images[:5000], 8)


def _kmeans(images: np.ndarray) -> Row:
    rows = images[:10000]
    return _race_learner("kmeans", "scikit-learn", _kmeans_by_sklearn, rows, rows, 64)


def _vectors(images: np.ndarray) -> Row:
    queries, rows = np.split(np.random.default_rng(0).permutation(data.token_embeddings()), [500])
    rows = rows[:12000]
    nearest = np.argsort(np.sum(rows**2, 1) - 2 * queries @ rows.T)[:, :NEIGHBOURS, None]
    missed = lambda found: 1 - (nearest == found[:, None]).any(2).mean()
    job = f"Quantize and search, {len(rows):,} x {rows.shape[1]}, 32 bytes"
    return race_afresh(job, _search, "faiss's OPQ", _search_by_faiss, missed, rows, queries, 32)


def _gaps(images: np.ndarray) -> Row:
    whole = datasets.load_breast_cancer().data[: sized(None, 300)]
    whole = (whole - whole.mean(0)) / whole.std(0)
    hidden = np.random.default_rng(0).random(whole.shape) < 0.2
    error = lambda filled: np.sqrt(np.mean((filled - whole)[hidden] ** 2))
    job, rows = f"Fill gaps, {len(whole)} x 30, k = 20", np.where(hidden, np.nan, whole)
    return race_afresh(job, _fill, "scikit-learn", _fill_by_sklearn, error, rows, 20)


def learning_jobs(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for job in each([_network, _archetypes, _nmf, _kmeans, _vectors, _gaps]):
        yield job(train)


PARTS = {"learning_jobs": learning_jobs}
