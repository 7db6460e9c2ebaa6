"""Loops that seldom wait. On a GPU, the host makes each test of a loop whose length is unknown."""

from collections.abc import Callable
from typing import TypeVar

from jax import lax
from jaxtyping import Array, Bool

from jaxcode._core.device import profile
from jaxcode._core.numerics import choose

T = TypeVar("T")


def repeat_while(
    going: Callable[[T], Bool[Array, ""]], step: Callable[[T], T], state: T, most: object = None
) -> T:
    """`lax.while_loop`, which on an accelerator takes several steps for each test.

    Steps past the end are computed and dropped. If `going` is sure to end the loop within `most`
    steps, and that is a small int, no test is made at all.
    """
    steps = profile().steps_per_test
    if steps == 1:
        return lax.while_loop(going, step, state)

    def burst(state: T, steps: int = steps) -> T:
        return lax.fori_loop(0, steps, lambda _, now: choose(going(now), step(now), now), state)

    if isinstance(most, int) and most <= steps:
        return burst(state, most)
    return lax.while_loop(going, burst, state)
