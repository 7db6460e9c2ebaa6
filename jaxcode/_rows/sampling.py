"""Random row numbers, drawn by the rows' shares."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

_MANY_ROWS = 2**20  # Shuffling more than this for a small draw would be most of the work.


def draw(
    shares: Float[np.ndarray, " rows"], random: np.random.Generator, size: int
) -> Int[np.ndarray, " size"]:
    """`size` row numbers in random order, each as often as its share says, to within 1."""
    if shares.strides == (0,) and len(shares) > max(_MANY_ROWS, 64 * size):
        return random.choice(len(shares), size, replace=False)
    order = random.permutation(np.flatnonzero(shares))
    edges = np.cumsum(shares[order])
    marks = (np.arange(size) + random.uniform(0.001, 0.999)) / size * edges[-1]
    return random.permutation(order[np.searchsorted(edges, marks)])


def sample(
    shares: Float[np.ndarray, " rows"], random: np.random.Generator, size: int
) -> tuple[slice | Int[np.ndarray, " few"], Float[np.ndarray, " few"]]:
    """At most `size` rows that stand for all of them, and their new shares."""
    if len(shares) <= size:
        return slice(None), shares
    if np.count_nonzero(shares) <= size:
        return (which := np.flatnonzero(shares)), shares[which]
    which, counts = np.unique(draw(shares, random, size), return_counts=True)
    return which, counts / size


def shuffled_passes(
    shares: Float[np.ndarray, " rows"], random: np.random.Generator, size: int
) -> Iterator[Int[np.ndarray, " size"]]:
    """Endless blocks of `size` row numbers, running through one shuffled pass after another."""
    waiting = np.zeros(0, int)
    count = int(np.count_nonzero(shares))
    while True:
        while len(waiting) < size:
            waiting = np.concatenate([waiting, draw(shares, random, count)])
        yield waiting[:size]
        waiting = waiting[size:]
