"""Trellis codes on the principal axes of what the stages leave."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcode._core import kernel, norm, segment_summer, steering
from jaxcode._learning.quantizers.allocation import (
    BRANCHES,
    SYMBOL_BITS,
    first_layer_bits,
    picked,
    rates_at,
    trellis_groups,
)
from jaxcode._learning.quantizers.budget import Budget
from jaxcode._learning.quantizers.effort import Effort
from jaxcode._learning.quantizers.normal_tables import normal_table
from jaxcode._learning.quantizers.sample import NATS_PER_BIT, Sample, Spectrum
from jaxcode._learning.quantizers.stages import LEVELLED
from jaxcode.decoders._trellis import Trellis
from jaxcode.solvers._viterbi import best_strings

_MOST_LAYERS = 6  # They reach the last digit of float32.
_ROWS_PER_ENTRY = 8  # With fewer, training a table gains less than it overfits.
_PRIOR_ROWS = 8  # An entry's old value counts for so many rows.
_OVERSHOOT = 1.5  # Lloyd's rounds on a trellis creep, so each goes this far past the mean.
_WIDENING = 0.06  # For each bit past an axis's first, its entries spread farther by this share.
_ENOUGH_AXES = 0.75  # A memory of two symbols is worth the loss of the other axes.
_HEADROOM = 2  # The largest gain, over the norm of the longest row seen.


def learn_trellises(
    sample: Sample,
    bits: int,
    effort: Effort,
    random: np.random.Generator,
    report: Callable[[float], object],
    budget: Budget,
) -> tuple[list[Trellis], float, bool]:
    """Trellises for exactly these bits, their held-out error, and whether that levelled off."""
    trellises: list[Trellis] = []
    levelled = True
    error = sample.error()
    while bits:
        spectrum = sample.spectrum()
        is_last = len(trellises) == _MOST_LAYERS - 1
        layer_bits = bits if is_last else first_layer_bits(spectrum.variances, bits)
        share = budget._replace(numbers=budget.numbers * layer_bits / bits)
        trellis = _untrained(sample, spectrum, layer_bits, effort.span, random, share)
        budget = budget.less(trellis)
        if sample.training_count >= _ROWS_PER_ENTRY * trellis.tables.shape[1]:
            trellis, ended = _trained(trellis, sample, effort.table_rounds)
            levelled &= ended
        bits -= layer_bits
        # After the last, only the rows set aside are of interest.
        sample = sample if bits else sample.head(0)
        sample = sample._replace(rows=_coded(trellis, sample.rows)[1])
        trellises.append(trellis)
        report(error := sample.error())
    return trellises, error, levelled


def _untrained(
    sample: Sample,
    spectrum: Spectrum,
    bits: int,
    span: int,
    random: np.random.Generator,
    budget: Budget,
) -> Trellis:
    """Well-spread normal entries, with the variances of an ideal Gaussian code's words."""
    dtype = sample.rows.dtype
    variances = spectrum.variances
    gains = _gains(sample, spectrum, bits).astype(dtype)
    symbols = bits // SYMBOL_BITS - (len(gains) > 1)
    span, longest = _affordable(variances, symbols, min(span, symbols), budget)
    steps = symbols - span + 1
    variances = np.where(np.arange(len(variances)) < steps * longest, variances, 0)
    rates, level = rates_at(variances, symbols * SYMBOL_BITS)
    groups = trellis_groups(rates, steps, span, longest)
    steps, run = groups.shape
    base = normal_table(span, run, random)
    tables = np.stack([base[:, random.permutation(run)] for _ in range(steps)])
    tables *= random.choice([-1, 1], (steps, 1, run))
    deviations = np.sqrt(np.maximum(variances - level, 0))
    deviations *= 1 + _WIDENING * np.clip(rates - 1, 0, SYMBOL_BITS)
    deviations = picked(deviations, groups).reshape(steps, 1, run)
    # The gains carry the size, so the tables are for rows whose norm is about 1.
    tables = (tables * deviations / np.sqrt(variances[rates > 0].sum() or 1)).astype(dtype)
    return Trellis(tables, picked(spectrum.axes.T, groups), gains, BRANCHES)  # type: ignore[arg-type]


