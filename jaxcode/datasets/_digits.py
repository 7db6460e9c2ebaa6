"""The UCI digits."""

from importlib import resources

import numpy as np
from jaxtyping import Float


def digits() -> Float[np.ndarray, "1797 8 8"]:
    """Handwritten digits, in float32 and divided by 16, so that every pixel lies in [0, 1].

    By E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository; CC BY 4.0.

    >>> digits().shape
    (1797, 8, 8)
    """
    with resources.files("jaxcode.datasets").joinpath("digits.npz").open("rb") as file:
        return np.load(file)["images"] / np.float32(16)
