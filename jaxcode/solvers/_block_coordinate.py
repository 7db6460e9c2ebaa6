"""Products of finite codebooks, one factor at a time."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import LoopState, Scalar, choose, squared_error
from jaxcode._nearest import Table, nearest, tabulate
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders._blockwise import has_factor_per_block, split_runs
from jaxcode.decoders._decoder import diagonal_blocks, is_block_diagonal
from jaxcode.sets import Set
from jaxcode.sets._codes import combine, factor_atoms
from jaxcode.sets._set import structure
from jaxcode.solvers._reduction import not_linear
from jaxcode.solvers._solver import Batch, BatchSpec, Iterative, Solution


class BlockByBlock(Iterative):
    """For a product of finite sets: the best member of each factor in turn, given the others.

    This is block coordinate descent, or iterated conditional modes. Where the factors decode to
    separate coordinates one sweep is exact. A `Blockwise` decoder says so, and each
    factor then reads only its own coordinates. With a `Linear` decoder the sweeps repeat, and if
    the factors overlap they end at a local minimum.

    Attributes:
        max_steps: the most sweeps.
        tolerance: a row ends when a sweep gains no more than this share of its error.

    References:
        Besag (1986), On the statistical analysis of dirty pictures.
    """

    max_steps: int = 100
    tolerance: Scalar = 0.0

    def objection(self, scheme: Scheme) -> str | None:
        factors = structure(scheme.codebook).factors
        if not factors or any(len(factor.sizes or ()) != 1 for factor in factors):
            return f"BlockByBlock needs a Product of Basis or Finite sets, not {scheme.codebook}"
        if scheme.domain is None and has_factor_per_block(scheme.decoder, scheme.codebook):
            return None
        return not_linear(self, scheme)

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> Table:
        factors, sizes = structure(scheme.codebook).factors or (), scheme.codebook.sizes or ()
        blocks = diagonal_blocks(scheme.decoder)
        parts = factor_atoms(factors, affine_parts(scheme)[0]) if blocks is None else list(blocks)

        def padded_points(factor: Set, size: int, atoms: Array) -> Float[Array, "most run"]:
            """A factor's decoded members, and then points that are never found."""
            points = jax.vmap(combine, (None, 0, None))(factor, jnp.arange(size)[:, None], atoms)
            return jnp.pad(points, ((0, max(sizes) - size), (0, 0)), constant_values=jnp.nan)

        return jax.vmap(tabulate)(jnp.stack(list(map(padded_points, factors, sizes, parts))))

    def solve(self, scheme: Scheme, prepared: Table, batch: Batch) -> Solution:
        rows, wanted, init, mask, _ = batch
        if is_block_diagonal(scheme.decoder):
            runs = jax.tree.map(lambda x: split_runs(x, len(prepared.points)), (rows, mask))
            found = lax.map(lambda run: nearest(run[0], run[1], wanted, run[2]), (prepared, *runs))
            return Solution.of(found.T, converged=True, steps=1)

        def visit(residual: Array, factor: tuple[Table, Array]) -> tuple[Array, Array]:
            table, index = factor
            residual += jnp.where(index[:, None] < 0, table.mean[None], table.points[index])
            index = nearest(table, residual, wanted, mask)
            return residual - table.points[index], index

        def sweep(state: LoopState) -> LoopState:
            going, steps, error, residual, indices = state
            moved, found = lax.scan(visit, residual, (prepared, indices.T))
            lower = squared_error(moved, mask)
            better = going & ((lower < error) | (indices[:, 0] < 0))
            changed = jnp.any(indices != found.T, 1)
            more = better & changed & (error - lower > self.tolerance * lower)
            kept = choose(better, (lower, moved, found.T), (error, residual, indices))
            return more, steps + going, *kept

        weight, bias = affine_parts(scheme)
        residual = rows - bias[None]
        if init is None:
            # Before its first visit, a factor stands at the mean of its members, marked by -1.
            indices = jnp.full((len(rows), len(prepared.points)), -1, jnp.int32)
            residual -= jnp.sum(prepared.mean, 0, keepdims=True)
        else:
            indices = init
            residual -= jax.vmap(combine, (None, 0, None))(scheme.codebook, init, weight)
        error = squared_error(residual, mask) + (jnp.inf if init is None else 0)
        going, steps, _, _, indices = lax.while_loop(
            lambda state: jnp.any(state[0] & (state[1] < self.max_steps)),
            sweep,
            (wanted, jnp.zeros(len(rows), jnp.int32), error, residual, indices),
        )
        return Solution.of(jnp.maximum(indices, 0), ~going, steps)
