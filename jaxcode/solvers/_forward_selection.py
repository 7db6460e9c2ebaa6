"""Forward selection for a block of rows: add the atom that lowers the least-squares error most."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import (
    LoopState,
    Mask,
    Scalar,
    argmin,
    choose,
    divide,
    epsilon,
    magnitude,
    namespace,
    norm,
    profile,
    squared_error,
    where,
)
from jaxcode.sets._codes import NO_INDEX
from jaxcode.solvers._factorisations import back_substitute
from jaxcode.solvers._iterate import update_rows

# Correlations are updated from step to step, until the error has fallen to this share.
_AFRESH = 1e-3
_NOVEL = 256  # An atom adds a direction if it lies this many roundings outside the span.
_PARALLEL = 1000  # A squared sine of so few roundings cannot be had from its cosine.


class Dictionary(NamedTuple):
    """The atoms, in a unit of their own.

    Under a prior, each atom has a further coordinate of its own, whose entry is its ridge. A row
    needs only those of its chosen atoms, so its vectors have one more entry for each slot.
    """

    directions: Float[Array, "k rank"]  # The atoms over their lengths.
    lengths: Float[Array, " k"]
    span: Float[Array, "d rank"] | None  # A basis for the atoms, if rows are restated in one.
    unit: Float[Array, ""]
    ridges: Float[Array, " k"] | None  # Over the atoms' lengths.

    @classmethod
    def of(cls, weight: Float[Array, "k d"], ridges: Array | None, *, masked: bool) -> "Dictionary":
        unit = magnitude(weight)
        atoms = weight / unit
        span = None
        if atoms.shape[1] > len(atoms) and not masked and ridges is None:
            span, _ = namespace(atoms).linalg.qr(atoms.T)
            atoms = atoms @ span
        lengths = norm(atoms)
        ridges = None if ridges is None else divide(ridges / unit, lengths)
        return cls(divide(atoms, lengths[:, None]), lengths, span, unit, ridges)


class Targets(NamedTuple):
    """Rows in the dictionary's unit and span, times the roots of their mask."""

    rows: Float[Array, "rows rank"]
    roots: Mask
    enough: Float[Array, " rows"]  # An error at which the row takes no further atom.
    pulls: Float[Array, "rows k"] | None = None  # The entries in the atoms' own coordinates,
    ridge_roots: Float[Array, "rows 1"] | None = None  # and the root of the mask on all of those.


class Rules(NamedTuple):
    """What may be selected."""

    radius: Scalar
    tolerance: Scalar  # An atom must gain this share of the error.
    nonnegative: bool  # Whether an atom must enter with a positive value.


class _Seen(NamedTuple):
    """The atoms' directions as each row sees them through its mask."""

    directions: Float[Array, "k rank"]
    roots: Mask
    scales: Float[Array, "rows k"] | None  # What gives a masked direction the length 1.
    lengths: Float[Array, "#rows k"]
    ridges: Float[Array, "rows k"] | None = None

    @classmethod
    def of(cls, atoms: Dictionary, targets: Targets) -> "_Seen":
        if (roots := targets.roots) is None:
            return cls(atoms.directions, None, None, atoms.lengths[None])
        ridges = None if atoms.ridges is None else atoms.ridges[None] * targets.ridge_roots  # type: ignore[operator]
        squares = roots**2 @ (atoms.directions**2).T
        visible = jnp.sqrt(squares if ridges is None else squares + ridges**2)
        scales = divide(1, visible)
        ridges = None if ridges is None else ridges * scales
        return cls(atoms.directions, roots, scales, atoms.lengths[None] * visible, ridges)

    def products(self, vectors: Float[Array, "rows rank"]) -> Float[Array, "rows k"]:
        if self.roots is None or self.scales is None:
            return vectors @ self.directions.T
        return (vectors[:, : self.roots.shape[1]] * self.roots) @ self.directions.T * self.scales

    def atom(self, index: Int[Array, " rows"]) -> tuple[Array, Float[Array, " rows"]]:
        """One for each row: its direction and its length."""
        if self.roots is None or self.scales is None:
            return self.directions[index], self.lengths[0, index]
        which = jnp.arange(len(index)), index
        direction = self.directions[index] * self.roots * self.scales[which][:, None]
        return direction, self.lengths[which]

    def squared_sines(self, axes: Float[Array, "rows rank"], cosines: Array) -> Array:
        """Of each atom with a row's unit vector. On a common baseline, cosines all round to 1."""
        sines = 1 - cosines**2
        doubtful = jnp.sum(sines < _PARALLEL * epsilon(sines), 1, dtype=sines.dtype) > 1

        def by_differences(row: LoopState, sines: Array) -> Array:
            axis, cosines, roots, scales, ridges = row
            seen = self.directions if roots is None else self.directions * roots[None]
            seen = seen if scales is None else seen * scales[:, None]
            seen = jnp.pad(seen, ((0, 0), (0, len(axis) - seen.shape[1])))
            across = seen - cosines[:, None] * axis[None]
            sines = squared_error(across) - (across @ axis) ** 2
            return where(cosines == 0, 1, sines if ridges is None else sines + ridges**2)

        rows = axes, cosines, self.roots, self.scales, self.ridges
        block = 1 if profile().serial_steps else profile().finish_rows.count(self.directions.size)
        return update_rows(by_differences, rows, sines, doubtful, block)


