"""Networks with few enough weights for a given number of rows to pay for."""

import itertools
import math
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from jaxcode.decoders import MLP, Conv, ConvLayer
from jaxcode.decoders._conv import doublings, spatial_axes

_ROWS_PER_WEIGHT = 60


def small_networks(k: int, shape: tuple[int, ...], n: int, key: PRNGKeyArray) -> list[Any]:
    """Untrained networks with no biases: a convolutional one, and dense ones if they are small."""
    width = math.prod(shape)
    budget = n / _ROWS_PER_WEIGHT
    networks: list[Any] = []
    if width >= 16 and width > k and len(shape) <= 4:
        # A flat row whose length is a square is most often an image.
        side = math.isqrt(width)
        networks.append(
            _convolutional(k, (side, side) if shape == (side * side,) else shape, budget, key)
        )
    for widths in ([k, width], [k, 2 * k + 6, width]):
        weights = sum(a * b for a, b in itertools.pairwise(widths))
        if weights <= 4 * budget or not networks:
            networks.append(MLP(widths, key=key, activation="gelu", bias=False))
    return networks


def _convolutional(k: int, shape: tuple[int, ...], budget: float, key: PRNGKeyArray) -> Conv:
    """The code is the coarsest grid, if it fits one, and each layer doubles the grid."""
    axes = spatial_axes(shape, None)
    extent, layers = doublings(shape[:axes], k)

    def build(channels: int) -> Conv:
        plan: list[ConvLayer] = [layer.replace(channels=channels) for layer in layers[:-1]]
        plan.append(layers[-1].replace(channels=math.prod(shape[axes:])))
        positions = math.prod(extent)
        own = {"channels": -(-k // positions), "dense": k % positions != 0}
        return Conv(k, shape, key=key, plan=plan, bias=False, **own)  # type: ignore[arg-type]

    def weights(channels: int) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(lambda: build(channels))))

    return build(next((channels for channels in (8, 6, 4, 3, 2) if weights(channels) <= budget), 1))
