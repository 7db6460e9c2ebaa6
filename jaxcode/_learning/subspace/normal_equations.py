"""What the methods for weighted entries share: a small system for each row or column."""

import numpy as np
from jaxtyping import Float

from jaxcode._core import BLOCK_NUMBERS

_RIDGE = 1e-13  # Added to a Gram matrix of unit diagonal, so that a singular one can be solved.
_GROUP_RANGE = 4  # Axes are added together if their variances are within this factor.
_POWER_ITERATIONS = 4
_UNPACKED_NUMBERS = BLOCK_NUMBERS // 16  # A solve holds several copies of its matrices, in float64.


def packed_squares(vectors: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n pairs"]:
    """The upper triangle of each vector's outer product with itself."""
    first, second = np.triu_indices(vectors.shape[1])
    squares = vectors[:, first]
    squares *= vectors[:, second]
    return squares


def packed(matrices: Float[np.ndarray, "n k k"]) -> Float[np.ndarray, "n pairs"]:
    """Each one's upper triangle."""
    count, k, _ = matrices.shape
    first, second = np.triu_indices(k)
    return matrices.reshape(count, k * k).take(first * k + second, 1)


def unpacked(triangles: Float[np.ndarray, "n pairs"], k: int) -> Float[np.ndarray, "n k k"]:
    """The symmetric matrices with these upper triangles."""
    places = np.zeros((k, k), int)
    places[np.triu_indices(k)] = np.arange(triangles.shape[1])
    return triangles.take(np.maximum(places, places.T), 1)


def matrix_blocks(count: int, k: int) -> list[slice]:
    """Runs of so many k x k matrices, each small enough to unpack."""
    step = max(1, _UNPACKED_NUMBERS // max(k, 1) ** 2)
    return [slice(start, start + step) for start in range(0, count, step)]


def solutions(
    grams: Float[np.ndarray, "n pairs"], pulls: Float[np.ndarray, "n k"]
) -> Float[np.ndarray, "n k"]:
    """Solve each set of normal equations."""
    count, k = pulls.shape
    found = np.zeros_like(pulls)
    for part in matrix_blocks(count, k):
        matrices, sizes = _balanced(unpacked(grams[part], k))
        found[part] = np.linalg.solve(matrices, (pulls[part] / sizes)[..., None])[..., 0] / sizes
    return found


def inverses(grams: Float[np.ndarray, "n k k"]) -> Float[np.ndarray, "n k k"]:
    """Each Gram matrix's inverse."""
    matrices, sizes = _balanced(grams)
    return np.linalg.inv(matrices) / sizes[:, :, None] / sizes[:, None]


def _balanced(
    grams: Float[np.ndarray, "n k k"],
) -> tuple[Float[np.ndarray, "n k k"], Float[np.ndarray, "n k"]]:
    """Scaled to a unit diagonal, with the roots of the diagonal that they had."""
    sizes = np.sqrt(np.einsum("nii->ni", grams))
    sizes = np.where(sizes > 0, sizes, 1)
    return grams / sizes[:, :, None] / sizes[:, None] + _RIDGE * np.eye(grams.shape[1]), sizes


def leading_group(
    residuals: Float[np.ndarray, "rows d"], most: int, random: np.random.Generator
) -> Float[np.ndarray, "new d"]:
    """The residuals' first principal axis and those of like variance, by power iteration."""
    basis = random.normal(size=(residuals.shape[1], min(2 * most + 8, residuals.shape[1])))
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(residuals.T @ (residuals @ basis))[0]
    scores = residuals @ basis
    variances, turn = np.linalg.eigh(scores.T @ scores)
    alike = np.count_nonzero(_GROUP_RANGE * variances >= variances[-1])
    return (basis @ turn).T[::-1][: min(alike, most)]
