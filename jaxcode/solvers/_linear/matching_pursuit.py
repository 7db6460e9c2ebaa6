"""Orthogonal matching pursuit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import (
    Scalar,
    argmin,
    choose,
    divide,
    epsilon,
    magnitude,
    norm,
    squared_error,
)
from jaxcode._rows import in_blocks
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.sets import Set
from jaxcode.sets._balls import shrink
from jaxcode.sets._set import structure
from jaxcode.solvers._linear.closed_form import ClosedForm, trust_region_step
from jaxcode.solvers._linear.masked_rows import ReducedRow, Reducing
from jaxcode.solvers._linear.reduction import decompose, not_linear
from jaxcode.solvers._solver import Batch, Solution


class _Atoms(NamedTuple):
    directions: Float[Array, "k rank"]  # The atoms over their lengths.
    lengths: Float[Array, " k"]
    span: Float[Array, "d rank"] | None  # A basis for the atoms, if rows are wider than codes.
    origin: Float[Array, " d"]
    unit: Float[Array, ""]


class _Pursuit(NamedTuple):
    residual: Float[Array, "rows rank"]
    basis: Float[Array, "rows most rank"]  # Orthonormal, for the atoms chosen so far.
    triangle: Float[Array, "rows most most"]  # Those atoms, in that basis.
    scores: Float[Array, "rows most"]  # The target, in that basis.
    chosen: Int[Array, "rows most"]
    going: Bool[Array, " rows"]


class MatchingPursuit(Reducing):
    """Orthogonal matching pursuit, for a linear decoder on a `SparseBall`.

    It adds the atom that alone would take most from the residual, one at a time, and gives the
    best code within the radius on those atoms. Being greedy, it may miss the best choice of atoms.
    Unlike the original, it credits an atom only with what it can reach within the radius.

    Attributes:
        max_steps: the most atoms to add, if that is fewer than the codebook allows.
        tolerance: a row ends early when the next atom would gain under this share of its error.

    References:
        Pati, Rezaiifar and Krishnaprasad (1993), Orthogonal matching pursuit.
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

    def _decompose(self, scheme: Scheme, origin: ReducedRow | None = None) -> _Atoms:
        weight, bias = affine_parts(scheme)
        unit = magnitude(weight)
        atoms = weight / unit
        span = None
        if atoms.shape[1] > len(atoms):
            span, _ = jnp.linalg.qr(atoms.T)
            atoms = atoms @ span
        lengths = norm(atoms)
        return _Atoms(divide(atoms, lengths[:, None]), lengths, span, bias, unit)

    def _solve_unmasked(self, scheme: Scheme, prepared: _Atoms, batch: Batch) -> Solution:
        codebook = scheme.codebook
        rows, wanted, init, _ = batch
        targets = (rows - prepared.origin[None]) / prepared.unit
        targets = targets if prepared.span is None else targets @ prepared.span
        targets = choose(wanted, targets, jnp.zeros((), rows.dtype))
        width = 4 * max(codebook.dim, _most_nonzeros(codebook) * targets.shape[1])
        found = in_blocks(lambda block: self._pursue(codebook, prepared, block), targets, width)
        if init is None:
            return found
        atoms = prepared.directions * prepared.lengths[:, None]
        given, own = (squared_error(targets - h @ atoms) for h in (init, found.codes))
        return found._replace(codes=choose(given < own, init, found.codes))

    def _pursue(self, codebook: Set, atoms: _Atoms, targets: Float[Array, "rows rank"]) -> Solution:
        count, rank = targets.shape
        rounding = 16 * epsilon(targets)
        most = min(_most_nonzeros(codebook), rank)
        floor = rounding**2 * jnp.sum(targets**2, 1)
        reaches = codebook.max_norm * atoms.lengths

        def add(step: Array, now: _Pursuit) -> _Pursuit:
            index = lax.cond(step == 0, _first_atom, _next_atom, now.residual, atoms, reaches)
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
            going &= (length > 16 * rounding) & (step < self.max_steps)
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
        _, _, triangle, scores, chosen, _ = lax.fori_loop(0, most, add, start)
        values = _back_substitute(triangle, scores)

        def within_radius(triangle: Array, scores: Array) -> Array:
            parts = decompose(triangle, jnp.zeros_like(scores))
            target = scores @ parts.right / parts.unit
            return (
                parts.left
                @ trust_region_step(ClosedForm(), parts.gains, target, codebook.max_norm)[0]
            )

        outside = norm(values) > codebook.max_norm
        values = lax.cond(
            jnp.any(outside),
            lambda: choose(
                outside,
                shrink(jax.vmap(within_radius)(triangle, scores), codebook.max_norm),
                values,
            ),
            lambda: values,
        )
        codes = jnp.zeros((count, codebook.dim), targets.dtype)
        codes = codes.at[jnp.arange(count)[:, None], chosen].set(values, mode="drop")
        steps = jnp.sum(chosen < codebook.dim, 1, dtype=jnp.int32)
        return Solution.of(codes, (steps == most) | (steps < self.max_steps), steps)


def _most_nonzeros(codebook: Set) -> int:
    return structure(codebook).nonzeros or codebook.dim


def _next_atom(
    residuals: Float[Array, "rows rank"], atoms: _Atoms, reaches: Float[Array, " k"]
) -> Int[Array, " rows"]:
    """The atom that takes most from each residual. A short one covers only its reach of that."""
    alignments = jnp.abs(residuals @ atoms.directions.T)
    covered = jnp.minimum(alignments, reaches[None])
    return argmin(covered * (covered - 2 * alignments))


def _first_atom(
    targets: Float[Array, "rows rank"], atoms: _Atoms, reaches: Float[Array, " k"]
) -> Int[Array, " rows"]:
    """The same choice, by what each atom leaves.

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
    chords = jnp.sum(starts**2, 1)[:, None] + jnp.sum(ends**2, 1)[None] - 2 * starts @ ends.T
    beyond = jnp.maximum(jnp.abs(1 - chords / 2) - divide(reaches[None], sizes), 0)
    return argmin(jnp.where(useful.T, chords * (1 - chords / 4) + beyond**2, jnp.inf))


def _back_substitute(
    triangle: Float[Array, "rows s s"], scores: Float[Array, "rows s"]
) -> Float[Array, "rows s"]:
    """Solve x @ triangle = scores for lower triangles. A zero on the diagonal gives a zero."""
    size = scores.shape[1]

    def solve(step: Array, x: Array) -> Array:
        place = size - 1 - step
        column = triangle[:, :, place]
        value = divide(scores[:, place] - jnp.sum(x * column, 1), column[:, place])
        return x.at[:, place].set(value)

    return lax.fori_loop(0, size, solve, jnp.zeros_like(scores))
