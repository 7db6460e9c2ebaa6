"""Vectors of small whole numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcode._arguments import whole
from jaxcode._core import norm, static, widen
from jaxcode.sets._set import Points, Set
from jaxcode.sets._structure import Structure

_LARGEST_SIZE = 2**24  # float32 holds every whole number below it.


class Grid(Set):
    """Vectors whose entry i is a whole number from 0 to under `counts[i]`.

    It is the codebook of `quantizer`. A member is its own indices, so no code is one-hot.

    >>> Grid([4, 2]).project([2.2, 7.0]).tolist()
    [2.0, 1.0]
    """

    counts: tuple[int, ...] = static()

    def __init__(self, counts: Sequence[int]) -> None:
        self._set(counts=counts)
        self.__post_init__()

    def __post_init__(self) -> None:
        if np.ndim(self.counts) != 1 or not len(self.counts):
            raise ValueError(f"counts must list one or more sizes, not {self.counts!r}")
        self._set(counts=tuple(whole("each of counts", count) for count in self.counts))
        if max(self.counts) > _LARGEST_SIZE:
            raise ValueError(f"each of counts must be at most 2^24, not {max(self.counts)}")

    def __repr__(self) -> str:
        return f"Grid({self.dim} entries, {math.log2(math.prod(self.counts)):.4g} bits)"

    @property
    def dim(self) -> int:
        return len(self.counts)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.counts

    @property
    def convex(self) -> bool:
        return max(self.counts) == 1

    @property
    def max_norm(self) -> float:
        return math.hypot(*(count - 1 for count in self.counts))

    @property
    def diameter(self) -> float:
        return self.max_norm

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        return self._nearest(x)

    def locate(self, x: Points) -> Int[Array, "*batch dim"]:
        return self._nearest(x).astype(jnp.int32)

    def members(
        self, indices: Int[Array, "*batch dim"], dtype: DTypeLike = float
    ) -> Float[Array, "*batch dim"]:
        return indices.astype(dtype)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return self.members(jax.random.randint(key, (n, self.dim), 0, np.array([self.counts])))

    def support(self, v: Points) -> Float[Array, " *batch"]:
        return jnp.sum(jnp.maximum(v, 0) * self._last(v), -1)

    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        return norm(jnp.maximum(x, self._last(x) - x))

    def log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        return widen(jnp.full_like(eps, math.log(math.prod(self.counts))))

    def _structure(self) -> Structure:
        return Structure(whole=True)

    def _middle(self) -> Float[Array, " dim"]:
        return self._last(jnp.zeros(self.dim)) / 2

    def _nearest(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        return jnp.clip(jnp.round(lax.stop_gradient(x)), 0, self._last(x))

    def _last(self, like: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        return jnp.broadcast_to(np.array(self.counts, like.dtype) - 1, like.shape)
