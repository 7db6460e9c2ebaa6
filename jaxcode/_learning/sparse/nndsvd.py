"""A start for NMF of a sparse matrix, from its leading singular vectors."""

import itertools

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxcode._core import normalised
from jaxcode._learning.sparse import krylov
from jaxcode._rows import Products, Rows

_START_PASSES = 4
_TRACE = 0.01  # No entry of a starting atom is under about this share of its mean one.


@np.errstate(all="ignore")
def first_atoms(
    products: Products, data: Rows, k: int, random: np.random.Generator
) -> Float[np.ndarray, "k d"]:
    """NNDSVD (Boutsidis and Gallopoulos, 2008): the larger sign of each singular pair."""
    if krylov.has_room(data, k):
        passes = krylov.rounds(products, data, k, 0, centred=False)
        *_, last = itertools.islice(passes, _START_PASSES)
        axes = last.state.axes
    else:
        weighted = products.matrix.multiply(np.sqrt(data.shares)[:, None])
        axes = _leading_axes(weighted.tocsr(), k)
    scores = products.times(axes.T).T * np.sqrt(data.shares)

    def size(sign: int) -> np.ndarray:
        return np.prod([np.linalg.norm(np.maximum(sign * x, 0), axis=1) for x in (axes, scores)], 0)

    atoms = np.maximum(np.where(size(1) >= size(-1), 1, -1)[:, None] * axes, 0)
    return atoms + _TRACE * atoms.mean() * random.random(atoms.shape)


def _leading_axes(matrix: sparse.csr_array, k: int) -> Float[np.ndarray, "k d"]:
    """The right singular vectors of a matrix with a short side, and zeros past that many."""
    is_tall = matrix.shape[0] >= matrix.shape[1]
    gram = matrix.T @ matrix if is_tall else matrix @ matrix.T
    vectors = np.linalg.eigh(gram.toarray())[1].T[::-1][:k]
    axes = vectors if is_tall else np.asarray(normalised(vectors @ matrix))
    return np.pad(axes, ((0, k - len(axes)), (0, 0)))
