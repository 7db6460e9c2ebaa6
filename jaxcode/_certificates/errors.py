"""Errors recomputed in float64, for certificates to rest on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._encoding.encode import encode
from jaxcode._encoding.result import Encoding
from jaxcode._encoding.solver import Solver
from jaxcode._numerics import in_float64, kernel, static_kernel
from jaxcode._rows import Rows, map_rows
from jaxcode._scheme import Scheme, decode
from jaxcode.sets import Set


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
    if np.linalg.norm(single[both] - double[both]) > 0.02 * np.linalg.norm(double[both]):
        raise ValueError(f"the decoder gives other rows in float64; {advice}")


@kernel
def _probes(scheme: Scheme) -> Float[Array, "16 k"]:
    return scheme.codebook._sample(jax.random.key(0), 16).astype(jnp.float32)


def worst_error(scheme: Scheme, domain: Set, dtype: Any) -> float:
    """A bound on the least error of any row of the domain.

    Every row could be given the same code h, at an error of at most farthest(f(h))^2. This is
    the least of that over the starts and the projected zero code. The domain is widened by what
    passes its check on rows of type `dtype`: the tolerance, and as much again for rounding.
    """
    with in_float64(scheme, domain) as (scheme, domain):
        return float(np.square(_least_reach(scheme, domain, np.dtype(dtype))))


@static_kernel("dtype")
def _least_reach(scheme: Scheme, domain: Set, dtype: np.dtype) -> Float[Array, ""]:
    reaches = domain.farthest(jax.vmap(scheme._row)(scheme._start_codes(jnp.float64)))
    return jnp.min(jnp.where(jnp.isnan(reaches), jnp.inf, reaches)) + 2 * domain._tolerance(dtype)


def reach_of(domain: Set, dtype: Any) -> tuple[float, float]:
    """A float64 domain's diameter and largest norm, widened as in `worst_error`."""
    slack = 2 * float(domain._tolerance(dtype))
    diameter, largest = (float(x) * (1 + 1e-9) for x in (domain.diameter, domain.max_norm))
    return diameter + 2 * slack, largest + slack


def measured_errors(
    scheme: Scheme, rows: Rows, name: str, solver: Solver | None, first: int = 0
) -> Float[np.ndarray, " rows"]:
    """An upper bound on each row's least error: that of the solver's code, in float64."""
    if not first and not scheme.decoder._is_built_in:
        require_same_in_float64(scheme)
    errors = true_errors(scheme, rows, encode(scheme, rows, solver=solver))
    if not np.isfinite(errors).all():
        bad = first + int(np.argmin(np.isfinite(errors)))
        raise ValueError(f"the decoder's output is not finite for row {bad} of {name}")
    return errors


def true_errors(scheme: Scheme, rows: Rows, encoding: Encoding) -> Float[np.ndarray, " rows"]:
    """|z - f(h)|^2 for each row's code, projected onto the codebook again in float64."""
    finite = encoding.indices is not None
    codes, rows = np.asarray(encoding.indices if finite else encoding.codes), np.asarray(rows)
    width = max(scheme._width, 1 if finite else scheme.codebook.dim)
    with in_float64(scheme) as (scheme,):
        return np.asarray(map_rows(_errors_chunk, scheme, [rows, codes], np.float64, width))


@kernel
def _errors_chunk(scheme: Scheme, count: Array, rows: Array, codes: Array) -> Array:
    if scheme.codebook._choices is None:
        decoded = jax.vmap(scheme._row)(scheme.codebook._project(codes))
    else:
        decoded = jax.vmap(lambda named: scheme._member(named, rows.dtype))(codes.astype("int32"))
    return jnp.sum((rows - decoded) ** 2, 1)
