"""A sample in a random order of its groups: the first ones for a learner, and the rest to score."""

from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxcode._certificates.groups import Groups
from jaxcode._certificates.inputs import require_observed_inside, required_domain
from jaxcode._core import require_concrete
from jaxcode._rows import (
    Rows,
    as_mask,
    as_rows,
    column_names,
    frame_rows,
    is_frame,
    is_stream,
    repeated,
    row_shape,
    row_width,
    with_gaps,
    working_type,
)
from jaxcode.sets import Set


class Shuffled:
    """Rows that were checked against their domain. A row that has no group is its own.

    Attributes:
        count: the number of groups. A cut is a number of them.
    """

    def __init__(
        self, data: Any, mask: Any, groups: Groups, domain: Set | None, random: np.random.Generator
    ) -> None:
        if is_stream(data, "data", None):
            raise ValueError("certify_learning takes one array or frame; for batches, use certify")
        self._given = data
        self._columns = column_names(data)
        self._passes_mask = mask is not None
        values, mask = with_gaps(data, mask, None, nan=True)
        rows = as_rows(values)
        require_concrete("certify_learning", rows, mask)
        self._rows = np.asarray(rows)
        count = len(rows)
        self._mask = (
            None if mask is None else repeated(as_mask(mask, count, row_shape(rows)), count)
        )
        self.has_gaps = mask is not None
        self.is_sparse = sparse.issparse(data)
        self.dtype = working_type(rows)
        self.domain = required_domain(domain, row_width(rows))
        require_observed_inside(self.domain, self._rows, self._mask, "data")

        self.groups = groups
        self.count = groups.count(count)
        if self.count < 2:
            raise ValueError(f"certify_learning needs at least 2 {groups.noun}, not {self.count}")
        numbers = np.arange(count) if groups.numbers is None else groups.numbers
        places = random.permutation(self.count)[numbers]
        self._order = np.argsort(places, kind="stable")
        self._places = places[self._order]

    def for_learner(self, cut: int) -> tuple[Any, dict[str, Any]]:
        """A copy of the rows before the cut, in the user's own form, and the learner's options."""
        which = self._order[: self._first_row(cut)]
        options = {"mask": np.asarray(self._mask)[which]} if self._passes_mask else {}
        if is_frame(self._given):
            return frame_rows(self._given, which), options
        if sparse.issparse(self._given):
            return sparse.csr_array(self._given)[which], options
        return (self._given if np.ma.isMaskedArray(self._given) else self._rows)[which], options

    def after(self, cut: int, columns: tuple[str, ...] | None = None) -> tuple[Rows, Rows | None]:
        """The rows from the cut on, and their mask, for a scheme with these columns."""
        if columns and self._columns and columns != self._columns:
            raise ValueError("the learner's scheme must keep the columns of data, in their order")
        which = self._order[self._first_row(cut) :]
        return self._rows[which], None if self._mask is None else np.asarray(self._mask)[which]

    def means(self, cut: int, values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " groups"]:
        """Each group's mean, from a value for each row `after` the cut."""
        return Groups(self._places[self._first_row(cut) :] - cut).means(values)

    def weights(self) -> Float[np.ndarray, " rows"] | None:
        """`Groups.weights`, for all the rows in their shuffled order."""
        weights = self.groups.weights(0, len(self._order))
        return None if weights is None else weights[self._order]

    def _first_row(self, cut: int) -> int:
        return int(np.searchsorted(self._places, cut))
