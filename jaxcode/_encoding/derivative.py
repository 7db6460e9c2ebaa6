"""The derivatives of best codes and of their errors, to any order and in every leaf.

A best code satisfies h = P(h - s g), for the codebook's projection P, the objective's gradient g
and any short step s. Each rule here is an identity that follows from that, written in terms of
codes that follow their problem. So differentiating a rule gives the next order.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, PyTree

from jaxcode._core import (
    Mask,
    choose,
    divide,
    epsilon,
    finite_rows,
    magnitude,
    moving_jvp,
    norm,
    observed,
    profile,
    relative,
    where,
)
from jaxcode._encoding.least_squares_form import extended_rows, least_squares_form
from jaxcode._encoding.ridge_derivative import ridge_move, shares_hessian
from jaxcode._rows import in_blocks_of
from jaxcode._scheme import Scheme, activations, decode_rows, is_linear, objective, over_rows
from jaxcode.decoders._context import given
from jaxcode.losses._loss import total_loss
from jaxcode.sets._codes import Codes
from jaxcode.sets._set import nearest_to_zero, structure
from jaxcode.solvers._admm import ADMM
from jaxcode.solvers._solver import Batch, Solution, applies

_NUDGE, _VISIBLE = 2, 1024  # Moves of a code, in its roundings.
_MOST_STRETCH = 1000  # Of a step beyond 1 / curvature, which costs as many roundings.
_SHORT = 0.01  # A step that finds the active face moves a code by this share of its size.


class Inputs(NamedTuple):
    """All that a chunk's best codes depend on. Rows that are not wanted are 0."""

    scheme: Scheme
    rows: Float[Array, "rows d"]
    mask: Mask
    context: Float[Array, "rows c"] | None
    wanted: Bool[Array, " rows"]


def usable_inputs(
    scheme: Scheme,
    rows: Array,
    mask: Mask,
    context: Array | None,
    wanted: Bool[Array, " rows"],
    codes: Codes,
) -> tuple[Inputs, Codes]:
    """A row with no code borrows one that works, so that its gradient is 0 and not 0 * NaN."""
    codes, context = borrowing(wanted, (codes, context))
    rows = where(wanted[:, None], rows, 0)
    return Inputs(scheme.replace(starts=None), rows, mask, context, wanted), codes


def borrowing(wanted: Bool[Array, " rows"], arrays: PyTree) -> PyTree:
    """The arrays, with the first wanted row's entries in place of each unwanted row's."""

    def first(array: Array) -> Array:
        found = lax.dynamic_index_in_dim(array, jnp.argmax(wanted), allow_negative_indices=False)
        return where(jnp.isfinite(found), found, 0)

    return choose(wanted, arrays, jax.tree.map(first, arrays))


def errors_at(inputs: Inputs, codes: Codes) -> Float[Array, " rows"]:
    """The errors of the best codes, with the derivatives of the least errors."""
    if inputs.scheme.codebook.sizes is not None:  # A best member stays the best nearby.
        return _errors(inputs, codes)
    if inputs.scheme.prior is not None:  # The codes minimise more than the error.
        return _errors(inputs, _following(False, inputs, codes))
    return _least_errors(inputs, codes)


@jax.custom_jvp
def with_derivative(
    scheme: Scheme, rows: Array, mask: Mask, context: Array | None, codes: Float[Array, "rows k"]
) -> Float[Array, "rows k"]:
    """The best codes, with their implicit derivative. Unless that is taken, this adds no work."""
    return codes


