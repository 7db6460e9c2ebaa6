"""A decoder around the user's own function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._pytree import static
from jaxcode.decoders._decoder import Decoder


class Function(Decoder):
    """f(h) = fn(params, h)."""

    fn: Callable[[Any, Array], Array] = static()
    params: Any = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"fn must be a function of (params, code), not {self.fn!r}")
        self._set(params=jax.tree.map(_own_copy, self.params))

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        return self.fn(self.params, code)


def _own_copy(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return jnp.array(leaf)
    if not isinstance(leaf, jax.Array | int | float):
        raise ValueError(f"params must be a pytree of arrays and numbers, but holds {leaf!r}")
    return leaf


def from_function(fn: Callable[[Any, Array], Array], params: Any = None) -> Decoder:
    """The decoder h -> fn(params, h), for one code h and a pytree of arrays `params`.

    Put weights in `params`, where they can be trained and changed without compiling again;
    whatever `fn` closes over is a constant. Each new function object compiles anew.

    >>> spiral = from_function(lambda r, h: r * h * jnp.array([jnp.cos(h[0]), jnp.sin(h[0])]), 2.0)
    >>> spiral(jnp.zeros(1)).shape, spiral.params
    ((2,), 2.0)
    """
    return Function(fn, params)
