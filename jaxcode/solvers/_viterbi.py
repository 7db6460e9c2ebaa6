"""Viterbi's algorithm: the string of a trellis whose entries are nearest to a row."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import argmin, divide, norm, profile
from jaxcode._rows import in_blocks_of
from jaxcode.decoders._trellis import Trellis

_MOST_ROWS = 256  # On a CPU, a block's scores should stay in cache however small the tables are.


def best_strings(trellis: Trellis, points: Float[Array, "rows steps*run"]) -> Int[Array, "rows n"]:
    """Indices for coordinates along the trellis's axes. With one gain, they are the best.

    With several, the gain is guessed from the norm, and chosen again once the symbols are known.
    """
    gains = trellis.gains
    if len(gains) == 1:
        return _best_symbols(trellis, divide(points, gains[0]))
    guess = gains[_nearest_gain(gains, norm(points))]
    symbols = _best_symbols(trellis, divide(points, guess[:, None]))
    shapes = jax.vmap(trellis.coordinates)(symbols)
    ideal = divide(jnp.sum(shapes * points, 1), jnp.sum(shapes**2, 1))
    return jnp.concatenate([symbols, _nearest_gain(gains, ideal)[:, None]], 1)


def _nearest_gain(gains: Float[Array, " levels"], wanted: Float[Array, " rows"]) -> Array:
    return jnp.argmin(abs(wanted[:, None] - gains[None]), 1).astype(jnp.int32)


def _best_symbols(trellis: Trellis, points: Float[Array, "rows steps*run"]) -> Array:
    steps, entries, run = trellis.tables.shape
    # With a 1 after each run of coordinates, one product gives |entry|^2 / 2 - <entry, point>.
    weights = jnp.concatenate([-trellis.tables, jnp.sum(trellis.tables**2, 2)[..., None] / 2], 2)
    runs = jnp.pad(points.reshape(-1, steps, run), [(0, 0), (0, 0), (0, 1)], constant_values=1)
    most = max(16, profile().chunk_numbers // max(2 * entries, 2**20 // _MOST_ROWS))
    most = profile().fitting(entries + steps * entries // trellis.branches, most)
    if trellis.span == 1:
        return in_blocks_of(functools.partial(_nearest_entries, weights), runs, most)
    return in_blocks_of(functools.partial(_viterbi, weights, trellis), runs, most)


def _nearest_entries(
    weights: Float[Array, "steps entries run+1"], runs: Float[Array, "rows steps run+1"]
) -> Int[Array, "rows steps"]:
    """With no memory, each step is a search of its own."""
    return lax.map(lambda pair: argmin(pair[1] @ pair[0].T), (weights, runs.swapaxes(0, 1))).T


def _viterbi(
    weights: Float[Array, "steps entries run+1"],
    trellis: Trellis,
    runs: Float[Array, "rows steps run+1"],
) -> Int[Array, "rows symbols"]:
    """A state is the register less its oldest symbol. Any state may come first.

    The forward pass keeps only each state's least cost, with rows on the last axis, so it is all
    products and minima. The way back works out again which branch led to the one state it needs.
    """
    branches = trellis.branches
    states = weights.shape[1] // branches
    count = len(runs)
    columns = runs.transpose(1, 2, 0)

    def forward(costs: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        table, column = step
        scores = (table @ column).reshape(branches, -1, branches, count)
        before = costs.reshape(branches, -1, 1, count)
        totals = (scores[oldest] + before[oldest] for oldest in range(branches))
        return functools.reduce(jnp.minimum, totals).reshape(states, count), costs

    def back(state: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        table, column, costs = step
        registers = states * jnp.arange(branches, dtype=jnp.int32)[None] + state[:, None]
        scores = jnp.sum(table[registers] * column.T[:, None], 2)
        scores += costs[registers // branches, jnp.arange(count)[:, None]]
        oldest = jnp.argmin(scores, 1).astype(jnp.int32)
        return (oldest * states + state) // branches, oldest

    last, costs = lax.scan(forward, jnp.zeros((states, count), runs.dtype), (weights, columns))
    end = argmin(last.T)
    _, symbols = lax.scan(back, end, (weights, columns, costs), reverse=True)
    unread = [end // branches**age % branches for age in reversed(range(trellis.span - 1))]
    return jnp.concatenate([symbols.T, jnp.stack(unread, 1)], 1)