@functools.partial(with_derivative.defjvp, symbolic_zeros=True)
def _for_usable_rows(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    def follow(scheme: Scheme, rows: Array, mask: Mask, context: Any, codes: Array) -> Array:
        rows, mask, _ = observed(rows, mask)
        found = finite_rows(codes)
        members = choose(found, codes, nearest_to_zero(scheme.codebook, rows.dtype)[None])
        usable = usable_inputs(scheme, rows, mask, context, found, members)
        return choose(found, _following(False, *usable), codes)

    with _kernel_modes():
        return moving_jvp(follow, primals, tangents)


def _errors(inputs: Inputs, codes: Codes) -> Float[Array, " rows"]:
    scheme, rows, mask, context, wanted = inputs
    decoded = where(wanted[:, None], decode_rows(scheme, codes, rows.dtype, context), 0)
    return total_loss(scheme.loss, decoded, rows, mask)


_least_errors = jax.custom_jvp(_errors)


@functools.partial(_least_errors.defjvp, symbolic_zeros=True)
def _envelope(primals: tuple[Inputs, Array], tangents: PyTree) -> tuple[Array, Array]:
    """A code's move along its face changes nothing to first order. The face's own move does."""
    inputs, codes = primals
    codebook, moved = inputs.scheme.codebook, tangents[0].scheme.codebook
    with _kernel_modes():
        codes, shift = _following(False, inputs, codes), tangents[1]
        if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(moved)):
            gradients = _gradients(inputs, codes)
            sizes = jnp.minimum(magnitude(codes, 1), codebook.diameter)
            beyond = _downhill(
                codes, gradients, lax.stop_gradient(_SHORT * sizes / magnitude(gradients, 1))
            )
            _, shift = moving_jvp(lambda codebook: codebook.project(beyond), (codebook,), (moved,))
        return moving_jvp(_errors, (inputs, codes), (tangents[0], shift))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _following(exact: bool, inputs: Inputs, codes: Array) -> Array:
    """Codes that follow their inputs. Unless they are `exact`, the derivative polishes them."""
    return codes


@functools.partial(_following.defjvp, symbolic_zeros=True)
def _implicit(exact: bool, primals: tuple[Inputs, Array], tangents: PyTree) -> tuple[Array, Array]:
    inputs, codes = primals
    scheme = inputs.scheme
    if shares_hessian(scheme, inputs.mask):
        with _kernel_modes():
            best = _following(True, inputs, codes)
            return best, ridge_move(inputs[:2], tangents[0][:2], best, inputs.wanted)
    k = scheme.codebook.dim
    # A row's Hessian takes a pass through the decoder for each entry of its code.
    block = profile().fitting(2 * k * activations(scheme) + 8 * k * k, len(codes))

    def stepped(inputs: Inputs) -> Array:
        return inputs.scheme.codebook.project(
            _downhill(best, _gradients(inputs, best), system.step)
        )

    with _kernel_modes():
        best = _following(True, inputs, codes if exact else _polished(lax.stop_gradient(primals)))
        linearise = jax.vmap(functools.partial(_linearise, scheme))
        system = in_blocks_of(lambda part: linearise(*part), (best, *inputs[1:4]), block)
        inverse = choose(inputs.wanted, system.inverse, jnp.zeros((), best.dtype))
        _, push = moving_jvp(stepped, (inputs,), (tangents[0],))
        move = lax.custom_linear_solve(
            lambda v: jnp.einsum("rij,rj->ri", system.matrix, v),
            where(inputs.wanted[:, None], push, 0),
            lambda _, v: jnp.einsum("rij,rj->ri", inverse, v),
            lambda _, v: jnp.einsum("rji,rj->ri", inverse, v),
        )
    return _following(exact, inputs, codes), move


def _gradients(inputs: Inputs, codes: Float[Array, "rows k"]) -> Float[Array, "rows k"]:
    scheme, rows, mask, context, wanted = inputs
    gradient = functools.partial(_gradient, scheme)
    return where(wanted[:, None], over_rows(scheme, gradient, codes, rows, mask, context), 0)


def _gradient(scheme: Scheme, code: Array, row: Array, mask: Mask, context: Array | None) -> Array:
    return jax.grad(objective, 1)(given(scheme, context), code, row, mask)


def _downhill(codes: Array, gradients: Array, step: Array) -> Array:
    """A gradient step, and a few roundings more, so that no entry's share of it rounds away."""
    nudge = _NUDGE * epsilon(codes) * jnp.abs(codes) * jnp.sign(gradients)
    return codes - step * gradients - lax.stop_gradient(nudge)


def _polished(primals: tuple[Inputs, Array]) -> Float[Array, "rows k"]:
    """Exact codes in place of ADMM's. Those have nearly the least error, on any face at all."""
    (scheme, rows, mask, _, wanted), codes = primals
    solver = ADMM()
    if not is_linear(scheme) or structure(scheme.codebook).has_only("radius"):
        return codes
    if not applies(solver, plain := least_squares_form(scheme, rows.dtype)):
        return codes
    targets, weights = extended_rows(scheme, rows, mask)
    batch = Batch(targets, wanted, None, relative(weights))
    prepared = solver.prepare(plain, batch.spec)
    return solver.finish(plain, prepared, batch, Solution.of(codes, False, 0)).codes


