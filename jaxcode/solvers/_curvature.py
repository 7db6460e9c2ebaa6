"""A decoder's Jacobian, and the Gauss-Newton matrices that are made of it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import BLOCK_NUMBERS, LoopState, epsilon, profile, where
from jaxcode._rows import in_blocks_of
from jaxcode._scheme import Scheme, activations

# Past this length of code, a k x k matrix per row costs more than the steps that it saves.
WIDEST_FOR_MATRICES = 64
_RIDGE = 16  # A Gram matrix's diagonal is raised by this many eps for each entry of the code.
_VISIBLE_RIDGE = 0.01  # As a share of the least eigenvalue.
_DEPENDENT = 2  # A singular value of so many eps is all rounding.
_MOST_PASSES = 4
_NUDGE = 0.03  # A small move of an entry, as a share of its spread.


class Metric(NamedTuple):
    """A positive definite stand-in for the Hessian, with its inverse."""

    matrix: Float[Array, "k k"]
    inverse: Float[Array, "k k"]


class Cholesky(NamedTuple):
    """The upper triangle U for which U' U is some matrix, and the inverse of U'."""

    upper: Float[Array, "k k"]
    whitening: Float[Array, "k k"]

    def times(self, v: Float[Array, " k"]) -> Float[Array, " k"]:
        return (self.upper @ v) @ self.upper

    def solve(self, v: Float[Array, " k"]) -> Float[Array, " k"]:
        return (self.whitening @ v) @ self.whitening


def derivatives(
    function: Callable[[Array], Array], code: Float[Array, " k"]
) -> tuple[Float[Array, " d"], Callable[[Array], Array], Callable[[Array], Array]]:
    """A function's output, and its derivative applied backwards and forwards.

    Reverse mode is all that a decoder must support. The pullback is linear, so its transpose goes
    forwards. One that JAX cannot look into, such as a callback, is applied to every axis.
    """
    output, pullback = jax.vjp(function, code)

    def pull(change: Array) -> Array:
        return pullback(change)[0]

    try:
        push = jax.jit(jax.linear_transpose(pull, output))
        push.eval_shape(code)
    except (AssertionError, NotImplementedError, TypeError, ValueError):
        jacobian = lax.map(pull, jnp.eye(len(output), dtype=output.dtype))
        return output, pull, functools.partial(jnp.matmul, jacobian)
    return output, pull, lambda move: push(move)[0]


def linearise(
    scheme: Scheme, code: Float[Array, " k"]
) -> tuple[Float[Array, " d"], Float[Array, "k d"]]:
    """The decoder's output and its Jacobian."""
    row, _, push = derivatives(scheme.row, code)
    most = profile().fitting(activations(scheme), len(code))
    return row, in_blocks_of(jax.vmap(push), jnp.eye(len(code), dtype=code.dtype), most)


def gauss_newton(
    scheme: Scheme, codes: Float[Array, "probes k"], unit: Array
) -> Float[Array, "k k"]:
    """2 J'J for the decoder's Jacobian J in units of `unit`, averaged over some codes."""

    def square(code: Array) -> Array:
        output, jacobian = linearise(scheme, code)
        jacobian = jacobian * (loss_stiffness(scheme, output[None], unit) / unit)
        gram = 2 * jacobian @ jacobian.T
        return where(jnp.isfinite(gram), gram, 0)

    size = max(1, BLOCK_NUMBERS // (codes.shape[1] * scheme.width))
    size = profile().fitting(codes.shape[1] * activations(scheme), size)
    return jnp.mean(in_blocks_of(jax.vmap(square), codes, size), 0)


def loss_stiffness(scheme: Scheme, outputs: Float[Array, "rows d"], spread: Array) -> Array | float:
    """What to multiply small moves of each output by, for their squares to stand for the loss."""
    if (loss := scheme.loss) is None:
        return 1.0
    rows = jnp.maximum(outputs, 0) if loss.nonnegative else outputs
    nudge = _NUDGE * spread / scheme.width**0.5
    values, pullback = jax.vjp(lambda outputs: jax.vmap(loss)(outputs, rows), rows)
    # A loss on logits is not least where the output is the row, so its tangent there is removed.
    tangents = where(values == 0, 0, values + nudge * pullback(jnp.ones_like(rows))[0])
    return jnp.sqrt(jnp.maximum(jax.vmap(loss)(rows + nudge, rows) - tangents, 0)) / nudge


def as_metric(matrix: Float[Array, "k k"]) -> Metric:
    """Make a semidefinite matrix safely definite, whatever the units of the code's entries."""
    diagonal = jnp.diag(matrix)
    largest = jnp.max(diagonal)
    roots = jnp.sqrt(where(diagonal > 0, diagonal, where(largest > 0, 1e-4 * largest, 1)))
    scales = roots[:, None] * roots[None]
    balanced = where(jnp.eye(len(matrix), dtype=bool), 1 + _ridge(matrix), matrix / scales)
    whitening = cholesky(balanced).whitening
    return Metric(balanced * scales, whitening.T @ whitening / scales)


def cholesky_qr(
    vectors: Float[Array, "k d"], lengths: Float[Array, " k"], ridges: Float[Array, " k"]
) -> Cholesky:
    """Factor the vectors' Gram matrix plus diag(ridges^2), to the accuracy of a QR factorisation.

    This is shifted CholeskyQR. One pass needs a shift of about eps, which hides singular values
    under its root. Where there may be some, further passes on the whitened vectors find them.
    """
    identity = np.eye(len(vectors), dtype=vectors.dtype)
    sizes = jnp.sqrt(lengths**2 + ridges**2)
    sizes = where(sizes > 0, sizes, 1)[None]
    ridges = jnp.maximum(ridges[None], _DEPENDENT * epsilon(vectors) * sizes)

    def refine(state: LoopState) -> LoopState:
        passes, _, (upper, whitening) = state
        whitened, damped = whitening @ vectors, whitening * ridges
        gram = whitened @ whitened.T + damped @ damped.T
        factors = cholesky(gram * (1 + _ridge(vectors) * identity))
        is_rough = (
            _ridge(vectors) * jnp.sum(factors.whitening**2 @ (identity * gram)) > _VISIBLE_RIDGE
        )
        factors = Cholesky(factors.upper @ upper, factors.whitening @ whitening)
        return passes + 1, is_rough & (passes + 1 < _MOST_PASSES), factors

    first = jnp.int32(0), jnp.bool_(True), Cholesky(identity * sizes, identity / sizes)
    return lax.while_loop(lambda state: state[1], refine, first)[2]


def cholesky(matrix: Float[Array, "k k"]) -> Cholesky:
    """Factor a definite matrix by Gaussian elimination; any other gives NaN.

    For a batch of small matrices, that is several times faster than a call of LAPACK for each.
    """
    k = len(matrix)
    places = jnp.arange(k)[:, None]

    def eliminate(place: Array, tableau: Array) -> Array:
        row = lax.dynamic_index_in_dim(tableau, place, allow_negative_indices=False)
        row *= lax.rsqrt(lax.dynamic_index_in_dim(row, place, 1, allow_negative_indices=False))
        multiples = where(places > place, row[:, :k].T, 0)
        return where(places == place, row, tableau - multiples * row)

    identity = jnp.eye(k, dtype=matrix.dtype)
    tableau = lax.fori_loop(0, k, eliminate, jnp.concatenate([matrix, identity], 1))
    return Cholesky(where(places <= places.T, tableau[:, :k], 0), tableau[:, k:])


def _ridge(matrix: Float[Array, "k m"]) -> float:
    return _RIDGE * len(matrix) * epsilon(matrix)
