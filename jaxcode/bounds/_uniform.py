"""Bounds that hold for a whole class of decoders at once, and are sharper than the paper's."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxcode._core import public, widen
from jaxcode.bounds._entropy import LogCovering, at_radii, require_covering
from jaxcode.bounds._kl import invert_kl, sample_values
from jaxcode.bounds._logs import NONNEGATIVE, Logs, at_least, log_sum, safe_log

# Radii, as shares of the diameter. They are fixed in advance.
_LINKS = 2.0 ** (-np.arange(201) / 4)
_CHOICES = 2.0 ** (-np.arange(64) / 2)
_ROUNDED_TERMS = 256  # For the links of a chain, or a root taken through its logarithm.


@public
def uniform_gap(
    *, n: ArrayLike, delta: ArrayLike, diameter: ArrayLike, log_covering: LogCovering
) -> Float[Array, "..."]:
    """Bound the generalisation gap of a class of decoders with outputs in the domain, by chaining.

    It is the best of all chains of covers with radii on a fine grid, each with McDiarmid's
    inequality, and of Hoeffding's inequality on one cover.

    Args:
        n: the number of independent rows.
        delta: the chance allowed for the bound to be wrong.
        diameter: that of the domain.
        log_covering: as for `paper.entropy_integral`, but the covers must lie in the class, as
            those of `network_covering` do.

    Returns:
        A bound on sup (R(f) - R_n(f)) over the class, with probability at least 1 - delta. For the
        paper's two-sided gap, pass delta / 2.

    References:
        - Dudley (1967), The sizes of compact subsets of Hilbert space.
        - McDiarmid (1989), On the method of bounded differences.

    >>> def square(u):
    ...     return 2 * jnp.log1p(2 / u)
    >>> round(float(uniform_gap(n=10_000, delta=0.05, diameter=2.0, log_covering=square)), 2)
    0.13
    """

    def gap(n: Array, surprise: Array, diameter: Array) -> Array:
        radii = jnp.asarray(_LINKS, n.dtype)
        # A class within the domain is covered by one member at its diameter.
        logs = jnp.minimum(at_radii(log_covering, diameter, radii), 4 * n).at[0].set(0)
        spreads = jnp.where(logs <= 0, 0, jnp.sqrt(2 * jnp.where(logs <= 0, 1, logs) / n))
        lengths = jnp.minimum(2 * radii, 1)
        finer = jnp.arange(len(radii))

        def extend(best: Array, level: Array) -> tuple[Array, None]:
            through = jnp.where(finer < level, best + lengths * spreads[level], jnp.inf)
            return best.at[level].set(jnp.min(through)), None

        chains = lax.scan(extend, 0 * radii, finer[1:])[0] + jnp.sqrt(surprise / (2 * n))
        single = jnp.sqrt((logs + surprise) / (2 * n))
        return _square(diameter) * widen(
            jnp.minimum(jnp.min(4 * radii + jnp.minimum(chains, single)), 1), _ROUNDED_TERMS
        )

    return require_covering(jnp.vectorize(gap)(*sample_values(n, delta, diameter=diameter)))


@public
def one_step(
    *,
    n: ArrayLike,
    delta: ArrayLike,
    diameter: ArrayLike,
    empirical: ArrayLike,
    log_covering: LogCovering,
) -> Float[Array, "..."]:
    """Bound the risk of any decoder of a class by one-step discretisation.

    It applies the kl inequality to every member of one cover, so it is best for a small risk. The
    radius is chosen among 64, which is paid for in delta. Outputs must lie in the domain.

    Args:
        n, delta, diameter, log_covering: as for `uniform_gap`.
        empirical: the decoder's training risk.

    Returns:
        A bound on the risk itself, not on the gap. With probability at least 1 - delta, it holds
        for all the decoders of the class at once.

    References:
        Hoeffding (1963), Probability inequalities for sums of bounded random variables.
    """

    def risk(n: Array, surprise: Array, diameter: Array, empirical: Array) -> Array:
        radii = jnp.asarray(_CHOICES, n.dtype)
        logs = at_radii(log_covering, diameter, radii) + surprise + math.log(len(radii))
        root = jnp.exp(safe_log(empirical) / 2) / diameter
        near = jnp.minimum(widen((root + radii) ** 2, _ROUNDED_TERMS), 1)
        # Long before 1e3 nats, the inverse has reached 1.
        roots = radii + jnp.sqrt(invert_kl(near, widen(jnp.minimum(logs / n, 1e3))))
        return _square(diameter) * widen(jnp.minimum(jnp.min(roots), 1) ** 2)

    values = sample_values(n, delta, diameter=diameter, empirical=empirical)
    return require_covering(jnp.vectorize(risk)(*values))


@public
def subspace_gap(
    *, n: ArrayLike, delta: ArrayLike, radius: ArrayLike, k: ArrayLike, offset: ArrayLike = 0.0
) -> Float[Array, "..."]:
    """Bound the generalisation gap of all affine subspaces of k dimensions, in any dimension.

    The deviations of the sample's mean and second moment bound the expected gap, and McDiarmid's
    inequality adds the term in delta.

    Args:
        n, delta: as for `uniform_gap`.
        radius: the rows lie within this of a centre that is fixed in advance.
        k: the subspaces' dimension, fixed in advance too.
        offset: the subspaces pass within this of that centre. It is fixed in advance too.

    Returns:
        (r^2 sqrt(k) + 2 r s + (r + s)^2 sqrt(log(1 / delta) / 2)) / sqrt(n), for the radius r and
        the offset s. It bounds sup (R - R_n) with probability at least 1 - delta.

    References:
        McDiarmid (1989), On the method of bounded differences.

    >>> round(float(subspace_gap(n=60_000, delta=0.05, radius=14.0, k=16)), 1)
    4.2
    """
    logs = Logs()
    size, level, reach, count, shift = jnp.broadcast_arrays(
        *logs.sample(n, delta, radius, "radius"),
        logs.of("k", k, at_least(1)),
        logs.of("offset", offset, NONNEGATIVE),
    )
    chance = 2 * jnp.logaddexp(reach, shift) + safe_log(-level / 2) / 2
    return logs.result(
        log_sum(2 * reach + count / 2, math.log(2) + reach + shift, chance) - size / 2
    )


@public
def kmeans_gap(
    *, n: ArrayLike, delta: ArrayLike, radius: ArrayLike, k: ArrayLike
) -> Float[Array, "..."]:
    """Bound the generalisation gap of all sets of k centres, in any dimension.

    It is a Rademacher complexity bound with McDiarmid's inequality. Its order, k / sqrt(n), is that
    of Biau, Devroye and Lugosi; its constants are not theirs.

    Args:
        n, delta: as for `uniform_gap`.
        radius: the rows and the centres lie within this of a point that is fixed in advance.
        k: the number of centres, fixed in advance too.

    Returns:
        radius^2 (5 k + 4 sqrt(log(1 / delta) / 2)) / sqrt(n). It bounds sup (R - R_n) with
        probability at least 1 - delta.

    References:
        - Biau, Devroye and Lugosi (2008), On the performance of clustering in Hilbert spaces.
        - McDiarmid (1989), On the method of bounded differences.
    """
    logs = Logs()
    size, level, reach, count = jnp.broadcast_arrays(
        *logs.sample(n, delta, radius, "radius"), logs.of("k", k, at_least(1))
    )
    terms = log_sum(math.log(5) + count, math.log(4) + safe_log(-level / 2) / 2)
    return logs.result(2 * reach + terms - size / 2)


@public
def dictionary_gap(
    *, n: ArrayLike, delta: ArrayLike, radius: ArrayLike, k: ArrayLike, reach: ArrayLike
) -> Float[Array, "..."]:
    """Bound the generalisation gap of all linear decoders on one codebook, in any dimension.

    It covers NMF and dictionaries. The decoders have no bias, and the codebook is fixed in advance
    and holds every shrunken copy of its members, as a ball of any kind does. The method and the
    order, k sqrt(log(n) / n), are those of Maurer and Pontil; the constants are not theirs.

    Args:
        n, delta: as for `uniform_gap`.
        radius: the rows lie within this of 0.
        k: the number of atoms, fixed in advance.
        reach: the decoders' outputs lie within this of 0. It is fixed in advance too.

    Returns:
        r^2 (sqrt(8 pi) k + 1 + sqrt((log N + log(1 / delta)) / 2)) / sqrt(n), for the radius r, the
        reach L and log N = k^2 log(1 + 8 L sqrt(n) / r). It bounds sup (R - R_n) with probability
        at least 1 - delta.

    References:
        Maurer and Pontil (2010), K-dimensional coding schemes in Hilbert spaces.

    >>> round(float(dictionary_gap(n=1e6, delta=0.05, radius=1.0, k=10, reach=4.0)), 3)
    0.074
    """
    logs = Logs()
    size, level, length, count, extent = jnp.broadcast_arrays(
        *logs.sample(n, delta, radius, "radius"),
        logs.of("k", k, at_least(1)),
        logs.of("reach", reach, NONNEGATIVE),
    )
    cells = jnp.logaddexp(0, math.log(8) + extent + size / 2 - length)
    nats = jnp.logaddexp(2 * count + safe_log(cells), safe_log(-level))
    terms = log_sum(math.log(8 * math.pi) / 2 + count, 0.0, (nats - math.log(2)) / 2)
    return logs.result(2 * length + terms - size / 2)


def _square(diameter: Array) -> Array:
    """The square, rounded up to where a small share of it is still not 0."""
    return jnp.maximum(diameter**2, float(jnp.finfo(diameter.dtype).tiny) * 2.0**50)
