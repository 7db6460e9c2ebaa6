"""A decoder around the user's own function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxcode._core import Fixed, Pytree, is_float, public, static
from jaxcode.decoders._decoder import Decoder, positional_parameters


class Function(Decoder):
    """f(h) = fn(params, h), or fn(params, h, context)."""

    fn: Callable[..., Array] = static()
    _params: PyTree = None  # With each leaf that is not an array or a float held in a `Fixed`.

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"fn must be a function of (params, code), not {self.fn!r}")
        self._set(_params=_stored(self._params))

    @property
    def params(self) -> Any:
        """The parameters, in the form in which they were given."""
        return jax.tree.map(lambda x: x.value if _is_held(x) else x, self._params, is_leaf=_is_held)

    def __call__(self, code: Float[Array, " k"], *context: PyTree) -> Float[Array, "..."]:
        return self.fn(self.params, code, *context)

    def _later_parameters(self) -> list[inspect.Parameter]:
        return positional_parameters(self.fn)[2:]

    def trainable_weights(self) -> PyTree:
        return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, self, is_leaf=_is_held)

    def with_weights(self, trainable: PyTree) -> Self:
        values = iter(jax.tree.leaves(trainable))
        return jax.tree.map(lambda x: next(values) if is_float(x) else x, self, is_leaf=_is_held)

    def _summary(self) -> dict[str, Any]:
        return {
            "fn": getattr(self.fn, "__name__", type(self.fn).__name__),
            "weights": self._weight_count,
        }


class _Untrained(Pytree):
    """Arrays that training leaves alone."""

    value: Any


def _is_held(node: object) -> bool:
    return isinstance(node, Fixed | _Untrained)


def _from_equinox(node: object) -> bool:
    return any(kind.__module__.startswith("equinox.") for kind in type(node).__mro__)


def _is_state(node: object) -> bool:
    return _is_held(node) or (
        _from_equinox(node) and type(node).__name__ in ("State", "StateIndex")
    )


def _stored(params: PyTree) -> Any:
    # In equinox only arrays are weights, and `inference` switches off dropout and batch statistics.
    equinox = any(map(_from_equinox, jax.tree.leaves(params, _from_equinox)))

    def store(path: Any, leaf: Any) -> Any:
        if _is_state(leaf):
            return leaf if _is_held(leaf) else _Untrained(leaf)
        if isinstance(leaf, np.ndarray | np.generic):
            return jnp.array(leaf)
        if equinox and path[-1:] == (jax.tree_util.GetAttrKey("inference"),):
            return Fixed(True)
        weight = isinstance(leaf, jax.Array) or (isinstance(leaf, float) and not equinox)
        return leaf if weight else Fixed(leaf)

    return jax.tree.map_with_path(store, params, is_leaf=_is_state)


@public
def from_function(fn: Callable[..., Array], params: PyTree = None) -> Decoder:
    """The decoder h -> fn(params, h).

    Args:
        fn: maps `params` and one code of shape (k,) to a row. With `context=`, that row's share of
            it is a third argument. Whatever `fn` closes over is a constant, and each new function
            object compiles anew.
        params: any pytree. Put weights here, where they can be trained and changed without
            compiling again. Leaves other than arrays and floats are settings, so an equinox model
            can be `params`. It is put in inference mode.

    Returns:
        A `Decoder`. After training, its `params` are the new ones, in the form that was given.

    >>> spiral = from_function(lambda r, h: r * h * jnp.array([jnp.cos(h[0]), jnp.sin(h[0])]), 2.0)
    >>> spiral(jnp.zeros(1)).shape, spiral.params
    ((2,), 2.0)
    """
    return Function(fn, params)
