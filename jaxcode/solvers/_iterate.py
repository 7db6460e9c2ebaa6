"""`Method`, which is one row's iteration, and the search loop that runs it for a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxcode._core import choose, profile, where

Row = TypeVar("Row")
State = TypeVar("State")


class Method(ABC, Generic[Row, State]):
    """An iteration for one row. A `Row` holds its fixed arrays, and a `State` those that change."""

    @abstractmethod
    def init(self, row: Row) -> State:
        """The state before the first step."""

    @abstractmethod
    def step(self, row: Row, state: State) -> State:
        """The state one step later."""

    @abstractmethod
    def done(self, state: State) -> Bool[Array, ""]:
        """Whether to take no further step. It must come true within a cap on the steps."""


def iterate(
    method: Method[Row, State], rows: Row, wanted: Bool[Array, " rows"], block: int
) -> State:
    """Run the method until each wanted row is done. The others keep their first state.

    Args:
        rows: a pytree of arrays that have an entry for each row.
        block: how many rows take a step together.
    """
    states = jax.vmap(method.init)(rows)
    done = jax.vmap(method.done)
    step = jax.vmap(method.step)
    return _search(step, done, rows, states, wanted & ~done(states), block)


def update_rows(
    update: Callable[[Row, State], State],
    rows: Row,
    states: State,
    wanted: Bool[Array, " rows"],
    block: int,
) -> State:
    """Update the state of each wanted row once: the loop for a method that has a single step."""
    return _search(jax.vmap(update), lambda _: jnp.bool_(True), rows, states, wanted, block, 1)


def _search(
    step: Callable[[Row, State], State],
    done: Callable[[State], Array],
    rows: Row,
    states: State,
    going: Bool[Array, " rows"],
    block: int,
    steps_per_test: int | None = None,
) -> State:
    """Take the first rows that are not done, step them and put them back, until none is left.

    A vmapped loop would step every row until the slowest is done.
    """
    count = len(going)
    steps = steps_per_test or profile().steps_per_test
    if count <= block:

        def advance_all(carry: tuple[Array, State]) -> tuple[Array, State]:
            going, states = carry
            stepped = step(rows, states)
            return going & ~done(stepped), choose(going, stepped, states)

        return _repeat(lambda carry: jnp.any(carry[0]), advance_all, (going, states), steps)[1]

    # The rows that are to be run, and then `count` for no row.
    queue = lax.sort(where(going, jnp.arange(count, dtype=jnp.int32), count))

    def advance(carry: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
        chosen, taken, states = carry
        # The last blocks are filled with copies of their first row, whose results are dropped.
        sources = where(chosen < count, chosen, jnp.minimum(jnp.min(chosen), count - 1))
        stepped = step(*jax.tree.map(lambda whole: _take(whole, sources), (rows, states)))
        states = jax.tree.map(lambda whole, part: _put(whole, chosen, part), states, stepped)
        leaving = done(stepped) & (chosen < count)
        places = taken + lax.cumsum(leaving.astype(jnp.int32))
        following = queue.at[places].get(mode="fill", fill_value=count, wrap_negative_indices=False)
        return where(leaving, following, chosen), places[-1], states

    first = queue[:block], jnp.int32(block - 1), states
    return _repeat(lambda carry: jnp.min(carry[0]) < count, advance, first, steps)[2]


def _repeat(
    going: Callable[[State], Array], advance: Callable[[State], State], carry: State, steps: int
) -> State:
    """Advance so many steps for each test. A step past the end changes nothing."""

    def burst(carry: State) -> State:
        return lax.fori_loop(0, steps, lambda _, now: advance(now), carry)

    return lax.while_loop(going, advance if steps == 1 else burst, carry)


def _take(whole: Array, places: Array) -> Array:
    return jnp.asarray(whole).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _put(whole: Array, places: Array, part: Array) -> Array:
    return whole.at[places].set(part, mode="drop", wrap_negative_indices=False)