class _Selection(NamedTuple):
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


def select(
    atoms: Dictionary,
    rules: Rules,
    targets: Targets,
    first: Int[Array, "rows most"],
    limits: Int[Array, " rows"],
) -> tuple[Int[Array, "rows most"], Float[Array, "rows most"]]:
    """Each row's atoms, and their least-squares values, which may be of any sign and length.

    Args:
        first: atoms to take before any others, followed by -1.
        limits: the most atoms for each row.
    """
    (count, rank), most = targets.rows.shape, first.shape[1]
    seen = _Seen.of(atoms, targets)
    rows, pulls = targets.rows, targets.pulls
    offsets = None if pulls is None else pulls * seen.ridges  # type: ignore[operator]
    if pulls is not None:
        rows, rank = jnp.pad(rows, ((0, 0), (0, most))), rank + most
    reaches = rules.radius * seen.lengths
    eps = epsilon(targets.rows)
    error = squared_error(targets.rows)
    floor = (16 * eps) ** 2 * error

    def add(step: Array, now: _Selection, best: Int[Array, " rows"]) -> _Selection:
        is_given = first[:, step] != NO_INDEX
        index = where(is_given, first[:, step], best)
        new, size = seen.atom(index)
        if pulls is not None and seen.ridges is not None:
            which, slot = (jnp.arange(count), index), rank - most + step
            new = jnp.pad(new, ((0, 0), (0, most))).at[:, slot].set(seen.ridges[which])
            now = now._replace(residual=now.residual.at[:, slot].set(pulls[which]))
        parts = jnp.zeros_like(now.scores)
        for _ in range(2):  # The second pass removes what rounding left of the first.
            part = jnp.einsum("nsr,nr->ns", now.basis, new)
            new = new - jnp.einsum("ns,nsr->nr", part, now.basis)
            parts = parts + part
        length = jnp.sqrt(jnp.sum(new**2, 1))
        along = divide(jnp.sum(new * now.residual, 1), length)
        gains = along**2 > rules.tolerance * squared_error(now.residual) + floor
        gains = gains & (along > 0) if rules.nonnegative else gains
        going = now.going & (gains | is_given) & (length > _NOVEL * eps)
        going &= ~jnp.any(now.chosen == index[:, None], 1)
        parts = where(jnp.arange(most)[None] == step, length[:, None], parts)
        new = new * where(going, 1 / length, 0)[:, None]
        # What rounding leaves along this atom would drown the choice among those like it.
        residual = now.residual - along[:, None] * new
        leftover = jnp.sum(new * residual, 1)
        residual = residual - leftover[:, None] * new
        return _Selection(
            residual,
            now.basis.at[:, step].set(new),
            now.triangle.at[:, step].set(parts * (going * size)[:, None]),
            now.scores.at[:, step].set(going * along + leftover),
            now.chosen.at[:, step].set(where(going, index, NO_INDEX)),
            going & (step + 1 < limits) & (squared_error(residual) > targets.enough),
        )

    def advance(state: LoopState) -> LoopState:
        step, now, candidates, best = state
        now = add(step, now, best)

        def look_ahead() -> LoopState:
            updated = _updated(candidates, seen, now, step, offsets)
            return updated, _next_atom(updated, reaches, rules.nonnegative)

        return step + 1, now, *lax.cond(jnp.any(now.going), look_ahead, lambda: (candidates, best))

    shapes = (count, most, rank), (count, most, most), (count, most)
    basis, triangle, scores = (jnp.zeros(shape, error.dtype) for shape in shapes)
    going = (limits > 0) & (error > targets.enough)
    start = _Selection(rows, basis, triangle, scores, jnp.full_like(first, NO_INDEX), going)
    correlations = seen.products(rows) if offsets is None else seen.products(rows) + offsets
    candidates = _Candidates(correlations, jnp.ones_like(correlations), error)
    if offsets is None:
        best = _first_atom(seen, rows, correlations, reaches, rules.nonnegative)
    else:
        best = _next_atom(candidates, reaches, rules.nonnegative)
    state = jnp.int32(0), start, candidates, best
    steps, end, *_ = lax.while_loop(lambda state: jnp.any(state[1].going), advance, state)
    solve = jax.vmap(lambda lower, scores: back_substitute(lower.T, scores, steps))
    return end.chosen, solve(end.triangle, end.scores)


