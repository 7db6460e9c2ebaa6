"""How much memory a traced function takes for each row of a batch, read off its program."""

import math
from collections.abc import Iterator, Sequence
from typing import Any


def dependent_numbers(jaxpr: Any, varying: Sequence[bool]) -> int:
    """The entries of all the values that depend on the inputs that are `varying`.

    Reverse mode keeps at most these, and a batch has each of them once for each of its rows.
    """
    marked = {id(given) for given, flag in zip(jaxpr.invars, varying, strict=True) if flag}
    total = 0
    for equation in jaxpr.eqns:
        flags = [id(given) in marked for given in equation.invars]
        if not any(flags):
            continue
        marked.update(map(id, equation.outvars))
        results = sum(math.prod(getattr(own.aval, "shape", ())) for own in equation.outvars)
        inside = 0
        for inner in _inner_programs(equation):
            # A scan's carry may come to depend on any of its inputs.
            is_call = len(inner.invars) == len(flags) and "length" not in equation.params
            inside += dependent_numbers(inner, flags if is_call else [True] * len(inner.invars))
        total += max(results, equation.params.get("length", 1) * inside)
    return total


def _inner_programs(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for item in value if isinstance(value, tuple | list) else [value]:
            if hasattr(item, "eqns"):
                yield getattr(item, "jaxpr", item)
