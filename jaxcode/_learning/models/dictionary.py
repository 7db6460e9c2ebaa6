"""Dictionary learning."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxcode._arguments import generator, whole
from jaxcode._core import public
from jaxcode._learning.alternating.atom_splits import split_atoms
from jaxcode._learning.alternating.directional_atoms import Directions
from jaxcode._learning.alternating.least_squares import factorise
from jaxcode._learning.alternating.seeding import atom_count, held_atoms, seed_atoms
from jaxcode._learning.models.large_dictionary import (
    is_large,
    is_large_stream,
    kept_rows,
    learn_by_steps,
)
from jaxcode._learning.progress import Callback
from jaxcode._learning.radius import widened, with_radius
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._learning.units import Units
from jaxcode._rows import ROOM, Rows, allows_passes, expect_atoms, for_training, longest, opening
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.sets import L1Ball, Set, SparseBall
from jaxcode.sets._set import structure

_SPLITTING_ROWS = 4096


@public
def dictionary(
    data: Float[ArrayLike, "rows ..."],
    k: int,
    *,
    key: PRNGKeyArray | int,
    radius: float | None = None,
    nonzeros: int | None = None,
    nonnegative: bool = False,
    weights: Float[ArrayLike, " rows"] | None = None,
    mask: ArrayLike | None = None,
    init: Float[ArrayLike, "given ..."] | None = None,
    fixed: ArrayLike | Sequence[int] | None = None,
    tolerance: float = 3e-3,
    max_steps: int = 1000,
    steps: int | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    standardize: bool = False,
) -> Fit:
    """Learn k atoms of norm at most 1, for sparse codes. Dead atoms are replaced by rows.

    Each round finds codes by ADMM, or by matching pursuit if `nonzeros` is given, and
    then updates the atoms by block coordinate descent. That update is Mairal et al.'s, but here it
    runs in batch with extrapolation, and sparsity is a constraint rather than a penalty. With
    `nonzeros`, an atom that serves two directions is split at the end, in place of a redundant one.

    With `nonzeros`, a large job takes steps of Adam on batches of 512 rows instead, 20 to a round.
    A stream is then read once, so it may be an iterator.

    Args:
        data: one row per entry of the first axis; or a re-iterable source of such batches.
        k: the number of atoms.
        radius: alone, it gives codes of l1 norm at most this, in the data's units. It is
            required unless `nonzeros` is given.
        nonzeros: gives codes with at most this many nonzero entries. `radius` then bounds their
            Euclidean norm; by default it is too large to bind.
        nonnegative: with `nonzeros`, whether no entry of a code may be under 0.
        mask: which entries were observed, or their weights, as for `encode`.
        steps: with `nonzeros`, take so many steps of Adam, whatever the job's size. A longer
            stream is still read to its end.
        init, fixed: as for `kmeans`. A fixed atom's norm must be at most 1.
        key, weights, tolerance, max_steps, callback, progress, standardize: as for `kmeans`.

    Returns:
        A `Fit` whose scheme has the atoms in `decoder.weight`, of shape (k, d). Its codebook is a
        `SparseBall` if `nonzeros` is given, and otherwise an `L1Ball`.

    References:
        Mairal, Bach, Ponce and Sapiro (2009), Online dictionary learning for sparse coding.

    >>> import jaxcode as jc
    >>> rows = [[2.0, 0.0], [-1.0, 0.0], [3.0, 3.0], [1.0, 1.0]]
    >>> bool(jc.dictionary(rows, 2, key=0, nonzeros=1).risk < 1e-6)
    True
    """
    if nonzeros is None and radius is None:
        raise ValueError("dictionary needs radius, for l1-ball codes, or nonzeros, for sparse ones")
    if nonzeros is None and (nonnegative or steps is not None):
        raise ValueError("dictionary takes nonnegative and steps only with nonzeros")
    k, steps = whole("k", k), None if steps is None else whole("steps", steps)
    rows, stream = Rows.of(data, mask=mask, weights=weights), None
    is_stream = nonzeros is not None and not rows.source.random_access
    by_steps = steps is not None or (is_stream and is_large_stream(rows, k))
    if is_stream and not standardize and (by_steps or not allows_passes(rows)):
        rows, stream = opening(rows, kept_rows(k, rows.width))
        by_steps = steps is not None or stream is not None
    units = Units(for_training(rows, gaps=True), standardize)
    rows = units.rows
    by_steps |= nonzeros is not None and is_large(rows, k)
    k = atom_count(k, rows, gram=not by_steps)
    random = generator(key)
    run = Run(tolerance, max_steps, units.callback(callback), progress)
    expect_atoms(rows, k)
    given = units.atoms(init)
    held = held_atoms(given, k, fixed)
    lengths = np.linalg.norm(given.astype(float), axis=1)
    shortest = np.min(lengths[held[: len(given)] & (lengths > 0)], initial=1)
    codebook: Set
    if nonzeros is not None:
        reach = ROOM * longest(rows) / shortest if radius is None else radius
        codebook = SparseBall(k, nonzeros, reach, nonnegative=nonnegative)
    else:
        codebook = L1Ball(k, radius)  # type: ignore[arg-type]
    if np.any(long := held[: len(given)] & (lengths > 1 + 1e-5)):
        raise ValueError(f"atom {np.argmax(long)} of init is fixed, but its norm is above 1")
    given /= np.where(held[: len(given)] | (lengths == 0), 1, lengths)[:, None]
    if not by_steps:
        return units.result(_by_passes(rows, codebook, given, held, random, run, radius))

    def scheme(atoms: Float[Array, "k d"]) -> Scheme:
        return with_radius(Scheme(codebook, Linear(atoms), row_shape=rows.row_shape), radius)

    wide: Any = codebook.replace(radius=widened(codebook, rows.dtype) if radius is None else radius)
    return units.result(learn_by_steps(rows, stream, wide, given, held, random, run, steps, scheme))


def _by_passes(
    rows: Rows,
    codebook: Set,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
    run: Run,
    radius: float | None,
) -> Fit:
    form = structure(codebook)
    atoms = seed_atoms(rows, codebook.dim, given, random, rays=True)
    rule = Directions(nonnegative=False, signed=form.low is None)
    finish = functools.partial(with_radius, radius=radius)

    def learn(atoms: Float[np.ndarray, "k d"]) -> Fit:
        roomy = radius is None
        return factorise(rows, codebook, rule, atoms, held, random, run, finish=finish, roomy=roomy)

    fit = learn(atoms)
    sample = rows.sample(random, _SPLITTING_ROWS) if form.is_sparse else None
    while sample is not None and run.converged and len(run.history) < run.max_steps:
        if (split := split_atoms(fit.scheme, held, sample, random)) is None:
            break
        other = learn(split)
        if not other.risk < (1 - run.tolerance) * fit.risk:
            break
        fit = other
    return fit
