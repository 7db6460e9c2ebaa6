"""Quantizers against faiss's, at the same bytes per row: error, recall, time, and search."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

import jaxcode as jc
from benchmarks import data
from benchmarks.harness import Row, Settings, each, in_own_process, race, residuals, sized, timed

try:
    import faiss
except ImportError:
    faiss = None

TEST_ROWS = 2048
QUERIES = 500
NEIGHBOURS = 10
TIMED_ROWS = 8192
EDEN_FACTORS = 8  # The bytes of floats that EDEN keeps for each row.


@dataclasses.dataclass(frozen=True)
class Split:
    name: str
    train: np.ndarray
    test: np.ndarray
    queries: np.ndarray

    def recall(self, decoded: np.ndarray) -> float:
        """The share of each query's nearest test rows that are still so once they are decoded."""

        def nearest(rows: np.ndarray) -> np.ndarray:
            rows = np.asarray(rows, float)
            return np.argsort(np.sum(rows**2, 1) - 2 * self.queries @ rows.T, 1)[:, :NEIGHBOURS]

        same = nearest(self.test)[:, :, None] == nearest(decoded)[:, None]
        return float(same.any(2).mean())


@dataclasses.dataclass(frozen=True)
class Result:
    """One quantizer's figures. Times are seconds, and the first ones include any compilation."""

    error: float
    recall: float
    megabytes: float
    first_training: float
    training: float
    first_encoding: float
    encoding: float

    def __str__(self) -> str:
        return f"recall {self.recall:.3f}, {self.megabytes:.2g} MB"


def words() -> Split:
    rows = data.token_embeddings()[: sized(None, 4000), : sized(None, 64)]
    return Split("wordllama", *np.split(rows, [-TEST_ROWS - QUERIES, -QUERIES]))


def images(train: np.ndarray, test: np.ndarray) -> Split:
    return Split("Fashion-MNIST", train, test[:TEST_ROWS], test[-QUERIES:])


def ours(split: Split, nbytes: int, **options: Any) -> tuple[str, Result]:
    """The method that was chosen, and its figures."""
    if not Settings.quick:
        jax.clear_caches()
    learn = lambda: jc.quantizer(split.train, nbytes, key=0, progress=False, **options).scheme
    scheme, first = timed(learn)
    times = [first, first if Settings.quick else timed(learn)[1]]
    times += [timed(lambda: jc.compress(scheme, split.train[:TIMED_ROWS]))[1] for _ in range(2)]
    decoded = jc.decompress(scheme, jc.compress(scheme, split.test))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(scheme.decoder)) / 1e6
    figures = residuals(split.test, decoded).mean(), split.recall(decoded), size
    return scheme.decoder.method, Result(*figures, *times)


