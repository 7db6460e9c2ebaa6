"""Lloyd's rounds for centres that must serve new rows.

A quantizer has many centres with few rows each, and plain means would fit those rows' noise.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import argmin, divide, segment_summer, steering
from jaxcode._rows import in_blocks

_FAR = 4  # A lone row keeps its centre if its square is so many times the mean.
_PARTING = 0.05  # How far a moved centre goes from the one that it splits, towards a spare row.


def first_centres(
    rows: Float[Array, "rows d"],
    weights: Float[Array, " rows"],
    gumbel: Float[Array, " rows"],
    size: int,
    dimensions: Float[Array, ""] | float,
) -> Float[Array, "size d"]:
    """Drawn rows, shrunk to the size of an ideal code's words for a law of so many dimensions.

    At their full size, in many dimensions, each would keep little but its own row. Half of the odds
    go by a row's square, so that a heavy tail gets its share.
    """
    squares = jnp.sum(rows**2, 1)
    odds = weights * (1 + divide(squares, weights @ squares / weights.sum()))
    _, drawn = lax.top_k(jnp.log(odds) + gumbel, size)
    drawn = drawn[jnp.arange(size) % jnp.count_nonzero(weights)]
    return rows[drawn] * jnp.sqrt(1 - size ** (-2 / dimensions))


def nearest_centres(centres: Float[Array, "size d"], rows: Float[Array, "rows d"]) -> Array:
    """Each row's, to rounding."""
    halves = jnp.sum(centres**2, 1)[None] / 2
    with steering():
        return in_blocks(lambda own: argmin(halves - own @ centres.T), rows, 4 * len(centres))


def shrunk_means(
    sums: Float[Array, "size d"], counts: Float[Array, " size"], total: Float[Array, ""]
) -> Float[Array, "size d"]:
    """The empirical Bayes estimate of each cluster's mean. `total` is the rows' sum of squares.

    The prior counts for as many rows as the ratio of the scatter within clusters to that between.
    """
    between = jnp.sum(divide(jnp.sum(sums**2, 1), counts))
    prior = divide(jnp.maximum(total - between, 0), between)
    return divide(sums, counts[:, None] + prior)


def lloyd(
    centres: Float[Array, "size d"],
    rows: Float[Array, "rows d"],
    weights: Float[Array, " rows"],
    spares: Float[Array, "size d"],
    rounds: Int[Array, ""],
) -> tuple[Float[Array, "size d"], Int[Array, " rows"]]:
    """The centres after so many rounds, and the labels that they are the means of.

    Until the last round, a centre with under two rows moves to split one of the worst clusters.
    """
    size = len(centres)
    squares = weights * jnp.sum(rows**2, 1)
    typical = squares.sum() / weights.sum()

    def one_round(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        labels = nearest_centres(state[0], rows)
        summed = segment_summer(jnp.where(weights > 0, labels, size), size + 1)
        sums, counts, totals = (summed(own)[:size] for own in (rows, weights, squares))
        means = shrunk_means(sums, counts, squares.sum())
        scatter = totals - divide(jnp.sum(sums**2, 1), counts)
        idle = (counts < 2) & (totals <= _FAR * typical) & (number < rounds - 1)
        # With few rows, lone ones are all that there is to split.
        idle &= (counts == 0) | (weights.sum() >= 2 * size)
        worst = jnp.argsort(-scatter)[jnp.maximum(jnp.cumsum(idle) - 1, 0)]
        parted = means[worst] + _PARTING * (jnp.roll(spares, number, 0) - means[worst])
        return jnp.where(idle[:, None], parted, means), labels

    return lax.fori_loop(0, rounds, one_round, (centres, jnp.zeros(len(rows), jnp.int32)))
