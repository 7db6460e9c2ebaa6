"""The decoder of a product quantizer."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode._arguments import float_array, whole
from jaxcode._core import static
from jaxcode.decoders._decoder import Decoder
from jaxcode.decoders._norms import Geometry, Layer
from jaxcode.sets import Basis, Product, Set


class Blockwise(Decoder):
    """A block-diagonal linear map, stored without its zeros.

    The d coordinates are cut into `blocks` runs, as by `numpy.array_split`. A code holds k entries
    for each block, and they combine the k rows of `atoms` on that block's run alone.

    >>> Blockwise([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], 2)(jnp.array([1.0, 0, 0, 1])).tolist()
    [1.0, 2.0, 6.0]
    """

    atoms: Float[Array, "k d"]
    blocks: int = static()

    def __init__(self, atoms: Float[ArrayLike, "k d"], blocks: int) -> None:
        self._set(atoms=atoms, blocks=blocks)
        self.__post_init__()

    def __post_init__(self) -> None:
        self._set(atoms=float_array("atoms", self.atoms), blocks=whole("blocks", self.blocks))
        if self.atoms.ndim != 2 or len(self.atoms) == 0 or self.atoms.shape[1] < self.blocks:
            raise ValueError(
                f"atoms must have shape (k, d) with d >= {self.blocks}, not {self.atoms.shape}"
            )

    def __call__(self, code: Float[Array, " code"]) -> Float[Array, " d"]:
        parts = code.reshape(self.blocks, -1), self._split(self.atoms)
        return self._join(jnp.einsum("bk,bkw->bw", *parts, precision="highest"))

    def _member(self, codebook: Set, indices: Int[Array, " factors"], dtype: Any) -> Array:
        if not (isinstance(codebook, Product) and self._follows(codebook)) or not all(
            isinstance(factor, Basis) for factor in codebook.sets
        ):
            return super()._member(codebook, indices, dtype)
        return self._join(jax.vmap(lambda atoms, i: atoms[i])(self._split(self.atoms), indices))

    @property
    def _code_dim(self) -> int:
        return self.blocks * len(self.atoms)

    @property
    def _layers(self) -> tuple[Layer, ...]:
        # Each block is a part of `atoms`, so no norm of the whole matrix is above theirs.
        return (Layer(self.atoms, None, Geometry(self._code_dim, self.atoms.shape[1])),)

    def _with_layers(self, layers: Sequence[Layer]) -> Self:
        return self.replace(atoms=layers[0].kernel)

    def _follows(self, codebook: Product) -> bool:
        """Whether the codebook has one factor for each block."""
        return all(factor.dim == len(self.atoms) for factor in codebook.sets)

    @property
    def _real(self) -> np.ndarray:
        """Which places are coordinates, when every run is padded to the longest."""
        lengths = np.array([len(run) for run in runs(self.atoms.shape[1], self.blocks)])
        return np.arange(lengths[0]) < lengths[:, None]

    def _split(self, rows: Float[Array, "rows d"]) -> Float[Array, "blocks rows run"]:
        real = self._real
        if not real.all():
            rows = jnp.zeros((len(rows), real.size), rows.dtype).at[:, real.ravel()].set(rows)
        return rows.reshape(len(rows), *real.shape).transpose(1, 0, 2)

    def _join(self, parts: Float[Array, "blocks run"]) -> Float[Array, " d"]:
        return parts.ravel() if self._real.all() else parts[self._real]


def runs(width: int, blocks: int) -> list[np.ndarray]:
    """The coordinates of each block."""
    return np.array_split(np.arange(width), blocks)
