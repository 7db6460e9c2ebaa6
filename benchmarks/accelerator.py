"""What an accelerator would hold, move and wait for, counted on the CPU under its profile.

`product_rate` and `main_jobs` are timed, on whichever device runs them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxcode as jc
from benchmarks import data, neural, traffic
from benchmarks.harness import Row, Settings, each, race, sized
from jaxcode._core import device
from jaxcode.solvers._solver import FirstMethod

GIGABYTE = 1e9


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    with jax.default_device(jax.local_devices(backend="cpu")[0]), device.using_profile(device.GPU):
        yield


def compiled_bytes(scheme: jc.Scheme, count: int) -> int:
    """The temporary memory that XLA sets aside to encode so many rows."""
    rows = jax.ShapeDtypeStruct((count, *scheme.decoded_shape), np.float32)
    return jax.jit(jc.encode).lower(scheme, rows).compile().memory_analysis().temp_size_in_bytes


def memory(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """A convolutional decoder with 128 and 64 channels, whose activations dwarf its rows."""
    plan = [jc.decoders.ConvLayer(channels, 4, 2, transposed=True) for channels in (128, 64, 3)]
    decoder = jc.decoders.Conv(16, (32, 32, 3), key=0, plan=plan)
    scheme = jc.Scheme(jc.sets.Ball(16), decoder)
    for budget in each([None, 0.25 * GIGABYTE, GIGABYTE]):
        with as_on_a_gpu(), jc.working_memory(budget) if budget else contextlib.nullcontext():
            used = compiled_bytes(scheme, 50_000)
        given = f"a budget of {budget / GIGABYTE:g} GB" if budget else "the default budget"
        job = f"Working memory to encode 50,000 rows of 32 x 32 x 3, with {given}"
        yield Row(job, note=f"{used / GIGABYTE:.2f} GB", holds=used <= (budget or 8 * GIGABYTE))


def transfers(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Bytes that cross, over the size of the rows."""
    train = sized(train, np.tile(train, (4, 1)))
    learners = {
        "nmf, k = 32": lambda: jc.nmf(train, 32, key=0, progress=False).risk,
        "autodecoder, k = 16": lambda: neural.learn(train).scheme,
        "kmeans": lambda: jc.kmeans(train, sized(256, 8), key=0, progress=False).risk,
    }
    with as_on_a_gpu():
        for name, learn in each(learners.items()):
            with traffic.transfers() as moved:
                learn()
            ratio = moved.uploaded / train.nbytes
            most = 1.5 if name.startswith("autodecoder") else 1.1  # Its codes stay on the host.
            yield Row(f"Uploads by {name}", note=f"{ratio:.3f} times the rows", holds=ratio <= most)

        rows = jax.device_put(train)
        scheme = jc.pca(rows, 32).scheme
        codes = jc.encode(scheme, rows).codes
        jobs = {
            "pca, k = 32": lambda: jc.pca(rows, 32).risk,
            "decode": lambda: jc.decode(scheme, codes),
            "encode": lambda: jc.encode(scheme, rows).codes,
        }
        for name, job in each(jobs.items()):
            with traffic.transfers() as moved:
                job()
            share = (moved.uploaded + moved.downloaded) / train.nbytes
            job = f"Bytes through the host for device rows in {name}"
            yield Row(job, note=f"{share:.3%} of the rows", holds=share < 0.01)


def waits(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Loop tests and branches for each step of the longest search."""
    scheme = neural.learn(train).scheme
    with as_on_a_gpu():
        search = functools.partial(jc.encode, scheme, test[:1024])
        descent = FirstMethod(jc.solvers.default(scheme))
        first, count = traffic.waits(functools.partial(search, solver=descent))
        found, total = traffic.waits(search)
    steps = int(first.steps.max())
    note = f"{count} in the descent's {steps} steps, and {total - count} in the check after it"
    yield Row(
        "Waits in a neural search",
        error=float(found.errors.mean()),
        note=note,
        holds=count <= steps / 2,
    )


def product_rate(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """k-means's distances, as a share of the device's rate for products at full precision."""
    k, side = sized((1024, 4096), (8, 256))
    rows = jax.device_put(train)
    square = jnp.ones((side, side))
    multiply = jax.jit(functools.partial(jnp.matmul, precision="highest"))
    (product,) = race("", lambda: multiply(square, square), {}, lambda _: 0.0)
    learn = functools.partial(jc.kmeans, rows, k, key=0, init=train[:k], progress=False)
    (row,) = race(f"k-means from given centres, k = {k:,}", learn, {}, lambda fit: float(fit.risk))
    passes = len(learn().history) + 1
    rate, best = 2 * passes * train.size * k / row.time, 2 * side**3 / product.time
    row.note = f"{rate / 1e9:,.0f} GFLOP/s in {passes} passes: {rate / best:.0%} of the device's"
    yield row


def main_jobs(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The main jobs without peers, so that one device can be set beside another in minutes."""
    schemes, own = {}, {"key": 0, "progress": False}
    images = f"{len(train):,} images"

    def learning(job: str, learn: Callable[[], jc.Fit]) -> list[Row]:
        def risk(scheme: jc.Scheme) -> float:
            schemes[job] = scheme
            return float(jc.risk(scheme, test[:2048]))

        return race(job, lambda: learn().scheme, {}, risk)

    def encoding(job: str, scheme: jc.Scheme, rows: np.ndarray, **options: Any) -> list[Row]:
        errors = lambda: jc.encode(scheme, rows, **options).errors
        return race(job, errors, {}, lambda found: float(np.mean(np.asarray(found))))

    for rows, k in each([(train, 256), (train[:500], 10)]):
        job = f"k-means, {len(rows):,} images, k = {k}"
        yield from learning(job, functools.partial(jc.kmeans, rows, k, **own))
    yield from learning(f"PCA, {images}, k = 32", lambda: jc.pca(train, 32))
    if Settings.quick:
        return
    yield from learning(f"NMF, {images}, k = 32", lambda: jc.nmf(train, 32, **own))
    job = f"autodecoder, {images}, k = 16"
    yield from learning(job, lambda: neural.learn(train))
    yield from encoding(f"Encode {images} with that", schemes[job], train)
    patches = data.patches(10_256, 0)
    sparse = jc.Scheme(jc.sets.L1Ball(256, 1.5), jc.decoders.Linear(patches[:256]))
    yield from encoding("l1-ball encoding, 10,000 patches, k = 256", sparse, patches[256:])
    mask = np.random.default_rng(0).random((2048, 784)) < 0.5
    for k in 32, 64:
        job = f"Encode 2,048 half-hidden images with PCA, k = {k}"
        yield from encoding(job, jc.pca(train[:1000], k).scheme, test[:2048], mask=mask)
    distance = lambda: jc.transport.wasserstein(train[:8000], test[:8000]).estimate
    yield from race("W2 between two sets of 8,000 images", distance, {}, float)
    job = f"Product quantizer, 16 blocks, {images}, k = 256"
    yield from learning(job, lambda: jc.product_quantizer(train, 16, 256, **own))
    yield from learning(f"k-means, {images}, k = 4,096", lambda: jc.kmeans(train, 4096, **own))


PARTS = {part.__name__: part for part in (memory, transfers, waits, product_rate, main_jobs)}