def _affordable(
    variances: Float[np.ndarray, " d"], symbols: int, span: int, budget: Budget
) -> tuple[int, float]:
    """The longest memory that fits, and the most axes for a step. An axis is worth more."""
    rates, _ = rates_at(variances, symbols * SYMBOL_BITS)
    for memory in range(span, min(span, 2) - 1, -1):
        if trellis_groups(rates, symbols - memory + 1, memory).size <= budget.axes(memory):
            return memory, np.inf
    plain = max(1, budget.axes(1) // symbols)
    short = budget.axes(2) // (symbols - 1) if span > 1 else 0
    needed = min(plain, np.count_nonzero(rates) / symbols)
    return (2, short) if short >= max(1, _ENOUGH_AXES * needed) else (1, plain)


def _gains(sample: Sample, spectrum: Spectrum, bits: int) -> Float[np.ndarray, " levels"]:
    """The rows' typical norm; or a level for each value of a symbol, if their norms vary enough."""
    rates, level = rates_at(spectrum.variances, bits)
    variances = spectrum.variances[rates > 0]
    total = variances.sum()
    if not total:
        return np.zeros(1)
    norms = np.asarray(_norms(sample.rows, spectrum.axes * (rates > 0)), float)[sample.real > 0]
    # A normal law's norms vary too, and the trellis follows that much by itself.
    excess = 1 - norms.mean() ** 2 / (np.mean(norms**2) or 1) - np.sum((variances / total) ** 2) / 2
    price = 2 * SYMBOL_BITS * NATS_PER_BIT * level  # What one symbol less adds to the error.
    if bits < 4 * SYMBOL_BITS or not norms.any() or excess * np.sum(variances - level) <= price:
        return np.sqrt([total])
    logs = np.log(norms[norms > 0])
    usual = np.quantile(logs, (np.arange(BRANCHES) + 0.5) / BRANCHES)
    even = np.linspace(usual[0], logs.max() + np.log(_HEADROOM), BRANCHES)
    # The levels follow the bulk of the rows at the low end, and pass the longest at the high end.
    return np.exp(usual + np.linspace(0, 1, BRANCHES) * (even - usual))


def _trained(trellis: Trellis, sample: Sample, rounds: int) -> tuple[Trellis, bool]:
    """Lloyd's rounds, for as long as the rows set aside gain, and whether that came to an end."""
    best, least = trellis, np.inf
    for _ in range(rounds + 1):
        indices, residuals = _coded(trellis, sample.rows)
        error = sample._replace(rows=residuals).error()
        if error >= (1 - LEVELLED) * least:
            return trellis if error < least else best, True
        best, least = trellis, error
        trellis = _recentred(trellis, indices, residuals, sample.trained)
    return best, False


@kernel
def _norms(rows: Float[Array, "rows d"], axes: Float[Array, "d d"]) -> Float[Array, " rows"]:
    with steering():
        return norm(rows @ axes)


@kernel
def _coded(
    trellis: Trellis, rows: Float[Array, "rows d"]
) -> tuple[Int[Array, "rows factors"], Float[Array, "rows d"]]:
    indices = best_strings(trellis, rows @ trellis.axes.T)
    return indices, rows - jax.vmap(trellis)(indices)


@kernel
def _recentred(
    trellis: Trellis,
    indices: Int[Array, "rows factors"],
    residuals: Float[Array, "rows d"],
    weights: Float[Array, " rows"],
) -> Trellis:
    steps, entries, run = trellis.tables.shape
    gains = trellis.gains[indices[:, -1] * (len(trellis.gains) > 1)]
    pulls = (residuals @ trellis.axes.T * (weights * gains)[:, None]).reshape(-1, steps, run)
    masses = weights * gains**2
    prior = _PRIOR_ROWS * jnp.median(trellis.gains) ** 2 + jnp.finfo(gains.dtype).tiny

    def move(step: tuple[Array, Array]) -> Float[Array, "entries run"]:
        summed = segment_summer(step[0], entries)
        return summed(step[1]) / (summed(masses) + prior)[:, None]

    moves = jax.lax.map(move, (jax.vmap(trellis.registers)(indices).T, pulls.swapaxes(0, 1)))
    return trellis.replace(tables=trellis.tables + _OVERSHOOT * moves)
