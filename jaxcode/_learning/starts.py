"""A scheme's starts, as means of several rows' codes. One row's code would decode to that row."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcode._core import is_traced, magnitude, namespace
from jaxcode._rows import Rows
from jaxcode._scheme import Scheme, needs_context, usual_starts
from jaxcode.decoders._context import context_part
from jaxcode.sets import Set

LEAST_GROUP = 4
_IN_CONTEXT = 255  # Starts for a decoder whose rows have no one width.
_POWER_ITERATIONS = 2
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples spread evenly modulo 1.


def start_count(scheme: Scheme) -> int:
    """The most starts to keep. A search adds the code nearest to 0."""
    if needs_context(scheme) or context_part(scheme.decoder):
        return _IN_CONTEXT
    return usual_starts(scheme.width + scheme.codebook.dim) - 1


def rows_for_starts(scheme: Scheme) -> int:
    """How many rows' codes make that many starts."""
    return LEAST_GROUP << (start_count(scheme) - 1).bit_length()


def random_rows(data: Rows, random: np.random.Generator, most: int) -> Int[np.ndarray, " few"]:
    """The numbers of different rows, drawn by their weights, in random order."""
    drawn = data.draw(random, most)
    return drawn[np.sort(np.unique(drawn, return_index=True)[1])]


def mean_starts(
    codebook: Set, codes: Float[Array, "rows k"] | Any, count: int
) -> Float[Array, "count k"]:
    """The means of disjoint groups of nearby codes, and if they are too few, points between them.

    This is microaggregation. Groups are halved along their principal axis for as long as that
    leaves `LEAST_GROUP` codes in each. The codes are those of different rows, in random order.
    """
    codes = codes if is_traced(codes) else jax.device_get(codes)
    xp = namespace(codes)
    halvings = max(len(codes) // LEAST_GROUP, 1).bit_length() - 1
    groups = codes[None, : len(codes) >> halvings << halvings]
    for _ in range(halvings):
        centred = groups - groups.mean(1, keepdims=True)
        centred = centred / magnitude(centred)
        farthest = (centred**2).sum(2, keepdims=True).argmax(1, keepdims=True)
        scores = centred @ xp.take_along_axis(centred, farthest, 1).mT
        for _ in range(_POWER_ITERATIONS):
            scores = centred @ (centred.mT @ (scores / magnitude(scores, 1)))
        ordered = xp.take_along_axis(groups, xp.argsort(scores, 1), 1)
        groups = ordered.reshape(2 * len(groups), -1, codebook.dim)
    means = groups.mean(1)
    laps, places = np.divmod(np.arange(count), len(means))
    shares = (laps * _GOLDEN_RATIO % 1).astype(means.dtype)[:, None]
    starts = means[places] + shares * (means[(places + 1) % len(means)] - means[places])
    return starts if codebook.convex else codebook.project(starts)
