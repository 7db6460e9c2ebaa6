"""The protocol of a learner."""

from __future__ import annotations

from abc import ABC, abstractmethod

from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxcode._core import Pytree
from jaxcode._rows import TrainingBatch
from jaxcode._scheme import Scheme


class Learner(Pytree, ABC):
    """A method that trains a scheme in rounds, each of which is one pass over the rows.

    In a round, `fit` encodes each batch with the present scheme, adds up the batches' statistics
    and makes one update. So a learner works unchanged on arrays, on batches and on shards.

    A subclass declares its settings as a dataclass does. Its state is any pytree, such as the
    scheme itself, and keeps its shapes and types. All but `init` run under `jit`.
    `extend.check_learner` tests the result.
    """

    @abstractmethod
    def init(self, scheme: Scheme, rows: Float[Array, "sample d"], key: PRNGKeyArray) -> PyTree:
        """The first state, from the scheme that `fit` was given and a sample of the flat rows."""

    @abstractmethod
    def statistics(self, state: PyTree, batch: TrainingBatch) -> PyTree:
        """Any pytree of sums over the batch, in which each row is weighted by its share."""

    @abstractmethod
    def update(self, state: PyTree, statistics: PyTree) -> PyTree:
        """The next state, from the statistics of all the rows."""

    @abstractmethod
    def scheme(self, state: PyTree) -> Scheme:
        """The scheme that a state stands for."""
