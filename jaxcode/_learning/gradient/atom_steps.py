"""Minibatch steps for a large dictionary: codes by pursuit, and Adam on the atoms alone.

Capping a row's length keeps it from freezing the atoms that it uses. An atom that is little used,
or that a busier one could stand in for, is replaced by a near copy of an atom whose rows fit badly,
moved by the residual of one of them.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import (
    add_at,
    divide,
    in_order,
    kernel,
    normalised,
    squared_error,
    steering,
    where,
)
from jaxcode._learning.gradient.generalised_pursuit import rough_codes
from jaxcode._rows import TrainingBatch, map_rows
from jaxcode.sets import SparseBall

BATCH = 512
_PART = 256  # The rows of a batch that are encoded together. Parts run side by side.
_RATE = 0.25  # About the length of a full step, for an atom of length 1.
_ADAM = optax.scale_by_adam(b1=0.9, b2=0.99, eps=1e-15)
_JITTER = 0.7  # Such steps, of random direction, would add about half of the error.
_LONG = 8  # A row of over so many times the median length counts as if it had that length.
_DEAD = 0.25  # Losing a dead atom costs under this share of the mean, and its part of the error.
_TELLING_USES = 50  # That is judged once the average atom has had so many uses.


class _Coded(NamedTuple):
    support: Int[Array, "rows nonzeros"]
    values: Float[Array, "rows nonzeros"]
    slopes: Any  # Minus half the gradient of the weighted error in the output.
    errors: Float[Array, " rows"]  # Each times its row's weight,
    energies: Float[Array, "rows nonzeros"]  # and likewise the squares of the values.
    total: Float[Array, " 1"]  # The sum of the errors, in which long rows have their whole weight.


class AtomTrainer:
    """Atoms in training, with Adam's moments and a count of their uses.

    Attributes:
        unit: a usual row's norm, in which errors are measured.
    """

    def __init__(
        self,
        codebook: SparseBall,
        atoms: Float[np.ndarray, "k d"],
        held: Bool[np.ndarray, " k"],
        unit: float,
    ) -> None:
        self.unit, self._held = unit, held
        self._codebook = codebook.replace(radius=float(codebook.radius) / unit)
        zeros = np.zeros_like(atoms)
        adam = optax.ScaleByAdamState(np.int32(0), zeros, zeros)
        self.atoms, self._adam = jax.device_put((atoms, adam))
        # Since dead atoms were last sought: each one's squared values and part of the error; uses.
        (self._energies, self._blames), self._uses = np.zeros((2, len(atoms))), 0

    def take_steps(
        self, batches: Iterator[TrainingBatch], rates: Float[np.ndarray, " steps"], *, revive: bool
    ) -> float:
        """A step at each share of the full rate. It gives the mean error that the batches had."""
        error = weight = 0.0
        for rate, batch in zip(rates, batches, strict=False):
            coded = self._coded(batch)
            seen: Any = _joined([part._replace(slopes=None) for part in coded])
            energies = np.bincount(seen.support.ravel(), seen.energies.ravel(), len(self._held))
            lengths = _step_lengths(rate, energies, seen.errors.sum(dtype=float))
            steps = (lengths / math.sqrt(self.atoms.shape[1])).astype(self.atoms.dtype)
            self.atoms, self._adam = _step(self.atoms, self._adam, self._held, coded, steps)
            self._energies += energies
            self._uses += int(np.count_nonzero(seen.energies))
            parts = (
                divide(seen.energies, seen.energies.sum(1, keepdims=True)) * seen.errors[:, None]
            )
            self._blames += np.bincount(seen.support.ravel(), parts.ravel(), len(self._held))
            error += seen.total.sum(dtype=float)
            weight += float(batch.shares.sum())
        if revive and self._uses >= _TELLING_USES * len(self._held):
            self._revive(coded)
        return float(divide(error, weight)) * self.unit**2

    def _coded(self, batch: TrainingBatch) -> list[_Coded]:
        def encode(start: int) -> _Coded:
            part = jax.tree.map(lambda x: x[start : start + _PART], batch)
            return _encode(self._codebook, self.atoms, self.atoms.dtype.type(self.unit), part)

        return list(in_order(encode, range(0, BATCH, _PART), threads=True))

    def _revive(self, coded: list[_Coded]) -> None:
        """Replace dead atoms by what the last batch's worst rows would have their main atoms be."""
        atoms, costs = np.array(self.atoms), self._energies * self._apart()
        is_cheap = costs <= self._blames.mean()
        # The error may lie in a few directions, so one atom at a time is given up for more.
        cheapest = np.argmin(np.where(self._held, np.inf, costs))
        is_cheap[cheapest] |= costs[cheapest] <= self._blames.sum() / 2
        dead = np.flatnonzero(is_cheap & (costs <= _DEAD * costs.mean()) & ~self._held)
        last = _joined(coded)
        slots = np.arange(BATCH), np.argmax(last.energies, 1)
        main = last.support[slots]
        # The worst row of each of the atoms whose rows have had the most error.
        order = np.lexsort((-last.errors, -self._blames[main]))
        order = order[np.sort(np.unique(main[order], return_index=True)[1])]
        worst = order[last.errors[order] > 0][: len(dead)]
        parts = last.values[slots][worst, None] * atoms[main[worst]]
        slopes = last.slopes[worst]
        residuals = slopes * divide(last.errors[worst], np.sum(slopes**2, 1))[:, None]
        atoms[dead[np.argsort(costs[dead])[: len(worst)]]] = normalised(parts + residuals)
        self._energies[:] = self._blames[:] = self._uses = 0
        self.atoms = jax.device_put(atoms)

    def _apart(self) -> Float[np.ndarray, " k"]:
        """Each atom's least squared sine with one that is more used, and could stand in for it."""
        k = len(self._held)
        ranks = np.argsort(np.lexsort((self._energies, self._held))).astype(np.int32)
        shared = self._codebook, self.atoms, ranks
        types = self.atoms.dtype, np.int32
        return np.asarray(map_rows(_apart, shared, [self.atoms, ranks], types, k))


