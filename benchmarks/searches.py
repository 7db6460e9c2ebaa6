"""Three searches as a newcomer runs them. Each gives codes."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import jaxcode as jc
from benchmarks import adam
from benchmarks.fresh_race import Job, race_afresh
from benchmarks.harness import Row, residuals, sized

K = 20
NOISE = 0.05
TIMES = np.linspace(0, 5, 32, dtype="f")
LOW, HIGH = np.float32([0, 0.05, 0, 1.5]), np.float32([3, 1, 3, 8])
Layers = list[tuple[np.ndarray, np.ndarray]]


def _generator(layers: Layers, code: Any) -> Any:
    (first, first_bias), (last, last_bias) = layers
    return jax.nn.sigmoid(jax.nn.relu(code @ first + first_bias) @ last + last_bias)


def _scheme(layers: Layers) -> jc.Scheme:
    return jc.Scheme(jc.sets.Ball(K, K**0.5 + 3), jc.decoders.from_function(_generator, layers))


def _invert(layers: Layers, rows: np.ndarray) -> Job:
    return lambda: jc.encode(_scheme(layers), rows).codes


def _invert_by_adam(layers: Layers, rows: np.ndarray, steps: int = 300) -> Job:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, steps))

    @jax.jit
    def run(layers: Layers, rows: Any) -> Any:
        def step(_: Any, carry: Any) -> Any:
            gradient = jax.grad(lambda h: jnp.sum((_generator(layers, h) - rows) ** 2))(carry[0])
            update, state = optimizer.update(gradient, carry[1])
            return carry[0] + update, state

        start = jnp.zeros((len(rows), K))
        return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]

    return lambda: run(layers, rows)


def _through_codes(encode: Callable[[Layers], Any], layers: Layers) -> Job:
    def loss(layers: Layers) -> tuple[Any, Any]:
        codes = encode(layers)
        return jnp.mean(codes**2), codes

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    return lambda: jax.block_until_ready(gradient(layers))[1]


def _layer(layers: Layers, rows: np.ndarray) -> Job:
    return _through_codes(lambda layers: jc.encode(_scheme(layers), rows).codes, layers)


def _layer_by_optimistix(layers: Layers, rows: np.ndarray) -> Job:
    import optimistix

    solver = optimistix.LevenbergMarquardt(1e-3, 1e-3)
    residual = lambda code, given: _generator(given[0], code) - given[1]

    def solve(layers: Layers, row: Any) -> Any:
        options = {"max_steps": 40, "throw": False}
        return optimistix.least_squares(
            residual, solver, jnp.zeros(K), (layers, row), **options
        ).value

    return _through_codes(lambda layers: jax.vmap(solve, (None, 0))(layers, rows), layers)


def _decays(xp: Any, code: Any) -> Any:
    return code[0] * xp.exp(-code[1] * TIMES) + code[2] * xp.exp(-code[3] * TIMES)


def _curves(rows: np.ndarray) -> Job:
    decoder = jc.decoders.from_function(lambda _, code: _decays(jnp, code))
    return lambda: jc.encode(jc.Scheme(jc.sets.Box(4, LOW, HIGH), decoder), rows).codes


def _curves_by_scipy(rows: np.ndarray) -> Job:
    def fit(row: np.ndarray) -> np.ndarray:
        gaps = lambda code: _decays(np, code) - row
        return optimize.least_squares(gaps, (LOW + HIGH) / 2, bounds=(LOW, HIGH)).x

    return lambda: np.array(list(map(fit, rows)))


def _race(
    job: str, ours: Any, peer: str, theirs: Any, decode: Callable[[Any], Any], *inputs: Any
) -> Row:
    error = lambda codes: residuals(inputs[-1], decode(codes)).mean()
    return race_afresh(job, ours, peer, theirs, error, *inputs)


def searches(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    random = np.random.default_rng(0)
    trained = adam.train(train, (K, 400, 784), "relu", 250, 0.02, 0.02, sized(4, 1))
    first, last = jax.device_get(trained.decoder.layers)
    spread = np.asarray(trained.starts).std(0)[:, None]  # So that codes are about standard normal.
    layers = [(spread * first["kernel"], first["bias"]), (last["kernel"], last["bias"])]
    generate = functools.partial(_generator, layers)
    images = generate(random.normal(size=(sized(256, 16), K)))
    images = np.float32(images + NOISE * random.normal(size=images.shape))
    name = f"Invert a generator, {len(images)} images"
    yield _race(name, _invert, "Adam, 300 steps", _invert_by_adam, generate, layers, images)

    peer = _layer_by_optimistix if importlib.util.find_spec("optimistix") else None
    name = f"A jitted gradient through {len(images[:32])} codes"
    yield _race(name, _layer, "optimistix", peer, generate, layers, images[:32])

    decode = lambda codes: _decays(np, codes.T[..., None])
    clean = decode(random.uniform(LOW + 0.1 * (HIGH - LOW), HIGH, (sized(2000, 20), 4)))
    rows = np.float32(clean + 0.02 * random.normal(size=clean.shape))
    yield _race(f"Fit {len(rows):,} curves", _curves, "SciPy", _curves_by_scipy, decode, rows)


PARTS = {"searches": searches}
