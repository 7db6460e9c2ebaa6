"""An affine map, written exactly as the weights of a network.

GELU and the rectifiers have f(x) - f(-x) = c x, so two units carry one number through a layer.
"""

import jax
import numpy as np
from jaxtyping import Float

from jaxcode.decoders import MLP

# For each activation that has it, the c above.
_PAIR_GAINS = {"gelu": 1.0, "relu": 1.0, "leaky_relu": 1.01, "identity": 2.0, None: 2.0}


def can_carry(network: MLP) -> bool:
    """Whether the hidden layers can pass a code through unchanged."""
    k, *hidden, _ = network.widths
    return not hidden or (network.activation in _PAIR_GAINS and 2 * k <= min(hidden))


def as_network(
    network: MLP,
    weight: Float[np.ndarray, "k d"],
    bias: Float[np.ndarray, " d"],
    code_size: float = 1.0,
) -> MLP:
    """The map h -> h @ weight + bias, with `network`'s hidden layers if they can carry it.

    Their other units keep their random weights and feed nothing, so training can put them to use.
    The first layer's units have inputs of about 1 for entries of h of `code_size`.
    """
    k = len(weight)
    dtype = bias.dtype
    hidden = jax.device_get(network.layers[:-1]) if can_carry(network) else ()
    layers: list[dict[str, np.ndarray]] = []
    reading = np.eye(k) / code_size  # Takes a layer's input to h / code_size.
    for layer in hidden:
        kernel, offsets = np.array(layer["kernel"]), np.array(layer["bias"])
        if not layers:
            kernel /= code_size * np.sqrt(k * np.mean(kernel**2))
        kernel[:, : 2 * k] = np.hstack([reading, -reading])
        offsets[: 2 * k] = 0
        layers.append({"kernel": kernel, "bias": offsets})
        pairs = np.eye(len(offsets), k) - np.eye(len(offsets), k, -k)
        reading = pairs / _PAIR_GAINS[network.activation]
    unit = np.sqrt(np.mean(np.square(code_size * weight, dtype=float))) or 1.0
    last = reading @ weight * (code_size / unit)
    layers.append({"kernel": last.astype(dtype), "bias": np.zeros_like(bias)})
    weights, scale, shift = jax.device_put((tuple(layers), np.full_like(bias, unit), bias))
    return network.replace(layers=weights, final_activation=None, scale=scale, shift=shift)
