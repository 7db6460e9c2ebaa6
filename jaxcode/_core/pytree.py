"""The frozen pytree that sets, decoders, schemes, solvers and results derive from."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxcode._core.display import brief
from jaxcode._core.entry import public
from jaxcode._core.protocols import is_own

_ENTRIES = "__init__", "__post_init__", "__call__", "__repr__"
_TEXT_TYPES = str, str | None, "str", "str | None"
Node = TypeVar("Node", bound="Pytree")


def static(*, default: Any = ...) -> Any:
    """Declare a field that is part of a pytree's structure, such as a size or a function.

    Its value must be hashable. `jit` leaves it as it is, and compiles again for a new one. A field
    that is annotated `str` is static without this.

    Args:
        default: the field's default, if it has one.

    Returns:
        A dataclass field, for a declaration such as the `dim` of a set.
    """
    default = dataclasses.MISSING if default is ... else default
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Pytree:
    """A frozen dataclass that JAX can flatten. Subclasses are registered as they are defined.

    JAX rebuilds pytrees around placeholders and gradients, which are not valid arguments. So
    rebuilding skips the constructor, which is then free to check and convert what it is given.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _ALWAYS_STATIC: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        _make_dataclass(cls)
        if is_own(cls):
            _mark_public(cls)
        fixed = tuple(
            field.name
            for field in dataclasses.fields(cls)
            if field.metadata.get("static")
            or field.type in _TEXT_TYPES
            or field.name in cls._ALWAYS_STATIC
        )
        free = tuple(field.name for field in dataclasses.fields(cls) if field.name not in fixed)

        keys = [jax.tree_util.GetAttrKey(name) for name in free]

        def flatten(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            children = [getattr(node, name) for name in free]
            return children, tuple([getattr(node, name) for name in fixed])

        def with_keys(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: Iterable[Any], children: Iterable[Any]) -> Pytree:
            node = object.__new__(cls)
            node._set(**dict(zip(fixed + free, (*structure, *children), strict=True)))
            return node

        jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __post_init__(self) -> None:
        """Check the fields, and bring them to their usual types with `_set`."""

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with some fields changed."""
        # A pickle may be older than a field, whose default is then read from the class.
        names = vars(self).keys() & {field.name for field in dataclasses.fields(self)}
        fields = {name: vars(self)[name] for name in names}
        for name, value in changes.items():
            # A value that is built on demand is kept in a private field of the same name.
            fields[f"_{name}" if f"_{name}" in fields else name] = value
        node = from_fields(type(self), fields)
        # The constructor casts arrays to the working type, which an origin must be spared.
        node._set(
            **{name: fields[name] for name in names - changes.keys() if _is_wide(fields[name])}
        )
        return node

    def __getstate__(self) -> dict[str, Any]:
        """What a pickle holds. An attribute of jaxcode's that is no field lives in memory only.

        That leaves out cached values, and a scheme's hashes of its training rows.
        """
        ours = {name for base in type(self).__mro__ if is_own(base) for name in vars(base)}
        left_out = ours - {field.name for field in dataclasses.fields(self)}
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy has every attribute."""
        node = object.__new__(type(self))
        node._set(**vars(self))
        return node

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        node = memo[id(self)] = object.__new__(type(self))
        node._set(**copy.deepcopy(vars(self), memo))
        return node

    def _summary(self) -> dict[str, Any]:
        """What the repr shows. None is left out."""
        public = (
            field.name for field in dataclasses.fields(self) if not field.name.startswith("_")
        )
        return {name: getattr(self, name) for name in public}

    @public
    def __repr__(self) -> str:
        shown = (f"{name}={brief(x)}" for name, x in self._summary().items() if x is not None)
        return f"{type(self).__name__}({', '.join(shown)})"


def from_fields(kind: type[Node], fields: dict[str, Any]) -> Node:
    """Build from the fields themselves, whatever the constructor takes, and check them.

    A field that is left out takes its default, so a file may be older than a field.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    required = {name for name, default in defaults.items() if default is dataclasses.MISSING}
    if not required <= set(fields) <= set(defaults):
        raise ValueError(f"{kind.__name__} has the fields {list(defaults)}, not {list(fields)}")
    node = object.__new__(kind)
    node._set(**defaults | fields)
    node.__post_init__()
    return node


def _is_wide(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float64


def has_users_part(tree: object) -> bool:
    """Whether any node is of a `Pytree` class that is not jaxcode's."""

    def is_users(node: object) -> bool:
        return isinstance(node, Pytree) and not is_own(type(node))

    return any(map(is_users, jax.tree.leaves(tree, is_users)))


def _make_dataclass(cls: type) -> None:
    """A field may stand in for an inherited property, which must not become its default.

    A class that adds no field keeps its parent's constructor.
    """
    inherited = getattr(cls, "__dataclass_fields__", None)
    generated = "__init__" not in vars(cls)
    properties = {name for name in dir(cls) if isinstance(getattr(cls, name, None), property)}
    for name in (hidden := properties - set(vars(cls))):
        setattr(cls, name, dataclasses.MISSING)
    dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, init=generated)
    if generated and vars(cls)["__dataclass_fields__"] == inherited:
        delattr(cls, "__init__")
    for name in hidden:
        delattr(cls, name)
    for field in dataclasses.fields(cls):
        if field.name not in vars(cls) and isinstance(getattr(cls, field.name, None), property):
            setattr(cls, field.name, dataclasses.MISSING)


def _mark_public(cls: type) -> None:
    """Apply `public` to each method and property that a user can reach."""
    for name, member in vars(cls).copy().items():
        if name.startswith("_") and name not in _ENTRIES:
            continue
        if inspect.isfunction(member):
            setattr(cls, name, public(member))
        elif isinstance(member, property) and member.fget is not None:
            setattr(cls, name, property(public(member.fget)))


@jax.tree_util.register_static
class Fixed:
    """A value that is part of a pytree's structure. One with no hash is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._key = hash(value), type(value), value
        except TypeError:
            self._key = id(value), type(value), None

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._key == other._key

    def __getstate__(self) -> tuple[Any]:
        """The key is left out, since hashes and identities differ between processes."""
        return (self.value,)

    def __setstate__(self, state: tuple[Any]) -> None:
        Fixed.__init__(self, *state)
