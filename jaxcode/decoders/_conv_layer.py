"""One layer of a convolutional decoder: its settings, its shapes and its arithmetic."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import lax
from jaxtyping import Array, Float

from jaxcode._arguments import whole
from jaxcode._core import Pytree, decoder_precision, profile, static
from jaxcode.decoders._norms import Geometry

_SIZES = ("size", "stride", "window", "pool_stride", "upsample")
Shape = tuple[int, ...]


class ConvLayer(Pytree):
    """A convolution with zero padding, the activation, then any pooling, then any upsampling.

    Each size below is one number, or one for each spatial axis.

    Attributes:
        channels: how many filters there are.
        size: the width of a filter.
        stride: an axis of n positions gives ceil(n / stride), or n * stride if `transposed`.
        transposed: whether the stride is fractional, as in flax's `ConvTranspose`.
        pool: None, "max" or "average". Only whole windows count.
        window, pool_stride: those of the pooling. By default the windows do not overlap.
        upsample: how many times to repeat each position.
    """

    channels: int = static()
    size: Any = static(default=3)
    stride: Any = static(default=1)
    transposed: bool = static(default=False)
    pool: str | None = static(default=None)
    window: Any = static(default=2)
    pool_stride: Any = static(default=None)
    upsample: Any = static(default=1)

    def __post_init__(self) -> None:
        if self.pool not in (None, "max", "average"):
            raise ValueError(f'pool must be None, "max" or "average", not {self.pool!r}')
        self._set(channels=whole("channels", self.channels), transposed=bool(self.transposed))
        for name in _SIZES:
            value = getattr(self, name)
            if np.ndim(value):
                self._set(**{name: tuple(whole(name, each) for each in value)})
            elif value is not None or name != "pool_stride":
                self._set(**{name: whole(name, value)})

    def _each(self, name: str, axes: int) -> Shape:
        """One of the sizes, for each spatial axis."""
        value = getattr(self, name) or self.window
        if name in ("window", "pool_stride") and self.pool is None:
            value = 1
        if isinstance(value, tuple) and len(value) != axes:
            raise ValueError(f"{name} = {value} does not suit rows with {axes} spatial axes")
        return value if isinstance(value, tuple) else (value,) * axes

    def _settings(self, axes: int) -> list[Shape]:
        """The filter, stride, window, pool stride and upsampling of each axis."""
        return list(zip(*(self._each(name, axes) for name in _SIZES), strict=True))

    def _convolved(self, grid: Shape) -> Shape:
        strides = zip(grid, self._each("stride", len(grid)), strict=True)
        return tuple(n * stride if self.transposed else -(-n // stride) for n, stride in strides)

    def _result(self, grid: Shape) -> Shape:
        """The spatial shape of the result, for an input of this spatial shape."""
        axes = zip(self._convolved(grid), self._settings(len(grid)), strict=True)
        return tuple(max(0, (n - window) // step + 1) * up for n, (_, _, window, step, up) in axes)

    def _needs(self, grid: Shape) -> Shape:
        """The smallest input whose result is at least this large."""
        needs = []
        for n, (_, stride, window, step, up) in zip(grid, self._settings(len(grid)), strict=True):
            n = (-(-n // up) - 1) * step + window
            needs.append(-(-n // stride) if self.transposed else (n - 1) * stride + 1)
        return tuple(needs)

    def _geometry(self, grid: Shape, channels: int) -> Geometry:
        overlap, squared = 1, 1.0
        for size, stride, window, step, up in self._settings(len(grid)):
            overlap *= -(-size // stride)
            # An entry lies in ceil(window / step) windows. A maximum moves by at most the length
            # of its window's change, and an average by that over the root of the window's size.
            squared *= -(-window // step) / (window if self.pool == "average" else 1) * up
        before, positions = math.prod(grid), math.prod(self._convolved(grid))
        return Geometry(
            inputs=before * channels,
            outputs=math.prod(self._result(grid)) * self.channels,
            positions=positions,
            uses=min(before, positions),
            overlap=overlap,
            transposed=self.transposed,
            resampling=math.sqrt(squared) * (1 if squared == 1 else 1 + 2**-50),
        )

    def _convolve(self, params: dict[str, Array], x: Float[Array, "*grid channels"]) -> Array:
        sizes, strides = (self._each(name, x.ndim - 1) for name in ("size", "stride"))
        taps = _ceiling(sizes, strides) if self.transposed else sizes
        if math.prod(taps) > profile().unrolled_taps:
            kind = linen.ConvTranspose if self.transposed else linen.Conv
            module = kind(
                self.channels,
                sizes,
                strides,
                use_bias="bias" in params,
                precision=decoder_precision(),
            )
            return jnp.asarray(module.apply({"params": params}, x))
        # On a CPU, XLA's gradient for a filter is about six times slower than matrix products.
        y = (_by_phases if self.transposed else _by_taps)(params["kernel"], x, strides)
        return y + jnp.broadcast_to(params["bias"], y.shape) if "bias" in params else y

    def _resample(self, x: Float[Array, "*grid channels"]) -> Array:
        axes = x.ndim - 1
        if self.pool is not None:
            pool = _max_pool if self.pool == "max" else linen.avg_pool
            x = pool(x, self._each("window", axes), self._each("pool_stride", axes))
        for axis, times in enumerate(self._each("upsample", axes)):
            x = jnp.repeat(x, times, axis)
        return x

    def __repr__(self) -> str:
        given = [f for f in dataclasses.fields(self)[1:] if getattr(self, f.name) != f.default]
        settings = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in given)
        return f"ConvLayer({self.channels}{settings})"


def _ceiling(sizes: Sequence[int], steps: Sequence[int]) -> Shape:
    return tuple(-(-size // step) for size, step in zip(sizes, steps, strict=True))


def _by_taps(kernel: Array, x: Array, strides: Shape) -> Array:
    """flax's `Conv`, with its "SAME" padding."""
    axes = zip(x.shape[:-1], kernel.shape[:-2], strides, strict=True)
    extra = [max(0, (n - 1) // stride * stride + size - n) for n, size, stride in axes]
    return _correlate(kernel, x, [(more // 2, more - more // 2) for more in extra], strides)


def _by_phases(kernel: Array, x: Array, strides: Shape) -> Array:
    """flax's `ConvTranspose`, without multiplying the zeros that it inserts.

    The outputs at each offset within a stride are a plain convolution, with every stride-th tap.
    """
    axes = len(strides)
    sizes = kernel.shape[:-2]
    inputs, outputs = kernel.shape[-2:]
    taps = _ceiling(sizes, strides)
    padding = []
    crop = []
    for axis, (size, stride, count) in enumerate(zip(sizes, strides, taps, strict=True)):
        ends = [(0, count * stride - size) if a == 2 * axis else (0, 0) for a in range(kernel.ndim)]
        kernel = jnp.pad(kernel, ends)
        shape = (*kernel.shape[: 2 * axis], count, stride, *kernel.shape[2 * axis + 1 :])
        kernel = jnp.flip(kernel.reshape(shape), 2 * axis + 1)
        start = count * stride - 1 - (size - 1 if stride >= size else (size + stride - 1) // 2)
        padding.append((count - 1 - start // stride, -(-start // stride)))
        crop.append(slice(start % stride, start % stride + x.shape[axis] * stride))
    order = (*range(0, 2 * axes + 1, 2), *range(1, 2 * axes + 2, 2))
    y = _correlate(kernel.transpose(order).reshape(*taps, inputs, -1), x, padding, (1,) * axes)
    grid = y.shape[:-1]
    woven = [axis + side * axes for axis in range(axes) for side in (0, 1)]
    y = y.reshape(*grid, *strides, outputs).transpose(*woven, 2 * axes)
    return y.reshape(*np.multiply(grid, strides), outputs)[tuple(crop)]


def _correlate(kernel: Array, x: Array, padding: list[tuple[int, int]], strides: Shape) -> Array:
    """One matrix product, with the taps shifted on whichever side has fewer channels."""
    sizes = kernel.shape[:-2]
    inputs, outputs = kernel.shape[-2:]
    spare = [n + sum(ends) - size for n, ends, size in zip(x.shape, padding, sizes, strict=False)]
    windows = [
        tuple(slice(t, t + n + 1, s) for t, n, s in zip(tap, spare, strides, strict=True))
        for tap in itertools.product(*map(range, sizes))
    ]
    if inputs <= outputs * math.prod(strides):
        x = jnp.pad(x, [*padding, (0, 0)])
        patches = jnp.concatenate([x[window] for window in windows], -1)
        return jnp.tensordot(patches, kernel.reshape(-1, outputs), 1, precision=decoder_precision())
    taps = kernel.reshape(-1, inputs, outputs)
    parts = jnp.einsum("...i,tio->...to", x, taps, precision=decoder_precision())
    parts = jnp.pad(parts, [*padding, (0, 0), (0, 0)])
    first, *rest = (parts[(*window, tap)] for tap, window in enumerate(windows))
    return sum(rest, first)


def _max_pool(
    x: Float[Array, "*sizes channels"], windows: tuple[int, ...], strides: tuple[int, ...]
) -> Float[Array, "..."]:
    """By shifted slices. The gradient of XLA's own pooling adds in a varying order on CUDA."""
    for axis, (window, stride) in enumerate(zip(windows, strides, strict=True), -1 - len(windows)):
        span = x.shape[axis] - window + 1
        shifted = (lax.slice_in_dim(x, at, at + span, stride, axis) for at in range(window))
        x = functools.reduce(jnp.maximum, shifted)
    return x
