"""One chunk's way through a solver: faulty rows are set aside, and errors are computed afresh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcode._core import (
    Mask,
    cast_floats,
    choose,
    epsilon,
    finite_rows,
    is_float,
    is_integer,
    is_own,
    is_traced,
    is_tracing,
    kernel,
    observed,
    relative,
    serial_blas,
    small_job,
    squared_error,
    static_kernel,
    viewed,
    where,
)
from jaxcode._encoding.derivative import errors_at, usable_inputs, with_derivative
from jaxcode._encoding.least_squares_form import extended_rows, is_restated, least_squares_form
from jaxcode._encoding.on_support import has_short_form, on_support
from jaxcode._nearest import padded_count, with_repeats
from jaxcode._scheme import Scheme, affine_parts, is_linear
from jaxcode.decoders import Linear
from jaxcode.losses._loss import family
from jaxcode.sets import Basis, Set
from jaxcode.sets._codes import NO_INDEX, Codes, compact, lacks_code
from jaxcode.sets._set import nearest_to_zero, structure
from jaxcode.sets._sparse_codes import SparseCodes, as_sparse, parts_of_codes
from jaxcode.solvers import Solver
from jaxcode.solvers._proposals import with_checked_encoder
from jaxcode.solvers._solver import (
    Batch,
    BatchSpec,
    Solution,
    always_finishes,
    finish_as_kept,
    for_relative_mask,
    has_finish,
    malformed,
    prepares_in_numpy,
    solve_as_kept,
)
from jaxcode.solvers._status import Status

# The cast moves a row by under eps |z| / 2, so an error above this many squares of eps |z| is true
# to 1%.
_CLEAR_OF_ROUNDING = 1e4
_LARGEST = 1e28  # Of a weight, so that sums over the atoms are finite.


class Shared(NamedTuple):
    """What all chunks are given."""

    scheme: Scheme
    solver: Solver
    prepared: PyTree
    restated: Scheme | None = None  # What the solver sees, if that is a `least_squares_form`.


class Chunk(NamedTuple):
    solution: Any  # A `Solution`, unless only the errors are wanted.
    errors: Float[Array, " rows"]
    near_rounding: Bool[
        Array, " rows"
    ]  # Whether the cast to the working type may show in the error.


def share(scheme: Scheme, solver: Solver, spec: BatchSpec) -> Shared:
    """Prepare the solver. Plain centres are padded, so that nearby k share their kernels."""
    if is_restated(scheme):
        restated = with_checked_encoder(least_squares_form(scheme, spec.dtype))
        prepared = prepare(restated, solver, spec)
        return Shared(scheme.replace(starts=None), solver, prepared, restated)
    scheme = with_checked_encoder(scheme)
    k = scheme.codebook.dim
    centres = structure(scheme.codebook).is_one_hot and not scheme.codebook.convex
    is_padded = centres and padded_count(k, scheme.width) > k
    if is_padded and not spec.has_init and _is_for_host(scheme, solver):
        atoms, bias = jax.device_get(affine_parts(scheme))
        atoms = with_repeats(atoms)
        decoder = Linear(atoms, bias if bias.any() else None)
        scheme = Scheme(Basis(len(atoms)), decoder, row_shape=scheme.row_shape)
    return Shared(scheme, solver, prepare(scheme, solver, spec))


def _is_for_host(scheme: Scheme, solver: Solver) -> bool:
    if not prepares_in_numpy(solver, scheme) or is_traced((scheme, solver)) or is_tracing():
        return False
    # LAPACK raises on what is not finite, where a kernel gives each row a status.
    leaves = jax.tree.leaves(scheme.decoder)
    return all(float(np.abs(np.asarray(leaf)).max()) <= _LARGEST for leaf in leaves)


def prepare(scheme: Scheme, solver: Solver, spec: BatchSpec) -> PyTree:
    """The solver's work that all chunks share."""
    if not _is_for_host(scheme, solver):
        return _prepare(scheme, solver, spec)
    with np.errstate(all="ignore"), serial_blas(scheme.codebook.dim * scheme.width):
        on_host = jax.tree.map(lambda x: np.asarray(x, spec.dtype) if is_float(x) else x, scheme)
        return jax.device_put(solver.prepare(on_host, spec))


