"""An upper sum for the entropy integral, and the checks on a covering number."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxcode._core import is_traced, widen
from jaxcode.bounds._jumps import DIFFERENTIATED_OCTAVES, with_moving_jumps

LogCovering: TypeAlias = Callable[[Float[Array, ""]], ArrayLike]

_OCTAVES = 120  # Of the coarse grid. Its least radius, 2^-120, is still a normal float32.
_CELLS = 2048  # Of the fine grid.
_ROUNDING = 1e-3  # In nats: how far under 0 a formula may round.
# A bound that is the best of a few formulas may rise a little with the radius, but not by this.
_MOST_RISE = 1.5
_CHECKED_RADII = 128  # The most of one grid that are compared for that.


def capped_mean(log_covering: LogCovering, top: Array, cap: Array) -> Float[Array, "..."]:
    """A bound on the mean of min(cap, sqrt(log_covering(u))) over 0 < u <= top.

    A covering number never rises with the radius, so each cell of a grid may be charged the value
    at its left end. Cells of one octave find where the integrand changes by enough to matter,
    and a fine geometric grid replaces them there.
    """

    def mean(top: Array, cap: Array) -> Array:
        def height(places: Array) -> Array:
            squares = at_radii(log_covering, top, places, cap**2)
            over, none = squares >= cap**2, squares <= 0
            roots = jnp.sqrt(jnp.where(over | none, 1, squares))
            return jnp.where(over, cap, jnp.where(none, 0, roots))

        edges = jnp.asarray(0.5 ** np.arange(_OCTAVES + 1), top.dtype)
        heights = height(edges)
        cells = edges[1:] * heights[1:]
        below = edges[-1] * cap
        doubts = lax.stop_gradient(cells - edges[1:] * heights[:-1])
        matters = doubts > 2e-5 * lax.stop_gradient(jnp.sum(cells) + below)
        octaves = jnp.arange(_OCTAVES, dtype=top.dtype)
        first = jnp.min(jnp.where(matters, octaves, _OCTAVES))
        last = jnp.maximum(jnp.max(jnp.where(matters, octaves + 1, 0)), first)
        coarse = jnp.sum(jnp.where((octaves < first) | (octaves >= last), cells, 0)) + below

        step = (last - first) * (np.log(2).item() / _CELLS)
        lefts = jnp.exp(
            -np.log(2).item() * first - step * jnp.arange(1, _CELLS + 1, dtype=top.dtype)
        )
        # The 512 further terms are for the coarse cells and the rounding of the grid itself.
        total = widen(coarse + jnp.expm1(step) * jnp.sum(lefts * height(lefts)), _CELLS + 512)
        return with_moving_jumps(total, log_covering, top, cap)

    # Sample sizes that share a diameter share its coarse grid.
    if top.ndim:
        top, cap = jnp.broadcast_arrays(top, cap)
    return require_covering(jnp.vectorize(mean)(top, cap))


def at_radii(
    log_covering: LogCovering, top: Array, places: Float[Array, " radii"], most: ArrayLike = np.inf
) -> Float[Array, " radii"]:
    """`log_covering` at `top * places`, and infinity wherever the float type gives out.

    The places fall. All results are NaN if any is negative, or if they rise with the radius.
    No derivative is taken at faint radii or at values from `most` up, where it may overflow.
    """
    if not callable(log_covering):
        raise ValueError(f"log_covering must be a function of the radius, not {log_covering!r}")

    def evaluate(radii: Array) -> Array:
        try:
            logs = jax.vmap(log_covering)(radii)
        except jax.errors.JAXTypeError as error:
            raise ValueError("log_covering is traced, so write it with jax.numpy") from error
        if jnp.shape(logs) != radii.shape:
            raise ValueError("log_covering must give one number for one radius")
        return jnp.asarray(logs, top.dtype)

    radii = top * places
    faint = places < 2.0**-DIFFERENTIATED_OCTAVES
    logs = lax.stop_gradient(evaluate(radii))
    lost = (radii < jnp.finfo(top.dtype).tiny) | jnp.isinf(radii) | (faint & jnp.isnan(logs))
    idle = lost | faint | (logs >= most) | (logs <= 0)
    again = evaluate(jnp.where(idle, jnp.where(top > 0, lax.stop_gradient(top), 1), radii))
    logs = jnp.where(lost, jnp.inf, logs)
    spaced = logs[:: -(-len(logs) // _CHECKED_RADII)]
    least = lax.cummin(jnp.maximum(spaced, 0), reverse=True)
    valid = jnp.all(logs >= -_ROUNDING) & jnp.all(spaced <= _MOST_RISE * least + _ROUNDING)
    logs = jnp.where(valid, jnp.maximum(logs, 0), jnp.nan)
    return _with_tangent(logs, jnp.where(idle, 0, again))


def require_covering(bound: Array) -> Array:
    """A bound from `at_radii`, which raises if that found fault with values that are not traced."""
    if not is_traced(bound) and np.isnan(bound).any():
        raise ValueError(
            "log_covering must be a number of at least 0 at every radius, and must not rise with "
            "the radius: it is the logarithm of the number of balls that cover the class"
        )
    return bound


@jax.custom_jvp
def _with_tangent(value: Array, other: Array) -> Array:
    return value


_with_tangent.defjvp(lambda primals, tangents: (_with_tangent(*primals), tangents[1]))
