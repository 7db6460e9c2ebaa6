"""Finite sets."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxcode._arguments import float_array
from jaxcode._core import BLOCK_NUMBERS, Scalar, argmin, norm, widen
from jaxcode._nearest import nearest, tabulate
from jaxcode.sets._set import Points, Set
from jaxcode.sets._simplex import Vertices
from jaxcode.sets._structure import Structure


class Listed(Set):
    """A finite set whose members are each named by one index."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int]:
        """How many members there are."""

    @property
    def convex(self) -> bool:
        return self.sizes == (1,)

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        return self._members(self._locate(x), x.dtype)

    def members(
        self, indices: Int[Array, "*batch 1"], dtype: DTypeLike = float
    ) -> Float[Array, "*batch dim"]:
        return self._members(indices, dtype)

    def locate(self, x: Points) -> Int[Array, "*batch 1"]:
        return self._locate(x)

    @abstractmethod
    def _members(self, indices: Int[Array, "*batch 1"], dtype: DTypeLike) -> Array:
        """`members`, for `project` to use even in a subclass that has dropped it."""

    @abstractmethod
    def _locate(self, x: Points) -> Int[Array, "*batch 1"]:
        """Likewise for `locate`."""

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return self.members(jax.random.randint(key, (n, 1), 0, self.sizes[0]))

    def log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        return widen(jnp.full_like(eps, math.log(self.sizes[0])))


class Basis(Listed, Vertices):
    """The `dim` unit vectors: the codebook of k-means."""

    @property
    def sizes(self) -> tuple[int]:
        return (self.dim,)

    def _members(
        self, indices: Int[Array, "*batch 1"], dtype: DTypeLike
    ) -> Float[Array, "*batch dim"]:
        return jax.nn.one_hot(indices[..., 0], self.dim, dtype=dtype)

    def _locate(self, x: Points) -> Int[Array, "*batch 1"]:
        return argmin(-lax.stop_gradient(x))[..., None]

    def _structure(self) -> Structure:
        return Structure(low=0, total=1.0, nonzeros=1)


class Finite(Listed):
    """The rows of `points`.

    >>> Finite([[0.0], [20000.0], [20001.0]]).project([20000.75]).tolist()
    [20001.0]
    """

    points: Float[Array, "m dim"]

    def __init__(self, points: Float[ArrayLike, "m dim"]) -> None:
        self._set(points=points)
        self.__post_init__()

    def __post_init__(self) -> None:
        points = float_array("points", self.points)
        if points.ndim != 2 or points.size == 0:
            raise ValueError(f"points must have shape (members, dim), not {points.shape}")
        self._set(points=points)

    @property
    def dim(self) -> int:
        return self.points.shape[-1]

    @property
    def sizes(self) -> tuple[int]:
        return (self.points.shape[-2],)

    def _structure(self) -> Structure:
        return Structure(self.points[0], self.points[0]) if self.convex else Structure()

    @property
    def max_norm(self) -> Scalar:
        return jnp.max(norm(self.points))

    @property
    def diameter(self) -> Scalar:
        return jnp.max(self._most(lambda row: norm(self.points - row[None]), self.points))

    def _middle(self) -> Float[Array, " dim"]:
        return jnp.min(self.points, 0) / 2 + jnp.max(self.points, 0) / 2

    def _members(
        self, indices: Int[Array, "*batch 1"], dtype: DTypeLike
    ) -> Float[Array, "*batch dim"]:
        return jnp.asarray(self.points, dtype)[indices[..., 0]]

    def _locate(self, x: Points) -> Int[Array, "*batch 1"]:
        return nearest(tabulate(self.points), x.reshape(-1, self.dim)).reshape(*x.shape[:-1], 1)

    def support(self, v: Points) -> Float[Array, " *batch"]:
        return self._most(lambda row: jnp.matmul(self.points, row, precision="highest"), v)

    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        return self._most(lambda row: norm(self.points - row[None]), x)

    def _most(
        self, values: Callable[[Array], Array], x: Float[Array, "*batch dim"]
    ) -> Float[Array, " *batch"]:
        """The largest of `values(row)` for each row, a few rows at a time."""
        rows = x.reshape(-1, self.dim)
        size = max(1, BLOCK_NUMBERS // self.points.size)
        return lax.map(lambda row: values(row).max(), rows, batch_size=size).reshape(x.shape[:-1])
