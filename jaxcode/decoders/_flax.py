"""Decoders around the user's own flax modules."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxcode._core import Fixed, public, static
from jaxcode.decoders._decoder import Decoder, positional_parameters

# The arguments by which modules are usually told that they are not being trained.
_EVALUATING = {"deterministic": True, "use_running_average": True}
_EVALUATING |= dict.fromkeys(("train", "training", "is_training"), False)


class _Flax(Decoder):
    """`params` are trained, and `state`, such as batch statistics, is not."""

    params: PyTree
    state: PyTree
    _structure: Any = static()
    method: str = static()

    def __call__(self, code: Float[Array, " k"], *context: PyTree) -> Float[Array, "..."]:
        # Modules expect a batch axis.
        row = self._apply(jnp.asarray(code)[None], *jax.tree.map(lambda x: x[None], context))
        if not isinstance(row, jax.Array):
            raise ValueError(f"the module must return one array, not a {type(row).__name__}")
        return row[0] if row.ndim > 1 and len(row) == 1 else row

    @abstractmethod
    def _apply(self, codes: Float[Array, "1 k"], *context: PyTree) -> Any:
        """What the module returns."""

    @abstractmethod
    def _module(self) -> Any:
        """The module, for its methods and its settings."""

    def _function(self, module: Any) -> Callable[..., Any]:
        if not callable(function := getattr(type(module), self.method, None)):
            raise ValueError(f"{type(module).__name__} has no method {self.method!r}")
        return function

    def _later_parameters(self) -> list[inspect.Parameter]:
        after = positional_parameters(self._function(self._module()))[2:]
        return [] if after and after[0].name in _EVALUATING else after

    def _switches(self, module: Any) -> dict[str, bool]:
        names = inspect.signature(self._function(module)).parameters
        # A switch that is a field already may not be given twice.
        free = (name for name in _EVALUATING if getattr(module, name, None) not in (True, False))
        return {name: _EVALUATING[name] for name in free if name in names}

    def trainable_weights(self) -> PyTree:
        return self.params

    def with_weights(self, trainable: PyTree) -> Self:
        return self.replace(params=trainable)

    def _summary(self) -> dict[str, Any]:
        return {"weights": self._weight_count}


class LinenDecoder(_Flax):
    """A linen module and its variables."""

    @property
    def variables(self) -> dict[str, Any]:
        """All collections, for the module's own `apply`."""
        return {"params": self.params, **self.state}

    def _apply(self, codes: Float[Array, "1 k"], *context: PyTree) -> Any:
        module = self._module()
        variables = {"params": self.params, **lax.stop_gradient(self.state)}
        with linen.intercept_methods(_frozen):
            switches = self._switches(module)
            return module.apply(variables, codes, *context, method=self.method, **switches)

    def _module(self) -> Any:
        return self._structure.value


def _frozen(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Skip dropout and use running statistics, whatever the module itself asks for."""
    if context.method_name == "__call__" and isinstance(context.module, linen.Dropout):
        return args[0] if args else kwargs["inputs"]
    if context.method_name == "__call__" and isinstance(context.module, linen.BatchNorm):
        object.__setattr__(context.module, "use_running_average", True)
        return call(*args[:1], **{name: kwargs[name] for name in ("x", "mask") if name in kwargs})
    if isinstance(context.module, linen.MultiHeadDotProductAttention):
        object.__setattr__(context.module, "dropout_rate", 0.0)
    return call(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class _Graph:
    """An nnx module's structure. Its random streams are never used, so they are not compared."""

    definition: Any
    streams: Any = dataclasses.field(compare=False)


class NnxDecoder(_Flax):
    """An nnx module."""

    @property
    def module(self) -> Any:
        """A new module with the decoder's weights, in evaluation mode."""
        return self._merged(self.state)

    def _merged(self, state: PyTree) -> Any:
        from flax import nnx

        parts = jax.tree.map(lambda leaf: leaf, (self.params, self._structure.streams, state))
        return nnx.merge(self._structure.definition, *parts)

    def _apply(self, codes: Float[Array, "1 k"], *context: PyTree) -> Any:
        module = self._merged(lax.stop_gradient(self.state))
        switches = self._switches(module)
        return getattr(module, self.method)(codes, *context, **switches)

    def _module(self) -> Any:
        return self.module


@public
def from_flax(
    module: Any, variables: Mapping[str, Any] | None = None, *, method: str = "__call__"
) -> Decoder:
    """The decoder that a flax module computes on a batch of codes, frozen as for evaluation.

    Dropout is off, and batch normalisation uses its running statistics, which training leaves
    alone. With `context=`, the method's second argument is the context of that batch.

    Args:
        module: an nnx or a linen module.
        variables: for linen, what `module.init` gave.
        method: the name of the method that decodes.

    Returns:
        A `Decoder` with its own copy of the weights. After training, they are in its `module` (nnx)
        or `variables` (linen).

    >>> module = linen.Dense(5)
    >>> variables = module.init(jax.random.key(0), jnp.zeros((1, 2)))
    >>> from_flax(module, variables)(jnp.zeros(2)).shape
    (5,)
    """
    if isinstance(module, linen.Module):
        if not isinstance(variables, Mapping) or (variables and "params" not in variables):
            raise ValueError('a linen module needs its variables, as {"params": ...} from init')
        state = jax.tree.map(jnp.array, dict(variables))
        return LinenDecoder(state.pop("params", {}), state, Fixed(module), method)
    # Whoever has an nnx module has imported nnx, which is slow and does not import with every jax.
    nnx: Any = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(module, nnx.Module):
        raise ValueError(
            f"module must be a flax module, not {type(module).__name__}; see from_function"
        )
    if variables is not None:
        raise ValueError("an nnx module holds its own variables, so it takes none")
    frozen = nnx.clone(module)
    frozen.eval()
    parts: Any = nnx.split(frozen, nnx.Param, nnx.RngState, ...)
    definition, params, streams, state = parts
    params, state = jax.tree.map(jnp.array, (params, state))
    return NnxDecoder(params, state, _Graph(definition, streams), method)
