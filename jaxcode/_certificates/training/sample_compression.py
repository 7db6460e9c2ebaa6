"""A certificate for a codebook that is made of training rows."""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Array, Float

from jaxcode._certificates.errors import Errors
from jaxcode._certificates.training.claims import Claim, Setting
from jaxcode._core import FORMULA_MARGIN, cast_floats, static_kernel
from jaxcode._encoding import encode
from jaxcode._rows import read
from jaxcode._scheme import Scheme
from jaxcode.bounds._means import risk_bound
from jaxcode.decoders import Linear
from jaxcode.sets import Basis
from jaxcode.solvers._exhaustive import Exhaustive, decode_members
from jaxcode.solvers._solver import applies


def by_compression(scheme: Scheme, setting: Setting) -> Iterator[Claim]:
    """Replace each member of a finite codebook by its nearest row, and test on the other rows.

    Every set of s rows gets 1 / (s (s + 1) C(n, s)) of delta, so it does not matter how they were
    chosen. Half of that goes to the codebook that has the domain's centre as well.
    """
    if not applies(Exhaustive(), scheme) or math.prod(scheme.codebook.sizes or ()) >= setting.n:
        return
    members = np.asarray(members_of(scheme, setting.dtype))
    n = setting.n
    if not np.isfinite(members).all():
        return
    chosen = np.unique(_nearest_rows(members, setting))
    size = len(chosen)
    points = setting.rows.read(chosen)
    sets = math.fsum(math.log((n - place) / (place + 1)) for place in range(size))
    surprise = sets * FORMULA_MARGIN + math.log(2 * size * (size + 1) / setting.delta)
    for own in (points, np.vstack([setting.ball()[0].astype(setting.dtype), points])):
        candidate = Scheme(Basis(len(own)), Linear(own), row_shape=scheme.decoded_shape or None)
        errors = Errors(*np.delete(setting.errors(candidate), chosen, 1))
        upper = risk_bound(errors.upper, setting.worst(candidate), surprise)
        yield Claim(upper, errors.empirical, candidate, "sample compression")


@static_kernel("dtype")
def members_of(scheme: Scheme, dtype: np.dtype) -> Float[Array, "members d"]:
    """The flat row for every member of a finite codebook."""
    return decode_members(cast_floats(scheme, dtype), dtype)


def _nearest_rows(members: Float[np.ndarray, "members d"], setting: Setting) -> np.ndarray:
    least = np.full(len(members), np.inf)
    numbers = np.zeros(len(members), int)
    for start, block in setting.rows.source.blocks():
        table = Scheme(Basis(len(block)), Linear(read(block, slice(None), setting.dtype)))
        found = encode(table, members)
        nearer = np.asarray(found.errors) < least
        numbers = np.where(nearer, start + np.asarray(found.indices), numbers)
        least = np.where(nearer, found.errors, least)
    return numbers
