"""The neural field: a network of a code and a point."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxcode._arguments import generator, nonnegative, whole
from jaxcode._core import MOST_NUMBERS, decoder_precision, is_float, moving_jvp, profile, static
from jaxcode._rows import as_array, in_blocks_of
from jaxcode.decoders._decoder import Decoder

Layer: TypeAlias = dict[str, Float[Array, "..."]]
_WAVES = 24
_SLOWEST = 0.5  # In cycles across the field.
_FAR = 100  # In extents. Points beyond are clipped, so that no padding overflows.
_HELD = 16  # About how many arrays of a layer's size its values and their derivatives take.
_FEW_CHANNELS = 4
_SINE = -8.21986, 16.57982, -16.19979, 6.28307  # A least-squares fit, from the highest power down.


class Field(Decoder):
    """A function of a point for each code. Its context is a row's points, of shape (m, dim).

    A point's Fourier features go through dense layers with SiLU activations. The code scales and
    shifts each hidden unit, by one linear map for the whole row.

    Args:
        k, dim: the lengths of a code and of a point.
        key: a JAX key or an integer.
        channels: a row has shape (m, channels); or with None, (m,).
        hidden: the widths of the hidden layers.
        cycles: how many the fastest feature makes across the field.

    Attributes:
        layers, modulation: the `kernel` and `bias` of each layer, and of the code's linear map.
        frequencies: each feature's, in cycles for one extent.
        centre, extent: the points are expected from `centre - extent` to `centre + extent`.
        scale, shift: each channel's output is `scale * network + shift`. These and the points'
            arrays carry the data's units, and are never trained.

    References:
        - Tancik et al. (2020), Fourier features let networks learn high frequency functions in low
          dimensional domains.
        - Perez et al. (2018), FiLM: visual reasoning with a general conditioning layer.

    >>> Field(4, 2, key=0, channels=3)(jnp.zeros(4), jnp.zeros((10, 2))).shape
    (10, 3)
    """

    layers: tuple[Layer, ...]
    modulation: Layer
    frequencies: Float[Array, "dim waves"]
    centre: Float[Array, " dim"]
    extent: Float[Array, " dim"]
    scale: Float[Array, " channels"]
    shift: Float[Array, " channels"]
    channels: int | None = static()

    def __init__(
        self,
        k: int,
        dim: int,
        *,
        key: PRNGKeyArray | int,
        channels: int | None = None,
        hidden: Sequence[int] = (64, 64, 64),
        cycles: float = 8.0,
    ) -> None:
        random, k, dim = generator(key), whole("k", k), whole("dim", dim)
        if not hasattr(hidden, "__len__") or not len(hidden):
            raise ValueError(f"hidden must be some widths, such as (64, 64), not {hidden!r}")
        widths = [whole("each of hidden", width) for width in hidden]
        channels = None if channels is None else whole("channels", channels)
        sizes = [dim + 2 * _WAVES, *widths, channels or 1]
        if sum(map(math.prod, itertools.pairwise(sizes))) + 2 * k * sum(widths) > MOST_NUMBERS:
            raise ValueError("these widths need more than 2^28 weights")

        def layer(inputs: int, outputs: int, gain: Any, offset: float = 0) -> dict[str, Any]:
            kernel = gain * random.normal(size=(inputs, outputs)) / inputs**0.5
            return {"kernel": kernel, "bias": offset * random.normal(size=outputs)}

        speeds = np.geomspace(_SLOWEST, max(nonnegative("cycles", cycles), _SLOWEST), _WAVES)
        # Fast features start faint, so that training adds only the detail that it needs.
        strengths = np.r_[np.ones(dim), np.tile(np.sqrt(_SLOWEST / speeds), 2)][:, None]
        arrays = {
            "layers": (
                layer(*sizes[:2], 2 * strengths / np.sqrt(np.mean(strengths**2)), 0.3),  # type: ignore[call-arg]
                *(layer(*pair, 2**0.5, 0.3) for pair in itertools.pairwise(widths)),
                layer(widths[-1], channels or 1, 0.3),
            ),
            # A usual code in the unit ball changes each unit by about half of its size.
            "modulation": layer(k, 2 * sum(widths), 1.25 * math.sqrt(k + 2)),
            "frequencies": speeds / 2 * _directions(dim, random),
            "centre": np.zeros(dim),
            "extent": np.ones(dim),
            "scale": np.ones(channels or 1),
            "shift": np.zeros(channels or 1),
        }
        self._set(**jax.device_put(jax.tree.map(np.float32, arrays)), channels=channels)

    @property
    def code_dim(self) -> int:
        return self.modulation["kernel"].shape[-2]

    @property
    def dim(self) -> int:
        """The length of a point."""
        return self.frequencies.shape[-2]

    def __call__(  # type: ignore[override]
        self, code: Float[Array, " k"], points: Float[Array, "m dim"]
    ) -> Float[Array, "m ..."]:
        widths = [len(layer["bias"]) for layer in self.layers[:-1]]
        flat = _dense(self.modulation, jnp.asarray(code)[None])
        changes = jnp.split(flat, np.cumsum(np.repeat(widths, 2))[:-1], 1)
        scale, shift = lax.stop_gradient((self.scale[None], self.shift[None]))

        def values(points: Array) -> Array:
            return scale * _network(self.layers, self._features(points), changes) + shift

        block = profile().fitting(_HELD * sum(widths), profile().field_points)
        found = in_blocks_of(values, jnp.asarray(points, flat.dtype), block)
        return found[:, 0] if self.channels is None else found

    def _features(self, points: Float[Array, "m dim"]) -> Float[Array, "m features"]:
        centre, extent, waves = lax.stop_gradient((self.centre, self.extent, self.frequencies))
        near = jnp.clip((points - centre[None]) / extent[None], -_FAR, _FAR)
        turns = jnp.matmul(near, jnp.c_[waves, waves], precision="highest")
        phases = np.repeat([[0, 0.25]], waves.shape[1], 1).astype(turns.dtype)
        return jnp.c_[near, _sine(turns + phases)]

    def trainable_weights(self) -> PyTree:
        return self.layers, self.modulation

    def with_weights(self, trainable: PyTree) -> Self:
        return self.replace(layers=trainable[0], modulation=trainable[1])

    def _is_pointwise(self) -> bool:
        return True

    def _as_context(self, context: PyTree) -> Float[Any, "rows m dim"]:
        points = as_array(context, "context")
        if points.ndim not in (2, 3) or points.shape[-1] != self.dim:
            raise ValueError(
                f"a field's context is its points, of shape (rows, m, {self.dim}), or "
                f"(m, {self.dim}) if all rows share them, not {points.shape}"
            )
        points = points if is_float(points) else points.astype(float)
        return points[None] if points.ndim == 2 else points

    def _summary(self) -> dict[str, Any]:
        if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(self)):
            return super()._summary()
        hidden = tuple(layer["bias"].shape[-1] for layer in self.layers[:-1])
        return {"k": self.code_dim, "dim": self.dim, "channels": self.channels, "hidden": hidden}


def _directions(dim: int, random: np.random.Generator) -> Float[np.ndarray, "dim waves"]:
    """Unit vectors from random orthonormal bases, so that waves of a like speed cross."""
    size = min(dim, _WAVES)
    bases = np.linalg.qr(random.normal(size=(-(-_WAVES // size), dim, size)))[0]
    return np.hstack(list(bases))[:, :_WAVES]


def _sine(turns: Float[Array, "..."]) -> Float[Array, "..."]:
    """sin(2 pi turns), to within 1e-5. On a CPU, XLA vectorises this, and not its own sine."""
    x = turns - jnp.round(turns)
    square = x * x
    return x * (1 - 4 * square) * functools.reduce(lambda total, c: total * square + c, _SINE)  # type: ignore[arg-type, return-value]


def _dense(layer: Layer, x: Float[Array, "m inputs"]) -> Float[Array, "m outputs"]:
    return jnp.matmul(x, layer["kernel"], precision=decoder_precision()) + layer["bias"][None]


def _outputs(
    layers: tuple[Layer, ...], x: Float[Array, "m features"], changes: list[Float[Array, "#m _"]]
) -> Float[Array, "m channels"]:
    for layer, gain, shift in zip(layers[:-1], changes[::2], changes[1::2], strict=True):
        x = jax.nn.silu(_dense(layer, x) * (1 + gain / 2) + shift)
    return _dense(layers[-1], x)


_network = jax.custom_jvp(_outputs)


@functools.partial(_network.defjvp, symbolic_zeros=True)
def _point_by_point(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """If each point has its own copy of the changes, one backward pass gives a channel's Jacobian.

    Otherwise each entry of the code takes a forward pass of its own.
    """
    layers, features, changes = primals
    channels = len(layers[-1]["bias"])
    is_fixed = jax.tree.map(lambda x: isinstance(x, SymbolicZero), tangents)
    if channels > _FEW_CHANNELS or any(is_fixed[2]) or not all(jax.tree.leaves(is_fixed[:2])):
        return moving_jvp(_outputs, primals, tangents)
    copies = [jnp.broadcast_to(change, (len(features), change.shape[1])) for change in changes]
    outputs, pullback = jax.vjp(functools.partial(_outputs, layers, features), copies)

    def move(channel: Float[Array, " channels"]) -> Any:
        (slopes,) = pullback(jnp.broadcast_to(channel, outputs.shape))
        pairs = zip(slopes, tangents[2], strict=True)
        return sum(jnp.matmul(slope, step[0], precision="highest") for slope, step in pairs)

    return outputs, jax.vmap(move, out_axes=1)(jnp.eye(channels, dtype=outputs.dtype))
