"""The affine subspace with the least Huber loss, by iteratively reweighted least squares."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcode._learning.principal_axes import power_iteration, sample_size
from jaxcode._learning.run import Round
from jaxcode._learning.subspace.matrix_completion import Completion, Plane
from jaxcode._learning.subspace.normal_equations import packed_squares, solutions
from jaxcode._rows import Rows, chunk_rows, training_chunks

_MEDIAN_TO_DEVIATION = 1.4826  # For normal residuals.
_EFFICIENT = 1.345  # In deviations: Huber's delta that loses 5% of the efficiency on normal noise.
_WINSORISED = 3  # The start is the PCA of entries clipped at so many deviations from the median.
_LEAST_DELTA = 1e-4  # As a share of an entry's usual deviation.
_STEADY = 0.98  # A delta that would keep this share of itself has settled.
_KEPT_RESIDUALS = 2**16  # From each chunk, for their median.
_ALL_KEPT = 2**20  # And about so many in all, however many chunks there are.


class Robust(NamedTuple):
    """A subspace, and what a scheme needs of it."""

    completion: Completion
    delta: float
    inlier_risk: float  # The risk if each residual counted for at most delta.
    reach: float  # The longest code.


def rounds(data: Rows, k: int, delta: float | None, tolerance: float) -> Iterator[Round]:
    """Endless passes over rows that keep their order. With no delta, it follows the residuals."""
    random = np.random.default_rng(0)
    few = np.asarray(
        data.read(np.sort(data.draw(random, sample_size(data.count, data.width)))), float
    )
    middle = np.median(few, 0)
    distances = np.abs(few - middle)
    deviations = _MEDIAN_TO_DEVIATION * np.median(distances, 0)
    deviations = np.where(deviations > 0, deviations, distances.mean(0))
    limits = middle - _WINSORISED * deviations, middle + _WINSORISED * deviations
    mean = np.clip(few, *limits).mean(0)
    clipped = np.clip(few, *limits) - mean
    basis = power_iteration(clipped, min(2 * k + 8, data.width), random)
    axes = (basis @ np.linalg.eigh((clipped @ basis).T @ (clipped @ basis))[1]).T[::-1][:k]
    usual = float(np.sqrt(np.mean(deviations**2))) or 1.0
    level = max(usual, delta or 0)
    least = delta or _LEAST_DELTA * usual
    size = chunk_rows(max(data.width, k * k))
    most_kept = min(_KEPT_RESIDUALS, max(data.width, _ALL_KEPT * size // len(data)))
    memory: dict[int, np.ndarray] = {}
    last = np.inf
    while True:
        risk = inlier_risk = reach = 0.0
        moments = np.zeros((k + 1, k + 1))
        grams = np.zeros((data.width, (k + 1) * (k + 2) // 2))
        pulls = np.zeros((data.width, k + 1))
        kept = []
        squares = packed_squares(axes.T)
        for place, batch in enumerate(training_chunks(data, size)):
            counted = np.asarray(batch.shares) > 0
            rows, shares = (np.asarray(part)[counted].astype(float) for part in batch[:2])
            mask = np.ones_like(rows) if batch.mask is None else np.asarray(batch.mask)[counted]
            codes = memory[place] if place in memory else (np.clip(rows, *limits) - mean) @ axes.T
            residuals = rows - mean - codes @ axes
            weights = mask * _weights(residuals, level)
            codes = codes + solutions(weights @ squares, (weights * residuals) @ axes.T)
            memory[place] = codes
            residuals = rows - mean - codes @ axes
            inner = np.minimum(np.abs(residuals), level)
            risk += shares @ np.sum(mask * inner * (2 * np.abs(residuals) - inner), 1)
            inlier_risk += shares @ np.sum(mask * inner**2, 1)
            reach = max(reach, np.linalg.norm(codes, axis=1).max(initial=0))
            kept.append(np.abs(residuals[mask > 0][:most_kept]))
            weights = shares[:, None] * mask * _weights(residuals, level)
            codes = np.pad(codes, ((0, 0), (0, 1)), constant_values=1)
            moments += (codes.T * shares) @ codes
            grams += weights.T @ packed_squares(codes)
            pulls += (weights * residuals).T @ codes

        centre = moments[-1, :k]
        found = Completion(
            Plane(axes, mean), risk, centre, moments[:k, :k] - np.outer(centre, centre)
        )
        scale = _EFFICIENT * _MEDIAN_TO_DEVIATION * float(np.median(np.concatenate(kept)))
        following = max(min(level, scale) if delta is None else level / 2, least)
        steady = following >= (_STEADY if delta is None else 1) * level
        # Outliers make up most of the risk, so a gain is judged against the rest of it.
        settled = steady and last - risk <= tolerance * inlier_risk
        yield Round(float(risk), bool(settled), Robust(found, level, inlier_risk, reach))
        level, last = (level, risk) if steady else (following, np.inf)

        moves = solutions(grams, pulls).T
        basis, triangle = np.linalg.qr((axes + moves[:k]).T)
        axes, mean = basis.T, mean + moves[k]
        memory = {place: codes @ triangle.T for place, codes in memory.items()}


def _weights(residuals: Float[np.ndarray, "rows d"], delta: float) -> Float[np.ndarray, "rows d"]:
    """Those of the parabolas that lie above Huber's loss, and touch it at these residuals."""
    return delta / np.maximum(np.abs(residuals), delta)
