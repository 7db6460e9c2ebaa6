"""Which of a protocol's optional members an object supplies."""

import dataclasses
from collections.abc import Callable, Iterable


def is_own(definition: object) -> bool:
    """Whether a class or a function is jaxcode's, and not a user's."""
    return definition.__module__.startswith("jaxcode.")


def definer(cls: type, name: str) -> type:
    """The class from which `cls` has this member."""
    return next(base for base in cls.__mro__ if name in vars(base))


def supplies(value: object, default: Callable[..., object]) -> bool:
    """Whether an object has a method of its own in place of its protocol's `default`."""
    return getattr(type(value), default.__name__) is not default


def drop_stale_members(cls: type, protocol: type, defining: str, derived: Iterable[str]) -> None:
    """If a user overrides the `defining` method, drop the members that described the old one.

    A subclass of `Linear` with another `__call__`, for one, no longer has that affine form. Fields
    stay, and so does what a user's class supplies for subclasses that are yet to define the method.
    """
    if is_own(current := definer(cls, defining)):
        return
    for name in set(derived) - {field.name for field in dataclasses.fields(cls)}:
        source = definer(cls, name)
        described = definer(source, defining) if issubclass(source, protocol) else protocol
        if is_own(source) or described not in (current, protocol):
            setattr(cls, name, vars(protocol)[name])
