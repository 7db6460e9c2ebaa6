"""A Newton step that respects any codebook, using nothing of it but its projection."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcode._numerics import divide, epsilon
from jaxcode._scheme import Scheme
from jaxcode.sets import Set


class Metric(NamedTuple):
    """A positive definite stand-in for the Hessian, with its inverse."""

    matrix: Float[Array, "k k"]
    inverse: Float[Array, "k k"]


def gauss_newton(
    scheme: Scheme, codes: Float[Array, "probes k"], unit: Array
) -> Float[Array, "k k"]:
    """2 J'J for the decoder's Jacobian J in units of `unit`, averaged over some codes."""

    def square(code: Array) -> Array:
        # Reverse mode is all that a decoder must support; the pullback is linear, so its own
        # transpose is the Jacobian.
        row, pullback = jax.vjp(scheme._row, code)
        _, push = jax.vjp(pullback, row)
        (jacobian,) = jax.vmap(push)((jnp.eye(len(code), dtype=code.dtype) / unit,))
        return jnp.nan_to_num(2 * jacobian @ jacobian.T, posinf=0, neginf=0)

    size = max(1, 2**22 // (codes.shape[1] * scheme._width))
    return jnp.mean(lax.map(square, codes, batch_size=min(size, len(codes))), 0)


def as_metric(matrix: Float[Array, "k k"]) -> Metric:
    """Make a semidefinite matrix safely definite, whatever the units of the code's entries."""
    diagonal = jnp.diag(matrix)
    largest = jnp.max(diagonal)
    diagonal = jnp.where(diagonal > 0, diagonal, jnp.where(largest > 0, 1e-4 * largest, 1))
    scales = jnp.outer(jnp.sqrt(diagonal), jnp.sqrt(diagonal))
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    balanced = jnp.where(identity > 0, 1 + 16 * len(matrix) * epsilon(matrix), matrix / scales)
    inverse = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(balanced), identity)
    return Metric(balanced * scales, (inverse + inverse.T) / (2 * scales))


def newton_step(
    codebook: Set, metric: Metric, code: Float[Array, " k"], gradient: Float[Array, " k"]
) -> tuple[Float[Array, " k"], Float[Array, ""]]:
    """Lower the model q(x) = <gradient, x - code> + |x - code|^2 / 2, in the metric, over H.

    A short projected gradient step is sure to descend, and lands on the active face. The
    derivative of the projection there is a projector onto that face, shrunk by its curvature.
    Conjugate gradients give the Newton step along the face, which is then shortened until its
    projection does no worse than the gradient step.

    Returns:
        A member of the codebook, and the gain that the model promises on the whole face.
    """

    def model(x: Array) -> Array:
        return (x - code) @ (gradient + metric.matrix @ (x - code) / 2)

    stiffness = jnp.max(jnp.sum(jnp.abs(metric.matrix), 1))  # At least the largest eigenvalue.
    corner, along = jax.linearize(codebook._project, code - gradient / stiffness)
    slope = gradient + metric.matrix @ (corner - code)
    value = (corner - code) @ (gradient + slope) / 2

    def hessian(v: Array) -> Array:
        tangent = along(v)
        return along(metric.matrix @ tangent) + stiffness * (v - tangent)

    downhill = -along(slope)
    solution = _conjugate_gradients(hessian, lambda v: along(metric.inverse @ along(v)), downhill)
    direction = along(solution)

    def shorten(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length, _, _ = state
        candidate = codebook._project(corner + length * direction)
        lower = model(candidate) <= value
        return length / 3, jnp.where(lower, candidate, corner), lower

    start = jnp.ones((), code.dtype), corner, jnp.bool_(False)
    _, best, _ = lax.while_loop(lambda state: ~state[2] & (state[0] > 1e-3), shorten, start)
    return best, downhill @ solution / 2 - value


def _conjugate_gradients(
    matrix: Callable[[Array], Array], preconditioner: Callable[[Array], Array], target: Array
) -> Array:
    """Solve matrix(x) = target until a further step would add little to <target, x>."""

    def iterate(state: Any) -> Any:
        step, x, residual, direction, size, _ = state
        image = matrix(direction)
        length = divide(size, direction @ image)
        x, residual = x + length * direction, residual - length * image
        smoothed = preconditioner(residual)
        new_size = residual @ smoothed
        more = (new_size * length > 0.01 * (target @ x)) & (step + 1 < len(target))
        return step + 1, x, residual, smoothed + divide(new_size, size) * direction, new_size, more

    first = preconditioner(target)
    start = jnp.int32(0), jnp.zeros_like(target), target, first, target @ first, jnp.bool_(True)
    return lax.while_loop(lambda state: state[-1], iterate, start)[1]
