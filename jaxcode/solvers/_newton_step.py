"""A Newton step that respects any codebook, using nothing of it but its projection."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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


class FaceStep(NamedTuple):
    """A step in the model q(x) = <gradient, x - code> + <x - code, H (x - code)> / 2.

    Attributes:
        cauchy: where a short projected gradient step ends. It lies on the active face.
        slope: the model's gradient there.
        direction: the Newton step from there along the face, which may leave the codebook.
        predicted: what the model gains by both steps.
    """

    cauchy: Float[Array, " k"]
    slope: Float[Array, " k"]
    direction: Float[Array, " k"]
    predicted: Float[Array, ""]


def in_metric(metric: Metric) -> Hessian:
    """A metric's matrices as operators."""
    times, solve = (functools.partial(jnp.matmul, matrix) for matrix in metric)
    return Hessian(times, solve, jnp.max(jnp.sum(jnp.abs(metric.matrix), 1)))


def face_step(
    codebook: Set,
    hessian: Hessian,
    code: Float[Array, " k"],
    gradient: Float[Array, " k"],
    accuracy: float = _ROUGHLY,
    most: int | None = None,
) -> FaceStep:
    """Find the active face by a gradient step, and the Newton step along it by conjugate gradients.

    They may leave the share `accuracy` of the gain, and take about `most` steps. The defaults
    serve a descent, whose next step goes on from this one.
    """
    if most is None:  # On an accelerator, so few conjugate gradients need no test.
        most = len(code) if profile().serial_steps else min(len(code), profile().steps_per_test - 1)
    cauchy, along = jax.linearize(codebook.project, code - gradient / hessian.lipschitz)
    slope = gradient + hessian.times(cauchy - code)
    direction, gain = _conjugate_gradients(hessian, along, -slope, accuracy, most)
    return FaceStep(cauchy, slope, direction, gain - (cauchy - code) @ (gradient + slope) / 2)


def projected_search(codebook: Set, hessian: Hessian, step: FaceStep) -> Float[Array, " k"]:
    """The member that does best in the model, among the projections of points along the step."""
    cauchy, slope, direction, _ = step
    lengths = np.append(_LENGTHS, 0).astype(cauchy.dtype)[:, None]
    candidates = codebook.project(cauchy[None] + lengths * direction[None])
    moves = candidates - cauchy[None]
    changes = jnp.sum(moves * (slope[None] + jax.vmap(hessian.times)(moves) / 2), 1)
    best = jnp.argmin(where(changes <= 0, changes, np.where(lengths[:, 0] > 0, np.inf, 0)))
    return candidates.at[best].get(mode="promise_in_bounds", wrap_negative_indices=False)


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
