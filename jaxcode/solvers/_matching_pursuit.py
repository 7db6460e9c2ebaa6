"""Order-recursive matching pursuit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcode._core import (
    LoopState,
    Mask,
    Scalar,
    argmin,
    choose,
    divide,
    entries,
    epsilon,
    magnitude,
    masked,
    namespace,
    norm,
    profile,
    squared_error,
)
from jaxcode._rows import in_blocks
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.sets import Set
from jaxcode.sets._balls import shrink
from jaxcode.sets._set import structure
from jaxcode.solvers._closed_form import ClosedForm, trust_region_step
from jaxcode.solvers._factorisations import back_substitute
from jaxcode.solvers._iterate import update_rows
from jaxcode.solvers._masked_rows import MaskedProblem, in_masked_blocks, masked_problems
from jaxcode.solvers._reduction import Reduction, not_linear, reduce
from jaxcode.solvers._solver import Batch, BatchSpec, Iterative, Solution
from jaxcode.solvers._status import Status, status_of

# Correlations are updated from step to step, until the error has fallen to this share.
_AFRESH = 1e-3
_ACCURACY = 1e-3  # Of a masked row's reduction, which no later step checks.
_NOVEL = 256  # An atom adds a direction if it lies this many roundings outside the span.


class _Atoms(NamedTuple):
    directions: Float[Array, "k rank"]  # The atoms over their lengths.
    lengths: Float[Array, " k"]
    span: Float[Array, "d rank"] | None  # A basis for the atoms, if rows are wider than codes.
    unit: Float[Array, ""]

    @classmethod
    def of(cls, weight: Float[Array, "k d"]) -> "_Atoms":
        unit = magnitude(weight)
        atoms = weight / unit
        span = None
        if atoms.shape[1] > len(atoms):
            span, _ = namespace(atoms).linalg.qr(atoms.T)
            atoms = atoms @ span
        lengths = norm(atoms)
        return cls(divide(atoms, lengths[:, None]), lengths, span, unit)


class _Pursuit(NamedTuple):
    residual: Float[Array, "rows rank"]
    basis: Float[Array, "rows most rank"]  # Orthonormal, for the atoms chosen so far.
    triangle: Float[Array, "rows most most"]  # Those atoms, in that basis.
    scores: Float[Array, "rows most"]  # The target, in that basis.
    chosen: Int[Array, "rows most"]
    going: Bool[Array, " rows"]


class _Candidates(NamedTuple):
    """What each atom offers each row."""

    correlations: Float[Array, "rows k"]  # With the residual.
    novelties: Float[Array, "rows k"]  # The squared length of its part outside the basis.
    error: Float[Array, " rows"]  # When the correlations were last computed afresh.


class MatchingPursuit(Iterative):
    """Order-recursive matching pursuit, for a linear decoder on a `SparseBall`.

    It adds the atom that lowers the least-squares error most, one at a time, and gives the best
    code within the radius on those atoms. Being greedy, it may miss the best choice of atoms.
    Unlike the original, it credits an atom only with what it can reach within the radius.

    Attributes:
        max_steps: the most atoms to add, if that is fewer than the codebook allows.
        tolerance: a row ends early when the next atom would gain under this share of its error.

    References:
        Chen, Billings and Luo (1989), Orthogonal least squares methods and their application to
        non-linear system identification.
    """

    max_steps: int = 1000
    tolerance: Scalar = 1e-6

    def objection(self, scheme: Scheme) -> str | None:
        if not structure(scheme.codebook).has_only("radius", "nonzeros"):
            return f"MatchingPursuit needs a SparseBall as its codebook, not {scheme.codebook}"
        return not_linear(self, scheme)

    def numbers_per_row(self, scheme: Scheme) -> int:
        # Padding costs as much as a row does here, so chunks are kept short.
        return max(scheme.width, 4 * scheme.codebook.dim)

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> _Atoms | Reduction:
        return reduce(scheme) if spec.has_mask else _Atoms.of(affine_parts(scheme)[0])

    def _prepares_in_numpy(self, scheme: Scheme) -> bool:
        return True

    def solve(self, scheme: Scheme, prepared: PyTree, batch: Batch) -> Solution:
        rows, wanted, init, mask, _ = batch
        codebook = scheme.codebook
        weight, bias = affine_parts(scheme)
        centred = (rows - bias[None]) / prepared.unit
        if mask is None:
            targets = centred if prepared.span is None else centred @ prepared.span
            targets = choose(wanted, targets, jnp.zeros((), rows.dtype))
            width = 4 * max(codebook.dim, _most_nonzeros(codebook) * targets.shape[1])
            found = in_blocks(lambda block: self._pursue(codebook, prepared, block), targets, width)
        else:
            found = in_masked_blocks(
                lambda block: self._pursue_masked(scheme, prepared, block), scheme, batch
            )
        if init is None:
            return found
        unfinished = batch._replace(wanted=wanted & (found.status == int(Status.MAX_STEPS)))
        found = self.finish(scheme, prepared, unfinished, found)
        atoms = weight / prepared.unit
        old, new = (squared_error(centred - h @ atoms, mask) for h in (init, found.codes))
        return found._replace(codes=choose(old < new, init, found.codes))

    def finish(self, scheme: Scheme, prepared: PyTree, batch: Batch, found: Solution) -> Solution:
        """The best code within the radius on each row's atoms, as a trust-region step."""
        radius = scheme.codebook.max_norm
        weight, bias = affine_parts(scheme)
        most = min(_most_nonzeros(scheme.codebook), scheme.width)

        def within_radius(arrays: tuple[Array, Mask], start: Solution) -> Solution:
            (row, mask), (code, _, steps) = arrays, start
            sizes, chosen = lax.top_k(jnp.abs(code), most)
            atoms = masked(choose(sizes > 0, weight[chosen], 0 * bias[None]), entries(mask, None))
            unit = magnitude(atoms)
            atoms, row = atoms / unit, masked(row - bias, mask) / unit
            reduced, target, _ = MaskedProblem.of(atoms, row).factored()
            values = shrink(
                trust_region_step(ClosedForm(), reduced, target, radius)[0].scores, radius
            )
            # The factorisation loses an atom that is far shorter than the others.
            new, old = (squared_error(row - h @ atoms) for h in (values, code[chosen]))
            code = code.at[chosen].set(jnp.where(new < old, values, code[chosen]))
            return Solution(code, status_of((steps == most) | (steps < self.max_steps)), steps)

        block = profile().finish_rows.count(4 * most * scheme.width)
        return update_rows(within_radius, (batch.rows, batch.mask), found, batch.wanted, block)

    def _pursue_masked(self, scheme: Scheme, shared: Reduction, batch: Batch) -> Solution:
        def pursue_row(weight: Float[Array, "k m"], target: Float[Array, " m"]) -> Solution:
            atoms = _Atoms.of(weight)
            found = self._pursue(scheme.codebook, atoms, target[None] / atoms.unit)
            return jax.tree.map(lambda x: x[0], found)

        if scheme.width > scheme.codebook.dim:
            return jax.vmap(pursue_row)(*masked_problems(scheme, shared, batch, _ACCURACY)[:2])
        weight, bias = affine_parts(scheme)
        weights = jax.vmap(lambda mask: masked(weight, mask[None]))(batch.mask)
        return jax.vmap(pursue_row)(weights, masked(batch.rows - bias[None], batch.mask))

    def _pursue(self, codebook: Set, atoms: _Atoms, targets: Float[Array, "rows rank"]) -> Solution:
        count, rank = targets.shape
        rounding = 16 * epsilon(targets)
        most = min(_most_nonzeros(codebook), rank)
        floor = rounding**2 * jnp.sum(targets**2, 1)
        reaches = codebook.max_norm * atoms.lengths

        first, sines = _first_atom(targets, atoms, reaches)

        def iterate(step: Array, state: LoopState) -> LoopState:
            now, candidates, index = state
            now = add(step, now, index)
            candidates = _updated(candidates, atoms, now, step)
            return now, candidates, _next_atom(candidates, reaches)

        def add(step: Array, now: _Pursuit, index: Int[Array, " rows"]) -> _Pursuit:
            new = atoms.directions[index]
            parts = jnp.zeros_like(now.scores)
            for _ in range(2):  # The second pass removes what rounding left of the first.
                part = jnp.einsum("nsr,nr->ns", now.basis, new)
                new = new - jnp.einsum("ns,nsr->nr", part, now.basis)
                parts = parts + part
            length = jnp.sqrt(jnp.sum(new**2, 1))
            along = jnp.sum(new * now.residual, 1)
            along = divide(along, length)
            going = now.going & (along**2 > self.tolerance * squared_error(now.residual) + floor)
            going &= (length > _NOVEL * epsilon(targets)) & (step < self.max_steps)
            parts = jnp.where(jnp.arange(most)[None] == step, length[:, None], parts)
            new = new * jnp.where(going, 1 / length, 0)[:, None]
            # What rounding leaves along this atom would drown the choice among those like it.
            residual = now.residual - along[:, None] * new
            leftover = jnp.sum(new * residual, 1)
            return _Pursuit(
                residual - leftover[:, None] * new,
                now.basis.at[:, step].set(new),
                now.triangle.at[:, step].set(parts * (going * atoms.lengths[index])[:, None]),
                now.scores.at[:, step].set(going * along + leftover),
                now.chosen.at[:, step].set(jnp.where(going, index, codebook.dim)),
                going,
            )

        shapes = (count, most, rank), (count, most, most), (count, most)
        basis, triangle, scores = (jnp.zeros(shape, targets.dtype) for shape in shapes)
        chosen = jnp.zeros((count, most), jnp.int32)
        going = jnp.ones(count, bool)
        start = _Pursuit(targets, basis, triangle, scores, chosen, going)
        candidates = _Candidates(sines, sines, floor)
        end, _, _ = lax.fori_loop(0, most, iterate, (start, candidates, first))
        _, _, triangle, scores, chosen, _ = end
        values = jax.vmap(lambda lower, x: back_substitute(lower.T, x, most))(triangle, scores)

        inside = norm(values) <= codebook.max_norm  # The others are left to the finish.
        values = shrink(values, codebook.max_norm)
        codes = jnp.zeros((count, codebook.dim), targets.dtype)
        codes = codes.at[jnp.arange(count)[:, None], chosen].set(values, mode="drop")
        steps = jnp.sum(chosen < codebook.dim, 1, dtype=jnp.int32)
        return Solution.of(codes, ((steps == most) | (steps < self.max_steps)) & inside, steps)


