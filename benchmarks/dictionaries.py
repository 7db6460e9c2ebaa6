"""Large sparse dictionaries beside a top-k autoencoder, and denoising beside scikit-learn."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from sklearn import linear_model
from sklearn.feature_extraction import image

import jaxcode as jc
from benchmarks import data
from benchmarks.classical import sparse_encoding
from benchmarks.gauntlet.problem import require
from benchmarks.harness import Row, Settings, each, race, residuals, sized, timed

RATES = 1e-2, 3e-3
NOISE, GAIN = 20 / 255, 1.15  # A patch is done once its residual is this many times the noise.


def _autoencoded(weights: Any, rows: Float[Array, "rows d"], nonzeros: int) -> Array:
    scores = (rows - weights["shift"]) @ weights["encoder"] + weights["bias"]
    values, support = jax.lax.top_k(jax.nn.relu(scores), nonzeros)
    return jnp.einsum("ns,nsd->nd", values, weights["atoms"][support]) + weights["shift"]


def _autoencoder(rows: np.ndarray, k: int, nonzeros: int, rate: float) -> Any:
    """A top-k sparse autoencoder with atoms of length 1, after 500 steps of Adam on 512 rows."""
    random, adam = np.random.default_rng(0), optax.adam(rate)
    unit = lambda atoms: atoms / jnp.linalg.norm(atoms, axis=1, keepdims=True)
    atoms = unit(random.standard_normal((k, rows.shape[1]), np.float32))
    shift, bias = rows.mean(0, keepdims=True), jnp.zeros((1, k))
    weights = {"encoder": atoms.T, "atoms": atoms, "shift": shift, "bias": bias}

    @jax.jit
    def step(weights: Any, moments: Any, batch: Array) -> Any:
        loss = lambda own: jnp.mean((_autoencoded(own, batch, nonzeros) - batch) ** 2)
        moves, moments = adam.update(jax.grad(loss)(weights), moments)
        weights = optax.apply_updates(weights, moves)
        return weights | {"atoms": unit(weights["atoms"])}, moments

    state = weights, adam.init(weights)
    for _ in range(sized(500, 2)):
        state = step(*state, rows[random.integers(len(rows), size=512)])
    return state[0]


def large_dictionaries(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """The autoencoder's rate is chosen on the answers. Both sides' times include compilation."""
    rows = data.token_embeddings()[: sized(None, 4000), : sized(None, 16)]
    rows = rows - rows.mean(0)
    train, test = np.split(rows / np.linalg.norm(rows, axis=1).mean(), [-2000])
    k, nonzeros = sized((2048, 16), (32, 4))
    runs = [timed(functools.partial(_autoencoder, train, k, nonzeros, x)) for x in each(RATES)]
    error = lambda weights: residuals(test, _autoencoded(weights, test, nonzeros)).mean()
    peer_error, peer_time = min((error(weights), seconds) for weights, seconds in runs)
    for nonnegative in each([False, True]):
        if not Settings.quick:
            jax.clear_caches()
        options = {"nonnegative": nonnegative, "steps": sized(None, 20), "progress": False}
        fit, seconds = timed(
            functools.partial(jc.dictionary, train, k, key=0, nonzeros=nonzeros, **options)
        )
        own = residuals(test, jc.decode(fit.scheme, jc.encode(fit.scheme, test))).mean()
        sign = "nonnegative codes" if nonnegative else "codes of either sign"
        job = f"Learn {k:,} atoms from {len(train):,} embeddings, with {sign}"
        peer = "A top-k autoencoder"
        yield Row(job, None, seconds, own, peer, peer_time, peer_error, holds=own <= peer_error)
    signed = jc.Scheme(jc.sets.SparseBall(k, nonzeros, 1e3), fit.scheme.decoder)
    yield from sparse_encoding(signed, test, with_scikit_learn=False)


def denoising(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Both sides encode every 8 x 8 patch, less its mean, with atoms learned from noisy ones."""
    clean = require("skimage.data").camera()[sized(np.s_[:], np.s_[100:140, 200:240])] / 255
    noisy = clean + NOISE * np.random.default_rng(0).normal(size=clean.shape)
    patches = image.extract_patches_2d(noisy, (8, 8)).reshape(-1, 64)
    means = patches.mean(1, keepdims=True)
    rows, target = np.float32(patches - means), 64 * (GAIN * NOISE) ** 2
    options = {"key": 0, "nonzeros": 4, "max_steps": sized(1000, 2), "progress": False}
    atoms = np.array(jc.dictionary(rows[::16], sized(256, 64), **options).scheme.decoder.weight)
    scheme = jc.Scheme(jc.sets.SparseBall(len(atoms), 32, 1e3), jc.decoders.Linear(atoms))
    solver = jc.solvers.MatchingPursuit(target=target)

    def by_scikit_learn() -> np.ndarray:
        # Its pursuit would give an atom even to a patch that is within the target already.
        busy, decoded = np.sum(rows**2, 1) > target, np.zeros_like(rows)
        if busy.any():
            part = rows[busy]
            options = {"tol": target, "norms_squared": np.sum(part**2, 1)}
            codes = linear_model.orthogonal_mp_gram(atoms @ atoms.T, atoms @ part.T, **options)
            decoded[busy] = codes.T @ atoms
        return decoded

    def error(decoded: Any) -> float:
        whole = (np.asarray(decoded) + means).reshape(-1, 8, 8)
        return float(np.mean((image.reconstruct_from_patches_2d(whole, clean.shape) - clean) ** 2))

    ours = lambda: jc.decode(scheme, jc.encode(scheme, rows, solver=solver))
    job = f"Denoise {len(rows):,} patches of a photograph"
    yield from race(job, ours, {"scikit-learn": by_scikit_learn}, error)


PARTS = {"large_dictionaries": large_dictionaries, "denoising": denoising}
