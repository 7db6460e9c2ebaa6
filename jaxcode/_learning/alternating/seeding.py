"""Starting atoms: the user's own, or rows chosen to lie far apart."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxcode._core import divide, magnitude, norm, static_kernel
from jaxcode._rows import (
    TrainingSet,
    as_array,
    as_rows,
    chunk_rows,
    padded_size,
    read,
    require_finite,
    row_width,
)

_EXTREME_SAMPLE = 2048


def given_atoms(
    data: TrainingSet, k: int, init: ArrayLike | None, fixed: ArrayLike | Sequence[int] | None
) -> tuple[Float[np.ndarray, "given d"], Bool[np.ndarray, " k"]]:
    """The first atoms, of which there may be fewer than k, and which of the k are held fixed."""
    atoms = np.zeros((0, data.width), data.dtype)
    if init is not None:
        rows = as_rows(init, "init")
        if len(rows) > k or row_width(rows) != data.width:
            raise ValueError(
                f"init must hold at most k = {k} atoms of shape {data.row_shape}, "
                f"but has shape {rows.shape}"
            )
        require_finite(rows, "init")
        atoms = np.array(read(rows, slice(None), data.dtype))
    held = np.zeros(k, bool)
    if fixed is not None and (chosen := np.asarray(as_array(fixed, "fixed"))).size:
        if chosen.dtype == bool and chosen.shape in ((k,), (len(atoms),)):
            chosen = np.flatnonzero(chosen)
        if chosen.dtype.kind not in "iu" or np.any((chosen < 0) | (chosen >= len(atoms))):
            raise ValueError(
                f"fixed must be indices into, or a boolean mask over, the {len(atoms)} atoms "
                f"of init, not {fixed}"
            )
        held[chosen] = True
    return atoms, held


def seed_atoms(
    data: TrainingSet,
    k: int,
    given: Float[np.ndarray, "given d"],
    random: np.random.Generator,
    *,
    rays: bool = False,
) -> Float[np.ndarray, "k d"]:
    """The given atoms, then rows chosen by greedy k-means++ from a sample.

    With `rays`, only a row's direction counts, up to sign, and chosen rows get norm 1.
    """
    if len(given) == k:
        return given
    most = max(4 * k, min(4096, 16 * chunk_rows(data.width)))
    sample = (data.sample_with_far_rows if rays else data.sample)(random, most)
    size = min(most, padded_size(len(sample.rows)))
    shares = np.pad(sample.shares, (0, size - len(sample.rows))).astype(data.dtype)
    atoms = np.pad(given, ((0, k - len(given)), (0, 0)))
    seed = np.int32(random.integers(2**31))
    return np.array(_spread(sample.read(slice(None), size), shares, atoms, len(given), seed, rays))


def extreme_atoms(
    data: TrainingSet, k: int, given: Float[np.ndarray, "given d"], random: np.random.Generator
) -> Float[np.ndarray, "k d"]:
    """The given atoms, then the row farthest from their span: successive projection."""
    sample = data.sample(random, max(4 * k, _EXTREME_SAMPLE))
    points = np.vstack([given, np.asarray(sample.read(np.flatnonzero(sample.shares)))])
    centred = points - points.mean(0, dtype=np.float64)
    first = 0 if len(given) else int(np.argmax(np.einsum("nd,nd->n", centred, centred)))
    centred -= centred[first]
    squares = np.einsum("nd,nd->n", centred, centred)
    basis = centred[:0]
    chosen = [first]
    for place in range(1, k):
        squares[chosen] = -np.inf
        chosen.append(place if place < len(given) else int(np.argmax(squares)))
        axis = centred[chosen[-1]] - basis @ centred[chosen[-1]] @ basis
        axis /= np.linalg.norm(axis) or 1
        squares = squares - np.einsum("nd,d->n", centred, axis) ** 2
        basis = np.vstack([basis, axis])
    return points[chosen]


@static_kernel("rays")
def _spread(
    rows: Float[Array, "rows d"],
    shares: Float[Array, " rows"],
    atoms: Float[Array, "k d"],
    given: Int[Array, ""],
    seed: Int[Array, ""],
    rays: bool,
) -> Float[Array, "k d"]:
    rows = jnp.where(shares[:, None] > 0, rows, 0)
    if rays:
        lengths = norm(rows)
        shares = shares * (lengths / magnitude(lengths)) ** 2
        rows = divide(rows, lengths[:, None])
    centre = jnp.zeros_like(rows[:1]) if rays else (shares @ rows)[None]
    unit = 1 if rays else magnitude(jnp.where(shares[:, None] > 0, rows - centre, 0))
    points = jnp.where(shares[:, None] > 0, (rows - centre) / unit, 0)
    columns = points.T
    squares = jnp.sum(points**2, 1)
    key = jax.random.key(seed)
    trials = 2 + int(math.log(len(atoms)))

    def place(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        atoms, distances = state
        # Try a few rows, drawn by their distance, and keep the one that helps most.
        odds = jnp.cumsum(shares * jnp.where(index == 0, 1, distances))
        odds = jnp.where(odds[-1] > 0, odds, jnp.cumsum(shares))
        marks = odds[-1] * jax.random.uniform(jax.random.fold_in(key, index), (trials,), odds.dtype)
        tried = jnp.minimum(jnp.sum(odds[None] <= marks[:, None], 1), jnp.argmax(odds))
        products = points[tried] @ columns
        rough = 1 - products**2 if rays else squares[None] + squares[tried, None] - 2 * products
        best = tried[jnp.argmin(jnp.minimum(rough, distances[None]) @ shares)]
        atom = jnp.where(index < given, atoms[index], rows[best])
        # The distances that are kept come from differences, which do not cancel.
        if rays:
            direction = divide(atom, norm(atom))
            differences = points - jnp.outer(points @ direction, direction)
        else:
            differences = points - (atom[None] - centre) / unit
        return atoms.at[index].set(atom), jnp.minimum(distances, jnp.sum(differences**2, 1))

    return lax.fori_loop(0, len(atoms), place, (atoms, jnp.full_like(shares, jnp.inf)))[0]
