"""The contract of a set, tested on points inside it, near it and far from it."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxcode._core import kernel
from jaxcode.extend._contract import (
    PROBES,
    ROUNDING,
    agree,
    naming_failures,
    require,
    require_instance,
)
from jaxcode.sets import Set
from jaxcode.sets._codes import in_range
from jaxcode.sets._set import has_support

_STEP = 3e-3  # Of a finite difference, as a share of the set's size.
_SMOOTH = 0.75  # The least share of the points at which no edge may spoil that difference.


@naming_failures
def check_set(codebook: Set) -> None:
    """Test each member of a set against its projection, on seeded points.

    A check can find a fault, but passing it proves nothing. Certificates take `max_norm`,
    `diameter`, `support`, `farthest` and `log_covering` on trust.

    Args:
        codebook: an instance of a subclass of `sets.Set`.

    Raises:
        AssertionError: names the first member that is wrong.

    >>> import jaxcode as jc
    >>> check_set(jc.sets.Ball(2))
    """
    require_instance(codebook, Set)
    holds = functools.partial(require, owner=codebook)
    size = float(codebook.max_norm) or 1.0
    slack = ROUNDING * size
    normal = np.random.default_rng(0).normal(size=(2, 4 * PROBES, codebook.dim))
    scales = size * np.geomspace(0.1, 10, 4 * PROBES)[:, None] / codebook.dim**0.5
    x, moves = (normal * [scales, np.full_like(scales, _STEP * size)]).astype(np.float32)

    nearest = np.asarray(kernel(type(codebook).project)(codebook, x))
    holds(nearest.shape == x.shape, breach="`project` must give a point of length `dim`")
    holds(np.isfinite(codebook.project(0 * x[0])), breach="`project` must be finite at 0")
    holds(codebook.contains(nearest), breach="`project` must leave a member where it is")
    sample = np.asarray(codebook.sample(0, PROBES))
    holds(codebook.contains(sample), breach="`sample` must give members")
    members = np.concatenate([nearest, sample]).astype(float)
    distances, apart = (
        np.stack([np.linalg.norm(own - y, axis=1) for y in members], 1) for own in (x, members)
    )
    gaps = np.linalg.norm(x - nearest, axis=1)
    holds(gaps <= distances.min(1) + slack, breach="`project` must give the nearest member")
    holds(np.linalg.norm(members, axis=1) <= size + slack, breach="`max_norm` is too small")
    holds(apart <= codebook.diameter + slack, breach="`diameter` is too small")
    holds(distances.max(1) <= codebook.farthest(x) + slack, breach="`farthest` is too small")
    for eps in size * np.geomspace(0.01, 1, 5):
        packed = np.sum(np.all(np.triu(apart <= 2 * eps, 1) == 0, 0))
        holds(np.log(packed) <= codebook.log_covering(eps), breach="`log_covering` is too small")
    if has_support(codebook):
        units = x / np.linalg.norm(x, axis=1, keepdims=True)
        reach = codebook.support(units)
        found = (units @ members.T).max(1)
        holds(found <= reach + slack, breach="`support` is too small")
        # The member nearest to t u is within max_norm^2 / 2t of the farthest along u.
        attained = np.sum(units * codebook.project(100 * size * units), 1)
        holds(reach <= attained + size / 100, breach="`support` is too large")
    if codebook.convex:
        between = (nearest + nearest[::-1]) / 2
        holds(codebook.contains(between), breach="it is `convex`, but lacks a midpoint")
    if codebook.sizes is None:
        slopes = jax.jvp(codebook.project, (x,), (moves,))[1]
        changes = (codebook.project(x + moves) - codebook.project(x - moves)) / 2
        exact = np.linalg.norm(slopes - changes, axis=1) <= 0.05 * np.linalg.norm(moves, axis=1)
        holds(exact.mean() >= _SMOOTH, breach="the derivative of `project` must be exact")
    else:
        indices = codebook.locate(x)
        holds(
            indices.shape == (len(x), len(codebook.sizes)),
            breach="`locate` needs an index per size",
        )
        holds(in_range(codebook.sizes, indices), breach="`locate` must give indices under `sizes`")
        holds(agree(codebook.members(indices), nearest), breach="`members` must undo `locate`")
        last = np.array([codebook.sizes]) - 1
        drawn = np.random.default_rng(0).integers(0, last + 1, (PROBES, last.size))
        named = codebook.members(jnp.vstack([drawn, last]))
        holds(codebook.contains(named), breach="every index under `sizes` must name a member")
