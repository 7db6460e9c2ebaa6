"""Order-recursive matching pursuit."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxcode._arguments import nonnegative
from jaxcode._core import (
    Mask,
    Scalar,
    choose,
    divide,
    entries,
    magnitude,
    masked,
    norm,
    profile,
    squared_error,
    where,
)
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders._decoder import ridge_form
from jaxcode.sets._balls import shrink
from jaxcode.sets._codes import NO_INDEX
from jaxcode.sets._set import structure
from jaxcode.sets._sparse_codes import SparseCodes, as_dense, as_sparse, most_nonzeros
from jaxcode.solvers._closed_form import ClosedForm, trust_region_step
from jaxcode.solvers._forward_selection import Dictionary, Rules, Targets, select
from jaxcode.solvers._iterate import step_blocks, update_rows
from jaxcode.solvers._masked_rows import MaskedProblem
from jaxcode.solvers._reduction import not_linear
from jaxcode.solvers._solver import Batch, BatchSpec, Iterative, Solution
from jaxcode.solvers._status import Status, status_of

_REFILLS = 8  # How often a nonnegative code may take new atoms in place of those that it dropped.


class _Attempt(NamedTuple):
    support: Int[Array, "rows most"]
    values: Float[Array, "rows most"]
    number: Int[Array, " rows"]  # Of the selections so far.


class MatchingPursuit(Iterative):
    """Order-recursive matching pursuit, for a linear decoder on a `SparseBall`.

    It adds the atom that lowers the least-squares error most, one at a time, and gives the best
    code within the radius on those atoms. Being greedy, it may miss the best choice of atoms.
    Unlike the original, it credits an atom only with what it can reach within the radius. A
    nonnegative code drops any atom whose value falls under 0, and takes others in its place.

    Attributes:
        max_steps: the most atoms to add, if that is fewer than the codebook allows.
        tolerance: a row ends early when the next atom would gain under this share of its error.
        target: a row takes no further atom once its error, with any prior's penalty on its atoms,
            is at most this. For denoising, it is a little over the noise's total in a row.

    References:
        Chen, Billings and Luo (1989), Orthogonal least squares methods and their application to
        non-linear system identification.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.SparseBall(3, 3, 10.0), jc.decoders.Linear(jnp.eye(3)))
    >>> jc.encode(scheme, [[0.1, 5.0, 2.0]], solver=MatchingPursuit(target=0.1)).support.tolist()
    [[1, 2, -1]]
    """

    max_steps: int = 1000
    tolerance: Scalar = 1e-6
    target: Scalar | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target is not None:
            self._set(target=nonnegative("target", self.target))

    def objection(self, scheme: Scheme) -> str | None:
        if not structure(scheme.codebook).is_sparse:
            return f"MatchingPursuit needs a SparseBall as its codebook, not {scheme.codebook}"
        return not_linear(self, scheme)

    def numbers_per_row(self, scheme: Scheme) -> int:
        return max(scheme.width, scheme.codebook.dim)

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> Dictionary:
        return Dictionary.of(*ridge_form(scheme.decoder)[:2], masked=spec.has_mask)

    def _prepares_in_numpy(self, scheme: Scheme) -> bool:
        return True

    def _gives_sparse_codes(self) -> bool:
        return True

    def _stops_at_an_error(self) -> bool:
        return self.target is not None

    def _with_errors_over(self, units: Float[Array, " rows"]) -> Self:
        target: Any = self.target
        # Unlike `replace`, this takes a target for each row.
        return jax.tree.map(lambda leaf: divide(leaf, units) if leaf is target else leaf, self)

    def solve(self, scheme: Scheme, prepared: PyTree, batch: Batch) -> Solution:
        found = self._solve_sparse(scheme, prepared, batch)
        return found._replace(codes=as_dense(found.codes))

    def _solve_sparse(self, scheme: Scheme, prepared: Dictionary, batch: Batch) -> Solution:
        rows, wanted, init, mask, _ = batch
        *_, bias = ridge_form(scheme.decoder)
        centred = choose(wanted, (rows - bias[None]) / prepared.unit, jnp.zeros((), rows.dtype))
        found = self._pursue(scheme, prepared, self._targets(prepared, centred, mask), wanted)
        if init is None:
            return found
        unfinished = batch._replace(wanted=wanted & (found.status == int(Status.MAX_STEPS)))
        found = self.finish(scheme, prepared, unfinished, found)
        atoms = affine_parts(scheme)[0] / prepared.unit
        old, new = (squared_error(centred - h @ atoms, mask) for h in (init, as_dense(found.codes)))
        given = as_sparse(scheme.codebook, init)
        return found._replace(codes=choose(old < new, given, found.codes))

    def _targets(self, atoms: Dictionary, centred: Float[Array, "rows d"], mask: Mask) -> Targets:
        rows = masked(centred, mask) if atoms.span is None else centred @ atoms.span
        enough = jnp.full(len(rows), -jnp.inf, rows.dtype)
        if self.target is not None:
            enough = jnp.broadcast_to(self.target / atoms.unit / atoms.unit, len(rows))
            enough -= 0 if atoms.span is None else squared_error(centred - rows @ atoms.span.T)
        if atoms.ridges is None:
            return Targets(rows, None if mask is None else jnp.sqrt(mask), enough)
        roots = jnp.ones_like(rows) if mask is None else jnp.sqrt(mask)
        width = atoms.directions.shape[1]
        return Targets(rows[:, :width], roots[:, :width], enough, rows[:, width:], roots[:, -1:])

    def _pursue(
        self, scheme: Scheme, atoms: Dictionary, targets: Targets, wanted: Array
    ) -> Solution:
        codebook = scheme.codebook
        rules = Rules(codebook.max_norm, self.tolerance, structure(codebook).low is not None)
        count, rank = targets.rows.shape
        most = min(most_nonzeros(codebook), rank if atoms.ridges is None else codebook.dim)

        def attempt(block: Targets, last: _Attempt) -> _Attempt:
            kept = jnp.full_like(last.support, NO_INDEX)
            limits = jnp.full_like(last.number, jnp.minimum(self.max_steps, most))
            if rules.nonnegative:
                order = jnp.argsort(last.values <= 0, 1, stable=True)
                kept = jnp.take_along_axis(where(last.values > 0, last.support, kept), order, 1)
                # In the end only fewer and fewer atoms are allowed, so the loop stops.
                limits = where(last.number > _REFILLS, jnp.sum(kept >= 0, 1, limits.dtype), limits)
            return _Attempt(*select(atoms, rules, block, kept, limits), last.number + 1)

        def done(last: _Attempt) -> Array:
            return ~jnp.any(last.values < 0, 1) if rules.nonnegative else jnp.bool_(True)

        none = jnp.full((count, most), NO_INDEX, jnp.int32)
        start = _Attempt(none, jnp.zeros(none.shape, targets.rows.dtype), jnp.zeros(count, "int32"))
        block = profile().pursuit_rows.count(max(codebook.dim, most * rank), 16)
        support, values, _ = step_blocks(attempt, done, targets, start, wanted, block)
        inside = norm(values) <= codebook.max_norm  # The others are left to the finish.
        steps = jnp.sum(support != NO_INDEX, 1, dtype=jnp.int32)
        spare = (0, 0), (0, most_nonzeros(codebook) - most)
        support = jnp.pad(support, spare, constant_values=NO_INDEX)
        codes = SparseCodes(support, jnp.pad(shrink(values, rules.radius), spare), codebook.dim)
        status = status_of(((steps == most) | (steps < self.max_steps)) & inside)
        return Solution(codes, status, steps)

    def finish(self, scheme: Scheme, prepared: PyTree, batch: Batch, found: Solution) -> Solution:
        """The best code within the radius on each row's atoms, as a trust-region step."""
        codebook = scheme.codebook
        radius = codebook.max_norm
        weight, bias = affine_parts(scheme)
        most = min(most_nonzeros(codebook), scheme.width, codebook.dim)

        def within_radius(arrays: tuple[Array, Mask], start: Solution) -> Solution:
            (row, mask), (code, _, steps) = arrays, start
            support, old = code.support[:most], code.values[:most]
            atoms = masked(where(support[:, None] >= 0, weight[support], 0), entries(mask, None))
            unit = magnitude(atoms)
            atoms, row = atoms / unit, masked(row - bias, mask) / unit
            reduced, target, _ = MaskedProblem.of(atoms, row).factored()
            new = trust_region_step(ClosedForm(), reduced, target, radius)[0].scores
            new = where(support >= 0, new, 0)
            new = shrink(new if structure(codebook).low is None else jnp.maximum(new, 0), radius)
            # The factorisation loses an atom that is far shorter than the others.
            is_better = squared_error(row - new @ atoms) < squared_error(row - old @ atoms)
            values = code.values.at[:most].set(where(is_better, new, old))
            code = SparseCodes(where(values != 0, code.support, NO_INDEX), values, code.dim)
            return Solution(code, status_of((steps == most) | (steps < self.max_steps)), steps)

        block = profile().finish_rows.count(4 * most * scheme.width)
        start = found._replace(codes=as_sparse(codebook, found.codes))
        end = update_rows(within_radius, (batch.rows, batch.mask), start, batch.wanted, block)
        return (
            end if isinstance(found.codes, SparseCodes) else end._replace(codes=as_dense(end.codes))
        )
