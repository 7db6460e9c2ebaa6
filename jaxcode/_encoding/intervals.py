"""What `posterior` returns: intervals from draws of the codes, and their conformal calibration."""

from __future__ import annotations

import fractions
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree
from scipy.special import stdtrit

from jaxcode._arguments import nonnegative, probability
from jaxcode._core import (
    FLOAT32_MARGIN,
    Fixed,
    Pytree,
    Scalar,
    cast_floats,
    kernel,
    namespace,
    require_concrete,
)
from jaxcode._core.display import Tabulated, is_readable
from jaxcode._encoding.decode import about_origin, for_each_code
from jaxcode._encoding.inference import with_nan_as_gaps
from jaxcode._encoding.result import status_counts
from jaxcode._rows import (
    Rows,
    as_array,
    context_arrays,
    in_row_order,
    map_rows,
    require_finite,
    working_type,
)
from jaxcode._scheme import Scheme, decode_rows, unannotated
from jaxcode.losses._loss import column_weights
from jaxcode.sets._set import structure


class Posterior(Pytree, Tabulated):
    """Draws of each row's code. They and their intervals are estimates, until `calibrate` is used.

    Attributes:
        codes: NaN for a row that is not finite.
        status: the `Status` of each draw's search.
        scheme: the one that decodes them.
    """

    codes: Float[Array, "rows draws k"]
    status: Int[Array, "rows draws"]
    scheme: Scheme
    _context: PyTree
    _hidden: Bool[Array | np.ndarray, "#rows ..."] | None  # Unless all entries were measured alike.
    _index: Fixed | None = None  # pandas's labels of the rows.

    def interval(
        self, coverage: float = 0.9, *, context: PyTree = None, scale: ArrayLike = 1
    ) -> tuple[Float[Array, "rows ..."], Float[Array, "rows ..."]]:
        """An estimated interval for every entry of every row.

        It is centred on the mean of the decoded draws. Its variance is theirs plus the scheme's own
        error, which is the noise of its prior. A domain that is a box cuts it off.

        Args:
            coverage: the share of the entries that should lie inside.
            context: that in which to decode, such as other points; by default, the measurements'.
            scale: what multiplies the widths, as `calibrate` gives it. An array, such as one for
                each channel, is broadcast along the rows' last axes.

        Returns:
            The low ends and the high ends, each as `decode` would give the rows: so a table's
            columns are in the scheme's order.
        """
        scheme, centres, reaches = self._centres_and_reaches(coverage, context)
        reaches = _checked_scale(scale, reaches) * reaches
        ends = centres - reaches, centres + reaches
        if (box := _box_of(scheme)) is None:
            return ends
        return ends[0].clip(*box), ends[1].clip(*box)

    def calibrate(
        self, truth: Float[ArrayLike, "rows ..."], coverage: float = 0.9, *, context: PyTree = None
    ) -> float:
        """The `scale` with which intervals reach their coverage, by split conformal prediction.

        The rows here must be unseen in training, and exchangeable with those to come: measured in
        the same way, and given the same arguments. The expected share of a new row's entries inside
        its intervals is then at least `coverage`. Rows are the independent unit, however wide they
        are, so it takes coverage / (1 - coverage) of them.

        Args:
            truth: what these rows really are. Its gaps do not count, so mark padding as NaN. If
                some entries were hidden, and `context` is not given, only those count.
            coverage: as for `interval`.
            context: that of `truth`, if it is not the measurements'.

        Returns:
            The least scale for which that holds.

        References:
            Angelopoulos et al. (2022), Conformal risk control.
        """
        require_concrete("calibrate", self, truth, context)
        share = fractions.Fraction(str(probability("coverage", coverage)))
        scheme, *parts = self._centres_and_reaches(coverage, context)
        truth = in_row_order(truth, self._labels, "truth")
        rows = Rows.of(truth, "truth", shape=scheme.decoded_shape, columns=scheme.columns)
        rows = with_nan_as_gaps(rows.whole(gaps=True))
        if len(rows) != len(self.codes):
            raise ValueError(f"truth must have {len(self.codes)} rows, not {len(rows)}")
        require_finite(rows)
        centres, reaches, values = (
            np.asarray(part, float).reshape(len(rows), -1) for part in (*parts, rows.values)
        )
        counted = np.ones(values.shape, bool)
        if rows.mask is not None:
            counted &= np.asarray(rows.mask).reshape(-1, rows.width) > 0
        if self._hidden is not None and context is None and self._hidden.any():
            counted &= np.asarray(self._hidden).reshape(-1, rows.width)
        if (is_lost := counted & np.isnan(centres + reaches)).any():
            raise ValueError(
                f"row {np.argmax(is_lost.any(1))} has no interval where truth has an entry, since "
                "its measurements or its context are not finite"
            )
        # The ends are rounded, and must not pass an entry that lies exactly on one.
        roundings = [2 * np.finfo(part.dtype).eps for part in parts]
        distances = abs(values - centres) + roundings[0] * (abs(centres) + abs(values))
        with np.errstate(invalid="ignore"):
            scores = distances * (1 + roundings[1]) / reaches
        if (box := _box_of(scheme)) is not None:
            low, high = (np.asarray(end, float).reshape(1, -1) for end in box)
            scores[(values < low) | (values > high)] = np.inf
        if (scale := _least_scale(scores, counted, share)) == np.inf:
            raise ValueError(
                f"too many entries of truth lie outside the scheme's domain, {scheme.domain}, "
                "which no interval leaves"
            )
        return scale

    @property
    def _labels(self) -> Any:
        return self._index and self._index.value

    def _centres_and_reaches(self, coverage: float, context: PyTree) -> tuple[Scheme, Any, Any]:
        """The scheme in this context, and each interval's middle and half of its width."""
        rows, draws, _ = self.codes.shape
        # Student's law allows for a mean and a variance that come from few draws.
        factor = float(stdtrit(draws - 1, (1 + probability("coverage", coverage)) / 2))
        context = self._context if context is None else context_arrays(context, self._labels)
        scheme, flat = for_each_code(self.scheme, self.codes[:, 0], context)
        dtype = working_type(self.codes)
        weights = column_weights(scheme.loss)
        assert scheme.prior is not None
        own_error = scheme.prior.noise / (1 if weights is None else weights)
        reaches = []

        def centres(near: Scheme) -> Array:
            shared, arrays = (near, own_error, factor), [self.codes, flat]
            found = map_rows(_moments, shared, arrays, dtype, max(scheme.width, self.codes[0].size))
            means, reach = (part.reshape(rows, *scheme.decoded_shape) for part in found)
            reaches.append(reach)
            return means

        means = about_origin(centres, unannotated(scheme).replace(starts=None, loss=None), dtype)
        return scheme, means, namespace(means).asarray(reaches[0])

    def _lines(self) -> dict[str, Any]:
        if not is_readable(self.codes, 3):
            return self._summary()
        lines = dict(zip(("rows", "draws of each", "k"), self.codes.shape, strict=True))
        return lines | {f"draws: {name}": n for name, n in status_counts(self.status).items()}

    def __repr__(self) -> str:
        if getattr(self.codes, "ndim", 0) != 3:
            return super().__repr__()
        rows, draws, k = self.codes.shape
        return f"Posterior({rows:,} rows, {draws:,} draws of {k} entries each)"


