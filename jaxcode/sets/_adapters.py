"""What surrounds a set's methods, so that each need only state its formula.

An adapter checks and casts what the caller gave. The built-in sets write their formulas for whole
batches, and a user's is written for one point, so that one is also mapped over the batch.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jaxcode._arguments import as_key, whole
from jaxcode._core import cast_floats, is_own, is_traced, widen
from jaxcode._rows import as_array, working_type

Method: TypeAlias = Callable[..., Array]


def _mapped(method: Method, arguments: Callable[[Array], Any], x: Array, axes: int) -> Array:
    """Call the method with `arguments(x)`; if it is a user's, for each entry of the first axes."""

    def apply(x: Array) -> Array:
        return jnp.asarray(method(*arguments(x)))

    for _ in range(0 if is_own(method) else axes):
        apply = jax.vmap(apply)
    return apply(x)


def _with_last_axis(value: ArrayLike, name: str, length: int, owner: object) -> Array:
    array = as_array(value, name)
    if array.shape[-1:] != (length,):
        raise ValueError(f"{owner} needs a last axis of {length}, not shape {array.shape}")
    return array


def on_points(method: Method) -> Method:
    """For a method of points, whatever their argument's name."""

    @functools.wraps(method)
    def adapted(self: Any, *given: ArrayLike, **named: ArrayLike) -> Array:
        (x,) = *given, *named.values()
        points = _with_last_axis(x, "x", self.dim, self)
        dtype = working_type(points)
        same = cast_floats(self, dtype)
        found = _mapped(method, lambda x: (same, x), jnp.asarray(points, dtype), points.ndim - 1)
        return cast_floats(found, dtype)

    return adapted


def as_upper_bound(method: Method) -> Method:
    """For a method of points whose result must not be rounded down."""
    exact = on_points(method)
    return functools.wraps(method)(lambda self, x: widen(exact(self, x), self.dim))


def on_indices(method: Method) -> Method:
    """For `members`."""

    @functools.wraps(method)
    def adapted(self: Any, indices: ArrayLike, dtype: DTypeLike = float) -> Array:
        if self.sizes is None:
            raise ValueError(f"only a finite set names its members by indices, and {self} is not")
        named = jnp.asarray(_with_last_axis(indices, "indices", len(self.sizes), self))
        return _mapped(method, lambda x: (self, x, dtype), named, named.ndim - 1).astype(dtype)

    return adapted


def on_keys(method: Method) -> Method:
    """For `sample`."""
    return functools.wraps(method)(lambda self, key, n: method(self, as_key(key), whole("n", n, 0)))


def on_radii(method: Method) -> Method:
    """For `log_covering`. From the diameter up, one member covers the set."""

    @functools.wraps(method)
    def adapted(self: Any, eps: ArrayLike) -> Array:
        radii = as_array(eps, "eps")
        if not is_traced(radii) and not (radii > 0).all():
            raise ValueError(f"eps must be positive, not {eps}")
        radii = jnp.asarray(radii, working_type(radii))
        same = cast_floats(self, radii.dtype)
        diameter = widen(jnp.asarray(self.diameter, radii.dtype), self.dim)
        bound = _mapped(method, lambda x: (same, x), radii, radii.ndim)
        return jnp.where(radii > 0, jnp.where(radii >= diameter, 0, bound), jnp.nan)

    return adapted


BY_METHOD = {
    "project": on_points,
    "support": on_points,
    "locate": on_points,
    "farthest": as_upper_bound,
    "members": on_indices,
    "sample": on_keys,
    "log_covering": on_radii,
}
