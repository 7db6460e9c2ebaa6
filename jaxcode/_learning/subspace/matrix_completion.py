"""Low-rank matrix completion by alternating least squares, in float64 on the host.

Both halves of a round are solved exactly, so axes of very different variance converge alike.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcode._learning.subspace.normal_equations import packed_squares, solutions, unpacked
from jaxcode._rows import Rows, chunk_rows, training_chunks

_BOUNDARY_STEPS = 30  # Newton steps that bring a code to the ball's surface.
_MOMENTUM_GROWTH = 1.2
_MOST_MOMENTUM = 0.95


class Plane(NamedTuple):
    """An affine subspace. Its axes are orthonormal."""

    axes: Float[np.ndarray, "k d"]
    mean: Float[np.ndarray, " d"]


class Completion(NamedTuple):
    """A plane, its risk on the observed entries, and the moments of its codes."""

    plane: Plane
    risk: float
    code_mean: Float[np.ndarray, " k"]
    code_covariance: Float[np.ndarray, "k k"]

    def principal(self) -> Plane:
        """The same plane, centred on its codes, with the axes by falling variance."""
        turn = np.linalg.eigh(self.code_covariance)[1][:, ::-1]
        axes, mean = self.plane
        return Plane(turn.T @ axes, mean + self.code_mean @ axes)


def complete(plane: Plane, data: Rows, radius: float) -> Iterator[Completion]:
    """The best plane so far, after each pass over the rows.

    Each trial leads the last update along its own move, by more while the risk keeps falling.
    """
    best, update = _sweep(plane, data, radius)
    trial = update
    momentum = 0.5
    leading = False
    while True:
        yield best
        tried, following = _sweep(trial, data, radius)
        if leading and tried.risk > best.risk:
            trial = update
            momentum = momentum / 2
            leading = False
            continue
        best = min(tried, best, key=lambda found: found.risk)
        axes = following.axes + momentum * (following.axes - update.axes)
        trial = _orthonormal(axes, following.mean + momentum * (following.mean - update.mean))
        update = following
        leading = True
        momentum = min(_MOMENTUM_GROWTH * momentum, _MOST_MOMENTUM)


def residual_rows(plane: Plane, data: Rows, radius: float) -> Float[np.ndarray, "rows d"]:
    """What the plane leaves of the observed entries, weighted so that its squares are the risk."""
    return np.concatenate(
        [np.sqrt(weights) * residuals for _, weights, _, residuals in _encoded(plane, data, radius)]
    )


def extended(plane: Plane, axes: Float[np.ndarray, "new d"]) -> Plane:
    """The plane that has these axes too."""
    return _orthonormal(np.vstack([plane.axes, axes]), plane.mean)


def _sweep(plane: Plane, data: Rows, radius: float) -> tuple[Completion, Plane]:
    """Measure a plane, and find the best one for the same codes."""
    k, width = plane.axes.shape
    risk = 0.0
    moments = np.zeros((k + 1, k + 1))
    grams, pulls = np.zeros((width, (k + 1) * (k + 2) // 2)), np.zeros((width, k + 1))
    for shares, weights, codes, residuals in _encoded(plane, data, radius):
        # The mean is a last axis, whose code is always 1.
        codes = np.pad(codes, ((0, 0), (0, 1)), constant_values=1)
        weighted = weights * residuals
        risk += float(np.vdot(weighted, residuals))
        moments += (codes.T * shares) @ codes
        grams += weights.T @ packed_squares(codes)
        pulls += weighted.T @ codes
    moves = solutions(grams, pulls).T
    code_mean = moments[-1, :-1]
    covariance = moments[:-1, :-1] - np.outer(code_mean, code_mean)
    axes = plane.axes + moves[:-1]
    update = _orthonormal(axes, plane.mean + moves[-1] + code_mean @ axes)
    return Completion(plane, risk, code_mean, covariance), update


def _encoded(plane: Plane, data: Rows, radius: float) -> Iterator[tuple[np.ndarray, ...]]:
    """For each chunk: the rows' shares, the entries' weights, the best codes and the residuals."""
    squares = packed_squares(plane.axes.T)
    for rows, shares, mask, _ in training_chunks(
        data, chunk_rows(max(data.width, squares.shape[1]))
    ):
        counted = shares > 0
        centred = np.asarray(rows)[counted] - plane.mean
        shares, mask = (np.asarray(part)[counted].astype(float) for part in (shares, mask))
        grams = mask @ squares
        pulls = (mask * centred) @ plane.axes.T
        codes = solutions(grams, pulls)
        if (outside := np.linalg.norm(codes, axis=1) > radius).any():
            codes[outside] = _solve_in_ball(grams[outside], pulls[outside], radius)
        yield shares, shares[:, None] * mask, codes, centred - codes @ plane.axes


def _solve_in_ball(
    grams: Float[np.ndarray, "n pairs"], pulls: Float[np.ndarray, "n k"], radius: float
) -> Float[np.ndarray, "n k"]:
    """The best codes within the radius, by Newton's method on the secular equation."""
    if radius == 0:
        return np.zeros_like(pulls)
    values, vectors = np.linalg.eigh(unpacked(grams, pulls.shape[1]))
    values = np.maximum(values, np.finfo(float).eps * values[:, -1:])
    turned = np.einsum("nij,ni->nj", vectors, pulls) / radius
    multiplier = np.zeros((len(pulls), 1))
    for _ in range(_BOUNDARY_STEPS):
        codes = turned / (values + multiplier)
        length = np.linalg.norm(codes, axis=1, keepdims=True)
        slope = np.sum((codes / length) ** 2 / (values + multiplier), 1, keepdims=True)
        multiplier += np.maximum(length - 1, 0) / slope
    return radius * np.einsum("nij,nj->ni", vectors, codes / np.maximum(length, 1))


def _orthonormal(axes: Float[np.ndarray, "k d"], mean: Float[np.ndarray, " d"]) -> Plane:
    """Gram-Schmidt, so that axes which barely moved keep their order and signs."""
    basis, triangle = np.linalg.qr(axes.T)
    return Plane((basis * np.where(np.diag(triangle) < 0, -1, 1)).T, mean)