def _most_nonzeros(codebook: Set) -> int:
    return structure(codebook).nonzeros or codebook.dim


def _updated(candidates: _Candidates, atoms: _Atoms, now: _Pursuit, step: Array) -> _Candidates:
    """The candidates after this step's atom. Those for the first have their novelties already."""
    first = step == 0
    products = jnp.where(first, now.residual, now.basis[:, step]) @ atoms.directions.T
    lessened = candidates.correlations - now.scores[:, step, None] * products
    correlations = jnp.where(first, products, lessened)
    # Past this, a difference would be all rounding.
    least = 16 * epsilon(products) * candidates.novelties
    novelties = jnp.maximum(candidates.novelties - jnp.where(first, 0, products**2), least)
    error = squared_error(now.residual)
    stale = ~first & now.going & (error < _AFRESH * candidates.error)
    correlations = lax.cond(
        jnp.any(stale),
        lambda old: choose(stale, now.residual @ atoms.directions.T, old),
        lambda old: old,
        correlations,
    )
    return _Candidates(correlations, novelties, jnp.where(first | stale, error, candidates.error))


def _next_atom(candidates: _Candidates, reaches: Float[Array, " k"]) -> Int[Array, " rows"]:
    """The atom that takes most from each residual. A short one covers only its reach of that."""
    alignments = jnp.abs(candidates.correlations)
    # An atom in the span has a correlation of a few roundings, which must not pass for a gain.
    novelties = candidates.novelties + (_NOVEL * epsilon(alignments)) ** 2
    weights = jnp.minimum(alignments / novelties, reaches[None])
    return argmin(weights * (weights * novelties - 2 * alignments))


