"""The tables of a trellis code, and how a string of symbols reads them."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcode._arguments import float_array, whole
from jaxcode._core import Pytree, decoder_precision, static


class Trellis(Pytree):
    """Symbols pass through a shift register, which names an entry of each step's table.

    The entries are coordinates along orthonormal axes. A product quantizer is the case in which
    the register holds one symbol.

    Attributes:
        tables: for each step, the coordinates that each value of the register stands for.
        axes: the direction of each coordinate, step by step. One that is all zeros is padding.
        gains: factors for the whole sum. If there are several, a last index picks one.
        branches: how many values a symbol has.

    References:
        - Marcellin and Fischer (1990), Trellis coded quantization of memoryless and Gauss-Markov
          sources.
        - Tseng et al. (2024), QTIP: quantization with trellises and incoherence processing.
    """

    tables: Float[Array, "steps entries run"]
    axes: Float[Array, "steps*run d"]
    gains: Float[Array, " levels"]
    branches: int = static()

    def __post_init__(self) -> None:
        names = "tables", "axes", "gains"
        self._set(**{name: float_array(name, getattr(self, name)) for name in names})
        self._set(branches=whole("branches", self.branches, 2))
        shapes = [getattr(self, name).shape for name in names]
        if [*map(len, shapes)] != [3, 2, 1] or min(map(min, shapes)) == 0:
            raise ValueError(f"tables, axes and gains need 3, 2 and 1 axes, not shapes {shapes}")
        steps, entries, run = self.tables.shape
        if len(self.axes) != steps * run or entries != self.branches ** max(1, self.span):
            raise ValueError(
                f"tables of shape {shapes[0]} need {steps * run} axes and a power of "
                f"{self.branches} entries"
            )

    @property
    def span(self) -> int:
        """How many symbols the register holds."""
        return round(math.log(self.tables.shape[1], self.branches))

    @property
    def sizes(self) -> tuple[int, ...]:
        """The range of each index: the symbols, and then the gain if there is a choice."""
        gain = (len(self.gains),) if len(self.gains) > 1 else ()
        return (self.branches,) * (len(self.tables) + self.span - 1) + gain

    def registers(self, indices: Int[Array, " factors"]) -> Int[Array, " steps"]:
        """The register at each step. Its oldest symbol is the most significant."""
        steps = len(self.tables)
        value = indices[:steps]
        for age in range(1, self.span):
            value = value * self.branches + indices[age : age + steps]
        return value

    def coordinates(self, indices: Int[Array, " factors"]) -> Float[Array, " steps*run"]:
        """What one string of indices stands for along the axes, before its gain."""
        steps, entries, run = self.tables.shape
        places = entries * np.arange(steps, dtype=np.int32) + self.registers(indices)
        return (
            self.tables.reshape(-1, run)
            .at[places]
            .get(mode="clip", wrap_negative_indices=False)
            .ravel()
        )

    def __call__(self, indices: Int[Array, " factors"]) -> Float[Array, " d"]:
        gain = self.gains[indices[-1] if len(self.gains) > 1 else 0]
        return gain * jnp.matmul(
            self.coordinates(indices), self.axes, precision=decoder_precision()
        )
