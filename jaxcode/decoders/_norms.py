"""A decoder's layers as the bounds see them, and their norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import Pytree, is_traced, kernel, magnitude, norm, static, widen
from jaxcode._rows import as_array
from jaxcode.decoders._activations import ACTIVATIONS, Activation, activation_named

KINDS = ("l1", "spectral", "filters", "bias")


class Norms(Pytree):
    """Upper bounds on norms, with one entry per layer: a decoder's own, or a budget for `fit`.

    Each layer is x -> sigma(A x + b), where the matrix A may be a convolution. In a budget, one
    number serves every layer, and None or infinity sets no limit.

    Attributes:
        l1: on the sum of the absolute entries of A.
        spectral: on the largest singular value of A.
        filters: on the Euclidean norm, over output channels, of their filters' l1 norms (the
            paper's equation 4.9). In a dense layer every output is a channel.
        bias: on the Euclidean norm of b, which repeats a channel's bias at every position.

    >>> Norms(spectral=[3, 5]).spectral.tolist()
    [3.0, 5.0]
    """

    l1: Any = None
    spectral: Any = None
    filters: Any = None
    bias: Any = None

    def __post_init__(self) -> None:
        for kind in KINDS:
            if (given := getattr(self, kind)) is None:
                continue
            if isinstance(given, list | tuple):
                given = [math.inf if limit is None else limit for limit in given]
            limits = as_array(given, kind)
            if not is_traced(limits):
                limits = np.array(limits, np.float64)
                if not (limits >= 0).all():
                    raise ValueError(f"{kind} must not be negative or NaN, but is {given}")
            if limits.ndim > 1:
                raise ValueError(f"{kind} must be one number or one per layer, not {limits.shape}")
            self._set(**{kind: limits})

    def __repr__(self) -> str:
        given = {kind: own for kind in KINDS if (own := getattr(self, kind)) is not None}
        if is_traced(given):
            return super().__repr__()
        with np.printoptions(precision=4):
            return f"Norms({', '.join(f'{kind}={own}' for kind, own in given.items())})"


class Geometry(NamedTuple):
    """How a kernel acts. The defaults are those of a dense layer.

    Attributes:
        inputs, outputs: the length of x, and that of the layer's result.
        positions: at how many positions A gives an output.
        uses: the most entries of A that hold any one weight.
        overlap: the most windows that share a position.
        transposed: whether the windows lie in the output.
        resampling: a Lipschitz constant of the pooling or upsampling after the activation.
    """

    inputs: int
    outputs: int
    positions: int = 1
    uses: int = 1
    overlap: int = 1
    transposed: bool = False
    resampling: float = 1.0


class Layer(Pytree):
    """x -> sigma(A x + b), where sigma is an activation followed by any resampling."""

    kernel: Float[Array, "*taps inputs outputs"]
    bias: Float[Array, " outputs"] | None
    geometry: Geometry = static()
    activation: Activation = static(default=ACTIVATIONS["identity"])

    @property
    def gain(self) -> float:
        """A Lipschitz constant of sigma."""
        return self.activation.lipschitz * self.geometry.resampling

    @property
    def columns(self) -> Float[Array, "entries outputs"]:
        """A column for each output channel's filter."""
        return self.kernel.reshape(-1, self.kernel.shape[-1])

    @property
    def window(self) -> Float[Array, "rows columns"]:
        """The matrix that A applies in each window."""
        kernel = self.kernel.swapaxes(-1, -2) if self.geometry.transposed else self.kernel
        return kernel.reshape(-1, kernel.shape[-1])

    def norm(self, kind: str) -> Float[Array, ""]:
        """An upper bound on one of the norms that `Norms` lists."""
        geometry = self.geometry
        if kind == "bias":
            bias = jnp.zeros(1, self.kernel.dtype) if self.bias is None else self.bias
            return widen(math.sqrt(geometry.positions) * norm(bias), len(bias))
        if kind == "spectral":
            # Cutting x into windows stretches it by at most sqrt(overlap).
            by_window = math.sqrt(geometry.overlap) * _spectral(self.window)
            if self.kernel.shape[-2:] == self.columns.shape:
                return by_window
            # Each tap moves a channel to distinct positions, so it stretches nothing.
            taps = jnp.abs(self.kernel).reshape(-1, *self.kernel.shape[-2:])
            return jnp.minimum(by_window, widen(_spectral(taps.sum(0)), len(taps)))
        # Summing in two stages keeps the rounding margin small.
        sums = lax.optimization_barrier(jnp.sum(jnp.abs(self.columns), 0))
        total = geometry.uses * jnp.sum(sums) if kind == "l1" else norm(sums)
        return widen(total, sum(self.columns.shape))


def dense_layer(
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"] | None = None,
    activation: str | None = None,
) -> Layer:
    """Describe the layer x -> activation(x @ kernel + bias), for a decoder's `as_layers`.

    Args:
        kernel, bias: the layer's weights.
        activation: a name in `decoders.ACTIVATIONS`, or None.

    Returns:
        A layer, with those weights as its `kernel` and `bias`.
    """
    inputs, outputs = kernel.shape
    return Layer(kernel, bias, Geometry(inputs, outputs), activation_named(activation))


def _spectral(matrix: Float[Array, "rows columns"]) -> Float[Array, ""]:
    unit = magnitude(matrix)
    largest = jnp.linalg.svd(matrix / unit, compute_uv=False)[0]
    return widen(unit * largest, 2 * sum(matrix.shape))


@kernel
def measure(layers: Sequence[Layer]) -> Norms:
    """All the norms of these layers."""
    return Norms(*(jnp.stack([layer.norm(kind) for layer in layers]) for kind in KINDS))


@kernel
def lipschitz(layers: Sequence[Layer], scale: Array | None) -> Float[Array, ""]:
    """A Lipschitz constant of these layers in turn, with their outputs multiplied by `scale`."""
    factors = [layer.gain * layer.norm("spectral") for layer in layers]
    factors += [] if scale is None else [jnp.max(jnp.abs(scale))]
    # Mantissas and exponents are multiplied apart, so that no partial product leaves the range.
    product = jnp.ones_like(factors[0])
    total = jnp.int32(0)
    for mantissa, exponent in zip(*jnp.frexp(jnp.stack(factors)), strict=True):
        product, carried = jnp.frexp(product * mantissa)
        total += exponent + carried
    # A GPU's `ldexp` takes a power, which may be off by 4 eps. The widening has room for that.
    return widen(jnp.ldexp(product, total), 4 * len(factors))


def per_layer(norms: Norms, depth: int) -> dict[str, Float[np.ndarray, " layers"]]:
    """The kinds that a budget limits, each with an entry for every layer."""
    limits = {kind: own for kind in KINDS if (own := getattr(norms, kind)) is not None}
    for kind, own in limits.items():
        if np.shape(own) not in ((), (depth,)):
            raise ValueError(
                f"the budget has {len(own)} {kind} norms, but the decoder has {depth} layers"
            )
    return {kind: np.broadcast_to(own, depth) for kind, own in limits.items()}