class _System(NamedTuple):
    """The derivative of h - P(h - step g) in h, and its pseudo-inverse."""

    step: Float[Array, "*rows 1"]
    matrix: Float[Array, "*rows k k"]
    inverse: Float[Array, "*rows k k"]


def _linearise(
    scheme: Scheme, code: Array, row: Array, mask: Mask, context: Array | None
) -> _System:
    codebook = scheme.codebook
    identity = jnp.eye(len(code), dtype=code.dtype)
    gradient, pullback = jax.vjp(lambda code: _gradient(scheme, code, row, mask, context), code)
    (hessian,) = jax.vmap(pullback)(identity)
    lipschitz = jnp.max(jnp.sum(jnp.abs(hessian), 1))
    lipschitz = jnp.maximum(lipschitz, divide(norm(gradient), codebook.max_norm))
    # A convex set allows any step, and one that rounding hides would not show its rim's curvature.
    # On another set, a long one might leave this piece of it.
    visible = divide(_VISIBLE * epsilon(code) * norm(code) * lipschitz, norm(gradient))
    on_rim = norm(code) > (1 - _VISIBLE * epsilon(code)) * codebook.max_norm
    stretch = where(on_rim, jnp.clip(visible, 1, _MOST_STRETCH), 1) if codebook.convex else _SHORT
    step = lax.stop_gradient(stretch / magnitude(lipschitz))
    projector = jax.jacfwd(codebook.project)(_downhill(code, gradient, step))
    curvature = step * hessian
    response = _response(*lax.stop_gradient((curvature, projector)))
    inverse = identity + response - response @ lax.stop_gradient(curvature)
    matrix = identity - projector + projector @ curvature
    return _System(step[None], matrix, inverse)


def _response(hessian: Float[Array, "k k"], projector: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """The pseudo-inverse of the curvature along the active face, in units of the step.

    The projection's derivative is symmetric. Its range is the face's tangent space, where an
    eigenvalue v under 1 shows that the face is curved, and adds 1 / v - 1 to the Hessian.
    """
    eps = epsilon(hessian)
    shares, axes = _eigh(projector)
    free = shares > eps**0.5
    axes = where(free[None], axes, 0)
    bend = where(free & (jnp.abs(shares - 1) > 16 * eps), 1 / shares - 1, 0)
    curvature = axes.T @ hessian @ axes + jnp.diag(bend)
    # Entries of the code may have very different units, which is no reason to call it singular.
    # Where it is singular all the same, only the unscaled matrix gives the shortest move.
    diagonal = jnp.abs(jnp.diag(curvature))
    balancing = where(diagonal > 0, lax.rsqrt(diagonal), 0)
    scales = jnp.stack([balancing, jnp.full_like(balancing, lax.rsqrt(magnitude(diagonal)))])
    values, vectors = jax.vmap(_eigh)(scales[:, :, None] * curvature[None] * scales[:, None])
    sizes = jnp.abs(values)
    kept = sizes > 8 * len(hessian) ** 0.5 * eps * jnp.max(sizes, 1, keepdims=True)
    definite = jnp.sum(kept[0]) == jnp.sum(free)
    weights, vectors = (
        where(definite, *pair)
        for pair in (where(kept, 1 / values, 0), scales[:, :, None] * vectors)
    )
    vectors = axes @ vectors
    return (vectors * weights[None]) @ vectors.T


def _eigh(matrix: Float[Array, "k k"]) -> tuple[Array, Array]:
    """On a CPU, batches for LAPACK from two threads can deadlock, so a batch becomes a loop."""

    def decompose(matrix: Array) -> tuple[Array, Array]:
        vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
        return values, vectors

    return (sequential_vmap(decompose) if profile().serial_steps else decompose)(matrix)


@contextlib.contextmanager
def _kernel_modes() -> Iterator[None]:
    """A rule is traced after its kernel has returned, under the caller's settings."""
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        yield
