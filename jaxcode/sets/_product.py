"""The Cartesian product of sets."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxcode._core import Scalar, norm, widen
from jaxcode.sets._constraints import Constraints
from jaxcode.sets._set import Set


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

    def _split(self, x: Array, sizes: list[int] | None = None) -> Iterator[tuple[Set, Array]]:
        cuts = list(itertools.accumulate(sizes or [factor.dim for factor in self.sets]))
        return zip(self.sets, jnp.split(x, cuts[:-1], -1), strict=True)

    def _split_indices(self, indices: Int[Array, "*batch factors"]) -> Iterator[tuple[Set, Array]]:
        return self._split(indices, [len(factor._choices or ()) for factor in self.sets])

    def _project(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        return jnp.concatenate([factor._project(part) for factor, part in self._split(x)], -1)

    def _centre(self, atoms: Float[Array, "dim d"]) -> tuple[Float[Array, "dim d"], Array]:
        pairs = [factor._centre(part.T) for factor, part in self._split(atoms.T)]
        smaller, common = zip(*pairs, strict=True)
        return jnp.concatenate(smaller), jnp.stack(common).sum(0)

    def _constraints(self, dtype: Any) -> Constraints | None:
        parts = [own for factor in self.sets if (own := factor._constraints(dtype)) is not None]
        return Constraints.joined(parts) if len(parts) == len(self.sets) else None

    def _contains(self, x: Float[Array, "*batch dim"]) -> Bool[Array, " *batch"]:
        return jnp.stack([factor._contains(part) for factor, part in self._split(x)]).all(0)

    def _sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        pairs = zip(self.sets, jax.random.split(key, len(self.sets)), strict=True)
        return jnp.concatenate([factor._sample(own_key, n) for factor, own_key in pairs], -1)

    def _support(self, v: Float[Array, "*batch dim"]) -> Float[Array, " *batch"]:
        return jnp.stack([factor._support(part) for factor, part in self._split(v)]).sum(0)

    def _farthest(self, x: Float[Array, "*batch dim"]) -> Float[Array, " *batch"]:
        return norm(jnp.stack([factor._farthest(part) for factor, part in self._split(x)], -1))

    def _log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        # Squared distances add over the factors, so each gets an equal share of eps^2.
        share = eps / widen(jnp.asarray(math.sqrt(len(self.sets)), eps.dtype))
        return widen(sum(factor.log_covering(share) for factor in self.sets), len(self.sets))

    def _middle(self) -> Float[Array, " dim"]:
        return jnp.concatenate([factor._middle() for factor in self.sets])

    @property
    def _span(self) -> int:
        return sum(factor._span for factor in self.sets)

    @property
    def _choices(self) -> tuple[int, ...] | None:
        each = [factor._choices or () for factor in self.sets]
        return tuple(itertools.chain(*each)) if all(each) else None

    def _select(self, indices: Int[Array, "*batch factors"], dtype: Any) -> Array:
        parts = self._split_indices(indices)
        return jnp.concatenate([factor._select(part, dtype) for factor, part in parts], -1)

    def _locate(self, x: Float[Array, "*batch dim"]) -> Int[Array, "*batch factors"]:
        return jnp.concatenate([factor._locate(part) for factor, part in self._split(x)], -1)

    def _combine(self, indices: Int[Array, " factors"], atoms: Float[Array, "dim d"]) -> Array:
        parts = zip(self._split_indices(indices), self._split(atoms.T), strict=True)
        return jnp.stack([factor._combine(own, part.T) for (factor, own), (_, part) in parts]).sum(
            0
        )
