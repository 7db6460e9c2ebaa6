"""Nonnegative matrix factorisation."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import generator, whole
from jaxcode._core import public
from jaxcode._learning.alternating.directional_atoms import Directions
from jaxcode._learning.alternating.least_squares import factorise
from jaxcode._learning.alternating.seeding import given_atoms, seed_atoms
from jaxcode._learning.progress import Callback
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._rows import ROOM, TrainingSet
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import Linear
from jaxcode.sets import NonnegativeBall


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
) -> Fit:
    """Learn k nonnegative atoms of norm 1, for nonnegative codes.

    Each round takes ADMM steps on the codes, then updates one atom at a time, as in hierarchical
    alternating least squares (HALS). Atoms are extrapolated between rounds, and dead ones are
    replaced by rows. The result may be only a local minimum.

    Args:
        data: as for `kmeans`, with no negative entries.
        k: the number of atoms.
        radius: the largest norm of a code. Without a mask, a best code is never longer than its
            row, since no two atoms cancel. The default is ten times the longest training row, over
            the norm of the shortest fixed atom if that is under 1.
        mask: which entries were observed, or their weights, as for `encode`.
        init, fixed: as for `kmeans`, with no negative entries. Fixed atoms keep their own length.
        key, weights, tolerance, max_steps, callback, progress: as for `kmeans`.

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
    rows = TrainingSet.of(data, weights, mask, spread=True)
    k = whole("k", k)
    random = generator(key)
    run = Run(tolerance, max_steps, callback, progress)
    rows.expect_atoms(k)
    given, held = given_atoms(rows, k, init, fixed)
    rows.require(lambda part: part.min(1) >= 0, "has a negative entry, which NMF cannot take")
    if np.any(given < 0):
        raise ValueError("init has a negative entry, which NMF cannot take")
    atoms = seed_atoms(rows, k, given, random, rays=True)
    lengths = np.linalg.norm(atoms.astype(float), axis=1)
    units = (atoms / np.where(lengths == 0, 1, lengths)[:, None]).astype(atoms.dtype)
    rule = Directions(nonnegative=True, bounded=radius is not None or mask is not None)
    if radius is not None:
        units[held] = atoms[held]
        return factorise(rows, NonnegativeBall(k, radius), rule, units, held, random, run)

    # The default radius is out of the way, so training may give fixed atoms the others' length.
    room = ROOM * rows.longest()
    codebook = NonnegativeBall(k, room / np.min(lengths[held & (lengths > 0)], initial=1))

    def restore(scheme: Scheme) -> Scheme:
        decoder = Linear(np.where(held[:, None], atoms, affine_parts(scheme)[0]))
        return scheme.replace(codebook=codebook, decoder=decoder)

    return factorise(rows, NonnegativeBall(k, room), rule, units, held, random, run, finish=restore)