def factories(nbytes: int, width: int) -> dict[str, str]:
    """faiss's quantizers. EDEN has whole bits per entry, so it gets the principal axes that fit."""
    bits = -(-8 * (nbytes - EDEN_FACTORS) // width)
    axes = 8 * (nbytes - EDEN_FACTORS) // bits
    return {
        "PQ": f"PQ{nbytes}np",
        "OPQ": f"OPQ{nbytes},PQ{nbytes}np",
        "EDEN": f"PCA{axes},RR{axes},EDEN{bits}BIASED",
        "RQ": f"RQ{nbytes}x8",
    }


def theirs(split: Split, nbytes: int, factory: str) -> Result:
    index = faiss.index_factory(split.train.shape[1], factory)
    _, training = timed(lambda: index.train(split.train))
    if index.sa_code_size() != nbytes:
        raise ValueError(f"{factory} takes {index.sa_code_size()} bytes, not {nbytes}")
    decoded = index.sa_decode(index.sa_encode(split.test))
    _, encoding = timed(lambda: index.sa_encode(split.train[:TIMED_ROWS]))
    size = faiss.serialize_index(index).nbytes / 1e6
    figures = residuals(split.test, decoded).mean(), split.recall(decoded), size
    return Result(*figures, training, training, encoding, encoding)


def compared(split: Split, nbytes: int, efforts: Iterable[str]) -> Iterator[Row]:
    """A row for training and one for encoding, for each effort and each of faiss's quantizers."""
    listed = factories(nbytes, split.train.shape[1]) if faiss else {}
    peers = {name: theirs(split, nbytes, listed[name]) for name in each(listed)}
    for effort in efforts:
        method, own = ours(split, nbytes, effort=effort)
        job = f"{split.name}, {nbytes} bytes, {effort}"
        note = f"{method}: {own}"
        rows = (
            Row(f"Train: {job}", own.training, own.first_training, own.error, note=note),
            Row(f"Encode: {job}", own.encoding, own.first_encoding, own.error, note=note),
        )
        yield from () if peers else rows
        for name, peer in peers.items():
            for row, seconds in zip(rows, (peer.training, peer.encoding), strict=True):
                yield dataclasses.replace(
                    row,
                    peer=f"faiss {name}",
                    peer_time=seconds,
                    peer_error=peer.error,
                    note=f"{note}; {name}: {peer}",
                    holds=own.error < peer.error or (effort, name) == ("fast", "RQ"),
                )


def compression(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    for split, nbytes in each([(images(train, test), 16), *((words(), n) for n in (64, 32, 16))]):
        yield from compared(split, nbytes, each(["fast", "balanced"]))


def _peer_search(factory: str, split: Split, rows: np.ndarray) -> Callable[..., Any] | None:
    if faiss is None:
        return None
    index = faiss.index_factory(rows.shape[1], factory)
    index.train(split.train)
    index.add(rows)
    return lambda queries: index.search(queries, NEIGHBOURS)[1]


def search(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The rows are mixtures of pairs of embeddings. The error is the mean true squared distance."""
    split = words()
    pairs = np.random.default_rng(0).integers(len(split.train), size=(2, sized(10**6, 5000)))
    rows = split.train[pairs[0]]
    rows += split.train[pairs[1]]
    rows /= np.sqrt(np.float32(2))
    factory = {"faiss IndexPQ": "PQ32np", "faiss fast scan": "PQ64x4fs"}
    peers = {name: _peer_search(own, split, rows) for name, own in factory.items()}
    for method in each(["trellis", "product"]):
        scheme = jc.quantizer(split.train, 32, key=0, method=method, effort="fast").scheme
        packed = np.asarray(jc.compress(scheme, rows))
        index = jc.Index(scheme, packed)
        for count in each([1, sized(1000, 50)]):
            queries = split.test[:count]

            def error(found: np.ndarray, queries: np.ndarray = queries) -> float:
                return float(np.sum((rows[np.asarray(found)] - queries[:, None]) ** 2, 2).mean())

            yield from race(
                f"Search, {method}: {count:,} queries on {len(rows):,} rows of 32 bytes",
                lambda own=index, queries=queries: own.search(queries, NEIGHBOURS).indices,
                {name: own and functools.partial(own, queries) for name, own in peers.items()},
                error,
            )
        seconds, peak = in_own_process(
            functools.partial(jc.search, scheme, packed, queries, NEIGHBOURS)
        )
        job = f"Search, {method}: {count:,} queries in a fresh process"
        yield Row(job, first_call=seconds, note=f"{peak:.0f} MB")


def recall(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Each side's own search of held-out rows. The error is 1 less the recall."""
    split, nbytes = words(), sized(32, 16)
    squares = np.sum(split.test.astype(float) ** 2, 1) - 2 * split.queries @ split.test.T
    nearest = np.argsort(squares, 1)[:, :NEIGHBOURS, None]
    missed = lambda found: 1 - float((nearest == np.asarray(found)[:, None]).any(2).mean())
    scheme = jc.quantizer(split.train, nbytes, key=0, effort=sized("balanced", "fast")).scheme
    own = missed(jc.Index(scheme).add(split.test).search(split.queries, NEIGHBOURS).indices)
    job, axes = f"Recall of ten at {nbytes} bytes", 8 * (nbytes - EDEN_FACTORS)
    listed = factories(nbytes, split.train.shape[1])
    # RaBitQ keeps as many bytes of floats as EDEN, and a bit for each axis.
    peers = {"PQ": listed["PQ"], "EDEN": listed["EDEN"], "RaBitQ": f"PCA{axes},RR{axes},RaBitQ"}
    if faiss is None:
        yield Row(job, error=own, peer="faiss", note="peer not installed")
    for name in each(peers) if faiss else ():
        index = faiss.index_factory(split.train.shape[1], peers[name])
        index.train(split.train)
        index.add(split.test)
        other = missed(index.search(split.queries, NEIGHBOURS)[1])
        holds = own < other and index.sa_code_size() == nbytes
        yield Row(job, error=own, peer=f"faiss {name}", peer_error=other, holds=holds)


PARTS = {"compression": compression, "search": search, "recall": recall}
