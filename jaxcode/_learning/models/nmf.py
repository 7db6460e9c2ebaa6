"""Nonnegative matrix factorisation."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, PRNGKeyArray

from jaxcode._arguments import generator
from jaxcode._core import normalised, public
from jaxcode._learning.alternating.directional_atoms import Directions
from jaxcode._learning.alternating.least_squares import factorise
from jaxcode._learning.alternating.seeding import (
    atom_count,
    held_atoms,
    seed_atoms,
    seed_sparse_atoms,
)
from jaxcode._learning.likely_entries import learn_regularised
from jaxcode._learning.progress import Callback
from jaxcode._learning.radius import with_radius
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._learning.sparse.models import follows_nonzeros, poisson_nmf
from jaxcode._learning.sparse.nndsvd import first_atoms
from jaxcode._learning.sparse.statistics import SparseNMF
from jaxcode._learning.units import Units
from jaxcode._rows import (
    ROOM,
    Products,
    Rows,
    expect_atoms,
    for_training,
    longest,
    require_nonnegative,
)
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import Linear
from jaxcode.losses import Loss
from jaxcode.losses._loss import family
from jaxcode.losses._standard import as_loss
from jaxcode.sets import Box, NonnegativeBall


@public
def nmf(
    data: Float[ArrayLike, "rows ..."],
    k: int,
    *,
    key: PRNGKeyArray | int,
    radius: float | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    mask: ArrayLike | None = None,
    init: Float[ArrayLike, "given ..."] | None = None,
    fixed: ArrayLike | Sequence[int] | None = None,
    tolerance: float = 1e-3,
    max_steps: int = 1000,
    callback: Callback | None = None,
    progress: bool | None = None,
    standardize: bool = False,
    loss: Loss | str | None = None,
    prior: bool = True,
) -> Fit:
    """Learn k nonnegative atoms of norm 1, for nonnegative codes.

    Each round takes ADMM steps on the codes, then updates one atom at a time, as in hierarchical
    alternating least squares (HALS). Atoms are extrapolated between rounds, and dead ones are
    replaced by rows. The result may be only a local minimum. Sparse rows cost as much as their
    nonzeros, unless there is a mask or a radius.

    Args:
        data: as for `kmeans`. Entries under 0, such as noise on a baseline, need no clipping. Only
            Poisson's loss refuses them.
        k: the number of atoms.
        radius: the largest norm of a code. By default it is too large to bind.
        mask: which entries were observed, or their weights, as for `encode`.
        init, fixed: as for `kmeans`, with no negative entries. Fixed atoms keep their own length.
        key, weights, tolerance, max_steps, callback, progress, standardize: as for `kmeans`.
        loss: "poisson" suits counts. It takes no radius, and is trained by coordinate descent over
            the nonzero counts, which are all held in memory.
        prior: whether, under squared error, gaps take the values that probabilistic PCA expects,
            if a quarter of the rows or of the columns have under 8k observed entries. Otherwise
            only observed entries are fitted.

    Returns:
        A `Fit` whose scheme has a `NonnegativeBall` as its codebook and the atoms in
        `decoder.weight`, of shape (k, d).

    References:
        - Cichocki and Phan (2009), Fast local algorithms for large scale nonnegative matrix and
          tensor factorizations.
        - Ang and Gillis (2019), Accelerating nonnegative matrix factorization algorithms using
          extrapolation.

    >>> import jaxcode as jc
    >>> bool(jc.nmf([[1.0, 0.0, 2.0], [0.0, 3.0, 0.0], [2.0, 3.0, 4.0]], 2, key=0).risk < 1e-6)
    True
    """
    if family(as_loss(loss)) not in ("squared", "poisson"):
        raise ValueError(f"nmf takes the squared or the Poisson loss, not {as_loss(loss)}; see fit")
    units = Units(
        for_training(Rows.of(data, mask=mask, weights=weights), gaps=True), standardize, loss
    )
    rows = units.rows
    k = atom_count(k, rows)
    random = generator(key)
    run = Run(tolerance, max_steps, units.callback(callback), progress)
    expect_atoms(rows, k)
    given = units.atoms(init)
    held = held_atoms(given, k, fixed)
    if np.any(given < 0):
        raise ValueError("init has a negative entry, which NMF cannot take")
    if units.loss is not None:
        require_nonnegative(rows, "NMF under Poisson's loss")
        if radius is not None:
            raise ValueError("Poisson NMF takes no radius; the counts themselves bound its codes")
        return units.result(poisson_nmf(rows, given, held, random, run))
    learn = functools.partial(_learn, given=given, held=held, radius=radius, random=random, run=run)
    if not prior or rows.mask is None:
        return units.result(learn(rows))
    return units.result(learn_regularised(rows, k, learn, Box(rows.width, 0, longest(rows))))


def _learn(
    rows: Rows,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    radius: float | None,
    random: np.random.Generator,
    run: Run,
) -> Fit:
    k = len(held)
    expect_atoms(rows, k)
    if is_sparse := radius is None and follows_nonzeros(rows, k):
        atoms = np.maximum(seed_sparse_atoms(rows, k, given, random), 0)
    else:
        atoms = np.maximum(seed_atoms(rows, k, given, random, rays=True), 0)
    lengths = np.linalg.norm(atoms.astype(float), axis=1)
    units = (atoms / np.where(lengths == 0, 1, lengths)[:, None]).astype(atoms.dtype)
    rule = Directions(nonnegative=True, bounded=radius is not None or rows.mask is not None)
    if radius is not None:
        units[held] = atoms[held]
        return factorise(rows, NonnegativeBall(k, radius), rule, units, held, random, run)

    # The default radius is out of the way, so training may give fixed atoms the others' length.
    room = ROOM * longest(rows)
    codebook = NonnegativeBall(k, room / np.min(lengths[held & (lengths > 0)], initial=1))

    def restore(scheme: Scheme) -> Scheme:
        decoder = Linear(np.where(held[:, None], atoms, affine_parts(scheme)[0]))
        return with_radius(scheme.replace(codebook=codebook, decoder=decoder), None)

    learn = functools.partial(
        factorise, rows, NonnegativeBall(k, room), rule, units, held, random, run, finish=restore
    )
    if not is_sparse:
        return learn()
    # NNDSVD is the better start where rows are mostly noise, and a trap where they share an offset.
    parts = first_atoms(Products(rows.matrix, float), rows, k, random)[len(given) :]
    rival = np.vstack([units[: len(given)], normalised(parts)], dtype=rows.dtype)  # type: ignore[arg-type]
    return learn(method=SparseNMF, rivals=[(rule, rival)])
