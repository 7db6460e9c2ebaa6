"""A decoder's Jacobian, and the Gauss-Newton matrices that are made of it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import BLOCK_NUMBERS, profile, where
from jaxcode._rows import in_blocks_of
from jaxcode._scheme import Scheme, activations
from jaxcode.decoders._context import given
from jaxcode.losses._standard import takes_logits
from jaxcode.solvers._factorisations import cholesky, safe_shift

# Past this length of code, a k x k matrix per row costs more than the steps that it saves.
WIDEST_FOR_MATRICES = 64
_NUDGE = 0.03  # A small move of an entry, as a share of its spread.


class Metric(NamedTuple):
    """A positive definite stand-in for the Hessian, with its inverse."""

    matrix: Float[Array, "k k"]
    inverse: Float[Array, "k k"]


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
    scheme: Scheme,
    codes: Float[Array, "probes k"],
    unit: Array,
    contexts: Float[Array, "probes c"] | None = None,
) -> Float[Array, "k k"]:
    """2 J'J for the decoder's Jacobian J in units of `unit`, averaged over some codes."""

    def square(probe: tuple[Array, Array | None]) -> Array:
        output, jacobian = linearise(given(scheme, probe[1]), probe[0])
        jacobian = jacobian * (loss_stiffness(scheme, output[None], unit) / unit)
        gram = 2 * jacobian @ jacobian.T
        return where(jnp.isfinite(gram), gram, 0)

    size = max(1, BLOCK_NUMBERS // (codes.shape[1] * scheme.width))
    size = profile().fitting(codes.shape[1] * activations(scheme), size)
    return jnp.mean(in_blocks_of(jax.vmap(square), (codes, contexts), size), 0)


def loss_stiffness(scheme: Scheme, outputs: Float[Array, "rows d"], spread: Array) -> Array | float:
    """What to multiply small moves of each output by, for their squares to stand for the loss."""
    if (loss := scheme.loss) is None:
        return 1.0
    if takes_logits(loss):
        return jnp.sqrt(jax.vmap(loss.curvature)(outputs, outputs) / 2)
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
    balanced = where(np.eye(len(matrix), dtype=bool), 1 + safe_shift(matrix), matrix / scales)
    whitening = cholesky(balanced).whitening
    return Metric(balanced * scales, whitening.T @ whitening / scales)
