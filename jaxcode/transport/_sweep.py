"""One pass over all pairs, a tile at a time: it proves a lower bound and finds useful pairs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import choose, profile
from jaxcode.transport._problem import Cloud, power, product_rounding, scramble, uniform

FAR = 1e30  # It stands for infinity. Unlike that, it keeps differences finite.
GROUPS = 16  # The partners that one sweep finds for each point.


class Partners(NamedTuple):
    """For each point of a cloud, some points of the other."""

    indices: Int[Array, "slots n"]
    squares: Float[Array, "slots n"]  # Lower bounds on squared distances; FAR in an empty slot.

    @classmethod
    def empty(cls, slots: int, masses: Float[Array, " n"]) -> "Partners":
        shape = slots, len(masses)
        return cls(jnp.zeros(shape, jnp.int32), jnp.full(shape, FAR, masses.dtype))


class _Side(NamedTuple):
    """A shuffled cloud, padded and cut into tiles."""

    indices: Int[Array, "tiles size"]
    points: Float[Array, "tiles size d"]
    squares: Float[Array, "tiles size"]
    masses: Float[Array, "tiles size"]
    potential: Float[Array, "tiles size"]  # -FAR for padding and for points with no mass.


class _Found(NamedTuple):
    """What the tiles so far have shown of a tile's points."""

    least: Float[Array, " size"]
    scores: Float[Array, "groups size"]
    partners: Partners

    @classmethod
    def nothing(cls, side: _Side, groups: int) -> "_Found":
        nobody = Partners.empty(groups, side.masses)
        return cls(nobody.squares[0], nobody.squares / 2, nobody)

    def joined(self, other: "_Found") -> "_Found":
        scores, partners = choose(
            other.scores < self.scores, (other.scores, other.partners), (self.scores, self.partners)
        )
        return _Found(jnp.minimum(self.least, other.least), scores, partners)


