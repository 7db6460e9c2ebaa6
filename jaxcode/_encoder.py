"""What `prepare` keeps with a scheme: a guess at each row's code, and the decoder's curvature.

The guess is a radial basis function network on principal scores. Each call decodes a few starts as
witnesses, and passes the encoder over if their outputs have moved by over 2% of their size.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcode._core import Pytree, argmin

WITNESSES = 4


class Encoder(Pytree):
    """A radial basis function network on a row's principal scores. It only ever proposes starts.

    Attributes:
        centre, axes: a row's scores are `(row - centre) @ axes`, in units of the bandwidth.
        anchors: the scores of the decoded starts. Every other one has a Gaussian bump around it.
        weights: from the bumps, the scores and a constant, to the code.
        unit: the size of the decoder's outputs about their mean.
        curvature: the mean Gauss-Newton matrix in that unit, unless codes are too long for one.
        witnesses: a few decoded starts, which show whether the scheme has changed since. None
            once that has been checked, within one call.
    """

    centre: Float[Array, " d"]
    axes: Float[Array, "d rank"]
    anchors: Float[Array, "starts rank"]
    weights: Float[Array, "features k"]
    unit: Float[Array, ""]
    curvature: Float[Array, "k k"] | None
    witnesses: Float[Array, "witnesses d"] | None

    def __call__(
        self, rows: Float[Array, "rows d"]
    ) -> tuple[Float[Array, "rows k"], Int[Array, " rows"]]:
        """A guess at each row's code, which may lie outside the codebook, and its nearest start."""
        scores = (rows - self.centre[None]) @ self.axes
        gaps = jnp.sum(self.anchors**2, 1)[None] - 2 * scores @ self.anchors.T
        bumps = jnp.exp(-jnp.maximum(gaps[:, ::2] + jnp.sum(scores**2, 1, keepdims=True), 0))
        features = jnp.concatenate([bumps, scores, jnp.ones_like(scores[:, :1])], 1)
        return features @ self.weights, argmin(gaps)

    def fits(self, starts: int, k: int, width: int) -> bool:
        """Whether it was learned for a scheme of these sizes."""
        return (len(self.anchors), self.weights.shape[1], len(self.centre)) == (starts, k, width)

    def _summary(self) -> dict[str, Any]:
        return {"weights": self.weights}
