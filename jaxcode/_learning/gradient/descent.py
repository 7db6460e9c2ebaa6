"""Joint descent on a decoder and the stored codes of some rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxcode._core import (
    LoopState,
    Mask,
    Pytree,
    cast_floats,
    choose,
    divide,
    entries,
    is_integer,
    kernel,
    relative,
    repeat_while,
    squared_error,
    static,
    steering,
    steers_fast,
)
from jaxcode._learning.gradient import relative_adam
from jaxcode._learning.starts import mean_starts
from jaxcode._nearest import nearest, tabulate
from jaxcode._scheme import Scheme, decode_rows, output_domain
from jaxcode.decoders._budget import Limits, confine, project
from jaxcode.decoders._context import given
from jaxcode.losses import Loss
from jaxcode.losses._loss import total_loss
from jaxcode.sets import Set
from jaxcode.sets._balls import shrink
from jaxcode.sets._codes import Codes, as_vectors, compact
from jaxcode.solvers import Beam, Exhaustive, Solver
from jaxcode.solvers._curvature import (
    Metric,
    as_metric,
    gauss_newton,
    loss_stiffness,
)
from jaxcode.solvers._newton_step import newton_step
from jaxcode.solvers._solver import Batch as SolverBatch
from jaxcode.solvers._solver import applies

ROUND = 20  # Steps between measurements of the decoder's curvature and sensitivity.
_HOLD = 0.03  # The share of training for which codes wait until the decoder has adapted to them.
_REACH = 0.022  # The longest step of a code, as a share of the codebook's diameter.
_STEEPEST = 10
_MEASURED = 4  # The batches of a round that give its risk, if its steps take fast products.


class State(NamedTuple):
    """All that training carries from one step to the next, apart from the codes."""

    parameters: PyTree
    optimizer: PyTree
    curvature: Float[Array, "k k"]  # A running mean of the Gauss-Newton matrix.
    step: Int[Array, ""]


class Batch(NamedTuple):
    """Some rows and their codes.

    Attributes:
        shares: of the whole batch, if devices divide it.
        owners: if the rows are samples of longer ones, which of the codes each sample has.
    """

    rows: Float[Array, "batch d"]
    mask: Mask
    codes: Codes
    context: Float[Array, "batch c"] | None = None
    shares: Float[Array, " batch"] | None = None
    owners: Int[Array, " batch"] | None = None


class Probes(NamedTuple):
    """Some typical codes, and their rows' contexts."""

    codes: Codes
    context: Float[Array, "probes c"] | None


