"""Bounds on a risk from the relative entropy of two coins."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxcode._core import choose, divide, epsilon, is_traced, kernel, public, widen
from jaxcode._rows import as_array
from jaxcode.bounds._logs import LIMIT, NONNEGATIVE, POSITIVE, PROBABILITY, Logs, Range, at_least

_RANGES = {
    "n": at_least(1),
    "size": at_least(1),
    "bits": NONNEGATIVE,
    "empirical": NONNEGATIVE,
    "diameter": POSITIVE,
    "worst": POSITIVE,
    "p": Range(lambda p: (p >= 0) & (p <= 1), "between 0 and 1"),
    "c": LIMIT,
}


@public
def kl_inverse(p: ArrayLike, c: ArrayLike) -> Float[Array, "..."]:
    """Invert the binary relative entropy kl(p || q) in q, by bisection.

    Args:
        p: the mean of a coin, from 0 to 1.
        c: the most relative entropy allowed, in nats. It may be infinite.

    Returns:
        The largest q with kl(p || q) <= c, rounded up.

    >>> round(float(kl_inverse(0.0, 0.1)), 4)  # 1 - exp(-0.1)
    0.0952
    """
    return invert_kl(*jnp.broadcast_arrays(_checked("p", p), _checked("c", c)))


@public
def description_length(
    *, n: ArrayLike, delta: ArrayLike, empirical: ArrayLike, worst: ArrayLike, bits: ArrayLike = 0.0
) -> Float[Array, "..."]:
    """Occam's razor bound, for a scheme that a prefix code, fixed in advance, writes in `bits`.

    It is the kl form of the Chernoff-Hoeffding bound, at delta 2^-bits. With no bits it is a bound
    from held-out rows. Certificates use the errors' spread too, so they are usually lower; this
    form needs only their mean, which suits planning.

    Args:
        n: the number of independent rows.
        delta: the chance allowed for the bound to be wrong.
        empirical: the mean error on the n rows.
        worst: a bound on the scheme's error for any row of the domain.
        bits: the length of the scheme's description.

    Returns:
        worst * kl_inverse(empirical / worst, (bits log(2) + log(1 / delta)) / n). With probability
        at least 1 - delta, it bounds the risk of every scheme that the code can write.

    References:
        - Hoeffding (1963), Probability inequalities for sums of bounded random variables.
        - Langford (2005), Tutorial on practical prediction theory for classification.

    >>> round(float(description_length(n=10_000, delta=0.05, empirical=20.0, worst=784.0)), 1)
    23.2
    """
    n, surprise, empirical, worst, bits = sample_values(
        n, delta, empirical=empirical, worst=worst, bits=bits
    )
    return _risk(empirical, worst, (bits * jnp.log(2.0) + surprise) / n)


@public
def sample_compression(
    *, n: ArrayLike, delta: ArrayLike, empirical: ArrayLike, worst: ArrayLike, size: ArrayLike
) -> Float[Array, "..."]:
    """The sample compression bound, for a fixed function from unordered sets of rows to schemes.

    It applies the kl inequality to the rows outside the set, with a union bound over all sets. So
    the set and its `size` may be chosen after the rows were seen.

    Args:
        n: the number of independent rows, including those of the set.
        delta: the chance allowed for the bound to be wrong.
        empirical: the mean error on the rows outside the set.
        worst: a bound on the scheme's error for any row of the domain.
        size: the number of rows in the set, at least 1.

    Returns:
        A bound on the scheme's risk, with probability at least 1 - delta. It is `worst` if no row
        is left outside the set.

    References:
        - Littlestone and Warmuth (1986), Relating data compression and learnability.
        - Hoeffding (1963), Probability inequalities for sums of bounded random variables.
    """
    n, surprise, empirical, worst, size = sample_values(
        n, delta, empirical=empirical, worst=worst, size=size
    )
    # There are at most (e n / size)^size sets, and each size gets 1 / (size (size + 1)) of delta.
    rest = jnp.maximum(n - size - epsilon(n) * (n + size), 0)
    sets = (
        size * jnp.log1p(jnp.maximum(n - size, 0) / size) + size + jnp.log(size) + jnp.log1p(size)
    )
    return _risk(
        empirical, worst, jnp.where(rest <= 0, jnp.inf, divide(sets + surprise, rest)) + 0 * rest
    )


def sample_values(n: ArrayLike, delta: ArrayLike, **others: ArrayLike) -> list[Array]:
    """n, log(1 / delta) and the other arguments, checked and broadcast together."""
    return jnp.broadcast_arrays(
        _checked("n", n),
        -Logs().of("delta", delta, PROBABILITY),
        *(_checked(name, value) for name, value in others.items()),
    )


def _checked(name: str, value: ArrayLike) -> Array:
    """An argument as a float, rounded the way that raises a bound.

    One that is traced and outside its range becomes NaN.
    """
    valid = ~jnp.isnan(Logs().of(name, value, _RANGES[name]))
    array = as_array(float(value) if type(value) is int else value, name)
    if is_traced(array):
        return array.astype(float) * jnp.where(valid, 1, jnp.nan)
    limits = np.finfo(jax.dtypes.canonicalize_dtype(float))
    exact = np.asarray(array, np.float64)
    if np.any((exact > float(limits.max)) & (exact < np.inf)):
        raise ValueError(f"{name} is too large for {limits.dtype}; use other units, or turn on x64")
    cast = np.where(exact > 0, np.maximum(exact, float(limits.tiny)), 0).astype(limits.dtype)
    if name == "n":
        return jnp.asarray(np.where(cast > exact, np.nextafter(cast, 0), cast))
    with np.errstate(over="ignore"):
        return jnp.asarray(np.where(cast < exact, np.nextafter(cast, np.inf), cast))


def _risk(empirical: Array, worst: Array, c: Array) -> Array:
    share = invert_kl(jnp.minimum(widen(empirical / worst), 1), widen(c))
    return jnp.minimum(jnp.maximum(widen(worst * share), jnp.finfo(worst.dtype).tiny), worst)


@jax.custom_jvp
@kernel
def invert_kl(p: Array, c: Array) -> Array:
    """`kl_inverse`, for arrays of one shape."""

    def too_far(gap: Array) -> Array:
        # Both terms are near the gap, so that sets the size of their rounding.
        rise = -(1 - p) * jnp.log1p(-gap / (1 - p))
        fall = p * jnp.log1p(gap / jnp.maximum(p, tiny))
        return (gap >= 1 - p) | (rise * (1 - 8 * epsilon(p)) - fall * (1 + 8 * epsilon(p)) > c)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        return choose(too_far(middle), (low, middle), (middle, high))

    tiny = jnp.finfo(p.dtype).tiny
    # Each step halves the range of log(gap), and 64 bring that of float64 down to its rounding.
    _, gap = lax.fori_loop(0, 64, halve, (jnp.full_like(p, tiny), jnp.ones_like(p)))
    return jnp.where(jnp.isnan(p + c), jnp.nan, jnp.minimum(widen(p + gap), 1))


@invert_kl.defjvp
def _invert_kl_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # kl(p || q) stays equal to c. At p = 0 the slope in p is infinite, and is taken at eps.
    p = primals[0]
    q = invert_kl(*primals)
    by_c = divide(q * (1 - q), q - p)
    low = jnp.maximum(p, epsilon(p) * q)
    odds = jnp.where(by_c > 0, jnp.log(q / low) + jnp.log1p(-low) - jnp.log1p(-q), 0)
    return q, by_c * odds * tangents[0] + by_c * tangents[1]
