"""The decoder of a quantizer: a sum of table entries, which a network may then correct."""

from __future__ import annotations

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from jaxcode._arguments import float_array, whole
from jaxcode._core import decoder_precision, static
from jaxcode.decoders._decoder import Decoder
from jaxcode.decoders._mlp import MLP
from jaxcode.decoders._trellis import Trellis
from jaxcode.sets import Grid, Set
from jaxcode.sets._codes import split
from jaxcode.sets._set import structure

_UNROLLED_STAGES = 16  # A sum of separate look-ups is faster than one, but slower to compile.


class Quantizer(Decoder):
    """f(h) = mean + y + network(y @ features), where y is the sum of what the indices h name.

    The first indices name one centre in each stage, and the rest are read by the trellises in turn.
    `jaxcode.quantizer` learns one.

    Attributes:
        mean: the origin of the sums.
        centres: those of the residual stages, of which there may be none.
        trellises: each codes what the parts before it leave, by its `tables` of coordinates along
            its orthonormal `axes`. The method "product" has one, with a table for each byte.
        features: the k directions of y that the network sees, or None.
        network: the correction, or None.
        limits: the least and the greatest value of each entry, to which rows are clipped; or None.
        beam: the width that `solvers.Beam` uses by default.

    >>> decoder = Quantizer([1.0, 1.0], [[[0.0, 0.0], [4.0, 0.0]], [[0.0, 0.0], [0.0, 2.0]]])
    >>> decoder(jnp.array([1.0, 1.0])).tolist(), decoder.method, decoder.sizes
    ([5.0, 3.0], 'residual', (2, 2))
    """

    mean: Float[Array, " d"]
    centres: Float[Array, "stages size d"]
    trellises: tuple[Trellis, ...] = ()
    features: Float[Array, "d k"] | None = None
    network: MLP | None = None
    limits: Float[Array, "2 d"] | None = None
    beam: int = static(default=4)

    def __post_init__(self) -> None:
        self._set(mean=float_array("mean", self.mean), centres=float_array("centres", self.centres))
        self._set(trellises=tuple(self.trellises), beam=whole("beam", self.beam))
        shape = self.centres.shape
        if len(shape) != 3 or self.mean.shape != shape[2:] or 0 in shape[1:]:
            raise ValueError(
                "mean and centres must have shapes (d,) and (stages, size, d), "
                f"not {self.mean.shape} and {shape}"
            )
        if any(own.axes.shape[1] != shape[2] for own in self.trellises) or not self.sizes:
            raise ValueError(f"a Quantizer needs a stage or a trellis, each for {shape[2]} entries")
        if (self.features is None) != (self.network is None):
            raise ValueError("features and network go together")
        if self.network is not None:
            self._set(features=(features := float_array("features", self.features)))
            widths = self.network.widths
            if features.shape != (shape[2], widths[0]) or widths[-1] != shape[2]:
                raise ValueError(f"the network must map y @ features to {shape[2]} entries")
        if self.limits is not None:
            self._set(limits=float_array("limits", self.limits))
            if np.shape(self.limits) != (2, shape[2]):
                raise ValueError(f"limits must have shape (2, {shape[2]})")

    @property
    def method(self) -> str:
        """Which of `quantizer`'s methods this is."""
        if self.network is not None:
            return "neural"
        if not self.trellises:
            return "residual"
        return "trellis" if len(self.centres) or self.trellises[0].span > 1 else "product"

    @property
    def sizes(self) -> tuple[int, ...]:
        """The range of each index. The codebook is `sets.Grid(sizes)`."""
        stages, size, _ = self.centres.shape
        return sum((own.sizes for own in self.trellises), (size,) * stages)

    @property
    def code_dim(self) -> int:
        return len(self.sizes)

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, " d"]:
        return row_for(self, table_sum(self, Grid(self.sizes).locate(code)))

    def decode_member(
        self, codebook: Set, indices: Int[Array, " factors"], dtype: DTypeLike
    ) -> Float[Array, " d"]:
        if not is_own_grid(self, codebook):
            return super().decode_member(codebook, indices, dtype)
        return row_for(self, table_sum(self, indices))

    def trainable_weights(self) -> PyTree:
        # The axes must stay orthonormal for the search.
        tables = tuple(own.tables for own in self.trellises)
        centres = self.centres if len(self.centres) else None
        return self.mean, centres, tables, self.network and self.network.layers

    def with_weights(self, trainable: PyTree) -> Self:
        mean, centres, tables, layers = trainable
        pairs = zip(self.trellises, tables, strict=True)
        return self.replace(
            mean=mean,
            centres=self.centres if centres is None else centres,
            trellises=tuple(own.replace(tables=new) for own, new in pairs),
            network=self.network and self.network.with_weights(layers),
        )

    def _offsets(self, codebook: Set) -> tuple[str, ...]:
        return ("mean",) if self.limits is None else ("mean", "limits")

    def _quantizer(self) -> Self:
        return self

    def __repr__(self) -> str:
        try:
            bits = math.log2(math.prod(self.sizes))
            megabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self)) / 1e6
        except (AttributeError, ValueError):  # The leaves are placeholders, as in a tree of axes.
            return super().__repr__()
        return (
            f"Quantizer({self.method!r}, {bits / 8:g} bytes a row, {len(self.centres)} stages, "
            f"{megabytes:.2g} MB of weights)"
        )


def as_quantizer(decoder: Decoder) -> Quantizer | None:
    """The decoder itself, if it has a quantizer's parts and decodes as they say."""
    return decoder._quantizer()


def is_own_grid(decoder: Quantizer, codebook: Set) -> bool:
    """Whether the codebook's members are the decoder's indices."""
    return bool(structure(codebook).whole) and codebook.sizes == decoder.sizes


def table_sum(decoder: Quantizer, indices: Int[Array, " factors"]) -> Float[Array, " d"]:
    """y: the sum of the centres and of the trellises' entries."""
    stages = len(decoder.centres)
    labels, *strings = split(indices, [stages, *(len(own.sizes) for own in decoder.trellises)], 0)
    if stages <= _UNROLLED_STAGES:
        parts = [decoder.centres[stage, labels[stage]] for stage in range(stages)]
    else:
        parts = [decoder.centres[np.arange(stages), labels].sum(0)]
    parts += [own(string) for own, string in zip(decoder.trellises, strings, strict=True)]
    return sum(parts[1:], parts[0])


def row_for(decoder: Quantizer, y: Float[Array, " d"]) -> Float[Array, " d"]:
    """The row for a `table_sum`."""
    return clipped(decoder, corrected(decoder, y))


def clipped(decoder: Quantizer, row: Float[Array, " d"]) -> Float[Array, " d"]:
    """The row within the decoder's limits."""
    return row if decoder.limits is None else jnp.clip(row, *decoder.limits)


def corrected(decoder: Quantizer, y: Float[Array, " d"]) -> Float[Array, " d"]:
    """The row for a `table_sum`, before it is clipped."""
    if decoder.network is not None and decoder.features is not None:
        y = y + decoder.network(jnp.matmul(y, decoder.features, precision=decoder_precision()))
    return y + decoder.mean
