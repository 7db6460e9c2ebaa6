"""Have `help` show each public signature as its source does.

Evaluated, an array's annotation expands to a union of many types. So modules with a public name
postpone their annotations, which are then text, and this takes the quotes off that text.
"""

import inspect
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from jaxcode._core import is_own


class _Source(str):
    """Text that `inspect` shows as it is, and that `typing` can still evaluate."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def unquote_annotations(module: ModuleType) -> None:
    """Do so for the module's public functions and methods, and for those of its public modules."""
    for function in _functions(module):
        function.__annotations__ = {
            name: _unquoted(annotation) for name, annotation in function.__annotations__.items()
        }


def _unquoted(annotation: Any) -> Any:
    text = getattr(annotation, "__forward_arg__", annotation)  # A named tuple wraps its text.
    return _Source(text) if isinstance(text, str) else annotation


def _functions(value: Any) -> Iterator[FunctionType]:
    if isinstance(value, ModuleType):
        for name in value.__all__:
            yield from _functions(getattr(value, name))
    elif isinstance(value, type):
        for base in filter(is_own, value.__mro__):
            yield from filter(inspect.isfunction, map(inspect.unwrap, vars(base).values()))
    elif inspect.isfunction(function := inspect.unwrap(value)):
        yield function