def _updated(
    candidates: _Candidates, seen: _Seen, now: _Selection, step: Array, offsets: Array | None
) -> _Candidates:
    """The candidates after this step's atom. `offsets` are a prior's part of the correlations."""
    axes = now.basis[:, step]
    products = seen.products(axes)
    correlations = candidates.correlations - now.scores[:, step, None] * products
    # Past this, a difference would be all rounding.
    least = 16 * epsilon(products) * candidates.novelties
    novelties = jnp.maximum(candidates.novelties - products**2, least)
    error = squared_error(now.residual)
    stale = now.going & (error < _AFRESH * candidates.error)
    correlations = lax.cond(
        jnp.any(stale),
        lambda old: choose(
            stale, seen.products(now.residual) + (0 if offsets is None else offsets), old
        ),
        lambda old: old,
        correlations,
    )
    if offsets is not None:  # Products leave out an atom's own coordinate, so it would seem new.
        taken = jnp.arange(len(error))[:, None], now.chosen
        correlations = correlations.at[taken].set(0, mode="drop", wrap_negative_indices=False)
    novelties = lax.cond(
        step == 0, lambda _: seen.squared_sines(axes, products), lambda old: old, novelties
    )
    return _Candidates(correlations, novelties, where(stale, error, candidates.error))


def _next_atom(candidates: _Candidates, reaches: Array, nonnegative: bool) -> Int[Array, " rows"]:
    """The atom that takes most from each residual. A short one covers only its reach of that."""
    alignments = _alignments(candidates.correlations, nonnegative)
    # An atom in the span has a correlation of a few roundings, which must not pass for a gain.
    novelties = jnp.maximum(candidates.novelties, 0) + (_NOVEL * epsilon(alignments)) ** 2
    weights = jnp.minimum(alignments / novelties, reaches)
    return argmin(weights * (weights * novelties - 2 * alignments))


def _first_atom(
    seen: _Seen, rows: Array, correlations: Array, reaches: Array, nonnegative: bool
) -> Int[Array, " rows"]:
    """The same choice, by the share of the row that each atom leaves."""
    sizes = norm(rows)[:, None]
    cosines = divide(correlations, sizes)
    sines = seen.squared_sines(divide(rows, sizes), cosines)
    alignments = _alignments(cosines, nonnegative)
    beyond = jnp.maximum(alignments - divide(reaches, sizes), 0)
    return jnp.argmin(where(alignments > 0, sines + beyond**2, jnp.inf), 1).astype(jnp.int32)


def _alignments(correlations: Array, nonnegative: bool) -> Array:
    return jnp.maximum(correlations, 0) if nonnegative else jnp.abs(correlations)
