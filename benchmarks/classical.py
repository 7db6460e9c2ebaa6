"""Classical schemes, each beside the library made for it, on a large input and on a small one."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn import cluster, decomposition

import jaxcode as jc
from benchmarks.data import patches
from benchmarks.harness import Row, cheapest, each, mean_error, race, residuals, sized
from jaxcode.decoders import Linear


def _installed(name: str) -> Any:
    """The module, or None. So `module and call` is None for a peer that is not installed."""
    return importlib.util.find_spec(name) and importlib.import_module(name)


faiss, spams, superkmeans = map(_installed, ("faiss", "spams", "superkmeans"))
CORES = os.cpu_count()


def _columns(rows: Any) -> np.ndarray:
    """Rows as SPAMS wants them. In float32 some of its solvers return NaN."""
    return np.asfortranarray(np.asarray(rows, float).T)


def _small() -> np.ndarray:
    """500 digits, averaged down to 16 pixels."""
    return jc.datasets.digits()[:500].reshape(-1, 4, 2, 4, 2).mean((2, 4)).reshape(-1, 16)


def _atoms(result: jc.Fit) -> np.ndarray:
    return np.asarray(result.scheme.decoder.weight)


def _name(job: str, rows: np.ndarray, k: int) -> str:
    return f"{job}, {len(rows):,} x {rows.shape[1]:,}, k = {k}"


def error_of_atoms(codebook: jc.sets.Set, rows: np.ndarray, atoms: Any) -> float:
    """Every side's atoms are judged with the same encoder."""
    scheme = jc.Scheme(codebook, Linear(atoms))
    return mean_error(scheme, rows, jc.encode(scheme, rows).codes)


def error_of_parts(rows: np.ndarray, atoms: Any) -> float:
    """The error of nonnegative codes on NMF's atoms, whatever their lengths."""
    units = atoms / np.linalg.norm(atoms, axis=1, keepdims=True)
    return error_of_atoms(jc.sets.NonnegativeBall(len(atoms), 100), rows, units)


def by_faiss(rows: np.ndarray, k: int, passes: int = 25) -> np.ndarray:
    """faiss's k-means, on all the rows."""
    model = faiss.Kmeans(rows.shape[1], k, niter=passes, max_points_per_centroid=len(rows))
    model.train(rows)
    return model.centroids


def _kmeans(rows: np.ndarray, k: int, peers: bool) -> list[Row]:
    def by_sklearn() -> np.ndarray:
        return cluster.KMeans(k, random_state=0).fit(rows).cluster_centers_

    others = {"scikit-learn": by_sklearn, "faiss": faiss and (lambda: by_faiss(rows, k))}
    error = functools.partial(error_of_atoms, jc.sets.Basis(k), rows)
    ours = lambda: _atoms(jc.kmeans(rows, k, key=0, progress=False))
    return race(_name("k-means", rows, k), ours, others if peers else {}, error)


