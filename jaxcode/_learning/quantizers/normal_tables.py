"""Standard normal entries for a trellis, spread more evenly than independent draws are.

A register's oldest symbol tells apart the branches that enter a state, and its newest those that
leave one. Either way, the 16 entries should be far from each other.
"""

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from jaxcode._learning.quantizers.allocation import BRANCHES

_SHORT_RUN = 3  # In so few dimensions, covering the tails matters more than keeping angles wide.
_WHITENINGS = 4


def normal_table(span: int, run: int, random: np.random.Generator) -> Float[np.ndarray, "e run"]:
    """An entry for each value of a register of `span` symbols."""
    if span == 1:
        return _stratified(1, run, random)[:, 0, 0]
    middles = BRANCHES ** (span - 2)
    return (_stratified if run <= _SHORT_RUN else _whitened)(middles, run, random).reshape(-1, run)


def _stratified(middles: int, run: int, random: np.random.Generator) -> np.ndarray:
    """A Latin square of the 16 strata of each coordinate. No quantile is taken twice."""
    entries = np.empty((run, BRANCHES, middles, BRANCHES))
    for column in entries:
        oldest, newest = random.random((2, BRANCHES, middles)).argsort(1)
        strata = (oldest[..., None] + newest.T) % BRANCHES
        ranks = (strata + random.random(strata.shape)).argsort(None).argsort()
        column[...] = ndtri((ranks + 0.5) / column.size).reshape(column.shape)
    return np.moveaxis(entries, 0, -1)


def _whitened(middles: int, run: int, random: np.random.Generator) -> np.ndarray:
    """Centred and whitened among the branches of each kind in turn."""
    entries = random.standard_normal((BRANCHES, middles, BRANCHES, run))
    rank = min(run, BRANCHES - 1)
    for _ in range(_WHITENINGS):
        entries = entries.swapaxes(0, 2)
        centred = entries - entries.mean(2, keepdims=True)
        left, _, right = np.linalg.svd(centred, full_matrices=False)
        entries = left[..., :rank] @ right[..., :rank, :]
    return entries / np.sqrt(np.mean(entries**2))
