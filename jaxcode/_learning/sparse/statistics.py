"""The sums that Lloyd's method and NMF need of a sparse matrix, at the cost of its nonzeros.

The rounds and their updates are those of dense rows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxcode._core import CACHE_NUMBERS
from jaxcode._encoding import encode
from jaxcode._learning.alternating.atom_rule import Sums
from jaxcode._learning.alternating.directional_atoms import CANDIDATES
from jaxcode._learning.alternating.least_squares import SWEEPS, Factorisation, Factors
from jaxcode._learning.alternating.lloyd import Centres, HalfSums, Lloyd
from jaxcode._learning.sparse import krylov
from jaxcode._rows import Leaders, Products, Rows

# A squared sine. A sweep removes only about twice that share of such a pair's excess error.
_PARALLEL = 0.01


class SparseLloyd(Lloyd):
    """Its state has no padding, and spherical centres need rows of norm 1."""

    def observer(self, state: Centres, data: Rows) -> Callable[[Centres], HalfSums]:
        return _ClusterPasses(data, len(state.atoms)).observe

    def strictness(self, data: Rows) -> float:
        return 0.1  # The risk of sparse rows is mostly noise, so a share of it is a loose test.


class SparseNMF(Factorisation):
    """Codes are nonnegative, and the radius is taken not to bind."""

    def observer(self, state: Factors, data: Rows) -> Callable[[Factors], tuple[Sums, Leaders]]:
        return _FactorPasses(data, len(state.atoms), self).observe

    def strictness(self, data: Rows) -> float:
        return 0.02  # As for `SparseLloyd`; and alternation gains less in each round.

    def stages(self, data: Rows, k: int, random: np.random.Generator) -> list[Rows]:
        return [data]


class _Passes:
    """Products are in the working type until the error is too small for it, and then in float64."""

    def __init__(self, data: Rows) -> None:
        self._data, self._products = data, Products(data.matrix, data.dtype)

    def _lacks_digits(self, error: float) -> bool:
        """Whether the pass that found this error must be made again."""
        products = self._products
        if products.matrix.dtype == float:
            return False
        if np.isfinite(error) and krylov.is_clear(error, products, self._data):
            return False
        self._products = Products(self._data.matrix, float)
        return True

    def _cast(self, *sums: Any) -> list[Any]:
        return [np.asarray(part, self._data.dtype) for part in sums]


class _ClusterPasses(_Passes):
    """Only the rows that change their half of a cluster are summed again."""

    def __init__(self, data: Rows, k: int) -> None:
        super().__init__(data)
        self._sums = np.zeros((2 * k, data.width))
        self._halves = np.full(len(data), 2 * k)  # At first, one that is thrown away.

    @np.errstate(all="ignore")
    def observe(self, state: Centres) -> HalfSums:
        shares, count = self._data.shares, len(self._sums)
        lead = np.asarray(state.lead)
        halves, errors = _nearest_halves(self._products, lead, np.asarray(state.normals))
        error = shares @ np.where(shares > 0, errors, 0)
        if self._lacks_digits(error):
            return self.observe(state)
        moved = np.flatnonzero((halves != self._halves) & (shares > 0))
        places = np.r_[halves[moved], self._halves[moved]], np.tile(np.arange(len(moved)), 2)
        changes = np.r_[shares[moved], -shares[moved]]
        members = sparse.csr_array((changes, places), (count + 1, len(moved)))[:count]
        change = (members @ self._products.matrix[moved]).tocoo()
        self._sums[change.coords] += change.data
        self._halves = halves
        masses = np.bincount(halves, shares, count).reshape(-1, 2)
        residuals = np.empty((len(lead), 2, lead.shape[1]), lead.dtype)
        for place, sums in enumerate(self._sums.reshape(residuals.shape)):
            residuals[place] = sums - masses[place, :, None] * lead[place]
        return HalfSums(*self._cast(error, masses, residuals))


def _nearest_halves(
    products: Products, centres: Float[np.ndarray, "k d"], normals: Float[np.ndarray, "k d"]
) -> tuple[Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """For each row: twice its nearest centre's index plus its side of the plane, and its error."""
    rows = np.arange(len(products.squares))
    halves, least = np.zeros_like(rows), np.full(len(rows), np.inf)
    size = max(1, CACHE_NUMBERS // len(rows))
    for first in range(0, len(centres), size):
        block, planes = centres[first : first + size], normals[first : first + size]
        inner, heights = np.hsplit(products.times(np.vstack([block, planes]).T), 2)
        scores = np.vecdot(block, block, dtype=float) - 2 * inner
        best = scores.argmin(1)
        sides = heights[rows, best] > np.vecdot(block, planes, dtype=float)[best]
        halves = np.where(scores[rows, best] < least, 2 * (first + best) + sides, halves)
        least = np.minimum(least, scores[rows, best])
    return halves, np.maximum(products.squares + least, 0)


class _FactorPasses(_Passes):
    """Each pass improves the last one's codes, by coordinate descent.

    That stalls between nearly parallel atoms. So then, and in exact rounds, `encode` finds them.
    """

    def __init__(self, data: Rows, k: int, learner: SparseNMF) -> None:
        super().__init__(data)
        self._learner = learner
        self._codes = np.zeros((k, len(data)), data.dtype)

    @np.errstate(all="ignore")
    def observe(self, state: Factors) -> tuple[Sums, Leaders]:
        products, shares = self._products, self._data.shares
        lead = np.asarray(state.lead, products.matrix.dtype)
        self._codes = codes = self._codes.astype(lead.dtype, copy=False)
        overlaps, inner = lead @ lead.T, np.ascontiguousarray(products.times(lead.T).T)
        inner[:, shares == 0] = 0
        if np.isfinite(overlaps).all() and (self._learner.exact or _has_parallel_pair(overlaps)):
            scheme = self._learner.scheme(state._replace(rated=state.lead))
            found = encode(scheme.replace(row_shape=self._data.row_shape), self._data).codes
            codes[:] = np.where(shares > 0, np.asarray(found).T, 0)
        else:
            sweeps = SWEEPS * int(state.effort) * int(state.boost)  # type: ignore[arg-type]
            _descend(codes, overlaps, inner, sweeps)
        explained = np.sum(codes * (2 * inner - overlaps @ codes), 0, dtype=float)
        errors = np.where(shares > 0, np.maximum(products.squares - explained, 0), 0)
        if self._lacks_digits(shares @ errors):
            return self.observe(state)

        weighted = codes * shares.astype(lead.dtype)
        gram = weighted @ codes.T
        pull = products.transposed_times(weighted.T).T - gram @ lead
        scores = np.where(shares > 0, errors, -np.inf)
        worst = np.argpartition(-scores, CANDIDATES - 1)[:CANDIDATES]
        rows = products.matrix[worst].toarray()
        pairs = np.stack([rows, rows - codes[:, worst].T @ lead], 1)
        sums = Sums(*self._cast(shares @ errors, gram, pull))
        return sums, Leaders(*self._cast(scores[worst], pairs))


def _has_parallel_pair(overlaps: Float[np.ndarray, "k k"]) -> bool:
    squares = np.diag(overlaps)
    return bool(np.triu(overlaps**2 > (1 - _PARALLEL) * np.outer(squares, squares), 1).any())


def _descend(
    codes: Float[np.ndarray, "k rows"],
    overlaps: Float[np.ndarray, "k k"],
    inner: Float[np.ndarray, "k rows"],
    sweeps: int,
) -> None:
    """Coordinate descent on nonnegative least squares, in place."""
    if not codes.any() and np.isfinite(overlaps).all():
        # From 0, the first of some similar atoms would take all of every row.
        np.maximum(np.linalg.pinv(overlaps, hermitian=True) @ inner, 0, out=codes)
    for place in np.tile(np.flatnonzero(np.diag(overlaps) > 0), sweeps):
        move = (inner[place] - overlaps[place] @ codes) / overlaps[place, place]
        np.maximum(codes[place] + move, 0, out=codes[place])
