"""A Newton step that respects any codebook, using nothing of it but its projection."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import LoopState, divide, profile, repeat_while, where
from jaxcode.sets import Set
from jaxcode.solvers._curvature import Metric

_LENGTHS = 3.0 ** -np.arange(7)  # Of a step along the face, down to about a thousandth.
_ROUGHLY = 0.01


class Hessian(NamedTuple):
    """A positive definite matrix H, by what it does to a vector.

    Attributes:
        times, solve: the product with H, and roughly that with its inverse.
        lipschitz: at least its largest eigenvalue.
    """

    times: Callable[[Array], Array]
    solve: Callable[[Array], Array]
    lipschitz: Float[Array, ""]


def newton_step(
    codebook: Set, metric: Metric, code: Float[Array, " k"], gradient: Float[Array, " k"]
) -> tuple[Float[Array, " k"], Float[Array, ""]]:
    """`face_step` in this metric, to the accuracy that a descent's steps need."""
    times, solve = (functools.partial(jnp.matmul, matrix) for matrix in metric)
    hessian = Hessian(times, solve, jnp.max(jnp.sum(jnp.abs(metric.matrix), 1)))
    # On an accelerator, so few conjugate gradients need no test. The next step goes on from them.
    most = len(code) if profile().serial_steps else min(len(code), profile().steps_per_test - 1)
    return face_step(codebook, hessian, code, gradient, _ROUGHLY, most)


def face_step(
    codebook: Set,
    hessian: Hessian,
    code: Float[Array, " k"],
    gradient: Float[Array, " k"],
    accuracy: float,
    most: int,
) -> tuple[Float[Array, " k"], Float[Array, ""]]:
    """Lower the model q(x) = <gradient, x - code> + <x - code, H (x - code)> / 2 over the codebook.

    A short projected gradient step is sure to descend, and lands on the active face, at the Cauchy
    point. Conjugate gradients give the Newton step along the face, and of several lengths of that,
    the one whose projection does best is taken.

    Args:
        accuracy: the share of the gain that conjugate gradients may leave, in about `most` steps.

    Returns:
        A member of the codebook, and the reduction that the model predicts on the whole face.
    """
    cauchy, along = jax.linearize(codebook.project, code - gradient / hessian.lipschitz)
    slope = gradient + hessian.times(cauchy - code)
    direction, gain = _conjugate_gradients(hessian, along, -slope, accuracy, most)
    candidates = codebook.project(
        cauchy[None] + _LENGTHS.astype(code.dtype)[:, None] * direction[None]
    )
    moves = candidates - cauchy[None]
    changes = jnp.sum(moves * (slope[None] + jax.vmap(hessian.times)(moves) / 2), 1)
    changes = where(changes <= 0, changes, 1)
    best = lax.dynamic_index_in_dim(
        candidates, jnp.argmin(changes), 0, False, allow_negative_indices=False
    )
    predicted = gain - (cauchy - code) @ (gradient + slope) / 2
    return where(jnp.min(changes) <= 0, best, cauchy), predicted


def _conjugate_gradients(
    hessian: Hessian,
    along: Callable[[Array], Array],
    downhill: Float[Array, " k"],
    accuracy: float,
    most: int,
) -> tuple[Float[Array, " k"], Float[Array, ""]]:
    """The move along the face that lowers the model most, and its gain.

    `along` is the derivative P of the projection: a projector onto the face, shrunk by the face's
    curvature. On its range, that curvature adds lipschitz (1 / P - 1) to the Hessian. Each
    direction is kept with a vector that P maps to it, so P is never inverted.
    """

    def iterate(state: LoopState) -> LoopState:
        step, move, gain, residual, direction, preimage, size, _ = state
        smoothed = hessian.solve(along(residual))
        tangent = along(smoothed)
        new_size = residual @ tangent
        memory = divide(new_size, size)
        direction, preimage = tangent + memory * direction, smoothed + memory * preimage
        image = hessian.times(direction) + hessian.lipschitz * (preimage - direction)
        length = divide(jnp.maximum(new_size, 0), direction @ image)
        gained = length * new_size / 2
        more = (gained > accuracy * (gain + gained)) & (step < most)
        move, residual = move + length * direction, residual - length * image
        return step + 1, move, gain + gained, residual, direction, preimage, new_size, more

    zeros, zero = jnp.zeros_like(downhill), jnp.zeros((), downhill.dtype)
    start = jnp.int32(0), zeros, zero, downhill, zeros, zeros, zero, jnp.bool_(True)
    return repeat_while(lambda state: state[-1], iterate, start, most + 1)[1:3]
