"""Any `Learner` in the alternating loop, with codes and risks from `encode` itself."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxcode._arguments import generator
from jaxcode._core import cast_floats, epsilon, squared_error
from jaxcode._encoding import Encoding, encode, mean_error
from jaxcode._learning.alternating.loop import RISEN, Alternating, after_rounds, alternate
from jaxcode._learning.learner import Learner
from jaxcode._learning.principal_axes import summarise
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._rows import Rows, TrainingBatch, chunk_rows, longest
from jaxcode._scheme import Scheme


class _State(NamedTuple):
    """A pass measures one state while it gathers the statistics for the next."""

    rated: PyTree  # The state whose risk the last round gave.
    lead: PyTree


class _Measured(Alternating):
    """It trusts the learner with no number, so every risk in the history is a true one."""

    learner: Learner

    def init(self, scheme: Scheme, rows: Float[Array, "sample d"], key: PRNGKeyArray) -> _State:
        first = self.learner.init(scheme, rows, key)
        if not isinstance(found := self.learner.scheme(first), Scheme):
            raise ValueError(f"a learner's `scheme` must give a Scheme, not {type(found).__name__}")
        return _State(first, first)

    def scheme(self, state: _State) -> Scheme:
        return self.learner.scheme(state.rated)

    def chunk_rows(self, state: _State, width: int) -> int:
        return chunk_rows(max(width, self.scheme(state).codebook.dim))

    def encode(
        self, state: _State, plan: None, batch: TrainingBatch, memory: None
    ) -> tuple[Encoding, None]:
        return encode(self.learner.scheme(state.lead), batch.rows, mask=batch.mask), None

    def statistics(self, state: _State, batch: TrainingBatch) -> PyTree:
        encoding = batch.codes
        codes = encoding.codes if encoding.indices is None else encoding.indices
        rounding = batch.shares @ squared_error(epsilon(batch.rows) * batch.rows, batch.mask)
        sums = self.learner.statistics(state.lead, batch._replace(codes=codes))
        return sums, mean_error(encoding.errors, batch.shares), rounding

    def advance(self, state: _State, statistics: PyTree) -> tuple[_State, Array, Array]:
        sums, risk, rounding = statistics
        following = cast_floats(self.learner.update(state.lead, sums), risk.dtype)
        return _State(state.lead, following), risk, rounding


def fit_by_learner(
    scheme: Scheme, data: Rows, learner: Learner, key: PRNGKeyArray, run: Run
) -> Fit:
    """`fit`, for a learner and arguments that have been checked."""
    measured = _Measured(learner)
    sample = jax.device_put(summarise(data, generator(key)).rows)
    state = cast_floats(measured.init(scheme, sample, key), data.dtype)

    def as_result(state: _State) -> Scheme:
        return measured.scheme(state).replace(row_shape=data.row_shape)

    # The first pass can only measure the start, which is no round's result.
    _, state = after_rounds(measured, state, data, 1)
    state = alternate(run, measured, state, [data], as_result)
    if run.converged:  # A risk that has risen says that the learner is unstable, not done.
        rounding = (epsilon(data.dtype) * longest(data)) ** 2
        run.converged = run.history[-1] <= RISEN * run.estimate + rounding
    return run.result(as_result(state), data)
