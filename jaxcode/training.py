"""Training as pure functions, for your own loop, `lax.scan` or `vmap`.

`init` and `step` train any decoder on fixed rows. `init_centres` and `update_centres` train centres
on a stream.

>>> import jaxcode as jc
>>> rows = jnp.linspace(0, 1, 50)[:, None] * jnp.array([[1.0, 2.0]])
>>> scheme = jc.Scheme(jc.sets.Ball(1), jc.decoders.MLP([1, 2], key=0))
>>> state = jc.training.init(scheme, rows, key=0, steps=300)
>>> for _ in range(300):
...     state, error = jc.training.step(state, rows[state.batch], state.batch)
>>> bool(error < 1e-3)
True
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxcode._arguments import as_key, whole
from jaxcode._binding import in_context, out_of_context
from jaxcode._core import (
    Mask,
    Pytree,
    cast_floats,
    divide,
    is_integer,
    is_traced,
    is_tracing,
    kernel,
    magnitude,
    observed,
    public,
    static,
    static_kernel,
)
from jaxcode._encoding import Problem
from jaxcode._learning.gradient import descent
from jaxcode._learning.gradient.initialisation import (
    TRIAL_ROWS,
    open_training,
    start_near,
    trains_anywhere,
)
from jaxcode._learning.gradient.trainer import planned_steps
from jaxcode._learning.online_centres import Centres, init_centres, update_centres
from jaxcode._learning.principal_axes import moments, sample_size
from jaxcode._learning.starts import rows_for_starts, start_count
from jaxcode._origin import uncentred
from jaxcode._rows import (
    Form,
    Glimpse,
    Labels,
    Rows,
    as_array,
    gathered,
    in_two_parts,
    is_narrowed,
    less,
    repeated,
    require_finite,
    require_finite_context,
)
from jaxcode._scheme import Scheme
from jaxcode._union import require_single
from jaxcode.decoders import Norms
from jaxcode.decoders._budget import limits_of
from jaxcode.sets._codes import as_vectors

__all__ = ["Centres", "State", "init", "init_centres", "step", "update_centres"]


class State(Pytree):
    """All that training carries from step to step, so it is all that a checkpoint needs.

    Attributes:
        codes: one for each training row.
    """

    codes: Float[Array, "rows k"]
    _descent: descent.Descent
    _state: descent.State
    _order: Int[Array, " rows"]
    _key: Array
    batch_size: int = static()
    # If the rows lose an origin: its nearest row in the working type, and what that leaves of it.
    _origin: Float[Array, "2 d"] | None = None
    _columns: Labels | None = static(default=None)

    @property
    def step(self) -> Int[Array, ""]:
        """How many steps have been taken."""
        return self._state.step

    @property
    def batch(self) -> Int[Array, " batch_size"]:
        """The rows that are due next. Each pass gives every row once, in new company."""
        return _batch(self)

    @property
    def scheme(self) -> Scheme:
        """The scheme as it stands, with means of the codes as its starts."""
        if self.codes.ndim > 2:
            return jax.vmap(lambda state: state.scheme)(self)
        scheme = self._descent.scheme
        kept = self._order[: rows_for_starts(scheme)]
        count = min(start_count(scheme), len(kept))
        scheme = self._descent.trained(self._state.parameters, self.codes[kept], count)
        scheme = scheme if self._origin is None else uncentred(scheme, _origin_of(self))
        return scheme if self._columns is None else scheme.replace(columns=self._columns)


@public
def init(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    key: PRNGKeyArray | int,
    steps: int | None = None,
    batch_size: int = 128,
    optimizer: optax.GradientTransformation | None = None,
    budget: Norms | None = None,
    mask: ArrayLike | None = None,
    context: PyTree = None,
) -> State:
    """Prepare to train a scheme by the gradient method of `fit`. It works under `vmap`.

    Args:
        scheme, key, batch_size, optimizer, budget, mask, context: as for `fit`.
        data: all the training rows. They are moved to the device once, to lay out the first codes.
        steps: the default optimizer anneals to a standstill after so many, so give the number that
            you will take. Unlike `fit`, this holds no rows out and never doubles that number.

    Returns:
        The `State` before any step, with `codes` of shape (rows, k).
    """
    scheme, checked = _checked(scheme, data, mask, context)
    require_single(scheme, "training")
    origin = None
    if not (is_traced((scheme, checked)) or is_tracing()):
        require_finite(checked)
        require_finite_context(checked)
        if is_narrowed(checked.values) and trains_anywhere(scheme, budget, optimizer):
            origin = Glimpse.of(checked.values, checked.mask).origin()
    parts = None if origin is None else jnp.asarray(in_two_parts(origin, checked.dtype))
    scheme = start_near(scheme, origin)
    rows, given, contexts = _flat(checked, origin)
    count = len(rows)
    key = as_key(key)
    size = min(whole("batch_size", batch_size), count)
    steps = planned_steps(steps, count, size)
    limits = None if budget is None else limits_of(budget, scheme.decoder)
    if given is not None:
        means = divide(jnp.sum(given * observed(rows, given)[0], 0), jnp.sum(given, 0))
        rows = jnp.where(given > 0, rows, means[None])

    order = jax.random.permutation(jax.random.fold_in(key, 1), count)
    sample = order[jnp.arange(sample_size(count, rows.shape[1])) % count]
    summary = moments(rows[sample])
    flat = Rows(rows, form=checked.form).carrying(mask=given, context=contexts)
    trial = jax.tree.map(lambda part: part[sample[:TRIAL_ROWS]], flat)
    rescale = optimizer is None
    scheme, codes = open_training(scheme, flat, summary, trial, key, limits, rescale=rescale)
    unit = jnp.where(summary.spread > 0, summary.spread, magnitude(summary.mean))
    fixed = cast_floats((scheme.replace(starts=None), limits), rows.dtype)
    plan = descent.Descent(*fixed, unit, jnp.int32(steps), optimizer)
    codes = as_vectors(scheme.codebook, codes, rows.dtype)
    state = State(
        codes,
        plan.replace(scheme=out_of_context(plan.scheme)),
        descent.first_state(plan),
        order,
        jax.random.key_data(key),
        size,
        parts,
        checked.columns,
    )
    return jax.tree.map(jnp.copy, state)  # So that donating it harms nothing of the caller's.


@public
def step(
    state: State,
    rows: Float[ArrayLike, "batch ..."],
    indices: Int[ArrayLike, " batch"],
    *,
    mask: ArrayLike | None = None,
    context: PyTree = None,
) -> tuple[State, Float[Array, ""]]:
    """Move the decoder and the codes of these rows. Other rows' codes stay as they are.

    This is one step of the gradient method of `fit`. Under `lax.scan`, or your own `jit` that
    donates the state, its cost does not grow with the number of training rows. A row that is not
    finite makes the state NaN.

    Args:
        state: from `init` or an earlier step.
        rows: `data[indices]`.
        indices: which training rows these are; `state.batch`, or any of your own.
        mask: `mask[indices]`, if there is a mask.
        context: those rows' share of it. Its shapes may differ from those in `init`, so the rows
            may be samples of a field's points.

    Returns:
        The new state, and the rows' mean error before the step.
    """
    if not isinstance(state, State):
        raise ValueError(
            f"state must come from jaxcode.training.init, not be a {type(state).__name__}"
        )
    _, batch = _checked(state._descent.scheme, rows, mask, context, state._columns)
    flat, given, contexts = _flat(batch, None if state._origin is None else _origin_of(state))
    which = gathered(as_array(indices, "indices"))
    if which.shape != (len(flat),) or not is_integer(which):
        raise ValueError(
            f"indices must be {len(flat)} row numbers, not {which.dtype}{list(which.shape)}"
        )
    if not is_traced(which) and not all(0 <= row < len(state.codes) for row in which.tolist()):
        raise ValueError(
            f"indices must lie from 0 to {len(state.codes) - 1}, the last training row"
        )
    return _step(state, flat, which, given, contexts, batch.form)


def _checked(
    scheme: Scheme,
    data: ArrayLike,
    mask: ArrayLike | None,
    context: PyTree,
    columns: Labels | None = None,
) -> Problem:
    scheme = scheme.replace(columns=columns) if columns else scheme
    scheme, rows = Problem.of(scheme, data, mask=mask, context=context)
    rows = rows.whole(gaps=True)
    if not len(rows):
        raise ValueError("jaxcode.training takes at least one row")
    Problem(scheme, rows).require_valid()
    return Problem(scheme, rows)


def _origin_of(state: State) -> Any:
    """In float64, unless the state is traced."""
    parts: Any = state._origin
    return parts.sum(0) if is_traced(parts) else np.asarray(parts, float).sum(0)


def _flat(
    rows: Rows, origin: Any
) -> tuple[Float[Array, "rows d"], Mask, Float[Array, "rows c"] | None]:
    """The rows less the origin, their mask and their context."""
    is_late = is_traced(origin)
    values = (
        rows.values if origin is None or is_late else less(Rows(rows.values), origin).whole().values
    )
    flat, *beside = (
        None if part is None else jnp.asarray(part, rows.dtype).reshape(len(rows), -1)
        for part in (values, repeated(rows.mask, len(rows)), repeated(rows.context, len(rows)))
    )
    return flat - origin[None] if is_late else flat, *beside  # type: ignore[return-value]


@kernel
def _batch(state: State) -> Int[Array, " batch_size"]:
    # The shuffled rows form a lane for each place in a batch, and each pass turns the lanes.
    count = len(state.codes)
    size = state.batch_size
    length = -(-count // size)
    key = jax.random.fold_in(as_key(state._key), state.step // length + 2)
    places = (state.step + jax.random.randint(key, (size,), 0, length, jnp.int32)) % length
    return state._order[(jnp.arange(size) * length + places) % count]


@static_kernel("form")
def _step(
    state: State, rows: Array, which: Array, mask: Mask, context: Array | None, form: Form | None
) -> tuple[State, Float[Array, ""]]:
    plan, inner = state._descent, state._state
    plan = plan.replace(scheme=in_context(plan.scheme, form))
    rows, mask, context = cast_floats((observed(rows, mask)[0], mask, context), state.codes.dtype)
    batch = descent.Batch(rows, mask, state.codes[which], context)
    batch = batch._replace(codes=plan.recode(inner, batch, batch.codes))
    due = inner.step % descent.ROUND == 0
    probes = descent.Probes(batch.codes, context)
    inner = lax.cond(due, lambda: plan.measure(inner, batch, probes), lambda: inner)
    inner, codes, error = plan.advance(inner, plan.metric(inner), batch)
    return state.replace(codes=state.codes.at[which].set(codes), state=inner), error * plan.unit**2