class Descent(Pytree):
    """What stays the same throughout training, and the two things that it does.

    Attributes:
        unit: the rows' spread, in which residuals are measured.
        steps: how many the default optimizer anneals over.
        axes: those of the mesh, if each device holds a part of every batch.
    """

    scheme: Scheme
    limits: Limits | None
    unit: Float[Array, ""]
    steps: Int[Array, ""]
    optimizer: optax.GradientTransformation | None = static()
    axes: tuple[str, ...] = static(default=())

    def __post_init__(self) -> None:
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise ValueError(f"optimizer must be like optax.adam(1e-3), not {self.optimizer!r}")

    @property
    def exact(self) -> bool:
        """Whether codes are found by a search of a finite codebook, and take no steps."""
        return self._search is not None

    @property
    def _search(self) -> Solver | None:
        return next(
            (solver for solver in (Beam(), Exhaustive()) if applies(solver, self.scheme)), None
        )

    def at(self, parameters: PyTree) -> Scheme:
        """The scheme with these parameters, in the working type."""
        scheme = cast_floats(self.scheme, self.unit.dtype)
        return scheme.replace(decoder=scheme.decoder.with_weights(parameters))

    def trained(self, parameters: PyTree, codes: Codes | np.ndarray, count: int) -> Scheme:
        """The user's scheme with these parameters, within its limits, and starts from codes."""
        decoder = self.scheme.decoder.with_weights(parameters)
        decoder = decoder if self.limits is None else confine(decoder, self.limits)
        starts = mean_starts(self.scheme.codebook, self._vectors(codes), count)
        return self.scheme.replace(decoder=decoder, starts=starts)

    def _vectors(self, codes: Any) -> Float[Array, "batch k"]:
        return as_vectors(self.scheme.codebook, codes, self.unit.dtype)

    def _like(self, old: Codes, new: Codes) -> Codes:
        """New codes in the form of the old: `fit` keeps indices, and `training.State` vectors."""
        return compact(self.scheme.codebook, new) if is_integer(old) else self._vectors(new)

    def recode(self, state: State, block: Batch, offered: Codes) -> Codes:
        """Codes that short steps could not reach: the best of a finite set, or across a gap."""
        scheme = self.at(state.parameters)
        mask = relative(block.mask)
        if (search := self._search) is not None:
            rows = SolverBatch(
                block.rows, jnp.ones(len(block.rows), bool), None, mask, block.context
            )
            best = search.solve(scheme, search.prepare(scheme, rows.spec), rows)
            return self._like(block.codes, best.codes)
        if scheme.codebook.convex or block.context is not None:  # Rows then share no outputs.
            return block.codes
        table = tabulate(decode_rows(scheme, offered, self.unit.dtype))
        found = nearest(table, block.rows, True, mask)
        decoded = decode_rows(scheme, block.codes, self.unit.dtype)
        old, new = (
            total_loss(scheme.loss, x, block.rows, mask) for x in (decoded, table.points[found])
        )
        better = new < old
        return choose(better, offered[found], block.codes)

    def measure(self, state: State, batch: Batch, probes: Probes) -> State:
        """Refresh the curvature and the optimizer's step sizes, at some typical codes."""
        scheme = self.at(state.parameters)
        codes, context = self._vectors(probes.codes), probes.context
        if not self.exact:
            curvature = gauss_newton(scheme, codes[:8], self.unit, entries(context, slice(8)))
            curvature = jnp.where(state.step == 0, curvature, (curvature + state.curvature) / 2)
            state = state._replace(curvature=curvature)
        if self.optimizer is not None:
            return state
        error, _ = self._loss(
            state.parameters, batch.codes, batch._replace(mask=relative(batch.mask))
        )
        stiffness = loss_stiffness(scheme, _outputs(scheme, codes, context), self.unit)
        calibrated = relative_adam.calibrate(
            state.optimizer,
            lambda parameters: (
                stiffness * _outputs(self.at(parameters), codes, context) / self.unit
            ),
            state.parameters,
            jnp.sqrt(len(codes) * error),
            jax.random.key(state.step),
        )
        return state._replace(optimizer=calibrated)

    def metric(self, state: State) -> Metric | None:
        """The metric in which all codes step, until the next `measure`."""
        # Half of the Gauss-Newton step is safe for rows that curve more than the mean.
        matrix = 2 * state.curvature + 2e-4 * jnp.diag(jnp.diag(state.curvature))
        return None if self.exact else as_metric(matrix)

    def advance(
        self, state: State, metric: Metric | None, batch: Batch
    ) -> tuple[State, Array, Array]:
        """One step: the new state, the batch's new codes, and its mean error in squared units.

        One backward pass serves both the decoder and the codes. Codes keep no momentum.
        """
        codes = self._vectors(batch.codes)
        square = self.unit**2
        differentiate = jax.value_and_grad(self._loss, (0, 1), has_aux=True)
        with steering():
            (value, errors), (gradient, slopes) = differentiate(state.parameters, codes, batch)
        done = (state.step.astype(codes.dtype) + 0.5) / self.steps.astype(codes.dtype)
        if metric is not None:
            weights = jnp.ones_like(errors) if batch.mask is None else jnp.mean(batch.mask, 1)
            shares = weights / len(codes) if batch.shares is None else weights * batch.shares
            codebook = self.at(state.parameters).codebook
            errors, slopes = divide(errors, weights), divide(slopes, shares[:, None])
            codes = jnp.where(
                done > _HOLD, _step_codes(codebook, metric, codes, errors, slopes), codes
            )
        if self.optimizer is None:
            projected = any(self.limits or ())
            updates, memory = relative_adam.update(
                gradient, state.optimizer, done, projected=projected
            )
        else:
            # The user's optimizer sees the mean error itself, in the data's units.
            gradient = jax.tree.map(lambda x: x * square, gradient)
            updates, memory = optax.with_extra_args_support(self.optimizer).update(
                gradient,
                state.optimizer,
                state.parameters,
                value=value * square,
                grad=gradient,
                value_fn=lambda parameters: self._loss(parameters, batch.codes, batch)[0] * square,
            )
        parameters = optax.apply_updates(state.parameters, updates)
        if self.limits is not None:
            limits = cast_floats(self.limits, codes.dtype)
            parameters = project(self.at(parameters).decoder, limits).trainable_weights()
        codes = batch.codes if metric is None else self._like(batch.codes, codes)
        value = self.error(state, batch) if steers_fast() else value
        return State(parameters, memory, state.curvature, state.step + 1), codes, value

    def error(self, state: State, batch: Batch) -> Float[Array, ""]:
        """The batch's mean error in squared units, at full precision."""
        return self._loss(state.parameters, batch.codes, batch)[0]

    def _loss(self, parameters: PyTree, codes: Array, batch: Batch) -> tuple[Array, Array]:
        parameters = _shared(self.axes, parameters) if self.axes else parameters
        scheme = self.at(parameters)
        outputs = _outputs(scheme, self._vectors(codes), batch.context)
        if scheme.loss is None:
            errors = squared_error((outputs - batch.rows) / self.unit, batch.mask)
        else:
            errors = _tamed(scheme.loss, outputs, batch) / self.unit**2
        if batch.shares is None:
            return jnp.mean(errors), errors
        local = batch.shares @ errors
        return lax.psum(lax.stop_gradient(local), self.axes) + (
            local - lax.stop_gradient(local)
        ), errors


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _shared(axes: tuple[str, ...], parameters: PyTree) -> Any:
    """Parameters that every device uses, so that their gradient is the sum over devices."""
    return parameters


