"""Errors recomputed in float64, for certificates to rest on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._encoding.result import Encoding
from jaxcode._numerics import cast_floats, kernel
from jaxcode._rows import Rows, map_rows
from jaxcode._scheme import Scheme
from jaxcode.sets import Set


@contextlib.contextmanager
def _in_float64(*trees: Any) -> Iterator[Any]:
    """Give float64 copies on the CPU, since not every accelerator has float64."""
    host = jax.device_get(trees)
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield cast_floats(host, np.float64)


def worst_error(scheme: Scheme, domain: Set) -> float:
    """A bound on the least error of any row of the domain.

    Every row could be given the same code h, at an error of at most farthest(f(h))^2. This is
    the least of that over the starts and the projected zero code.
    """
    with _in_float64(scheme, domain) as (scheme, domain):
        return float(_worst_error(scheme, domain))


@kernel
def _worst_error(scheme: Scheme, domain: Set) -> Float[Array, ""]:
    squares = domain.farthest(jax.vmap(scheme._row)(scheme._start_codes(jnp.float64))) ** 2
    return jnp.min(jnp.where(jnp.isnan(squares), jnp.inf, squares))


def true_errors(scheme: Scheme, rows: Rows, encoding: Encoding) -> Float[np.ndarray, " rows"]:
    """|z - f(h)|^2 for each row's code, projected onto the codebook again in float64."""
    finite = encoding.indices is not None
    codes, rows = np.asarray(encoding.indices if finite else encoding.codes), np.asarray(rows)
    width = max(scheme._width, 1 if finite else scheme.codebook.dim)
    with _in_float64(scheme) as (scheme,):
        return np.asarray(map_rows(_errors_chunk, scheme, [rows, codes], np.float64, width))


@kernel
def _errors_chunk(scheme: Scheme, count: Array, rows: Array, codes: Array) -> Array:
    if scheme.codebook._choices is None:
        decoded = jax.vmap(scheme._row)(scheme.codebook._project(codes))
    else:
        decoded = jax.vmap(lambda named: scheme._member(named, rows.dtype))(codes.astype("int32"))
    return jnp.sum((rows - decoded) ** 2, 1)
