"""The derivative of the best code, by the implicit function theorem."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxcode._core import (
    Mask,
    cast_floats,
    choose,
    divide,
    epsilon,
    kernel,
    magnitude,
    norm,
    observed,
    profile,
)
from jaxcode._encoding.problem import Problem
from jaxcode._rows import map_rows
from jaxcode._scheme import Scheme, activations, objective
from jaxcode.solvers._solver import Solution
from jaxcode.solvers._status import Status


def with_derivative(problem: Problem, solution: Solution) -> Float[Array, "rows k"]:
    """The solution's codes. Unless they are differentiated, this adds no work."""
    scheme = problem.scheme.replace(starts=None)
    k = problem.scheme.codebook.dim
    arrays = [problem.rows.values, solution.codes, solution.status, problem.mask]
    # A row's Hessian takes a pass through the decoder for each entry of its code.
    fitting = profile().fitting(2 * k * activations(scheme), profile().chunk_numbers)
    width = max(k * max(k, scheme.width) // 4, profile().chunk_numbers // fitting)
    return map_rows(_attach_chunk, scheme, arrays, problem.rows.dtype, width)


@kernel
def _attach_chunk(
    scheme: Scheme, count: Array, rows: Array, codes: Array, status: Array, mask: Mask
) -> Float[Array, "rows k"]:
    scheme = cast_floats(scheme, rows.dtype)
    found = status[:, 0] <= int(Status.MAX_STEPS)
    rows, mask, _ = observed(rows, mask)
    # A row with no code borrows one that works, so that its gradient is 0 and not 0 * NaN.
    safe = choose(found, codes, codes[jnp.argmax(found)][None])
    rows = jnp.where(found[:, None], rows, 0)
    gradients = jax.vmap(jax.grad(objective, 1), (None, 0, 0, 0))(scheme, safe, rows, mask)
    fixed = lax.stop_gradient((scheme, rows, mask))
    return _following(codes, jnp.where(found[:, None], gradients, 0), safe, *fixed)


@jax.custom_jvp
def _following(
    codes: Array, gradients: Array, safe: Array, scheme: Scheme, rows: Array, mask: Mask
) -> Array:
    """`codes`, which move so as to undo any change in the `gradients` of the error there."""
    return codes


@_following.defjvp
def _following_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    _, gradients, safe, scheme, rows, mask = lax.stop_gradient(primals)
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        responses = jax.vmap(_response, (0, 0, None, 0, 0))(safe, gradients, scheme, rows, mask)
    move = -jnp.einsum("rij,rj->ri", responses, tangents[1], precision="highest")
    return _following(*primals), move


def _response(code: Array, gradient: Array, scheme: Scheme, row: Array, mask: Mask) -> Array:
    """The pseudo-inverse of the error's curvature along the active face.

    A best code satisfies h = P(h - s gradient), for the projection P and a short step s. The
    derivative of P there is symmetric. Its range is the face's tangent space, where an eigenvalue
    v under 1 shows that the face is curved, and adds (1 / v - 1) / s to the Hessian.
    """
    codebook = scheme.codebook
    hessian = jax.jacrev(jax.grad(objective, 1), 1)(scheme, code, row, mask)
    unit = magnitude(hessian)
    hessian, gradient = hessian / unit, gradient / unit
    stiffness = jnp.maximum(jnp.max(jnp.sum(jnp.abs(hessian), 1)), 1)
    stiffness = jnp.maximum(stiffness, divide(norm(gradient), codebook.max_norm))
    stiffness *= 1 if codebook.convex else 100  # A longer step might leave this piece of the set.
    shares, axes = jnp.linalg.eigh(jax.jacfwd(codebook.project)(code - gradient / stiffness))
    free = shares > epsilon(code) ** 0.5
    axes = jnp.where(free[None], axes, 0)
    bend = jnp.where(free & (jnp.abs(shares - 1) > 16 * epsilon(code)), divide(1, shares) - 1, 0)
    curvature = axes.T @ hessian @ axes + jnp.diag(stiffness * bend)
    # Entries of the code may have very different units, which is no reason to call it singular.
    scales = divide(1, jnp.sqrt(jnp.abs(jnp.diag(curvature))))
    scales = jnp.outer(scales, scales)
    balanced, rank = _pseudo_inverse(curvature * scales)
    inverse = jnp.where(rank == jnp.sum(free), balanced * scales, _pseudo_inverse(curvature)[0])
    return jnp.nan_to_num(axes @ inverse @ axes.T / unit, posinf=0, neginf=0)


def _pseudo_inverse(matrix: Float[Array, "k k"]) -> tuple[Float[Array, "k k"], Array]:
    """That of a symmetric matrix whose entries are about 1 at most, and its rank."""
    values, axes = jnp.linalg.eigh(matrix)
    floor = 8 * len(values) ** 0.5 * epsilon(values) * jnp.max(jnp.abs(values), initial=1)
    kept = jnp.abs(values) > floor
    return (axes * jnp.where(kept, 1 / jnp.where(kept, values, 1), 0)[None]) @ axes.T, jnp.sum(kept)
