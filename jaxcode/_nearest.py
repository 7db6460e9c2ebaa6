"""Nearest-point search by matrix products, exact in spite of their cancellation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcode._core import (
    Mask,
    argmin,
    entries,
    epsilon,
    finite_rows,
    magnitude,
    masked,
    namespace,
    norm,
    profile,
    where,
    while_loop,
)
from jaxcode._rows import in_blocks

_FEWEST_POINTS = 16  # Past 64, padding adds at most a quarter.
_WIDEST_PADDED = 2**14  # Going over the padding of wider points takes longer than compiling.
_SHORT = 64
_TRIMS = 4  # The most times that far points are left out of the centre.


class Table(NamedTuple):
    """Points prepared for search. Repeats, and points that are not finite, are never found."""

    points: Float[Array, "m d"]
    mean: Float[Array, " d"]
    centre: Float[Array, " d"]  # The mean, unless far points drew that away from the others.
    unit: Float[Array, ""]
    columns: Float[Array, "d m"]  # The points, centred and in units of `unit`.
    half_squares: Float[Array, " m"]


def padded_count(count: int, width: int) -> int:
    """A number of points that nearby counts share, and with it their kernels."""
    step = max(_FEWEST_POINTS, 2 ** (count.bit_length() - 3))
    return -(-count // step) * step if width <= _WIDEST_PADDED else count


def with_repeats(points: Shaped[np.ndarray, "m d"]) -> Shaped[np.ndarray, "padded d"]:
    """The points, and then the last again until their number is a `padded_count`."""
    return points[np.minimum(np.arange(padded_count(*points.shape)), len(points) - 1)]


def tabulate(points: Float[Array, "m d"]) -> Table:
    """Centre and scale the points, so that neither an offset nor a unit costs digits.

    NumPy's points stay on the host.
    """
    xp = namespace(points)
    points = points if xp is np else lax.stop_gradient(points)
    finite = xp.isfinite(xp.sum(points * 0, 1, keepdims=True))
    mean = _mean(points, finite)
    centre = _trimmed(points, finite, mean)
    centred = xp.where(finite, points - centre[None], 0)
    unit = magnitude(centred)
    scaled = centred / unit
    half_squares = xp.where(finite[:, 0] & ~_repeats(points), xp.sum(scaled**2, 1) / 2, xp.inf)
    return Table(points, mean, centre, unit, scaled.T, half_squares)


def unit_of(points: Float[Array, "m d"]) -> Float[Array, ""]:
    """The size of the finite points about their mean, as `magnitude` has it."""
    finite = finite_rows(points)[:, None]
    return magnitude(where(finite, points - _mean(points, finite)[None], 0))


def _mean(points: Float[Array, "m d"], which: Bool[Array, "m 1"]) -> Float[Array, " d"]:
    xp = namespace(points)
    return xp.sum(xp.where(which, points / xp.sum(which, dtype=points.dtype), 0), 0)


def _trimmed(
    points: Float[Array, "m d"], kept: Bool[Array, "m 1"], mean: Float[Array, " d"]
) -> Float[Array, " d"]:
    """The mean of the nearer points, for as long as it is much nearer to them than the last."""
    xp = namespace(points)

    def is_moving(state: tuple[Array, Array, Array, Array]) -> Array:
        trims, displaced, _, _ = state
        return displaced & (trims < _TRIMS)

    def trim(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        trims, _, kept, centre = state
        centred = xp.where(kept, points - centre[None], 0)
        unit = magnitude(centred)
        squares = xp.sum((centred / unit) ** 2, 1, keepdims=True)
        # The two thresholds decide only how many rows are doubtful, never which point is found.
        kept = kept & (squares <= 1.5 * _mean(squares, kept)[None])
        nearer = _mean(points, kept)
        displaced = xp.sum(((nearer - centre) / unit) ** 2) > 0.6 * _mean(squares, kept)[0]
        return trims + 1, displaced, kept, xp.where(displaced, nearer, centre)

    *_, centre = while_loop(xp, is_moving, trim, (xp.int32(0), xp.bool_(True), kept, mean))
    return centre


def _repeats(points: Float[Array, "m d"]) -> Bool[Array, " m"]:
    """Which points equal an earlier one. Sorting by a hash of their bits brings them together."""
    xp = namespace(points)
    bits = points.astype(xp.float32).view(xp.uint32)
    odd = 2 * xp.arange(points.shape[1], dtype=xp.uint32) + 1
    order = xp.argsort(
        xp.sum((bits ^ (bits >> 16)) * odd[None] ** 3, 1, dtype=xp.uint32), stable=True
    )
    same = xp.all(points[order[1:]] == points[order[:-1]], 1)
    if xp is np:
        return np.isin(np.arange(len(points)), order[1:][same])  # type: ignore[return-value]
    return jnp.zeros(len(points), bool).at[order[1:]].set(same)


def scores(table: Table, rows: Float[Array, "rows d"], mask: Mask = None) -> Float[Array, "rows m"]:
    """Half the squared distances in the table's unit, less a constant per row, to rounding."""
    scaled = (rows - table.centre[None]) / table.unit
    if mask is None:
        return table.half_squares[None] - jnp.matmul(scaled, table.columns, precision="highest")
    both = jnp.concatenate([mask / 2, -masked(scaled, mask) * jnp.sqrt(mask)], 1)
    values = jnp.matmul(
        both, jnp.concatenate([table.columns**2, table.columns]), precision="highest"
    )
    return jnp.where(jnp.isinf(table.half_squares)[None], jnp.inf, values)


