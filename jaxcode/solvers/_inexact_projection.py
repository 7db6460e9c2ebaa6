"""ADMM's stand-in for the projection of a slowly moving point, which is exact once it rests.

A simplex and an l1 ball project by soft thresholding, at a level that takes a search to find. Here
the level is carried from step to step instead. Any other set is projected exactly.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode._core import Scalar, profile
from jaxcode.sets import Set
from jaxcode.sets._set import structure
from jaxcode.sets._simplex import threshold_step

# With a single Newton step, the level and the point can chase each other for ever.
_NEWTON_STEPS = 2
_LONG = 128  # A CPU sums so many entries faster as a product, which XLA vectorises.


def project_inexactly(
    codebook: Set, x: Float[Array, " k"], level: Float[Array, " 1"]
) -> tuple[Float[Array, " k"], Float[Array, " 1"]]:
    """About the projection, and the level for the next call. A first level is 0."""
    form = structure(codebook)
    if form.is_simplex:
        for _ in range(_NEWTON_STEPS):
            level = _newton_step(x, level, 1.0)
        return jnp.maximum(x - level, 0), level
    if form.l1_radius is not None:
        for _ in range(_NEWTON_STEPS):
            level = jnp.maximum(_newton_step(jnp.abs(x), level, form.l1_radius), 0)
        return x - jnp.clip(x, -level, level), level
    return codebook.project(x), level


def _newton_step(
    x: Float[Array, " k"], level: Float[Array, " 1"], total: Scalar
) -> Float[Array, " 1"]:
    if not profile().serial_steps or len(x) < _LONG:
        return threshold_step(x, level, total)
    ones = jnp.ones_like(x)
    above, count = jnp.maximum(x - level, 0) @ ones, (x > level).astype(x.dtype) @ ones
    return level + (above - total) / jnp.maximum(count, 1)


def outward_normal(
    codebook: Set, x: Float[Array, " k"], projected: Float[Array, " k"], level: Float[Array, " 1"]
) -> Float[Array, " k"]:
    """The part of x that `project_inexactly` took off, without the rounding of a subtraction.

    That rounding would hold a duality gap open, where an error is small beside the row.
    """
    form = structure(codebook)
    if form.is_simplex:  # No move within a simplex has a part along (1, ..., 1).
        clipped = jnp.minimum(x, level)
        return clipped - jnp.mean(clipped)
    return x - projected if form.l1_radius is None else jnp.clip(x, -level, level)


def make_feasible(codebook: Set, x: Float[Array, " k"]) -> Float[Array, " k"]:
    """A member close to a result of `project_inexactly`."""
    form = structure(codebook)
    total = jnp.sum(jnp.abs(x))
    if form.is_simplex:
        return jnp.where(total > 0, x / total, 1 / codebook.dim)
    if form.l1_radius is not None:
        return x * jnp.where(total > form.l1_radius, form.l1_radius / total, 1)
    return x
