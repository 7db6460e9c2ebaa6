"""The convolutional decoder."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._arguments import as_key, whole
from jaxcode._core import static
from jaxcode.decoders._conv_layer import ConvLayer, Shape
from jaxcode.decoders._network import Stack, apply_dense, draw_layers
from jaxcode.decoders._norms import Layer, dense_layer

_FEW_CHANNELS = 4
_COARSEST = 32  # The most positions in the usual first grid.
_WIDEST = 64


class Conv(Stack):
    """A convolutional decoder in 1, 2 or 3 spatial dimensions, with channels last.

    A dense layer turns the code into a small grid of features, the layers of `plan` enlarge it,
    and the middle of the result is cropped to `row_shape`.

    Args:
        k: the length of a code.
        row_shape: the shape of a row.
        key: a JAX key or an integer.
        plan: a `ConvLayer` for each convolution. The last must have the row's channels. By
            default, transposed convolutions double the grid until it is as large as the row.
        channels: those of the first grid.
        dense: whether the first grid comes from a dense layer. If not, it is the code itself.
        spatial: how many axes of a row are spatial. By default all, except that the last of
            several holds channels if it is the fourth or has at most 4 entries.

    Attributes:
        layers: each layer's flax parameters, the dense layer's first.
        grid: the shape of the first grid, with its channels last.
        scale, shift: as for `MLP`, on the flattened row.

    >>> Conv(16, (27, 31, 3), key=0)(jnp.zeros(16)).shape
    (27, 31, 3)
    >>> plan = [ConvLayer(8, upsample=2), ConvLayer(1, size=4, stride=2, transposed=True)]
    >>> Conv(49, (28, 28), key=0, plan=plan, dense=False).grid
    (7, 7, 1)
    """

    plan: tuple[ConvLayer, ...]
    grid: Shape = static()
    row_shape: Shape = static()

    def __init__(
        self,
        k: int,
        row_shape: Sequence[int] | int,
        *,
        key: PRNGKeyArray | int,
        plan: Sequence[ConvLayer] | None = None,
        channels: int | None = None,
        dense: bool = True,
        spatial: int | None = None,
        activation: str | None = "gelu",
        final_activation: str | None = None,
        bias: bool = True,
    ) -> None:
        k = whole("k", k)
        shape = tuple(whole("row_shape", n) for n in np.atleast_1d(row_shape))
        extent = shape[: spatial_axes(shape, spatial)]
        plan = _usual_plan(extent, math.prod(shape[len(extent) :])) if plan is None else plan
        if not isinstance(plan, Sequence) or {type(step) for step in plan} != {ConvLayer}:
            raise ValueError(f"plan must list one or more ConvLayer, not {plan!r}")
        for step in reversed(plan):
            extent = step._needs(extent)
        if channels is None:
            channels = max(_WIDEST, plan[0].channels) if dense else max(1, k // math.prod(extent))
        grid = (*extent, whole("channels", channels))
        if not dense and math.prod(grid) != k:
            raise ValueError(
                f"without a dense layer the code is the first grid, of shape {grid}, "
                f"so k must be {math.prod(grid)}, not {k}"
            )

        shapes, fans = ([(k, math.prod(grid))], [k / 1]) if dense else ([], [])
        for step, inputs in zip(plan, (channels, *(step.channels for step in plan)), strict=False):
            sizes, strides = (step._each(name, len(extent)) for name in ("size", "stride"))
            shapes.append((*sizes, inputs, step.channels))  # type: ignore[arg-type]
            fans.append(inputs * math.prod(sizes) / (math.prod(strides) if step.transposed else 1))
        # Codes are short and activations shrink what they are given, so hidden layers amplify.
        fans = [fan / 2 for fan in fans[:-1]] + fans[-1:]
        fans[0] /= 2 * k if len(fans) > 1 else 1
        self._set(
            layers=draw_layers(as_key(key), tuple(shapes), tuple(fans), bool(bias)),
            plan=plan,
            grid=grid,
            row_shape=shape,
            activation=activation,
            final_activation=final_activation,
            scale=None,
            shift=None,
        )
        self.__post_init__()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(plan=tuple(self.plan), grid=tuple(self.grid), row_shape=tuple(self.row_shape))
        channels = math.prod(self.row_shape[len(self.grid) - 1 :])
        if self.plan[-1].channels != channels:
            raise ValueError(
                f"rows of shape {self.row_shape} with {len(self.grid) - 1} spatial axes have "
                f"{channels} channels, but the last layer has {self.plan[-1].channels}"
            )

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        x = jnp.asarray(code)
        first = len(self.layers) - len(self.plan)
        if first:
            x = self._activation(0).function(apply_dense(self.layers[0], x))
        x = x.reshape(self.grid)
        for depth, step in enumerate(self.plan, first):
            x = step._convolve(self.layers[depth], x)
            x = step._resample(self._activation(depth).function(x))
        sizes = zip(x.shape[:-1], self.row_shape, strict=False)
        middle = tuple(slice((have - want) // 2, (have + want) // 2) for have, want in sizes)
        return self._in_units(x[middle].ravel()).reshape(self.row_shape)

    def rescaled(self, gain: Float[Array, ""], offset: Float[Array, " d"]) -> Self:
        *hidden, last = self.layers
        if not self._plain or "bias" not in last:
            return self
        means = jnp.mean(offset.reshape(-1, len(last["bias"])), 0)
        last = {"kernel": gain * last["kernel"], "bias": gain * last["bias"] + means}
        return self.replace(layers=(*hidden, last))

    @property
    def code_dim(self) -> int:
        direct = len(self.layers) == len(self.plan)
        return math.prod(self.grid) if direct else super().code_dim

    def as_layers(self) -> tuple[Layer, ...]:
        parts: list[Any] = [(layer["kernel"], layer.get("bias")) for layer in self.layers]
        kernel, bias = parts[0]
        layers = (
            [dense_layer(kernel, bias, self._activation_name(0))]
            if len(parts) > len(self.plan)
            else []
        )
        extent, channels = self.grid[:-1], self.grid[-1]
        for depth, step in enumerate(self.plan, len(layers)):
            kernel, bias = parts[depth]
            layers.append(
                Layer(kernel, bias, step._geometry(extent, channels), self._activation(depth))
            )
            extent = step._result(extent)
            channels = step.channels
        return tuple(layers)

    def __repr__(self) -> str:
        return (
            f"Conv(grid={self.grid}, plan={list(self.plan)}, row_shape={self.row_shape}, "
            f"activation={self.activation!r}, final_activation={self.final_activation!r})"
        )


def spatial_axes(shape: Shape, spatial: int | None) -> int:
    """How many of a row's axes are spatial: as given, or by `Conv`'s guess."""
    if spatial is None:
        spatial = len(shape) - (len(shape) > 3 or (len(shape) > 1 and shape[-1] <= _FEW_CHANNELS))
    if whole("spatial", spatial, 0) not in (1, 2, 3) or len(shape) - spatial not in (0, 1):
        raise ValueError(
            "a row must have 1, 2 or 3 spatial axes and at most one of channels, "
            f"not shape {shape} with {spatial} spatial axes"
        )
    return spatial


def _usual_plan(extent: Shape, channels: int) -> tuple[ConvLayer, ...]:
    """Halve the long axes until the grid is small. Coarser grids can afford more channels."""
    *hidden, last = doublings(extent, _COARSEST)[1]
    widths = [min(_WIDEST, max(channels, 16 * depth)) for depth in range(len(hidden), 0, -1)]
    steps = zip((*hidden, last), (*widths, channels), strict=True)
    return tuple(step.replace(channels=width) for step, width in steps)


def _doubling(extent: Shape) -> ConvLayer:
    """A layer of one channel that reaches this extent by doubling its long axes."""
    strides = tuple(2 if 2 * n > max(extent) else 1 for n in extent)
    sizes = tuple(
        4 if stride == 2 else min(3, n) for n, stride in zip(extent, strides, strict=True)
    )
    if len(set(strides)) == 1:
        return ConvLayer(1, 4, 2, transposed=True)
    return ConvLayer(1, sizes, strides, transposed=True)


def doublings(extent: Shape, most_positions: int) -> tuple[Shape, list[ConvLayer]]:
    """A grid of at most so many positions, and the layers that double it up to this extent."""
    layers: list[ConvLayer] = []
    while not layers or math.prod(extent) > most_positions:
        layers.insert(0, _doubling(extent))
        extent = layers[0]._needs(extent)
    return extent, layers
