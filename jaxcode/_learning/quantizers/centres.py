"""A quantizer's centres: their start, and a fixed number of Lloyd's rounds within a kernel."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import argmin, divide, steering
from jaxcode._learning.alternating.lloyd import Centres, Lloyd
from jaxcode._rows import TrainingBatch, in_blocks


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
        return in_blocks(lambda block: argmin(halves - block @ centres.T), rows, 4 * len(centres))


def after_lloyd(
    centres: Float[Array, "size d"],
    rows: Float[Array, "rows d"],
    weights: Float[Array, " rows"],
    normals: Float[Array, "size d"],
    rounds: Int[Array, ""],
    least_half: int = 0,
) -> Float[Array, "size d"]:
    """The centres after so many rounds. Each cluster is first cut across its one of `normals`."""
    lloyd = Lloyd(shrunk=True, least_half=least_half)

    def one_round(_: Array, state: Centres) -> Centres:
        batch = TrainingBatch(rows, weights, None, nearest_centres(state.lead, rows))
        following: Centres = lloyd.update(state, lloyd.statistics(state, batch))
        return following

    held, at_rest = jnp.zeros(len(centres), bool), jnp.zeros((), rows.dtype)
    first = Centres(centres, held, normals, centres, at_rest, jnp.int32(len(centres)))
    last: Centres = lax.fori_loop(0, rounds, one_round, first)
    return last.atoms
