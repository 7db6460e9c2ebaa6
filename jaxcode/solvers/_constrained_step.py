"""The member of a codebook that does best in a quadratic model, from its Hessian's factors."""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import where
from jaxcode.sets import Set
from jaxcode.sets._set import structure
from jaxcode.solvers._active_set import least_squares
from jaxcode.solvers._closed_form import solve_secular_equation
from jaxcode.solvers._constraints import Constraints, constraints_of
from jaxcode.solvers._factorisations import Cholesky, cholesky_qr
from jaxcode.solvers._newton_step import Hessian, face_step

_CG_ACCURACY = 1e-4
_CG_STEPS = 256
_SECULAR_STEPS = 24
Step: TypeAlias = tuple[
    Float[Array, " k"], Float[Array, ""]
]  # A member, and the model's gain there.


def constrained_step(
    codebook: Set,
    factors: Cholesky,
    code: Float[Array, " k"],
    gradient: Float[Array, " k"],
    negligible: Float[Array, ""],
) -> Step:
    """It is exact if the codebook knows its constraints. A `negligible` gain may be left untaken.

    The active-set method serves a ball too, but its program is several times larger.
    """
    limits = constraints_of(codebook, code.dtype)
    if limits is None:
        hessian = Hessian(factors.times, factors.solve, jnp.sum(factors.upper**2))
        return step_along_face(codebook, hessian, code, gradient)
    if structure(codebook).has_only("radius"):
        return _step_in_ball(codebook, factors.upper, code, gradient)
    residual = -factors.whitening @ gradient
    bound = _gain_bound(codebook, factors, code, gradient)
    most = where(bound > negligible, np.int32(_most_faces(limits)), 0)
    solved = least_squares(limits, factors.upper.T, residual, code, most)
    return solved.code, where(most > 0, solved.gain * (residual @ residual) / 2, bound)


def step_along_face(
    codebook: Set, hessian: Hessian, code: Float[Array, " k"], gradient: Float[Array, " k"]
) -> Step:
    """The step for any codebook, and for a Hessian that is only an operator."""
    return face_step(codebook, hessian, code, gradient, _CG_ACCURACY, min(4 * len(code), _CG_STEPS))


def _most_faces(limits: Constraints) -> int:
    return 4 * len(limits.entries) + 32


def _gain_bound(
    codebook: Set, factors: Cholesky, code: Float[Array, " k"], gradient: Float[Array, " k"]
) -> Float[Array, ""]:
    """At least the model's best gain. It takes no loop, so it spares an accelerator many waits.

    For any vector n, a move m gains <n, m> - <gradient + n, m> - <m, H m> / 2. The support function
    bounds the first term. A good n is the part of -gradient that points out of the codebook.
    """
    lipschitz = jnp.sum(factors.upper**2)
    beyond = code - gradient / lipschitz
    normal = (beyond - codebook.project(beyond)) * lipschitz
    reach = jnp.maximum(codebook.support(normal) - normal @ code, 0)
    return reach + jnp.sum((factors.whitening @ (gradient + normal)) ** 2) / 2


class _Ridged(NamedTuple):
    move: Float[Array, " k"]
    length: Float[Array, ""]  # Of the code after the move.
    shrinkage: Float[Array, ""]  # The rate at which the length's logarithm falls with the ridge.


def _step_in_ball(
    codebook: Set,
    upper: Float[Array, "k k"],
    code: Float[Array, " k"],
    gradient: Float[Array, " k"],
) -> Step:
    """A ridge on the code stands for the radius."""
    lengths = jnp.sqrt(jnp.sum(upper**2, 0))

    def ridged(ridge: Array) -> _Ridged:
        factors = cholesky_qr(upper.T, lengths, jnp.full_like(code, jnp.sqrt(ridge)))
        move = -factors.solve(gradient + ridge * code)
        point = (code + move) / codebook.max_norm
        squared = point @ point
        shrinkage = jnp.sum((factors.whitening @ point) ** 2) / squared
        return _Ridged(move, jnp.sqrt(squared) * codebook.max_norm, shrinkage)

    found, _, _ = solve_secular_equation(ridged, codebook.max_norm, 0.0, _SECULAR_STEPS, code.dtype)
    move = where(codebook.max_norm > 0, found.move, 0)
    return code + move, _gain(upper, gradient, move)


def _gain(
    upper: Float[Array, "k k"], gradient: Float[Array, " k"], move: Float[Array, " k"]
) -> Float[Array, ""]:
    return -(gradient @ move + jnp.sum((upper @ move) ** 2) / 2)
