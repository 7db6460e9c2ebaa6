"""The member of a codebook that does best in a quadratic model, from its Hessian's factors."""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._core import Scalar, where
from jaxcode.sets import Set
from jaxcode.sets._set import structure
from jaxcode.solvers._active_set import least_squares
from jaxcode.solvers._closed_form import solve_secular_equation
from jaxcode.solvers._constraints import Constraints, constraints_of, has_constraints
from jaxcode.solvers._factorisations import Cholesky, cholesky_qr
from jaxcode.solvers._newton_step import Hessian, face_step

_CG_ACCURACY = 1e-4
_CG_STEPS = 256
_SECULAR_STEPS = 24
Step: TypeAlias = tuple[
    Float[Array, " k"], Float[Array, ""]
]  # A member, and the model's gain there.


def needs_active_set(codebook: Set) -> bool:
    """Whether it takes the active-set method to minimise a model exactly over this codebook."""
    return not structure(codebook).has_only("radius") and has_constraints(codebook)


def constrained_step(
    codebook: Set,
    factors: Cholesky,
    code: Float[Array, " k"],
    gradient: Float[Array, " k"],
    negligible: Float[Array, ""],
    exact: bool,
) -> Step:
    """Unless it is `exact`, a step on a polytope follows a face. A `negligible` gain may be left.

    If the codebook knows its constraints, a gain is called negligible only if the best one is.
    """
    if structure(codebook).has_only("radius"):
        move = _step_in_ball(codebook.max_norm, factors, code, gradient)
        return code + move, -(gradient @ move + jnp.sum((factors.upper @ move) ** 2) / 2)
    hessian = Hessian(factors.times, factors.solve, jnp.sum(factors.upper**2))
    if (limits := constraints_of(codebook, code.dtype)) is None:
        return step_along_face(codebook, hessian, code, gradient)
    bound = _gain_bound(codebook, factors, code, gradient)
    bound = where(factors.is_rank_deficient(), jnp.maximum(bound, 2 * negligible), bound)
    if not exact:
        target, gain = step_along_face(codebook, hessian, code, gradient)
        return target, where(gain > negligible, gain, bound)
    residual = -factors.whitening @ gradient
    most = where(bound > negligible, np.int32(_most_faces(limits)), 0)
    solved = least_squares(limits, factors.upper.T, residual, code, most)
    gain = (solved.gain * residual) @ residual / 2
    return solved.code, where((most > 0) & solved.optimal, gain, bound)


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
    """At least the model's best gain, unless its Hessian is singular. It takes no loop.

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
    radius: Scalar, factors: Cholesky, code: Float[Array, " k"], gradient: Float[Array, " k"]
) -> Float[Array, " k"]:
    """The best move. A ridge on the code stands for the radius."""
    upper = factors.upper
    lengths = jnp.sqrt(jnp.sum(upper**2, 0))

    def ridged(ridge: Array) -> _Ridged:
        factors = cholesky_qr(upper.T, lengths, jnp.full_like(code, jnp.sqrt(ridge)))
        move = -factors.solve(gradient + ridge * code)
        point = (code + move) / radius
        squared = point @ point
        shrinkage = jnp.sum((factors.whitening @ point) ** 2) / squared
        return _Ridged(move, jnp.sqrt(squared) * radius, shrinkage)

    unconstrained = -factors.solve(gradient)
    inside = jnp.sum(((code + unconstrained) / radius) ** 2) <= 1
    most = where(~inside & (radius > 0), np.int32(_SECULAR_STEPS), -1)
    found, _, _ = solve_secular_equation(ridged, radius, 0.0, most, code.dtype)
    return where(inside, unconstrained, found.move)
