"""Masks for the linear solvers: each row has its own small linear problem."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcode._encoding.reduction import Reduction, reduce
from jaxcode._encoding.solver import Iterative, Solution, Solver
from jaxcode._nearest import in_blocks
from jaxcode._numerics import Mask, divide, epsilon
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear


class Reducing(Iterative):
    """A solver whose rows share one decomposition of the decoder, which a mask would spoil."""

    def _for_masks(self) -> Solver:
        return _RowByRow(self)


class _RowByRow(Solver):
    """Weigh an orthonormal basis of the decoder's range for each row, and solve on that alone.

    Only that basis's Gram matrix is formed, so the decoder's own condition number is not squared.
    """

    solver: Solver

    def _prepare(self, scheme: Scheme, dtype: Any, warm: bool) -> Reduction:
        return reduce(scheme)

    def _solve(
        self,
        scheme: Scheme,
        prepared: Reduction,
        rows: Float[Array, "rows d"],
        init: Float[Array, "rows k"] | None,
        wanted: Bool[Array, " rows"],
        mask: Mask = None,
    ) -> Solution:
        assert mask is not None
        basis, atoms = prepared.right, prepared.left * prepared.gains[None]
        centred = jnp.where(wanted[:, None], rows - prepared.origin[None], 0) / prepared.unit
        rank = basis.shape[1]

        def solve(gram: Array, pull: Array, start: Array | None, wanted: Array) -> Solution:
            squares, axes = jnp.linalg.eigh(gram)
            seen = squares > 4 * rank**0.5 * epsilon(gram) * squares[-1]
            lengths = jnp.sqrt(jnp.where(seen, squares, 0))
            own = Scheme(scheme.codebook, Linear(atoms @ axes * lengths[None]))
            plan = self.solver._prepare(own, gram.dtype, start is not None)
            target, first = divide(pull @ axes, lengths), None if start is None else start[None]
            found = self.solver._solve(own, plan, target[None], first, wanted[None])
            return jax.tree.map(lambda x: x[0], found)

        def block(part: tuple[Array, ...]) -> Solution:
            return jax.vmap(solve)(_grams(part[0], basis), *part[1:])

        parts = mask, (mask * centred) @ basis, init, wanted
        return in_blocks(block, parts, 4 * rank * max(len(atoms), len(basis) if rank > 64 else 1))


def _grams(mask: Float[Array, "rows d"], basis: Float[Array, "d rank"]) -> Array:
    """basis' diag(weights) basis for each row. One large product is fastest, if it fits."""
    width, rank = basis.shape
    if rank > 64 or width * rank**2 > 2**25:
        return jax.lax.map(lambda own: (basis.T * own[None]) @ basis, mask)
    products = (basis[:, :, None] * basis[:, None, :]).reshape(width, -1)
    return (mask @ products).reshape(-1, rank, rank)
