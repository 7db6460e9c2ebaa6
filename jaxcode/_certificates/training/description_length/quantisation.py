"""Round a decoder's weights to grids on which a bit buys about as much as it costs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxcode._core import LEAST_POSITIVE, cast_floats, kernel
from jaxcode._scheme import Scheme
from jaxcode.decoders import Decoder


def price_of_a_bit(worst: float, empirical: float, n: int) -> float:
    """About how much one more bit adds to a certificate."""
    return max(worst - empirical, worst / 4) * math.log(2) / n


def grid_steps(scheme: Scheme, codes: Float[Array, "probes k"], price: float) -> Any:
    """A step for each array of the decoder's trainable weights.

    Rounding to a step s adds about sensitivity * s^2 / 12 to the error for each weight, and saves
    log2(s) bits. The sum of the two is least where s^2 = 6 price / (sensitivity log 2).
    """

    def step(sensitivity: Any, weights: PyTree) -> float:
        largest = float(np.abs(weights).max()) or 1.0
        best = math.sqrt(6 * price / math.log(2) / max(float(sensitivity), LEAST_POSITIVE))
        return float(np.clip(best, largest / 2**16, 1.5 * largest))

    return jax.tree.map(step, _sensitivities(scheme, codes), scheme.decoder.trainable_weights())


@kernel
def _sensitivities(scheme: Scheme, codes: Float[Array, "probes k"]) -> Any:
    """The mean squared derivative of a row in one weight, from pulling back random signs."""
    scheme = cast_floats(scheme, codes.dtype)

    def outputs(parameters: PyTree) -> Array:
        return jax.vmap(scheme.replace(decoder=scheme.decoder.with_weights(parameters)).row)(codes)

    rows, pullback = jax.vjp(outputs, scheme.decoder.trainable_weights())
    signs = jax.random.rademacher(jax.random.key(0), (8, *rows.shape), rows.dtype)
    (pulled,) = jax.lax.map(pullback, signs)
    return jax.tree.map(lambda own: jnp.mean(own**2) / len(codes), pulled)


def short(step: float) -> float:
    """A number near `step` with three binary digits. Its multiples are exact, and it is cheap."""
    mantissa, exponent = math.frexp(step)
    return math.ldexp(round(8 * mantissa), exponent - 3)


def quantised(decoder: Decoder, steps: PyTree, factor: float = 1.0) -> Decoder:
    """The decoder with each trained array rounded to multiples of about `factor` times its step."""

    def rounded(weights: PyTree, step: float) -> np.ndarray:
        step = short(factor * step)
        weights = np.asarray(weights)
        return (np.round(weights.astype(np.float64) / step) * step + 0.0).astype(weights.dtype)

    return decoder.with_weights(jax.tree.map(rounded, decoder.trainable_weights(), steps))


def rough_bits(tree: PyTree) -> float:
    """The entropy of a pytree's entries, array by array: about the least that they take."""
    counts = [np.unique(leaf, return_counts=True)[1] for leaf in jax.tree.leaves(tree)]
    return float(sum(-own @ np.log2(own / own.sum()) for own in counts))
