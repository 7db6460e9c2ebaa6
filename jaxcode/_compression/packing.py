"""The layout of a row's bytes, version 1.

Each index takes the fewest bits that hold its range. They follow one another with no gaps, least
significant bit first, and any bits that are left in the last byte are 0.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from jaxcode._core import is_traced, namespace
from jaxcode._rows import Data, Rows, Stored, as_array, blocks, is_array, is_stream
from jaxcode._scheme import Scheme, check_scheme
from jaxcode._union import parts_of
from jaxcode.sets._codes import in_range


@dataclasses.dataclass(frozen=True)
class Packing:
    """Where each index of a finite codebook lies among the bytes."""

    sizes: tuple[int, ...]

    @classmethod
    def of(cls, scheme: Scheme) -> Self:
        check_scheme(scheme)
        if parts_of(scheme):
            raise ValueError(
                "a union's codes have no layout in bytes. Pack with scheme.decoder.parts[-1], "
                "which the union's bound does not cover; or certify a quantizer on held-out rows"
            )
        if scheme.codebook.sizes is None:
            raise ValueError(
                f"only a finite codebook's codes fit in bytes, and {scheme.codebook} is not one; "
                "learn the scheme with quantizer, kmeans or product_quantizer"
            )
        return cls(tuple(map(int, scheme.codebook.sizes)))

    @functools.cached_property
    def widths(self) -> Int[np.ndarray, " factors"]:
        return np.array([(size - 1).bit_length() for size in self.sizes])

    @functools.cached_property
    def starts(self) -> Int[np.ndarray, " factors"]:
        return np.cumsum(self.widths) - self.widths

    @property
    def nbytes(self) -> int:
        return max(1, -(-int(self.widths.sum()) // 8))

    @property
    def is_full(self) -> bool:
        """Whether all bytes name a member."""
        powers = all(size & (size - 1) == 0 for size in self.sizes)
        return powers and self.widths.sum() == 8 * self.nbytes

    def pack(self, indices: Int[Array, "rows factors"]) -> UInt8[Array, "rows nbytes"]:
        xp = namespace(indices)
        owners = np.repeat(np.arange(len(self.sizes)), self.widths)
        places = np.arange(len(owners)) - self.starts[owners]
        bits = (indices[:, owners] >> places[None].astype(np.int32)) & 1
        bits = xp.pad(bits.astype(np.uint8), [(0, 0), (0, 8 * self.nbytes - len(owners))])
        return xp.packbits(bits, 1, bitorder="little")

    def unpack(self, packed: UInt8[Any, "rows nbytes"]) -> Int[Any, "rows factors"]:
        wide = packed.astype(np.uint32)
        if (self.widths == 8).all():
            return wide.astype(np.int32)
        first, skipped = np.divmod(self.starts, 8)

        def part(step: int) -> Any:
            byte = wide[:, np.minimum(first + step, self.nbytes - 1)]
            shift = np.minimum(abs(8 * step - skipped), 32).astype(np.uint32)[None]
            return byte << shift if step else byte >> shift

        reach = max(1, -(-int((skipped + self.widths).max()) // 8))
        joined = sum(map(part, range(1, reach)), part(0))
        return (joined & (2**self.widths - 1).astype(np.uint32)[None]).astype(np.int32)

    def names_member(self, packed: UInt8[Any, "rows nbytes"]) -> Bool[Any, " rows"]:
        used = int(self.widths.sum()) - 8 * (self.nbytes - 1)
        is_clean = packed[:, -1].astype(np.int32) < 2**used
        return is_clean & in_range(self.sizes, self.unpack(packed))


def packed_rows(packing: Packing, packed: Data) -> Stored:
    """Checked bytes: an array with any leading axes, or a stream that is checked as it is read."""
    if is_array(packed) and not is_stream(packed, "packed", (packing.nbytes,)):
        return _checked(packing, packed, "packed", 0)
    if not is_array(packed):
        raise ValueError("packed must be one array or batches, not shards")

    def batches() -> Iterator[Any]:
        first = 0
        for number, batch in enumerate(packed() if callable(packed) else packed):  # type: ignore[arg-type]
            yield (checked := _checked(packing, batch, f"batch {number} of packed", first))
            first += len(checked)

    return Rows.of(batches(), "packed").values


def _checked(packing: Packing, packed: object, name: str, first: int) -> UInt8[Any, "... nbytes"]:
    advice = f"for raw bytes, use numpy.frombuffer(raw, 'uint8').reshape(-1, {packing.nbytes})"
    if isinstance(packed, bytes | bytearray | memoryview):
        raise ValueError(f"{name} must be an array; {advice}")
    array = as_array(packed, name)
    if array.dtype != np.uint8:
        raise ValueError(f"{name} must hold uint8, as compress gives, not {array.dtype}")
    if array.shape[-1:] != (packing.nbytes,):
        raise ValueError(
            f"{name} must have {packing.nbytes} bytes in each row for this scheme, "
            f"but has shape {array.shape}"
        )
    if packing.is_full or is_traced(array):
        return array
    for start, block in blocks(array.reshape(-1, packing.nbytes)):
        if not (fine := packing.names_member(block)).all():
            raise ValueError(
                f"row {first + start + np.argmin(fine)} of packed names no member of the codebook: "
                "it is damaged, or came from another scheme"
            )
    return array
