"""Keep a decoder's layers within a budget of norms."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import Scalar, divide, epsilon, kernel, magnitude, norm, widen
from jaxcode.decoders._decoder import Decoder
from jaxcode.decoders._norms import Layer, Norms, per_layer
from jaxcode.sets import L1Ball
from jaxcode.sets._balls import shrink

# For each layer, its finite limits by kind.
Limits: TypeAlias = tuple[dict[str, Any], ...]


def limits_of(budget: Norms | None, decoder: Decoder) -> Limits:
    """A budget, checked against the decoder that it is for."""
    if not isinstance(budget, Norms):
        raise ValueError(
            f"budget must be like jaxcode.decoders.Norms(spectral=[3.0, 5.0]), not {budget!r}"
        )
    depth = len(decoder.as_layers())
    kinds = per_layer(budget, depth)
    return tuple(
        {kind: float(own[place]) for kind, own in kinds.items() if np.isfinite(own[place])}
        for place in range(depth)
    )


def project(decoder: Decoder, limits: Limits) -> Decoder:
    """Project each layer onto the ball of each of its limits in turn."""
    pairs = zip(decoder.as_layers(), limits, strict=True)
    return decoder.with_layers([_project(layer, own) for layer, own in pairs])


@kernel
def confine(decoder: Decoder, limits: Limits) -> Decoder:
    """Scale each layer down until the norms that it reports are within its limits.

    After `project`, this mends what rounding left, and what a later projection undid.
    """
    layers = []
    for layer, own in zip(decoder.as_layers(), limits, strict=True):
        factors = {"kernel": 1.0, "bias": 1.0}
        for kind, limit in own.items():
            part = "bias" if kind == "bias" else "kernel"
            # Measured again, with other rounding or in float64, the norm must still pass.
            size = widen(layer.norm(kind), 4 * sum(layer.window.shape + layer.columns.shape))
            fits = jnp.where(size > limit, divide(limit, size), 1)
            factors[part] = jnp.minimum(factors[part], fits)  # type: ignore[assignment]
        bias = None if layer.bias is None else factors["bias"] * layer.bias
        layers.append(layer.replace(kernel=factors["kernel"] * layer.kernel, bias=bias))
    return decoder.with_layers(layers)


def _project(layer: Layer, limits: Mapping[str, Any]) -> Layer:
    shape, geometry = layer.kernel.shape, layer.geometry
    if "spectral" in limits:
        window = _clip_gains(layer.window, limits["spectral"] / math.sqrt(geometry.overlap))
        if geometry.transposed:
            window = window.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
        clipped = window.reshape(shape)
        if len(shape) > 2:  # A convolution has a second bound, which a shorter move may meet.
            size = layer.norm("spectral")
            scaled = layer.kernel * jnp.where(
                size > limits["spectral"], limits["spectral"] / size, 1
            )
            moves = [norm((own - layer.kernel).ravel()) for own in (scaled, clipped)]
            clipped = jnp.where(moves[0] <= moves[1], scaled, clipped)
        layer = layer.replace(kernel=clipped)
    if "filters" in limits:
        layer = layer.replace(kernel=_thin_columns(layer.columns, limits["filters"]).reshape(shape))
    if "l1" in limits:
        ball = L1Ball(layer.kernel.size, limits["l1"] / geometry.uses)
        layer = layer.replace(kernel=ball.project(layer.kernel.ravel()).reshape(shape))
    if "bias" in limits and layer.bias is not None:
        radius = limits["bias"] / math.sqrt(geometry.positions)
        layer = layer.replace(bias=shrink(layer.bias, radius))
    return layer


def _clip_gains(
    matrix: Float[Array, "rows columns"], limit: Scalar
) -> Float[Array, "rows columns"]:
    """The nearest matrix with no singular value above `limit`."""
    if len(matrix) < matrix.shape[1]:
        return _clip_gains(matrix.T, limit).T
    unit = magnitude(matrix)
    squares, axes = jnp.linalg.eigh((matrix / unit).T @ (matrix / unit))
    gains = unit * jnp.sqrt(jnp.maximum(squares, 0))
    factors = jnp.where(gains > limit, divide(limit, gains), 1)
    return jnp.where(gains[-1] > limit, matrix @ ((axes * factors[None]) @ axes.T), matrix)


def _thin_columns(
    matrix: Float[Array, "rows columns"], limit: Scalar
) -> Float[Array, "rows columns"]:
    """The nearest matrix whose columns' l1 norms have a Euclidean norm of at most `limit`.

    For a multiplier m, each column is soft-thresholded at m times its new l1 norm, which is
    total / (1 + m count) over the entries that survive. Counting too many survivors only lowers
    that, so Newton's method on m and the thresholds both rise to the solution.
    """
    unit = magnitude(matrix)
    sizes = jnp.abs(matrix) / unit
    radius = limit / unit

    def rise(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        step, multiplier, levels, _ = state
        alive = (sizes > levels[None]).astype(sizes.dtype)
        totals, counts = jnp.sum(alive * sizes, 0), jnp.sum(alive, 0)
        norms = totals / (1 + multiplier * counts)
        length = norm(norms)
        slope = jnp.sum(divide(norms, length) ** 2 * counts / (1 + multiplier * counts))
        multiplier += divide(jnp.maximum(divide(length, radius) - 1, 0), slope)
        higher = jnp.maximum(levels, multiplier * totals / (1 + multiplier * counts))
        return step + 1, multiplier, higher, jnp.any(higher > levels * (1 + 4 * epsilon(sizes)))

    zeros = jnp.zeros_like(sizes[0])
    start = jnp.int32(0), zeros[0], zeros, jnp.bool_(True)
    levels = lax.while_loop(lambda state: state[3] & (state[0] < 100), rise, start)[2]
    thinned = jnp.maximum(jnp.abs(matrix) - unit * levels[None], 0)
    # Far outside the ball, the subtraction leaves few digits.
    length = norm(jnp.sum(thinned, 0))
    return jnp.sign(matrix) * thinned * jnp.where(length > limit, divide(limit, length), 1)
