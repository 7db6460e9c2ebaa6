"""Starting atoms: the user's own, or rows chosen to lie far apart."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from jaxcode._arguments import whole
from jaxcode._core import MOST_NUMBERS, normalised
from jaxcode._learning.alternating.kmeans_plus_plus import greedy_kmeans_plus_plus
from jaxcode._rows import (
    Rows,
    as_array,
    chunk_rows,
    sample_with_far_rows,
)

_EXTREME_SAMPLE = 2048
_SPARE_ATOMS = 4096  # So many may be asked for, however few the rows are.


def atom_count(k: object, data: Rows, *, gram: bool = True) -> int:
    """k, unless it is absurd for these rows. With `gram`, the learner holds k x k numbers."""
    count = whole("k", k)
    if count > max(len(data), _SPARE_ATOMS):
        raise ValueError(
            f"k must be at most the {len(data):,} rows, or {_SPARE_ATOMS:,} if that is more, "
            f"not {count:,}"
        )
    if (numbers := count * max(data.width, count if gram else 1)) > MOST_NUMBERS:
        raise ValueError(f"k = {count:,} needs an array of {numbers:,} entries, more than 2^28")
    return count


def held_atoms(
    atoms: Float[np.ndarray, "given d"], k: int, fixed: ArrayLike | Sequence[int] | None
) -> Bool[np.ndarray, " k"]:
    """Which of the k atoms are held fixed, given the first ones, of which there may be fewer."""
    if len(atoms) > k:
        raise ValueError(f"init must hold at most k = {k} atoms, but has {len(atoms)}")
    held = np.zeros(k, bool)
    if fixed is not None and (chosen := np.asarray(as_array(fixed, "fixed"))).size:
        if chosen.dtype == bool and chosen.shape in ((k,), (len(atoms),)):
            chosen = np.flatnonzero(chosen)
        if chosen.dtype.kind not in "iu" or np.any((chosen < 0) | (chosen >= len(atoms))):
            raise ValueError(
                f"fixed must be indices into, or a boolean mask over, the {len(atoms)} atoms "
                f"of init, not {fixed}"
            )
        held[chosen] = True
    return held


def seed_atoms(
    data: Rows,
    k: int,
    given: Float[np.ndarray, "given d"],
    random: np.random.Generator,
    *,
    rays: bool = False,
) -> Float[np.ndarray, "k d"]:
    """The given atoms, then rows chosen by greedy k-means++ from a sample.

    With `rays`, only a row's direction counts, up to sign, and chosen rows get norm 1.
    """
    if len(given) == k:
        return given
    most = max(4 * k, min(4096, 16 * chunk_rows(data.width)))
    sample = sample_with_far_rows(data, random, most) if rays else data.sample(random, most)
    which = np.flatnonzero(sample.shares)
    rows = np.asarray(sample.read(which), float)
    chosen = rows[greedy_kmeans_plus_plus(rows, sample.shares[which], given, k, random, rays=rays)]
    return np.vstack([given, normalised(chosen) if rays else chosen]).astype(data.dtype)


def seed_sparse_atoms(
    data: Rows, k: int, given: Float[np.ndarray, "given d"], random: np.random.Generator
) -> Float[np.ndarray, "k d"]:
    """`seed_atoms`, at the cost of the nonzeros."""
    which = np.flatnonzero(data.shares)
    matrix = data.matrix if len(which) == len(data) else data.matrix[which]
    chosen = greedy_kmeans_plus_plus(matrix, data.shares[which], given, k, random, rays=False)
    return np.vstack([given, matrix[chosen].toarray()], dtype=data.dtype)


def extreme_atoms(
    data: Rows, k: int, given: Float[np.ndarray, "given d"], random: np.random.Generator
) -> Float[np.ndarray, "k d"]:
    """The given atoms, then the row farthest from their span: successive projection."""
    sample = data.sample(random, max(4 * k, _EXTREME_SAMPLE))
    points = np.vstack([given, np.asarray(sample.read(np.flatnonzero(sample.shares)))])
    centred = points - points.mean(0, dtype=np.float64)
    first = 0 if len(given) else int(np.argmax(np.einsum("nd,nd->n", centred, centred)))
    centred -= centred[first]
    squares = np.einsum("nd,nd->n", centred, centred)
    basis = centred[:0]
    chosen = [first]
    for place in range(1, k):
        squares[chosen] = -np.inf
        chosen.append(place if place < len(given) else int(np.argmax(squares)))
        axis = centred[chosen[-1]] - basis @ centred[chosen[-1]] @ basis
        axis /= np.linalg.norm(axis) or 1
        squares = squares - np.einsum("nd,d->n", centred, axis) ** 2
        basis = np.vstack([basis, axis])
    return points[chosen]
