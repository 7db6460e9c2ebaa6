"""The box."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcode._arguments import whole
from jaxcode._core import Scalar, epsilon, is_traced, norm, static, widen
from jaxcode._covering import volumetric
from jaxcode._rows import Labels, as_array, by_label, in_columns
from jaxcode.sets._set import Points, Set
from jaxcode.sets._structure import Structure

_SHOWN_ENDS = 32


class Box(Set):
    """{h : low <= h <= high}. Each end is one number, or an array with `dim` entries.

    An end that is a pandas series gives the box its `columns`. As a domain, the box is then matched
    to the rows' columns by label.

    `contains` allows each entry 4 eps of the larger of its two ends, so that one wide coordinate
    does not loosen the others.

    >>> Box(3, low=-1).project([-2.0, 0.5, 2.0]).tolist()
    [-1.0, 0.5, 1.0]
    """

    dim: int = static()
    low: Any = 0.0
    high: Any = 1.0
    _: dataclasses.KW_ONLY
    columns: Labels | None = static(default=None)

    def __post_init__(self) -> None:
        self._set(dim=whole("dim", self.dim))
        given, columns = by_label({"low": self.low, "high": self.high}, self.columns)
        self._set(**{name: self._end(name, end) for name, end in given.items()}, columns=columns)
        if columns is not None and len(columns) != self.dim:
            raise ValueError(f"columns must be {self.dim} labels, not {len(columns)}")
        ends = self.low, self.high
        if not is_traced(ends) and np.any(np.greater(*ends)):
            raise ValueError("low must not be above high")

    def _end(self, name: str, value: Any) -> Any:
        """An end as given. Narrowing it to float32 could shrink a declared domain."""
        end = as_array(value, name)
        if not is_traced(end):
            end = np.array(end, np.float64)
            end.flags.writeable = False
            if not np.isfinite(end).all():
                raise ValueError(f"{name} must be finite")
        if end.ndim == 0:
            return end if is_traced(end) else float(end)
        if end.size != self.dim:
            raise ValueError(f"{name} must be one number or {self.dim}, not shape {end.shape}")
        return end.reshape(self.dim)

    def _in_columns(self, columns: Labels) -> Set:
        if self.columns is None:
            return self
        ends = {"low": self.low, "high": self.high}
        return self.replace(**in_columns(ends, self.columns, columns, "the domain"), columns=None)

    def _summary(self) -> dict[str, Any]:
        """A certificate prints its domain, so a table's limits are written out."""
        shown = super()._summary()
        for name, end in shown.items():
            if isinstance(end, np.ndarray) and end.ndim == 1 and len(end) <= _SHOWN_ENDS:
                shown[name] = tuple(end.tolist())
        return shown

    def _hull(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Ends that are sure to hold the box, although the cast may have rounded them inwards."""
        low, high = self._ends(shape)
        return low - epsilon(low) * jnp.abs(low), high + epsilon(high) * jnp.abs(high)

    def _ends(self, shape: tuple[int, ...] = ()) -> tuple[Array, Array]:
        shape = shape or (self.dim,)
        return jnp.broadcast_to(self.low, shape), jnp.broadcast_to(self.high, shape)

    @property
    def convex(self) -> bool:
        return True

    @property
    def max_norm(self) -> Scalar:
        low, high = self._ends()
        return norm(jnp.maximum(-low, high))

    @property
    def diameter(self) -> Scalar:
        return norm(jnp.broadcast_to(self.high - self.low, (self.dim,)))

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        low, high = self._ends(x.shape)
        return jnp.where(x < low, low, jnp.where(x > high, high, x))

    def _structure(self) -> Structure:
        return Structure(self.low, self.high)

    def _contains(self, x: Float[Array, "*batch dim"]) -> Bool[Array, " *batch"]:
        low, high = self._ends(x.shape)
        return jnp.all(jnp.abs(x - self.project(x)) <= 4 * epsilon(x) * jnp.maximum(-low, high), -1)

    def _middle(self) -> Float[Array, " dim"]:
        low, high = self._ends()
        return low / 2 + high / 2

    def _tolerance(self, dtype: DTypeLike) -> Scalar:
        return 4 * epsilon(dtype) * self.max_norm

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        low, high = self._ends((n, self.dim))
        share = jax.random.uniform(key, (n, self.dim))
        return self.project((1 - share) * low + share * high)

    def support(self, v: Points) -> Float[Array, " *batch"]:
        low, high = self._ends(v.shape)
        return jnp.sum(jnp.maximum(low * v, high * v), -1)

    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        low, high = self._hull(x.shape)
        return norm(jnp.maximum(x - low, high - x))

    def log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        # The centres of cells with sides of at most 2 eps / sqrt(dim) are a cover.
        low, high = self._hull((*eps.shape, self.dim))
        cells = jnp.ceil(widen((high - low) * self.dim**0.5 / (2 * eps[..., None])))
        grid = widen(jnp.sum(jnp.log(jnp.maximum(cells, 1)), -1), self.dim)
        radius = widen(norm(high - low) / 2, self.dim)
        return jnp.where(eps >= radius, 0, jnp.minimum(grid, volumetric(self.dim, radius, eps)))
