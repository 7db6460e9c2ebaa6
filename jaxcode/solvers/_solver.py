"""The protocol of a solver."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxcode._arguments import nonnegative, step_limit
from jaxcode._core import Mask, Pytree, Scalar, is_integer, is_own, profile, supplies
from jaxcode._scheme import Scheme
from jaxcode.decoders._context import context_part
from jaxcode.decoders._decoder import is_built_in
from jaxcode.losses._loss import family
from jaxcode.sets._codes import Codes
from jaxcode.sets._sparse_codes import as_dense
from jaxcode.solvers._status import status_of

_FEW_STEPS = 64


class BatchSpec(NamedTuple):
    """What a solver's batches will be like.

    Attributes:
        dtype: the type of their floats.
        has_init, has_mask, has_context: whether they have an `init`, a `mask` and a `context`.
    """

    dtype: np.dtype
    has_init: bool = False
    has_mask: bool = False
    has_context: bool = False


class Batch(NamedTuple):
    """Some rows for a solver to encode.

    Attributes:
        rows: flat, and 0 where they were not observed.
        wanted: which rows count. The others are padding or are not finite, and should cost no
            steps, since their results are thrown away.
        init: None, or a member of the codebook for each row; for a finite one, its indices.
        mask: None, or a weight for each entry. Each row of it has the mean 1, or is all 0.
        context: None for a `Solver` of your own. For others, each row's context as one flat row.
    """

    rows: Float[Array, "rows d"]
    wanted: Bool[Array, " rows"]
    init: Codes | None = None
    mask: Mask = None
    context: Float[Array, "rows c"] | None = None

    @property
    def spec(self) -> BatchSpec:
        """What `prepare` is told of batches like this one."""
        parts = self.init, self.mask, self.context
        return BatchSpec(self.rows.dtype, *(part is not None for part in parts))


class Solution(NamedTuple):
    """A solver's answer for a batch. It has no errors, since `encode` computes those itself.

    Attributes:
        codes: a member of the codebook for each row; for a finite one, its indices will do.
        status: a `Status` for each row.
        steps: how many each row took.
    """

    codes: Any
    status: Int[Array, " rows"]
    steps: Int[Array, " rows"]

    @classmethod
    def of(
        cls, codes: Codes, converged: Bool[ArrayLike, "..."], steps: Int[ArrayLike, "..."]
    ) -> Self:
        """From whether each row passed a test on its real problem. One value may serve for all."""
        status = status_of(jnp.broadcast_to(converged, len(codes)))
        return cls(codes, status, jnp.broadcast_to(jnp.asarray(steps, jnp.int32), len(codes)))


class Solver(Pytree, ABC):
    """A method for minimising |z - f(h)|^2 over the codebook.

    A subclass declares its settings as a dataclass does, and supplies `prepare` and `solve`, which
    run under `jit` and are not differentiated. No row's result may depend on another row.
    `extend.check_solver` tests the result. For a descent, `extend.LocalSearch` is less work.
    """

    def objection(self, scheme: Scheme) -> str | None:
        """Why the method does not apply to this scheme, if it does not."""
        return None

    @abstractmethod
    def prepare(self, scheme: Scheme, spec: BatchSpec) -> PyTree:
        """The work that depends on the scheme alone, done once for all batches."""

    @abstractmethod
    def solve(self, scheme: Scheme, prepared: PyTree, batch: Batch) -> Solution:
        """Encode a batch, given what `prepare` returned."""

    def finish(self, scheme: Scheme, prepared: PyTree, batch: Batch, found: Solution) -> Solution:
        """Go on, by a slower and surer method, with the wanted rows: those left at `MAX_STEPS`.

        It is only called for a codebook that is not finite. Outside `jit`, it is only compiled
        once some row needs it.
        """
        return found

    def numbers_per_row(self, scheme: Scheme) -> int:
        """About how many numbers the method holds for each row, which sets the size of a batch."""
        return max(scheme.width, scheme.codebook.dim if scheme.codebook.sizes is None else 1)

    def _has_finish(self, scheme: Scheme) -> bool:
        """Whether `finish` does anything for this scheme."""
        return supplies(self, Solver.finish)

    def _always_finishes(self) -> bool:
        """Whether `finish` is the check that every row needs, so that one program holds both."""
        return False

    def _takes_any_loss(self) -> bool:
        """Whether it heeds a scheme's loss and prior. Others get least squares in their place."""
        return False

    def _takes_context(self) -> bool:
        """Whether it decodes each row in that row's context."""
        return False

    def _gives_sparse_codes(self) -> bool:
        """Whether it has `_solve_sparse`, and its `finish` also takes `SparseCodes`."""
        return False

    def _solve_sparse(self, scheme: Scheme, prepared: PyTree, batch: Batch) -> Solution:
        """`solve`, with `SparseCodes` as the codes."""
        raise NotImplementedError

    def _stops_at_an_error(self) -> bool:
        """Whether a row's code depends on the size of its error, and not only on the best one."""
        return False

    def _with_errors_over(self, units: Float[Array, " rows"]) -> Self:
        """The solver for a batch whose rows' errors are divided by these."""
        return self

    def _stopping_slack(self) -> Scalar | None:
        return None

    def _prepares_in_numpy(self, scheme: Scheme) -> bool:
        """Whether `prepare`, given NumPy's arrays, stays on the host."""
        return False


