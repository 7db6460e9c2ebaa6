"""`Method`, which is one row's iteration, and the search loop that runs it for a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxcode._core import choose, profile, where

Row = TypeVar("Row")
State = TypeVar("State")


class Method(ABC, Generic[Row, State]):
    """An iteration for one row. A `Row` holds its fixed arrays, and a `State` those that change."""

    has_costly_steps = False  # Then an accelerator tests after each, since it would waste the rest.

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
    steps = 1 if method.has_costly_steps else profile().steps_per_test
    return step_blocks(step, done, rows, states, wanted & ~done(states), block, steps)


def update_rows(
    update: Callable[[Row, State], State],
    rows: Row,
    states: State,
    wanted: Bool[Array, " rows"],
    block: int,
) -> State:
    """Update the state of each wanted row once: the loop for a method that has a single step."""
    return step_blocks(jax.vmap(update), lambda _: jnp.bool_(True), rows, states, wanted, block)


def step_blocks(
    step: Callable[[Row, State], State],
    done: Callable[[State], Array],
    rows: Row,
    states: State,
    going: Bool[Array, " rows"],
    block: int,
    steps: int = 1,
) -> State:
    """Take the first rows that are not done, step them and put them back, until none is left.

    A vmapped loop would step every row until the slowest is done. `steps` are taken for each test.
    """
    count = len(going)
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
        stepped = step(*_take((rows, states), sources))
        states = _put(states, chosen, stepped)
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


def _take(arrays: State, places: Int[Array, " block"]) -> State:
    """`array[places]` for each array, in a third of the equations that indexing takes."""
    indices = places[:, None]

    def take(array: Array) -> Array:
        axes = lax.GatherDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
        return lax.gather(array, indices, axes, (1, *array.shape[1:]), mode="promise_in_bounds")

    return jax.tree.map(take, arrays)


def _put(arrays: State, places: Int[Array, " block"], parts: State) -> State:
    """Likewise `array.at[places].set(part)`. A place past the end is dropped."""
    indices = places[:, None]

    def put(array: Array, part: Array) -> Array:
        axes = lax.ScatterDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
        return lax.scatter(array, indices, part.astype(array.dtype), axes, mode="drop")

    return jax.tree.map(put, arrays, parts)
