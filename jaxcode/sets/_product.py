"""The Cartesian product of sets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxcode._core import Scalar, norm, widen
from jaxcode._rows import Labels
from jaxcode.sets._codes import split
from jaxcode.sets._set import Points, Set
from jaxcode.sets._structure import Structure


class Product(Set):
    """Members of each set in turn, joined end to end.

    >>> from jaxcode.sets import Basis, Box
    >>> Product(Basis(2), Box(1)).project([0.2, 0.7, 3.0]).tolist()
    [0.0, 1.0, 1.0]
    """

    sets: tuple[Set, ...]

    def __init__(self, *sets: Set) -> None:
        self._set(sets=sets)
        self.__post_init__()

    def __post_init__(self) -> None:
        self._set(sets=tuple(self.sets))
        if not self.sets or not all(isinstance(factor, Set) for factor in self.sets):
            raise ValueError(f"Product takes one or more sets as arguments, not {self.sets}")

    def __repr__(self) -> str:
        runs = [(name, len(list(run))) for name, run in itertools.groupby(map(repr, self.sets))]
        return f"Product({', '.join(name if n == 1 else f'*[{name}] * {n}' for name, n in runs)})"

    @property
    def dim(self) -> int:
        return sum(factor.dim for factor in self.sets)

    @property
    def convex(self) -> bool:
        return all(factor.convex for factor in self.sets)

    @property
    def max_norm(self) -> Scalar:
        return norm(jnp.array([factor.max_norm for factor in self.sets]))

    @property
    def diameter(self) -> Scalar:
        return norm(jnp.array([factor.diameter for factor in self.sets]))

    def _in_columns(self, columns: Labels) -> Set:
        ends = itertools.accumulate(factor.dim for factor in self.sets)
        factors = [
            factor._in_columns(columns[end - factor.dim : end])
            for factor, end in zip(self.sets, ends, strict=True)
        ]
        is_same = all(new is old for new, old in zip(factors, self.sets, strict=True))
        return self if is_same else self.replace(sets=factors)

    def _split(self, x: Float[Array, "*batch dim"]) -> Iterator[tuple[Set, Array]]:
        return zip(self.sets, split(x, [factor.dim for factor in self.sets], -1), strict=True)

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        return jnp.concatenate([factor.project(part) for factor, part in self._split(x)], -1)

    def _structure(self) -> Structure:
        return Structure(factors=self.sets)

    def _contains(self, x: Float[Array, "*batch dim"]) -> Bool[Array, " *batch"]:
        return jnp.stack([factor._contains(part) for factor, part in self._split(x)]).all(0)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        pairs = zip(self.sets, jax.random.split(key, len(self.sets)), strict=True)
        return jnp.concatenate([factor.sample(own_key, n) for factor, own_key in pairs], -1)

    def support(self, v: Points) -> Float[Array, " *batch"]:
        return jnp.stack([factor.support(part) for factor, part in self._split(v)]).sum(0)

    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        return norm(jnp.stack([factor.farthest(part) for factor, part in self._split(x)], -1))

    def log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        # Squared distances add over the factors, so each gets an equal share of eps^2.
        share = eps / widen(jnp.asarray(math.sqrt(len(self.sets)), eps.dtype))
        return widen(sum(factor.log_covering(share) for factor in self.sets), len(self.sets))

    def _middle(self) -> Float[Array, " dim"]:
        return jnp.concatenate([factor._middle() for factor in self.sets])

    @property
    def sizes(self) -> tuple[int, ...] | None:
        each = [factor.sizes or () for factor in self.sets]
        return tuple(itertools.chain(*each)) if all(each) else None

    def members(self, indices: Int[Array, "*batch factors"], dtype: DTypeLike = float) -> Array:
        own = split(indices, [len(factor.sizes or ()) for factor in self.sets], -1)
        parts = zip(self.sets, own, strict=True)
        return jnp.concatenate([factor.members(part, dtype) for factor, part in parts], -1)

    def locate(self, x: Points) -> Int[Array, "*batch factors"]:
        return jnp.concatenate([factor.locate(part) for factor, part in self._split(x)], -1)
