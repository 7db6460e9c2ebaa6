"""A linear decoder with one more output for each entry of the code, which penalises that entry."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode._core import namespace
from jaxcode.decoders._decoder import Decoder


class Penalised(Decoder):
    """f(h) = (h @ weight, h * ridges) + bias. A solver that knows this builds no k x k matrix."""

    weight: Float[Array, "k d"]
    ridges: Float[Array, " k"]
    bias: Float[Array, " d+k"]

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, " d+k"]:
        outputs = jnp.matmul(code, self.weight, precision="highest")
        return jnp.concatenate([outputs, code * self.ridges]) + self.bias

    def affine_form(self) -> tuple[Float[Array, "k d+k"], Float[Array, " d+k"]]:
        xp = namespace(self.weight, self.ridges)
        return xp.concatenate([self.weight, xp.diag(self.ridges)], 1), self.bias

    def _ridge_form(self) -> tuple[Array, Array, Array]:
        return self.weight, self.ridges, self.bias
