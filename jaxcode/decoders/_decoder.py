"""What every decoder offers."""

from typing import Any, Self

import jax
from jaxtyping import Array, Float, Int

from jaxcode._numerics import is_float
from jaxcode._pytree import Pytree
from jaxcode.sets import Set


class Decoder(Pytree):
    """A pure function from one code to one row. A subclass declares its fields and `__call__`."""

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        raise NotImplementedError

    def _member(self, codebook: Set, indices: Int[Array, " factors"], dtype: Any) -> Array:
        """The output for a member of a finite codebook, which may not need its code built."""
        return self(codebook._select(indices, dtype))

    def _rescaled(self, gain: Float[Array, ""], offset: Float[Array, " d"]) -> Self:
        """The decoder gain * f + offset, if its weights can say that; otherwise this one."""
        return self

    @property
    def _code_dim(self) -> int | None:
        """The length of a code, if the decoder knows it."""
        return None

    @property
    def _trainable(self) -> Any:
        """The pytree that training changes. Its leaves are floats."""
        return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, self)

    def _trained(self, trainable: Any) -> Self:
        """This decoder with new values for `_trainable`."""
        values = iter(jax.tree.leaves(trainable))
        return jax.tree.map(lambda leaf: next(values) if is_float(leaf) else leaf, self)
