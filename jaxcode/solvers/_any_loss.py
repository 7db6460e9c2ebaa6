"""Newton's method for a loss that is not squared error, and the search of a table under one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Mask, Scalar, choose, divide, entries, epsilon, magnitude, profile
from jaxcode._prior import whitened
from jaxcode._scheme import Scheme, activations, is_affine, objective, over_rows, start_codes
from jaxcode.losses import Squared
from jaxcode.losses._loss import total_loss
from jaxcode.sets._codes import as_vectors
from jaxcode.sets._set import nearest_to_zero
from jaxcode.solvers._local.projected_newton import as_metric, linearise, newton_step
from jaxcode.solvers._pool import run_pool
from jaxcode.solvers._solver import Batch, BatchSpec, Iterative, Solution

_LENGTHS = 1.0, 1 / 4, 1 / 16, 1 / 64  # Of a step, all of which are tried.
_UNDAMPED = 1e-3  # Under this damping, the model is taken to be the row's own.
_MARQUARDT = 0.01  # The share of the damping that also goes on the diagonal.
_SMALL_RESIDUAL = 1e-3  # As a share of the row's mean one.
_PATIENCE = 8  # Steps in a row that gain nothing, whatever their length and damping.
_ROUNDINGS = 4


class _Slot(NamedTuple):
    code: Float[Array, " k"]
    damping: Float[Array, ""]
    idle: Int[Array, ""]
    steps: Int[Array, ""]
    settled: Bool[Array, ""]


class Newton(Iterative):
    """A damped, projected, generalised Gauss-Newton method, for any loss and any decoder.

    The first steps are those of iteratively reweighted least squares, which for Poisson's loss is
    Fisher scoring. As steps succeed, the loss's own curvature takes over. A step costs k^2 d.

    Attributes:
        max_steps: the most steps for a row.
        tolerance: a row has converged once the undamped step promises under this share of its
            error; or, as at a kink, once eight steps in a row have gained less than that.

    References:
        Green (1984), Iteratively reweighted least squares for maximum likelihood estimation, and
        some robust and resistant alternatives.
    """

    max_steps: int = 200
    tolerance: Scalar = 1e-4

    def _takes_any_loss(self) -> bool:
        return True

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> tuple[Array, Array] | None:
        if spec.has_init or (is_affine(scheme) and scheme.codebook.convex):
            return None
        starts = start_codes(scheme, spec.dtype)
        return starts, over_rows(scheme, scheme.row, starts)

    def solve(self, scheme: Scheme, prepared: tuple[Array, Array] | None, batch: Batch) -> Solution:
        rows, wanted, init, mask = batch
        k = scheme.codebook.dim
        if init is not None:
            starts = as_vectors(scheme.codebook, init, rows.dtype)
        elif prepared is None:
            starts = jnp.broadcast_to(nearest_to_zero(scheme.codebook, rows.dtype), (len(rows), k))
        else:
            starts = prepared[0][least_objective(scheme, *prepared, rows, mask)]

        def begin(row: Array) -> _Slot:
            zero = jnp.int32(0)
            return _Slot(starts[row], jnp.ones((), rows.dtype), zero, zero, jnp.bool_(False))

        def advance(row: Array, slot: _Slot, busy: Array) -> tuple[_Slot, Array]:
            moved = self._step(scheme, rows[row], entries(mask, row), slot)
            moved = choose(slot.steps < self.max_steps, moved, slot)
            return moved, moved.settled | (moved.steps >= self.max_steps)

        def finish(slots: _Slot) -> Solution:
            return Solution.of(slots.code, slots.settled, slots.steps)

        tangents = profile().fitting(activations(scheme), profile().tangents.count(scheme.width))
        slots = max(1, tangents // (k + len(_LENGTHS)))
        return run_pool(jax.vmap(begin), jax.vmap(advance), finish, wanted, slots)

    def _step(self, scheme: Scheme, row: Float[Array, " d"], mask: Mask, slot: _Slot) -> _Slot:
        code, damping = slot.code, slot.damping
        output, jacobian = linearise(scheme, code)
        slopes = jax.grad(lambda output: total_loss(scheme.loss, output, row, mask))(output)
        weights = _weights(scheme, output, row, mask, slopes, damping)
        value, gradient = jax.value_and_grad(objective, 1)(scheme, code, row, mask)
        hessian = (jacobian * weights[None]) @ jacobian.T
        if (prior := scheme.prior) is not None:
            axes = jax.jacfwd(lambda code: whitened(prior, code))(code)
            hessian += 2 * jnp.maximum(damping, 1) * prior.noise * axes.T @ axes
        hessian += _MARQUARDT * damping * jnp.diag(jnp.diag(hessian))
        unit = magnitude(hessian)
        target, promised = newton_step(
            scheme.codebook, as_metric(hessian / unit), code, gradient / unit
        )
        promised *= unit

        lengths = jnp.asarray(_LENGTHS, code.dtype)[:, None]
        trials = scheme.codebook.project(code[None] + lengths * (target - code)[None])
        values = jax.vmap(objective, (None, 0, None, None))(scheme, trials, row, mask)
        gains = jnp.where(jnp.isfinite(values), value - values, -jnp.inf)
        best = jnp.argmax(gains)

        blur = _ROUNDINGS * epsilon(row) * jnp.abs(output)
        slack = self.tolerance * value + jnp.sum(blur * (jnp.abs(slopes) + weights * blur))
        little = promised <= slack
        idle = jnp.where(gains[best] > slack / _PATIENCE, 0, slot.idle + 1)
        settled = (little & (damping <= _UNDAMPED) & (gains[best] <= slack)) | (idle >= _PATIENCE)
        damping = jnp.select(
            [little, gains[0] > promised / 4, gains[best] > 0],
            [damping / 100, damping / 10, jnp.maximum(4 * damping, 10 * _UNDAMPED)],
            jnp.maximum(30 * damping, 1),
        )
        code = jnp.where(gains[best] > 0, trials[best], code)
        return _Slot(code, jnp.maximum(damping, _UNDAMPED**2), idle, slot.steps + 1, settled)


def _weights(
    scheme: Scheme,
    output: Float[Array, " d"],
    row: Float[Array, " d"],
    mask: Mask,
    slopes: Float[Array, " d"],
    damping: Float[Array, ""],
) -> Float[Array, " d"]:
    """Each entry's curvature in the model: between the loss's own, and its secant's to the row."""
    own = jnp.maximum((scheme.loss or Squared()).curvature(output, row), 0)
    distances = jnp.abs(output - row)
    if mask is not None:
        own = jnp.where(mask > 0, mask * own, 0)
        distances = jnp.where(mask > 0, distances, 0)
    least = _SMALL_RESIDUAL * jnp.mean(distances)
    secant = divide(jnp.abs(slopes), jnp.maximum(distances, least))
    # Once a step has failed, the model is never softer than the loss, which may be a barrier.
    secant = jnp.where((distances > least) & (damping <= 1), secant, jnp.maximum(secant, own))
    return jnp.nan_to_num(jnp.maximum(1 - damping, 0) * own + damping * secant, posinf=0)


def least_objective(
    scheme: Scheme,
    codes: Float[Array, "members k"] | None,
    outputs: Float[Array, "members d"],
    rows: Float[Array, "rows d"],
    mask: Mask,
) -> Int[Array, " rows"]:
    """For each row, the best of some decoded codes. The codes are only needed for a prior."""
    prior = scheme.prior
    penalties = 0 if prior is None or codes is None else prior.noise * prior.surprise(codes)

    def best(row: Array, mask: Mask) -> Array:
        own = jax.vmap(lambda output: total_loss(scheme.loss, output, row, mask))(outputs)
        return jnp.argmin(jnp.nan_to_num(own + penalties, nan=jnp.inf)).astype(jnp.int32)

    size = max(1, profile().chunk_numbers // outputs.size)
    return lax.map(lambda pair: best(*pair), (rows, mask), batch_size=min(size, len(rows)))
