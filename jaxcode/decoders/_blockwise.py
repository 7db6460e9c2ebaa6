"""The decoder of a product quantizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxcode._arguments import points_array, whole
from jaxcode._core import decoder_precision, static
from jaxcode.decoders._decoder import Decoder, is_block_diagonal
from jaxcode.decoders._norms import Geometry, Layer
from jaxcode.sets import Set
from jaxcode.sets._set import structure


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
        self._set(atoms=points_array("atoms", self.atoms), blocks=whole("blocks", self.blocks))
        if self.atoms.ndim != 2 or len(self.atoms) == 0 or self.atoms.shape[1] < self.blocks:
            raise ValueError(
                f"atoms must have shape (k, d) with d >= {self.blocks}, not {self.atoms.shape}"
            )

    def __call__(self, code: Float[Array, " code"]) -> Float[Array, " d"]:
        parts = code.reshape(self.blocks, -1), self._blocks()
        return self._join(jnp.einsum("bk,bkw->bw", *parts, precision=decoder_precision()))

    def decode_member(
        self, codebook: Set, indices: Int[Array, " factors"], dtype: DTypeLike
    ) -> Float[Array, " d"]:
        if not picks_one_atom_per_block(self, codebook):
            return super().decode_member(codebook, indices, dtype)
        return self._join(jax.vmap(lambda atoms, index: atoms[index])(self._blocks(), indices))

    @property
    def code_dim(self) -> int:
        return self.blocks * len(self.atoms)

    def as_layers(self) -> tuple[Layer, ...]:
        # Each block is a part of `atoms`, so no norm of the whole matrix is above theirs.
        return (Layer(self.atoms, None, Geometry(self.code_dim, self.atoms.shape[1])),)

    def with_layers(self, layers: Sequence[Layer]) -> Self:
        return self.replace(atoms=layers[0].kernel)

    def _offsets(self, codebook: Set) -> tuple[str, ...]:
        return ("atoms",) if picks_one_atom_per_block(self, codebook) else ()

    def _blocks(self) -> Float[Array, "blocks k run"]:
        return split_runs(self.atoms, self.blocks)

    def _join(self, parts: Float[Array, "blocks run"]) -> Float[Array, " d"]:
        real = _real_places(self.atoms.shape[1], self.blocks)
        return parts.ravel() if real.all() else parts[real]


def runs(width: int, blocks: int) -> list[np.ndarray]:
    """The coordinates of each block."""
    return np.array_split(np.arange(width), blocks)


def split_runs(rows: Float[Array, "rows d"], blocks: int) -> Float[Array, "blocks rows run"]:
    """Each block's part of the rows, padded with zeros to the longest."""
    real = _real_places(rows.shape[1], blocks)
    if not real.all():
        rows = jnp.zeros((len(rows), real.size), rows.dtype).at[:, real.ravel()].set(rows)
    return rows.reshape(len(rows), *real.shape).transpose(1, 0, 2)


def has_factor_per_block(decoder: Decoder, codebook: Set) -> bool:
    """Whether the codebook is a product whose factors each decode to one block alone."""
    factors = structure(codebook).factors
    if not (factors and is_block_diagonal(decoder)):
        return False
    return all(factor.dim == len(decoder.as_layers()[0].kernel) for factor in factors)


def picks_one_atom_per_block(decoder: Decoder, codebook: Set) -> bool:
    """Whether those factors are one-hot too, as in a product quantizer."""
    factors = structure(codebook).factors or ()
    return has_factor_per_block(decoder, codebook) and all(
        structure(factor).is_one_hot for factor in factors
    )


def _real_places(width: int, blocks: int) -> Bool[np.ndarray, "blocks run"]:
    """Which places are coordinates, when every run is padded to the longest."""
    lengths = np.array([len(run) for run in runs(width, blocks)])
    return np.arange(lengths[0]) < lengths[:, None]
