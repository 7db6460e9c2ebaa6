"""A network that corrects a quantizer's sums, trained on the codes that its own search finds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import kernel, magnitude, squared_error, steering
from jaxcode._encoding import encode, kept_codes
from jaxcode._learning.quantizers.allocation import rates_at
from jaxcode._learning.quantizers.budget import Budget
from jaxcode._learning.quantizers.effort import Effort
from jaxcode._learning.quantizers.sample import Frame, Sample, held_count
from jaxcode._learning.quantizers.stages import LEVELLED
from jaxcode._rows import map_rows
from jaxcode._scheme import Scheme, quantizer_of
from jaxcode.decoders import MLP, Quantizer
from jaxcode.decoders._quantizer import clipped, corrected, table_sum

_MOST_FEATURES = 128
_HIDDEN_PER_FEATURE = 4
_LEAST_HIDDEN = 64
_BATCH = 256
_BURST = 50  # The steps of one kernel.
_MOST_PASSES = 40  # Over the same codes.
_LEARNING_RATE = 1e-4  # Times the root of the steps, since a short run has no time to settle,
_HIGHEST_RATE = 4e-3  # but at most this.
# The share of that rate, at each percentage of the steps.
_SCHEDULE = optax.warmup_cosine_decay_schedule(0, 1, warmup_steps=5, decay_steps=100)
_PILOT_ROWS = 2**13
_PILOT_STEPS = 200
_WORTHWHILE = 0.02  # A network is kept, and trained past its pilot, only if it gains this share.
_RESTING = 0.01  # The share of the rows that must lie at a column's end for it to be a limit.
_ADAM = optax.scale_by_adam(b2=0.99)


class _Coded(NamedTuple):
    """Rows, and the table sums of their codes. The rows set aside come first."""

    rows: Float[np.ndarray, "rows d"]
    sums: Float[np.ndarray, "rows d"]


def with_network(
    scheme: Scheme,
    rows: Float[np.ndarray, "count d"],
    frame: Frame,
    sample: Sample,
    effort: Effort,
    random: np.random.Generator,
    report: Callable[[float], object],
    *,
    insist: bool,
    budget: Budget,
) -> tuple[Scheme, bool] | None:
    """The corrected scheme, and whether its error levelled off; or None if a pilot gains little.

    Args:
        rows: the sample's, in their own units.
        insist: whether to skip the pilot, and to pass the budget if need be.
    """
    aside = held_count(len(rows))
    coded = _coded(scheme, rows if insist else rows[: aside + _PILOT_ROWS])
    first = _untrained(scheme, coded, frame, sample, random)
    if not insist and budget.less(first.decoder).numbers < 0:
        return None
    plain = _held_error(scheme, coded, aside)
    if not insist:
        _, error = _train(first, coded, aside, _PILOT_STEPS, random)
        if not error < (1 - _WORTHWHILE) * plain:
            return None
        coded = coded if len(coded.rows) == len(rows) else _coded(scheme, rows)
    best, least = _train(first, coded, aside, effort.network_steps // 2, random)
    report(least)
    # The search now sees the network, so the codes change, and the network follows them.
    coded = _coded(best, rows)
    before = _held_error(best, coded, aside)
    best, least = _train(best, coded, aside, effort.network_steps // 2, random)
    report(least)
    return best, least >= (1 - LEVELLED) * before


def network_numbers(sample: Sample, bits: int, width: int) -> int:
    """At most how many numbers a network adds: its features, layers, scale, shift and limits."""
    k, hidden = _widths(rates_at(sample.spectrum().variances, bits)[0])
    return width * k + (k + 1) * hidden + (hidden + 1) * width + 4 * width


def _widths(rates: Float[np.ndarray, " d"]) -> tuple[int, int]:
    k = int(np.clip(np.count_nonzero(rates), 1, _MOST_FEATURES))
    return k, max(_LEAST_HIDDEN, _HIDDEN_PER_FEATURE * k)


def _coded(scheme: Scheme, rows: Float[np.ndarray, "rows d"]) -> _Coded:
    indices = kept_codes(encode(scheme, rows))
    sums: Any = map_rows(_sums_chunk, scheme.decoder, [indices], np.int32, scheme.width)
    return _Coded(rows, sums)


def _untrained(
    scheme: Scheme, coded: _Coded, frame: Frame, sample: Sample, random: np.random.Generator
) -> Scheme:
    """A network that adds nothing yet. It sees the k axes that water-filling gives any bits."""
    decoder = quantizer_of(scheme)
    dtype = coded.rows.dtype
    spectrum = sample.spectrum()
    rates, level = rates_at(spectrum.variances, math.log2(math.prod(decoder.sizes)))
    k, hidden_units = _widths(rates)
    # Whitening halfway trains fastest: the weak axes are heard, and their noise is not blown up.
    deviations = np.sqrt(np.maximum(spectrum.variances[:k], level))
    factors = 1 / (frame.unit * np.sqrt(deviations * deviations.mean()))
    features = (frame.directions(spectrum.axes.T[:k]).T * factors).astype(dtype)
    widths = k, hidden_units, scheme.width
    network = MLP(widths, key=int(random.integers(2**31)), activation="gelu")
    hidden, last = jax.tree.map(lambda leaf: np.asarray(leaf, dtype), network.layers)
    misses = (coded.rows - np.asarray(decoder.mean) - np.asarray(coded.sums)) / frame.unit
    scale = np.full(scheme.width, frame.unit * np.sqrt(np.mean(misses**2)), dtype)
    layers = hidden, jax.tree.map(np.zeros_like, last)
    network = jax.device_put(network.replace(layers=layers, scale=scale))
    limits = _limits(coded.rows)
    return scheme.replace(
        decoder=decoder.replace(features=features, network=network, limits=limits)
    )


def _limits(rows: Float[np.ndarray, "rows d"]) -> Float[np.ndarray, "2 d"] | None:
    """Each column's ends where many rows rest on them, as pixels and counts do at 0."""
    ends = np.stack([rows.min(0), rows.max(0)])
    resting = np.stack([np.count_nonzero(rows == end, axis=0) for end in ends])
    firm = resting >= max(2, _RESTING * len(rows))
    largest = np.finfo(rows.dtype).max
    return np.where(firm, ends, np.array([[-largest], [largest]])) if firm.any() else None


