"""Derivatives of the entropy integral where the covering number jumps.

A jump that moves with a parameter changes the integral, but automatic differentiation sees only
the slopes between jumps. So where those do not account for the integrand's fall, the derivatives
are central differences of a quadrature rule that locates the jumps.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

DIFFERENTIATED_OCTAVES = 30  # Radii that are further under the top add no gradient.
_EDGES = 0.5 ** np.linspace(0, DIFFERENTIATED_OCTAVES, 2049)  # Of the cells, as shares of the top.
_BISECTIONS = 12
_STEP = 0.02  # Of a difference, as a share of the parameter.
_SHORTENINGS = 16.0 ** -np.arange(3)
_UNEXPLAINED = 1e-3  # Jumps count if, times their radii, they add to this share of the mean.
_BEND = 0.1  # A step is short enough if its two sides change the mean alike, to this share.
_MOST_ENTRIES = 256  # Of a parameter. Each takes nine quadratures; with more, the slopes are NaN.

# From shares of the top and the parameters, to the integrand.
Heights: TypeAlias = Callable[..., Float[Array, " cells"]]


def with_moving_jumps(
    mean: Float[Array, ""], log_covering: Callable[..., Any], top: Array, cap: Array
) -> Float[Array, ""]:
    """The mean of min(cap, sqrt(log_covering)) up to `top`, with derivatives that count jumps."""

    def heights(places: Array) -> Array:
        with jax.ensure_compile_time_eval():  # What needs no tracing stays a number.
            squares = jnp.asarray(jax.vmap(log_covering)(top * places), top.dtype)
        return jnp.sqrt(jnp.clip(squares, 0, cap**2))

    converted, parameters = jax.closure_convert(heights, _EDGES[1:].astype(mean.dtype))
    return _following_jumps(converted, mean, *parameters) if parameters else mean


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _following_jumps(heights: Heights, mean: Array, *parameters: Array) -> Array:
    return mean


@functools.partial(_following_jumps.defjvp, symbolic_zeros=True)
def _following_jumps_jvp(
    heights: Heights, primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[Array, Array]:
    mean, *parameters = primals
    fixed = lax.stop_gradient(parameters)
    has_jumps = _has_jumps(heights, lax.stop_gradient(mean), fixed)
    change = jnp.zeros_like(mean)
    if not isinstance(tangents[0], SymbolicZero):
        change = jnp.where(has_jumps, 0, tangents[0])
    for place, tangent in enumerate(tangents[1:]):
        if isinstance(tangent, SymbolicZero):
            continue

        def mean_at(value: Array, place: int = place) -> Array:
            return _quadrature(heights, mean.dtype, *fixed[:place], value, *fixed[place + 1 :])

        differences = functools.partial(_differences, mean_at)
        slopes = lax.cond(has_jumps, differences, jnp.zeros_like, fixed[place])
        slopes = _last_derivative(slopes, has_jumps, *parameters)
        change += jnp.sum(slopes * tangent).astype(mean.dtype)
    return _following_jumps(heights, *primals), change


@jax.custom_jvp
def _last_derivative(slopes: Array, has_jumps: Array, *parameters: Array) -> Array:
    """The slopes, whose own derivatives are NaN if there are jumps: differences are too rough."""
    return slopes


@_last_derivative.defjvp
def _last_derivative_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    slopes, has_jumps, *_ = primals
    moved = sum(jnp.sum(tangent).astype(slopes.dtype) for tangent in tangents[2:])
    return slopes, jnp.where(has_jumps, jnp.nan, jnp.zeros_like(slopes)) * moved


def _has_jumps(heights: Heights, mean: Array, parameters: Sequence[Array]) -> Bool[Array, ""]:
    """Whether cells fall by more than the steeper of their ends' slopes allows."""
    highs, lows = _EDGES[:-1].astype(mean.dtype), _EDGES[1:].astype(mean.dtype)
    (bottom, first), (summit, second) = (
        jax.jvp(lambda places: heights(places, *parameters), (end,), (lows - highs,))
        for end in (highs, lows)
    )
    explained = jnp.nan_to_num(jnp.fmax(jnp.abs(first), jnp.abs(second)))
    return jnp.nansum(lows * jnp.maximum(summit - bottom - explained, 0)) > _UNEXPLAINED * mean


def _quadrature(heights: Heights, dtype: np.dtype, *parameters: Array) -> Float[Array, ""]:
    """Each cell takes its ends' heights, up to where it passes their middle.

    That is exact for one jump, and for a straight line.
    """
    highs, lows = jnp.asarray(_EDGES[:-1], dtype), jnp.asarray(_EDGES[1:], dtype)
    bottom, summit = lax.map(lambda end: heights(end, *parameters), jnp.stack([highs, lows]))

    def halve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        share, stride = state
        is_above = 2 * heights(lows + share * (highs - lows), *parameters) > bottom + summit
        return share + jnp.where(is_above, stride, -stride), stride / 2

    first = jnp.full_like(lows, 0.5), jnp.full((), 0.25, dtype)
    share, _ = lax.fori_loop(0, _BISECTIONS, halve, first)
    return (highs - lows) @ (bottom + share * (summit - bottom))


def _differences(function: Callable[[Array], Array], point: Array) -> Array:
    """The gradient. A difference is one-sided where the other side has no value.

    An entry's size says little of its scale, since it may be a logarithm or have an offset. So it
    takes the longest of a few steps over which the function is nearly straight.
    """
    if point.size > _MOST_ENTRIES:
        return jnp.full_like(point, jnp.nan)
    flat = point.ravel()

    def slope(entry: Array) -> Array:
        size = jnp.abs(flat[entry])
        relative = jnp.where(size > 0, size, _STEP)
        steps = _STEP * jnp.append(jnp.maximum(size, 1) * _SHORTENINGS.astype(size.dtype), relative)
        moves = jnp.concatenate([jnp.zeros(1, steps.dtype), steps, -steps])
        values = lax.map(lambda by: function(flat.at[entry].add(by).reshape(point.shape)), moves)
        sides = (values[1:] - values[0]).reshape(2, -1) / moves[1:].reshape(2, -1)
        is_straight = jnp.abs(sides[0] - sides[1]) <= _BEND * jnp.abs(jnp.mean(sides, 0))
        return jnp.nanmean(sides[:, jnp.argmax(is_straight.at[-1].set(True))]).astype(point.dtype)

    return lax.map(slope, jnp.arange(point.size)).reshape(point.shape)
