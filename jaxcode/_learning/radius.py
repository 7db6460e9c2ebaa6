"""The radius of a linear scheme's codes. Training has one that is `ROOM` times its rows' need."""

import math

import numpy as np
from jax.typing import DTypeLike

from jaxcode._rows import ROOM
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.sets import Set
from jaxcode.sets._set import structure
from jaxcode.solvers._starts import PROBES

_WIDENING = 1e6
_HEADROOM = 256  # Under the root of the largest float, so that a code's square stays finite.


def widened(codebook: Set, dtype: DTypeLike) -> float:
    """A radius that binds for no new row, from the codebook that training had."""
    trained, largest = float(codebook.max_norm), math.sqrt(float(np.finfo(dtype).max)) / _HEADROOM
    return max(trained, min(_WIDENING * trained, largest))


def with_radius(scheme: Scheme, radius: float | None) -> Scheme:
    """The scheme with the user's radius, or else with one that binds for no new row.

    Random members of so wide a ball would be useless to a search under another loss, a domain or an
    operator. So the scheme gets random starts of the size that the training rows need.
    """
    codebook = scheme.codebook
    if radius is not None:
        return scheme.replace(codebook=codebook.replace(radius=radius))
    dtype, trained = affine_parts(scheme)[0].dtype, float(codebook.max_norm)
    wide = codebook.replace(radius=widened(codebook, dtype))
    starts = np.random.default_rng(0).normal(size=(PROBES, codebook.dim))
    starts *= trained / ROOM / math.sqrt(2 * codebook.dim)
    starts = starts if structure(codebook).low is None else np.abs(starts)
    return scheme.replace(codebook=wide, starts=starts.astype(dtype))
