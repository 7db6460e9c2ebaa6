"""Ways to measure `Fit.risk` for less than a fresh search of every row.

Each is checked, and gives None where it might be 1% off `jaxcode.risk`.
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

_FEW_ROWS = 2**14  # Searching so many afresh costs less than compiling another search.
_CHECKED_ROWS = 1024
_MOST_STEPS = 8, 12, 16, 24  # Of the short searches that are tried.
_AGREEMENT = 0.006
_SAMPLE_ROWS = 2**17
_STANDARD_ERROR = 0.0025
_BRACKET = 1e-3


def risk_from_codes(scheme: Scheme, data: Rows, codes: np.ndarray) -> float | None:
    """The mean error after a few steps from training's codes: as many as a sample shows to do."""
    if len(data) <= _FEW_ROWS or not _is_one_array(data):
        return None
    if scheme.codebook.sizes or stopping_slack(default(scheme)) is None:
        return None
    data = data.carrying(init=codes)
    sample = sample_with_far_rows(data, np.random.default_rng(0), _CHECKED_ROWS)
    fresh = float(risk(scheme, sample.carrying(init=None)))
    for steps in _MOST_STEPS:
        solver = rough_default(scheme, max_steps=steps)
        if abs(float(risk(scheme, sample, solver=solver)) - fresh) <= _AGREEMENT * fresh:
            return float(risk(scheme, data, solver=solver))
    return None


def risk_from_sample(scheme: Scheme, data: Rows) -> float | None:
    """The mean error of a large sample and of every far row, if its standard error is small."""
    if len(data) <= 2 * _SAMPLE_ROWS or not _is_one_array(data):
        return None
    sample = sample_with_far_rows(data, np.random.default_rng(0), _SAMPLE_ROWS)
    errors = np.asarray(encode(scheme, sample).errors, float)
    mean = float(sample.shares @ errors)
    deviation = np.linalg.norm(sample.shares * (errors - mean))
    return mean if deviation <= _STANDARD_ERROR * mean else None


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