def _first_atom(
    targets: Float[Array, "rows rank"], atoms: _Atoms, reaches: Float[Array, " k"]
) -> tuple[Int[Array, " rows"], Float[Array, "rows k"]]:
    """The same choice, by what each atom leaves; and every atom's squared sine with that one.

    On a common baseline, every cosine rounds to 1. Chords between directions do not, if they are
    measured from the middle of the bundle.
    """
    sizes = norm(targets)[:, None]
    longest = atoms.directions[jnp.argmax(atoms.lengths)]

    def turned(directions: Array) -> Array:
        return jnp.where((directions @ longest)[:, None] < 0, -directions, directions)

    ends, starts = turned(atoms.directions), turned(divide(targets, sizes))
    useful = (atoms.lengths > 0)[:, None]
    middle = divide(jnp.sum(ends, 0, keepdims=True), jnp.sum(useful, dtype=ends.dtype))
    ends, starts = ends - middle, starts - middle

    def chords_from(points: Array) -> Array:
        return jnp.sum(points**2, 1)[:, None] + jnp.sum(ends**2, 1)[None] - 2 * points @ ends.T

    chords = chords_from(starts)
    beyond = jnp.maximum(jnp.abs(1 - chords / 2) - divide(reaches[None], sizes), 0)
    index = argmin(jnp.where(useful.T, chords * (1 - chords / 4) + beyond**2, jnp.inf))
    chords = chords_from(ends[index])
    least = 16 * epsilon(ends) * jnp.sum(ends**2, 1)
    return index, jnp.maximum(chords * (1 - chords / 4), least[None])
