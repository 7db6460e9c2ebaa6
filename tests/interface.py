"""The public names, with their arguments and attributes. Run it to pin them anew."""

import enum
import inspect
import types
from pathlib import Path

from sklearn.base import BaseEstimator

import jaxcode
import jaxcode.sklearn
from jaxcode._certificates.paper_table import Verdict
from jaxcode.decoders import ConvLayer, Decoder, Norms
from jaxcode.decoders._activations import Activation
from jaxcode.decoders._flax import LinenDecoder, NnxDecoder
from jaxcode.decoders._function import Function

PINNED = Path(__file__).parent / "data" / "interface.txt"
# Any other class is a result, which users read but do not build.
BUILT = (jaxcode.Scheme, jaxcode.sets.Set, Decoder, ConvLayer, Norms, jaxcode.solvers.Solver)
BUILT += BaseEstimator, jaxcode.extend.Learner, jaxcode.Prior, jaxcode.losses.Loss
# These have no public name, but users are given them.
RETURNED = Activation, Function, LinenDecoder, NnxDecoder, Verdict


def public(modules=(jaxcode, jaxcode.sklearn)):
    """Every public name in full, with its value."""
    for module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            if isinstance(value, types.ModuleType):
                yield from public([value])
            else:
                yield f"{module.__name__}.{name}", value


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([own.replace(annotation=own.empty) for own in parameters]))


def _members(kind):
    if issubclass(kind, enum.Enum):
        return [f"{member.name} = {member.value}" for member in kind]
    ours = [base for base in kind.__mro__ if base.__module__.startswith("jaxcode")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    # scikit-learn adds methods of its own to every subclass.
    values = {name: getattr(kind, name, None) for name in sorted(names) if name[0] != "_"}
    return [
        name + (_arguments(value) if inspect.isfunction(value) else "")
        for name, value in values.items()
        if not (getattr(value, "__module__", None) or "").startswith("sklearn")
    ]


def listing():
    lines = []
    for name, value in [*public(), *((f"returned: {kind.__name__}", kind) for kind in RETURNED)]:
        built = isinstance(value, type) and issubclass(value, BUILT) and value not in RETURNED
        called = inspect.isfunction(value) or built
        lines.append(name + (_arguments(value) if called else ""))
        if isinstance(value, type):
            lines += [f"    .{member}" for member in _members(value)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PINNED.write_text(listing())
