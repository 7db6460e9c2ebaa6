"""The contract of a loss."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._core import cast_floats, supplies
from jaxcode._rows import Rows
from jaxcode.extend._contract import (
    PROBES,
    ROUNDING,
    agree,
    naming_failures,
    require,
    require_instance,
)
from jaxcode.losses import Loss
from jaxcode.losses._standard import takes_logits

_WIDTH = 4
_SHARES = 0.25, 0.5, 0.75


@naming_failures
def check_loss(loss: Loss, data: Float[ArrayLike, "rows ..."] | None = None) -> None:
    """Test that a loss is not negative, has one minimum in the output, and acts entry by entry.

    A check can find a fault, but passing it proves nothing. Certificates take `largest` on trust.

    Args:
        loss: an instance of a subclass of `losses.Loss`.
        data: rows like those to come, which serve as outputs too; by default, four columns of
            numbers from 0.1 to 5, or to 1 for `losses.Bernoulli`.

    Raises:
        AssertionError: names the first member that is wrong.

    >>> import jaxcode as jc
    >>> check_loss(jc.losses.Huber(0.5))
    """
    require_instance(loss, Loss)
    holds = functools.partial(require, owner=loss)
    random = np.random.default_rng(0)
    usual = random.uniform(0.1, 1 if takes_logits(loss) else 5, (PROBES, _WIDTH))
    given = usual if data is None else Rows.of(data).whole().values
    rows: Any = np.asarray(given[:PROBES], np.float32).reshape(min(len(given), PROBES), -1)
    outputs: Any = random.permutation(rows)
    loss = cast_floats(loss, np.float32)

    def values(outputs: Any, rows: Any = rows) -> np.ndarray:
        return np.asarray(jax.vmap(loss)(outputs, rows))

    found = values(outputs)
    holds(found.shape == rows.shape, breach="`__call__` must give a loss for each entry")
    slack = ROUNDING * np.abs(found).max()
    is_proper = np.isfinite(found) & (np.minimum(found, values(rows)) >= -slack)
    holds(is_proper, breach="`__call__` must be finite and not negative")
    between = np.max([values(rows + share * (outputs - rows)) for share in _SHARES], 0)
    is_unimodal = between <= np.maximum(found, values(rows)) + slack
    holds(is_unimodal, breach="`__call__` must have a single minimum in the output")
    changed = values(np.c_[rows[:, :1], outputs[:, 1:]])
    holds(agree(changed[:, 1:], found[:, 1:]), breach="`__call__` must act entry by entry")
    slopes = jax.grad(lambda x: jax.vmap(loss)(x, rows).sum())
    holds(
        np.isfinite([slopes(outputs), slopes(rows)]), breach="`__call__` must have a finite slope"
    )
    stated, derived = (
        jax.vmap(method)(outputs, rows)
        for method in (loss.curvature, functools.partial(Loss.curvature, loss))
    )
    holds(
        agree(stated, derived, 1e-2),
        breach="`curvature` must be the second derivative of `__call__`",
    )
    if supplies(loss, Loss.largest):
        low, high = rows.min(0), rows.max(0)
        bounds = np.asarray(jax.vmap(lambda output: loss.largest(output, low, high))(outputs))
        ends = [values(outputs, np.broadcast_to(end, rows.shape)) for end in (low, high)]
        holds(np.max([found, *ends], 0) <= bounds + slack, breach="`largest` must be a bound")
