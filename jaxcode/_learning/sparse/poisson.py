"""NMF under Poisson's loss, by coordinate descent on codes and atoms in turn, with extrapolation.

Carbonetto, Sarkar, Wang and Stephens (2021), Non-negative matrix factorization algorithms greatly
improve topic model fits.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from jaxcode._learning.run import Round
from jaxcode._learning.sparse.nndsvd import first_atoms
from jaxcode._rows import Products, Rows, masks_of, row_sums, with_entries
from jaxcode.solvers._poisson import Effort, Lines

# The first rounds are gentle, so that no entry is lost to a start that means nothing yet.
_GENTLE, _USUAL = Effort(1, 0.5, 0.0), Effort(3, 0.1, 0.0)
_GENTLE_ROUNDS = 4
_USUAL_SHARE = 0.1  # So much of the mean row is added to each first atom, so that no rate is 0.
_WINDOW = 4  # Momentum makes gains uneven, so they are judged over this many rounds.
_STRICTER = 0.1  # Most of the loss is the counts' own noise, so a share of it is a loose test.


class Counts:
    """The observed nonzero counts, by rows and by columns."""

    def __init__(self, data: Rows, k: int) -> None:
        self.data = data
        self.matrix, weights = _nonzeros(data)
        self.rows = Lines(self.matrix, weights, k, data.dtype)
        relative = data.shares * data.count
        if "weights" in data.extras:
            by_row = np.repeat(relative, np.diff(self.matrix.indptr))
            weights = by_row if weights is None else by_row * weights
        turned = None if weights is None else with_entries(self.matrix, weights).T.tocsr().data
        self.columns = Lines(self.matrix.T.tocsr(), turned, k, data.dtype)
        self._relative = relative[:, None]

    def row_totals(self, atoms: Float[np.ndarray, "d k"]) -> Float[np.ndarray, "#rows k"]:
        """Each atom's sum over a row's observed entries."""
        if self.data.mask is None:
            return atoms.sum(0, keepdims=True)
        return np.concatenate([mask @ atoms for _, mask in self._masks()])

    def column_totals(self, codes: Float[np.ndarray, "rows k"]) -> Float[np.ndarray, "#d k"]:
        """The codes' sum over the rows in which a column was observed."""
        codes = self._relative * codes
        if self.data.mask is None:
            return codes.sum(0, keepdims=True)
        return np.sum([mask.T @ codes[which] for which, mask in self._masks()], 0)

    def _masks(self) -> Iterator[tuple[slice, np.ndarray]]:
        for start, block in masks_of(self.data).source.blocks():
            flat = block.reshape(len(block), -1).astype(self.data.dtype, copy=False)
            yield slice(start, start + len(block)), flat


def rounds(
    counts: Counts,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
    tolerance: float,
) -> Iterator[Round]:
    """Endless rounds from the given atoms and NNDSVDa's others. A state is (k, d) atoms."""
    data, k = counts.data, len(held)
    usual = (data.shares @ counts.matrix)[:, None] * random.uniform(0.5, 1.5, (data.width, k))
    parts = first_atoms(Products(counts.matrix, float), data, k, random).T
    atoms = _summing_to_one(parts) + _USUAL_SHARE * _summing_to_one(usual)
    atoms[:, : len(given)] = given.T
    atoms = lead = _summing_to_one(atoms)
    sizes = row_sums(counts.matrix, counts.matrix.data.astype(float))
    codes = sizes[:, None] / k * random.uniform(0.5, 1.5, (len(sizes), k))
    rounding = np.finfo(data.dtype).eps * (data.shares @ sizes)
    momentum = 0.5
    risks = [np.inf]
    while True:
        gentle = len(risks) <= _GENTLE_ROUNDS
        effort = _GENTLE if gentle else _USUAL
        codes = counts.rows.improve(codes, lead, counts.row_totals(lead), effort).codes
        found = counts.columns.improve(lead, codes, counts.column_totals(codes), effort, ~held)
        risk = float(found.losses.sum(dtype=float)) / data.count
        new = _summing_to_one(found.codes)
        codes = codes * found.codes.sum(0)

        fell = risk <= risks[-1]
        momentum = min(1.1 * momentum, 0.95) if fell else momentum / 1.5
        ahead = 0 if gentle or not fell else momentum
        lead = np.maximum(new + ahead * (new - atoms), effort.shrink * new)
        atoms = new
        risks.append(risk)
        gain = min(risks[:-_WINDOW], default=np.inf) - min(risks)
        level = gain <= _WINDOW * (_STRICTER * tolerance * risk + rounding)
        yield Round(risk, bool(level and len(risks) > _GENTLE_ROUNDS + _WINDOW), atoms.T)


def _summing_to_one(atoms: Float[np.ndarray, "d k"]) -> Float[np.ndarray, "d k"]:
    sums = atoms.sum(0, dtype=float)
    return atoms / np.where(sums > 0, sums, 1)


def _nonzeros(data: Rows) -> tuple[sparse.csr_array, np.ndarray | None]:
    """The observed counts that are not 0, and their weights if there is a mask."""
    if data.matrix is not None:
        return data.matrix, None
    parts, weights = [], []
    for _, part in data.blocks():
        block, seen = part.values, part.mask
        flat = block.reshape(len(block), -1).astype(data.dtype, copy=False)
        if seen is not None:
            flat = np.where(seen.reshape(flat.shape) > 0, flat, 0)
            weights.append(seen.reshape(flat.shape)[flat != 0].astype(data.dtype))
        parts.append(sparse.csr_array(flat))
    return sparse.vstack(parts, "csr"), np.concatenate(weights) if weights else None
