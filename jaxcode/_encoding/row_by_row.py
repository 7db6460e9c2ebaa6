"""Masks for the linear solvers: each row has its own small linear problem."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcode._encoding.reduction import Reduction, reduce
from jaxcode._encoding.solver import Iterative, Solution, Solver
from jaxcode._numerics import Mask, divide, epsilon
from jaxcode._rows import in_blocks
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear


class Reducing(Iterative):
    """A solver whose rows share one decomposition of the decoder, which a mask would spoil."""

    def _for_masks(self) -> Solver:
        return _RowByRow(self)


class _RowByRow(Solver):
    """Weigh an orthonormal basis of the decoder's range for each row, and solve on that alone."""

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

        def by_gram(mask: Array, centred: Array) -> tuple[Array, Array]:
            squares, axes = jnp.linalg.eigh(_grams(mask, basis))
            seen = squares > 4 * rank**0.5 * epsilon(mask) * squares[:, -1:]
            lengths = jnp.sqrt(jnp.where(seen, squares, 0))
            pulls = jnp.einsum("nr,nrs->ns", (mask * centred) @ basis, axes)
            return axes * lengths[:, None], divide(pulls, lengths)

        def by_qr(mask: Array, centred: Array) -> tuple[Array, Array]:
            def factor(pair: tuple[Array, Array]) -> Array:
                return jnp.linalg.qr(jnp.sqrt(pair[0])[:, None] * jnp.c_[basis, pair[1]], "r")[
                    :rank
                ]

            upper = jax.lax.map(factor, (mask, centred))
            return upper[:, :, :-1].swapaxes(1, 2), upper[:, :, -1]

        def solve(factor: Array, target: Array, start: Array | None, wanted: Array) -> Solution:
            own = Scheme(scheme.codebook, Linear(atoms @ factor))
            plan = self.solver._prepare(own, factor.dtype, start is not None)
            first = None if start is None else start[None]
            found = self.solver._solve(own, plan, target[None], first, wanted[None])
            return jax.tree.map(lambda x: x[0], found)

        def block(part: tuple[Array, ...]) -> Solution:
            # A Gram matrix is faster, but squares the range of the weights.
            uneven = jnp.any((part[0] > 0) & (part[0] < 0.01 * jnp.max(part[0], 1, keepdims=True)))
            return jax.vmap(solve)(*jax.lax.cond(uneven, by_qr, by_gram, *part[:2]), *part[2:])

        return in_blocks(block, (mask, centred, init, wanted), 4 * rank * len(atoms))


def _grams(mask: Float[Array, "rows d"], basis: Float[Array, "d rank"]) -> Array:
    """basis' diag(weights) basis for each row. One large product is fastest, if it fits."""
    width, rank = basis.shape
    if rank > 64 or width * rank**2 > 2**25:
        return jax.lax.map(lambda own: (basis.T * own[None]) @ basis, mask)
    products = (basis[:, :, None] * basis[:, None, :]).reshape(width, -1)
    return (mask @ products).reshape(-1, rank, rank)
