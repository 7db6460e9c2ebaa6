"""A scheme whose outputs are measurements of another's."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode._arguments import float_array
from jaxcode._numerics import cast_floats, kernel
from jaxcode._scheme import Scheme
from jaxcode.decoders import Blockwise, Decoder, Linear
from jaxcode.sets import Set

Operator: TypeAlias = Float[ArrayLike, "d m"] | Callable[[Array], Array]


class _Measured(Decoder):
    """The operator, applied to a scheme's rows after their projection onto its domain."""

    scheme: Scheme
    operator: Any

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        return self._measure(self.scheme._row(code))

    def _member(self, codebook: Set, indices: Int[Array, " factors"], dtype: Any) -> Array:
        return self._measure(self.scheme._member(indices, dtype))

    def _measure(self, row: Float[Array, " d"]) -> Array:
        if callable(self.operator):
            return self.operator(row.reshape(self.scheme._shape))
        return jnp.matmul(row, self.operator, precision="highest")


def measuring(scheme: Scheme, operator: Any) -> Scheme:
    """The scheme with the same codes, whose rows are the measurements of this one's."""
    inner = scheme.replace(starts=None, row_shape=scheme._shape or None)
    if callable(operator):
        # A function is part of the structure, but the arrays of a `Partial` stay arguments.
        wrapped = (
            operator
            if isinstance(operator, jax.tree_util.Partial)
            else jax.tree_util.Partial(operator)
        )
        try:
            return Scheme(scheme.codebook, _Measured(inner, wrapped), starts=scheme.starts)
        except ValueError as error:
            raise ValueError(
                f"operator must take one row of shape {inner._shape}: {error}"
            ) from error
    matrix = float_array("operator", operator)
    if matrix.ndim != 2 or len(matrix) != inner._width or not matrix.size:
        raise ValueError(
            f"operator must have shape ({inner._width}, measurements), so that a flat "
            f"row @ operator gives them, not {matrix.shape}"
        )
    linear = isinstance(scheme.decoder, Linear | Blockwise) and scheme.domain is None
    decoder = _folded(scheme.decoder, matrix) if linear else _Measured(inner, matrix)
    return Scheme(scheme.codebook, decoder, starts=scheme.starts)


@kernel
def _folded(decoder: Linear | Blockwise, matrix: Float[Array, "d m"]) -> Linear:
    """One linear map for both, so that the linear solvers apply."""
    decoder, matrix = cast_floats(
        (decoder, matrix), jnp.result_type(matrix, *jax.tree.leaves(decoder))
    )
    if isinstance(decoder, Blockwise):
        parts = decoder._split(decoder.atoms), decoder._split(matrix.T)
        return Linear(jnp.einsum("bkw,bmw->bkm", *parts).reshape(-1, matrix.shape[1]))
    return Linear(decoder.weight @ matrix, None if decoder.bias is None else decoder.bias @ matrix)
