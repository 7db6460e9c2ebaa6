"""Rough sparse codes for training: orthogonal matching pursuit that adds several atoms a round.

It takes four products with the atoms, where `MatchingPursuit` takes one for each nonzero.

References:
    Wang, Kwon and Shim (2012), Generalized orthogonal matching pursuit.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import LoopState, Mask, argmin, divide, masked, where
from jaxcode.sets import SparseBall
from jaxcode.sets._balls import shrink

_ROUNDS = 4
_MOST_AT_ONCE = 16
_RIDGE = 1e-4  # Atoms of length 1 that are chosen together may be parallel.


def rough_codes(
    codebook: SparseBall, atoms: Float[Array, "k d"], rows: Float[Array, "rows d"], mask: Mask
) -> tuple[Int[Array, "rows nonzeros"], Float[Array, "rows nonzeros"], Float[Array, "rows d"]]:
    """The support and values of each row's code, and its residual, as `masked` has that."""
    count, most = len(rows), codebook.nonzeros
    # The first round takes one atom, since all atoms correlate with a baseline that rows share.
    later = max(min(most, _ROUNDS) - 1, -(-(most - 1) // _MOST_AT_ONCE), 1)
    at_once = max(1, -(-(most - 1) // later))
    roots = None if mask is None else jnp.sqrt(mask)
    squares = jnp.sum(atoms**2, 1)[None] if mask is None else mask @ (atoms**2).T
    scales = divide(1, jnp.sqrt(squares))
    rows = masked(rows, mask)

    def add(index: Array, state: LoopState) -> LoopState:
        support, used, _, residuals = state
        correlations = (residuals if roots is None else residuals * roots) @ atoms.T * scales
        best = _largest(correlations if codebook.nonnegative else jnp.abs(correlations), at_once)
        # New atoms take the first spare slots.
        turns = jnp.cumsum(~used, 1, jnp.int32) - 1
        room = 1 + -(-(most - 1) * index // later) - jnp.sum(used, 1, jnp.int32, keepdims=True)
        taken = ~used & (turns < jnp.minimum(room, at_once))
        support = where(taken, jnp.take_along_axis(best, turns, 1, mode="clip"), support)
        chosen = atoms[support] if roots is None else atoms[support] * roots[:, None]
        gram = jnp.einsum("nsd,ntd->nst", chosen, chosen)
        pulls = jnp.einsum("nsd,nd->ns", chosen, rows)
        used |= taken
        values = _least_squares(gram, pulls, used)
        if codebook.nonnegative:
            values = jnp.maximum(_least_squares(gram, pulls, values > 0), 0)
            used = values > 0
        values = shrink(values, codebook.radius)
        return support, used, values, rows - jnp.einsum("ns,nsd->nd", values, chosen)

    values = jnp.zeros((count, most), rows.dtype)
    start = jnp.zeros(values.shape, jnp.int32), values != 0, values, rows
    support, _, values, residuals = lax.fori_loop(0, min(most, 1 + later), add, start)
    return support, values, residuals


def _largest(scores: Float[Array, "rows k"], count: int) -> Int[Array, "rows count"]:
    """The best entry of each of the best groups of entries, since `top_k` is slow on a CPU."""
    k = scores.shape[1]
    groups = min(k, max(2 * count, 2 ** (math.isqrt(k).bit_length() + 1)))
    size = -(-k // groups)
    padded = jnp.pad(scores, ((0, 0), (0, groups * size - k)), constant_values=-jnp.inf)
    _, best = lax.top_k(jnp.max(padded.reshape(-1, size, groups), 1), count)
    members = best[:, :, None] + groups * jnp.arange(size, dtype=jnp.int32)[None, None]
    rivals = jnp.take_along_axis(padded, members.reshape(len(best), -1), 1)
    return best + groups * argmin(-rivals.reshape(members.shape))


def _least_squares(
    gram: Float[Array, "rows s s"], pulls: Float[Array, "rows s"], used: Array
) -> Float[Array, "rows s"]:
    """Gauss-Jordan elimination on the used slots. Rows go last, so that they share each step."""
    size = pulls.shape[1]
    identity = jnp.eye(size, dtype=gram.dtype)[None]
    gram = where(used[:, None] & used[:, :, None], gram, 0) * (1 + _RIDGE * identity)
    system = jnp.concatenate([gram, pulls[:, :, None]], 2).transpose(1, 2, 0)

    def eliminate(place: Array, system: Array) -> Array:
        pivot = divide(system[place], system[place, place][None])
        others = system - system[:, place, None] * pivot[None]
        return where(jnp.arange(size)[:, None, None] == place, pivot[None], others)

    return lax.fori_loop(0, size, eliminate, system)[:, -1].T
