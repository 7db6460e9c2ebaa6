"""Rows that are held out of training for a while, and what their errors say.

They include the few that are farthest from the mean, because under heavy tails a network loses to
PCA by extrapolating badly.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxcode._encoding import encode, kept_codes
from jaxcode._learning.training_risk import FEW_ROWS
from jaxcode._rows import Rows, squared_lengths
from jaxcode._scheme import Scheme

_CHECKED_ROWS = 256
# Of many rows, enough for a larger chunk: that of the searches which then measure `Fit.risk`.
_CHECKED_OF_MANY = 320
_CHECKED_POINTS = (
    2**14
)  # Of a field, whose search costs as much for a point as others do for a row.
_SHARE = 0.1  # Of the rows, if that is fewer.
_LEAST_ROWS = 4
_FAR_ROWS = 4
_HEAVY = 4  # A row with this many times the mean weight is too important to hold out.
_STANDARD_ERRORS = 2
_MOST = 2 / 3  # The share of the rows that counts as most of them.
# Doubling the steps pays if it removes this share of the error.
WORTHWHILE_GAIN = 0.2


class Score(NamedTuple):
    """A scheme's errors on some rows, and those rows' shares, which sum to 1."""

    errors: Float[np.ndarray, " rows"]
    shares: Float[np.ndarray, " rows"]

    @property
    def mean(self) -> float:
        return float(self.shares @ self.errors)

    def clearly_below(self, other: Self) -> bool:
        """Whether the mean is the lower, even if other rows would bring more or larger losses."""
        changes = self.shares * (self.errors - other.errors)
        return bool(changes.sum() + _STANDARD_ERRORS * np.linalg.norm(changes[changes > 0]) < 0)

    def gained_on(self, earlier: Self, negligible: float, gain: float = WORTHWHILE_GAIN) -> bool:
        """Whether the mean error fell by the share `gain`, or else most rows' errors did.

        One row that no training helps can hide the progress of all the others from the mean.
        """
        targets = (1 - gain) * earlier.errors - negligible
        on_average = self.mean < self.shares @ targets
        return bool(on_average or self.shares @ (self.errors < targets) > _MOST)


class Sample(NamedTuple):
    """A few of the training rows, in memory."""

    numbers: Int[np.ndarray, " rows"]
    rows: Rows
    shares: Float[np.ndarray, " rows"]

    @classmethod
    def of(cls, data: Rows, numbers: Int[np.ndarray, " rows"]) -> Self:
        shares = data.shares[numbers]
        return cls(numbers, data.subset(numbers, shares).carrying(weights=None), shares)

    def score(self, scheme: Scheme) -> tuple[Score, Float[np.ndarray, "rows k"]]:
        """The errors and codes of a fresh encoding."""
        found = encode(scheme, self.rows)
        errors = np.asarray(found.errors).astype(float)
        return Score(errors, self.shares / self.shares.sum()), np.asarray(kept_codes(found))


def checked_rows(data: Rows, *, pointwise: bool = False) -> int:
    """The most of these rows on which a scheme is judged in training."""
    if pointwise:
        return int(np.clip(_CHECKED_POINTS // data.row_shape[0], 4 * _LEAST_ROWS, _CHECKED_ROWS))
    return _CHECKED_ROWS if len(data) <= FEW_ROWS else _CHECKED_OF_MANY


def hold_out(
    data: Rows, random: np.random.Generator, centre: Float[np.ndarray, " d"] | None, most: int
) -> tuple[Rows, Sample | None]:
    """The rows with no weight on a few, and those few. There are none if rows are too scarce.

    Given a centre, the farthest rows from it are among them, and stand for themselves alone. They
    show how a scheme fares beyond its training rows, which decides the risk under heavy tails.
    """
    light = np.flatnonzero((data.shares > 0) & (data.shares <= _HEAVY / data.count))
    count = min(most, int(_SHARE * len(light)))
    if count < _LEAST_ROWS:
        return data, None
    far = light[:0]
    if centre is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            squares = data.each(lambda rows: squared_lengths(rows - centre[None]))[light]
        far = light[np.argsort(squares)[-min(_FAR_ROWS, count // 4) :]]
    drawn = random.choice(np.setdiff1d(light, far), count - len(far), replace=False)
    held = Sample.of(data, np.union1d(far, drawn))
    gain = (1 - data.shares[far].sum()) / data.shares[drawn].sum()
    held = held._replace(shares=held.shares * np.where(np.isin(held.numbers, far), 1, gain))
    shares = np.array(data.shares)
    shares[held.numbers] = 0
    return data.with_shares(shares / shares.sum()), held
