"""Ways to measure `Fit.risk` for less than a fresh search of every row.

Each goes over every row, and gives None where it might be 1% off `jaxcode.risk`.
"""

import numpy as np

from jaxcode._core import BLOCK_NUMBERS
from jaxcode._encoding import encode, risk
from jaxcode._learning.result import is_clear_of_rounding
from jaxcode._learning.subspace.normal_equations import packed, packed_squares, solutions
from jaxcode._rows import Rows, sample_with_far_rows, training_chunks
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.solvers import default
from jaxcode.solvers._default import rough_default
from jaxcode.solvers._solver import stopping_slack

FEW_ROWS = 2**14  # Searching so many afresh costs less than compiling another search.
_CHECKED_ROWS = 1024
_MOST_STEPS = 8, 12, 16, 24  # Of the short searches that are tried.
_AGREEMENT = 0.006
_DOUBT = 0.01  # The most that a sample's disagreement and two of its standard errors may add to.
_BRACKET = 1e-3


def risk_from_codes(scheme: Scheme, data: Rows, codes: np.ndarray) -> float | None:
    """The mean error after a few steps from training's codes: as many as a sample shows to do."""
    if len(data) <= FEW_ROWS or not _is_one_array(data):
        return None
    if scheme.codebook.sizes or stopping_slack(default(scheme)) is None:
        return None
    data = data.carrying(init=codes)
    sample = sample_with_far_rows(data, np.random.default_rng(0), _CHECKED_ROWS)
    fresh = sample.shares * np.asarray(encode(scheme, sample.carrying(init=None)).errors, float)
    for steps in _MOST_STEPS:
        solver = rough_default(scheme, max_steps=steps)
        changes = sample.shares * np.asarray(encode(scheme, sample, solver=solver).errors) - fresh
        shift, deviation = abs(changes.sum()), np.linalg.norm(changes)
        if shift <= _AGREEMENT * fresh.sum() and shift + 2 * deviation <= _DOUBT * fresh.sum():
            return float(risk(scheme, data, solver=solver))
    return None


def risk_of_masked_plane(scheme: Scheme, data: Rows) -> float | None:
    """For orthonormal axes and a ball, by least squares in float64, which compiles nothing.

    Codes that are free give a lower bound. A ridge of |row|^2 / (2 radius)^2 keeps a code inside
    the ball, which gives an upper one.
    """
    if data.source.axes:
        return None
    axes, mean = (np.asarray(part, float) for part in affine_parts(scheme))
    radius, k = float(scheme.codebook.max_norm), len(axes)
    squares, identity = packed_squares(axes.T), packed(np.eye(k)[None])
    lower = upper = 0.0
    for batch in training_chunks(data, max(1, BLOCK_NUMBERS // max(data.width, k * k))):
        counted = np.asarray(batch.shares) > 0
        rows, shares, mask = (np.asarray(part)[counted].astype(float) for part in batch[:3])
        rows -= mean
        grams, pulls = mask @ squares, (mask * rows) @ axes.T
        codes = solutions(grams, pulls)
        lower += shares @ np.sum(mask * (rows - codes @ axes) ** 2, 1)
        out = np.linalg.norm(codes, axis=1) > radius
        with np.errstate(all="ignore"):
            ridges = np.sum((mask * rows**2)[out], 1, keepdims=True) / (2 * radius) ** 2
            codes[out] = solutions(grams[out] + ridges * identity, pulls[out])
        upper += shares @ np.sum(mask * (rows - codes @ axes) ** 2, 1)
    return upper if upper <= (1 + _BRACKET) * lower and is_clear_of_rounding(upper, data) else None


def _is_one_array(data: Rows) -> bool:
    return data.source.random_access and not data.source.axes
