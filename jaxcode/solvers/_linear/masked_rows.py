"""Masks for the linear solvers: each row has its own small linear problem."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxcode._core import CACHE_NUMBERS, choose, divide, epsilon, profile
from jaxcode._rows import in_blocks
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import Linear
from jaxcode.sets._set import affine_dim
from jaxcode.solvers._linear.constraints import constraints_of
from jaxcode.solvers._linear.iterative_refinement import refine
from jaxcode.solvers._linear.reduction import Reduction, reduce
from jaxcode.solvers._solver import Batch, BatchSpec, Iterative, Solution

# A Gram matrix serves where its condition number, and that of the unmasked atoms, is under this.
_WELL_CONDITIONED = 300


class ReducedRow(NamedTuple):
    """A row's error is |target - h @ atoms|^2 + rest."""

    atoms: Float[Array, "*rows k m"]
    target: Float[Array, "*rows m"]
    rest: Float[Array, " *rows"]  # An estimate, on the low side.
    condition: Float[Array, " *rows"]  # How many times the reduction magnified rounding.


class Reducing(Iterative):
    """A solver whose rows share one decomposition of the decoder.

    A mask would spoil that. So each masked row's problem is first reduced to at most k dimensions,
    and then decomposed and solved alone.
    """

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> PyTree:
        return reduce(scheme) if spec.has_mask else self._decompose(scheme)

    def solve(self, scheme: Scheme, prepared: PyTree, batch: Batch) -> Solution:
        if batch.mask is None:
            return self._solve_unmasked(scheme, prepared, batch)

        def solve_row(problem: ReducedRow, init: Array | None, wanted: Array) -> Solution:
            own = Scheme(scheme.codebook, Linear(problem.atoms))
            alone = jax.tree.map(lambda x: x[None], Batch(problem.target, wanted, init))
            found = self._solve_unmasked(own, self._decompose(own, problem), alone)
            return jax.tree.map(lambda x: x[0], found)

        def block(part: Batch) -> Solution:
            return jax.vmap(solve_row)(_reduced(scheme, prepared, part), part.init, part.wanted)

        k = scheme.codebook.dim
        batch = batch._replace(rows=jnp.where(batch.wanted[:, None], batch.rows, 0))
        return in_blocks(block, batch, 4 * min(k, scheme.width) * k)

    def finish(self, scheme: Scheme, prepared: PyTree, batch: Batch, found: Solution) -> Solution:
        limits = constraints_of(scheme.codebook, batch.rows.dtype)
        return found if limits is None else refine(scheme, limits, batch, found, self.max_steps)

    def _prepares_in_numpy(self, scheme: Scheme) -> bool:
        return True

    def _decompose(self, scheme: Scheme, origin: ReducedRow | None = None) -> PyTree:
        """What `_solve_unmasked` needs. `origin` is the masked row that the scheme stands for."""
        plan = reduce(scheme)
        if origin is None:
            return plan
        beyond = origin.rest / plan.unit / plan.unit
        return plan._replace(blur=plan.blur * origin.condition, beyond=beyond)

    @abstractmethod
    def _solve_unmasked(self, scheme: Scheme, prepared: PyTree, batch: Batch) -> Solution:
        """`solve`, for a batch with no mask."""


def _reduced(scheme: Scheme, prepared: Reduction, batch: Batch) -> ReducedRow:
    """Each row's problem: by a Gram matrix where that is well conditioned, and otherwise by QR."""
    rows, wanted, _, mask = batch
    weight, bias = affine_parts(scheme)
    k, width = weight.shape
    assert mask is not None

    def by_qr(row: Array, mask: Array) -> ReducedRow:
        both = jnp.sqrt(mask)[:, None] * jnp.c_[weight.T, row - bias] / prepared.unit
        upper = jnp.linalg.qr(both, "r") if width > k else both
        rest = jnp.sum(upper[k:, -1] ** 2)
        return ReducedRow(upper[:k, :-1].T, upper[:k, -1], rest, jnp.ones_like(rest))

    if width <= k:
        return jax.vmap(by_qr)(rows, mask)
    fast = _by_gram(prepared, rows, mask)
    steep = prepared.gains[: affine_dim(scheme.codebook)].min(initial=1) * _WELL_CONDITIONED < 1
    doubtful = wanted & (steep | ~(fast.condition <= _WELL_CONDITIONED))

    def mended() -> ReducedRow:
        return choose(doubtful, _each_row(by_qr, width * (k + 1), rows, mask), fast)

    return lax.cond(jnp.any(doubtful), mended, lambda: fast)


def _each_row(function: Callable[..., PyTree], numbers: int, *arrays: Array) -> PyTree:
    """`vmap` for work that holds so many numbers per row: on a CPU, one row at a time."""
    together = None if profile().serial_steps else profile().finish_rows.count(numbers)
    return lax.map(lambda own: function(*own), arrays, batch_size=together)


def _by_gram(
    reduction: Reduction, rows: Float[Array, "rows d"], mask: Float[Array, "rows d"]
) -> ReducedRow:
    """Reduce by the Gram matrix of an orthonormal basis for the unmasked atoms."""
    basis = reduction.right
    atoms = reduction.left * reduction.gains[None]
    centred = (rows - reduction.origin[None]) / reduction.unit
    squares, axes = jnp.linalg.eigh(_grams(mask, basis))
    lengths = jnp.sqrt(jnp.maximum(squares, 0))
    pulls = jnp.einsum("nr,nrs->ns", (mask * centred) @ basis, axes)
    condition = jnp.where(squares[:, 0] > 0, divide(squares[:, -1], squares[:, 0]), jnp.inf)
    targets = divide(pulls, lengths)
    whole = jnp.sum(mask * centred**2, 1)
    kept = 1 - 16 * epsilon(rows) * jnp.minimum(condition, _WELL_CONDITIONED)
    rest = jnp.maximum(kept * whole - jnp.sum(targets**2, 1), 0)
    return ReducedRow(atoms @ (axes * lengths[:, None]), targets, rest, condition)


def _grams(mask: Float[Array, "rows d"], basis: Float[Array, "d rank"]) -> Array:
    """basis' diag(weights) basis for each row. One large product is fastest, if it fits."""
    width, rank = basis.shape
    if rank > 64 or width * rank**2 > 2 * CACHE_NUMBERS:
        return _each_row(lambda own: (basis.T * own[None]) @ basis, basis.size, mask)
    products = (basis[:, :, None] * basis[:, None, :]).reshape(width, -1)
    return (mask @ products).reshape(-1, rank, rank)
