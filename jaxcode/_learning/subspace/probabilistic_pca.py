"""Probabilistic PCA of rows with gaps, by variational Bayes in float64 on the host.

A row is `code @ loadings + mean` plus normal noise, for a standard normal code. The loadings are
uncertain too, each axis with a variance of its own, so an axis that the observed entries do not
support shrinks away. With no noise this is alternating least squares.

Ilin and Raiko (2010), Practical approaches to principal component analysis in the presence of
missing values.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcode._core import BLOCK_NUMBERS, epsilon
from jaxcode._learning.principal_axes import sample_size
from jaxcode._learning.run import Round
from jaxcode._learning.subspace.normal_equations import (
    inverses,
    leading_group,
    matrix_blocks,
    packed,
    packed_squares,
    unpacked,
)
from jaxcode._rows import Rows, masks_of, rewritten, sample_with_far_rows, training_chunks

_GROUP_TOLERANCE = 0.05  # Earlier groups need only be fitted well enough to uncover the next.
_GROUP_ROUNDS = 15
_WINDOW = 3
_SAMPLE_ROWS = 4096
_SAMPLE_ROWS_PER_AXIS = 64


class Model(NamedTuple):
    loadings: Float[np.ndarray, "k d"]
    mean: Float[np.ndarray, " d"]
    noise: float
    doubts: Float[np.ndarray, "d pairs"]  # The covariance of each column's loadings, packed.

    @property
    def unexplained(self) -> float:
        """The variance of an entry about its row's output: the noise, and the loadings' doubt."""
        diagonal = packed(np.eye(len(self.loadings))[None])[0]
        return self.noise + float(np.mean(self.doubts @ diagonal))

    def posterior(
        self, rows: Float[np.ndarray, "rows d"], mask: Float[np.ndarray, "rows d"]
    ) -> tuple[Float[np.ndarray, "rows k"], Float[np.ndarray, "rows k k"]]:
        """The mean and the covariance of each row's code."""
        k = len(self.loadings)
        grams = unpacked(mask @ packed_squares(self.loadings.T) + mask @ self.doubts, k)
        inverse = inverses(grams + self.noise * np.eye(k))
        pulls = (mask * (rows - self.mean)) @ self.loadings.T
        return (inverse @ pulls[..., None])[..., 0], self.noise * inverse

    def expected(
        self, rows: Float[np.ndarray, "rows d"], mask: Float[np.ndarray, "rows d"]
    ) -> Float[np.ndarray, "rows d"]:
        """The mean of each row's output."""
        size = self.rows_at_once
        parts = (
            self.posterior(rows[start : start + size], mask[start : start + size].astype(float))[0]
            for start in range(0, len(rows), size)
        )
        return np.concatenate(list(parts)) @ self.loadings + self.mean

    @property
    def rows_at_once(self) -> int:
        k, width = self.loadings.shape
        return max(1, BLOCK_NUMBERS // max(width, k * k))


def training_sample(data: Rows, k: int) -> Rows:
    """The rows on which most rounds are spent: all, if they are few."""
    size = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_AXIS * k)
    few = data.count <= 2 * size
    return sample_with_far_rows(data, np.random.default_rng(0), 2 * size if few else size)


