"""The memory and arithmetic that a traced function takes for each row, read off its program."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_UNKNOWN_COST = 2**40  # That of a loop of unknown length, or of a call out of JAX.
_OPAQUE = {"while", "pure_callback", "io_callback", "ffi_call", "pallas_call"}


def dependent_numbers(jaxpr: Any, varying: Sequence[bool]) -> int:
    """The entries of all the values that depend on the inputs that are `varying`.

    Reverse mode keeps at most these, and a batch has each of them once for each of its rows.
    """
    return _total(_entries, jaxpr, varying)


def dependent_operations(jaxpr: Any, varying: Sequence[bool]) -> int:
    """About how many arithmetic operations make those values."""
    return _total(_operations, jaxpr, varying)


def _total(cost: Callable[[Any], int], jaxpr: Any, varying: Sequence[bool]) -> int:
    marked = {id(given) for given, flag in zip(jaxpr.invars, varying, strict=True) if flag}
    total = 0
    for equation in jaxpr.eqns:
        flags = [id(given) in marked for given in equation.invars]
        if not any(flags):
            continue
        marked.update(map(id, equation.outvars))
        inside = 0
        for called in inner_programs(equation):
            inner = getattr(called, "jaxpr", called)
            # A scan's carry may come to depend on any of its inputs.
            is_call = len(inner.invars) == len(flags) and "length" not in equation.params
            inside += _total(cost, inner, flags if is_call else [True] * len(inner.invars))
        if cost is _entries and _is_recomputed(equation):
            total += cost(equation) + inside
        else:
            total += max(cost(equation), equation.params.get("length", 1) * inside)
    return total


def _is_recomputed(equation: Any) -> bool:
    """Whether it is a loop over checkpoints, of which reverse mode holds one at a time."""
    names = {inner.primitive.name for called in inner_programs(equation) for inner in called.eqns}
    return "length" in equation.params and names in ({"checkpoint"}, {"remat2"})


def _entries(equation: Any) -> int:
    return sum(math.prod(getattr(result.aval, "shape", ())) for result in equation.outvars)


def _operations(equation: Any) -> int:
    name, terms = equation.primitive.name, 1
    if name in _OPAQUE:
        return _UNKNOWN_COST
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    elif name == "conv_general_dilated":
        kernel = equation.invars[1].aval.shape
        terms = math.prod(kernel) // kernel[equation.params["dimension_numbers"].rhs_spec[0]]
    elif name.startswith("reduce"):
        return math.prod(equation.invars[0].aval.shape)
    return terms * _entries(equation)


def inner_programs(equation: Any) -> Iterator[Any]:
    """The programs that an equation calls, with their constants if they have any."""
    for value in equation.params.values():
        for item in value if isinstance(value, tuple | list) else [value]:
            if hasattr(item, "eqns"):
                yield item
