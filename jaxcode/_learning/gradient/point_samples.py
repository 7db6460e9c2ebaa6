"""Random points of each row, which stand for the whole row in a step of training a field."""

import numpy as np
from jaxtyping import Float, Int

from jaxcode._rows import Form, Rows, Stored, bucket, is_array, on_host, repeated
from jaxcode._scheme import Scheme, output_domain
from jaxcode.decoders._context import is_pointwise
from jaxcode.losses._loss import column_weights, family

_LEAST_POINTS = 64
_POINTS_PER_STEP = 4096  # If the rows are few, each gives more.
_POINTS_PER_ENTRY = 2  # Of the code, whose steps are taken from the sample too.


class PointSampler:
    """It draws a row's observed points with replacement, at a cost that is that of the sample.

    Attributes:
        form: that of a sample's context.
    """

    def __init__(self, rows: Rows, count: int, random: np.random.Generator) -> None:
        """The rows are arrays, and their context is their points, of which `count` are drawn."""
        assert rows.form is not None
        self._count, self._random, self._dtype = count, random, rows.dtype
        ((length, dim),) = rows.form.shapes
        self.form = Form(rows.form.tree, ((count, dim),), rows.form.types)

        def by_points(array: Stored) -> Float[np.ndarray, "rows m _"]:
            return repeated(on_host(array).reshape(len(array), length, -1), len(rows))

        self._values, self._points = by_points(rows.values), by_points(rows.context)
        self._mask = None if rows.mask is None else by_points(rows.mask)
        self._counts = np.full(len(rows), length)
        if self._mask is not None:
            seen = self._mask.any(2)
            self._counts = seen.sum(1)
            self._firsts = np.cumsum(self._counts) - self._counts
            self._places = np.r_[np.flatnonzero(seen) % length, 0]

    def draw(self, which: Int[np.ndarray, " few"]) -> list[Float[np.ndarray, "few _"]]:
        """Flat values, weights and points. A sample's error has the whole row's as its mean."""
        counts = self._counts[which, None]
        places = (self._random.random((len(which), self._count)) * counts).astype(int)
        if self._mask is not None:
            places = self._places[self._firsts[which, None] + places]
        index = which[:, None], places
        values = self._values[index]
        weights = np.broadcast_to(counts[..., None] / self._count, values.shape)
        if self._mask is not None:
            weights = weights * self._mask[index]
            values = np.where(weights > 0, values, 0)
        parts = values, weights, self._points[index]
        return [part.reshape(len(which), -1).astype(self._dtype, copy=False) for part in parts]


def sampler_for(scheme: Scheme, rows: Rows, random: np.random.Generator) -> PointSampler | None:
    """One for a field, if its rows are long, and nothing in the scheme is tied to their length."""
    if not (is_pointwise(scheme.decoder) and rows.form and is_array(rows.values)):
        return None
    is_tied = bool(output_domain(scheme) or scheme.row_shape or scheme.columns)
    is_tied |= family(scheme.loss) is None or column_weights(scheme.loss) is not None
    count = max(_LEAST_POINTS, _POINTS_PER_ENTRY * scheme.codebook.dim)
    count = max(count, _POINTS_PER_STEP // bucket(len(rows)))
    if is_tied or not scheme.codebook.convex or rows.row_shape[0] <= count:
        return None
    return PointSampler(rows, count, random)
