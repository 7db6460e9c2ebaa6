"""An encoder's weights, by ridge regression on the host, which leaves nothing to compile."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcode._learning.principal_axes import power_iteration
from jaxcode._nearest import squared_distances

_RANK = 64
_NEIGHBOURS = 16  # A bump reaches about one in this many of the others.
_RIDGE = 1e-4  # As a share of the features' mean variance.
_FAR = 1e6  # Scores are clipped at this many typical lengths, so that their squares are finite.


class Regression(NamedTuple):
    """The fields of an `Encoder` that make its guess."""

    centre: Float[np.ndarray, " d"]
    axes: Float[np.ndarray, "d rank"]
    anchors: Float[np.ndarray, "starts rank"]
    weights: Float[np.ndarray, "features k"]


def regress(
    decoded: Float[np.ndarray, "starts d"],
    rows: Float[np.ndarray, "rows d"],
    codes: Float[np.ndarray, "rows k"],
    random: np.random.Generator,
) -> Regression:
    """Fit the codes of some rows, given the decoded starts. What is not finite is left out."""
    sound = np.isfinite(decoded).all(1)
    centre, axes = _principal_frame(
        decoded[sound] if sound.any() else np.zeros_like(decoded), random
    )

    def scores(points: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.clip(np.nan_to_num((points - centre) @ axes, nan=_FAR), -_FAR, _FAR)

    anchors = scores(decoded)
    bandwidth = _bandwidth(anchors[::2])
    anchors /= bandwidth
    kept = np.isfinite(rows).all(1) & np.isfinite(codes).all(1)
    inputs = scores(rows[kept]) / bandwidth
    bumps = np.exp(-squared_distances(inputs, anchors[::2]))
    weights = _ridge(np.hstack([bumps, inputs]), codes[kept].astype(float))
    return Regression(centre, axes / bandwidth, anchors, weights)


def _principal_frame(
    points: Float[np.ndarray, "m d"], random: np.random.Generator
) -> tuple[Float[np.ndarray, " d"], Float[np.ndarray, "d rank"]]:
    """A centre, and axes that give a typical point scores of length 1. Far points count as near."""
    centre = np.median(points[:: -(-len(points) // 128)], 0).astype(float)
    centred = points - centre
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    typical = float(np.median(lengths)) or float(lengths.max()) or 1.0
    if len(centre) <= _RANK:
        return centre, np.eye(len(centre)) / typical
    centred /= np.maximum(lengths, typical)
    return centre, power_iteration(centred, _RANK, random) / typical


def _bandwidth(centres: Float[np.ndarray, "m rank"]) -> float:
    place = min(len(centres) // _NEIGHBOURS + 1, len(centres) - 1)
    reaches = np.partition(squared_distances(centres, centres), place, 1)[:, place]
    return max(float(np.sqrt(2 * np.median(reaches))), 1 / _FAR**0.5)


def _ridge(
    features: Float[np.ndarray, "rows m"], targets: Float[np.ndarray, "rows k"]
) -> Float[np.ndarray, "m+1 k"]:
    """Ridge regression, with the intercept last. A far row weighs less, so that it has one vote."""
    votes = 1 / np.maximum(np.einsum("nm,nm->n", features, features) / features.shape[1], 1)
    shares = votes / (votes.sum() or 1)
    mean_feature, mean_target = shares @ features, shares @ targets
    roots = np.sqrt(shares)[:, None]
    features = (features - mean_feature) * roots
    gram = features.T @ features
    gram[np.diag_indices_from(gram)] += _RIDGE * np.mean(np.diag(gram)) + np.finfo(float).eps
    slopes = np.linalg.solve(gram, features.T @ (roots * (targets - mean_target)))
    return np.vstack([slopes, mean_target - mean_feature @ slopes])