def nearest(
    table: Table,
    rows: Float[Array, "rows d"],
    wanted: Bool[Array, " rows"] | bool = True,
    mask: Mask = None,
) -> Int[Array, " rows"]:
    """The index of each wanted row's nearest point, and some index for the other rows.

    Scores decide every row whose winner leads by more than their rounding. The few others are
    decided again from differences, which do not cancel.
    """
    rows = lax.stop_gradient(rows)
    if len(rows) == 0:
        return jnp.zeros(0, jnp.int32)
    count, width = table.points.shape
    # With short rows, most of the time goes to reading the scores, so they get smaller blocks.
    held = max(count * (4 if width <= _SHORT else 1), width)
    indices, doubtful = in_blocks(lambda block: _screen(table, *block), (rows, mask), held)
    doubtful &= wanted
    size = min(len(rows), profile().doubtful_rows.count(table.points.size))

    def settle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, indices = state
        flags, which = lax.top_k(waiting, size)
        compare = jax.vmap(lambda row, own: _compare(table, row, own))
        exact = jnp.where(flags > 0, compare(rows[which], entries(mask, which)), indices[which])
        return waiting.at[which].set(0), indices.at[which].set(exact)

    first = doubtful.astype(jnp.float32), indices
    return lax.while_loop(lambda state: jnp.max(state[0]) > 0, settle, first)[1]


def _screen(
    table: Table, rows: Float[Array, "rows d"], mask: Mask
) -> tuple[Int[Array, " rows"], Bool[Array, " rows"]]:
    count, width = table.points.shape
    values = scores(table, rows, mask)
    least = jnp.min(values, 1)
    # A rival p is about as near as the winner, so |p| <= |row| + distance, and its score
    # |p|^2 / 2 - <row, p> has terms of at most this size.
    square = jnp.sum(masked((rows - table.centre[None]) / table.unit, mask) ** 2, 1)
    size = 2 * square + jnp.maximum(square + 2 * least, 0)
    margin = (4 + width**0.5 / 2) * epsilon(rows) * size
    close = values <= (least + margin)[:, None]
    # One sum gives both the index of a lone close point and whether it is alone. Under
    # this count, float32 holds the sum of two tags exactly.
    tags = jnp.arange(count, 2 * count, dtype=jnp.float32 if count < 2**22 else jnp.int32)
    total = jnp.sum(jnp.where(close, tags[None], 0), 1)
    doubtful = (total < count) | (total >= 2 * count)
    return jnp.where(doubtful, 0, total - count).astype(jnp.int32), doubtful


def _compare(table: Table, row: Float[Array, " d"], mask: Mask) -> Int[Array, ""]:
    """The nearest point, from |z - p|^2 - |z - q|^2 = <p - q, (p - z) + (q - z)>.

    That is accurate for points p near the pivot q, however far z is. Plain distances find a pivot.
    """

    def least(values: Array) -> Array:
        return argmin(jnp.where(jnp.isfinite(values), values, jnp.inf))

    mask = None if mask is None else mask[None]
    gaps = masked(table.points - row[None], mask)
    pivot = least(norm(gaps))
    unit = magnitude(gaps[pivot])
    return least(
        jnp.sum(
            masked(table.points - table.points[pivot][None], mask)
            / unit
            * ((gaps + gaps[pivot][None]) / unit),
            1,
        )
    )


def squared_distances(
    first: Float[np.ndarray, "m d"], second: Float[np.ndarray, "n d"]
) -> Float[np.ndarray, "m n"]:
    """Between all pairs of rows, on the host, measured from their middle."""
    middle = np.median(second[:: -(-len(second) // 8)], 0)
    first, second = first - middle, second - middle
    squares = first @ (-2 * second.T)
    squares += np.einsum("md,md->m", first, first)[:, None]
    squares += np.einsum("nd,nd->n", second, second)
    return np.maximum(squares, 0, out=squares)