def grown(data: Rows, k: int) -> Model:
    """A start with k axes. Gaps that are filled with means would bury the small ones.

    Weights are capped at their median, since the heaviest would hold each axis to a few entries.
    """
    random = np.random.default_rng(0)
    few = data.sample(random, max(sample_size(data.count, data.width), 2 * k))
    counted = np.flatnonzero(few.shares)
    rows, mask = (np.asarray(part, float) for part in (few.read(counted), few.read_mask(counted)))
    shares = few.shares[counted]
    cap = np.median(mask[mask > 0]) if mask.any() else 0.0
    if is_capped := mask.max() > cap:
        mask = np.minimum(mask, cap)
        capped = rewritten(masks_of(data), lambda weights, _: np.minimum(weights, cap))
        data = data.carrying(mask=capped.values)
    model = Model(np.zeros((0, data.width)), shares @ rows, 1.0, np.zeros((data.width, 0)))
    while True:
        have = len(model.loadings)
        residuals = np.sqrt(shares[:, None] * mask) * (rows - model.expected(rows, mask))
        axes = leading_group(residuals, k - have, random)
        seen = max(float(np.mean(shares @ (mask > 0))), epsilon(float))
        noise = max(float(np.sum(residuals**2)) / (seen * data.width), _least_noise(model, data))
        sizes = np.linalg.norm(residuals @ axes.T, axis=0) / np.sqrt(np.mean(shares @ mask) or 1)
        loadings = np.vstack([model.loadings, sizes[:, None] * axes])
        doubts = np.broadcast_to(0.0, (data.width, len(loadings) * (len(loadings) + 1) // 2))
        model = Model(loadings, model.mean, noise, doubts)
        if len(loadings) < k or is_capped:
            model = levelled(model, data, _GROUP_TOLERANCE, _GROUP_ROUNDS)
        if len(loadings) == k:
            return model


def levelled(model: Model, data: Rows, tolerance: float, most: int) -> Model:
    """The model after so many rounds, or fewer if it levels off."""
    for _, last in zip(range(most), rounds(model, data, tolerance), strict=False):
        if last.converged:
            break
    return last.state


def rounds(model: Model, data: Rows, tolerance: float) -> Iterator[Round]:
    """Endless passes over the rows. They level off when the risk and the noise both do."""
    earlier: list[np.ndarray] = []
    while True:
        risk, model = _improved(model, data)
        now = np.array([risk / data.width, model.noise])
        slack = _WINDOW * tolerance * now + _least_noise(model, data)
        level = len(earlier) >= _WINDOW and np.all(np.abs(earlier[-_WINDOW] - now) <= slack)
        earlier.append(now)
        yield Round(risk, bool(level), model)


def _least_noise(model: Model, data: Rows) -> float:
    """That of rounding the rows."""
    size = (np.sum(model.loadings**2) + np.sum(model.mean**2)) / data.width
    return max(epsilon(data.dtype) ** 2 * float(size) / 12, np.finfo(float).tiny ** 0.25)


def _improved(model: Model, data: Rows) -> tuple[float, Model]:
    """The risk of the model's likeliest codes, and the model after a round of updates."""
    k, width = model.loadings.shape
    risk = entries = 0.0
    moments = np.zeros((k + 1, k + 1))
    grams = np.zeros((width, (k + 1) * (k + 2) // 2))
    spreads = np.zeros((width, k * (k + 1) // 2))
    pulls = np.zeros((width, k + 1))
    for batch in training_chunks(data, model.rows_at_once):
        counted = np.asarray(batch.shares) > 0
        rows, shares, mask = (np.asarray(part)[counted].astype(float) for part in batch[:3])
        codes, covariances = model.posterior(rows, mask)
        residuals = rows - model.mean - codes @ model.loadings
        weights = shares[:, None] * mask
        codes = np.pad(codes, ((0, 0), (0, 1)), constant_values=1)  # The mean is a last axis.
        risk += float(np.vdot(weights * residuals, residuals))
        entries += float(shares @ np.count_nonzero(mask, axis=1))
        moments += (codes.T * shares) @ codes
        moments[:k, :k] += np.tensordot(shares, covariances, 1)
        grams += weights.T @ packed_squares(codes)
        spreads += weights.T @ packed(covariances)
        pulls += (weights * residuals).T @ codes

    per_row = model.noise / data.count
    sizes = np.mean(model.loadings**2, 1) + np.diag(unpacked(model.doubts.mean(0)[None], k)[0])
    ridge = per_row / np.maximum(sizes, per_row)  # An axis that has shrunk may still grow again.
    expected, moves = risk, np.zeros_like(pulls)
    doubts = spreads  # Each block of these is read before it is overwritten.
    for part in matrix_blocks(width, k):
        old, spread = model.loadings.T[part], unpacked(spreads[part], k)
        gram = unpacked(grams[part], k + 1)
        gram[:, :k, :k] += spread
        drag = (spread @ old[..., None])[..., 0]
        pull = pulls[part] - np.pad(drag, ((0, 0), (0, 1)))
        inverse = inverses(gram + np.diag(np.r_[ridge, 0]))
        move = inverse @ (pull - np.pad(ridge * old, ((0, 0), (0, 1))))[..., None]
        gain = np.vdot(move, 2 * pull - (gram @ move)[..., 0])
        expected += float(np.vdot(old, drag) - gain + per_row * np.vdot(gram, inverse))
        moves[part], doubts[part] = move[..., 0], packed(per_row * inverse[:, :k, :k])
    noise = max(expected / max(entries, epsilon(float)), _least_noise(model, data))

    # Parameter expansion: make the codes standard normal again, and the axes orthogonal.
    loadings = model.loadings + moves[:, :k].T
    centre = moments[-1, :k]
    variances, turn = np.linalg.eigh(moments[:k, :k] - np.outer(centre, centre))
    root = (turn * np.sqrt(np.maximum(variances, 0))).T
    doubt = root @ unpacked(doubts.sum(0)[None], k)[0] @ root.T
    values, axes = np.linalg.eigh(doubt)
    both = np.hstack([root @ loadings, axes * np.sqrt(np.maximum(values, 0))])
    change = np.linalg.svd(both, full_matrices=False)[0].T @ root
    mean = model.mean + moves[:, k] + centre @ loadings
    for part in matrix_blocks(width, k):
        doubts[part] = packed(change @ unpacked(doubts[part], k) @ change.T)
    return risk, Model(change @ loadings, mean, noise, doubts)
