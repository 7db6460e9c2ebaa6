"""The base of the solvers that minimise a linear decoder's error over a convex codebook."""

from __future__ import annotations

from abc import abstractmethod
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from jaxcode._scheme import Scheme
from jaxcode.sets import Set
from jaxcode.sets._codes import as_vectors
from jaxcode.solvers._constraints import constraints_of
from jaxcode.solvers._iterative_refinement import refine
from jaxcode.solvers._masked_rows import (
    MaskedProblem,
    RowAtoms,
    in_masked_blocks,
    masked_problems,
)
from jaxcode.solvers._reduction import Reduction, reduce
from jaxcode.solvers._solver import Batch, BatchSpec, Iterative, Solution

_ACCURACY = 1e-2  # Of a masked row's reduction. Past this, the row would end in the finish.


class ReducedRow(NamedTuple):
    """A row whose error is |target - atoms.decode(h)|^2 + rest."""

    atoms: RowAtoms | None  # None if it has no mask, and so shares those of the `Reduction`.
    target: Float[Array, "*rows m"]
    rest: Float[Array, " *rows"]
    init: Float[Array, "*rows k"] | None


class Reducing(Iterative):
    """A solver that reduces each row to at most k dimensions, and has the active-set finish."""

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> Reduction:
        return reduce(scheme)

    def solve(self, scheme: Scheme, prepared: Reduction, batch: Batch) -> Solution:
        codebook = scheme.codebook
        if batch.init is not None:
            batch = batch._replace(init=as_vectors(codebook, batch.init, batch.rows.dtype))
        if batch.mask is None:
            rows = ReducedRow(None, *prepared.targets(batch.rows), batch.init)
            return self._solve_reduced(codebook, prepared, rows, batch.wanted)

        def solve_block(block: Batch) -> Solution:
            problems = masked_problems(scheme, prepared, block, _ACCURACY)
            rows = ReducedRow(*jax.vmap(MaskedProblem.factored)(problems), block.init)
            return self._solve_reduced(codebook, prepared, rows, block.wanted)

        return in_masked_blocks(solve_block, scheme, batch)

    def finish(
        self, scheme: Scheme, prepared: Reduction, batch: Batch, found: Solution
    ) -> Solution:
        limits = constraints_of(scheme.codebook, batch.rows.dtype)
        return found if limits is None else refine(scheme, limits, batch, found, self.max_steps)

    def _prepares_in_numpy(self, scheme: Scheme) -> bool:
        return True

    @abstractmethod
    def _solve_reduced(
        self, codebook: Set, shared: Reduction, rows: ReducedRow, wanted: Bool[Array, " rows"]
    ) -> Solution:
        """`solve`, for rows that have been reduced."""
