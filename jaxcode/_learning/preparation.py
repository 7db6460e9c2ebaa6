"""`prepare`: do once what every local search needs, and learn where to start it."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import generator
from jaxcode._binding import with_rows
from jaxcode._core import (
    cast_floats,
    expect_work,
    is_brief,
    kernel,
    public,
    require_concrete,
    small_job,
    static_kernel,
)
from jaxcode._encoder import Encoder
from jaxcode._encoding import decode, encode, least_squares_form
from jaxcode._learning.kernel_regression import regress
from jaxcode._learning.starts import LEAST_GROUP, mean_starts, start_count
from jaxcode._nearest import unit_of
from jaxcode._origin import centred, origin_of, uncentred
from jaxcode._rows import Rows, for_training, less, sample_hashes, working_type
from jaxcode._scheme import (
    Scheme,
    check_scheme,
    over_rows,
    trained_on,
    training_hashes,
    unannotated,
    usual_starts,
)
from jaxcode._union import require_single
from jaxcode.decoders._decoder import decoding_cost
from jaxcode.losses._loss import column_weights
from jaxcode.sets import Set
from jaxcode.solvers import default
from jaxcode.solvers._curvature import WIDEST_FOR_MATRICES, gauss_newton
from jaxcode.solvers._default import rough_default
from jaxcode.solvers._proposals import some_starts, witnesses
from jaxcode.solvers._starts import PROBES, takes_proposals

_MOST_ROWS = 4096  # Eight for each of the encoder's bumps.
_ROUGH_STEPS = 32  # The codes that it learns from need be no better than its guesses.
_UNSEEN = 4  # At least one new start in so many is drawn from the codebook, not from the rows.
_SCATTER = 0.3  # Codes are drawn around the starts, at this share of their spread.


@public
def prepare(
    scheme: Scheme, data: Float[ArrayLike, "rows ..."] | None = None, *, key: PRNGKeyArray | int
) -> Scheme:
    """The same scheme, made quicker to encode with, above all for a few rows at a time.

    Without this, each call of `encode` decodes all the starts and measures the decoder's curvature.
    A prepared scheme keeps the results, and a small encoder that proposes each row's start. The
    search and its checks are the same. All of that is saved with the scheme, and works under `jit`.
    Once the decoder has changed, it is passed over until you prepare the scheme again.

    Args:
        scheme: one that is encoded by an exact or a greedy solver needs no start, and is returned
            as it is.
        data: rows like those to come, of which at most 4,096 are used. They count as training rows
            for certificates, and may have gaps. Without them, the encoder learns from the decoder's
            own outputs.
        key: a JAX key or an integer.

    Returns:
        A `Scheme` with an `encoder`. If it had few `starts` or none, it has more now.

    References:
        Broomhead and Lowe (1988), Multivariable functional interpolation and adaptive networks.

    >>> import jaxcode as jc
    >>> scheme = jc.prepare(jc.Scheme(jc.sets.Ball(2), jc.decoders.MLP([2, 8, 5], key=0)), key=0)
    >>> bool(jc.risk(scheme, jc.decode(scheme, [[0.5, -0.5]])) < 1e-6)
    True
    """
    check_scheme(scheme)
    require_single(scheme, "prepare")
    require_concrete("prepare", scheme, data)
    random = generator(key)
    rows = None
    if data is not None:
        scheme, rows = with_rows(scheme, data)
        rows = for_training(rows, gaps=True)
    if not takes_proposals(default(scheme), scheme):
        return scheme
    hashes = training_hashes(scheme)
    if rows is not None:  # They count as the oldest, and so never push out those of a real fit.
        hashes = sample_hashes(rows), *hashes
    origin = origin_of(scheme) if rows is None or rows.dtype == np.float32 else None
    near = centred(unannotated(scheme), origin)
    scales = np.sqrt(np.asarray(column_weights(scheme.loss))) if scheme.loss else 1
    rows = None if rows is None else less(rows, origin)
    found = _prepared(least_squares_form(near, np.float32), rows, scales, random)
    near = uncentred(near.replace(starts=found.starts, encoder=found.encoder), origin)
    return trained_on(scheme.replace(starts=near.starts, encoder=near.encoder), *hashes)


def _prepared(
    scheme: Scheme, rows: Rows | None, scales: Any, random: np.random.Generator
) -> Scheme:
    """A scheme as solvers see it, prepared for the rows times `scales`."""
    scheme = _with_enough_starts(scheme.replace(encoder=None), random)
    expect_work(sample_rows(scheme), decoding_cost(scheme.decoder), linear=False)

    if rows is None:
        return with_encoder(*_own_outputs(scheme, random), random)
    given, seen = jax.device_get(rows.sample(random, sample_rows(scheme)).fetch(slice(None)))
    sample = (given * scales).astype(given.dtype)
    solver = rough_default(scheme, max_steps=_ROUGH_STEPS)
    codes = np.asarray(encode(scheme, sample, solver=solver, mask=seen).codes)
    if scheme.starts is None:
        # Members make up for few rows, and stand for the parts of the codebook that none reach.
        count = start_count(scheme)
        usable = random.permutation(codes[np.isfinite(codes).all(1)])
        means = usable[:0]
        if len(usable) >= LEAST_GROUP:
            means = random.permutation(mean_starts(scheme.codebook, usable, count))
            means = means[: min(len(usable), count - count // _UNSEEN)]
        others = _sample(scheme, random, codes.dtype)[len(means) : count]
        scheme = scheme.replace(starts=random.permutation(np.vstack([means, others])))
    return with_encoder(scheme, sample, codes, random)


def sample_rows(scheme: Scheme) -> int:
    """The most rows that an encoder learns from."""
    return min(_MOST_ROWS, 4 * usual_starts(scheme.width + scheme.codebook.dim))


def with_encoder(
    scheme: Scheme,
    rows: Float[np.ndarray, "rows d"],
    codes: Float[np.ndarray, "rows k"],
    random: np.random.Generator,
) -> Scheme:
    """A scheme that has starts, with an encoder that has learned these rows' codes."""
    zero = np.zeros((), rows.dtype)
    with small_job(is_brief(usual_starts(scheme.width) * scheme.width)):
        decoded, *survey = _survey(scheme.replace(encoder=None), zero)
    regression = regress(np.asarray(decoded), rows, codes, random)
    with np.errstate(over="ignore"):
        arrays = jax.device_put([np.nan_to_num(part.astype(rows.dtype)) for part in regression])
    return scheme.replace(encoder=Encoder(*arrays, *survey))


