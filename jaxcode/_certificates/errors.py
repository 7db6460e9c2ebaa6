"""Errors for certificates to rest on, which cover both float64 and the working precision."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxcode._certificates.any_loss import largest_between, losses_of_codes, worst_loss
from jaxcode._certificates.rounding_allowance import decode_with_drift, past_summation
from jaxcode._core import (
    Mask,
    cast_floats,
    epsilon,
    in_float64,
    kernel,
    masked,
    norm,
    static_kernel,
)
from jaxcode._encoding import Encoding, Problem, decode_kept, decoding_width, encode, kept_codes
from jaxcode._origin import centred, origin_of
from jaxcode._rows import Origin, Rows, map_rows
from jaxcode._scheme import Scheme, decode_rows, over_rows, start_codes, unannotated
from jaxcode.decoders._decoder import is_built_in
from jaxcode.sets import Set
from jaxcode.sets._codes import Codes, code_type
from jaxcode.sets._domain import centre_of, centred_domain, domain_slack
from jaxcode.solvers import Solver

# A custom decoder's float32 and float64 outputs may differ by this share of their spread,
_SHARE_OF_SPREAD = 0.02
# and by so many roundings of their size.
_OUTPUT_ROUNDINGS = 8


class Errors(NamedTuple):
    """The errors of some rows' codes.

    Attributes:
        exact: under the decoder in float64.
        measured: the larger of that and the error under the decoder that `decode` runs.
        upper: at least both, in any batch shape, and at least what `encode` reports.
        drift: how far the decoder's sums may move each output.
    """

    exact: Float[np.ndarray, " rows"]
    measured: Float[np.ndarray, " rows"]
    upper: Float[np.ndarray, " rows"]
    drift: Float[np.ndarray, " rows"]

    @property
    def empirical(self) -> float:
        """The mean measured error."""
        return float(self.measured.mean())

    def with_rounding(self, bound: float) -> float:
        """From a bound on the risk in exact arithmetic to one on the risk as it is decoded.

        By Minkowski's inequality, rounding adds to the risk's root at most what it adds to a row's.
        """
        return (math.sqrt(bound) + float(np.max(np.sqrt(self.upper) - np.sqrt(self.exact)))) ** 2


def require_same_in_float64(
    scheme: Scheme, context: Float[np.ndarray, "1 c"] | None = None
) -> None:
    """Raise if the decoder is another function once x64 is on, as when it draws random numbers."""
    codes: Any = np.asarray(_probes(scheme))
    single = np.asarray(decode_kept(scheme, codes, np.float32, context))
    advice = "certificates recompute errors in float64, so keep the decoder's arrays in its params"
    try:
        with in_float64(scheme) as (scheme,):
            double = np.asarray(decode_kept(scheme, codes, np.float64, context))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the decoder fails in float64 ({error}); {advice}") from error
    both = np.isfinite(single) & np.isfinite(double)
    single, double = np.where(both, single, 0), np.where(both, double, 0)
    mean = double.sum(0) / np.maximum(both.sum(0), 1)
    spread, size = np.linalg.norm(both * (double - mean)), np.linalg.norm(double)
    allowed = _SHARE_OF_SPREAD * spread + _OUTPUT_ROUNDINGS * epsilon(single) * size
    if np.linalg.norm(single - double) > allowed:
        raise ValueError(f"the decoder gives other rows in float64; {advice}")


@kernel
def _probes(scheme: Scheme) -> Float[Array, "16 k"]:
    return scheme.codebook.sample(jax.random.key(0), 16).astype(jnp.float32)


def worst_error(
    scheme: Scheme, domain: Set, dtype: DTypeLike, origin: Origin | None = None
) -> float:
    """A bound on the least error of any row of the domain, in float64 and in the type `dtype`.

    Every row could be given the same code h, at an error of at most farthest(f(h))^2. This is
    the least of that over the starts and the projected zero code. The domain is widened by what
    passes its check on rows of type `dtype`: the tolerance, and as much again for rounding.
    `origin` is the `domain_origin` about which they are checked.
    """
    if origin_of(scheme) is not None:
        scheme, domain = centred(scheme, origin, np.float64), centred_domain(domain, origin)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    scheme = unannotated(scheme)
    if scheme.loss is not None:
        return worst_loss(scheme, domain, dtype)
    starts = jax.device_get(_decoded_starts(scheme, dtype))
    with in_float64(scheme, domain, starts) as (scheme, domain, starts):
        reach = float(_least_reach(scheme, domain, *starts, dtype))
    return past_summation(reach * reach, scheme.width, dtype)


def worst_in_any_context(scheme: Scheme, domain: Set, dtype: DTypeLike) -> float:
    """`worst_error`, from the scheme's own domain, which holds the outputs whatever the context."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    assert scheme.domain is not None
    if scheme.loss is not None:
        return largest_between(scheme.loss, scheme.domain, domain, dtype)
    centre = centre_of(domain)
    with in_float64(scheme.domain, domain) as both:
        reach = sum(float(own.farthest(centre) + domain_slack(own, dtype)) for own in both)
    return past_summation(reach * reach, scheme.width, dtype)


