"""What surrounds every call from a user's code into jaxcode."""

import contextlib
import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import jax

from jaxcode._core.compilation import compilation_scope, forget_programs_if_crowded

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = str(Path(__file__).parents[1])
_inside = contextvars.ContextVar("inside jaxcode", default=False)


def public(function: Function) -> Function:
    """Run a function under the JAX modes that jaxcode is written for, whatever the caller's are."""

    @functools.wraps(function)
    def enter(*args: Any, **kwargs: Any) -> Any:
        if _inside.get():
            with compilation_scope():
                return function(*args, **kwargs)
        forget_programs_if_crowded()
        outside = _inside.set(True)
        try:
            with compilation_scope(), own_modes():
                return function(*args, **kwargs)
        finally:
            _inside.reset(outside)

    return cast(Function, enter)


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