def _with_enough_starts(scheme: Scheme, random: np.random.Generator) -> Scheme:
    """A few starts show neither the decoder's size nor its curvature, so members join them."""
    if scheme.starts is None or len(starts := np.unique(scheme.starts, axis=0)) >= PROBES:
        return scheme
    members = _sample(scheme, random, starts.dtype)[: start_count(scheme) - len(starts)]
    return scheme.replace(starts=np.vstack([starts, members]))


def _own_outputs(
    scheme: Scheme, random: np.random.Generator
) -> tuple[Scheme, np.ndarray, np.ndarray]:
    """The scheme with starts, some rows that it decodes to, and their codes."""
    typed = [leaf for leaf in jax.tree.leaves(scheme.decoder) if hasattr(leaf, "dtype")]
    dtype = np.result_type(np.float32, *map(working_type, typed))
    count = sample_rows(scheme)
    if scheme.starts is None:
        codes = _sample(scheme, random, dtype)
        scheme = scheme.replace(starts=codes[: start_count(scheme)])
    else:
        first, second, third = random.choice(np.asarray(scheme.starts, dtype), (3, count))
        codes = np.asarray(_projected(scheme.codebook, first + _SCATTER * (second - third)), dtype)
    return scheme, np.asarray(decode(scheme, codes)).reshape(count, -1), codes


def _sample(scheme: Scheme, random: np.random.Generator, dtype: DTypeLike) -> np.ndarray:
    key = jax.random.key(random.integers(2**31))
    with small_job(is_brief(sample_rows(scheme) * scheme.codebook.dim)):
        return np.asarray(_members(scheme.codebook, key, sample_rows(scheme)), dtype)


@static_kernel("count")
def _members(codebook: Set, key: PRNGKeyArray, count: int) -> Float[Array, "count k"]:
    return codebook.sample(key, count)


@kernel
def _projected(codebook: Set, points: Float[Array, "count k"]) -> Float[Array, "count k"]:
    return codebook.project(points)


@kernel
def _survey(scheme: Scheme, zero: Array) -> tuple[Any, ...]:
    """The decoded starts, and the encoder's `unit`, `curvature` and `witnesses`."""
    scheme = cast_floats(scheme, zero.dtype)
    assert scheme.starts is not None
    probes = some_starts(scheme, PROBES)
    unit = unit_of(over_rows(scheme, scheme.row, probes))
    narrow = scheme.codebook.dim <= WIDEST_FOR_MATRICES
    curvature = gauss_newton(scheme, probes, unit) if narrow else None
    decoded = over_rows(scheme, scheme.row, scheme.codebook.project(scheme.starts))
    return decoded, unit, curvature, witnesses(scheme)
