"""Neural fields, beside the usual method: Adam on the weights and codes, then on each new code."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

import jaxcode as jc
from benchmarks.harness import Row, Settings, each, race, sized, timed

WIDTH, OCTAVES = 128, 4
PENALTIES, RATES = (1e-3, 1e-2, 1e-1), (0.02, 0.1)


class Samples(NamedTuple):
    values: Float[np.ndarray, "rows m"]
    points: Float[np.ndarray, "rows m dim"]

    def part(self, *index: slice) -> "Samples":
        return Samples(*(np.float32(own[index]) for own in self))


def rectangles(random: np.random.Generator, images: np.ndarray) -> Samples:
    """Signed distances to 640 tilted rectangles, each at its own 256 points."""
    points = random.uniform(-1, 1, (sized(640, 40), 256, 2))
    low, high = [-0.3, -0.3, 0.15, 0.15, 0], [0.3, 0.3, 0.6, 0.6, np.pi / 2]
    x, y, width, height, tilt = random.uniform(low, high, (len(points), 5)).T[..., None]
    local = (points[..., 0] - x + 1j * (points[..., 1] - y)) * np.exp(-1j * tilt)
    across, up = abs(local.real) - width, abs(local.imag) - height
    outside = np.hypot(across.clip(0), up.clip(0))
    return Samples(np.where(outside > 0, outside, np.maximum(across, up)), points)


def pictures(random: np.random.Generator, images: np.ndarray) -> Samples:
    """2,128 images, with each one's pixels in an order of its own."""
    order = random.permuted(np.tile(np.arange(784), (2128, 1)), axis=1)
    points = np.stack(np.divmod(order, 28), -1) / 13.5 - 1
    return Samples(np.take_along_axis(images[:2128], order, 1), points)


def _network(layers: Any, codes: Float[Array, "rows k"], points: Array) -> Float[Array, "rows m"]:
    angles = jnp.concatenate([np.pi * 2.0 ** (n - 1) * points for n in range(OCTAVES)], 2)
    x = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 2) @ layers["points"]
    x += (codes @ layers["codes"] + layers["bias"])[:, None]
    for kernel, bias in layers["rest"]:
        x = jax.nn.gelu(x) @ kernel + bias[None, None]
    return x[..., 0]


def _descend(loss: Callable[[Any, Array], Array], start: Any, rate: Any, steps: int) -> Any:
    adam = optax.scale_by_adam()

    def step(count: Array, carry: Any) -> Any:
        update, state = adam.update(jax.grad(loss)(carry[0], jax.random.key(count)), carry[1])
        size = rate * (1 + jnp.cos(jnp.pi * count / steps)) / 2
        return jax.tree.map(lambda x, change: x - size * change, carry[0], update), state

    return jax.lax.fori_loop(0, steps, step, (start, adam.init(start)))[0]


@functools.partial(jax.jit, static_argnames="k")
def _train(train: Samples, k: int) -> Any:
    """3,000 steps, each on 64 points of each of 64 rows."""
    (count, length, dim), random = train.points.shape, np.random.default_rng(0)
    kernel = lambda *shape: np.float32(random.normal(size=shape) / shape[0] ** 0.5)
    layers = {"codes": kernel(k, WIDTH), "points": kernel(2 * OCTAVES * dim, WIDTH)}
    layers["bias"] = np.zeros((1, WIDTH), "f")
    layers["rest"] = [(kernel(WIDTH, size), np.zeros(size, "f")) for size in (WIDTH, WIDTH, 1)]

    def loss(both: Any, key: Array) -> Array:
        rows = jax.random.randint(jax.random.fold_in(key, 0), (64, 1), 0, count)
        index = rows, jax.random.randint(jax.random.fold_in(key, 1), (64, 64), 0, length)
        codes = both[1][rows[:, 0]]
        gaps = _network(both[0], codes, train.points[index]) - train.values[index]
        return jnp.mean(gaps**2) + 1e-5 * jnp.mean(codes**2)

    codes = np.float32(random.normal(0, 0.01, (count, k)))
    return _descend(loss, (layers, codes), 0.01, sized(3000, 2))[0]


@jax.jit
def _encode(layers: Any, seen: Samples, penalty: float, rate: float) -> Float[Array, "rows k"]:
    def loss(codes: Array, _: Array) -> Array:
        gaps = _network(layers, codes, seen.points) - seen.values
        return jnp.sum(gaps**2) + penalty * jnp.sum(codes**2)

    return _descend(loss, jnp.zeros((len(seen.values), len(layers["codes"]))), rate, sized(300, 2))


def _race(name: str, samples: Samples, k: int, count: int) -> Iterator[Row]:
    """Train, and rebuild the last rows from `count` points each. Errors are at the other points."""
    first = -sized(128, 8)
    train = samples.part(slice(first))
    seen, rest = (samples.part(slice(first, None), own) for own in np.s_[:count, count:])
    error = lambda decoded: float(np.mean((np.float64(decoded) - rest.values) ** 2))
    options = {"points": train.points, "key": 0, "steps": sized(None, 20), "progress": False}
    scheme, seconds = timed(lambda: jc.neural_field(train.values, k, **options).scheme)
    layers, peer_seconds = timed(lambda: _train(train, k))
    job = f"Train on {len(train.values):,} {name}, with compilation"
    yield Row(job, first_call=seconds, peer="Adam", peer_time=peer_seconds)

    peer_error = lambda codes: error(_network(layers, codes, rest.points))
    settings = each(itertools.product(PENALTIES, RATES))
    best = min(settings, key=lambda setting: peer_error(_encode(layers, seen, *setting)))
    rows = race(
        f"Encode {-first} {name} from {count} points",
        lambda: jc.encode(scheme, seen.values, context=seen.points, prior=True).codes,
        {"Adam, penalty {}, rate {}".format(*best): lambda: _encode(layers, seen, *best)},
        lambda codes: error(jc.decode(scheme, codes, context=rest.points)),
        peer_error=peer_error,
    )
    if not Settings.quick:
        found = jc.posterior(scheme, seen.values, context=seen.points, key=0)
        low, high = found.interval(context=rest.points)
        share = np.mean((low <= rest.values) & (rest.values <= high))
        rows[0].note += f" {share:.0%} of the other points lie inside 90% intervals"
    yield from rows


def fields(train: np.ndarray, test: np.ndarray) -> Iterator[Row]:
    """Adam's penalty on the codes and its rate are chosen on the answers."""
    for make, k, count in each([(pictures, 24, 78), (rectangles, 8, 32)]):
        yield from _race(make.__name__, make(np.random.default_rng(0), test), k, count)


PARTS = {"fields": fields}