def _joined(parts: list[_Coded]) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _step_lengths(
    rate: float, energies: Float[np.ndarray, " k"], error: float
) -> Float[np.ndarray, " k"]:
    """How far each atom moves, at this share of the full rate.

    A random step adds its square times the atom's energy to the error. Long steps get atoms out of
    poor places, so only as the rate falls are they held to a share of the error.
    """
    usual = np.median(energies[energies > 0]) if energies.any() else 1.0
    quiet = _JITTER * np.sqrt(error / len(energies) / np.maximum(energies, usual))
    return rate * _RATE**rate * np.minimum(_RATE, quiet) ** (1 - rate)


@kernel
def _apart(shared: Any, count: Array, own: Array, ranks: Int[Array, "rows 1"]) -> Array:
    codebook, atoms, others = shared
    cosines = where(others[None] > ranks, normalised(own) @ normalised(atoms).T, 0)
    return 1 - jnp.max(cosines if codebook.nonnegative else jnp.abs(cosines), 1) ** 2


@kernel
def _encode(codebook: SparseBall, atoms: Array, unit: Array, batch: TrainingBatch) -> _Coded:
    rows, shares, mask, _ = batch
    rows = where(shares[:, None] > 0, rows / unit, 0)
    with steering():
        support, values, residuals = rough_codes(codebook, atoms, rows, mask)
    total = (shares @ squared_error(residuals))[None]
    # One long row's gradient would swamp Adam's second moments, and freeze its atoms.
    squares = squared_error(rows, mask)
    usual = jnp.nanmedian(where(squares > 0, squares, jnp.nan))
    shares = where(squares > _LONG**2 * usual, shares * _LONG**2 * usual / squares, shares)
    slopes = shares[:, None] * (residuals if mask is None else residuals * jnp.sqrt(mask))
    weights = shares if mask is None else shares * jnp.mean(mask, 1)
    energies = weights[:, None] * values**2
    return _Coded(support, values, slopes, shares * squared_error(residuals), energies, total)


@kernel
def _step(
    atoms: Array, adam: optax.OptState, held: Array, coded: list[_Coded], lengths: Array
) -> tuple[Array, optax.OptState]:
    support, values, slopes, *_ = jax.tree.map(lambda *parts: jnp.concatenate(parts), *coded)
    terms = (values[:, :, None] * slopes[:, None]).reshape(support.size, -1)
    pull = add_at(jnp.zeros_like(atoms), support.ravel(), terms)
    moves, adam = _ADAM.update(pull, adam)
    moved = atoms + lengths[:, None] * moves
    moved *= divide(1, jnp.sqrt(jnp.sum(moved**2, 1, keepdims=True)))
    return where(held[:, None], atoms, moved), adam
