"""Before a dictionary stops: split atoms that serve two directions, in place of redundant ones.

Alternation cannot do it, since pursuit keeps two atoms on one direction both in use.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxcode._core import divide, magnitude, normalised
from jaxcode._encoding import encode
from jaxcode._rows import Rows
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.sets._set import structure

_WORTHWHILE = 0.02  # The least share of the risk that a split must promise to gain.
_POWER_ITERATIONS = 6


def split_atoms(
    scheme: Scheme, held: Bool[np.ndarray, " k"], data: Rows, random: np.random.Generator
) -> Float[np.ndarray, "k d"] | None:
    """Atoms from which alternation may reach a lower risk on these rows, or None."""
    counted = random.permutation(np.flatnonzero(data.shares))
    rows: Any = np.asarray(data.read(counted))
    atoms: Any = np.array(affine_parts(scheme)[0])
    roots = np.sqrt(data.shares[counted]).astype(rows.dtype)[:, None]
    mask = data.read_mask(counted)
    codes = roots * (np.asarray(encode(scheme, rows, mask=mask).codes) / magnitude(rows))
    residuals = roots * (rows / magnitude(rows)) - codes @ atoms
    residuals = residuals if mask is None else residuals * np.sqrt(mask / mask.max())

    # Without an atom, its rows could use the one that is nearest to it.
    usage, units = np.sum(codes**2, 0), np.asarray(normalised(atoms))
    cosines = units @ units.T * ~np.eye(len(atoms), dtype=bool)
    cosines = np.abs(cosines) if structure(scheme.codebook).low is None else cosines
    costs = np.where(held, np.inf, usage * (1 - cosines.max(1) ** 2))
    axes, gains = _residual_axes(residuals, codes != 0, random)
    offsets = np.sqrt(divide(gains, usage))[:, None] * axes

    least, busy = _WORTHWHILE * np.sum(residuals**2), held.copy()
    for split in np.argsort(-gains):
        if busy[split]:
            continue
        spare = np.where(busy | (np.arange(len(atoms)) == split), np.inf, costs)
        if not gains[split] - spare.min() > least:
            break
        given_up = np.argmin(spare)
        atoms[[split, given_up]] = normalised(atoms[split] + np.outer([1, -1], offsets[split]))
        busy[[split, given_up, np.argmax(cosines[given_up])]] = True
    return atoms if (busy & ~held).any() else None


def _residual_axes(
    residuals: Float[np.ndarray, "rows d"],
    used: Bool[np.ndarray, "rows k"],
    random: np.random.Generator,
) -> tuple[Float[np.ndarray, "k d"], Float[np.ndarray, " k"]]:
    """The principal axis of the residuals of each atom's rows, and their squares along it.

    Half of the rows find the axes and the others measure them, so that noise promises little.
    """
    axes = random.standard_normal((used.shape[1], residuals.shape[1]), residuals.dtype)
    for _ in range(_POWER_ITERATIONS):
        axes = np.asarray(normalised((used[::2] * (residuals[::2] @ axes.T)).T @ residuals[::2]))
    return axes, 2 * np.sum(used[1::2] * (residuals[1::2] @ axes.T) ** 2, 0)
