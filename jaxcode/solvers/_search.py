"""What a local search's step is given, and the backtracking that steps share."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import choose, where


class Point(NamedTuple):
    """A member of the codebook, with its `error` and `gradient` in the search's own unit."""

    code: Float[Array, " k"]
    error: Float[Array, ""]
    gradient: Float[Array, " k"]


class Search(NamedTuple):
    """Where one row's search stands, once its latest code has been tried.

    Attributes:
        point: the best before `trial`. At step 0 both are the start.
        trial: the latest. Its error is infinite if the decoder failed there.
        step: how many steps have been taken.
        slack: a gain in the error that is negligible.
    """

    point: Point
    trial: Point
    step: Int[Array, ""]
    slack: Float[Array, ""]

    @property
    def accepted(self) -> Bool[Array, ""]:
        """Whether `trial` lowered the error."""
        return self.trial.error < self.point.error

    @property
    def best(self) -> Point:
        """The better of `point` and `trial`."""
        return choose(self.accepted, self.trial, self.point)


def backtrack(search: Search) -> Float[Array, ""]:
    """The factor by which to shorten a rejected step: where a parabola through it is least."""
    point, trial = search.point, search.trial
    slope = point.gradient @ (trial.code - point.code)
    least = -slope / (2 * (trial.error - point.error - slope))
    return where(least < 0.5, jnp.maximum(least, 0.1), 0.5)
