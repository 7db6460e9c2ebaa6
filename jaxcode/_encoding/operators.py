"""A scheme whose outputs are measurements of another's."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode._arguments import float_array
from jaxcode._core import Fixed, Pytree, cast_floats, inner_programs, kernel, static
from jaxcode._scheme import Scheme, is_affine, member_row
from jaxcode._union import parts_of, union
from jaxcode.decoders import Decoder, Linear
from jaxcode.decoders._blockwise import split_runs
from jaxcode.decoders._context import context_part
from jaxcode.decoders._decoder import diagonal_blocks
from jaxcode.decoders._quantizer import as_quantizer
from jaxcode.losses._loss import column_weights
from jaxcode.sets import Set

Operator: TypeAlias = Float[ArrayLike, "d m"] | Callable[[Array], Array]


class _Traced(Pytree):
    """A function as it behaves now. The arrays that it closes over become arguments."""

    constants: list[Array]
    program: "_Program" = static()

    @classmethod
    def of(cls, function: Callable[[Array], Array], row: jax.ShapeDtypeStruct) -> "_Traced":
        try:
            # A new wrapper each time, since JAX would remember an earlier trace.
            with jax.default_matmul_precision("highest"):
                traced = jax.make_jaxpr(lambda x: jnp.asarray(function(x)))(row)
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(f"operator must take one row of shape {row.shape}: {error}") from error
        structure = jax.tree.structure(function)
        origin = Fixed(function if jax.tree_util.treedef_is_leaf(structure) else structure)
        types = [jnp.result_type(array) for array in (*traced.consts, row.dtype)]
        return cls(
            list(traced.consts),
            _Program(origin, str(traced), _inner_constants(traced.jaxpr), traced.jaxpr, types),
        )

    def __call__(self, row: Array) -> Array:
        pairs = zip((*self.constants, row), self.program.types, strict=True)
        *constants, row = (jnp.asarray(array, dtype) for array, dtype in pairs)
        return jax.core.eval_jaxpr(self.program.jaxpr, constants, row)[0]


@dataclasses.dataclass(frozen=True)
class _Program:
    """Two traces of one function share a compilation if they read the same, and hold the same."""

    origin: Fixed
    text: str
    inner_constants: tuple[bytes, ...]  # Which the text leaves out.
    jaxpr: Any = dataclasses.field(compare=False)
    types: list[Any] = dataclasses.field(compare=False)


def _inner_constants(jaxpr: Any) -> tuple[bytes, ...]:
    """A digest of each array that stays inside the program, as those of a jitted closure do."""
    digests = []
    for inner in (inner for equation in jaxpr.eqns for inner in inner_programs(equation)):
        for constant in getattr(inner, "consts", ()):
            is_key = jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)
            values = np.asarray(jax.random.key_data(constant) if is_key else constant)
            digests.append(hashlib.sha256(values.tobytes()).digest())
        digests += _inner_constants(inner)
    return tuple(digests)


class _Measured(Decoder):
    """The operator, applied to a scheme's rows after their projection onto its domain."""

    scheme: Scheme
    operator: Float[Array, "d m"] | _Traced

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        return self._measure(self.scheme.row(code))

    def decode_member(
        self, codebook: Set, indices: Int[Array, " factors"], dtype: DTypeLike
    ) -> Array:
        return self._measure(member_row(self.scheme, indices, dtype))

    def _context_part(self) -> Any:
        return context_part(self.scheme.decoder)

    def _measure(self, row: Float[Array, " d"]) -> Array:
        if callable(self.operator):
            return self.operator(row.reshape(self.scheme.decoded_shape))
        return jnp.matmul(row, self.operator, precision="highest")


def measuring(scheme: Scheme, operator: Operator, dtype: DTypeLike) -> Scheme:
    """The scheme with the same codes, whose rows are the measurements of this one's."""
    if as_quantizer(scheme.decoder):
        raise ValueError("a quantizer's codes cannot be searched through an operator; use mask=")
    if column_weights(scheme.loss) is not None:
        raise ValueError(
            "the loss's weights are for a row's columns, and say nothing of measurements; "
            "pass scheme.replace(loss=None), and weigh the measurements with mask="
        )
    if parts := parts_of(scheme):
        return union([measuring(part, operator, dtype) for part in parts])
    inner = scheme.replace(starts=None, row_shape=scheme.decoded_shape or None)
    if callable(operator):
        measure = _Traced.of(operator, jax.ShapeDtypeStruct(inner.decoded_shape, dtype))
        return Scheme(
            scheme.codebook, _Measured(inner, measure), starts=scheme.starts, loss=scheme.loss
        )
    matrix = float_array("operator", operator)
    if matrix.ndim != 2 or len(matrix) != inner.width or not matrix.size:
        raise ValueError(
            f"operator must have shape ({inner.width}, measurements), so that a flat "
            f"row @ operator gives them, not {matrix.shape}"
        )
    decoder = _folded(scheme.decoder, matrix) if is_affine(scheme) else _Measured(inner, matrix)
    return Scheme(scheme.codebook, decoder, starts=scheme.starts, loss=scheme.loss)


@kernel
def _folded(decoder: Decoder, matrix: Float[Array, "d m"]) -> Linear:
    """One linear map for both, so that the linear solvers apply."""
    decoder, matrix = cast_floats(
        (decoder, matrix), jnp.result_type(matrix, *jax.tree.leaves(decoder))
    )
    if (blocks := diagonal_blocks(decoder)) is None:
        return Linear(*(part @ matrix for part in decoder.affine_form() or ()))
    folded = jnp.einsum("bkw,bmw->bkm", blocks, split_runs(matrix.T, len(blocks)))
    return Linear(folded.reshape(-1, matrix.shape[1]))
