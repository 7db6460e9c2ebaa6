"""`Rows`: what every public function turns its input into, once, at the door."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcode._core import MOST_NUMBERS, is_traced
from jaxcode._rows import sampling
from jaxcode._rows.arrays import (
    Contents,
    Data,
    Stored,
    in_column_order,
    repeated,
    row_shape,
)
from jaxcode._rows.chunks import read
from jaxcode._rows.context import Context, Form, with_finite_padding
from jaxcode._rows.labels import Labels, is_numbering, places_of
from jaxcode._rows.layout import gathered
from jaxcode._rows.masks import mask_beside, require_weights
from jaxcode._rows.numbers import working_type
from jaxcode._rows.origin import Glimpse, Origin
from jaxcode._rows.passes import each_row, fingerprint
from jaxcode._rows.reading import as_own_shares, read_data, read_per_row, require_shape
from jaxcode._rows.residence import fetch, keep_on_device
from jaxcode._rows.source import Source, is_array, row_numbers, storage
from jaxcode._rows.sparse import Sparse, densified
from jaxcode._rows.stream import Stream, in_order_of

Which: TypeAlias = slice | Int[np.ndarray, " few"]


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Values, and whatever goes with them. Nothing behind this sees a frame or a masked array.

    Attributes:
        values: an array or a `Source`, in the user's own type and shape.
        extras: by name, each array that has an entry for each of this process's rows. Whatever
            cuts, picks or moves the rows does the same to these. A mask or a flat context may have
            one row, which serves for all, and may be a `Source` in the values' own form.
        columns: the label of each entry of a row, if they have any.
        name, first: for messages, the argument's name and the number of row 0 in it.
        epsilon: the relative spacing of the numbers as they were given, or that of each column.
        index: pandas's labels of the rows, if they have any.
        glimpse: a few of the rows, if `for_training` found that the cast could round them.
        form: that of a row's context, if the extras hold one.
    """

    values: Stored
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    columns: Labels | None = None
    name: str = "data"
    first: int = 0
    epsilon: float | Float[np.ndarray, " d"] = 0.0
    index: Any = None
    glimpse: Glimpse | None = None
    form: Form | None = None

    @classmethod
    def of(
        cls,
        data: Data,
        name: str = "data",
        *,
        shape: tuple[int, ...] | None = None,
        columns: Labels | None = None,
        like: str | None = None,
        empty: bool = False,
        mask: Any = None,
        context: Context | None = None,
        weights_name: str = "weights",
        **per_row: Any,
    ) -> "Rows":
        """Check what the user passed. `Rows` are only put in order, and joined by what is new.

        Args:
            shape, columns: those that a row must have, if they are known.
            like: the argument from which they are known, if it is not a scheme.
            empty: whether there may be no rows.
            mask: it is joined with the gaps of a table or a masked array.
            per_row: other arrays with an entry per row, or None. `weights` are scaled to sum to 1.
        """
        per_row = {key: value for key, value in per_row.items() if value is not None}
        is_joined = per_row or mask is not None or context is not None
        if not isinstance(data, Rows):
            found, extras, form = read_data(data, name, shape, columns, empty=empty), {}, None
        elif not is_joined and places_of(columns, data.columns, data.name) is None:
            return data
        else:
            name, extras, form = data.name, dict(data.extras), data.form
            found = Contents(data.values, data.mask, data.epsilon, data.columns, index=data.index)
            found = in_column_order(found, columns, name)
        values = found.values
        if shape is not None:
            require_shape(values, name, shape, like)
        if columns and (found.columns is None or is_numbering(found.columns)):
            found = found._replace(columns=columns)
        extras["mask"] = mask_beside(mask, found)
        for key, value in per_row.items():
            extras[key] = read_per_row(value, weights_name if key == "weights" else key, found)
        if "weights" in per_row:
            extras["weights"] = as_own_shares(extras["weights"], weights_name, values)
        if context is not None:
            extras["context"], form = context.beside(found), context.form
        rows = cls(values, {}, found.columns, name, 0, found.epsilon, found.index, form=form)
        rows = rows.carrying(**extras).with_finite_padding()
        if isinstance(values, Stream):
            by_place = (key for key, own in rows.extras.items() if is_array(own) and len(own) > 1)
            values.fixed_order = next(by_place, None)
        return rows

    def in_order(self, value: Any, name: str) -> Any:
        """Something else that has an entry for each row, such as their groups, in their order."""
        return in_order_of(value, name, self.values, self.index)

    def with_finite_padding(self) -> "Rows":
        """The rows with a finite context at each point that the mask leaves out."""
        mask, context = self.mask, self.context
        if self.form is None or mask is None or not (is_array(mask) and is_array(context)):
            return self
        return self.carrying(context=with_finite_padding(context, self.form, mask))

    def carrying(self, **extras: Any) -> "Rows":
        """The same rows with these extras, and without those that are given as None."""
        merged = {key: own for key, own in {**self.extras, **extras}.items() if own is not None}
        form = self.form if "context" in merged else None
        return dataclasses.replace(self, extras=merged, form=form)

    def holding(self, values: Stored, **extras: Any) -> "Rows":
        """Other values for the same rows."""
        return dataclasses.replace(self, values=values, glimpse=None).carrying(**extras)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def source(self) -> Source:
        return storage(self.values)

    @property
    def mask(self) -> Stored | None:
        """Of batches, only `blocks` and `take` give the mask with the gaps in it."""
        return self.extras.get("mask")

    @property
    def context(self) -> Stored | None:
        """Each row's, flat."""
        return self.extras.get("context")

    @property
    def dtype(self) -> np.dtype:
        """The working type."""
        return working_type(self.values)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return row_shape(self.values)

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def matrix(self) -> Any:
        """The values as SciPy's `csr_array`, if they are sparse."""
        return self.source.matrix

    @functools.cached_property
    def shares(self) -> Float[np.ndarray, " rows"]:
        """Each row's part of the risk, in whichever process it is."""
        if (weights := self.extras.get("weights")) is None:
            return np.broadcast_to(1 / len(self), (len(self),))
        return weights if is_traced(weights) else self.source.everyones(weights)

    def with_shares(self, shares: Float[np.ndarray, " rows"]) -> "Rows":
        """The same rows with other shares, of which there is one for every process's rows."""
        return self.carrying(weights=self.source.own_entries(shares))

    @functools.cached_property
    def origin(self) -> Origin | None:
        """What a learner that does not depend on the origin should subtract, if anything."""
        return None if self.glimpse is None else self.glimpse.origin()

    @functools.cached_property
    def count(self) -> int:
        """How many rows have a positive weight."""
        return int(np.count_nonzero(self.shares))

    @functools.cached_property
    def fingerprint(self) -> tuple[int, int | None]:
        """A number that changes when the values do, and the first row that is not finite."""
        return fingerprint(self.values)

    def blocks(self) -> Iterator[tuple[int, "Rows"]]:
        """This process's rows on the host, a block at a time, each after its number."""
        readers = {key: own.blocks() for key, own in self.extras.items() if not is_array(own)}
        end = 0
        for first, values, seen in self.source.masked_blocks():
            own = slice(end, end + len(values))
            end = own.stop
            parts = {
                key: _next_block(key, readers[key], first, values)
                if key in readers
                else _entries(key, array, own, len(values))
                for key, array in self.extras.items()
            }
            if isinstance(self.mask, Stream) and isinstance(self.values, Stream):
                self.mask.require_in_step(self.values, first)
            if seen is not None:
                parts["mask"] = seen * parts["mask"] if "mask" in parts else seen
            yield first, self._part(values, parts, self.first + first)
        for key, array in self.extras.items():
            left = next(readers[key], None) if key in readers else len(array) > end
            if left and not _serves_all(key, array):
                raise _miscounted(key)

    def take(self, which: Which, *, dense: bool = True) -> "Rows":
        """Some rows, on the host; unless `dense`, sparse ones stay so.

        Every process must ask for the same.
        """
        if not self.source.random_access:
            return self._gathered(row_numbers(which, len(self)))
        values = self.source[which] if dense or self.matrix is None else Sparse(self.matrix[which])
        parts = {
            key: self.shares[which] if key == "weights" else _entries(key, own, which, len(values))
            for key, own in self.extras.items()
        }
        return self._part(values, parts, 0)

    def whole(self, *, gaps: bool = False) -> "Rows":
        """The rows as one array on one device, for a job that needs them all at once.

        `gaps` says whether that job takes a mask.
        """
        if self.matrix is not None:
            rows = self.holding(densified(self.matrix, self.name))
        elif is_array(self.values):
            rows = jax.tree.map(gathered, self)
        else:
            rows = joined(self._all_blocks())
        if not gaps:
            require_no_gaps(rows)
        return rows

    def read(self, which: Which, size: int = 0) -> Float[np.ndarray, "size d"]:
        """Some flat rows on the host in the working type, padded with zeros up to `size`."""
        if not self.source.random_access:
            return self.take(which).read(slice(None), size)
        return read(self.values, which, self.dtype, size)

    def read_mask(self, which: Which, size: int = 0) -> Float[np.ndarray, "size d"] | None:
        """The weights of those rows' entries, if there is a mask."""
        if self.mask is not None and not self.source.random_access:
            return self.take(which).read_mask(slice(None), size)
        mask = repeated(self.mask, len(self))
        return None if mask is None else read(mask, which, self.dtype, size)

    def fetch(
        self, which: Which, size: int = 0
    ) -> tuple[Float[Array | np.ndarray, "size d"], Float[Array | np.ndarray, "size d"] | None]:
        """`read` and `read_mask`, for a kernel: from an accelerator's memory, if they are there."""
        if not self.source.random_access:
            return self.take(which).fetch(slice(None), size)
        mask = repeated(self.mask, len(self))
        mask = None if mask is None else fetch(mask, which, self.dtype, size)
        return fetch(self.values, which, self.dtype, size), mask

    def fetch_context(self, which: Which) -> Float[Array | np.ndarray, "few c"] | None:
        """The flat contexts of some rows, if they have any."""
        context = repeated(self.context, len(self))
        return None if context is None else fetch(context, which, self.dtype)

    def keep_on_device(self) -> None:
        """Before several passes: give an accelerator a copy of what fits there."""
        if self.matrix is None and self.source.random_access:
            for own in self.values, self.mask, self.context, self.shares:
                keep_on_device(own)

    def each(self, function: Callable[[Any], Any]) -> np.ndarray:
        """One value per row, from a function of flat rows, as for `each_row`."""
        return each_row(function, self.values)

    def anywhere(self, flag: bool) -> bool:
        """Whether any process that holds the rows says so."""
        return bool(self.source.total(np.array([float(flag)])).any())

    def draw(self, random: np.random.Generator, size: int) -> Int[np.ndarray, " size"]:
        """`size` row numbers in random order, each as often as its share says, to within 1."""
        return sampling.draw(self.shares, random, size)

    def sample(self, random: np.random.Generator, size: int) -> "Rows":
        """At most `size` rows that stand for all of them."""
        if len(self) <= size and is_array(self.values):
            return self
        # Batches and shards are gathered, since a sample is read many times over.
        return self.subset(*sampling.sample(self.shares, random, size))

    def subset(self, which: Which, shares: Float[np.ndarray, " few"]) -> "Rows":
        """Some flat rows in the working type, with these shares."""
        values, mask = self.fetch(which)
        return Rows(values, form=self.form).carrying(
            mask=mask, weights=shares, context=self.fetch_context(which)
        )

    def _part(self, values: Stored, extras: dict[str, Any], first: int) -> "Rows":
        return dataclasses.replace(
            self, values=values, extras=extras, first=first, index=None, glimpse=None
        )

    def _gathered(self, numbers: Int[np.ndarray, " few"]) -> "Rows":
        """`take`, in one pass over rows that have no random access."""
        order = np.argsort(numbers)
        ordered = numbers[order]
        taken: dict[str, np.ndarray] = {}
        for first, block in self.blocks():
            here = slice(*np.searchsorted(ordered, [first, first + len(block)]))
            part = block.take(ordered[here] - first)
            for key, own in {"values": part.values, **part.extras}.items():
                if key not in taken:  # Ones, since a block without a mask has no gaps.
                    taken[key] = np.ones((len(numbers), *own.shape[1:]), own.dtype)
                if not np.can_cast(own.dtype, taken[key].dtype):
                    taken[key] = taken[key].astype(np.promote_types(own.dtype, taken[key].dtype))
                taken[key][order[here]] = own
        return self._part(taken.pop("values"), taken, 0)

    def _all_blocks(self) -> list["Rows"]:
        parts = []
        for first, block in self.blocks():
            if (first + len(block)) * self.width > MOST_NUMBERS:
                raise ValueError(
                    f"this job needs {self.name} as one array, and takes at most 2^28 entries"
                )
            parts.append(block)
        if not parts or len(self) != sum(map(len, parts)):
            raise ValueError(f"this job needs all the rows of {self.name} in one process")
        return parts