_shared.defvjp(
    lambda axes, parameters: (parameters, None), lambda axes, _, local: (lax.psum(local, axes),)
)


@kernel
def first_state(descent: Descent) -> State:
    """The state before any step."""
    dtype = descent.unit.dtype
    dim = 1 if descent.exact else descent.scheme.codebook.dim
    parameters = cast_floats(descent.scheme.decoder.trainable_weights(), dtype)
    optimizer = descent.optimizer
    memory = optimizer.init(parameters) if optimizer else relative_adam.init(parameters, dtype)
    return State(parameters, memory, jnp.zeros((dim, dim), dtype), jnp.int32(0))


def open_round(
    descent: Descent, state: State, block: Batch, batches: Int[Array, "round batch"], probes: Probes
) -> tuple[State, Metric | None, Codes]:
    """Before a round's steps: the state as measured, its metric, and the block's new codes."""
    block = block._replace(codes=descent.recode(state, block, probes.codes))
    state = descent.measure(state, _batch(descent, block, batches[0], len(probes.codes)), probes)
    return state, descent.metric(state), block.codes


def descend(
    descent: Descent,
    state: State,
    metric: Metric | None,
    block: Batch,
    batches: Int[Array, "round batch"],
    size: int,
) -> tuple[State, Codes, Float[Array, ""]]:
    """Take a step for each batch of the block's rows, until the steps run out.

    A whole batch has `size` rows. Where devices divide it, -1 is padding.

    Returns:
        The state, the block's codes, and the mean error of the batches in squared units.
    """
    dtype = descent.unit.dtype

    def step(carry: LoopState) -> LoopState:
        index, state, codes, total = carry
        batch = _batch(descent, block._replace(codes=codes), batches[index], size)
        state, moved, value = descent.advance(state, metric, batch)
        codes = codes.at[_owners(block, batches[index])].set(
            moved, mode="drop", wrap_negative_indices=False
        )
        return index + 1, state, codes, total if steers_fast() else total + value

    count = jnp.minimum(len(batches), descent.steps - state.step)
    total = jnp.zeros((), dtype)
    if steers_fast():  # Measuring every batch at full precision would undo the gain.
        few = batches[:_MEASURED]
        errors = lax.map(
            lambda which: descent.error(state, _batch(descent, block, which, size)), few
        )
        total = jnp.mean(errors) * count.astype(dtype)
    start = jnp.int32(0), state, block.codes, total
    _, state, codes, total = repeat_while(lambda carry: carry[0] < count, step, start)
    # The last update has met no batch yet, so its parameters are checked here.
    check = sum(jnp.sum(leaf * 0) for leaf in jax.tree.leaves(state.parameters))
    return state, codes, total / count.astype(dtype) + check


