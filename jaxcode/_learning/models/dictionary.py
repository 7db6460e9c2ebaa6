"""Dictionary learning."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import generator
from jaxcode._core import public
from jaxcode._learning.alternating.atom_splits import split_atoms
from jaxcode._learning.alternating.directional_atoms import Directions
from jaxcode._learning.alternating.least_squares import factorise
from jaxcode._learning.alternating.seeding import atom_count, held_atoms, seed_atoms
from jaxcode._learning.progress import Callback
from jaxcode._learning.radius import with_radius
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._learning.units import Units
from jaxcode._rows import ROOM, Rows, expect_atoms, for_training, longest
from jaxcode.sets import L1Ball, Set, SparseBall

_SPLITTING_ROWS = 4096


@public
def dictionary(
    data: Float[ArrayLike, "rows ..."],
    k: int,
    *,
    key: PRNGKeyArray | int,
    radius: float | None = None,
    nonzeros: int | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    init: Float[ArrayLike, "given ..."] | None = None,
    fixed: ArrayLike | Sequence[int] | None = None,
    tolerance: float = 3e-3,
    max_steps: int = 1000,
    callback: Callback | None = None,
    progress: bool | None = None,
    standardize: bool = False,
) -> Fit:
    """Learn k atoms of norm at most 1, for sparse codes. Dead atoms are replaced by rows.

    Each round finds codes by ADMM, or by matching pursuit if `nonzeros` is given, and
    then updates the atoms by block coordinate descent. That update is Mairal et al.'s, but here it
    runs in batch with extrapolation, and sparsity is a constraint rather than a penalty. With
    `nonzeros`, an atom that serves two directions is split at the end, in place of a redundant one.

    Args:
        data: one row per entry of the first axis; or a re-iterable source of such batches.
        k: the number of atoms.
        radius: alone, it gives codes of l1 norm at most this, in the data's units. It is
            required unless `nonzeros` is given.
        nonzeros: gives codes with at most this many nonzero entries. `radius` then bounds their
            Euclidean norm; by default it is too large to bind.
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
    units = Units(for_training(Rows.of(data, weights=weights)), standardize)
    rows = units.rows
    k = atom_count(k, rows)
    random = generator(key)
    run = Run(tolerance, max_steps, units.callback(callback), progress)
    expect_atoms(rows, k)
    given = units.atoms(init)
    held = held_atoms(given, k, fixed)
    lengths = np.linalg.norm(given.astype(float), axis=1)
    shortest = np.min(lengths[held[: len(given)] & (lengths > 0)], initial=1)
    codebook: Set
    if nonzeros is not None:
        codebook = SparseBall(
            k, nonzeros, ROOM * longest(rows) / shortest if radius is None else radius
        )
    elif radius is not None:
        codebook = L1Ball(k, radius)
    else:
        raise ValueError("dictionary needs radius, for l1-ball codes, or nonzeros, for sparse ones")
    if np.any(long := held[: len(given)] & (lengths > 1 + 1e-5)):
        raise ValueError(f"atom {np.argmax(long)} of init is fixed, but its norm is above 1")
    given /= np.where(held[: len(given)] | (lengths == 0), 1, lengths)[:, None]
    atoms = seed_atoms(rows, k, given, random, rays=True)
    rule = Directions(nonnegative=False)
    finish = functools.partial(with_radius, radius=radius)

    def learn(atoms: Float[np.ndarray, "k d"]) -> Fit:
        roomy = radius is None
        return factorise(rows, codebook, rule, atoms, held, random, run, finish=finish, roomy=roomy)

    fit = learn(atoms)
    sample = rows.sample(random, _SPLITTING_ROWS) if nonzeros is not None else None
    while sample is not None and run.converged and len(run.history) < run.max_steps:
        if (split := split_atoms(fit.scheme, held, sample, random)) is None:
            break
        other = learn(split)
        if not other.risk < (1 - run.tolerance) * fit.risk:
            break
        fit = other
    return units.result(fit)
