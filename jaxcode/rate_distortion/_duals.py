"""Lower bounds on F(beta), the least information + beta distortion, with points anywhere.

For any prices a, let phi(y) = sum_i p_i exp(a_i - beta |z_i - y|^2). By the Donsker-Varadhan
inequality, F(beta) >= sum_i p_i a_i - log sup phi. Each gives D(R) >= (F(beta) - R) / beta.
These functions run in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import kernel
from jaxcode.rate_distortion._particles import Source, squared_distances

BATCH = 512  # Cells measured at a time.
PART = 1024  # The most rows that `on_the_rows` compares with each other.
_MOST_CELLS = 2**16  # Each costs a pass over the rows. Stopping sooner only loosens the bound.


def highest_peak(
    source: Source, prices: Float[Array, "blocks size"], beta: float, slack: float
) -> tuple[float, Float[np.ndarray, "peaks d"]]:
    """A bound on log sup phi, by branch and bound, and places where it is high, the highest first.

    phi is greatest at some y in the rows' hull, where its gradient is 0. Since log phi + beta |.|^2
    is convex, log phi(y) <= log phi(c) + beta |c - y|^2 for every c. So a cell whose centre is too
    low cannot hold y. The others are halved until they are within `slack` of the best centre, or
    until `_MOST_CELLS` centres have been tried.
    """
    rows = np.asarray(source.rows)[np.asarray(source.shares) > 0]
    centres = (rows.max(0) + rows.min(0))[None] / 2
    half = np.ptp(rows, axis=0) / 2
    best = bound = -np.inf
    places = centres[:0]
    scores = np.zeros(0)
    while True:
        padded = np.resize(centres, (-(-len(centres) // BATCH), BATCH, len(half)))
        heights = np.concatenate([_heights(source, prices, beta, batch) for batch in padded])
        heights = heights[: len(centres)]
        places, scores = np.concatenate([places, centres]), np.concatenate([scores, heights])
        best = max(best, heights.max())
        ceilings = heights + beta * (half @ half)
        open_cells = ceilings > best + slack
        open_cells &= len(scores) + 2 * open_cells.sum() <= _MOST_CELLS
        bound = ceilings[~open_cells].max(initial=bound)
        if not open_cells.any():
            order = np.argsort(-scores)[: 8 * BATCH]
            return float(bound), places[order[scores[order] > slack]]
        axis = np.argmax(half)
        half[axis] /= 2
        shift = np.eye(len(half))[axis] * half[axis]
        centres = np.concatenate([centres[open_cells] - shift, centres[open_cells] + shift])


@kernel
def _heights(source: Source, prices: Array, beta: Array, places: Float[Array, "m d"]) -> Array:
    def block(part: tuple[Source, Array]) -> Array:
        (rows, shares), own = part
        logs = (jnp.log(shares) + own)[None] - beta * squared_distances(places, rows)
        return jax.nn.logsumexp(logs, 1)

    return jax.nn.logsumexp(lax.map(block, (source, prices)), 0)


def on_the_rows(
    rows: Float[np.ndarray, "n d"],
    shares: Float[np.ndarray, " n"],
    beta: float,
    rate: float,
    random: np.random.Generator,
) -> float:
    """A lower bound on D(rate) in any dimension, from channels that only give the rows themselves.

    Drawing a second row from the law of rows given a reproduction adds no information, and at most
    doubles the distortion. So F(beta) is at least such channels' own F at beta / 2, for which the
    supremum is over the rows alone. F is concave in the source, so it is also at least its mean
    over parts of the rows, and the work grows only with their number.
    """
    parts = np.array_split(random.permutation(len(rows)), -(-len(rows) // PART))

    def value(part: np.ndarray, beta: float) -> float:
        own = np.pad(shares[part], (0, len(parts[0]) - len(part))) / shares[part].sum()
        return float(_restricted(rows[np.resize(part, len(own))], own, beta / 2))

    slopes = beta * 2.0 ** np.arange(-1.5, 2.6, 0.5)
    beta = max(slopes, key=lambda slope: (value(parts[0], slope) - rate) / slope)
    return (sum(shares[part].sum() * value(part, beta) for part in parts) - rate) / beta


@kernel
def _restricted(rows: Float[Array, "n d"], shares: Float[Array, " n"], beta: Array) -> Array:
    weights = jnp.exp(-beta * squared_distances(rows, rows)) + 1e-30  # More only lowers the bound.
    rough, law = weights.astype(jnp.float32), shares.astype(jnp.float32)

    # Any positive marginal gives a bound, so these Blahut-Arimoto steps may be rough and long.
    def step(_: int, marginal: Array) -> Array:
        gains = rough @ (law / (rough @ marginal))
        marginal = marginal * gains * jnp.sqrt(jnp.clip(gains, 0.5, 2))
        return jnp.maximum(marginal / jnp.sum(marginal), 1e-8)

    sums = weights @ lax.fori_loop(0, 150, step, law + 1e-8).astype(rows.dtype)
    return -shares @ jnp.log(sums) - jnp.log(jnp.max(weights @ (shares / sums)))
