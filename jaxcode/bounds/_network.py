"""The covering number of a class of networks, layer by layer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxcode._core import choose, epsilon, kernel, public, widen
from jaxcode._covering import maurey
from jaxcode.bounds._logs import (
    LIMIT,
    LOG_NOTHING,
    LOG_ZERO,
    NONNEGATIVE,
    POSITIVE,
    Logs,
    whole_numbers,
)


class Blocks(NamedTuple):
    """The arrays of a network's parameters: each layer's weights, then each layer's bias."""

    log_radii: Float[Array, " blocks"]  # How far the whole ball of each can move the output.
    sizes: Float[Array, " blocks"]
    sparse: Bool[Array, " blocks"]  # Whether its ball is an l1 ball.


@public
def network_covering(
    eps: Float[ArrayLike, "..."],
    *,
    code_norm: ArrayLike,
    widths: Sequence[int],
    norms: Float[ArrayLike, " layers"],
    lipschitz: Float[ArrayLike, " layers"],
    l1: bool = False,
    bias_norms: Float[ArrayLike, " layers"] = 0.0,
    at_zero: Float[ArrayLike, " layers"] = 0.0,
    output_norms: Float[ArrayLike, " layers"] = math.inf,
    parameters: Sequence[tuple[int, int]] | None = None,
) -> Float[Array, "..."]:
    """Bound the covering number of networks of layers x -> sigma(A x + b), in sup |f(h) - g(h)|.

    Each A and b is covered by the volume argument or, for an l1 ball, by Maurey's method if that
    gives less. The radius is split between them in five ways, and the least bound is taken.

    Args:
        eps: the radius of the cover, of any shape.
        code_norm: the largest norm of a code.
        widths: the length of a code, then of each layer's output.
        norms: limits on the spectral norm of each A.
        lipschitz: the Lipschitz constant of each sigma.
        l1: whether `norms` limit the sum of the absolute entries instead.
        bias_norms: limits on the Euclidean norm of each b.
        at_zero: each |sigma(0)|, the norm of the whole vector.
        output_norms: bounds on each |sigma(x)|, or infinity.
        parameters: how many free numbers each A and b have, if fewer than their entries. It cannot
            be given with `l1`.

    Returns:
        An upper bound on log N(eps), of the shape of `eps`, for covers that lie in the class.

    >>> shape = dict(code_norm=1.0, widths=[2, 3, 2], norms=[2.0, 2.0], lipschitz=1.0)
    >>> [round(bound) for bound in network_covering([0.1, 8.5], **shape).tolist()]
    [61, 0]
    """
    widths = whole_numbers("widths", widths, 2)
    depth = len(widths) - 1
    if parameters is None:
        parameters = [(a * b, b) for a, b in itertools.pairwise(widths)]
    elif l1:
        raise ValueError("l1=True is for dense layers, so it takes no parameters")
    if len(parameters) != depth or any(jnp.shape(jnp.array(pair)) != (2,) for pair in parameters):
        raise ValueError(f"parameters must hold a pair of counts for each of {depth} layers")
    sizes = whole_numbers("parameters", [pair[side] for side in (0, 1) for pair in parameters], 2)
    logs, own = Logs(), Logs()  # The radii and eps round apart.
    if (reach := logs.of("code_norm", code_norm, NONNEGATIVE)).ndim:
        raise ValueError("code_norm must be one number; for several, use jax.vmap")
    radii = _log_radii(
        reach,
        logs.per_layer("norms", norms, NONNEGATIVE, depth),
        logs.per_layer("lipschitz", lipschitz, NONNEGATIVE, depth),
        logs.per_layer("bias_norms", bias_norms, NONNEGATIVE, depth),
        logs.per_layer("at_zero", at_zero, NONNEGATIVE, depth),
        logs.per_layer("output_norms", output_norms, LIMIT, depth),
    )
    sparse = jnp.array([bool(l1)] * depth + [False] * depth)
    blocks = Blocks(logs.raised(radii), jnp.array([float(size) for size in sizes]), sparse)
    return _cover(blocks, -own.raised(-own.of("eps", eps, POSITIVE)))


