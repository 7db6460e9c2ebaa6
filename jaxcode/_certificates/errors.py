"""Errors for certificates to rest on, which cover both float64 and the working precision."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._certificates.rounding_allowance import (
    code_width,
    compact_codes,
    decode_compact,
    decode_with_drift,
    drift_at,
    is_lookup,
    past_summation,
)
from jaxcode._core import cast_floats, epsilon, in_float64, kernel, norm, static_kernel
from jaxcode._encoding.encode import encode
from jaxcode._encoding.result import Encoding
from jaxcode._rows import Rows, blocks, map_rows, working_type
from jaxcode._scheme import Scheme, decode
from jaxcode.sets import Set
from jaxcode.solvers._solver import Solver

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


def require_same_in_float64(scheme: Scheme) -> None:
    """Raise if the decoder is another function once x64 is on, as when it draws random numbers."""
    codes = np.asarray(_probes(scheme))
    single = np.asarray(decode(scheme, codes))
    advice = "certificates recompute errors in float64, so keep the decoder's arrays in its params"
    try:
        with in_float64(scheme) as (scheme,):
            double = np.asarray(decode(scheme, codes.astype(np.float64)))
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
    return scheme.codebook._sample(jax.random.key(0), 16).astype(jnp.float32)


def worst_error(scheme: Scheme, domain: Set, dtype: Any) -> float:
    """A bound on the least error of any row of the domain, in float64 and in the type `dtype`.

    Every row could be given the same code h, at an error of at most farthest(f(h))^2. This is
    the least of that over the starts and the projected zero code. The domain is widened by what
    passes its check on rows of type `dtype`: the tolerance, and as much again for rounding.
    """
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    starts = jax.device_get(_decoded_starts(scheme, dtype))
    with in_float64(scheme, domain, starts) as (scheme, domain, starts):
        reach = float(_least_reach(scheme, domain, *starts, dtype))
    return past_summation(reach * reach, scheme._width, dtype)


@static_kernel("dtype")
def _decoded_starts(scheme: Scheme, dtype: np.dtype) -> tuple[Array, Array, Array]:
    scheme = cast_floats(scheme, dtype)
    codes = scheme._start_codes(dtype)
    rows = jax.vmap(scheme._row)(codes)
    drift = jnp.zeros(len(codes), dtype) if is_lookup(scheme) else drift_at(scheme, codes, rows)
    return codes, rows, drift


@static_kernel("dtype")
def _least_reach(
    scheme: Scheme,
    domain: Set,
    codes: Float[Array, "starts k"],
    working: Float[Array, "starts d"],
    drift: Float[Array, " starts"],
    dtype: np.dtype,
) -> Float[Array, ""]:
    exact = jax.vmap(scheme._row)(scheme.codebook._project(codes))
    reaches = domain.farthest(exact) + norm(working - exact) + drift
    return jnp.min(jnp.where(jnp.isnan(reaches), jnp.inf, reaches)) + 2 * domain._tolerance(dtype)


def centre_of(domain: Set) -> Float[np.ndarray, " d"]:
    """A point from which no row of the domain is far. It depends on the domain alone."""
    with in_float64(domain) as (domain,):
        return np.asarray(domain._middle(), np.float64)


def reach_of(domain: Set, dtype: Any) -> tuple[float, float]:
    """A float64 domain's diameter and largest norm, widened as in `worst_error`."""
    slack = 2 * float(domain._tolerance(dtype))
    diameter, largest = (float(x) * (1 + 1e-9) for x in (domain.diameter, domain.max_norm))
    return diameter + 2 * slack, largest + slack


def measured_errors(
    scheme: Scheme, rows: Rows, name: str, solver: Solver | None, first: int = 0
) -> Errors:
    """Upper bounds on each row's least error: those of the solver's code."""
    if not first and not scheme.decoder._is_built_in and working_type(rows) != np.float64:
        require_same_in_float64(scheme)
    errors = errors_of_codes(scheme, rows, encode(scheme, rows, solver=solver))
    if not (finite := np.isfinite(errors.upper)).all():
        bad = first + int(np.argmin(finite))
        raise ValueError(f"the decoder's output is not finite for row {bad} of {name}")
    return errors


def errors_of_codes(scheme: Scheme, rows: Rows, encoding: Encoding) -> Errors:
    """|z - f(h)|^2 for each row's code, from the row as it was given."""
    codes, dtype, width = compact_codes(encoding), working_type(rows), code_width(scheme)
    bare, parts = scheme.replace(starts=None), []
    for start, block in blocks(rows):
        own = codes[start : start + len(block)]
        working, drift = jax.device_get(map_rows(_working_chunk, bare, [own], dtype, width))
        with in_float64(bare) as (wide,):
            arrays = [block, block.astype(dtype, copy=False), own, working]
            distances = map_rows(_distances_chunk, wide, arrays, np.float64, width)
            parts.append(np.vstack([*distances, drift]))
    exact, decoded, cast, rounding, drift = np.hstack(parts)
    upper = past_summation((np.maximum(exact, cast) + rounding + drift) ** 2, scheme._width, dtype)
    return Errors(exact**2, np.maximum(exact, decoded) ** 2, upper, drift)


@kernel
def _working_chunk(scheme: Scheme, count: Array, codes: Array) -> tuple[Array, Array]:
    return decode_with_drift(scheme, codes)


@kernel
def _distances_chunk(
    scheme: Scheme,
    count: Array,
    rows: Float[Array, "rows d"],
    cast: Float[Array, "rows d"],
    codes: Float[Array, "rows k"],
    working: Float[Array, "rows d"],
) -> tuple[Float[Array, " rows"], ...]:
    """Between the rows, as given and as cast, and the outputs, in float64 and as decoded."""
    if scheme.codebook._choices is None:
        codes = scheme.codebook._project(codes)
    exact = decode_compact(scheme, codes)
    pairs = (rows, exact), (rows, working), (cast, exact), (working, exact)
    return tuple(jnp.linalg.norm(first - second, axis=1) for first, second in pairs)
