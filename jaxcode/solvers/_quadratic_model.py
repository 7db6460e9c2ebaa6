"""The Gauss-Newton model of a row's objective, and the step that it suggests."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import Mask, Scalar, divide, epsilon, magnitude, where
from jaxcode._prior import whitened
from jaxcode._scheme import Scheme, is_affine, operations
from jaxcode.losses._loss import total_loss
from jaxcode.losses._standard import rows_for
from jaxcode.solvers._constrained_step import constrained_step, step_along_face
from jaxcode.solvers._curvature import (
    WIDEST_FOR_MATRICES,
    derivatives,
    linearise,
)
from jaxcode.solvers._factorisations import cholesky_qr
from jaxcode.solvers._newton_step import Hessian

FIRST_DAMPING = 1e-2  # From this damping up, a loss's curvature gives way to its secant's.
HUTCHINSON_PROBES = 8  # Random directions, from which the derivatives' lengths are estimated.
_LEAST_SECANT = 1e-3  # The share of the secant that is always kept, for losses with flat parts.
_SMALL_RESIDUAL = 1e-3  # As a share of the row's mean one.
_CORRECTIONS = 2  # Of a step, back to the floor of a curved valley.
_CHEAP = 64  # Operations for each output, under which a Jacobian costs little beside its factors.


class Damping(NamedTuple):
    """A penalty of `level` |scales * move|^2 / 2 on a step.

    Marquardt's scales are the longest derivatives so far. If it is `isotropic`, as Levenberg's
    is, the largest of them serves for every entry.
    """

    level: Float[Array, ""]
    scales: Float[Array, " k"]
    isotropic: Bool[Array, ""]


class Model(NamedTuple):
    """The objective near a code, and the step that this suggests."""

    value: Float[Array, ""]
    rounding: Float[Array, ""]  # Of the value.
    target: Float[Array, " k"]  # The member that does best in the damped model,
    predicted: Float[Array, ""]  # and its gain there.
    scales: Float[Array, " k"]  # For the next damping.
    is_finite: Bool[Array, ""]
    is_flat: Bool[Array, ""]
    corrected: Callable[[Array], Array] | None  # Moves a step's end back into a curved valley.


def has_cheap_jacobian(scheme: Scheme) -> bool:
    """Whether a Gauss-Newton step costs little more than its k x k algebra, as for a curve."""
    short = scheme.codebook.dim <= WIDEST_FOR_MATRICES
    return short and operations(scheme) <= _CHEAP * scheme.width


def is_cheap_nonlinear(scheme: Scheme) -> bool:
    """Whether the decoder is cheap and nonlinear, so that a step should be as good as it can be."""
    return has_cheap_jacobian(scheme) and not is_affine(scheme)


def model_at(
    scheme: Scheme,
    row: Float[Array, " d"],
    mask: Mask,
    code: Float[Array, " k"],
    damping: Damping,
    tolerance: Scalar,
    testing: Bool[Array, ""],
    exact: bool,
) -> Model:
    """From the whole Jacobian if codes are short, and otherwise from its products with vectors.

    When `testing`, the target may be the code itself if no step can gain the share `tolerance` of
    the value. `exact` is as for `constrained_step`.
    """
    k, codebook, prior = len(code), scheme.codebook, scheme.prior
    dense = k <= WIDEST_FOR_MATRICES
    if dense:
        output, jacobian = linearise(scheme, code)
        # An entry that was not observed may have any derivative.
        jacobian = jacobian if mask is None else where(mask[None] > 0, jacobian, 0)
    else:
        output, pull, push = derivatives(scheme.row, code)
    value, slopes, weights = _loss_terms(scheme, output, row, mask, damping.level)
    # The Hessian is root @ diag(emphasis^2) @ root.T; or for a long code, that estimates it.
    if dense:
        gradient, root, emphasis = jacobian @ slopes, jacobian, jnp.sqrt(weights)
    else:
        probes = jax.random.normal(jax.random.key(0), (HUTCHINSON_PROBES, len(row)), code.dtype)
        gradient = pull(slopes)
        root = jax.vmap(pull)(probes * jnp.sqrt(weights / HUTCHINSON_PROBES)[None]).T
        emphasis = jnp.ones_like(root[0])
    if prior is not None:
        penalty, slope = jax.value_and_grad(lambda code: prior.noise * prior.surprise(code))(code)
        value, gradient = value + penalty, gradient + slope
        axes = jnp.sqrt(2 * prior.noise) * jax.jacfwd(lambda code: whitened(prior, code))(code).T
        root, emphasis = jnp.c_[root, axes], jnp.r_[emphasis, jnp.ones_like(axes[0])]

    # From here on the model is divided by the square of `unit`, so that nothing overflows.
    # The two factors are scaled apart, since all rows share a linear decoder's Jacobian.
    units = magnitude(root), magnitude(emphasis)
    root, emphasis, unit = root / units[0], emphasis / units[1], units[0] * units[1]
    lengths = jnp.sqrt(root**2 @ emphasis**2)
    root, gradient = root * emphasis[None], gradient / unit / unit
    # The curvature of another loss may fall by many orders of magnitude, as off a barrier.
    scales = jnp.maximum(damping.scales, lengths * unit) if scheme.loss is None else lengths * unit
    ridges = jnp.sqrt(damping.level) * where(damping.isotropic, jnp.max(scales), scales) / unit

    # Rounding moves each output, and the code too. The errors of the entries add up like noise.
    eps = epsilon(code)
    displaced = jnp.sum(where(weights > 0, weights * (eps * output) ** 2, 0))
    displaced += jnp.sum((eps * unit * lengths * code) ** 2)
    noise = jnp.sqrt(displaced) * jnp.sqrt(2 * jnp.abs(value) / len(row))
    rounding = displaced / 2 + noise + 2 * eps * jnp.abs(value)

    def times(v: Array) -> Array:
        curved = pull(where(weights > 0, weights * push(v / unit), 0) / unit) + ridges**2 * v
        return curved if prior is None else curved + (axes / unit) @ (v @ axes / unit)

    def corrected(trial: Array) -> Array:
        """Second-order corrections undo what the linearisation did not foresee, and no more."""
        foreseen = output + (trial - code) @ jacobian

        def correct(_: Array, point: Array) -> Array:
            excess = where(weights > 0, weights * (scheme.row(point) - foreseen), 0)
            move = factors.solve(jacobian @ excess / unit / unit)
            return codebook.project(point - where(jnp.isfinite(move), move, 0))

        return lax.fori_loop(0, _CORRECTIONS, correct, trial)

    if dense:
        factors = cholesky_qr(root, lengths, ridges)
        negligible = where(testing, tolerance * value + rounding, 0) / unit / unit
        target, predicted = constrained_step(codebook, factors, code, gradient, negligible, exact)
    else:
        diagonal = lengths**2 + ridges**2
        hessian = Hessian(times, lambda v: divide(v, diagonal), 2 * magnitude(jnp.sum(diagonal)))
        target, predicted = step_along_face(codebook, hessian, code, gradient)

    return Model(
        value=value,
        rounding=rounding,
        target=target,
        predicted=predicted * unit * unit,
        scales=scales,
        is_finite=jnp.isfinite(value + jnp.sum(0 * gradient)),
        is_flat=jnp.sum(lengths + jnp.abs(gradient)) == 0,
        corrected=corrected if is_cheap_nonlinear(scheme) else None,
    )


def _loss_terms(
    scheme: Scheme,
    output: Float[Array, " d"],
    row: Float[Array, " d"],
    mask: Mask,
    damping: Float[Array, ""],
) -> tuple[Float[Array, ""], Float[Array, " d"], Float[Array, " d"]]:
    """The row's loss, its slope in each output, and each output's curvature in the model.

    That lies between the loss's curvature and that of its secant to the row, by the damping.
    """
    value, slopes = jax.value_and_grad(total_loss, 1)(scheme.loss, output, row, mask)
    if scheme.loss is None:
        return value, slopes, jnp.full_like(row, 2) if mask is None else 2 * mask
    curvature = jnp.maximum(scheme.loss.curvature(output, row), 0)
    distances = jnp.abs(rows_for(scheme.loss, output) - row)
    if mask is not None:
        curvature = where(mask > 0, mask * curvature, 0)
        distances = where(mask > 0, distances, 0)
    least = _SMALL_RESIDUAL * jnp.mean(distances)
    secant = divide(jnp.abs(slopes), jnp.maximum(distances, least))
    # Once a step has failed, the model is never softer than the loss, which may be a barrier.
    trusted = (distances > least) & (damping <= FIRST_DAMPING)
    secant = where(trusted, secant, jnp.maximum(secant, curvature))
    share = jnp.clip(damping / FIRST_DAMPING, _LEAST_SECANT, 1)
    return value, slopes, jnp.nan_to_num((1 - share) * curvature + share * secant, posinf=0)