def _checked_scale(scale: ArrayLike, reaches: Float[Any, "rows ..."]) -> Any:
    array = as_array(scale, "scale")
    if not array.ndim:
        return nonnegative("scale", scale)  # type: ignore[arg-type]
    if array.shape != reaches.shape[1:][-array.ndim :]:
        raise ValueError(f"scale has shape {array.shape}, but a row has {reaches.shape[1:]}")
    for end in array.min(), array.max():
        nonnegative("scale", end)
    return array.astype(reaches.dtype).reshape((1,) * (reaches.ndim - array.ndim) + array.shape)


def _box_of(scheme: Scheme) -> list[Float[Any, "1 ..."]] | None:
    """The ends of a domain that is a box."""
    if scheme.domain is None or not structure(scheme.domain).is_box:
        return None
    ends = structure(scheme.domain)[:2]
    shape = 1, *scheme.decoded_shape
    return [namespace(end).broadcast_to(end, (scheme.width,)).reshape(shape) for end in ends]


@kernel
def _moments(
    shared: tuple[Scheme, Any, Scalar],
    count: Array,
    codes: Float[Array, "rows draws*k"],
    context: Float[Array, "rows c"] | None,
) -> tuple[Float[Array, "rows d"], Float[Array, "rows d"]]:
    """The decoded draws' mean, and `factor` deviations. Welford's sums hold one draw at a time."""
    scheme, own_error, factor = cast_floats(shared, codes.dtype)
    codes = codes.reshape(len(codes), -1, scheme.codebook.dim).swapaxes(0, 1)
    draws = len(codes)

    def add(number: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        outputs = decode_rows(scheme, codes[number], codes.dtype, context)
        mean = sums[0] + (outputs - sums[0]) / (number + 1).astype(codes.dtype)
        return mean, sums[1] + (outputs - sums[0]) * (outputs - mean)

    zeros = jnp.zeros((codes.shape[1], scheme.width), codes.dtype)
    mean, squares = lax.fori_loop(jnp.int32(0), jnp.int32(draws), add, (zeros, zeros))
    variances = squares * ((draws + 1) / draws / (draws - 1))
    return mean, factor * jnp.sqrt(variances + jnp.broadcast_to(own_error, mean.shape))


def _least_scale(
    scores: Float[np.ndarray, "rows d"],
    counted: Bool[np.ndarray, "rows d"],
    share: fractions.Fraction,
) -> float:
    """The least score that misses few enough entries, even if one more row misses all of its own.

    docs/theory/certificates.md has the proof.
    """
    sizes = counted.sum(1)
    count, least = int(np.count_nonzero(sizes)), math.ceil(share / (1 - share))
    if count < least:
        raise ValueError(
            f"a coverage of {float(share)} needs at least {least} rows that have an entry to "
            f"check, however wide they are, not {count}"
        )
    order = np.argsort(-scores[counted])
    missed = np.cumsum(np.repeat(1 / np.maximum(sizes, 1), sizes)[order]) * FLOAT32_MARGIN
    allowed = float((1 - share) * (count + 1) - 1)
    return float(scores[counted][order[np.searchsorted(missed, allowed, "right")]])
