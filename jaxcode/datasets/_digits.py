"""The UCI digits."""

from __future__ import annotations

from importlib import resources

import numpy as np
from jaxtyping import Float


def digits() -> Float[np.ndarray, "1797 8 8"]:
    """Handwritten digits, without their labels.

    By E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository; CC BY 4.0.

    Returns:
        Images of shape (1797, 8, 8), in float32 and divided by 16, so every pixel lies in [0, 1].

    >>> digits().shape
    (1797, 8, 8)
    """
    with resources.files("jaxcode.datasets").joinpath("digits.npz").open("rb") as file:
        return np.load(file)["images"] / np.float32(16)