def _batch(descent: Descent, block: Batch, which: Int[Array, " batch"], size: int) -> Batch:
    shares = (which >= 0).astype(descent.unit.dtype) / size if descent.axes else None
    rows, mask, context = (entries(x, which) for x in (block.rows, block.mask, block.context))
    return Batch(rows, mask, block.codes[_owners(block, which)], context, shares)


def _owners(block: Batch, which: Int[Array, " batch"]) -> Int[Array, " batch"]:
    return which if block.owners is None else block.owners[which]


def _tamed(loss: Loss, outputs: Float[Array, "batch d"], batch: Batch) -> Float[Array, " batch"]:
    """The rows' errors, with each entry's slope clipped at a multiple of the mean row's steepest.

    Poisson's is about 1e7 at a rate of 0, and one such slope would stall Adam for the whole plan.
    """

    def slopes_at(outputs: Array) -> tuple[Array, Array]:
        errors, pullback = jax.vjp(lambda x: total_loss(loss, x, batch.rows, batch.mask), outputs)
        return errors, pullback(jnp.ones_like(errors))[0]

    fixed = lax.stop_gradient(outputs)
    errors, slopes = slopes_at(fixed)
    mean = jnp.broadcast_to(jnp.mean(batch.rows, 0), outputs.shape)
    limit = _STEEPEST * jnp.max(jnp.abs(slopes_at(mean)[1]))
    slopes = jnp.where(limit > 0, jnp.clip(slopes, -limit, limit), slopes)
    return errors + jnp.sum(slopes * (outputs - fixed), 1)


def _outputs(
    scheme: Scheme, codes: Float[Array, "batch k"], context: Array | None
) -> Float[Array, "batch d"]:
    """The decoded rows, with a derivative that passes straight through the domain's projection P.

    An output y that P clips would otherwise never return. The error's gradient becomes that of
    |y - z|^2 - |y - P y|^2, which is convex in y, at least the error, and 0 where that is.
    """
    unconfined = scheme.replace(domain=None)
    free = jax.vmap(lambda code, context: given(unconfined, context).row(code))(codes, context)
    if (domain := output_domain(scheme)) is None:
        return free
    fixed = lax.stop_gradient(free)
    return domain.project(fixed) + (free - fixed)


def _step_codes(
    codebook: Set,
    metric: Metric,
    codes: Float[Array, "batch k"],
    errors: Float[Array, " batch"],
    gradients: Float[Array, "batch k"],
) -> Float[Array, "batch k"]:
    """A Newton step in the shared metric, which needs no learning rate."""
    targets, predicted = jax.vmap(lambda h, g: newton_step(codebook, metric, h, g))(
        codes, gradients
    )
    # No step can gain more than the whole error; one that promises more is too long.
    moves = (targets - codes) * jnp.minimum(1, divide(errors, predicted))[:, None]
    return codebook.project(codes + shrink(moves, _REACH * codebook.diameter))
