"""NMF of a sparse matrix, by hierarchical alternating least squares with extrapolation."""

import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from jaxcode._core import normalised
from jaxcode._learning.run import Round
from jaxcode._learning.sparse import krylov
from jaxcode._rows import Products, Rows

_SWEEPS = 3  # For each product with the matrix.
_START_PASSES = 4
_WINDOW = 4  # Momentum makes gains uneven, so they are judged over this many rounds.
_STRICTER = 0.02  # The risk of sparse rows is mostly noise, so a share of it is a loose test.
_TRACE = 0.01  # No entry of a starting atom is under about this share of its mean one.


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


def rounds(
    products: Products,
    data: Rows,
    atoms: Float[np.ndarray, "k d"],
    held: Bool[np.ndarray, " k"],
    tolerance: float,
) -> Iterator[Round]:
    """Endless rounds. Rows are encoded with atoms that lead the present ones along their move."""
    dtype = products.matrix.dtype
    shares = data.shares.astype(dtype)
    square = data.shares @ products.squares
    atoms = lead = atoms.astype(dtype)
    codes = np.zeros((len(atoms), len(shares)), dtype)
    momentum = 0.5
    risks = [np.inf]
    while True:
        _sweep(codes, lead @ lead.T, products.times(lead.T).T, np.zeros_like(held))
        weighted = codes * shares
        gram = weighted @ codes.T
        pulls = np.ascontiguousarray(products.transposed_times(weighted.T).T)
        new = lead.copy()
        _sweep(new, gram, pulls, held)
        explained = np.sum(new * (2 * pulls - gram @ new), dtype=float)
        risk = max(square - explained, 0)
        lengths = np.linalg.norm(new, axis=1, keepdims=True)
        kept = held[:, None] | (lengths == 0)
        new = np.where(kept, atoms, normalised(new))  # type: ignore[arg-type]
        codes *= np.where(held[:, None], 1, lengths)

        fell = risk <= risks[-1]
        momentum = min(1.1 * momentum, 0.95) if fell else momentum / 1.5
        lead = np.maximum(new + fell * momentum * (new - atoms), 0)
        atoms = new
        risks.append(risk)
        slack = _STRICTER * tolerance * risk + np.finfo(dtype).eps * square
        gain = min(risks[:-_WINDOW], default=np.inf) - min(risks)
        yield Round(float(risk), bool(fell and gain <= _WINDOW * slack), atoms)


def _sweep(
    factors: Float[np.ndarray, "k n"],
    gram: Float[np.ndarray, "k k"],
    pulls: Float[np.ndarray, "k n"],
    held: Bool[np.ndarray, " k"],
) -> None:
    """Coordinate descent on nonnegative least squares, in place."""
    pulls = np.ascontiguousarray(pulls)
    for place in np.tile(np.flatnonzero(~held & (np.diag(gram) > 0)), _SWEEPS):
        move = (pulls[place] - gram[place] @ factors) / gram[place, place]
        np.maximum(factors[place] + move, 0, out=factors[place])
