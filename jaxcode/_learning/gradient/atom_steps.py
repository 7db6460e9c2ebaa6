"""Minibatch steps for a large dictionary: codes by pursuit, and Adam on the atoms alone."""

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
from jaxcode._rows import TrainingBatch
from jaxcode.sets import SparseBall

BATCH = 512
_PART = 256  # The rows of a batch that are encoded together. Parts run side by side.
_RATE = 0.25  # About the length of a full step, for an atom of length 1.
_ADAM = optax.scale_by_adam(b1=0.9, b2=0.99, eps=1e-15)
_DEAD = 0.02  # An atom is dead if it has under this share of the usual number of uses,
_TELLING_USES = 50  # over so many steps that the usual number is at least this.


class _Coded(NamedTuple):
    support: Int[Array, "rows nonzeros"]
    values: Float[Array, "rows nonzeros"]
    slopes: Float[Array, "rows d"]  # Minus half the gradient of the weighted error in the output.
    errors: Float[Array, " rows"]  # Each times its row's weight.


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
        adam = optax.ScaleByAdamState(np.int32(0), zeros, zeros)  # type: ignore[arg-type]
        self.atoms, self._adam = jax.device_put((atoms, adam))
        self._uses = np.zeros(len(atoms))

    def take_steps(
        self, batches: Iterator[TrainingBatch], rates: Float[np.ndarray, " steps"], *, revive: bool
    ) -> float:
        """A step at each share of the full rate. It gives the mean error that the batches had."""
        error = weight = 0.0
        for rate, batch in zip(rates, batches, strict=False):
            coded = self._coded(batch)
            step = self.atoms.dtype.type(rate * _RATE / math.sqrt(self.atoms.shape[1]))
            self.atoms, self._adam = _step(self.atoms, self._adam, self._held, coded, step)
            for part in jax.device_get([part._replace(slopes=None) for part in coded]):
                self._uses += np.bincount(part.support[part.values != 0], None, len(self._uses))
                error += part.errors.sum(dtype=float)
            weight += float(batch.shares.sum())
        if revive and self._uses.mean() >= _TELLING_USES:
            self._revive(coded)
        return float(divide(error, weight)) * self.unit**2

    def _coded(self, batch: TrainingBatch) -> list[_Coded]:
        def encode(start: int) -> _Coded:
            part = jax.tree.map(lambda x: x[start : start + _PART], batch)
            return _encode(self._codebook, self.atoms, self.atoms.dtype.type(self.unit), part)

        return list(in_order(encode, range(0, BATCH, _PART), threads=True))

    def _revive(self, coded: list[_Coded]) -> None:
        """Replace dead atoms by the residuals of the rows that the last batch fitted worst."""
        dead = np.flatnonzero((self._uses < _DEAD * self._uses.mean()) & ~self._held)
        self._uses[:] = 0
        last: Any = jax.tree.map(lambda *parts: np.concatenate(parts), *coded)
        worst = np.argsort(-last.errors)[: min(len(dead), np.count_nonzero(last.errors))]
        if len(worst):
            atoms = np.array(self.atoms)
            atoms[dead[: len(worst)]] = normalised(last.slopes[worst])
            self.atoms = jax.device_put(atoms)


@kernel
def _encode(codebook: SparseBall, atoms: Array, unit: Array, batch: TrainingBatch) -> _Coded:
    rows, shares, mask, _ = batch
    rows = where(shares[:, None] > 0, rows / unit, 0)
    with steering():
        support, values, residuals = rough_codes(codebook, atoms, rows, mask)
    slopes = shares[:, None] * (residuals if mask is None else residuals * jnp.sqrt(mask))
    return _Coded(support, values, slopes, shares * squared_error(residuals))


@kernel
def _step(
    atoms: Array, adam: optax.OptState, held: Array, coded: list[_Coded], rate: Array
) -> tuple[Array, optax.OptState]:
    support, values, slopes, _ = jax.tree.map(lambda *parts: jnp.concatenate(parts), *coded)
    terms = (values[:, :, None] * slopes[:, None]).reshape(support.size, -1)
    pull = add_at(jnp.zeros_like(atoms), support.ravel(), terms)
    moves, adam = _ADAM.update(pull, adam)
    moved = atoms + rate * moves  # type: ignore[operator]
    moved *= divide(1, jnp.sqrt(jnp.sum(moved**2, 1, keepdims=True)))
    return where(held[:, None], atoms, moved), adam