jax.tree_util.register_pytree_node(
    Rows,
    lambda rows: ((rows.values, dict(rows.extras)), rows),
    lambda rows, parts: dataclasses.replace(rows, values=parts[0], extras=parts[1]),
)


def require_no_gaps(rows: Rows) -> None:
    """Raise, naming the first gap, for a job that takes no mask."""
    if rows.mask is None:
        return
    with rows.source.together():
        for _, block in rows.blocks():
            if (gaps := np.argwhere(block.read_mask(slice(None)) == 0)).size:
                row, entry = gaps[0].tolist()
                raise ValueError(
                    f"row {block.first + row} of {rows.name} has a gap in column "
                    f"{rows.columns[entry] if rows.columns else entry!r}, and this takes no "
                    "missing entries; drop such rows, or fill them with impute"
                )


def _serves_all(key: str, array: Stored) -> bool:
    return key in ("mask", "context") and is_array(array) and len(array) == 1


def _entries(key: str, array: Stored, which: Which, count: int) -> np.ndarray:
    """An extra's entries for these `count` rows."""
    part = repeated(array, count) if _serves_all(key, array) else storage(array)[which]
    if len(part) != count:
        raise _miscounted(key)
    return np.asarray(part)


def _next_block(
    key: str, reader: Iterator[tuple[int, np.ndarray]], first: int, values: np.ndarray
) -> np.ndarray:
    """That of an extra in batches or shards, whose blocks have the same size as the values'."""
    _, part = next(reader, (0, np.zeros(0)))
    if len(part) != len(values):
        raise _miscounted(key)
    if key != "mask":
        return part
    require_weights(part, first)
    return part.reshape(values.shape)


def _miscounted(key: str) -> ValueError:
    return ValueError(f"{key} must have an entry for each row, but has another total")


def joined(parts: list[Rows]) -> Rows:
    """Blocks as one, of which only some may have a mask."""
    if any(part.mask is not None for part in parts):
        parts = [
            part.carrying(mask=np.ones(part.values.shape, bool)) if part.mask is None else part
            for part in parts
        ]
    extras = {key: np.concatenate([part.extras[key] for part in parts]) for key in parts[0].extras}
    values = np.concatenate([part.values for part in parts])
    return dataclasses.replace(parts[0], values=values, extras=extras, first=0)
