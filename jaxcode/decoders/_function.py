"""A decoder around the user's own function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcode._pytree import Fixed, static
from jaxcode.decoders._decoder import Decoder


class Function(Decoder):
    """f(h) = fn(params, h)."""

    fn: Callable[[Any, Array], Array] = static()
    _params: Any = None  # With each leaf that is not an array or a float held in a `Fixed`.

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"fn must be a function of (params, code), not {self.fn!r}")
        self._set(_params=jax.tree.map_with_path(_stored, self._params))

    @property
    def params(self) -> Any:
        """The parameters, in the form in which they were given."""

        def is_fixed(node: Any) -> bool:
            return isinstance(node, Fixed)

        return jax.tree.map(lambda x: x.value if is_fixed(x) else x, self._params, is_leaf=is_fixed)

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        return self.fn(self.params, code)


def _stored(path: Any, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return jnp.array(leaf)
    if isinstance(leaf, bool) and path[-1:] == (jax.tree_util.GetAttrKey("inference"),):
        return Fixed(True)  # equinox's switch for dropout and batch statistics.
    return leaf if isinstance(leaf, jax.Array | float) else Fixed(leaf)


def from_function(fn: Callable[[Any, Array], Array], params: Any = None) -> Decoder:
    """The decoder h -> fn(params, h), for one code h and any pytree `params`.

    Put weights in `params`, where they can be trained and changed without compiling again;
    whatever `fn` closes over is a constant. Each new function object compiles anew. Leaves other
    than arrays and floats are settings, so an equinox model can be `params`. It is put in inference
    mode. After training, the decoder's `params` are the new ones.

    >>> spiral = from_function(lambda r, h: r * h * jnp.array([jnp.cos(h[0]), jnp.sin(h[0])]), 2.0)
    >>> spiral(jnp.zeros(1)).shape, spiral.params
    ((2,), 2.0)
    """
    return Function(fn, params)