def kmeans(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for case in each([(train, 256, True), (train[:6000], 256, False), (_small(), 10, True)]):
        yield from _kmeans(*case)


def _to_its_error(
    job: str, ours: Callable[..., Any], peer: str, theirs: Any, *errors: Callable[[Any], float]
) -> list[Row]:
    """Race with the fewest rounds that reach the peer's error. `errors` judge each side."""
    if theirs is None:
        return [Row(job, peer=peer, note="peer not installed")]
    goal = errors[-1](theirs())
    rounds = sized([2, 3, 4, 5, 6, 8, 12, 20], [20])
    _, most = cheapest(lambda _, most: errors[0](ours(max_steps=most)), [None], rounds, goal)
    limited = functools.partial(ours, max_steps=most)
    name = f"{job}, max_steps = {most}"
    return race(name, limited, {peer: theirs}, errors[0], peer_error=errors[-1])


def _many_centres(rows: np.ndarray, k: int) -> Iterator[Row]:
    def theirs(**options: Any) -> Any:
        return superkmeans and (
            lambda: superkmeans.SuperKMeans(k, rows.shape[1], **options).train(rows)
        )

    def ours(**options: Any) -> np.ndarray:
        return _atoms(jc.kmeans(rows, k, key=0, progress=False, **options))

    def error(centres: Any) -> float:
        scheme = jc.Scheme(jc.sets.Basis(k), Linear(centres))
        return residuals(rows, np.asarray(centres)[jc.encode(scheme, rows).indices]).mean()

    job, best = _name("k-means", rows, k), "SuperKMeans, all rows, 25 rounds"
    thorough = theirs(sampling_fraction=1.0, iters=25)
    yield from race(job, ours, {"SuperKMeans": theirs(), best: thorough}, error)
    yield from _to_its_error(job, ours, best, thorough, error)


def large_k(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for k in sized([1024, 4096], [32]):
        yield from _many_centres(train, k)


def _pca(rows: np.ndarray, k: int) -> list[Row]:
    def error(axes: Any) -> float:
        centred, axes = rows - rows.mean(0, dtype=float), np.asarray(axes, float)
        return residuals(centred, centred @ axes.T @ axes).mean()

    peer = lambda: decomposition.PCA(k, random_state=0).fit(rows).components_
    ours = lambda: _atoms(jc.pca(rows, k))
    return race(_name("PCA", rows, k), ours, {"scikit-learn": peer}, error, repeats=7)


def pca(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    wide, narrow = np.ascontiguousarray(train[:20_000].T), train[:, :756].reshape(-1, 84)
    square = train[: len(train) // 16 * 4].reshape(-1, 4 * 784)
    for case in each(
        [(train, 32), (train, 200), (narrow, 8), (square, 32), (wide, 32), (_small(), 4)]
    ):
        yield from _pca(*case)


def _nmf(rows: np.ndarray, k: int) -> list[Row]:
    def by_sklearn() -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # Its default stops at 200 iterations.
            return decomposition.NMF(k, random_state=0).fit(rows).components_

    error = functools.partial(error_of_parts, rows)
    ours = lambda: _atoms(jc.nmf(rows, k, key=0, progress=False))
    return race(_name("NMF", rows, k), ours, {"scikit-learn": by_sklearn}, error)


def nmf(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for case in each([(train, 32), (_small(), 4)]):
        yield from _nmf(*case)


def _encoding(job: str, scheme: jc.Scheme, rows: np.ndarray, peers: dict[str, Any]) -> list[Row]:
    def error(codes: Any) -> float:
        dense = codes.toarray().T if hasattr(codes, "toarray") else np.asarray(codes, float)
        return residuals(rows, dense @ np.asarray(scheme.decoder.weight, float)).mean()

    name = _name(job, rows, scheme.codebook.dim)
    return race(name, lambda: jc.encode(scheme, rows).codes, peers, error, repeats=9)


def _sparse(train: np.ndarray, test: np.ndarray, k: int, nonzeros: int) -> Iterator[Row]:
    ball, columns = jc.sets.L1Ball(k, 1.5), _columns(train)

    def ours() -> np.ndarray:
        return _atoms(jc.dictionary(train, k, key=0, radius=1.5, progress=False))

    def by_spams() -> np.ndarray:
        options = {"K": k, "mode": 0, "lambda1": 1.5, "numThreads": CORES, "verbose": False}
        return spams.trainDL(columns, iter=1000, batchsize=min(512, len(train)), **options).T

    peers = {"SPAMS, 1,000 batches": spams and by_spams}
    error = functools.partial(error_of_atoms, ball, test)
    yield from race(_name("Learn a dictionary", train, k), ours, peers, error)

    atoms = ours()
    rows, dictionary = _columns(test), _columns(atoms)
    lasso = spams and (
        lambda: spams.lasso(rows, D=dictionary, mode=0, lambda1=1.5, numThreads=CORES)
    )
    yield from _encoding("l1-ball encoding", jc.Scheme(ball, Linear(atoms)), test, {"SPAMS": lasso})
    yield from sparse_encoding(jc.Scheme(jc.sets.SparseBall(k, nonzeros, 10), Linear(atoms)), test)


def sparse_encoding(
    scheme: jc.Scheme, test: np.ndarray, *, with_scikit_learn: bool = True
) -> Iterator[Row]:
    atoms, nonzeros = np.array(scheme.decoder.weight), scheme.codebook.nonzeros
    rows, dictionary = _columns(test), _columns(atoms)
    peers = {"SPAMS": spams and (lambda: spams.omp(rows, dictionary, L=nonzeros, numThreads=CORES))}
    if with_scikit_learn:
        peers["scikit-learn"] = lambda: decomposition.sparse_encode(
            test, atoms, algorithm="omp", n_nonzero_coefs=nonzeros, n_jobs=CORES
        )
    yield from _encoding(f"Matching pursuit, {nonzeros} nonzeros", scheme, test, peers)


def sparse(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    rows, small = patches(36_000, 0), _small() - _small().mean(0)
    small *= 2 / np.linalg.norm(small, axis=1, keepdims=True)
    for case in each([(rows[:26_000], rows[26_000:], 256, 8), (small[:300], small[300:], 8, 3)]):
        yield from _sparse(*case)


def simplex(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for rows, atoms in each([(test, train[:32]), (_small(), _small()[:5])]):
        call = spams and functools.partial(
            spams.decompSimplex, _columns(rows), _columns(atoms), computeXtX=True, numThreads=CORES
        )
        scheme = jc.Scheme(jc.sets.Simplex(len(atoms)), Linear(atoms))
        yield from _encoding("Simplex encoding", scheme, rows, {"SPAMS": call})


def _archetypes(rows: np.ndarray, k: int) -> list[Row]:
    columns = _columns(rows)
    peer = spams and (lambda: spams.archetypalAnalysis(columns, p=k, numThreads=CORES).T)
    ours = lambda: _atoms(jc.archetypes(rows, k, key=0, progress=False))
    error = functools.partial(error_of_atoms, jc.sets.Simplex(k), rows)
    return race(_name("Archetypes", rows, k), ours, {"SPAMS": peer}, error)


def archetypes(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for case in each([(train[:10_000], 16), (_small(), 4)]):
        yield from _archetypes(*case)


def _quantizer(rows: np.ndarray, blocks: int, bits: int) -> Iterator[Row]:
    def theirs() -> Any:
        model = faiss.ProductQuantizer(rows.shape[1], blocks, bits)
        model.train(rows)
        return model

    def ours(**options: Any) -> jc.Scheme:
        return jc.product_quantizer(rows, blocks, 2**bits, key=0, progress=False, **options).scheme

    def error(scheme: jc.Scheme) -> float:
        parts = np.array_split(rows, 10)  # One-hot codes for all rows at once take a gigabyte.
        return np.average([mean_error(scheme, p, jc.encode(scheme, p).codes) for p in parts])

    def peer_error(model: Any) -> float:
        return residuals(rows, model.decode(model.compute_codes(rows))).mean()

    job = _name(f"Product quantizer, {blocks} blocks", rows, 2**bits)
    yield from race(job, ours, {"faiss": faiss and theirs}, error, peer_error=peer_error)
    yield from _to_its_error(job, ours, "faiss", faiss and theirs, error, peer_error)


def quantizer(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for case in each([(train, 16, 8), (_small(), 4, 3)]):
        yield from _quantizer(*case)


PARTS = {
    part.__name__: part
    for part in (kmeans, large_k, pca, nmf, sparse, simplex, archetypes, quantizer)
}
