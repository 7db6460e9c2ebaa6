"""Exact search of a finite codebook."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import Mask
from jaxcode._nearest import Table, nearest, tabulate
from jaxcode._rows import chunk_rows
from jaxcode._scheme import Scheme
from jaxcode.solvers._solver import Solution, Solver

_MOST_ENTRIES = 2**28


class Exhaustive(Solver):
    """Decode every member of a finite codebook once, and find each row's nearest, exactly.

    This is brute-force nearest-neighbour search. It works with any decoder, if all the decoded
    members together have at most 2^28 entries.
    """

    def _objection(self, scheme: Scheme) -> str | None:
        choices = scheme.codebook._choices
        if choices is None:
            return f"Exhaustive needs a finite codebook, not {scheme.codebook}"
        if math.prod(choices) * scheme._width > _MOST_ENTRIES:
            return (
                f"Exhaustive holds at most {_MOST_ENTRIES} decoded entries, not "
                f"{math.prod(choices)} members of {scheme._width} each"
            )
        return None

    def _prepare(self, scheme: Scheme, dtype: Any, warm: bool) -> Table:
        return tabulate(decode_members(scheme, dtype))

    def _solve(
        self,
        scheme: Scheme,
        prepared: Table,
        rows: Float[Array, "rows d"],
        init: Float[Array, "rows k"] | None,
        wanted: Bool[Array, " rows"],
        mask: Mask = None,
    ) -> Solution:
        found = nearest(prepared, rows, wanted, mask)
        return Solution(_indices(scheme, found), jnp.zeros_like(found), jnp.ones_like(found))


def decode_members(scheme: Scheme, dtype: Any) -> Float[Array, "members d"]:
    """The flat row for every member of a finite codebook."""
    members = jnp.arange(math.prod(scheme.codebook._choices or ()), dtype=jnp.int32)
    size = min(len(members), chunk_rows(max(scheme.codebook.dim, scheme._width)))
    return lax.map(
        lambda indices: scheme._member(indices, dtype), _indices(scheme, members), batch_size=size
    )


def _indices(scheme: Scheme, members: Int[Array, " rows"]) -> Int[Array, "rows factors"]:
    return jnp.stack(jnp.unravel_index(members, scheme.codebook._choices or ()), 1)
