"""Why a search ended."""

from __future__ import annotations

import enum

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Status(enum.IntEnum):
    """Why the search for a row's code ended."""

    CONVERGED = 0
    """A check on the row's real problem was passed. A nonconvex one's minimum may be local."""
    MAX_STEPS = 1
    """The steps ran out. The code is the best found, and its error is true."""
    NONFINITE_ROW = 2
    """An observed entry is NaN or infinite, or a weight in the mask is bad. The error is NaN."""
    NONFINITE_INIT = 3
    """The row's entry in `init` holds NaN or an infinity. Its error is NaN."""
    NONFINITE_ERROR = 4
    """The error or its gradient was not finite: the decoder failed, or the square overflowed."""
    APPROXIMATE = 5
    """An inexact search of a finite set ended. Its error is true, and a better code may exist."""
    FLAT = 6
    """The error has no slope or curvature at the code, so nothing shows where a better one lies."""


def status_of(settled: Bool[Array, " *rows"]) -> Int[Array, " *rows"]:
    """The status of searches that ended, given which of them met their stopping rule."""
    return jnp.where(settled, int(Status.CONVERGED), int(Status.MAX_STEPS)).astype(jnp.int32)
