"""The rows that a quantizer learns from, with some set aside, and their spectrum."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import kernel, magnitude, steering
from jaxcode._learning.principal_axes import power_iteration, water_filling
from jaxcode._rows import Rows, overflow_message

NATS_PER_BIT = float(np.log(2))
_HELD_SHARE = 8  # One row in this many is set aside,
_MOST_HELD = 2048  # up to so many.
_FAR = 4  # A row is far if its squared distance from the mean is so many times the usual.
_SKETCH = 12  # Copies are sought in a random projection to so many coordinates,
_NEAR = 0.2  # within this share of the usual distance from the middle,
_GAP = 5  # and so many times nearer than the next row.
_LEAST_GROUPS = 8  # A larger group than would fit among the held rows so often is a common value.
_MOST_COPIES = 256
_COPIED = 1 / 3  # If a smaller share of the held rows have copies, the others decide.
_ROUNDING = 1e-7  # A variance under this share of the largest is lost in a float32 covariance.


class Spectrum(NamedTuple):
    """The principal axes of the training rows, and the mean square along each.

    Attributes:
        trained: that of the training rows.
        held: that of the rows set aside. It is larger along axes that training has overfitted.
    """

    axes: Float[np.ndarray, "d d"]
    trained: Float[np.ndarray, " d"]
    held: Float[np.ndarray, " d"]

    @property
    def variances(self) -> Float[np.ndarray, " d"]:
        """What a code must be ready for, falling. Rare rows may be missing from either part."""
        return np.maximum(self.trained, self.held)

    def error_at(self, bits: float) -> float:
        """The held-out error after an ideal Gaussian code of so many bits."""
        variances = self.variances
        level = water_filling(variances, bits * NATS_PER_BIT)[1]
        return float(np.sum(self.held * (level / np.maximum(variances, level or 1))))


class Sample(NamedTuple):
    """Rows, or what some parts of a quantizer leave of them.

    Attributes:
        rows: those set aside come first, and padding last.
        trained, held: 1 for each row of that part, and otherwise 0.
    """

    rows: Float[Array, "rows d"]
    trained: Float[np.ndarray, " rows"]
    held: Float[np.ndarray, " rows"]

    @classmethod
    def of(cls, rows: Float[np.ndarray, "count d"]) -> Self:
        """From shuffled rows. With too few to set any aside, all of them play both parts."""
        count = len(rows)
        aside = held_count(count)
        step = max(256, 2 ** (count.bit_length() - 5))  # Nearby counts share their kernels.
        padded = np.pad(rows, [(0, -count % step), (0, 0)])
        numbers = np.arange(len(padded))
        trained = (aside <= numbers) & (numbers < count)
        held = numbers < (aside or count)
        return cls(jax.device_put(padded), trained.astype(rows.dtype), held.astype(rows.dtype))

    @property
    def real(self) -> Float[np.ndarray, " rows"]:
        """1 for each row that is not padding."""
        return np.maximum(self.trained, self.held)

    @property
    def training_count(self) -> int:
        """How many rows are for training."""
        return int(self.trained.sum())

    def draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        """The numbers of so many training rows, which repeat only if they must."""
        return np.resize(random.permutation(np.flatnonzero(self.trained)), count)

    def gumbel(self, random: np.random.Generator) -> Float[np.ndarray, " rows"]:
        """Noise by which a kernel can draw rows without replacement."""
        return random.gumbel(size=len(self.trained)).astype(self.trained.dtype)

    def head(self, count: int) -> "Sample":
        """The rows set aside, and at most so many others."""
        end = _MOST_HELD + count
        return Sample(_head(self.rows, np.zeros(end, bool)), self.trained[:end], self.held[:end])

    def error(self) -> float:
        """The mean square of the rows set aside."""
        return float(_mean_square(self.rows, self.held))

    def spectrum(self) -> Spectrum:
        held = min(int(self.held.sum()), _MOST_HELD)
        moments, first = jax.device_get(_second_moments(self.rows, self.trained))
        trained, axes = np.linalg.eigh(moments)
        squares = np.mean((first[:held] @ axes).astype(float) ** 2, 0)
        trained = np.where(trained > _ROUNDING * trained[-1], trained, 0).astype(float)
        order = np.argsort(-np.maximum(trained, squares), kind="stable")
        return Spectrum(axes[:, order], trained[order], squares[order])


class Frame(NamedTuple):
    """Coordinates in which a sample has a mean of 0 and entries of at most 1.

    Attributes:
        basis: for very wide rows, the leading principal axes, to which they are cut down.
    """

    mean: Float[np.ndarray, " d"]
    unit: float
    basis: Float[np.ndarray, "d rank"] | None

    def directions(self, vectors: Float[Array | np.ndarray, "*batch rank"]) -> np.ndarray:
        """Vectors of the frame in the rows' own coordinates, but not in their unit."""
        return np.asarray(vectors) if self.basis is None else np.asarray(vectors) @ self.basis.T


