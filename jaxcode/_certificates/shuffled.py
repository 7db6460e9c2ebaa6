"""A sample in a random order of its groups: the first ones for a learner, and the rest to score."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxcode._certificates.groups import Groups
from jaxcode._certificates.inputs import require_observed_inside, required_domain
from jaxcode._core import require_concrete
from jaxcode._rows import (
    Rows,
    in_own_container,
    repeated,
    rows_at,
)
from jaxcode.sets import Set


class Shuffled:
    """Rows that were checked against their domain. A row that has no group is its own.

    Attributes:
        count: the number of groups. A cut is a number of them.
    """

    def __init__(
        self, data: Any, mask: Any, labels: Any, domain: Set | None, random: np.random.Generator
    ) -> None:
        self._data = data
        self._passes_mask = mask is not None
        rows = Rows.of(data, mask=mask)
        self.groups = groups = Groups.of(labels, rows)
        self.rows = rows = rows.whole(gaps=True)
        require_concrete("certify_learning", rows)
        count = len(rows)
        self.is_sparse = sparse.issparse(data)
        self.domain = required_domain(domain, rows)
        require_observed_inside(self.domain, rows)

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
        if not self._passes_mask:
            return in_own_container(self._data, self.rows, which), {}
        bare = self.rows if np.ma.isMaskedArray(self._data) else self.rows.carrying(mask=None)
        return in_own_container(self._data, bare, which), {"mask": self._mask_at(which)}

    def after(self, cut: int) -> Rows:
        """The rows from the cut on."""
        which = self._order[self._first_row(cut) :]
        values = rows_at(np.asarray(self.rows.values), which)
        rows = self.rows.holding(values, mask=self._mask_at(which))
        return dataclasses.replace(rows, name="the shuffled data", index=None)

    def _mask_at(self, which: np.ndarray) -> np.ndarray | None:
        mask = repeated(self.rows.mask, len(self.rows))
        return None if mask is None else np.asarray(mask)[which]

    def means(self, cut: int, values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " groups"]:
        """Each group's mean, from a value for each row `after` the cut."""
        return Groups(self._places[self._first_row(cut) :] - cut).means(values)

    def weights(self) -> Float[np.ndarray, " rows"] | None:
        """`Groups.weights`, for all the rows in their shuffled order."""
        weights = self.groups.weights(0, len(self._order))
        return None if weights is None else weights[self._order]

    def _first_row(self, cut: int) -> int:
        return int(np.searchsorted(self._places, cut))
