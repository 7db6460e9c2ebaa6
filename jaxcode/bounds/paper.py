"""The results of Lee and Raginsky's paper, corrected where its early version is wrong.

Each theorem bounds the gap sup |R(f) - R_n(f)| between the true and the training risk, over a class
of decoders with outputs in the domain Z. It fails with probability at most `delta` over `n`
independent rows of Z. `diameter` is that of Z, and its square bounds the gap with no data at all.

Every function works under `jit`, `vmap` and `grad`. Arguments that are one number broadcast, so an
array of sample sizes gives a curve. A value too large for the float type is infinite; `log=True`
gives its natural logarithm instead, which also keeps a gradient. An argument outside its range
raises a `ValueError`, or gives NaN if it is traced.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._core import is_traced, public
from jaxcode._rows import as_array
from jaxcode.bounds._entropy import LogCovering, capped_mean
from jaxcode.bounds._logs import (
    LIMIT,
    LOG_ZERO,
    NONNEGATIVE,
    PROBABILITY,
    Logs,
    Range,
    at_least,
    log_sum,
    safe_log,
    whole_numbers,
)
from jaxcode.bounds._uniform import uniform_gap

__all__ = [
    "bounded_net",
    "chaining",
    "conv_net",
    "deep_net",
    "entropy_integral",
    "excess_risk",
    "wasserstein_rate",
    "wide_net",
]

_LOG2 = math.log(2)
_ABOVE_TWO = Range(lambda q: (q > 2) & (q < np.inf), "finite and above 2")


@public
def wasserstein_rate(
    *,
    n: ArrayLike,
    delta: ArrayLike,
    diameter: ArrayLike,
    dim: ArrayLike,
    q: ArrayLike,
    moment: ArrayLike,
    log: bool = False,
) -> Float[Array, "..."]:
    """Theorem 3.1, from the rate at which the empirical law converges in Wasserstein distance.

    Args:
        n: the number of independent rows.
        delta: the chance allowed for the bound to be wrong.
        diameter: that of the domain.
        dim: the number of entries in a row, at least 3.
        q: the order of the moment, above 2.
        moment: a bound on (E |Z|^q)^(1/q). The domain's `max_norm` is one.
        log: whether to return the natural logarithm instead.

    Returns:
        A bound of order n^(-1/dim) on sup |R(f) - R_n(f)| over all decoders with outputs in the
        domain, with probability at least 1 - delta.

    References:
        - Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
        - Dereich, Scheutzow and Schottstedt (2013), Constructive quantization.

    >>> images = dict(n=60_000, delta=0.05, diameter=28.0, dim=784, q=4.0, moment=13.0)
    >>> float(wasserstein_rate(**images))
    inf
    >>> round(float(wasserstein_rate(**images, log=True)) / math.log(10))
    244
    """
    logs = Logs()
    size, level, width, log_dim, log_excess, reach = jnp.broadcast_arrays(
        *logs.sample(n, delta, diameter),
        logs.of("dim", dim, at_least(3)),
        logs.of("q", q, _ABOVE_TWO, less=2),
        logs.of("moment", moment, NONNEGATIVE),
    )
    d, excess = jnp.exp(log_dim), jnp.exp(log_excess)
    power = (2 + excess) * (1 - 1 / d)
    first = math.log(18) + (d + power) * _LOG2 - jnp.log(0.5 - 2**-power)
    second = math.log(12) + (d + excess) / 2 * _LOG2 - jnp.log(-jnp.expm1(-excess / 2 * _LOG2))
    # The constant's logarithm is large, so its rounding gets a margin of its own.
    constant = (log_dim + jnp.logaddexp(first, second)) * (1 + logs.raised(jnp.zeros_like(d)) / 8)
    confidence = _confidence(size, -level, width)
    return logs.result(log_sum(constant + width + reach - size / d, confidence), log)


@public
def entropy_integral(
    *, n: ArrayLike, diameter: ArrayLike, log_covering: LogCovering, log: bool = False
) -> Float[Array, "..."]:
    """Equation 3.2: Dudley's entropy integral, truncated at the best radius.

    Args:
        n, diameter, log: as for `wasserstein_rate`.
        log_covering: from one radius to a bound on the class's log covering number, in `jax.numpy`.
            The distance is sup |f(h) - g(h)|.

    Returns:
        The least, over a from 0 to diameter / 2, of a sqrt(n) / 6 + the integral of sqrt(log N)
        from a to diameter / 2. It is an upper sum, so it is never below the true value.

    References:
        - Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
        - Dudley (1967), The sizes of compact subsets of Hilbert space.

    >>> def square(u):
    ...     return 2 * jnp.log1p(2 / u)
    >>> round(float(entropy_integral(n=10_000, diameter=2.0, log_covering=square)), 1)
    1.9
    """
    logs = Logs()
    size, width = logs.of("n", n, at_least(1)), logs.of("diameter", diameter, NONNEGATIVE)
    return logs.result(_log_integral(size, width, log_covering), log)


@public
def chaining(
    *,
    n: ArrayLike,
    delta: ArrayLike,
    diameter: ArrayLike,
    log_covering: LogCovering,
    log: bool = False,
) -> Float[Array, "..."]:
    """Theorem 3.2: Dudley's chaining bound, for any class with a known covering number.

    The class must be fixed before the rows are seen, and its outputs must lie in the domain, as a
    scheme's `domain` ensures.

    Args:
        n, delta, diameter, log: as for `wasserstein_rate`.
        log_covering: as for `entropy_integral`.

    Returns:
        (96 diameter I + diameter^2 sqrt(2 log(2 / delta))) / sqrt(n), for the `entropy_integral` I.
        It bounds sup |R(f) - R_n(f)| over the class with probability at least 1 - delta.

    References:
        Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
    """
    logs = Logs()
    size, level, width = logs.sample(n, delta, diameter)
    integral = _log_integral(size, width, log_covering)
    size, level, width, integral = jnp.broadcast_arrays(size, level, width, integral)
    first = math.log(96) + width - size / 2 + integral
    return logs.result(log_sum(first, _confidence(size, _LOG2 - level, width)), log)


@public
def wide_net(
    *,
    n: ArrayLike,
    delta: ArrayLike,
    diameter: ArrayLike,
    code_norm: ArrayLike,
    widths: Sequence[int],
    norms: Float[ArrayLike, " layers"],
    lipschitz: Float[ArrayLike, " layers"],
    log: bool = False,
) -> Float[Array, "..."]:
    """Theorem 4.1, for dense layers with no biases and activations that are 0 at 0.

    It chains covers from Maurey's empirical method, so the widths enter only by their logarithms.

    Args:
        n, delta, diameter, log: as for `wasserstein_rate`.
        code_norm: the largest Euclidean norm of a code.
        widths: the length of a code, then of each layer's output.
        norms: a limit on the sum of each layer's absolute weights.
        lipschitz: the Lipschitz constant of each layer's activation.

    Returns:
        A bound on sup |R(f) - R_n(f)| over these networks, with probability at least 1 - delta.

    References:
        Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.

    >>> net = dict(code_norm=1.0, widths=[16, 128, 784], norms=[3.0, 5.0], lipschitz=[1.0, 0.25])
    >>> [round(gap) for gap in wide_net(n=[6e4, 6e8], delta=0.05, diameter=28.0, **net).tolist()]
    [2935, 54]
    """
    widths = whole_numbers("widths", widths, 2)
    net = _Network(n, delta, diameter, code_norm, norms, lipschitz, len(widths) - 1)
    radius = math.log(len(net.factors)) + net.reach + jnp.sum(net.factors)
    return net.by_maurey(radius, widths, log)


@public
def deep_net(
    *,
    n: ArrayLike,
    delta: ArrayLike,
    diameter: ArrayLike,
    code_norm: ArrayLike,
    widths: Sequence[int],
    norms: Float[ArrayLike, " layers"],
    lipschitz: Float[ArrayLike, " layers"],
    log: bool = False,
) -> Float[Array, "..."]:
    """Theorem 4.2: as `wide_net`, but for limits on the spectral norms.

    It uses one cover from the volume argument, so it grows with the root of the number of weights,
    and the norms enter only by their logarithms. A logarithm under a root counts as 0 where it is
    negative.

    Args:
        n, delta, diameter, code_norm, widths, lipschitz, log: as for `wide_net`.
        norms: a limit on each layer's spectral norm.

    Returns:
        A bound on sup |R(f) - R_n(f)| over these networks, with probability at least 1 - delta.

    References:
        Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
    """
    widths = whole_numbers("widths", widths, 2)
    net = _Network(n, delta, diameter, code_norm, norms, lipschitz, len(widths) - 1)
    count = sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    return net.by_volume(count, log)


@public
def conv_net(
    *,
    n: ArrayLike,
    delta: ArrayLike,
    diameter: ArrayLike,
    code_norm: ArrayLike,
    filters: Sequence[Sequence[int]],
    channels: Sequence[int],
    norms: Float[ArrayLike, " layers"],
    lipschitz: Float[ArrayLike, " layers"] = 1.0,
    log: bool = False,
) -> Float[Array, "..."]:
    """Theorems 4.3 and 4.4, for convolutions with zero padding, at any stride, with no biases.

    It is the formula of `deep_net`, with the filters' entries as the number of weights.

    Args:
        n, delta, diameter, code_norm, log: as for `wide_net`.
        filters: the shape of each layer's filters, such as (3, 3).
        channels: the input's, then each layer's.
        norms: limits on each layer's norm of equation 4.9, which `Norms` calls `filters`.
        lipschitz: that of each layer's activation, pooling and upsampling together, which must
            take 0 to 0. It is above 1 for GELU, for windows that overlap and for upsampling. A
            decoder's `gains` are these.

    Returns:
        A bound on sup |R(f) - R_n(f)| over these networks, with probability at least 1 - delta.

    References:
        Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
    """
    channels = whole_numbers("channels", channels, 2)
    if not hasattr(filters, "__len__") or len(filters) != len(channels) - 1:
        raise ValueError(f"filters must hold a shape for each of {len(channels) - 1} layers")
    taps = [math.prod(whole_numbers("each filter", np.atleast_1d(own), 1)) for own in filters]
    net = _Network(n, delta, diameter, code_norm, norms, lipschitz, len(taps))
    count = sum(own * a * b for own, (a, b) in zip(taps, itertools.pairwise(channels), strict=True))
    return net.by_volume(count, log)


@public
def bounded_net(
    *,
    n: ArrayLike,
    delta: ArrayLike,
    diameter: ArrayLike,
    code_norm: ArrayLike,
    widths: Sequence[int],
    norms: Float[ArrayLike, " layers"],
    lipschitz: Float[ArrayLike, " layers"],
    output_norms: Float[ArrayLike, " layers"],
    log: bool = False,
) -> Float[Array, "..."]:
    """Theorem 4.5: as `wide_net`, for bounded activations, which need not be 0 at 0.

    Its first term has the factor `diameter` that the paper left out.

    Args:
        n, delta, diameter, code_norm, widths, norms, lipschitz, log: as for `wide_net`.
        output_norms: a bound on the norm of each layer's output. The last is not used.

    Returns:
        A bound on sup |R(f) - R_n(f)| over these networks, with probability at least 1 - delta.

    References:
        Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
    """
    widths = whole_numbers("widths", widths, 2)
    net = _Network(n, delta, diameter, code_norm, norms, lipschitz, len(widths) - 1)
    reaches = net.logs.per_layer("output_norms", output_norms, LIMIT, len(net.factors))
    onward = jax.lax.cumsum(net.factors, reverse=True)
    radius = log_sum(net.reach + onward[0], *(reaches[:-1] + onward[1:]))
    return net.by_maurey(radius, widths, log)


@public
def excess_risk(
    theorem: Callable[..., Array],
    *,
    n: ArrayLike,
    delta: ArrayLike,
    diameter: ArrayLike,
    suboptimality: ArrayLike = 0.0,
    log: bool = False,
    **arguments: Any,
) -> Float[Array, "..."]:
    """Bound the excess risk of empirical risk minimisation over a class.

    It is `suboptimality` plus the lesser of two bounds: twice the gap at delta, or the gap at
    delta / 2 plus Hoeffding's bound for the best decoder at delta / 2.

    Args:
        theorem: one of this module's functions that take `delta`; or `bounds.uniform_gap`, whose
            gap has one side, and so gives only the second bound.
        n, delta, diameter, log: as for `wasserstein_rate`.
        suboptimality: how far the training risk may be above the least in the class.
        arguments: the theorem's other arguments.

    Returns:
        A bound on how far the risk of the decoder that minimises the training risk is above its
        class's best, with probability at least 1 - delta.

    References:
        - Lee and Raginsky (2018), Learning finite-dimensional coding schemes, arXiv:1812.09658.
        - Hoeffding (1963), Probability inequalities for sums of bounded random variables.

    >>> net = dict(code_norm=1.0, widths=[2, 4], norms=[1.0], lipschitz=1.0)
    >>> round(float(excess_risk(deep_net, n=10**6, delta=0.05, diameter=2.0, **net)), 3)
    0.067
    """
    logs = Logs()
    logs.of("delta", delta, PROBABILITY)
    level = as_array(delta, "delta")
    level = level if is_traced(level) else np.asarray(level, np.float64)
    arguments |= {"n": n, "diameter": diameter}
    if getattr(theorem, "func", theorem) is uniform_gap:
        half = safe_log(theorem(delta=level / 2, **arguments))
        logs.of("the gap", jnp.exp(jax.lax.stop_gradient(half)), LIMIT)  # For its rounding.
        whole = jnp.full_like(half, -LOG_ZERO)
    else:
        try:
            inspect.signature(theorem).bind(delta=level, log=True, **arguments)
        except TypeError as error:
            raise ValueError(
                "theorem must be a bound on the gap from jaxcode.bounds.paper, or uniform_gap, "
                f"with its own arguments; but for this one, {error}"
            ) from error
        whole, half = (theorem(delta=share, log=True, **arguments) for share in (level, level / 2))
    size, level, width, slack, whole, half = jnp.broadcast_arrays(
        *logs.sample(n, delta, diameter),
        logs.of("suboptimality", suboptimality, NONNEGATIVE),
        whole,
        half,
    )
    sharper = log_sum(half, _confidence(size, _LOG2 - level, width) - _LOG2)
    return logs.result(log_sum(jnp.minimum(whole + _LOG2, sharper), slack), log)


class _Network:
    """The arguments that the theorems on networks share, as logarithms, and their two formulas."""

    def __init__(
        self,
        n: ArrayLike,
        delta: ArrayLike,
        diameter: ArrayLike,
        code_norm: ArrayLike,
        norms: Float[ArrayLike, " layers"],
        lipschitz: Float[ArrayLike, " layers"],
        depth: int,
    ) -> None:
        self.logs = Logs()
        reach = self.logs.of("code_norm", code_norm, NONNEGATIVE)
        self.size, level, self.width, self.reach = jnp.broadcast_arrays(
            *self.logs.sample(n, delta, diameter), reach
        )
        self.confidence = _confidence(self.size, _LOG2 - level, self.width)
        slopes = self.logs.per_layer("lipschitz", lipschitz, NONNEGATIVE, depth)
        # Each layer's Lipschitz constant.
        self.factors = slopes + self.logs.per_layer("norms", norms, NONNEGATIVE, depth)

    def by_maurey(self, radius: Array, widths: Sequence[int], log: bool) -> Array:
        """Theorems 4.1 and 4.5, which differ in the logarithm `radius` of the class's size."""
        size, width = self.size, self.width
        spread = sum(math.log(2 * a * b + 1) for a, b in itertools.pairwise(widths))
        first = math.log(48 * math.sqrt(2 * spread)) + safe_log(size) - size / 2 + width + radius
        return self.logs.result(
            log_sum(first, math.log(8) + 2 * width - size / 2, self.confidence), log
        )

    def by_volume(self, count: int, log: bool) -> Array:
        """Theorems 4.2 to 4.4, for `count` weights."""
        # The root is steep at 0, so its argument is raised too.
        terms = self.logs.raised(
            math.log(3 * len(self.factors)) + self.size / 2 + self.reach + jnp.sum(self.factors)
        )
        first = 2 * self.width + (math.log(2 * count) - self.size + safe_log(terms)) / 2
        return self.logs.result(log_sum(first, self.confidence, math.log(4) - self.size / 2), log)


def _confidence(size: Array, surprise: Array, width: Array) -> Array:
    """The logarithm of diameter^2 sqrt(2 surprise / n)."""
    return 2 * width + (safe_log(2 * surprise) - size) / 2


def _log_integral(size: Array, width: Array, log_covering: LogCovering) -> Array:
    # The best a is where the integrand passes sqrt(n) / 6, so the infimum just caps it there.
    mean = capped_mean(log_covering, jnp.exp(width - _LOG2), jnp.exp(size / 2) / 6)
    return jnp.broadcast_to(width, mean.shape) - _LOG2 + safe_log(mean)