def sweep(
    x: Cloud,
    y: Cloud,
    f: Float[Array, " n"],
    g: Float[Array, " m"],
    p: int,
    noise: Array,
    seed: Array,
) -> tuple[tuple[Array, Array], tuple[Partners, Partners]]:
    """Potentials under f and g whose sum never exceeds the cost, and each point's best partners.

    Where f + g is too high for a pair, the potential of its lighter point is lowered.

    Ranking a row is far slower than finding its least entry. So the other cloud is dealt into
    groups at random, and the best of each group is taken. Gumbel noise makes that a draw from
    the entropic plan at epsilon = `noise`, so points with tied costs choose different partners.
    """
    rows, row_places = _deal(x, f, 2 * seed)
    columns, column_places = _deal(y, g, 2 * seed + 1)
    height = rows.indices.shape[1]
    width = columns.indices.shape[1]
    deep, wide = min(GROUPS, height), min(GROUPS, width)
    integer = jnp.int64 if f.dtype == jnp.float64 else jnp.int32
    # A score's last bits are replaced by its place in both groups, so a minimum says where it is.
    shift = (width // wide - 1).bit_length()
    bits = shift + (height // deep - 1).bit_length()
    tags = (jnp.arange(height)[:, None] // deep << shift) + jnp.arange(width)[None] // wide
    jitter = noise * jnp.log(-jnp.log(uniform(height * width, seed, f))).reshape(height, width)

    def squares(own: Array, other: Array, products: Array) -> Array:
        return jnp.maximum(own + other - 2 * products, 0)

    def visit(
        row: _Side, by_row: _Found, column: _Side, by_column: _Found
    ) -> tuple[_Found, _Found]:
        products = row.points @ column.points.T
        costs = power(squares(row.squares[:, None], column.squares[None], products), p)
        less_g, less_f = costs - column.potential[None], costs - row.potential[:, None]
        bonus = [noise * jnp.log(jnp.maximum(side.masses, 1e-30)) for side in (row, column)]
        odds = jitter - jnp.minimum(bonus[0][:, None], bonus[1][None])
        raw = lax.bitcast_convert_type(less_g - row.potential[:, None] + odds, integer)
        scores = lax.bitcast_convert_type(raw >> bits << bits | tags.astype(integer), f.dtype)
        lighter = row.masses[:, None] <= column.masses[None]

        best = jnp.min(scores.reshape(height, -1, wide), 1).T
        j = _tag(best, integer, 0, shift) * wide + jnp.arange(wide)[:, None]
        near = squares(row.squares[None], column.squares[j], products[jnp.arange(height)[None], j])
        least = jnp.min(jnp.where(lighter, less_g, FAR), 1)
        by_row = by_row.joined(_Found(least, best, Partners(column.indices[j], near)))

        best = jnp.min(scores.reshape(-1, deep, width), 0)
        i = _tag(best, integer, shift, bits) * deep + jnp.arange(deep)[:, None]
        near = squares(row.squares[i], column.squares[None], products[i, jnp.arange(width)[None]])
        least = jnp.min(jnp.where(lighter, FAR, less_f), 0)
        return by_row, by_column.joined(_Found(least, best, Partners(row.indices[i], near)))

    def band(by_columns: _Found, row: _Side) -> tuple[_Found, _Found]:
        def visit_or_skip(by_row: _Found, other: tuple[_Side, _Found]) -> tuple[_Found, _Found]:
            column, by_column = other
            has_mass = jnp.minimum(row.potential.max(), column.potential.max()) > -FAR
            return lax.cond(
                has_mass, lambda: visit(row, by_row, column, by_column), lambda: (by_row, by_column)
            )

        first = _Found.nothing(row, wide)
        by_row, by_columns = lax.scan(visit_or_skip, first, (columns, by_columns))
        return by_columns, by_row

    start = jax.vmap(lambda column: _Found.nothing(column, deep))(columns)
    by_columns, by_rows = lax.scan(band, start, rows)
    f = jnp.minimum(f, by_rows.least.ravel()[row_places])
    g = jnp.minimum(g, by_columns.least.ravel()[column_places])
    return (f, g), (_collect(by_rows, row_places), _collect(by_columns, column_places))


def _collect(tiles: _Found, places: Int[Array, " n"]) -> Partners:
    """The partners that were found in all tiles, in the cloud's own order."""
    return jax.tree.map(
        lambda own: own.swapaxes(0, 1).reshape(own.shape[1], -1)[:, places], tiles.partners
    )


def _deal(
    cloud: Cloud, potential: Float[Array, " n"], seed: Array
) -> tuple[_Side, Int[Array, " n"]]:
    """The cloud in tiles, and the place of each of its points there."""
    count = len(potential)
    tiles = math.ceil(count / profile().tile_points)
    groups = min(GROUPS, count)
    size = math.ceil(count / tiles / groups) * groups
    everyone = jnp.arange(tiles * size, dtype=jnp.int32)
    # Points with no mass come last, so that their tiles can be skipped.
    is_empty = jnp.pad(cloud.masses == 0, (0, len(everyone) - count), constant_values=True)
    keys = scramble(everyone, seed) >> 1 | is_empty.astype(jnp.uint32) << 31
    order = lax.sort_key_val(keys, everyone)[1]
    indices = jnp.minimum(order, count - 1)
    real = (order < count) & (cloud.masses[indices] > 0)
    squares = cloud.squares[indices] * (1 - product_rounding(cloud.points))
    potential = jnp.where(real, potential[indices], -FAR)
    side = _Side(indices, cloud.points[indices], squares, cloud.masses[indices], potential)
    places = jnp.zeros_like(order).at[order].set(everyone)[:count]
    return jax.tree.map(lambda a: a.reshape(tiles, size, *a.shape[1:]), side), places


def _tag(scores: Array, integer: type, low: int, high: int) -> Array:
    """The number that the scores hold in their bits from `low` up to `high`."""
    return ((lax.bitcast_convert_type(scores, integer) & (2**high - 1)) >> low).astype(jnp.int32)