@static_kernel("spec")
def _prepare(scheme: Scheme, solver: Solver, spec: BatchSpec) -> PyTree:
    # Without the barrier, XLA folds a scheme that the caller's jit closed over, very slowly.
    fixed = lax.stop_gradient(cast_floats((scheme, solver), spec.dtype))
    scheme, solver = lax.optimization_barrier(fixed)
    return solver.prepare(scheme, spec)


def encode_chunk(
    shared: Shared, count: Array, *arrays: Array | None, solve: Callable[..., Chunk] | None = None
) -> Chunk:
    """Solve for the rows, `init`, mask and context, and finish if any row needs that."""
    solve = solve or solve_chunk
    scheme, solver = shared[:2]
    if not has_finish(solver, shared.restated or scheme):
        return solve(shared, count, *arrays, None)
    if always_finishes(solver) or is_traced((shared, arrays)) or is_tracing():
        return solve(shared, count, *arrays, None, finishes=True)
    first = solve(shared, count, *arrays, None)
    if not (viewed(first.solution.status) == int(Status.MAX_STEPS)).any():
        return first
    if not (is_linear(scheme) and solve is solve_chunk):
        return solve(shared, count, *arrays, first.solution, finishes=True)
    with small_job(False):  # The active-set method is all loops, so it needs the optimiser.
        return _finish_linear(shared, count, *arrays, first.solution, finishes=True)


def error_chunk(shared: Shared, count: Array, *arrays: Array | None) -> Chunk:
    """The errors alone, so that `risk` keeps no codes and shares `encode`'s compilations."""
    return encode_chunk(shared, count, *arrays)._replace(solution=None)


