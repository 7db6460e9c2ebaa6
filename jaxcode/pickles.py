"""The stable names by which pickles know jaxcode's classes, so that their modules may move.

Every pickle calls this module's `instance`, so neither may ever be renamed. Programs have no use
for it.
"""

import copyreg
import enum
import functools
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any

__all__ = ["CLASSES", "instance", "name_classes"]

# Classes that schemes and results hold, but that have no public name. A key never changes.
_UNNAMED = {
    "Encoder": "_encoder:Encoder",
    "Tagged": "_union:Tagged",
    "Union": "_union:Union",
    "Trellis": "decoders._trellis:Trellis",
    "Function": "decoders._function:Function",
    "_Untrained": "decoders._function:_Untrained",
    "Fixed": "_core:Fixed",
    "LinenDecoder": "decoders._flax:LinenDecoder",
    "NnxDecoder": "decoders._flax:NnxDecoder",
    "_Graph": "decoders._flax:_Graph",
    "SparseCodes": "sets._sparse_codes:SparseCodes",
    "Descent": "_learning.gradient.descent:Descent",
    "descent.State": "_learning.gradient.descent:State",
    "relative_adam.State": "_learning.gradient.relative_adam:State",
    "Verdict": "_certificates.paper_table:Verdict",
    "SmoothLaw": "transport._laws:SmoothLaw",
    "Mixture": "transport._mixture:Mixture",
    "Cloud": "transport._problem:Cloud",
    "Targets": "transport._entropic:Targets",
}
CLASSES: dict[str, Any] = {}


def instance(name: str, *arguments: Any) -> Any:
    """A new object of the class with this stable name, for `pickle` to fill with its state."""
    if name not in CLASSES:
        raise ValueError(f"the pickle holds a {name}, from a newer jaxcode, so upgrade this one")
    return CLASSES[name].__new__(CLASSES[name], *arguments)


def name_classes(package: ModuleType) -> None:
    """Have `pickle` write each class's stable name. A user's subclass keeps its own."""
    CLASSES.update(_public_classes(package))
    CLASSES.update({name: pkgutil.resolve_name(f"jaxcode.{at}") for name, at in _UNNAMED.items()})
    for name, kind in CLASSES.items():
        copyreg.pickle(kind, functools.partial(_reduce, name))


def _public_classes(module: ModuleType) -> Iterator[tuple[str, type]]:
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from _public_classes(value)
        elif isinstance(value, type):
            yield f"{module.__name__}.{name}", value


def _reduce(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, enum.Enum):
        return instance, (name, value.value)
    arguments = value.__getnewargs__() if hasattr(value, "__getnewargs__") else ()
    return instance, (name, *arguments), value.__getstate__()
