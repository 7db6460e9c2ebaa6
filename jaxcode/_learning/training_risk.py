"""Ways to measure `Fit.risk` for less than a fresh search of every row.

Each goes over every row, checks that it is within 1% of `jaxcode.risk`, and may give None.

After gradient steps, the risk is the mean error of training's own codes, times the share of it that
a fresh search leaves in a sample. Rows are drawn by their errors and by how far out they lie, until
2.5 standard errors are under 1%. For PCA with a mask, bounds from above and below must agree.
"""

import numpy as np
from jaxtyping import Array, Float

from jaxcode._binding import in_context
from jaxcode._core import BLOCK_NUMBERS, Mask, cast_floats, divide, kernel
from jaxcode._encoding import encode
from jaxcode._learning.result import is_clear_of_rounding
from jaxcode._learning.subspace.normal_equations import packed, packed_squares, solutions
from jaxcode._rows import Rows, map_rows, squared_lengths, training_chunks
from jaxcode._scheme import Scheme, affine_parts, decode_rows, unannotated
from jaxcode.decoders._context import is_pointwise
from jaxcode.losses._loss import total_loss

FEW_ROWS = 2**14  # So many are all searched afresh,
_SAMPLE_ROWS = 1024  # and of more, so many at a time.
# The same for a field, whose search costs as much for a point as others do for a row.
_FEW_POINTS, _SAMPLE_POINTS = 2**18, 2**16
_LEAST_ROWS = 64  # Fewer say too little of their own variance.
_TOLERANCE, _STANDARD_ERRORS = 0.01, 2.5
# A fresh search may do far worse than training did. So each row, and above all a far one, has so
# much of a chance of being searched, beside that which follows its error.
_DEFENSIVE = 0.1
_CENTRE_ROWS = 15
_BRACKET = 1e-3


def risk_from_codes(scheme: Scheme, data: Rows, codes: np.ndarray) -> float | None:
    """The mean error of training's codes, times what a fresh search leaves of it in a sample.

    This is the ratio estimator, with Ohlsson's sequential Poisson sampling: a row's chance follows
    its error, so a large one is sure to be searched. The sample grows until the result is precise.
    """
    scheme = in_context(unannotated(scheme), data.form)
    few, size = FEW_ROWS, _SAMPLE_ROWS
    if is_pointwise(scheme.decoder):
        few, size = (
            max(_LEAST_ROWS, n // data.row_shape[0]) for n in (_FEW_POINTS, _SAMPLE_POINTS)
        )
    if len(data) <= few or data.source.axes or scheme.codebook.sizes:
        return None
    arrays = [data.values, codes, data.mask, data.context]
    errors = map_rows(_errors_chunk, scheme.replace(starts=None), arrays, data.dtype, scheme.width)
    counted = np.flatnonzero(data.shares)
    shares = data.shares[counted]
    stored = shares * np.asarray(errors, float)[counted]
    if not 0 < stored.sum() < np.inf:
        return None
    centre = np.median(data.read(counted[:_CENTRE_ROWS]), 0, keepdims=True)
    far = shares * data.each(lambda rows: squared_lengths(rows - centre))[counted]
    sizes = stored / stored.sum() + _DEFENSIVE * (shares + divide(far, far.sum()))
    ranks = np.random.default_rng(0).random(len(sizes)) / sizes
    order, fresh = np.argsort(ranks), np.zeros(0)
    for end in range(size, len(order), size):
        taken, new = order[:end], order[end - size : end]
        found = encode(scheme, data.subset(counted[new], shares[new]))
        fresh = np.r_[fresh, shares[new] * np.asarray(found.errors, float)]
        chances = np.minimum(ranks[order[end]] * sizes[taken], 1)
        ratio = np.sum(fresh / chances) / np.sum(stored[taken] / chances)
        variance = (1 - chances) @ ((fresh - ratio * stored[taken]) / chances) ** 2
        if _STANDARD_ERRORS * variance**0.5 <= _TOLERANCE * ratio * stored.sum():
            return float(ratio * stored.sum())
    rest = order[len(fresh) :]
    found = encode(scheme, data.subset(counted[rest], shares[rest]))
    return float(fresh.sum() + shares[rest] @ np.asarray(found.errors, float))


@kernel
def _errors_chunk(
    scheme: Scheme, count: Array, rows: Array, codes: Array, mask: Mask, context: Array | None
) -> Float[Array, " rows"]:
    scheme = cast_floats(scheme, rows.dtype)
    return total_loss(scheme.loss, decode_rows(scheme, codes, rows.dtype, context), rows, mask)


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
