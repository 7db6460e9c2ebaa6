"""The leading axes of a sparse matrix, centred implicitly, by a restarted block Krylov method."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcode._core import divide
from jaxcode._learning.principal_axes import orthonormal
from jaxcode._learning.run import Round
from jaxcode._rows import Products, Rows

_CLEAR = 1e-2  # A result under this share of the rows' mean square needs products in float64.
_STRICTER = 0.1  # The risk of sparse rows is mostly noise, so a share of it is a loose test.


class Axes(NamedTuple):
    """Orthonormal axes by falling variance, about a centre."""

    axes: Float[np.ndarray, "k d"]
    variances: Float[np.ndarray, " k"]
    centre: Float[np.ndarray, " d"]


def block_size(k: int) -> int:
    """Spare axes speed up the first k."""
    return k + max(4, k // 4)


def least_side(k: int) -> int:
    """The fewest rows, and columns, that hold the method's basis for k axes."""
    return 4 * block_size(k)


def has_room(data: Rows, k: int) -> bool:
    """Whether the method applies."""
    return least_side(k) <= min(data.count, data.width)


def is_clear(risk: float, products: Products, data: Rows) -> bool:
    """Whether a difference of sums of these products that comes to `risk` keeps enough digits."""
    return products.matrix.dtype == float or risk >= _CLEAR * (data.shares @ products.squares)


def rounds(
    products: Products, data: Rows, k: int, tolerance: float, *, centred: bool = True
) -> Iterator[Round]:
    """Endless passes. Each adds the best axes' residuals to the basis, and keeps its best part."""
    shares = data.shares[:, None]
    mean = data.shares @ products.matrix if centred else np.zeros(products.matrix.shape[1])
    square = data.shares @ products.squares
    variance = max(square - mean @ mean, 0)

    def covariance_times(block: Float[np.ndarray, "d size"]) -> Float[np.ndarray, "d size"]:
        scores = shares * (products.times(block) - mean @ block)
        return products.transposed_times(scores) - np.outer(mean, scores.sum(0))

    size = block_size(k)
    noise = np.random.default_rng(0).standard_normal((len(shares), size))
    basis = orthonormal(products.transposed_times(np.sqrt(shares) * noise))
    image = covariance_times(basis)
    while True:
        values, turn = np.linalg.eigh(basis.T @ image)
        values, turn = values[::-1][: 2 * size], turn[:, ::-1][:, : 2 * size].copy()
        basis, image = basis @ turn, image @ turn
        block = image[:, :size] - basis[:, :size] * values[:size]
        explained = values[:k].sum()
        risk = max(variance - explained, 0)
        # As in Temple's bound, an axis can gain about its squared residual over its spectral gap.
        residuals = np.linalg.norm(block[:, :k], axis=0)
        gaps = np.maximum(values[:k] - values[size - 1], residuals)
        excess = np.sum(divide(residuals**2, gaps))
        rounding = np.finfo(products.matrix.dtype).eps * square
        settled = excess <= _STRICTER * tolerance * min(risk, explained) + rounding
        found = Axes(basis[:, :k].T, np.maximum(values[:k], 0), mean)
        yield Round(float(risk), bool(settled and len(values) > size), found)

        for _ in range(2):  # Residuals that are all rounding lie partly in the basis.
            block = orthonormal(block - basis @ (basis.T @ block))
        if np.abs(basis.T @ block).max() > np.finfo(float).eps ** 0.5:
            block = np.linalg.qr(np.hstack([basis, block]))[0][:, basis.shape[1] :]
        basis, image = np.hstack([basis, block]), np.hstack([image, covariance_times(block)])