class Iterative(Solver):
    """A solver with a cap on its steps and a relative tolerance. Both are leaves."""

    max_steps: int
    tolerance: Scalar

    def __post_init__(self) -> None:
        tolerance = nonnegative("tolerance", self.tolerance)
        self._set(max_steps=step_limit(self.max_steps), tolerance=tolerance)

    def _stopping_slack(self) -> Scalar:
        return self.tolerance


class FirstMethod(Solver):
    """Another solver without its `finish`, for codes that are only a start."""

    solver: Solver

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> PyTree:
        return self.solver.prepare(scheme, spec)

    def solve(self, scheme: Scheme, prepared: PyTree, batch: Batch) -> Solution:
        return self.solver.solve(scheme, prepared, batch)

    def numbers_per_row(self, scheme: Scheme) -> int:
        return self.solver.numbers_per_row(scheme)

    def _takes_any_loss(self) -> bool:
        return self.solver._takes_any_loss()

    def _takes_context(self) -> bool:
        return self.solver._takes_context()


def applies(solver: Solver, scheme: Scheme) -> bool:
    """Whether there is no objection to the solver for this scheme."""
    return objection_to(solver, scheme) is None


def objection_to(solver: Solver, scheme: Scheme) -> str | None:
    """Why the solver does not apply to the scheme or to its loss, if it does not."""
    if context_part(scheme.decoder) and not solver._takes_context():
        return (
            f"{type(solver).__name__} takes no context; Newton, Exhaustive and any LocalSearch, "
            "such as QuasiNewton, do"
        )
    if family(scheme.loss) == "squared" or solver._takes_any_loss():
        return solver.objection(scheme)
    return (
        f"{type(solver).__name__} minimises squared error alone, but the scheme's loss is "
        f"{type(scheme.loss).__name__}; Newton and Exhaustive take any loss"
    )


def has_finish(solver: Solver, scheme: Scheme) -> bool:
    """Whether `finish` is to be called for this scheme's unfinished rows."""
    return scheme.codebook.sizes is None and solver._has_finish(scheme)


def always_finishes(solver: Solver) -> bool:
    """Whether every row goes on from `solve` to `finish`."""
    return solver._always_finishes()


def prepares_in_numpy(solver: Solver, scheme: Scheme) -> bool:
    """Whether `prepare` can run on the host, with nothing to compile."""
    built_in = is_own(type(solver)) and is_built_in(scheme.decoder)
    return built_in and solver._prepares_in_numpy(scheme) and profile().shares_host_memory


def solve_as_kept(solver: Solver, scheme: Scheme, prepared: PyTree, batch: Batch) -> Solution:
    """`solver.solve`, with `SparseCodes` if it can give them."""
    solve = solver._solve_sparse if _is_sparse(solver) else solver.solve
    return solve(scheme, prepared, batch)


def finish_as_kept(
    solver: Solver, scheme: Scheme, prepared: PyTree, batch: Batch, found: Solution
) -> Solution:
    """`solver.finish`, from codes in any form."""
    found = found if _is_sparse(solver) else found._replace(codes=as_dense(found.codes))
    return solver.finish(scheme, prepared, batch, found)


def _is_sparse(solver: Solver) -> bool:
    return is_own(type(solver)) and solver._gives_sparse_codes()


def stops_at_an_error(solver: Solver | None) -> bool:
    """Whether the solver, or one that it holds, must be given the whole of each row's error."""
    return any(map(_has_target, jax.tree.leaves(solver, _has_target)))


def _has_target(node: object) -> bool:
    return isinstance(node, Solver) and node._stops_at_an_error()


def for_relative_mask(solver: Solver, mask: Mask) -> Solver:
    """The solver for a batch that has `relative(mask)` in place of this mask."""
    if mask is None or not stops_at_an_error(solver):
        return solver
    units = jnp.mean(mask, 1)

    def rescaled(node: Any) -> Any:
        return node._with_errors_over(units) if _has_target(node) else node

    return jax.tree.map(rescaled, solver, is_leaf=_has_target)


def malformed(found: object, rows: int) -> str | None:
    """What is wrong with the form of a solver's answer, if anything."""
    if not isinstance(found, Solution) or not is_integer(jnp.asarray(found.status)):
        return "`solve` must give a `Solution.of(codes, converged, steps)`"
    parts = getattr(found.codes, "support", found.codes), found.status, found.steps
    if any(np.shape(part)[:1] != (rows,) for part in parts):
        return "each part of its `Solution` must have an entry for each row"
    return None


def stopping_slack(solver: Solver) -> Scalar | None:
    """The share of the error by which two of a solver's stops may differ; None if it is direct."""
    return solver._stopping_slack()


def first_share(max_steps: Int[Array, ""] | int) -> Int[Array, ""]:
    """The steps that `solve` may take: half, so that `finish` has some, unless they are few."""
    return jnp.maximum(max_steps >> 1, jnp.minimum(max_steps, _FEW_STEPS))
