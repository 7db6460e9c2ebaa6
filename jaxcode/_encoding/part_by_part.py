"""Encoding with a union of schemes: each part's own solver takes the rows that still need one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcode._core import is_traced, is_tracing
from jaxcode._encoding.problem import Problem
from jaxcode._rows import Rows
from jaxcode._scheme import Scheme
from jaxcode._union import parts_of, tagged
from jaxcode.sets._sparse_codes import as_dense
from jaxcode.solvers._solver import Solution

Found = tuple[Solution, Float[Array, " rows"]]


def by_parts(problem: Problem, solve: Callable[[Problem], Found]) -> Found:
    """The union's solution and errors, from a function that gives a part's."""
    scheme, rows = problem
    on_host = not (is_traced(problem) or is_tracing() or rows.source.axes)
    on_host = on_host and getattr(rows.values, "is_fully_addressable", True)
    found = _search(scheme, rows, solve, np if on_host else jnp)
    return jax.device_put(found) if on_host else found


def _search(scheme: Scheme, rows: Rows, solve: Callable[[Problem], Found], xp: Any) -> Found:
    """With NumPy a part sees only the rows that need it. With JAX it sees all, to the same end."""
    parts = parts_of(scheme)
    enough = scheme.decoder.enough  # type: ignore[attr-defined]

    def attempt(tag: int, rows: Rows) -> Any:
        found = solve(Problem(parts[tag], rows))
        found = found[0]._replace(codes=as_dense(found[0].codes)), found[1]
        (codes, status, steps), errors = jax.device_get(found) if xp is np else found
        codes = (codes if codes.ndim == 2 else codes[:, None]).astype(errors.dtype)
        return Solution(tagged(tag, codes, scheme.codebook.dim), status, steps), errors

    best, least = attempt(len(parts) - 1, rows)
    pending = ~(least <= enough[-1])
    for tag in reversed(range(len(parts) - 1)):
        if xp is jnp or pending.all():
            found, errors = attempt(tag, rows)
        elif len(which := np.flatnonzero(pending)):
            found, errors = _spread(attempt(tag, rows.take(which, dense=False)), which, len(rows))
        else:
            break
        better = pending & ((errors < least) | (xp.isnan(least) & ~xp.isnan(errors)))
        best = Solution(
            xp.where(better[:, None], found.codes, best.codes),
            xp.where(better, found.status, best.status),
            best.steps + xp.where(pending, found.steps, 0),
        )
        least = xp.where(better, errors, least)
        pending = pending & ~(errors <= enough[tag])
    return best._replace(codes=xp.where(xp.isfinite(least)[:, None], best.codes, np.nan)), least


def _spread(found: Any, which: Int[np.ndarray, " few"], count: int) -> Any:
    """Some rows' results among those of all `count`, with zeros for the others."""

    def spread(part: np.ndarray) -> np.ndarray:
        whole = np.zeros((count, *part.shape[1:]), part.dtype)
        whole[which] = part
        return whole

    return jax.tree.map(spread, found)
