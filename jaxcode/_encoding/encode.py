"""`encode` and `risk`: everything about encoding that does not depend on the solver."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxcode._core import (
    is_integer,
    is_own,
    is_traced,
    is_users_call,
    public,
    warn,
)
from jaxcode._encoding.chunk import Chunk, derivative_chunk, encode_chunk, error_chunk, share
from jaxcode._encoding.least_squares_form import least_squares_form
from jaxcode._encoding.on_support import has_short_form
from jaxcode._encoding.operators import Operator
from jaxcode._encoding.part_by_part import by_parts
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.result import Encoding
from jaxcode._encoding.rounded_rows import remeasure
from jaxcode._encoding.sparse_rows import (
    by_nonzero_counts,
    by_reduction,
    is_nonnegative_poisson,
    is_reducible,
)
from jaxcode._rows import (
    Data,
    Rows,
    is_narrowed,
    is_on_accelerator,
    map_blocks,
    map_rows,
    require_no_underflow,
)
from jaxcode._scheme import (
    Scheme,
    expect_job,
    is_all_built_in,
    is_linear,
    training_hashes,
)
from jaxcode._union import first_searched, is_centres, parts_of
from jaxcode.decoders._context import is_pointwise
from jaxcode.decoders._decoder import is_built_in
from jaxcode.sets._codes import as_indices, code_type
from jaxcode.sets._set import structure
from jaxcode.sets._sparse_codes import SparseCodes, parts_of_codes
from jaxcode.solvers._default import chosen
from jaxcode.solvers._solver import BatchSpec, Solution, Solver, applies, stops_at_an_error

_TELLING_ROWS = 16  # Fewer say too little of a radius.
_BOUNDARY = 0.999


@public
def encode(
    scheme: Scheme,
    data: Data,
    *,
    solver: Solver | None = None,
    init: Float[ArrayLike, "rows k"] | Int[ArrayLike, "rows ..."] | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
    prior: bool = False,
    context: PyTree = None,
) -> Encoding:
    """For each row z, search the codebook for the code h with the least |z - f(h)|^2, or loss.

    Each row's result is its own: one that is not finite gets its own status, NaN as its error
    and its code, and the index -1. The errors have the derivatives of the least errors, as for
    `risk`. Continuous codes are differentiated by the implicit function theorem. Each
    solver names its own algorithm.

    Args:
        scheme: the codebook and the decoder.
        data: one row per entry of the first axis; or an iterable of such batches. NaN or a null in
            a table, and a masked entry, count as unobserved.
        solver: one of `jaxcode.solvers`, or your own; by default, `solvers.default(scheme)`.
        init: a code per row to start from, in place of the nearest of the scheme's starts. For a
            finite codebook, it may be `Encoding.indices`.
        mask: true where an entry was observed, or a nonnegative weight for its squared residual.
            It has the data's shape, or broadcasts to it. Unobserved entries never matter.
        operator: a matrix (d, m), or a function of one row. `data` are then the measurements
            `f(h) @ operator` or `operator(f(h))`.
        prior: whether to add the penalty of `scheme.prior`, which gives the likeliest code. The
            errors leave the penalty out.
        context: a pytree of arrays with a leading axis of rows, of length 1 in an array that serves
            for all. The decoder is called with a code and its row's share. A row whose context is
            not finite has no code, unless that is only at points which the mask leaves out.

    Returns:
        An `Encoding`, with `codes` of shape (rows, k), and `errors`, `status` and `steps` of shape
        (rows,). For a finite codebook, its `indices` name the members. For a `SparseBall`, it has
        their `support` and `values`.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Box(1), jc.decoders.Linear([[1.0]]))
    >>> encoding = jc.encode(scheme, [[0.5], [5.0]])
    >>> encoding.codes.round(3).tolist(), encoding.errors.round(3).tolist()
    ([[0.5], [1.0]], [0.0, 16.0])
    """
    if not isinstance(prior, bool | np.bool_):
        raise ValueError("prior must be True or False; a Prior goes in scheme.replace(prior=...)")
    beside = {"mask": mask, "init": init, "context": context}
    problem = Problem.of(scheme, data, operator=operator, prior=prior, **beside)
    encoding = encoding_of(_with_checked_init(problem), solver)
    warn_of_small_radius(scheme, encoding)
    return encoding


def encoding_of(problem: Problem, solver: Solver | None = None) -> Encoding:
    """`encode`, for a problem that has been checked."""
    return encoding_from(problem, *run_solver(encode_chunk, problem, solver))


def warn_of_small_radius(scheme: Scheme, encoding: Encoding) -> None:
    """Tell a user whose own decoder has most of its codes on the boundary of a ball."""
    ball = structure(scheme.codebook).has_only("radius")
    built_in = is_built_in(scheme.decoder) or is_pointwise(scheme.decoder)
    given = not (built_in or is_linear(scheme) or training_hashes(scheme))
    if not (is_users_call() and ball and given) or is_traced(encoding):
        return
    if len(encoding.errors) < _TELLING_ROWS or not encoding.errors.is_fully_addressable:
        return
    radius = float(scheme.codebook.max_norm)
    share = np.mean(np.linalg.norm(np.asarray(encoding.codes), axis=1) > _BOUNDARY * radius)
    if share > 0.5:
        usual = scheme.codebook.dim**0.5 + 3
        advice = f"standard normal codes need about {usual:.2g}"
        if radius >= _BOUNDARY * usual:
            advice = "or the codes may be chasing noise, which prior=True prevents"
        warn(
            f"{share:.0%} of the codes lie on the boundary of the codebook, so its radius of "
            f"{radius:.3g} may be too small for this decoder; {advice}"
        )


def encoding_from(problem: Problem, solution: Solution, errors: Float[Array, " rows"]) -> Encoding:
    """What `run_solver` found, with its derivatives."""
    codebook, codes = problem.scheme.codebook, solution.codes
    if codebook.sizes is not None:
        return Encoding(errors, solution.status, solution.steps, codes, codebook)
    if is_traced(problem):
        scheme, rows = problem.centred()
        values, support = parts_of_codes(codes)
        k = values.shape[1] if support is not None and has_short_form(scheme) else codebook.dim
        width = max(k * k, scheme.width * (1 if k == codebook.dim else k))
        arrays = [rows.values, rows.mask, rows.context, values, support]
        types = (rows.dtype,) * 4 + (np.dtype(np.int32),)
        values = map_rows(derivative_chunk, scheme.replace(starts=None), arrays, types, width)
        codes = values if support is None else SparseCodes(support, values, codebook.dim)
    return Encoding(errors, solution.status, solution.steps, None, codes)


@public
def risk(
    scheme: Scheme,
    data: Data,
    *,
    weights: Float[ArrayLike, " rows"] | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
    solver: Solver | None = None,
    context: PyTree = None,
) -> Float[Array, ""]:
    """The mean error of `encode`.

    Its derivatives are those of the minimum, to any order and in the codebook too. By the envelope
    theorem the gradient needs no derivative of the codes, so `jax.grad` of it trains a decoder. A
    row that is not finite makes the risk NaN, unless its weight is 0, and adds no gradient.

    Args:
        scheme, data, mask, operator, solver, context: as for `encode`.
        weights: a weight per row, for a weighted mean.

    Returns:
        A scalar, in the data's units squared. A row's error is summed over its entries.

    References:
        Milgrom and Segal (2002), Envelope theorems for arbitrary choice sets.

    >>> import jaxcode as jc
    >>> def loss(w):
    ...     return jc.risk(jc.Scheme(jc.sets.Box(1), jc.decoders.Linear(w)), [[5.0]])
    >>> jax.grad(loss)(jnp.ones((1, 1))).tolist()
    [[-8.0]]
    """
    problem = Problem.of(
        scheme, data, operator=operator, mask=mask, weights=weights, context=context
    )
    rows = problem.rows
    if not isinstance(rows.source.own_count, int | None):
        raise ValueError("risk needs a known number of rows; export the errors of encode instead")
    _, errors = run_solver(error_chunk, problem, solver)
    if not len(rows):  # That of batches is only known after their pass.
        raise ValueError("data has no rows")
    return mean_error(errors if is_traced(errors) else rows.source.everyones(errors), rows.shares)


def mean_error(
    errors: Float[Array | np.ndarray, " rows"], shares: Float[Array | np.ndarray, " rows"]
) -> Float[Array, ""]:
    """The weighted mean, in which a row with no share counts for nothing even if it is NaN."""
    if not is_traced((errors, shares)):
        total = np.sum(shares * np.where(shares == 0, 0, np.asarray(errors)))
        return jax.device_put(total.astype(errors.dtype))
    # Equal shares are one number, which keeps a constant per row out of the program.
    equal = isinstance(shares, np.ndarray) and shares.strides == (0,)
    shares = jnp.asarray(shares[0] if equal else shares, errors.dtype)
    return jnp.sum(shares * jnp.where((shares == 0) & ~jnp.isfinite(errors), 0, errors))


def run_solver(
    chunk_kernel: Callable[..., Chunk], problem: Problem, solver: Solver | None
) -> tuple[Any, Float[Array, " rows"]]:
    """The solution, if the kernel keeps it, and the errors of the rows as they were given."""
    scheme = problem.scheme
    shared: dict[BatchSpec, Any] = {}  # Blocks of batches may differ in their type and their gaps.

    def run(rows: Rows) -> tuple[Any, Array]:
        part = Problem(scheme, rows.carrying(weights=None))
        part.require_valid()
        if parts_of(scheme):
            return _run_parts(chunk_kernel, part, solver)
        return _run_block(chunk_kernel, part.centred(), solver, shared, problem.rows)

    return map_blocks(run, scheme, problem.rows)


def _run_block(
    chunk_kernel: Callable[..., Chunk],
    problem: Problem,
    solver: Solver | None,
    shared: dict[BatchSpec, Any],
    whole: Rows,
) -> tuple[Any, Float[Array, " rows"]]:
    """`run_solver` for one array. It is a block of `whole`, for whose size kernels are compiled."""
    scheme, rows = problem
    init = rows.extras.get("init")
    usual = solver is None and init is None and chunk_kernel in (encode_chunk, error_chunk)
    if usual and is_nonnegative_poisson(problem):
        return by_nonzero_counts(problem, lambda part: run_solver(encode_chunk, part, None))
    if is_reducible(problem) and not stops_at_an_error(solver):
        return by_reduction(problem, lambda part: run_solver(chunk_kernel, part, solver))
    spec = BatchSpec(rows.dtype, init is not None, rows.mask is not None, rows.form is not None)
    solver = solver_for(scheme, solver, spec.dtype)
    expect_job(scheme, whole, once=True)
    if spec not in shared:
        shared[spec] = share(scheme, solver, spec)
    dtype = spec.dtype
    types = dtype, dtype if init is None else code_type(init, dtype), dtype, dtype
    width = max(solver.numbers_per_row(scheme), rows.form.width if rows.form else 0)
    threads = is_own(type(solver)) and is_all_built_in(scheme)

    def run(kernel: Callable[..., Chunk], prepared: Any, block: Rows) -> Chunk:
        arrays = [block.values, block.extras.get("init"), block.mask, block.context]
        return map_rows(kernel, prepared, arrays, types, width, threads=threads)

    solution, errors, near_rounding = run(chunk_kernel, shared[spec], rows)
    if is_traced(errors) or rows.source.axes or not errors.is_fully_addressable:
        return solution, errors
    values = rows.values
    require_no_underflow(values, errors if is_on_accelerator(values) else np.asarray(errors))  # type: ignore[arg-type]
    if not is_narrowed(values) or not np.asarray(near_rounding).any():
        return solution, errors

    def again(part: Problem) -> Encoding:
        found = run(encode_chunk, share(part.scheme, solver, spec), part.rows)
        return encoding_from(part, found.solution, found.errors)

    return remeasure(problem, solution, errors, np.asarray(near_rounding), again)


def _run_parts(
    chunk_kernel: Callable[..., Chunk], problem: Problem, solver: Solver | None
) -> tuple[Any, Float[Array, " rows"]]:
    """`run_solver` for a union. A part that the user's solver does not suit gets its default."""
    dtype = problem.rows.dtype
    solver_for(problem.scheme, solver, dtype)
    keeping = encode_chunk if chunk_kernel is error_chunk else chunk_kernel

    def solve(part: Problem) -> tuple[Any, Float[Array, " rows"]]:
        searched = least_squares_form(first_searched(part.scheme), dtype)
        suits = solver is not None and not is_centres(part.scheme) and applies(solver, searched)
        return run_solver(keeping, part, solver if suits else None)

    return by_parts(problem, solve)


