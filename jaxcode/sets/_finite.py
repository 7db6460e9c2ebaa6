"""Finite sets."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxcode._arguments import float_array
from jaxcode._core import Scalar, argmin, norm, widen
from jaxcode._nearest import nearest, tabulate
from jaxcode.sets._constraints import Constraints
from jaxcode.sets._set import Set
from jaxcode.sets._simplex import Vertices


class Listed(Set):
    """A set of `_size` members, each named by one index."""

    @property
    def _size(self) -> int:
        raise NotImplementedError

    @property
    def convex(self) -> bool:
        return self._size == 1

    @property
    def _choices(self) -> tuple[int, ...]:
        return (self._size,)

    def _project(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        return self._select(self._locate(x), x.dtype)

    def _constraints(self, dtype: Any) -> Constraints | None:
        if not self.convex:
            return None
        only = self._select(jnp.zeros(1, jnp.int32), dtype)
        return Constraints.of(self.dim, only, only, dtype)

    def _sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return self._select(jax.random.randint(key, (n, 1), 0, self._size), float)

    def _log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        return widen(jnp.full_like(eps, math.log(self._size)))


class Basis(Listed, Vertices):
    """The `dim` unit vectors: the codebook of k-means."""

    @property
    def _size(self) -> int:
        return self.dim

    def _select(self, indices: Int[Array, "*batch 1"], dtype: Any) -> Float[Array, "*batch dim"]:
        return jax.nn.one_hot(indices[..., 0], self.dim, dtype=dtype)

    def _locate(self, x: Float[Array, "*batch dim"]) -> Int[Array, "*batch 1"]:
        return argmin(-lax.stop_gradient(x))[..., None]

    def _combine(self, indices: Int[Array, " 1"], atoms: Float[Array, "dim d"]) -> Array:
        return atoms[indices[0]]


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
    def _size(self) -> int:
        return self.points.shape[-2]

    @property
    def max_norm(self) -> Scalar:
        return jnp.max(norm(self.points))

    @property
    def diameter(self) -> Scalar:
        return jnp.max(self._farthest(self.points))

    def _middle(self) -> Float[Array, " dim"]:
        return jnp.min(self.points, 0) / 2 + jnp.max(self.points, 0) / 2

    def _select(self, indices: Int[Array, "*batch 1"], dtype: Any) -> Float[Array, "*batch dim"]:
        return jnp.asarray(self.points, dtype)[indices[..., 0]]

    def _locate(self, x: Float[Array, "*batch dim"]) -> Int[Array, "*batch 1"]:
        return nearest(tabulate(self.points), x.reshape(-1, self.dim)).reshape(*x.shape[:-1], 1)

    def _support(self, v: Float[Array, "*batch dim"]) -> Float[Array, " *batch"]:
        return self._most(lambda row: jnp.matmul(self.points, row, precision="highest"), v)

    def _farthest(self, x: Float[Array, "*batch dim"]) -> Float[Array, " *batch"]:
        return self._most(lambda row: norm(self.points - row[None]), x)

    def _most(self, values: Any, x: Float[Array, "*batch dim"]) -> Float[Array, " *batch"]:
        """The largest of `values(row)` for each row, a few rows at a time."""
        rows, size = x.reshape(-1, self.dim), max(1, 2**22 // self.points.size)
        return lax.map(lambda row: values(row).max(), rows, batch_size=size).reshape(x.shape[:-1])
