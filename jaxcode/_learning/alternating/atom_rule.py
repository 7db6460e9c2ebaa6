"""What an atom may be in alternating least squares, and the sums from which it is updated."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcode._core import Pytree
from jaxcode._rows import Leaders


class Sums(NamedTuple):
    """Weighted sums over the rows, for codes h and residuals r."""

    error: Float[Array, ""]
    gram: Float[Array, "k k"]  # Of h' h.
    pull: Float[Array, "k d"]  # Of h' r.
    grams: Float[Array, "k k d"] | None = None  # With a mask, each coordinate has its own.


class AtomRule(Pytree):
    """What an atom may be. By default, anything."""

    @property
    def separable(self) -> bool:
        """Whether `constrain` treats each entry on its own."""
        return True

    @property
    def learns(self) -> bool:
        """Whether `constrain` changes the rule, so that atoms must take turns."""
        return False

    @property
    def most_sweeps(self) -> int:
        """The most sweeps over the atoms that are worth taking in one round."""
        return 96

    def constrain(
        self, index: Array, target: Float[Array, " d"]
    ) -> tuple[Float[Array, " d"], Self]:
        """The allowed atom nearest to `target`, and the rule with what it learned from that."""
        return target, self

    def settle(self, atoms: Float[Array, "k d"], held: Bool[Array, " k"]) -> Float[Array, "k d"]:
        """The atoms as they are kept between rounds. They may be rescaled if codes can follow."""
        return atoms

    def scout(
        self, rows: Float[Array, "rows d"], residuals: Float[Array, "rows d"], shares: Array
    ) -> Leaders | None:
        """Rows that `absorb` or `repair` could use."""
        return None

    def absorb(self, leaders: Leaders) -> Self:
        """The rule, before an update, with what `scout` found."""
        return self

    def repair(
        self, atoms: Float[Array, "k d"], held: Bool[Array, " k"], sums: Sums, leaders: Leaders
    ) -> tuple[Float[Array, "k d"], Bool[Array, " k"]]:
        """The atoms with useless ones replaced, and which those were."""
        return atoms, jnp.zeros_like(held)