def solver_for(scheme: Scheme, solver: Solver | None, dtype: DTypeLike) -> Solver:
    """The user's solver or the default, for the problem as it will be given to that."""
    return chosen(least_squares_form(first_searched(scheme), dtype), solver)


def _with_checked_init(problem: Problem) -> Problem:
    """With `init` as codes are kept: as indices if it names members, and otherwise as floats."""
    scheme, rows = problem
    if (codes := rows.extras.get("init")) is None:
        return problem
    if parts_of(scheme):
        raise ValueError("a union of schemes takes no init; pass scheme.decoder.parts[-1]")
    codebook = scheme.codebook
    are_vectors = codes.shape[1:] == (codebook.dim,)
    named = codebook.sizes and is_integer(codes) and not are_vectors
    alike = 1 < len(codebook.sizes or ()) == codebook.dim and not structure(codebook).whole
    if are_vectors and is_integer(codes) and alike:
        raise ValueError(
            "init could be codes or indices here, since both have one entry for each factor; pass "
            "codes as floats, such as Encoding.codes"
        )
    starts = as_indices(codebook, codes, "init", may_lack=True) if named else codes
    if starts.ndim != 2 or not (named or are_vectors):
        raise ValueError(f"init must have shape {(len(codes), codebook.dim)}, not {codes.shape}")
    is_cast = is_integer(starts) and not named
    return Problem(scheme, rows.carrying(init=starts.astype(rows.dtype) if is_cast else starts))
