"""The derivative of best codes for a linear decoder on a ball, whose rows share one Hessian.

A best code solves (W W' + ridge) h = W (z - b), where the ridge is 0 unless h lies on the rim.
One decomposition of W then serves for all rows, in place of three for each.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxcode._core import divide, epsilon, magnitude, moving_jvp, norm, where
from jaxcode._scheme import Scheme, affine_parts, is_linear
from jaxcode.sets._set import structure

_RIM = 64  # A code within so many roundings of the radius lies on the rim.
_RANK = 4  # A singular value under so many roundings of the largest is 0.


def shares_hessian(scheme: Scheme, mask: Array | None) -> bool:
    """Whether `ridge_move` applies."""
    plain = mask is None and scheme.loss is None and scheme.prior is None
    return plain and is_linear(scheme) and structure(scheme.codebook).has_only("radius")


def ridge_move(
    primals: tuple[Scheme, Float[Array, "rows d"]],
    tangents: PyTree,
    codes: Float[Array, "rows k"],
    wanted: Bool[Array, " rows"],
) -> Float[Array, "rows k"]:
    """How the best codes move with the scheme and the rows. It is right to differentiate again."""
    weight = affine_parts(primals[0])[0]
    unit, sizes = magnitude(weight), magnitude(codes, 1)
    atoms, radius = weight / unit, primals[0].codebook.max_norm

    def conditions(scheme: Scheme, rows: Array) -> Any:
        weight, bias = affine_parts(scheme)
        residuals = where(wanted[:, None], (rows - bias[None] - codes @ weight) / unit, 0)
        return residuals @ (weight / unit).T, jnp.asarray(scheme.codebook.max_norm, codes.dtype)

    (slopes, _), (push, growth) = moving_jvp(conditions, primals, tangents)
    normals = codes / sizes
    squares = jnp.sum(normals**2, 1, keepdims=True)
    ridges = divide(jnp.sum(slopes * normals, 1, keepdims=True), squares * sizes)
    on_rim = (sizes * jnp.sqrt(squares) >= (1 - _RIM * epsilon(codes)) * radius) & (ridges > 0)
    ridges = where(on_rim, ridges, 0)
    invert = _inverse(*lax.stop_gradient((atoms, ridges)))

    def solve(right: Array) -> Array:
        return lax.custom_linear_solve(
            lambda v: v @ atoms @ atoms.T + ridges * v, right, invert, symmetric=True
        )

    # On the rim, the ridge changes by as much as keeps the code there.
    free, outwards = solve(push), solve(normals)
    excess = jnp.sum(normals * free, 1, keepdims=True) - radius / sizes * growth
    stiffness = where(on_rim, jnp.sum(normals * outwards, 1, keepdims=True), 0)
    move = free - divide(excess, stiffness) * outwards
    return where(wanted[:, None] & (radius > 0), move, 0)


def _inverse(atoms: Float[Array, "k d"], ridges: Float[Array, "rows 1"]) -> Any:
    """Multiplication of each row's vector by the pseudo-inverse of W W' + its ridge."""
    k = len(atoms)
    # Atoms may have very different lengths, which is no reason to call them dependent. Where they
    # are dependent all the same, only the unscaled matrix gives the shortest move.
    balancing = divide(1, norm(atoms))[:, None]
    pair = jnp.stack([atoms, atoms * balancing])
    (axes, balanced), gains, _ = lax.map(lambda x: jnp.linalg.svd(x, full_matrices=False), pair)
    gains = where(gains > _RANK * k**0.5 * epsilon(atoms) * gains[:, :1], gains, 0)
    balanced = balancing * balanced * divide(1, gains[1])[None]
    is_balanced = (jnp.sum(gains[1] > 0) == k) & (ridges == 0)

    def invert(_: Any, right: Array) -> Array:
        along = right @ axes
        plain = (along * divide(1, gains[:1] ** 2 + ridges)) @ axes.T
        if axes.shape[1] < k:
            plain += (right - along @ axes.T) * divide(1, ridges)
        return where(is_balanced, right @ balanced @ balanced.T, plain)

    return invert
