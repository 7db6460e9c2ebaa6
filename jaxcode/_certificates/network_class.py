"""The class of networks that a decoder belongs to: from a budget, or read off its weights."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcode._core import FLOAT64_MARGIN
from jaxcode._scheme import Scheme
from jaxcode.decoders import Norms
from jaxcode.decoders._budget import limits_of
from jaxcode.decoders._norms import KINDS, Layer, per_layer

_RATIO = 2**0.25  # Of the grid to which norms that were read off the weights are rounded up.
_SMALLEST = 1e-30
_IMPLIED_BY = {"l1": (), "filters": ("l1",), "spectral": ("l1", "filters"), "bias": ()}


@dataclasses.dataclass(frozen=True)
class Limits:
    """Limits that hold for a decoder, and the share of delta that choosing them leaves."""

    code_norm: float
    norms: Float[np.ndarray, " layers"]
    bias_norms: Float[np.ndarray, " layers"]
    share: float


class NetworkClass:
    """A scheme's layers and norms. Build it from a float64 scheme, with x64 on."""

    def __init__(self, scheme: Scheme, budget: Norms | None) -> None:
        self.layers: Sequence[Layer] = scheme.decoder.as_layers()
        self.measured = per_layer(scheme.decoder.norms, len(self.layers))
        self.gains = [float(gain) for gain in scheme.decoder.gains]
        self.code_norm = float(scheme.codebook.max_norm) * FLOAT64_MARGIN
        self.fixed = None if budget is None else limits_of(budget, scheme.decoder)
        for depth, limits in enumerate(self.fixed or ()):
            for kind, limit in limits.items():
                # The measured norm has a margin of its own, which `limits` adds to the budget.
                if not self.measured[kind][depth] <= limit * FLOAT64_MARGIN:
                    raise ValueError(
                        f"layer {depth} is outside the budget: its {kind} norm is "
                        f"{self.measured[kind][depth]:.7g}, and the limit is {limit:.7g}"
                    )
        if not all(np.isfinite(self.measured[kind]).all() for kind in KINDS):
            raise ValueError("the decoder's weights are not finite")

    @property
    def widths(self) -> list[int]:
        """Widths whose products are at least the numbers of entries in the layers' matrices."""
        each = [(layer.geometry, layer.kernel.shape[-1]) for layer in self.layers]
        return [each[0][0].inputs, *(max(g.outputs, g.positions * c) for g, c in each)]

    @property
    def output_norms(self) -> list[float]:
        """A bound on the norm of each layer's output, or infinity."""
        return [
            max(map(abs, layer.activation.range)) * math.sqrt(layer.geometry.outputs)
            for layer in self.layers
        ]

    def limits(self, kind: str) -> Limits:
        """Limits of this kind: the budget's where it has them, and grid points elsewhere.

        The grid points are _RATIO^i for whole i. Taken in the order 0, -1, 1, -2, ..., the j-th
        gets 1 / ((j + 1)(j + 2)) of delta, and these shares sum to 1.
        """
        share = 1.0

        def on_grid(value: float) -> float:
            nonlocal share
            index = math.ceil(math.log(max(value, _SMALLEST) * FLOAT64_MARGIN, _RATIO))
            place = 2 * index if index >= 0 else -2 * index - 1
            share /= (place + 1) * (place + 2)
            return _RATIO**index

        def limit(kind: str, depth: int, factor: float = 1.0) -> float:
            fixed = self.fixed[depth] if self.fixed else {}
            given = [fixed[own] for own in (kind, *_IMPLIED_BY[kind]) if own in fixed]
            return (
                min(given) * FLOAT64_MARGIN
                if given
                else on_grid(self.measured[kind][depth] * factor)
            )

        # The codebook's scale may have been learned too. Shrinking the codebook to norm 1 moves
        # that scale into the first layer, if its norm is to be paid for anyway.
        budgeted = bool(self.fixed and {kind, *_IMPLIED_BY[kind]} & set(self.fixed[0]))
        code_norm, scale = (self.code_norm, 1.0) if budgeted else (1.0, self.code_norm)
        norms = [limit(kind, j, scale if j == 0 else 1.0) for j in range(len(self.layers))]
        biases = [
            0.0 if own.bias is None else limit("bias", j) for j, own in enumerate(self.layers)
        ]
        return Limits(code_norm, np.array(norms), np.array(biases), share)

    def covering_arguments(self, limits: Limits, *, l1: bool) -> dict[str, Any]:
        """The arguments of `bounds.network_covering` for this class."""
        layers = self.layers
        return {
            "code_norm": limits.code_norm,
            "widths": self.widths,
            "norms": limits.norms,
            "lipschitz": self.gains,
            "l1": l1,
            "bias_norms": limits.bias_norms,
            "at_zero": [abs(x.activation.at_zero) * x.geometry.outputs**0.5 for x in layers],
            "output_norms": self.output_norms,
            "parameters": None if l1 else [(x.kernel.size, x.kernel.shape[-1]) for x in layers],
        }

    @property
    def dense(self) -> bool:
        """Whether no layer shares a weight between positions."""
        return all(layer.kernel.ndim == 2 and layer.geometry.uses == 1 for layer in self.layers)

    def budgets(self, kind: str) -> bool:
        """Whether the budget limits this kind of norm in every layer."""
        return self.fixed is not None and all(kind in limits for limits in self.fixed)
