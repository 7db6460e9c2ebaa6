"""A floor under the error of any k centres, from the semidefinite relaxation of k-means.

A partition of weighted rows has the error <D, P>. Here D holds half their squared distances, each
times the root of its two weights. P is a projector of rank k with no negative entry, whose range
holds u, the unit vector of the weights' roots. So for any symmetric N with no negative entry,
<D, P> >= <D - N, P>, and by Ky Fan's principle that is at least u'(D - N)u plus the k - 1 least
eigenvalues of D - N across u. ADMM only serves to find a good N.

References:
    Peng and Wei (2007), Approximating k-means-type clustering via semidefinite programming.
"""

import math

import numpy as np
from jaxtyping import Float, Int

from jaxcode._core import in_order, serial_blas

Square = Float[np.ndarray, "s s"]

# A step costs rows x block^2, so many rows are cut into smaller blocks, whose floor is lower.
_LARGEST_BLOCK, _SMALLEST_BLOCK = 512, 128
_STEP_COST = 2**33
_STRATIFIED_AXES = 64
_POWER_STEPS = 4
_MOST_STEPS = 200
_ROUND = 10  # Steps between two readings of the floor.
_GAIN = 0.04  # The search ends when a round adds under this share of the tolerance to the floor.
_RELAXATION = 1.7  # ADMM's over-relaxation.
_PENALTY = 2.0  # ADMM's is this times the block's variance over k.
_ROUNDING = 1e-15  # Of a float64 sum or eigenvalue, for each term and as a share of its size.


def centres_floor(
    rows: Float[np.ndarray, "n d"],
    shares: Float[np.ndarray, " n"],
    axes: Float[np.ndarray, "d rank"],
    k: int,
    random: np.random.Generator,
    tolerance: float,
    max_steps: int,
) -> float | None:
    """For centred float64 rows with positive shares; None if a block would have too few per centre.

    Any k centres have at least each block's floor on that block, so the floors add up. `axes` are
    the rows' principal ones.
    """
    size = min(_LARGEST_BLOCK, max(_SMALLEST_BLOCK, math.isqrt(_STEP_COST // len(rows))))
    blocks = _stratified(rows @ axes[:, :_STRATIFIED_AXES], -(-len(rows) // size), random)
    if len(blocks[-1]) < (k + 1 if len(blocks) == 1 else 2 * k):
        return None

    def floor(block: np.ndarray) -> float:
        return _block_floor(rows[block], shares[block], k, tolerance, min(max_steps, _MOST_STEPS))

    with serial_blas():
        return math.fsum(in_order(floor, blocks, threads=True))


def _stratified(
    scores: Float[np.ndarray, "n rank"], count: int, random: np.random.Generator
) -> list[Int[np.ndarray, " s"]]:
    """So many blocks, among which each set of so many near rows is dealt: an anticlustering.

    Each block then resembles the whole, and gains less from having centres of its own.
    """
    scores = scores / (np.abs(scores).max() or 1)

    def strata(which: Int[np.ndarray, " m"]) -> list[Int[np.ndarray, " few"]]:
        if len(which) <= count:
            return [random.permutation(which)]
        points = scores[which] - scores[which].mean(0)
        axis = random.normal(size=points.shape[1])
        for _ in range(_POWER_STEPS):
            axis = (points @ axis) @ points
            axis /= np.abs(axis).max() or 1
        half = max(1, len(which) // count // 2) * count
        low, high = np.split(which[np.argsort(points @ axis)], [half])
        return strata(low) + strata(high)

    everyone = np.arange(len(scores))
    order = everyone if count == 1 else np.concatenate(strata(everyone))
    return [order[block::count] for block in range(count)]


def _block_floor(
    rows: Float[np.ndarray, "s d"],
    shares: Float[np.ndarray, " s"],
    k: int,
    tolerance: float,
    steps: int,
) -> float:
    if not (unit := float(np.abs(rows).max())):
        return 0.0
    rows = rows / unit
    mass = shares.sum()
    roots = np.sqrt(shares / mass)
    squares = np.einsum("nd,nd->n", rows, rows)
    costs = (np.add.outer(squares, squares) / 2 - rows @ rows.T) * np.outer(roots, roots)
    if not (spread := roots @ costs @ roots) > 0:
        return 0.0

    prices = spread * _prices(costs / spread, roots, k, tolerance, steps)
    priced = costs - prices
    sizes = np.linalg.norm(priced) + np.linalg.norm(prices) + roots**2 @ squares
    rounding = _ROUNDING * k * (len(rows) + rows.shape[1] + 100) * sizes
    return float(max(0.0, _ky_fan(priced, roots, k) - rounding) * mass * unit * unit)


def _prices(
    costs: Square, roots: Float[np.ndarray, " s"], k: int, tolerance: float, steps: int
) -> Square:
    """The best N that ADMM meets. It splits P's eigenvalues from its signs, in float32."""
    costs, roots = costs.astype(np.float32), roots.astype(np.float32)
    penalty = _PENALTY / k
    pull = costs / penalty
    clipped, dual, best = np.zeros((3, *costs.shape), np.float32)
    highest = _ky_fan(costs, roots, k)
    for step in range(1, steps + 1):
        projector = _nearest_projector(clipped - dual - pull, roots, k)
        point = _RELAXATION * projector + (1 - _RELAXATION) * clipped + dual
        clipped, dual = np.maximum(point, 0), np.minimum(point, 0)
        if step % _ROUND and step < steps:
            continue
        floor = _ky_fan(costs + penalty * dual, roots, k)
        settled = 0 <= floor - highest <= _GAIN * tolerance * floor
        if floor > highest:
            highest, best = floor, dual
        if settled or k == 1:
            break
    return -penalty * (best.astype(np.float64) + best.T) / 2


def _ky_fan(matrix: Square, roots: Float[np.ndarray, " s"], k: int) -> float:
    across = _reflected(matrix, roots)
    return float(across[0, 0] + np.linalg.eigvalsh(across[1:, 1:])[: k - 1].sum())


def _nearest_projector(matrix: Square, roots: Float[np.ndarray, " s"], k: int) -> Square:
    """The nearest matrix in the convex hull of the projectors of rank k that keep `roots`."""
    values, axes = np.linalg.eigh(_reflected(matrix, roots)[1:, 1:])
    # The eigenvalues are shifted and clipped to [0, 1], where their sum must be k - 1.
    shifts = np.sort(np.concatenate([values, values - 1]))[::-1]
    totals = np.clip(values[None] - shifts[:, None], 0, 1).sum(1)
    kept = np.clip(values - np.float32(np.interp(k - 1, totals, shifts)), 0, 1)
    axes = axes[:, kept > 0]
    projector = np.zeros_like(matrix)
    projector[0, 0] = 1
    projector[1:, 1:] = (axes * kept[kept > 0]) @ axes.T
    return _reflected(projector, roots)


def _reflected(matrix: Square, roots: Float[np.ndarray, " s"]) -> Square:
    """H matrix H, for the Householder reflection H that swaps `roots` with minus the first axis."""
    normal = roots.copy()
    normal[0] += 1
    normal /= np.linalg.norm(normal)
    image = matrix @ normal
    half = np.outer(normal, 2 * (image - (normal @ image) * normal))
    return matrix - half - half.T
