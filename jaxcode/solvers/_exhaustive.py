"""Exact search of a finite codebook."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxcode._core import MOST_NUMBERS, profile
from jaxcode._nearest import nearest, tabulate
from jaxcode._rows import chunk_rows
from jaxcode._scheme import Scheme, activations, affine_parts, is_linear, member_row
from jaxcode.decoders._decoder import is_built_in
from jaxcode.sets._set import structure
from jaxcode.solvers._solver import Batch, BatchSpec, Solution, Solver
from jaxcode.solvers._starts import nearest_starts


class Exhaustive(Solver):
    """Decode every member of a finite codebook once, and find each row's nearest, exactly.

    This is brute-force nearest-neighbour search. It works with any decoder and loss, if all the
    decoded members together have at most 2^28 entries. With a context, each row decodes them.
    """

    def objection(self, scheme: Scheme) -> str | None:
        sizes = scheme.codebook.sizes
        if sizes is None:
            return f"Exhaustive needs a finite codebook, not {scheme.codebook}"
        if math.prod(sizes) * scheme.width > MOST_NUMBERS:
            return (
                f"Exhaustive holds at most {MOST_NUMBERS} decoded entries, not "
                f"{math.prod(sizes)} members of {scheme.width} each"
            )
        return None

    def _takes_any_loss(self) -> bool:
        return True

    def _takes_context(self) -> bool:
        return True

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> Any:
        if spec.has_context:
            return None
        if scheme.loss is not None:
            return decode_members(scheme, spec.dtype)
        if self._prepares_in_numpy(scheme):
            atoms, bias = affine_parts(scheme)
            return tabulate(atoms + bias[None])
        return tabulate(decode_members(scheme, spec.dtype))

    def _prepares_in_numpy(self, scheme: Scheme) -> bool:
        built_in = is_built_in(scheme.decoder) and scheme.loss is None
        return built_in and is_linear(scheme) and structure(scheme.codebook).is_one_hot

    def solve(self, scheme: Scheme, prepared: Any, batch: Batch) -> Solution:
        if scheme.loss is None and batch.context is None:
            found = nearest(prepared, batch.rows, batch.wanted, batch.mask)
        else:
            codes = None
            if scheme.prior or prepared is None:
                codes = scheme.codebook.members(_all_indices(scheme), batch.rows.dtype)
            found = nearest_starts(scheme, codes, prepared, batch)[:, 0]
        return Solution.of(_indices(scheme, found), converged=True, steps=1)


def decode_members(scheme: Scheme, dtype: DTypeLike) -> Float[Array, "members d"]:
    """The flat row for every member of a finite codebook."""
    members = _all_indices(scheme)
    size = min(len(members), chunk_rows(max(scheme.codebook.dim, scheme.width)))
    size = profile().fitting(activations(scheme), size)
    return lax.map(lambda indices: member_row(scheme, indices, dtype), members, batch_size=size)


def _all_indices(scheme: Scheme) -> Int[Array, "members factors"]:
    return _indices(scheme, jnp.arange(math.prod(scheme.codebook.sizes or ()), dtype=jnp.int32))


def _indices(scheme: Scheme, members: Int[Array, " rows"]) -> Int[Array, "rows factors"]:
    return jnp.stack(jnp.unravel_index(members, scheme.codebook.sizes or ()), 1)
