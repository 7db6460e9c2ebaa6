"""The built-in losses."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import expit

from jaxcode._arguments import float_array, nonnegative
from jaxcode._core import Scalar, is_traced, namespace, static
from jaxcode._rows import Labels, Rows, by_label, in_columns, require_nonnegative
from jaxcode.losses._loss import Loss, column_weights, family

LEAST_RATE = 1e-7  # As a share of the count. Under it, Poisson's loss follows its tangent.
_LEAST_CHANCE = 1e-4  # A chance that is nearer to 0 or 1 gets the logit of this one.


class _Weighted(Loss):
    """A convex function of the residual, which each column's weight w scales by its root."""

    def _check_weights(self) -> None:
        if self._weights() is None:
            return self._set(columns=None)
        given, columns = by_label({"weights": self._weights()}, self._columns())
        weights = float_array("weights", given["weights"])
        if weights.ndim == 0 or not (is_traced(weights) or (np.asarray(weights) >= 0).all()):
            raise ValueError("a loss's weights must be one for each column, and not negative")
        if columns is not None and len(columns) != weights.size:
            raise ValueError(f"columns must be {weights.size} labels, not {len(columns)}")
        self._set(weights=weights.reshape(-1), columns=columns)

    def _columns(self) -> Labels | None:
        return vars(self).get("columns")

    def _in_columns(self, columns: Labels) -> Loss:
        if self._columns() is None:
            return self
        weights = in_columns({"weights": self._weights()}, self._columns(), columns, "the loss")
        return self.replace(**weights, columns=None)

    def _weights(self) -> Float[Array, " d"] | None:
        return vars(self)["weights"]

    def largest(
        self, output: Float[Array, " d"], low: Float[Array, " d"], high: Float[Array, " d"]
    ) -> Float[Array, " d"]:
        return jnp.maximum(self(output, low), self(output, high))

    def _residuals(self, output: Float[Array, " d"], row: Float[Array, " d"]) -> Float[Array, " d"]:
        residuals = jnp.asarray(output) - jnp.asarray(row)
        if (weights := self._weights()) is None:
            return residuals
        return residuals * jnp.broadcast_to(jnp.sqrt(weights), residuals.shape)


class Squared(_Weighted):
    """w (z - f)^2, with a weight w for each column. Every solver takes it.

    Attributes:
        weights: one for each entry of a row; by default, 1.
        columns: the weights' labels, which a pandas series brings with it. They are then matched to
            the rows' columns by label.

    >>> Squared([1.0, 0.25])(jnp.array([3.0, 3.0]), jnp.array([1.0, 1.0])).tolist()
    [4.0, 1.0]
    """

    weights: Float[Array, " d"] | None = None
    _: dataclasses.KW_ONLY
    columns: Labels | None = static(default=None)

    def __post_init__(self) -> None:
        self._check_weights()

    def __call__(self, output: Float[Array, " d"], row: Float[Array, " d"]) -> Float[Array, " d"]:
        return self._residuals(output, row) ** 2

    def _family(self) -> str:
        return "squared"


class Huber(_Weighted):
    """r^2 for a residual r up to `delta`, and 2 delta |r| - delta^2 beyond: it resists outliers.

    It is twice the usual form, so that it equals the squared error where residuals are small.

    Attributes:
        delta: in the data's units.
        weights, columns: as for `Squared`. Then r is the residual times the root of its weight.

    References:
        Huber (1964), Robust estimation of a location parameter.

    >>> Huber(2.0)(jnp.array([1.0, 5.0]), jnp.zeros(2)).tolist()
    [1.0, 16.0]
    """

    delta: Scalar = 1.0
    weights: Float[Array, " d"] | None = None
    _: dataclasses.KW_ONLY
    columns: Labels | None = static(default=None)

    def __post_init__(self) -> None:
        self._set(delta=nonnegative("delta", self.delta))
        if not is_traced(self.delta) and self.delta == 0:
            raise ValueError("delta must be positive, not 0")
        self._check_weights()

    def __call__(self, output: Float[Array, " d"], row: Float[Array, " d"]) -> Float[Array, " d"]:
        residuals = self._residuals(output, row)
        beyond = self.delta * (2 * jnp.abs(residuals) - self.delta)
        return jnp.where(jnp.abs(residuals) <= self.delta, residuals**2, beyond)

    def _family(self) -> str:
        return "huber"


