"""The contract of a learner, tested on one batch and on a few rounds."""

from __future__ import annotations

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, PyTree

from jaxcode._core import cast_floats, kernel
from jaxcode._encoding import encode
from jaxcode._learning.alternating.loop import RISEN
from jaxcode._learning.fit import fit
from jaxcode._learning.learner import Learner
from jaxcode._rows import TrainingBatch, merge
from jaxcode._scheme import Scheme
from jaxcode.extend._contract import (
    ROUNDING,
    agree,
    naming_failures,
    require,
    require_instance,
    trial,
)

_ROUNDS = 8


@naming_failures
def check_learner(
    learner: Learner, scheme: Scheme, data: Float[ArrayLike, "rows ..."] | None = None
) -> None:
    """Test that a learner's statistics are weighted sums, and that its rounds do no harm.

    Args:
        learner: an instance of a subclass of `Learner`.
        scheme: one for it to train.
        data: a few finite rows; by default, noisy outputs of the scheme.

    Raises:
        AssertionError: names the first member that is wrong.
    """
    require_instance(learner, Learner)
    holds = functools.partial(require, owner=learner)
    scheme, given = trial(scheme, data)
    rows = jnp.asarray(given)
    state = cast_floats(learner.init(scheme, rows, jax.random.key(0)), rows.dtype)
    first = learner.scheme(state)
    holds(isinstance(first, Scheme), breach="`scheme` must give a Scheme")
    found = encode(first, rows)
    codes = found.codes if found.indices is None else found.indices
    whole = TrainingBatch(rows, jnp.full(len(rows), 1 / len(rows), rows.dtype), None, codes)
    statistics = functools.partial(kernel(type(learner).statistics), learner, state)

    half = len(rows) // 2
    parts = [jax.tree.map(operator.itemgetter(own), whole) for own in np.s_[:half, half:]]
    total = statistics(whole)
    halves = [statistics(part) for part in parts]
    adds = _shapes(halves[0]) == _shapes(total) and agree(merge(*halves), total)
    holds(adds, breach="`statistics` must add over batches")
    padding = parts[0]._replace(shares=0 * parts[0].shares)
    padded = merge(total, statistics(padding))
    holds(agree(padded, total), breach="`statistics` must weight each row by its share")
    following = kernel(type(learner).update)(learner, state, total)
    holds(
        _shapes(following) == _shapes(state),
        breach="`update` must keep the state's structure and shapes",
    )
    result = fit(scheme, rows, key=0, learner=learner, steps=_ROUNDS, progress=False)
    allowed = RISEN * found.errors.mean() + ROUNDING**2 * jnp.mean(jnp.sum(rows**2, 1))
    holds(result.history[-1] <= allowed, breach="its rounds must not raise the risk")


def _shapes(tree: PyTree) -> object:
    return jax.tree.flatten(jax.tree.map(np.shape, tree))
