"""A Newton step that respects any codebook, using nothing of it but its projection."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import BLOCK_NUMBERS, LoopState, divide, epsilon, profile, repeat_while
from jaxcode._rows import in_blocks_of
from jaxcode._scheme import Scheme, activations
from jaxcode.sets import Set

# Past this length of code, a k x k matrix per row costs more than the steps that it saves.
WIDEST_FOR_MATRICES = 64
RIDGE = 16  # A metric's diagonal is raised by this many eps for each entry of the code.
_NUDGE = 0.03  # A small move of an entry, as a share of its spread.
_SHORTER = 3  # A step that fails is divided by this, down to about a thousandth.
_LENGTHS = [_SHORTER**-power for power in range(7)]


class Metric(NamedTuple):
    """A positive definite stand-in for the Hessian, with its inverse."""

    matrix: Float[Array, "k k"]
    inverse: Float[Array, "k k"]


def derivatives(
    function: Callable[[Array], Array], code: Float[Array, " k"]
) -> tuple[Float[Array, " d"], Callable[[Array], Array], Callable[[Array], Array]]:
    """A function's output, and its derivative applied backwards and forwards.

    Reverse mode is all that a decoder must support. The pullback is linear, so its own transpose
    goes forwards. One that JAX cannot look into, such as a callback, is applied to every axis.
    """
    output, pullback = jax.vjp(function, code)

    def pull(change: Array) -> Array:
        return pullback(change)[0]

    try:
        _, push = jax.vjp(pull, output)
    except (NotImplementedError, TypeError, ValueError):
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
        jacobian = jacobian * loss_stiffness(scheme, output[None], unit) / unit
        return jnp.nan_to_num(2 * jacobian @ jacobian.T, posinf=0, neginf=0)

    size = max(1, BLOCK_NUMBERS // (codes.shape[1] * scheme.width))
    size = profile().fitting(codes.shape[1] * activations(scheme), size)
    return jnp.mean(lax.map(square, codes, batch_size=min(size, len(codes))), 0)


def loss_stiffness(scheme: Scheme, outputs: Float[Array, "rows d"], spread: Array) -> Array | float:
    """What to multiply small moves of each output by, for their squares to stand for the loss."""
    if (loss := scheme.loss) is None:
        return 1.0
    rows = jnp.maximum(outputs, 0) if loss.nonnegative else outputs
    nudge = _NUDGE * spread / scheme.width**0.5
    return jnp.sqrt(jax.vmap(loss)(rows + nudge, rows)) / nudge


def as_metric(matrix: Float[Array, "k k"]) -> Metric:
    """Make a semidefinite matrix safely definite, whatever the units of the code's entries."""
    diagonal = jnp.diag(matrix)
    largest = jnp.max(diagonal)
    diagonal = jnp.where(diagonal > 0, diagonal, jnp.where(largest > 0, 1e-4 * largest, 1))
    scales = jnp.outer(jnp.sqrt(diagonal), jnp.sqrt(diagonal))
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    balanced = jnp.where(identity > 0, 1 + RIDGE * len(matrix) * epsilon(matrix), matrix / scales)
    inverse = _invert(balanced)
    return Metric(balanced * scales, (inverse + inverse.T) / (2 * scales))


