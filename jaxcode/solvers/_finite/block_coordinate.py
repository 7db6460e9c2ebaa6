"""Products of finite codebooks, one factor at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import Mask, Scalar, choose, masked
from jaxcode._nearest import Table, nearest, tabulate
from jaxcode._scheme import Scheme
from jaxcode.decoders import Blockwise
from jaxcode.sets import Product
from jaxcode.solvers._linear.reduction import affine_parts, not_linear
from jaxcode.solvers._solver import Iterative, Solution
from jaxcode.solvers._status import status_of


class BlockByBlock(Iterative):
    """For a product of finite sets: the best member of each factor in turn, given the others.

    This is block coordinate descent, or iterated conditional modes. Where the factors decode to
    separate coordinates one sweep is exact. A `Blockwise` decoder says so by its type, and each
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

    def _objection(self, scheme: Scheme) -> str | None:
        codebook, decoder = scheme.codebook, scheme.decoder
        if not isinstance(codebook, Product) or any(
            len(factor._choices or ()) != 1 for factor in codebook.sets
        ):
            return f"BlockByBlock needs a Product of Basis or Finite sets, not {codebook}"
        if isinstance(decoder, Blockwise) and scheme.domain is None and decoder._follows(codebook):
            return None
        return not_linear(self, scheme)

    def _prepare(self, scheme: Scheme, dtype: Any, warm: bool) -> Table:
        codebook, decoder = scheme.codebook, scheme.decoder
        assert isinstance(codebook, Product)
        if isinstance(decoder, Blockwise):
            parts = list(decoder._split(decoder.atoms))
        else:
            parts = [part.T for _, part in codebook._split(affine_parts(scheme)[0].T)]
        sizes = codebook._choices or ()
        # Factors are padded to one size with points that are never found.
        tables = []
        for factor, size, atoms in zip(codebook.sets, sizes, parts, strict=True):
            points = jax.vmap(factor._combine, (0, None))(jnp.arange(size)[:, None], atoms)
            tables.append(
                jnp.pad(points, ((0, max(sizes) - size), (0, 0)), constant_values=jnp.nan)
            )
        return jax.vmap(tabulate)(jnp.stack(tables))

    def _solve(
        self,
        scheme: Scheme,
        prepared: Table,
        rows: Float[Array, "rows d"],
        init: Float[Array, "rows k"] | None,
        wanted: Bool[Array, " rows"],
        mask: Mask = None,
    ) -> Solution:
        steps = jnp.zeros(len(rows), jnp.int32)
        if isinstance(scheme.decoder, Blockwise):
            split = scheme.decoder._split
            pairs = prepared, split(rows), None if mask is None else split(mask)
            return Solution(
                lax.map(lambda pair: nearest(pair[0], pair[1], wanted, pair[2]), pairs).T,
                steps,
                steps + 1,
            )

        def visit(residual: Array, factor: tuple[Table, Array]) -> tuple[Array, Array]:
            table, index = factor
            residual += jnp.where(index[:, None] < 0, table.mean[None], table.points[index])
            index = nearest(table, residual, wanted, mask)
            return residual - table.points[index], index

        def sweep(state: Any) -> Any:
            going, steps, error, residual, indices = state
            moved, found = lax.scan(visit, residual, (prepared, indices.T))
            lower = jnp.sum(masked(moved, mask) ** 2, 1)
            better = going & ((lower < error) | (indices[:, 0] < 0))
            more = (
                better & (error - lower > self.tolerance * lower) & jnp.any(indices != found.T, 1)
            )
            kept = choose(better, (lower, moved, found.T), (error, residual, indices))
            return more, steps + going, *kept

        # Before its first visit, a factor stands at the mean of its members, marked by -1.
        residual = rows - affine_parts(scheme)[1][None]
        if init is None:
            indices = jnp.full((len(rows), len(prepared.points)), -1, jnp.int32)
            residual -= jnp.sum(prepared.mean, 0, keepdims=True)
        else:
            indices = scheme.codebook._locate(init)
            residual -= init @ affine_parts(scheme)[0]
        error = jnp.sum(masked(residual, mask) ** 2, 1) + (jnp.inf if init is None else 0)
        going, steps, _, _, indices = lax.while_loop(
            lambda state: jnp.any(state[0] & (state[1] < self.max_steps)),
            sweep,
            (wanted, steps, error, residual, indices),
        )
        return Solution(jnp.maximum(indices, 0), status_of(~going), steps)