class Poisson(Loss):
    """z log(z / f) - z + f, for a count z and a rate f: the generalised KL divergence.

    Below a rate of 1e-7 z it follows its tangent, and for z = 0 it is |f|. So it is finite and
    convex for every output, and a count that the scheme never expects costs about 16 z. For a
    negative count it is NaN.

    >>> Poisson()(jnp.array([2.0, 0.5]), jnp.array([2.0, 0.0])).tolist()
    [0.0, 0.5]
    """

    def __call__(self, output: Float[Array, " d"], row: Float[Array, " d"]) -> Float[Array, " d"]:
        output, row = jnp.asarray(output), jnp.asarray(row)
        count = jnp.where(row > 0, row, 1)
        low = output < LEAST_RATE * count
        rate = jnp.where(low, LEAST_RATE * count, output)
        # Near a perfect fit, the two terms would cancel.
        excess = (rate - count) / count
        near = jnp.abs(excess) < 0.5
        logarithm = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), jnp.log(rate / count))
        tangent = jnp.where(low, (1 / LEAST_RATE - 1) * (rate - output), 0)
        loss = count * jnp.maximum(excess - logarithm, 0) + tangent
        return jnp.where(row > 0, loss, jnp.where(row == 0, jnp.abs(output), jnp.nan))

    def curvature(self, output: Float[Array, " d"], row: Float[Array, " d"]) -> Float[Array, " d"]:
        curved = output > LEAST_RATE * row
        rate = jnp.where(curved, output, 1)
        return jnp.where(curved, row / rate / rate, 0)

    def largest(
        self, output: Float[Array, " d"], low: Float[Array, " d"], high: Float[Array, " d"]
    ) -> Float[Array, " d"]:
        # It is convex in the count too, and a count is never under 0.
        return jnp.maximum(self(output, jnp.maximum(low, 0)), self(output, jnp.maximum(high, 0)))

    @property
    def nonnegative(self) -> bool:
        return True

    def _family(self) -> str:
        return "poisson"


class Bernoulli(Loss):
    """-log(p) for an entry of 1 and -log(1 - p) for a 0, where the output is the logit of p.

    This is the logistic loss, for occupancies and binary tables. For an entry between 0 and 1 it is
    the KL divergence, which is 0 where p is the entry, and for any other it is NaN. `decode` gives
    logits, which are not projected onto the scheme's domain, and `impute` gives chances.

    >>> Bernoulli()(jnp.array([-20.0, 200.0]), jnp.ones(2)).tolist()
    [20.0, 0.0]
    """

    def __call__(self, output: Float[Array, " d"], row: Float[Array, " d"]) -> Float[Array, " d"]:
        output, row = jnp.asarray(output), jnp.asarray(row)

        def term(share: Array, logit: Array) -> Array:
            return share * (jnp.log(jnp.where(share > 0, share, 1)) + jax.nn.softplus(-logit))

        loss = term(row, output) + term(1 - row, -output)
        # Rounding may leave it under 0. Clipping that must not take away the slope.
        loss -= jax.lax.stop_gradient(jnp.minimum(loss, 0))
        return jnp.where((row >= 0) & (row <= 1), loss, jnp.nan)

    def curvature(self, output: Float[Array, " d"], row: Float[Array, " d"]) -> Float[Array, " d"]:
        return jax.nn.sigmoid(output) * jax.nn.sigmoid(-output)

    def largest(
        self, output: Float[Array, " d"], low: Float[Array, " d"], high: Float[Array, " d"]
    ) -> Float[Array, " d"]:
        # It is convex in the entry too.
        return jnp.maximum(self(output, jnp.clip(low, 0, 1)), self(output, jnp.clip(high, 0, 1)))

    def _family(self) -> str:
        return "bernoulli"


def takes_logits(loss: Loss | None) -> bool:
    """Whether the outputs are logits, and so no rows themselves."""
    return family(loss) == "bernoulli"


def rows_for(loss: Loss | None, outputs: Float[Any, "..."]) -> Float[Any, "..."]:
    """The rows that these outputs fit best."""
    if not takes_logits(loss):
        return outputs
    return expit(outputs) if namespace(outputs) is np else jax.nn.sigmoid(outputs)


def outputs_for(loss: Loss | None, rows: Float[Any, "..."]) -> Float[Any, "..."]:
    """Finite outputs that fit these rows about as well as any."""
    if not takes_logits(loss):
        return rows
    xp = namespace(rows)
    chances = xp.clip(rows, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
    return xp.log(chances) - xp.log1p(-chances)


def require_defined(loss: Loss | None, rows: Rows) -> None:
    """Raise if the loss is not defined for an observed entry."""
    if loss is not None and (loss.nonnegative or takes_logits(loss)):
        most = 1 if takes_logits(loss) else np.inf
        require_nonnegative(rows, f"the {type(loss).__name__} loss", most)


def as_loss(loss: Loss | str | None) -> Loss | None:
    """The loss of this name, or this one; None for plain squared error."""
    named = {kind.__name__.lower(): kind for kind in (Squared, Poisson, Huber, Bernoulli)}
    loss = named[loss]() if isinstance(loss, str) and loss in named else loss
    if loss is not None and not isinstance(loss, Loss):
        raise ValueError(f"loss must be one of {list(named)} or of jaxcode.losses, not {loss!r}")
    return None if family(loss) == "squared" and column_weights(loss) is None else loss