def _solve_chunk(
    shared: Shared,
    count: Int[Array, ""],
    rows: Float[Array, "rows d"],
    init: Codes | None,
    mask: Mask,
    context: Float[Array, "rows c"] | None,
    found: Solution | None,
    finishes: bool = False,
    measures: bool = True,
) -> Chunk:
    """Solve a chunk, unless a solution was `found` already, and go on with it if it `finishes`.

    Unless it `measures`, the codes do not depend on the errors, so XLA need decode nothing.
    """
    scheme, solver, _, restated = cast_floats(shared._replace(prepared=None), rows.dtype)
    fixed, solver, prepared, init, found = lax.stop_gradient(
        (restated or scheme, solver, shared.prepared, init, found)
    )
    codebook = fixed.codebook
    fault = jnp.zeros(len(rows), jnp.int32)
    origin = nearest_to_zero(codebook, rows.dtype)[None]
    if init is not None:
        is_code = ~lacks_code(init) if is_integer(init) else finite_rows(init)
        fault = where(is_code, fault, int(Status.NONFINITE_INIT))
        init = _feasible(codebook, init if is_integer(init) else choose(fault == 0, init, origin))
    rows, mask, usable = observed(rows, mask)
    usable = usable if context is None else usable & finite_rows(context)
    fault = where(usable, fault, int(Status.NONFINITE_ROW))
    wanted = (fault == 0) & (jnp.arange(len(rows)) < count)
    targets, weights = extended_rows(scheme, rows, mask)
    # A prior that the solver itself adds would not be rescaled with the mask.
    batch = lax.stop_gradient(
        Batch(targets, wanted, init, weights if fixed.prior else relative(weights), context)
    )

    solver = for_relative_mask(solver, lax.stop_gradient(weights))
    if found is None:
        found = _well_formed(solver, solve_as_kept(solver, fixed, prepared, batch), len(rows))
    if finishes:
        unfinished = batch._replace(wanted=wanted & (found.status == int(Status.MAX_STEPS)))
        finite = finite_rows(parts_of_codes(found.codes)[0])
        found = found._replace(codes=_or_origin(codebook, origin, finite, found.codes))
        found = finish_as_kept(solver, fixed, prepared, unfinished, found)
        found = _well_formed(solver, found, len(rows))
    codes, status, steps = found
    if not is_own(type(solver)):  # Whatever a user's solver gives, the code must be a member.
        codes = _feasible(codebook, cast_floats(codes, rows.dtype))
    codes = (
        as_sparse(codebook, codes) if structure(codebook).is_sparse else compact(codebook, codes)
    )
    codes = checkpoint_name(_or_origin(codebook, origin, wanted, codes), "solution")

    short, values, context = on_support(scheme, codes, context)
    errors = errors_at(*usable_inputs(short, rows, mask, context, wanted, values))
    status = where(jnp.isfinite(errors), status, int(Status.NONFINITE_ERROR))
    is_lost = wanted & (status == int(Status.NONFINITE_ERROR))  # Now, or before it was finished.
    errors = where(is_lost & jnp.isfinite(errors), jnp.nan, errors)
    failed = (fault != 0) | (measures and is_lost)
    codes = jax.tree.map(
        lambda part: where(failed[:, None], NO_INDEX if is_integer(part) else jnp.nan, part), codes
    )
    codes = codes[:, 0] if len(codebook.sizes or ()) == 1 else codes
    solution = Solution(codes, where(wanted, status, fault), where(wanted, steps, 0))
    near_rounding = errors < _CLEAR_OF_ROUNDING * squared_error(epsilon(rows) * batch.rows, weights)
    near_rounding &= family(scheme.loss) == "squared"
    # Padding is all zeros, which is no fault, so that `jax_debug_nans` sees only real ones.
    return Chunk(solution, where(fault == 0, errors, jnp.nan), near_rounding & wanted)


solve_chunk = static_kernel("finishes", "measures")(_solve_chunk)
_finish_linear = static_kernel("finishes", light=True)(_solve_chunk)


@kernel
def derivative_chunk(
    scheme: Scheme,
    count: Array,
    rows: Array,
    mask: Mask,
    context: Array | None,
    codes: Array,
    support: Int[Array, "rows nonzeros"] | None,
) -> Array:
    """The codes, or their values on a support, with their derivative.

    This is a separate pass, so `risk` never pays for it.
    """
    scheme, codes = cast_floats(scheme, rows.dtype), lax.stop_gradient(codes)
    if support is None:
        return with_derivative(scheme, rows, mask, context, codes)
    sparse = SparseCodes(support, codes, scheme.codebook.dim)
    short, moving, context = on_support(scheme, sparse, context)
    moving = with_derivative(short, rows, mask, context, moving)
    if has_short_form(scheme):
        return moving
    return where(support == NO_INDEX, codes, jnp.take_along_axis(moving, support, 1))


def _or_origin(
    codebook: Set, origin: Float[Array, "1 k"], kept: Bool[Array, " rows"], codes: Any
) -> Any:
    """The codes of these rows, and for the others the member that is nearest to 0."""
    if isinstance(codes, SparseCodes):
        return choose(kept, codes, SparseCodes(NO_INDEX, 0, codes.dim))  # type: ignore[arg-type]
    return choose(kept, codes, compact(codebook, origin))


def _well_formed(solver: Solver, found: Solution, rows: int) -> Solution:
    if complaint := malformed(found, rows):
        raise ValueError(f"{type(solver).__name__}: {complaint}")
    return found


def _feasible(codebook: Set, codes: Codes) -> Codes:
    """The members nearest to these points, or to these indices, as they are kept."""
    if codebook.sizes is None:
        return codebook.project(codes)
    return jnp.clip(compact(codebook, codes), 0, jnp.array([codebook.sizes], jnp.int32) - 1)
