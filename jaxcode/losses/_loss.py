"""The protocol of a loss, and a row's error under one."""

from __future__ import annotations

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcode._core import Mask, Pytree, drop_stale_members, squared_error
from jaxcode._rows import Labels


class Loss(Pytree, ABC):
    """The cost of an output against a row, entry by entry. A row's error is the sum.

    A subclass declares its fields as a dataclass does, and supplies `__call__`, in JAX. It must not
    be negative, and must never fall as the output moves away from its best value. That need not be
    the row: outputs may be logits. `extend.check_loss` tests the result. Overriding a loss's
    `__call__` drops its other members.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        derived = "curvature", "largest", "nonnegative", "_family", "_weights"
        drop_stale_members(cls, Loss, "__call__", derived)

    @abstractmethod
    def __call__(self, output: Float[Array, " d"], row: Float[Array, " d"]) -> Float[Array, " d"]:
        """Each entry's loss, which depends on no other entry."""

    def curvature(self, output: Float[Array, " d"], row: Float[Array, " d"]) -> Float[Array, " d"]:
        """Each entry's second derivative in the output; by default, JAX's."""
        slopes = jax.grad(lambda output: self(output, row).sum())
        return jax.grad(lambda output: slopes(output).sum())(output)

    def largest(
        self, output: Float[Array, " d"], low: Float[Array, " d"], high: Float[Array, " d"]
    ) -> Float[Array, " d"]:
        """An upper bound on each entry's loss, over all rows from `low` to `high`."""
        raise ValueError(
            f"a certificate needs the loss's method `largest`, which {type(self).__name__} lacks"
        )

    @property
    def nonnegative(self) -> bool:
        """Whether it is only defined for rows with no negative entry; by default, False."""
        return False

    def _family(self) -> str | None:
        return None

    def _in_columns(self, columns: Labels) -> Loss:
        return self

    def _weights(self) -> Float[Array, " d"] | None:
        return None


def family(loss: Loss | None) -> str | None:
    """The name of a built-in loss, in lower case; None for a user's."""
    return "squared" if loss is None else loss._family()


def column_weights(loss: Loss | None) -> Float[Array, " d"] | None:
    """A built-in loss's weights, if it has any."""
    return None if loss is None else loss._weights()


def loss_in_columns(loss: Loss | None, columns: Labels | None) -> Loss | None:
    """A loss for rows with these columns, by which any labels of its weights are matched."""
    return loss if loss is None or columns is None else loss._in_columns(columns)


def total_loss(
    loss: Loss | None, outputs: Float[Array, "*rows d"], rows: Float[Array, "*rows d"], mask: Mask
) -> Float[Array, " *rows"]:
    """Each row's error, in which an unobserved entry counts for 0 even if it is NaN."""
    if loss is None:
        return squared_error(outputs - rows, mask)
    if mask is not None:
        rows = jnp.where(mask > 0, rows, 0)
        outputs = jnp.where(mask > 0, outputs, 0)
    terms = jnp.vectorize(loss, signature="(d),(d)->(d)")(*jnp.broadcast_arrays(outputs, rows))
    return jnp.sum(terms if mask is None else jnp.broadcast_to(mask, terms.shape) * terms, -1)
