"""Iterate on a fixed number of rows at a time, so that finished rows cost nothing.

A vmapped loop runs until its slowest row ends. Here a finished row hands its slot to the next
row in the queue. Shapes stay static, so it works under `jit`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from jaxcode._core import LoopState, choose, is_small_job, profile

State = TypeVar("State")
Result = TypeVar("Result")


class _Pool(NamedTuple):
    rows: Int[Array, " slots"]  # The row in each slot; in an idle one, the number of rows.
    states: PyTree
    taken: Int[Array, ""]  # How much of the queue has been handed out.
    results: PyTree


def run_pool(
    begin: Callable[[Int[Array, " slots"]], State],
    advance: Callable[[Int[Array, " slots"], State, Bool[Array, " slots"]], tuple[State, Array]],
    finish: Callable[[State], Result],
    wanted: Bool[Array, " rows"],
    slots: int,
    steps_per_test: int = 1,
) -> Result:
    """Run each wanted row from `begin` until `advance` says that it is done.

    Args:
        begin: the first states of these rows.
        advance: given rows, their states and which slots are busy, the states one step later and
            which are done. It must cap a row's steps.
        finish: what to keep of the final states. Rows that are not wanted get zeros.
        wanted: which rows to run.
        slots: how many rows to hold at a time.
        steps_per_test: how many steps to take before asking again whether any row is left.
    """
    count = len(wanted)
    if count <= slots:
        return _run_together(begin, advance, finish, wanted, steps_per_test)
    queue = _positions(wanted, count)

    def step(pool: _Pool) -> _Pool:
        busy = pool.rows < count
        states, done = advance(jnp.minimum(pool.rows, count - 1), pool.states, busy)
        done &= busy
        results = _store(pool.results, jnp.where(done, pool.rows, count), finish(states))
        places = pool.taken + jnp.cumsum(done, dtype=jnp.int32) - 1
        rows = jnp.where(done, queue.at[places].get(mode="fill", fill_value=count), pool.rows)
        states = choose(done, begin(jnp.minimum(rows, count - 1)), states)
        return _Pool(rows, states, pool.taken + jnp.sum(done, dtype=jnp.int32), results)

    states = begin(jnp.minimum(queue[:slots], count - 1))
    pool = _Pool(queue[:slots], states, jnp.int32(slots), _zeros(finish(states), count))
    burst = _repeated(step, steps_per_test)
    return lax.while_loop(lambda pool: jnp.any(pool.rows < count), burst, pool).results


def _run_together(
    begin: Callable[[Array], State],
    advance: Callable[[Array, State, Array], tuple[State, Array]],
    finish: Callable[[State], Result],
    wanted: Bool[Array, " rows"],
    steps_per_test: int,
) -> Result:
    """`run_pool` with a slot for every row, which needs no queue."""
    rows = jnp.arange(len(wanted), dtype=jnp.int32)

    def step(pool: LoopState) -> LoopState:
        busy, states, results = pool
        moved, done = advance(rows, states, busy)
        return busy & ~done, moved, choose(busy & done, finish(moved), results)

    states = begin(rows)
    pool = wanted, states, _zeros(finish(states), len(rows))
    return lax.while_loop(lambda pool: jnp.any(pool[0]), _repeated(step, steps_per_test), pool)[2]


def _repeated(step: Callable[[State], State], times: int) -> Callable[[State], State]:
    """Several steps as one. A pool's step stores nothing once all its rows are done."""
    if times == 1:
        return step
    return lambda pool: lax.fori_loop(0, times, lambda _, now: step(now), pool)


def on_busy_slots(
    function: Callable[..., Result],
    busy: Bool[Array, " slots"],
    fractions: tuple[int, ...],
    *arguments: Any,
) -> Result:
    """Apply a costly function to the smallest part of the slots that holds all the busy ones.

    Besides the whole, the parts are one over each of the rising `fractions`. Each is compiled,
    which a small job does not repay.
    """
    if is_small_job() or not fractions:
        return function(*arguments)
    slots = len(busy)
    sizes = [slots // fraction for fraction in fractions if slots // fraction >= 16]

    def on_part(size: int) -> Result:
        which = _positions(busy, size)
        results = function(*jax.tree.map(lambda x: x[which], arguments))
        return _store(_zeros(results, slots), which, results)

    parts = [functools.partial(on_part, size) for size in sizes]
    fitting = jnp.sum(jnp.sum(busy) <= jnp.array(sizes, jnp.int32))
    return lax.switch(fitting, [lambda: function(*arguments), *parts])


def on_wanted_rows(
    function: Callable[[Int[Array, " slots"]], Result],
    wanted: Bool[Array, " rows"],
    slots: int,
    results: Result,
) -> Result:
    """Overwrite the results of the wanted rows, which `function` is given a few at a time."""
    slots = min(slots, len(wanted))
    total = jnp.sum(wanted, dtype=jnp.int32)
    queue = _positions(wanted, len(wanted))

    def step(state: tuple[Array, Result]) -> tuple[Array, Result]:
        done, results = state
        # The last block is filled by repeating its last row.
        which = queue[jnp.minimum(done + jnp.arange(slots, dtype=jnp.int32), total - 1)]
        return done + slots, _store(results, which, function(which))

    return lax.while_loop(lambda state: state[0] < total, step, (jnp.int32(0), results))[1]


def slots_for(numbers: int) -> int:
    """How many rows to finish at a time, if each holds this many numbers and may be slow."""
    return profile().finish_rows.count(numbers)


def _positions(mask: Bool[Array, " n"], size: int) -> Int[Array, " size"]:
    """Where the mask is true, padded with its length."""
    places = jnp.where(mask, jnp.cumsum(mask, dtype=jnp.int32) - 1, size)
    return _store(
        jnp.full(size, len(mask), jnp.int32), places, jnp.arange(len(mask), dtype="int32")
    )


def _zeros(like: Result, count: int) -> Result:
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), like)


def _store(kept: Result, places: Int[Array, " n"], values: Result) -> Result:
    return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), kept, values)
