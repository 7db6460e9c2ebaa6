"""The arguments of a bound as logarithms, so that no intermediate value overflows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcode._core import epsilon, is_traced
from jaxcode._rows import as_array

LOG_ZERO = -1e30  # Unlike -inf, it keeps sums and gradients finite.
LOG_NOTHING = LOG_ZERO / 8  # A logarithm under this is a `LOG_ZERO`, after roots and factors.


class Range(NamedTuple):
    """The values that an argument may take."""

    holds: Callable[[Any], Any]
    words: str


NONNEGATIVE = Range(lambda x: (x >= 0) & (x < np.inf), "finite and not negative")
POSITIVE = Range(lambda x: (x > 0) & (x < np.inf), "finite and positive")
LIMIT = Range(lambda x: x >= 0, "at least 0, or infinite for no limit")
PROBABILITY = Range(lambda x: (x > 0) & (x < 1), "strictly between 0 and 1")


def at_least(least: float) -> Range:
    """Finite numbers from `least` up."""
    return Range(lambda x: (x >= least) & (x < np.inf), f"finite and at least {least}")


def safe_log(x: Array) -> Array:
    """The logarithm, with `LOG_ZERO` for what is not positive. NaN stays NaN."""
    return jnp.where(x <= 0, LOG_ZERO, jnp.log(jnp.where(x <= 0, 1, x)))


def log_sum(*logs: ArrayLike) -> Array:
    """The logarithm of a sum of terms, from theirs."""
    return jax.nn.logsumexp(jnp.stack(jnp.broadcast_arrays(*logs)), 0)


class Logs:
    """Takes the logarithms of one call's arguments, and remembers how much they may round.

    A value outside its range raises, or makes the result NaN if it is traced. A value that is not
    traced has its logarithm taken in float64, so it need not fit the working type.
    """

    def __init__(self) -> None:
        self._sizes: list[Array] = []

    def of(
        self, name: str, value: ArrayLike, allowed: Range, *, less: float = 0
    ) -> Float[Array, "..."]:
        """log(value - less), for a value of any shape."""
        logs = self._take(name, value, allowed, less)
        self._sizes.append(_size(logs))
        return logs

    def per_layer(
        self, name: str, value: ArrayLike, allowed: Range, depth: int
    ) -> Float[Array, " l"]:
        """The logarithms of one number for each layer, or of one for all."""
        logs = self._take(name, value, allowed, 0)
        if logs.shape not in ((), (depth,)):
            raise ValueError(
                f"{name} must be one number or {depth}, one per layer, not shape {logs.shape}"
            )
        logs = jnp.broadcast_to(logs, depth)
        self._sizes.append(jnp.sum(_size(logs)))
        return logs

    def sample(
        self, n: ArrayLike, delta: ArrayLike, width: ArrayLike, name: str = "diameter"
    ) -> tuple[Array, Array, Array]:
        """The logarithms of the three arguments that most bounds take. `name` is the third's."""
        return (
            self.of("n", n, at_least(1)),
            self.of("delta", delta, PROBABILITY),
            self.of(name, width, NONNEGATIVE),
        )

    def raised(self, logarithm: Array) -> Array:
        """A result's logarithm, raised by 8 eps (16 + the absolute logarithms of the arguments)."""
        logarithm, *sizes = jnp.broadcast_arrays(logarithm, *self._sizes)
        return logarithm + 8 * epsilon(logarithm) * (16 + sum(sizes))

    def result(self, logarithm: Array, log: bool = False) -> Array:
        """The bound with this logarithm, or that logarithm, raised past its rounding."""
        logarithm = self.raised(logarithm)
        zero = logarithm < LOG_NOTHING
        if log:
            return jnp.where(zero, -jnp.inf, logarithm)
        # What is too small for the float type is rounded up.
        least = np.log(2 * float(jnp.finfo(logarithm.dtype).tiny))
        huge = jnp.isinf(jnp.exp(jax.lax.stop_gradient(logarithm)))
        value = jnp.exp(jnp.where(huge, 0, jnp.maximum(logarithm, float(least))))
        return jnp.where(zero, 0, jnp.where(huge, jnp.inf, value))

    @staticmethod
    def _take(name: str, value: ArrayLike, allowed: Range, less: float) -> Array:
        array = as_array(float(value) if type(value) is int else value, name)
        if is_traced(array):
            array = array.astype(float)
            # Multiplying, unlike choosing, makes the gradient NaN too.
            return safe_log(array - less) * jnp.where(allowed.holds(array), 1, jnp.nan)
        array = np.asarray(array, np.float64)
        if not (fine := np.asarray(allowed.holds(array))).all():
            raise ValueError(f"{name} must be {allowed.words}, not {array[~fine].flat[0]:g}")
        with np.errstate(divide="ignore"):
            return jnp.asarray(np.maximum(np.log(array - less), LOG_ZERO), float)


def whole_numbers(name: str, values: Sequence[int] | np.ndarray, least: int) -> Sequence[int]:
    """A list of at least `least` positive ints, such as a network's widths."""
    if is_traced(values):
        raise ValueError(f"{name} is a shape, so it cannot be traced")
    array = as_array(values, name)
    if array.ndim != 1 or len(array) < least or array.dtype.kind not in "iu" or (array < 1).any():
        raise ValueError(f"{name} must list {least} or more positive whole numbers, not {values}")
    return array.tolist()


def _size(logs: Array) -> Array:
    exact = (logs <= LOG_ZERO) | jnp.isinf(logs)
    return jax.lax.stop_gradient(jnp.where(exact, 0, jnp.abs(logs)))