@static_kernel("dtype")
def _decoded_starts(scheme: Scheme, dtype: np.dtype) -> tuple[Array, Array, Array]:
    scheme = cast_floats(scheme, dtype)
    codes = start_codes(scheme, dtype)
    return codes, *decode_with_drift(scheme, codes, dtype)


@static_kernel("dtype")
def _least_reach(
    scheme: Scheme,
    domain: Set,
    codes: Float[Array, "starts k"],
    working: Float[Array, "starts d"],
    drift: Float[Array, " starts"],
    dtype: np.dtype,
) -> Float[Array, ""]:
    exact = over_rows(scheme, scheme.row, scheme.codebook.project(codes))
    reaches = domain.farthest(exact) + norm(working - exact) + drift
    return jnp.min(jnp.where(jnp.isnan(reaches), jnp.inf, reaches)) + domain_slack(domain, dtype)


def measured_errors(scheme: Scheme, rows: Rows, solver: Solver | None) -> Errors:
    """Upper bounds on each row's least error: those of the solver's code."""
    return finite_errors(scheme, rows, encode(scheme, rows, solver=solver))


def finite_errors(scheme: Scheme, rows: Rows, encoding: Encoding) -> Errors:
    """`errors_of_codes`, for a decoder that must work."""
    if not rows.first and not is_built_in(scheme.decoder) and rows.dtype != np.float64:
        require_same_in_float64(scheme, None if rows.context is None else rows.context[:1])
    errors = errors_of_codes(scheme, rows, encoding)
    if not (finite := np.isfinite(errors.upper) & np.isfinite(encoding.errors)).all():
        bad = rows.first + int(np.argmin(finite))
        raise ValueError(f"the decoder's output is not finite for row {bad} of {rows.name}")
    return errors


def errors_of_codes(scheme: Scheme, rows: Rows, encoding: Encoding) -> Errors:
    """The error of each row's code, from the row as it was given."""
    scheme, rows = Problem(scheme, rows).centred(np.float64)
    codes = np.asarray(kept_codes(encoding))
    dtype = rows.dtype
    width = decoding_width(scheme, code_type(codes, dtype))
    bare = unannotated(scheme).replace(starts=None)
    if scheme.loss is not None:
        exact, measured, upper = losses_of_codes(bare, rows, codes)  # type: ignore[arg-type]
        return Errors(exact, measured, upper, np.zeros(len(codes)))
    parts = []
    for start, part in rows.blocks():
        block, seen = part.values, part.mask
        own = codes[start : start + len(block)]
        shared = bare, np.zeros((), dtype)
        arrays, types = [own, seen, part.context], [code_type(own, dtype), dtype, dtype]
        working, drift = jax.device_get(
            map_rows(_working_chunk, shared, arrays, tuple(types), width)
        )
        with in_float64(bare) as (wide,):
            arrays = [block, block.astype(dtype, copy=False), own, working, seen, part.context]
            types = [float, float, code_type(own, float), float, float, float]
            distances = map_rows(_distances_chunk, wide, arrays, tuple(types), width)
            parts.append(np.vstack([*distances, drift]))
    exact, decoded, cast, rounding, drift = np.hstack(parts)
    upper = past_summation((np.maximum(exact, cast) + rounding + drift) ** 2, scheme.width, dtype)
    return Errors(exact**2, np.maximum(exact, decoded) ** 2, upper, drift)


@kernel
def _working_chunk(
    shared: tuple[Scheme, Array], count: Array, codes: Codes, mask: Mask, context: Array | None
) -> tuple[Array, Array]:
    scheme, zero = shared
    return decode_with_drift(scheme, codes, zero.dtype, mask, context)


@kernel
def _distances_chunk(
    scheme: Scheme,
    count: Array,
    rows: Float[Array, "rows d"],
    cast: Float[Array, "rows d"],
    codes: Codes,
    working: Float[Array, "rows d"],
    mask: Mask,
    context: Array | None,
) -> tuple[Float[Array, " rows"], ...]:
    """Between the rows, as given and as cast, and the outputs, in float64 and as decoded."""
    if scheme.codebook.sizes is None:
        codes = scheme.codebook.project(codes)
    exact = decode_rows(scheme, codes, rows.dtype, context)
    pairs = (rows, exact), (rows, working), (cast, exact), (working, exact)
    return tuple(jnp.linalg.norm(masked(first - second, mask), axis=1) for first, second in pairs)
