"""A round of joint descent on a decoder and the stored codes of some rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._encoding.exhaustive import Exhaustive
from jaxcode._encoding.quadratic import Metric, as_metric, gauss_newton, newton_step
from jaxcode._learning import relative_adam
from jaxcode._nearest import nearest, tabulate
from jaxcode._numerics import cast_floats, choose, divide, static_kernel
from jaxcode._scheme import Scheme
from jaxcode.decoders._budget import Limits, project
from jaxcode.sets import Set
from jaxcode.sets._balls import shrink

_HOLD = 0.03  # The share of training for which codes wait until the decoder has adapted to them.
_REACH = 0.022  # The longest step of a code, as a share of the codebook's diameter.


class State(NamedTuple):
    """All that training carries from one round to the next, apart from the codes."""

    parameters: Any
    optimizer: Any
    curvature: Float[Array, "k k"]  # A running mean of the Gauss-Newton matrix.
    step: Int[Array, ""]


@static_kernel("optimizer", "dtype")
def first_state(scheme: Scheme, optimizer: Any, dtype: Any) -> State:
    """The state before any step."""
    parameters = cast_floats(scheme.decoder._trainable, dtype)
    dim = 0 if Exhaustive()._applies(scheme) else scheme.codebook.dim
    memory = optimizer.init(parameters) if optimizer else relative_adam.init(parameters, dtype)
    return State(parameters, memory, jnp.zeros((dim, dim), dtype), jnp.int32(0))


@static_kernel("optimizer")
def descend(
    scheme: Scheme,
    optimizer: Any,
    limits: Limits | None,
    state: State,
    rows: Float[Array, "block d"],
    codes: Float[Array, "block k"],
    batches: Int[Array, "round batch"],
    steps: Int[Array, ""],
    unit: Float[Array, ""],
) -> tuple[State, Float[Array, "block k"], Float[Array, ""]]:
    """Take a step for each batch, until `steps` have been taken in all.

    One backward pass serves both the decoder and the batch's codes. Codes keep no momentum, so
    those outside the batch never move.

    Returns:
        The state, the codes, and the mean error of the batches in units of `unit` squared.
    """
    (scheme, limits), first = cast_floats((scheme, limits), rows.dtype), batches[0]

    def at(parameters: Any) -> Scheme:
        return scheme.replace(decoder=scheme.decoder._trained(parameters))

    def loss(parameters: Any, codes: Array, rows: Array) -> tuple[Array, Array]:
        errors = jnp.sum(((_outputs(at(parameters), codes) - rows) / unit) ** 2, 1)
        return jnp.mean(errors), errors

    present, search = at(state.parameters), Exhaustive()
    exact = search._applies(scheme)
    if exact:
        table = search._prepare(present, rows.dtype, False)
        found = search._solve(present, table, rows, None, jnp.ones(len(rows), bool))
        codes = scheme.codebook._select(found.codes, rows.dtype)
    else:
        if not scheme.codebook.convex:
            codes = _jump(present, rows, codes)
        curvature = gauss_newton(present, codes[first[:8]], unit)
        curvature = jnp.where(state.step == 0, curvature, (curvature + state.curvature) / 2)
        state = state._replace(curvature=curvature)
        # Half of the Gauss-Newton step is safe for rows that curve more than the mean.
        metric = as_metric(2 * curvature + 2e-4 * jnp.diag(jnp.diag(curvature)))

    if optimizer is None:
        calibrated = relative_adam.calibrate(
            state.optimizer,
            lambda parameters: _outputs(at(parameters), codes[first]) / unit,
            state.parameters,
            rows[first] / unit,
            jax.random.key(state.step),
        )
        state = state._replace(optimizer=calibrated)

    def step(index: Array, carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, codes, total = carry
        batch = batches[index]
        own, targets = codes[batch], rows[batch]
        differentiate = jax.value_and_grad(loss, (0, 1), has_aux=True)
        (value, errors), (gradient, slopes) = differentiate(state.parameters, own, targets)
        done = (state.step.astype(rows.dtype) + 0.5) / steps.astype(rows.dtype)
        if not exact:
            moved = _step_codes(scheme.codebook, metric, own, errors, slopes * len(batch))
            codes = codes.at[batch].set(jnp.where(done > _HOLD, moved, own))
        if optimizer is None:
            updates, memory = relative_adam.update(
                gradient, state.optimizer, done, projected=any(limits or ())
            )
        else:
            # The user's optimizer sees the mean error itself, in the data's units.
            gradient = jax.tree.map(lambda x: x * unit**2, gradient)
            updates, memory = optax.with_extra_args_support(optimizer).update(
                gradient,
                state.optimizer,
                state.parameters,
                value=value * unit**2,
                grad=gradient,
                value_fn=lambda parameters: loss(parameters, own, targets)[0] * unit**2,
            )
        parameters = optax.apply_updates(state.parameters, updates)
        if limits is not None:
            parameters = project(at(parameters).decoder, limits)._trainable
        return State(parameters, memory, state.curvature, state.step + 1), codes, total + value

    count = jnp.minimum(len(batches), steps - state.step)
    start = state, codes, jnp.zeros((), rows.dtype)
    state, codes, total = lax.fori_loop(jnp.int32(0), count, step, start)
    # The last update has met no batch yet, so its parameters are checked here.
    check = sum(jnp.sum(leaf * 0) for leaf in jax.tree.leaves(state.parameters))
    return state, codes, total / count.astype(rows.dtype) + check


def _outputs(scheme: Scheme, codes: Float[Array, "batch k"]) -> Float[Array, "batch d"]:
    """The decoded rows, with a derivative that passes straight through the domain's projection P.

    An output y that P clips would otherwise never return. The error's gradient becomes that of
    |y - z|^2 - |y - P y|^2, which is convex in y, at least the error, and 0 where that is.
    """
    free = jax.vmap(scheme.replace(domain=None)._row)(codes)
    if scheme.domain is None:
        return free
    fixed = lax.stop_gradient(free)
    return scheme.domain._project(fixed) + (free - fixed)


def _jump(
    scheme: Scheme, rows: Float[Array, "block d"], codes: Float[Array, "block k"]
) -> Float[Array, "block k"]:
    """Let each row take over a code that suits it better. Short steps cannot cross a gap in H."""
    offered = codes[:: -(-len(codes) // 256)]
    table = tabulate(jax.vmap(scheme._row)(offered))
    found = nearest(table, rows)
    own = jnp.sum((rows - jax.vmap(scheme._row)(codes)) ** 2, 1)
    return choose(jnp.sum((rows - table.points[found]) ** 2, 1) < own, offered[found], codes)


def _step_codes(
    codebook: Set,
    metric: Metric,
    codes: Float[Array, "batch k"],
    errors: Float[Array, " batch"],
    gradients: Float[Array, "batch k"],
) -> Float[Array, "batch k"]:
    """A Newton step in the shared metric, which needs no learning rate."""
    targets, promised = jax.vmap(lambda h, g: newton_step(codebook, metric, h, g))(codes, gradients)
    # No step can gain more than the whole error; one that promises more is too long.
    moves = (targets - codes) * jnp.minimum(1, divide(errors, promised))[:, None]
    return codebook._project(codes + shrink(moves, _REACH * codebook.diameter))