def _train(
    scheme: Scheme, coded: _Coded, aside: int, steps: int, random: np.random.Generator
) -> tuple[Scheme, float]:
    """Adam with a cosine schedule. Gives the scheme that did best on the rows set aside."""
    count = len(coded.rows)
    bursts = -(-min(steps, _MOST_PASSES * count // _BATCH + 1) // _BURST)
    percentages = 100 * (np.arange(bursts * _BURST) + 0.5) / (bursts * _BURST)
    peak = min(_LEARNING_RATE * math.sqrt(len(percentages)), _HIGHEST_RATE)
    best, least = scheme, _held_error(scheme, coded, aside)
    moments = _fresh_moments(quantizer_of(scheme).network)
    on_device = jax.device_put(coded)
    for burst, progress in enumerate(percentages.reshape(bursts, _BURST).astype(coded.rows.dtype)):
        batches = random.integers(aside, count, (_BURST, _BATCH), np.int32)
        network, moments = _burst(scheme, moments, on_device, batches, progress, peak)
        scheme = scheme.replace(decoder=scheme.decoder.replace(network=network))
        is_checked = (bursts - 1 - burst) % -(-bursts // 8) == 0
        if is_checked and (error := _held_error(scheme, coded, aside)) < least:
            best, least = scheme, error
    return best, least


def _held_error(scheme: Scheme, coded: _Coded, aside: int) -> float:
    return float(_mean_error(scheme, _Coded(*(part[: aside or None] for part in coded))))


def _outputs(scheme: Scheme, sums: Float[Array, "rows d"]) -> tuple[Array, Array]:
    """The decoder's rows, before and after they are clipped and projected onto the domain."""
    rows = jax.vmap(corrected, (None, 0))(quantizer_of(scheme), sums)
    within = jax.vmap(clipped, (None, 0))(quantizer_of(scheme), rows)
    return rows, within if scheme.domain is None else scheme.domain.project(within)


@kernel
def _sums_chunk(decoder: Quantizer, count: Array, indices: Int[Array, "rows factors"]) -> Array:
    return jax.vmap(table_sum, (None, 0))(decoder, indices)


@kernel
def _mean_error(scheme: Scheme, coded: _Coded) -> Float[Array, ""]:
    return squared_error(_outputs(scheme, jnp.asarray(coded.sums))[1] - coded.rows).mean()


@kernel
def _fresh_moments(network: MLP) -> optax.OptState:
    return _ADAM.init(network.layers)


@kernel
def _burst(
    scheme: Scheme,
    moments: optax.OptState,
    coded: _Coded,
    batches: Int[Array, "steps batch"],
    percentages: Float[Array, " steps"],
    peak: Float[Array, ""],
) -> tuple[MLP, optax.OptState]:
    decoder = quantizer_of(scheme)
    network = decoder.network
    assert network is not None and network.scale is not None
    unit = magnitude(network.scale)

    def surrogate(layers: optax.Params, batch: Array) -> Float[Array, ""]:
        """Its gradient is the error's, passed straight through the clipping and the projection."""
        trial = scheme.replace(decoder=decoder.replace(network=network.with_weights(layers)))
        rows, projected = _outputs(trial, coded.sums[batch])
        return jnp.mean(lax.stop_gradient(projected - coded.rows[batch]) / unit * (rows / unit))

    def step(state: tuple[optax.Params, optax.OptState], inputs: tuple[Array, Array]) -> tuple:
        layers, moments = state
        batch, rate = inputs
        moves, moments = _ADAM.update(jax.grad(surrogate)(layers, batch), moments)
        return (jax.tree.map(lambda x, move: x - rate * move, layers, moves), moments), None

    rates = peak * _SCHEDULE(percentages)
    with steering():
        (layers, moments), _ = lax.scan(step, (network.layers, moments), (batches, rates))
    return network.with_weights(layers), moments
