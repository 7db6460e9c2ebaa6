"""Checked, weighted training rows, which are read a chunk at a time and never copied whole."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode._core import Mask, is_traced, kernel, namespace
from jaxcode._rows.alignment import aligned, repeated
from jaxcode._rows.checks import blocks, each_row, fingerprint, require_finite, squared_lengths
from jaxcode._rows.chunks import chunks, read
from jaxcode._rows.frames import column_names
from jaxcode._rows.inputs import Data, Rows, as_rows, row_shape, row_width, working_type
from jaxcode._rows.intake import as_source, expect_rows, shares_of
from jaxcode._rows.layout import on_host
from jaxcode._rows.masks import as_mask, filled, mask_for, with_gaps
from jaxcode._rows.precision import harmful_noise
from jaxcode._rows.residence import fetch, keep_on_device
from jaxcode._rows.shards import Shards, spread_out
from jaxcode._rows.source import is_array, storage
from jaxcode._rows.sparse import Products
from jaxcode._rows.spool import spooled
from jaxcode._rows.stream import Stream

# A default radius is this many times what the training rows need.
ROOM = 10
_MANY_ROWS = 2**20  # Shuffling more than this for a small draw would be most of the work.
_FAR = 32  # A row is far if its part of the variance is that of this many rows of a sample.


class TrainingBatch(NamedTuple):
    """Some training rows, for a learner to sum over.

    Attributes:
        rows: flat and finite. An entry that was not observed holds its column's mean.
        shares: each row's part of the risk. They sum to 1 over all batches, and are 0 for padding.
        mask: None, or a weight for each entry.
        codes: each row's code in the present scheme; for a finite codebook, `Encoding.indices`.
    """

    rows: Float[Array, "rows d"]
    shares: Float[Array, " rows"]
    mask: Mask
    codes: Any = None


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """Finite rows, and their shares of the risk, which sum to 1."""

    rows: Rows
    shares: Float[np.ndarray, " rows"]
    fingerprint: int = 0
    mask: Rows | None = None  # With one, unobserved entries of `rows` are their columns' means.
    noise: float = 0.0  # With a mask, what `harmful_noise` said before `rows` were cast.
    columns: tuple[str, ...] | None = None

    @classmethod
    def of(
        cls,
        data: Data,
        weights: ArrayLike | None,
        mask: ArrayLike | None = None,
        *,
        spread: bool = False,
        gaps: bool = False,
    ) -> "TrainingSet":
        """Check what the user passed.

        Args:
            spread: whether batches, shards and sparse rows are welcome as they are.
            gaps: whether a frame's missing values and an array's masked entries make a mask.
        """
        columns = column_names(data)
        if gaps:
            data, mask = with_gaps(data, mask, columns, nan=True)
        rows = as_source(data)
        columns = columns or storage(rows).columns
        if storage(rows).matrix is not None and not spread:
            rows = as_rows(rows)
        if is_traced((rows, weights)) or isinstance(mask, jax.core.Tracer):
            raise ValueError(
                "an argument is traced, but this runs outside jit, vmap and grad; "
                "for a training step that runs inside them, see jaxcode.training"
            )
        spans = isinstance(rows, jax.Array) and not rows.is_fully_addressable
        if (spans or not is_array(rows)) and not spread:
            raise ValueError("this function takes one array, not batches or shards")
        if isinstance(rows, Stream):
            rows.require_passes()
        rows = spread_out(rows) if spread else rows
        if mask is None:
            mark = require_finite(rows)
            return cls(rows, np.asarray(shares_of(weights, rows)), mark, columns=columns)
        mask = _training_mask(mask, rows)
        shares = np.asarray(shares_of(weights, rows))
        whole = filled(rows, mask, shares, columns)
        return cls(whole, shares, require_finite(whole), mask, harmful_noise(rows, mask), columns)

    @property
    def weights(self) -> Float[np.ndarray, " rows"] | None:
        """The shares, as `risk` takes them for these rows."""
        if self.shares.strides == (0,):
            return None
        if isinstance(self.rows, Shards) and self.rows.own:
            return self.shares[self.rows.numbers]
        return self.shares

    @property
    def dtype(self) -> np.dtype:
        return working_type(self.rows)

    @property
    def matrix(self) -> Any:
        """The rows as SciPy's `csr_array`, if they are sparse and have no mask."""
        return storage(self.rows).matrix

    @property
    def width(self) -> int:
        return row_width(self.rows)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return row_shape(self.rows)

    @functools.cached_property
    def count(self) -> int:
        """How many rows have a positive weight."""
        return int(np.count_nonzero(self.shares))

    def expect_atoms(self, k: int) -> None:
        """Declare a job that learns k atoms from these rows."""
        expect_rows(self.rows, self.mask, k * self.width, k, linear=True)
        self.keep_on_device()

    def keep_on_device(self) -> None:
        """Before several passes: give an accelerator a copy of what fits there."""
        for own in (self.rows, self.mask, self.shares) if self.matrix is None else ():
            keep_on_device(own)

    def spooled(self) -> "TrainingSet":
        """The same rows, of which any can be read at any time."""
        if storage(self.rows).random_access:
            return self
        rows = spooled(self.rows)
        mask = None if self.mask is None else spooled(self.mask)
        # A source may give its rows in a new order on each pass.
        mark = fingerprint(rows)[0] if storage(rows).lasting else 0
        return dataclasses.replace(self, rows=rows, mask=mask, fingerprint=mark)

    def is_unchanged(self) -> bool:
        """Whether the rows are still those that were checked."""
        return isinstance(self.rows, jax.Array) or fingerprint(self.rows)[0] == self.fingerprint

    def less(self, origin: Float[np.ndarray, " d"]) -> "TrainingSet":
        """A copy of the rows, from which `origin` is subtracted before they are cast."""
        rows = np.empty(self.rows.shape, self.dtype)
        np.subtract(self.rows, origin.reshape(self.row_shape), rows, dtype=np.float64)
        return dataclasses.replace(self, rows=rows, fingerprint=require_finite(rows))

    def holding(self, rows: Rows, mask: Rows | None) -> "TrainingSet":
        """Other values for the same rows."""
        mark = require_finite(rows) if storage(rows).lasting else 0
        return dataclasses.replace(self, rows=rows, mask=mask, fingerprint=mark, noise=0.0)

    def read(self, which: slice | np.ndarray, size: int = 0) -> Float[np.ndarray, "size d"]:
        """Some flat rows on the host in the working type, padded with zeros up to `size`."""
        return read(self.rows, which, self.dtype, size)

    def read_mask(
        self, which: slice | np.ndarray, size: int = 0
    ) -> Float[np.ndarray, "size d"] | None:
        """The weights of those rows' entries, if there is a mask."""
        return None if self.mask is None else read(self.mask, which, self.dtype, size)

    def fetch(
        self, which: slice | np.ndarray, size: int = 0
    ) -> tuple[Float[Array | np.ndarray, "size d"], Float[Array | np.ndarray, "size d"] | None]:
        """`read` and `read_mask`, for a kernel: from an accelerator's memory, if they are there."""
        mask = None if self.mask is None else fetch(self.mask, which, self.dtype, size)
        return fetch(self.rows, which, self.dtype, size), mask

    def chunks(self, most: int) -> Iterator[TrainingBatch]:
        """Padded chunks of rows, shares and mask, with at most so many rows."""
        if not storage(self.rows).random_access:
            for first, block, seen in aligned(blocks(self.rows), [self.mask]):
                block = block.astype(self.rows.dtype, copy=False)
                own = self.shares[first : first + len(block)]
                yield from TrainingSet(block, own, mask=seen).chunks(most)
            return
        for which, size in chunks(len(self.rows), most):
            rows, mask = self.fetch(which, size)
            shares = fetch(self.shares, which, self.dtype, size)[:, 0]
            if self.count < len(self.shares):  # Squaring an idle row might overflow.
                on_cpu = namespace(rows, shares) is np
                rows = (
                    np.where(shares[:, None] > 0, rows, 0)
                    if on_cpu
                    else _idle_as_zeros(rows, shares)
                )
            yield TrainingBatch(rows, shares, mask)  # type: ignore[arg-type]

    def weighted_blocks(self) -> Iterator[TrainingBatch]:
        """The rows that have a share, on the host, a block at a time, with no padding or mask."""
        for first, block in blocks(self.rows):
            shares = self.shares[first : first + len(block)].astype(self.dtype)
            which = slice(None) if shares.all() else np.flatnonzero(shares)
            if shares.any():
                yield TrainingBatch(read(block, which, self.dtype), shares[which], None)  # type: ignore[arg-type]

    def each(self, function: Callable[[Any], Any]) -> np.ndarray:
        """One value per row, from a function of flat rows, as for `each_row`."""
        return each_row(function, self.rows)

    def anywhere(self, flag: bool) -> bool:
        """Whether any process that holds the rows says so."""
        return bool(storage(self.rows).total(np.array([float(flag)])).any())

    def require(self, holds: Callable[[np.ndarray], Any], complaint: str) -> None:
        """Raise, naming the first row for which a condition fails."""
        if not (fine := self.each(holds)).all():
            raise ValueError(f"row {np.argmin(fine)} of data {complaint}")

    def longest(self) -> float:
        """The largest norm of a row with a positive weight, or 1 if that is 0."""
        sparse = self.matrix is not None
        squares = (
            Products(self.matrix, self.dtype).squares if sparse else self.each(squared_lengths)
        )
        return float(np.sqrt(squares[self.shares > 0].max())) or 1.0

    def sample(self, random: np.random.Generator, size: int) -> "TrainingSet":
        """At most `size` rows that stand for all of them."""
        if len(self.rows) <= size:
            # Batches and shards are gathered, since a sample is read many times over.
            if is_array(self.rows):
                return self
            return self._subset(slice(None), self.shares)
        if self.count <= size:
            which = np.flatnonzero(self.shares)
            return self._subset(which, self.shares[which])
        which, counts = np.unique(self.draw(random, size), return_counts=True)
        return self._subset(which, counts / size)

    def sample_with_far_rows(self, random: np.random.Generator, size: int) -> "TrainingSet":
        """A `sample`, joined by the rows that are too far out to miss, with their own shares."""
        sample = self.sample(random, size)
        if self.count <= size:
            return sample
        centre = np.median(np.asarray(sample.read(slice(2 * _FAR))), 0)

        squares = self.each(lambda rows: squared_lengths(rows - centre[None]))
        parts = self.shares * np.where(self.shares > 0, squares, 0)
        far = parts > _FAR / size * parts.sum()
        if not far.any() or far.sum() == self.count:
            return sample
        rest = dataclasses.replace(self, shares=np.where(far, 0, self.shares))
        which, counts = np.unique(rest.draw(random, size - far.sum()), return_counts=True)
        shares = np.r_[counts / counts.sum() * rest.shares.sum(), self.shares[far]]
        which = np.r_[which, np.flatnonzero(far)]
        return self._subset(which, shares)

    def _subset(
        self, which: slice | np.ndarray, shares: Float[np.ndarray, " few"]
    ) -> "TrainingSet":
        rows, mask = self.fetch(which)
        return TrainingSet(rows, shares, 0, mask)

    def draw(self, random: np.random.Generator, size: int) -> Int[np.ndarray, " size"]:
        """`size` row numbers in random order, each as often as its share says, to within 1."""
        if self.weights is None and len(self.shares) > max(_MANY_ROWS, 64 * size):
            return random.choice(len(self.shares), size, replace=False)
        order = random.permutation(np.flatnonzero(self.shares))
        edges = np.cumsum(self.shares[order])
        marks = (np.arange(size) + random.uniform(0.001, 0.999)) / size * edges[-1]
        return random.permutation(order[np.searchsorted(edges, marks)])

    def stream(self, random: np.random.Generator, size: int) -> Iterator[Int[np.ndarray, " size"]]:
        """Endless blocks of `size` row numbers, running through one shuffled pass after another."""
        waiting = np.zeros(0, int)
        count = self.count
        while True:
            while len(waiting) < size:
                waiting = np.concatenate([waiting, self.draw(random, count)])
            yield waiting[:size]
            waiting = waiting[size:]


def _training_mask(mask: Data, rows: Rows) -> Rows:
    """A checked mask with an entry for each row: on the host, or sharded as the rows are."""
    mask = on_host(mask) if isinstance(mask, jax.Array) else mask
    # A sharded array has one mask for all processes, as it has one array of weights.
    whole = isinstance(rows, Shards) and not rows.own and is_array(mask)
    checked = as_mask(mask, len(rows), row_shape(rows)) if whole else mask_for(mask, rows)  # type: ignore[arg-type]
    if isinstance(checked, Stream):
        checked.require_passes()
    if not is_array(checked):
        return checked
    checked = np.asarray(checked)
    if not isinstance(rows, Shards):
        return repeated(checked, len(rows)) if len(checked) == 1 else checked
    own = repeated(checked, len(rows))[rows.numbers] if whole else repeated(checked, rows.own_count)
    return rows.holding(rows.alike(own))


@kernel
def _idle_as_zeros(rows: Float[Array, "rows d"], shares: Float[Array, " rows"]) -> Array:
    return jnp.where(shares[:, None] > 0, rows, 0)
