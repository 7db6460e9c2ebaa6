"""A convex set as bounds, fixed sums and balls: the form that an active-set method needs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Scalar, divide, epsilon, norm, where
from jaxcode.sets import Set
from jaxcode.sets._set import structure
from jaxcode.sets._structure import Structure


class Groups(NamedTuple):
    """Disjoint groups of variables, each with a size: the total of a sum, or a ball's radius."""

    members: Bool[np.ndarray, "groups n"]
    sizes: Float[Array, " groups"]

    @classmethod
    def of(cls, n: int, size: Scalar | None, dtype: DTypeLike) -> "Groups":
        """One group of all n variables, or no group if there is no size."""
        sizes = jnp.asarray([] if size is None else [size], dtype)
        return cls(np.ones((len(sizes), n), bool), sizes)

    @classmethod
    def joined(cls, parts: Sequence["Groups"]) -> "Groups":
        """The groups of several runs of variables that stand end to end."""
        ends = np.cumsum([part.members.shape[1] for part in parts])
        members = [
            np.pad(part.members, ((0, 0), (end - part.members.shape[1], ends[-1] - end)))
            for part, end in zip(parts, ends, strict=True)
        ]
        return cls(np.concatenate(members), jnp.concatenate([part.sizes for part in parts]))

    def split(self, x: Float[Array, " n"]) -> Float[Array, "groups n"]:
        """Each group's own entries of x, with zeros elsewhere."""
        return where(self.members, x[None], 0)

    def spread(self, values: Array, elsewhere: float = 0) -> Array:
        """For each variable, its group's value."""
        gathered = jnp.sum(where(self.members, values[:, None], 0), 0, dtype=values.dtype)
        return where(self.members.any(0), gathered, elsewhere)


class Constraints(NamedTuple):
    """Bounds on n variables, some of whose groups have a fixed sum or lie in a ball.

    Each variable, times its sign, adds to one entry of the code. So an entry of the l1 ball is the
    difference of two nonnegative variables, and a slack variable has the sign 0.
    """

    entries: Int[np.ndarray, " n"]
    signs: Int[np.ndarray, " n"]
    low: Float[Array, " n"]
    high: Float[Array, " n"]
    sums: Groups
    balls: Groups

    @classmethod
    def of(cls, n: int, form: Structure, dtype: DTypeLike) -> "Constraints":
        """Constraints on the n entries of the code itself."""
        low, high = (
            jnp.broadcast_to(jnp.asarray(open_end if end is None else end, dtype), (n,))
            for end, open_end in ((form.low, -jnp.inf), (form.high, jnp.inf))
        )
        groups = Groups.of(n, form.total, dtype), Groups.of(n, form.radius, dtype)
        return cls(np.arange(n), np.ones(n, np.int8), low, high, *groups)

    @classmethod
    def joined(cls, parts: Sequence["Constraints"]) -> "Constraints":
        """The constraints of a Cartesian product."""
        offsets = np.cumsum([0, *(part.dim for part in parts[:-1])])
        return cls(
            np.concatenate([part.entries + at for part, at in zip(parts, offsets, strict=True)]),
            np.concatenate([part.signs for part in parts]),
            jnp.concatenate([part.low for part in parts]),
            jnp.concatenate([part.high for part in parts]),
            Groups.joined([part.sums for part in parts]),
            Groups.joined([part.balls for part in parts]),
        )

    @property
    def dim(self) -> int:
        """The length of a code."""
        return int(self.entries.max()) + 1

    def of_variables(self, array: Float[Array, "k m"]) -> Float[Array, "n m"]:
        """For each variable, its entry's row of the array, times its sign."""
        is_split = len(self.entries) > self.dim
        return array[self.entries] * self.signs[:, None] if is_split else array

    def variables(self, code: Float[Array, " k"]) -> Float[Array, " n"]:
        """The variables that stand for a member of the set."""
        if not len(self.sums.sizes):
            return jnp.clip(code, self.low, self.high)
        x = jnp.clip(code[self.entries] * self.signs, self.low, self.high)
        slack = jnp.maximum(self.sums.sizes - self.sums.split(x).sum(1), 0)
        return where(self.signs == 0, self.sums.spread(slack), x)

    def code(self, x: Float[Array, " n"]) -> Float[Array, " k"]:
        """The code that these variables stand for."""
        if len(x) == self.dim:
            return x
        return jnp.zeros(self.dim, x.dtype).at[self.entries].add(x * self.signs)

    def restored(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        """Variables that have just strayed from the set, back inside it.

        Groups are rescaled. A projection would shift all their variables alike, which could swamp
        a small one whose atom is long.
        """
        x = jnp.clip(x, self.low, self.high)
        totals = self.sums.split(x).sum(1)
        drifted = jnp.abs(totals - self.sums.sizes) > 4 * epsilon(x) * self.sums.sizes
        if len(totals):
            x *= self.sums.spread(where(drifted, divide(self.sums.sizes, totals), 1), 1)
        if not len(self.balls.sizes):
            return x
        lengths = norm(self.balls.split(x))
        outside = lengths > self.balls.sizes * (1 + 2 * epsilon(x))
        return x * self.balls.spread(where(outside, divide(self.balls.sizes, lengths), 1), 1)


def has_constraints(codebook: Set) -> bool:
    """Whether the set is convex, and knows that it is made of bounds, sums and balls."""
    form = structure(codebook)
    if form.factors:
        return all(map(has_constraints, form.factors))
    return codebook.convex and not form.has_only()


def constraints_of(codebook: Set, dtype: DTypeLike) -> Constraints | None:
    """The set as bounds, sums and balls, if it has that form."""
    if not has_constraints(codebook):
        return None
    form = structure(codebook)
    dim = codebook.dim
    if form.factors:
        return Constraints.joined(
            [part for factor in form.factors if (part := constraints_of(factor, dtype))]
        )
    if form.l1_radius is not None:
        # The entries' positive parts, their negative parts and a slack variable fill a simplex.
        signs = np.repeat(np.array([1, -1, 0], np.int8), [dim, dim, 1])
        simplex = Constraints.of(len(signs), Structure(low=0, total=form.l1_radius), dtype)
        return simplex._replace(entries=np.arange(len(signs)) % dim, signs=signs)
    return Constraints.of(dim, form, dtype)