def _invert(matrix: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """A definite matrix's inverse, by the sweep operator; NaN for any other.

    For a batch of small matrices, that is several times faster than a call of LAPACK for each.
    """
    places = jnp.arange(len(matrix))

    def sweep(place: Array, swept: Array) -> Array:
        own = places == place
        pivot = swept[place, place]
        root = lax.rsqrt(pivot)
        column = jnp.where(own, -1, swept[place]) * root
        return jnp.where(own[:, None] | own[None], 0, swept) - jnp.outer(column, column)

    return -lax.fori_loop(0, len(matrix), sweep, matrix)


def newton_step(
    codebook: Set, metric: Metric, code: Float[Array, " k"], gradient: Float[Array, " k"]
) -> tuple[Float[Array, " k"], Float[Array, ""]]:
    """`face_step` in this metric, to the accuracy that a search's own steps need."""
    stiffness = jnp.max(jnp.sum(jnp.abs(metric.matrix), 1))
    times, solve = (functools.partial(jnp.matmul, matrix) for matrix in metric)
    # On an accelerator, so few conjugate gradients need no test. The next step goes on from them.
    most = len(code) if profile().serial_steps else min(len(code), profile().steps_per_test)
    return face_step(codebook, times, solve, stiffness, code, gradient, 0.01, most)


def face_step(
    codebook: Set,
    times: Callable[[Array], Array],
    solve: Callable[[Array], Array],
    stiffness: Float[Array, ""],
    code: Float[Array, " k"],
    gradient: Float[Array, " k"],
    accuracy: float,
    most: Array | int,
) -> tuple[Float[Array, " k"], Float[Array, ""]]:
    """Lower the model q(x) = <gradient, x - code> + <x - code, times(x - code)> / 2 over H.

    A short projected gradient step is sure to descend, and lands on the active face. The
    derivative of the projection there is a projector onto that face, shrunk by its curvature.
    Conjugate gradients give the Newton step along the face, which is then shortened until its
    projection does no worse than the gradient step.

    Args:
        solve: roughly the inverse of `times`.
        stiffness: at least the largest eigenvalue of `times`.
        accuracy: the share of the gain that conjugate gradients may leave, in `most` steps.

    Returns:
        A member of the codebook, and the gain that the model promises on the whole face.
    """

    def model(x: Array) -> Array:
        return (x - code) @ (gradient + times(x - code) / 2)

    corner, along = jax.linearize(codebook.project, code - gradient / stiffness)
    slope = gradient + times(corner - code)
    value = (corner - code) @ (gradient + slope) / 2

    def hessian(v: Array) -> Array:
        tangent = along(v)
        return along(times(tangent)) + stiffness * (v - tangent)

    downhill = -along(slope)
    solution = _conjugate_gradients(
        hessian, lambda v: along(solve(along(v))), downhill, accuracy, most
    )
    direction = along(solution)

    def attempt(length: Array) -> tuple[Array, Array]:
        candidate = codebook.project(corner + length * direction)
        lower = model(candidate) <= value
        return jnp.where(lower, candidate, corner), lower

    return _longest(attempt, corner), downhill @ solution / 2 - value


def _longest(
    attempt: Callable[[Array], tuple[Array, Array]], fallback: Float[Array, " k"]
) -> Float[Array, " k"]:
    """The result of the first of the `_LENGTHS` that succeeds. An accelerator tries all at once."""
    lengths = jnp.asarray(_LENGTHS, fallback.dtype)
    if not profile().serial_steps:
        results, succeeded = jax.vmap(attempt)(lengths)
        return results[jnp.argmax(succeeded)]

    def shorten(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length, _, _ = state
        return length / _SHORTER, *attempt(length)

    start = lengths[0], fallback, jnp.bool_(False)
    return lax.while_loop(lambda now: ~now[2] & (now[0] > lengths[-1] / 2), shorten, start)[1]


def _conjugate_gradients(
    matrix: Callable[[Array], Array],
    preconditioner: Callable[[Array], Array],
    target: Array,
    accuracy: float,
    most: Array | int,
) -> Array:
    """Solve matrix(x) = target until a further step would add little to <target, x>."""

    def iterate(state: LoopState) -> LoopState:
        step, x, residual, direction, size, _ = state
        image = matrix(direction)
        length = divide(size, direction @ image)
        x = x + length * direction
        residual = residual - length * image
        smoothed = preconditioner(residual)
        new_size = residual @ smoothed
        more = (new_size * length > accuracy * (target @ x)) & (step + 1 < most)
        return step + 1, x, residual, smoothed + divide(new_size, size) * direction, new_size, more

    first = preconditioner(target)
    start = jnp.int32(0), jnp.zeros_like(target), target, first, target @ first, jnp.bool_(True)
    return repeat_while(lambda state: state[-1], iterate, start, most)[1]
