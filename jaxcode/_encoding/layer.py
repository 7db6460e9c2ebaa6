"""`layer`: a scheme as one differentiable step of a model."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int
from scipy import sparse

from jaxcode._core import Pytree, is_float, is_traced, is_tracing, public, static
from jaxcode._core.display import Tabulated
from jaxcode._encoding.decode import decode
from jaxcode._encoding.encode import encode
from jaxcode._encoding.result import Encoding
from jaxcode._encoding.ridge_derivative import shares_hessian
from jaxcode._rows import is_table
from jaxcode._scheme import Scheme, affine_parts, check_scheme, unannotated
from jaxcode.solvers import ClosedForm
from jaxcode.solvers._solver import FirstMethod, Solver

_CONDITION = 100  # Atoms with a lower condition number need no finish.


class LayerOutput(Pytree, Tabulated):
    """What `layer` returns. Each array has the leading axes of its input.

    Attributes:
        output: the decoded rows, in the input's shape and type.
    """

    output: Float[Array, "*batch d"]
    _encoding: Encoding
    _batch: tuple[int, ...] = static()

    @property
    def errors(self) -> Float[Array, " *batch"]:
        """Each row's error before its output was cast, with the gradient of the least error."""
        return self._shaped(self._encoding.errors)

    @property
    def codes(self) -> Float[Array, "*batch k"]:
        """As for `Encoding`: for a finite or sparse codebook, built when asked for."""
        return self._shaped(self._encoding.codes)

    @property
    def indices(self) -> Int[Array, "..."] | None:
        """As for `Encoding`."""
        return self._shaped(self._encoding.indices)

    @property
    def support(self) -> Int[Array, "*batch nonzeros"] | None:
        """As for `Encoding`."""
        return self._shaped(self._encoding.support)

    @property
    def values(self) -> Float[Array, "*batch nonzeros"] | None:
        """As for `Encoding`."""
        return self._shaped(self._encoding.values)

    @property
    def status(self) -> Int[Array, " *batch"]:
        """A `Status` for each row."""
        return self._shaped(self._encoding.status)

    def _lines(self) -> dict[str, Any]:
        return self._summary() | self._encoding._lines()

    def _shaped(self, flat: Any) -> Any:
        if flat is None:
            return None
        axis = self._encoding.errors.ndim - 1  # `vmap` and `scan` put their own axes first.
        return flat.reshape(flat.shape[:axis] + self._batch + flat.shape[axis + 1 :])


@public
def layer(
    scheme: Scheme, x: Float[ArrayLike, "*batch d"], *, solver: Solver | None = None
) -> LayerOutput:
    """Replace each row of `x` by its decoded code, with a gradient for `x` and for the scheme.

    The gradient is the implicit one of `encode`. For a finite codebook that is 0, so there the
    output passes its gradient straight through to `x`, and none to the scheme. The gradient of
    `errors` is then the commitment loss's for `x`, and the codebook loss's for the scheme.

    Args:
        scheme: it may be a parameter of a flax module.
        x: floats, with any leading axes before those of a row. Half precision is computed in
            float32. A row that is not finite gives NaN, and harms no other.
        solver: as for `encode`. By default, traced atoms on a `Ball` get `ClosedForm` without its
            finish. If they are too ill-conditioned for that, `status` says `MAX_STEPS`.

    Returns:
        A `LayerOutput`, with `output`, `codes` and `errors`.

    References:
        van den Oord, Vinyals and Kavukcuoglu (2017), Neural discrete representation learning.

    >>> import jaxcode as jc
    >>> centres = jc.Scheme(jc.sets.Basis(2), jc.decoders.Linear([[0.0], [4.0]]))
    >>> found = jc.layer(centres, jnp.array([[[1.0], [3.0]]], jnp.bfloat16))
    >>> found.output.tolist(), found.output.dtype.name, found.errors.tolist()
    ([[[0.0], [4.0]]], 'bfloat16', [[1.0, 1.0]])
    """
    check_scheme(scheme)
    rows, batch = as_activations(scheme, x)
    encoding = encode(scheme, rows, solver=_solver(scheme) if solver is None else solver)
    output = jnp.asarray(decode(scheme, encoding))
    if scheme.codebook.sizes is not None:
        output = lax.stop_gradient(output) + (rows - lax.stop_gradient(rows)).astype(output.dtype)
    dtype = jax.dtypes.canonicalize_dtype(getattr(x, "dtype", rows.dtype))
    return LayerOutput(output.reshape(batch + scheme.decoded_shape).astype(dtype), encoding, batch)


def _solver(scheme: Scheme) -> Solver | None:
    """None for the default; but a closed form is spared the finish, which is slow to compile."""
    if not shares_hessian(unannotated(scheme), None):
        return None
    weight = affine_parts(scheme)[0]
    if is_traced(weight):
        return FirstMethod(ClosedForm())
    atoms = np.asarray(weight, float)
    is_even = is_tracing() and np.isfinite(atoms).all() and np.linalg.cond(atoms) < _CONDITION
    return FirstMethod(ClosedForm()) if is_even else None


def as_activations(scheme: Scheme, x: Any) -> tuple[Float[Array, "rows ..."], tuple[int, ...]]:
    """The rows of `x` along one axis, in at least float32, and the leading axes that they had."""
    if is_table(x) or np.ma.isMaskedArray(x) or sparse.issparse(x):
        raise ValueError("x must be a plain array; encode takes tables, masked and sparse arrays")
    x = x if hasattr(x, "dtype") else np.asarray(x)
    if not is_float(x):
        raise ValueError(f"x must hold floats, not {x.dtype}")
    shape = scheme.decoded_shape
    axes = x.ndim - len(shape)
    if axes < 0 or x.shape[axes:] != shape:
        raise ValueError(f"x must end in the shape {shape} of the scheme's rows, not be {x.shape}")
    rows = x.reshape(math.prod(x.shape[:axes]), *shape)
    return rows.astype(np.float32) if x.dtype.itemsize < 4 else rows, x.shape[:axes]