def held_count(count: int) -> int:
    """How many of so many rows are set aside."""
    return min(count // _HELD_SHARE, _MOST_HELD)


def with_copies_together(
    rows: Float[np.ndarray, "count d"], random: np.random.Generator
) -> Float[np.ndarray, "count d"]:
    """Shuffled rows, reordered so that a row is set aside with its copies and near copies.

    Otherwise a table that memorises the training rows would seem to fit new ones. A row's copies
    are its neighbours up to a wide gap in their distances, if they are a small share of all rows.
    """
    from scipy.spatial import KDTree  # Slow to import, and only a quantizer needs it.

    count, aside = len(rows), held_count(len(rows))
    most = min(aside // _LEAST_GROUPS, _MOST_COPIES)
    with np.errstate(all="ignore"):
        centred = rows - rows.mean(0, dtype=float).astype(rows.dtype)
        centred /= float(magnitude(centred))
        sketch = centred @ random.normal(size=(rows.shape[1], _SKETCH)).astype(rows.dtype)
        reach = _NEAR * float(np.median(np.linalg.norm(sketch - np.median(sketch, 0), axis=1)))
    if most < 2 or not (reach > 0 and np.isfinite(sketch).all()):
        return rows
    distances, neighbours = KDTree(sketch).query(
        sketch[:aside], most + 1, distance_upper_bound=reach
    )
    distances = np.minimum(distances, reach)
    is_gap = distances[:, 1:] > _GAP * distances[:, :-1]
    sizes = np.max(is_gap * np.arange(1, most + 1), 1)
    if np.mean(sizes > 1) < _COPIED:
        return rows
    groups = np.c_[np.arange(aside), neighbours][np.arange(most + 2) <= sizes[:, None]]
    order = np.r_[groups[groups < count], np.arange(count)]
    order = order[np.sort(np.unique(order, return_index=True)[1])]
    return rows[np.r_[order[:aside], np.sort(order[aside:])]]


def with_extremes_trained(rows: Float[np.ndarray, "count d"]) -> Float[np.ndarray, "count d"]:
    """Shuffled rows, reordered so that no far row beyond the training rows' range is set aside.

    Nothing would reach such a row, so it would be coded badly, and alone decide every choice.
    """
    aside = held_count(len(rows))
    with np.errstate(over="ignore", invalid="ignore"):  # `framed` refuses rows that overflow.
        centred = rows - rows.mean(0, dtype=float).astype(rows.dtype)
        centred /= float(magnitude(centred))
        squares = np.einsum("ij,ij->i", centred, centred)
        is_far = squares > _FAR * squares.mean()
    held, trained = rows[:aside], rows[aside:]
    is_beyond = np.any((held < trained.min(0)) | (held > trained.max(0)), axis=1)
    extremes = np.flatnonzero(is_far[:aside] & is_beyond)
    # By Markov's inequality, there are enough of these.
    ordinary = aside + np.flatnonzero(~is_far[aside:])[: len(extremes)]
    order = np.arange(len(rows))
    order[extremes], order[ordinary] = ordinary, extremes
    return rows[order] if len(extremes) else rows


def framed(
    data: Rows, rows: Float[np.ndarray, "count d"], rank: int, random: np.random.Generator
) -> tuple[Frame, Sample]:
    """Some rows of the data as a sample with at most `rank` coordinates."""
    with np.errstate(over="ignore", invalid="ignore"):
        mean = rows.mean(0, dtype=float).astype(data.dtype)
        rows = rows - mean
        unit = float(magnitude(rows))
        if not np.isfinite(np.square(np.abs(rows).max())):
            raise ValueError(overflow_message(data.dtype))
    rows /= unit
    basis = None if data.width <= rank else power_iteration(rows, min(rank, len(rows)), random)
    return Frame(mean, unit, basis), Sample.of(rows if basis is None else rows @ basis)


@kernel
def _head(rows: Float[Array, "rows d"], like: Array) -> Array:
    return rows[: len(like)]


@kernel
def _mean_square(rows: Float[Array, "rows d"], weights: Float[Array, " rows"]) -> Float[Array, ""]:
    return weights @ jnp.sum(rows**2, 1) / weights.sum()


@kernel
def _second_moments(
    rows: Float[Array, "rows d"], weights: Float[Array, " rows"]
) -> tuple[Float[Array, "d d"], Float[Array, "first d"]]:
    with steering():
        return (rows.T * weights[None]) @ rows / weights.sum(), rows[:_MOST_HELD]
