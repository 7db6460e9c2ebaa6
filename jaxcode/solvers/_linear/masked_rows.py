"""Masks for the linear solvers: each row has its own small linear problem."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import Mask, choose, divide, epsilon
from jaxcode._rows import in_blocks
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.solvers._linear.iterative_refinement import refine
from jaxcode.solvers._linear.reduction import Reduction, affine_parts, reduce
from jaxcode.solvers._solver import Iterative, Solution, Solver

# A Gram matrix serves where its condition number, and that of the unmasked atoms, is under this.
_WELL_CONDITIONED = 300


class _Reduced(NamedTuple):
    """A row's error is |target - h @ atoms|^2 + rest."""

    atoms: Float[Array, "*rows k m"]
    target: Float[Array, "*rows m"]
    rest: Float[Array, " *rows"]  # An estimate, on the low side.
    condition: Float[Array, " *rows"]  # How many times the reduction magnified rounding.


class Reducing(Iterative):
    """A solver whose rows share one decomposition of the decoder, which a mask would spoil."""

    def _for_masks(self) -> Solver:
        return _RowByRow(self)

    def _finish(
        self,
        scheme: Scheme,
        prepared: Any,
        rows: Float[Array, "rows d"],
        init: Float[Array, "rows k"] | None,
        wanted: Bool[Array, " rows"],
        mask: Mask,
        found: Solution,
    ) -> Solution:
        limits = scheme.codebook._constraints(rows.dtype)
        if limits is None:
            return found
        return refine(scheme, limits, rows, mask, found, wanted, self.max_steps)


class _RowByRow(Solver):
    """Reduce each row's weighted problem to at most k dimensions, and solve on that alone."""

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
        weight, bias = affine_parts(scheme)
        k, width = weight.shape
        steep = prepared.gains[: scheme.codebook._span].min(initial=1) * _WELL_CONDITIONED < 1

        def by_qr(row: Array, mask: Array) -> _Reduced:
            both = jnp.sqrt(mask)[:, None] * jnp.c_[weight.T, row - bias] / prepared.unit
            upper = jnp.linalg.qr(both, "r") if width > k else both
            rest = jnp.sum(upper[k:, -1] ** 2)
            return _Reduced(upper[:k, :-1].T, upper[:k, -1], rest, jnp.ones_like(rest))

        def reduced(rows: Array, mask: Array, wanted: Array) -> _Reduced:
            if width <= k:
                return jax.vmap(by_qr)(rows, mask)
            fast = _by_gram(prepared, rows, mask)
            doubtful = wanted & (steep | ~(fast.condition <= _WELL_CONDITIONED))

            def mended() -> _Reduced:
                return choose(doubtful, lax.map(lambda pair: by_qr(*pair), (rows, mask)), fast)

            return lax.cond(jnp.any(doubtful), mended, lambda: fast)

        def solve(problem: _Reduced, start: Array | None, wanted: Array) -> Solution:
            own = Scheme(scheme.codebook, Linear(problem.atoms))
            plan = self.solver._prepare(own, rows.dtype, start is not None)
            if isinstance(plan, Reduction):
                beyond = problem.rest / plan.unit / plan.unit
                plan = plan._replace(blur=plan.blur * problem.condition, beyond=beyond)
            first = None if start is None else start[None]
            found = self.solver._solve(own, plan, problem.target[None], first, wanted[None])
            return jax.tree.map(lambda x: x[0], found)

        def block(part: tuple[Array, ...]) -> Solution:
            rows, mask, init, wanted = part
            return jax.vmap(solve)(reduced(rows, mask, wanted), init, wanted)

        rows = jnp.where(wanted[:, None], rows, 0)
        return in_blocks(block, (rows, mask, init, wanted), 4 * min(k, width) * k)

    def _finish(self, *arguments: Any) -> Solution:
        return self.solver._finish(*arguments)


def _by_gram(
    reduction: Reduction, rows: Float[Array, "rows d"], mask: Float[Array, "rows d"]
) -> _Reduced:
    """Reduce by the Gram matrix of an orthonormal basis for the unmasked atoms."""
    basis, atoms = reduction.right, reduction.left * reduction.gains[None]
    centred = (rows - reduction.origin[None]) / reduction.unit
    squares, axes = jnp.linalg.eigh(_grams(mask, basis))
    lengths = jnp.sqrt(jnp.maximum(squares, 0))
    pulls = jnp.einsum("nr,nrs->ns", (mask * centred) @ basis, axes)
    condition = jnp.where(squares[:, 0] > 0, divide(squares[:, -1], squares[:, 0]), jnp.inf)
    targets, whole = divide(pulls, lengths), jnp.sum(mask * centred**2, 1)
    kept = 1 - 16 * epsilon(rows) * jnp.minimum(condition, _WELL_CONDITIONED)
    rest = jnp.maximum(kept * whole - jnp.sum(targets**2, 1), 0)
    return _Reduced(atoms @ (axes * lengths[:, None]), targets, rest, condition)


def _grams(mask: Float[Array, "rows d"], basis: Float[Array, "d rank"]) -> Array:
    """basis' diag(weights) basis for each row. One large product is fastest, if it fits."""
    width, rank = basis.shape
    if rank > 64 or width * rank**2 > 2**25:
        return lax.map(lambda own: (basis.T * own[None]) @ basis, mask)
    products = (basis[:, :, None] * basis[:, None, :]).reshape(width, -1)
    return (mask @ products).reshape(-1, rank, rank)
