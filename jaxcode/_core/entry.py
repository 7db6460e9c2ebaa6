"""What surrounds every call from a user's code into jaxcode."""

import contextlib
import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import jax

from jaxcode._core.compilation import compilation_scope, forget_programs_if_crowded
from jaxcode._core.device import committed_device, default_device

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = str(Path(__file__).parents[1])
_kept = contextvars.ContextVar[dict[Any, Any] | None]("kept for the call", default=None)
_depth = contextvars.ContextVar("public calls in progress", default=0)


def public(function: Function) -> Function:
    """Run a function under the JAX modes that jaxcode is written for, whatever the caller's are.

    It runs on the device of its first argument that is committed to one.
    """

    @functools.wraps(function)
    def enter(*args: Any, **kwargs: Any) -> Any:
        kept = _kept.get()
        outside = _kept.set(dict(kept or {}))
        depth = _depth.set(_depth.get() + 1)
        try:
            if kept is not None:
                with compilation_scope():
                    return function(*args, **kwargs)
            forget_programs_if_crowded()
            with compilation_scope(), own_modes(), _beside((*args, *kwargs.values())):
                return function(*args, **kwargs)
        finally:
            _kept.reset(outside)
            _depth.reset(depth)

    return cast(Function, enter)


def _beside(arguments: Iterable[object]) -> contextlib.AbstractContextManager[Any]:
    device = next(filter(None, map(committed_device, arguments)), None)
    elsewhere = device is not None and device != default_device()
    return jax.default_device(device) if elsewhere else contextlib.nullcontext()


def is_users_call() -> bool:
    """Whether the running public call came straight from the user's code."""
    return _depth.get() == 1


def kept_for_call() -> dict[Any, Any]:
    """A store that lasts until the running public call returns. Calls inside that one see it."""
    kept = _kept.get()
    return {} if kept is None else kept


@contextlib.contextmanager
def own_modes() -> Iterator[None]:
    """Strict promotion and transfer guards are there to find accidents in the caller's own code.

    Mixing integers with floats, and moving the rows that it is given, are jaxcode's job.
    """
    with jax.numpy_dtype_promotion("standard"), jax.transfer_guard("allow"):
        yield


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's code that called jaxcode."""
    frames = inspect.stack(0)
    ours = next((n for n, own in enumerate(frames) if not own.filename.startswith(_PACKAGE)), 0)
    warnings.warn(message, category, stacklevel=ours + 1)