@kernel
def _log_radii(
    reach: Float[Array, ""],
    norms: Float[Array, " layers"],
    slopes: Float[Array, " layers"],
    biases: Float[Array, " layers"],
    at_zero: Float[Array, " layers"],
    limits: Float[Array, " layers"],
) -> Float[Array, " blocks"]:
    def forward(reach: Array, layer: tuple[Array, ...]) -> tuple[Array, Array]:
        norm, slope, bias, zero, limit = layer
        after = jnp.logaddexp(zero, slope + jnp.logaddexp(norm + reach, bias))
        return jnp.minimum(after, limit), reach

    reaches = lax.scan(forward, reach, (norms, slopes, biases, at_zero, limits))[1]
    later = lax.cumsum(jnp.append((slopes + norms)[1:], 0), reverse=True)
    radii = jnp.concatenate([slopes + later + norms + reaches, slopes + later + biases])
    return jnp.maximum(radii, LOG_ZERO)


@kernel
def _cover(blocks: Blocks, log_eps: Float[Array, "..."]) -> Float[Array, "..."]:
    def at(log_eps: Array) -> Array:
        ratios = blocks.log_radii - log_eps
        costs = jax.vmap(lambda split: _cost(blocks, ratios, split))(_splits(blocks, ratios))
        return jnp.where(jax.nn.logsumexp(ratios) <= 0, 0, jnp.min(costs))

    return jax.vmap(at)(log_eps.ravel()).reshape(log_eps.shape)


def _splits(blocks: Blocks, ratios: Float[Array, " blocks"]) -> Float[Array, "splits blocks"]:
    """The logarithms of some ways to share out eps. Any way gives a bound."""
    sizes = jnp.log(blocks.sizes)
    present = ratios > LOG_NOTHING

    def volumetric(level: Array) -> Array:
        # Where the slopes of p log(1 + 2 D / e) agree, e = sqrt(D^2 + 2 p D t) - D for some t.
        # That is 2 p t / (1 + sqrt(1 + 2 p t / D)), and more than D is never needed.
        wanted = math.log(2) + sizes + level
        shares = wanted - jnp.logaddexp(0, jnp.logaddexp(0, wanted - ratios) / 2)
        return jnp.where(present, jnp.minimum(shares, ratios), LOG_ZERO)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = (low + high) / 2
        return choose(jax.nn.logsumexp(volumetric(middle)) > 0, (low, middle), (middle, high))

    low = -jax.nn.logsumexp(sizes)  # As e <= p t, this spends no more than eps.
    best = volumetric(lax.fori_loop(0, 20, halve, (low, jnp.full_like(low, 3)))[1])
    sparse = (jnp.log(jnp.log1p(2 * blocks.sizes)) + 2 * ratios) / 3
    splits = jnp.where(present[None], jnp.stack([best, sparse, ratios, 0 * ratios]), LOG_ZERO)
    # A share above a block's radius is cut to just above it, where the block costs nothing.
    full = jnp.where(present, ratios + 1e-3, LOG_ZERO)[None]
    capped = (splits[:1] >= ratios[None]) & present[None]
    left = jnp.log1p(-jnp.minimum(jnp.sum(jnp.where(capped, jnp.exp(full), 0)), 1 - 1e-6))
    rest = jax.nn.log_softmax(jnp.where(capped, LOG_ZERO, splits[:1]), 1) + left
    shares = jax.nn.log_softmax(jnp.concatenate([jnp.where(capped, full, rest), splits]), 1)
    return shares - 8 * epsilon(shares) * (len(sizes) + jnp.abs(shares))


def _cost(
    blocks: Blocks, ratios: Float[Array, " blocks"], shares: Float[Array, " blocks"]
) -> Float[Array, ""]:
    """The sum of the blocks' log covering numbers, each at its share of the radius."""
    absent = ratios <= LOG_NOTHING
    ratios = jnp.where(absent, 0, ratios - shares)
    dense = blocks.sizes * jnp.logaddexp(0, math.log(2) + ratios)
    thin = maurey(2 * blocks.sizes, jnp.exp(ratios), 1.0)
    costs = jnp.where(blocks.sparse & (thin < dense), thin, dense)
    return widen(jnp.sum(jnp.where(ratios <= 0, 0, costs)), len(costs))
