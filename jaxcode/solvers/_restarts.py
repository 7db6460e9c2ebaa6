"""Descents from one start or from several in turn."""

import dataclasses
from abc import abstractmethod
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcode._core import Mask, choose, where
from jaxcode.solvers._iterate import Method, iterate
from jaxcode.solvers._solver import Batch
from jaxcode.solvers._status import Status

RUNNING = -1  # In place of a `Status`, until a search has ended.
# A search that did not converge must end lower by this share to replace one that did.
_PREFERENCE = 1e-4
State = TypeVar("State")


class Start(NamedTuple):
    """One search's row, and the code from which it begins."""

    row: Float[Array, " d"]
    mask: Mask
    code: Float[Array, " k"]
    number: Int[Array, ""]  # Among the row's searches.
    max_steps: Int[Array, ""]
    context: Float[Array, " c"] | None
    study: PyTree  # What the descent has learned of the decoder in that context.


class End(NamedTuple):
    """The best point of a search so far."""

    code: Float[Array, " k"]
    error: Float[Array, ""]  # In any unit that all of the row's searches share.
    status: Int[Array, ""]
    steps: Int[Array, ""]


class Descent(Method[Start, State]):
    """A method that goes downhill from a code."""

    @abstractmethod
    def end(self, state: State) -> End:
        """Where the search stands."""

    @abstractmethod
    def is_exact(self, start: Start, end: End) -> Bool[Array, ""]:
        """Whether the row fits so well that no other search could do better."""

    def done(self, state: State) -> Bool[Array, ""]:
        return self.end(state).status != RUNNING


def descend(
    descent: Descent[Any],
    batch: Batch,
    starts: Float[Array, "rows searches k"],
    max_steps: Int[Array, "#rows"],
    block: int,
    studies: PyTree = None,
) -> End:
    """For each wanted row, the best end of its searches, with the steps of them all."""
    count = len(starts)
    limits = jnp.broadcast_to(max_steps, count).astype(jnp.int32)
    numbers = jnp.zeros(count, jnp.int32)
    rows = Start(batch.rows, batch.mask, starts, numbers, limits, batch.context, studies)
    if starts.shape[1] > 1:
        return iterate(_Restarts(descent), rows, batch.wanted, block).best
    states = iterate(descent, rows._replace(code=starts[:, 0]), batch.wanted, block)
    return jax.vmap(descent.end)(states)


class _Searches(NamedTuple):
    number: Int[Array, ""]
    state: Any
    best: End
    done: Bool[Array, ""]


@dataclasses.dataclass
class _Restarts(Method[Start, _Searches]):
    """Another descent whenever one ends. The row's `code` holds all their starts."""

    descent: Descent[Any]

    def __post_init__(self) -> None:
        self.has_costly_steps = self.descent.has_costly_steps

    def init(self, row: Start) -> _Searches:
        state = self.descent.init(row._replace(code=row.code[0]))
        failed = jnp.int32(Status.NONFINITE_ERROR)
        best = End(row.code[0], jnp.array(jnp.inf, row.code.dtype), failed, jnp.int32(0))
        return _Searches(row.number, state, best, jnp.bool_(False))

    def step(self, row: Start, state: _Searches) -> _Searches:
        number, best = state.number, state.best
        start = row._replace(number=number, code=row.code[number])
        stepped = self.descent.step(start, state.state)
        ended, end = self.descent.done(stepped), self.descent.end(stepped)
        steps = best.steps + where(ended, end.steps, 0)
        best = choose(ended & (_rank(end) < _rank(best)), end, best)._replace(steps=steps)
        following = self.descent.init(row._replace(number=number + 1, code=row.code[number + 1]))
        done = ended & ((number + 1 == len(row.code)) | self.descent.is_exact(start, end))
        return _Searches(number + ended, choose(ended, following, stepped), best, done)

    def done(self, state: _Searches) -> Bool[Array, ""]:
        return state.done


def _rank(end: End) -> Float[Array, ""]:
    return where(end.status == int(Status.CONVERGED), end.error, end.error * (1 + _PREFERENCE))
