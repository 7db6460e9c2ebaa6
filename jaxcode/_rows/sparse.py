"""Rows in one of SciPy's sparse formats, and products that cost as much as their nonzeros."""

import functools
import itertools
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float
from scipy import sparse

from jaxcode._core import MOST_NUMBERS, in_order, profile
from jaxcode._rows.source import Source

_PIECE = 2**17  # Fewer nonzeros are not worth a thread.


class Sparse(Source):
    """A method that has no use for `matrix` reads dense rows from it, a block at a time."""

    def __init__(self, given: Any, name: str = "data") -> None:
        if given.ndim == 1:
            raise ValueError(f"{name} has one axis; for a single row, pass {name}.reshape(1, -1)")
        if given.ndim != 2 or given.dtype.kind not in "fiub" or given.shape[1] == 0:
            raise ValueError(
                f"{name} is sparse, so it must be a matrix of real numbers, not "
                f"{given.dtype}{list(given.shape)}"
            )
        self.matrix = sparse.csr_array(given)
        if not self.matrix.has_canonical_format:
            self.matrix = self.matrix.copy()
            self.matrix.sum_duplicates()
        self.row_shape = given.shape[1:]
        self.dtype = given.dtype

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        return self.matrix[which].toarray()

    def picked(self, places: np.ndarray) -> "Sparse":
        """These entries of each row."""
        return Sparse(self.matrix[:, places])


def densified(matrix: Any, name: str) -> np.ndarray:
    """A sparse matrix as one array, for a job that needs that."""
    if np.prod(matrix.shape, dtype=float) > MOST_NUMBERS:
        raise ValueError(
            f"{name} is sparse, but this job needs a dense array, and takes at most 2^28 entries, "
            f"not {matrix.shape}; pass fewer rows"
        )
    return matrix.toarray()


def less_origin(matrix: sparse.csr_array, origin: Float[np.ndarray, " d"]) -> sparse.csr_array:
    """The rows less an origin, in float64. The columns in which that is 0 stay sparse."""
    return matrix.astype(float) - sparse.csr_array(
        np.ones((matrix.shape[0], 1))
    ) @ sparse.csr_array(origin[None])


def row_sums(matrix: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """For each row, the sum of these values, of which there is one for each stored entry."""
    sums = np.zeros(matrix.shape[0], values.dtype)
    filled = np.diff(matrix.indptr) > 0
    sums[filled] = np.add.reduceat(values, matrix.indptr[:-1][filled])
    return sums


def with_entries(matrix: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """The same pattern, with these values."""
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


class Products:
    """A sparse matrix X in one float type, cut into runs of rows that threads multiply."""

    def __init__(self, matrix: sparse.csr_array, dtype: DTypeLike) -> None:
        self.matrix = with_entries(matrix, matrix.data.astype(dtype, copy=False))

    @functools.cached_property
    def _pieces(self) -> list[tuple[slice, sparse.csr_array]]:
        matrix = self.matrix
        pieces = min(profile().chunk_threads, 1 + matrix.nnz // _PIECE)
        cuts = np.searchsorted(matrix.indptr, np.arange(1, pieces) * (matrix.nnz // pieces))
        runs = itertools.starmap(slice, itertools.pairwise([0, *cuts, matrix.shape[0]]))
        return [(run, self.matrix[run] if pieces > 1 else self.matrix) for run in runs]

    @functools.cached_property
    def squares(self) -> Float[np.ndarray, " rows"]:
        """Each row's squared length, in float64."""
        return row_sums(self.matrix, np.square(self.matrix.data, dtype=float))

    def times(self, columns: Float[np.ndarray, "d k"]) -> Float[np.ndarray, "rows k"]:
        """X @ columns."""
        columns = np.ascontiguousarray(columns, self.matrix.dtype)
        parts = in_order(lambda piece: piece[1] @ columns, self._pieces, threads=True)
        return np.concatenate(list(parts))

    def transposed_times(self, scores: Float[np.ndarray, "rows k"]) -> Float[np.ndarray, "d k"]:
        """X' @ scores."""
        scores = np.ascontiguousarray(scores, self.matrix.dtype)
        parts = in_order(lambda piece: piece[1].T @ scores[piece[0]], self._pieces, threads=True)
        return functools.reduce(np.add, parts)
