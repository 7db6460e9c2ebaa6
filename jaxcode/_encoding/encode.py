"""`encode` and `risk`: everything about encoding that does not depend on the solver."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode._core import (
    entries,
    is_integer,
    is_own,
    is_traced,
    is_users_call,
    public,
    warn,
)
from jaxcode._encoding.chunk import Chunk, encode_chunk, error_chunk, share
from jaxcode._encoding.float64_rows import remeasure
from jaxcode._encoding.implicit_derivative import with_derivative
from jaxcode._encoding.least_squares_form import least_squares_form
from jaxcode._encoding.operators import Operator
from jaxcode._encoding.part_by_part import by_parts
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.result import Encoding
from jaxcode._encoding.sparse_rows import (
    by_nonzero_counts,
    by_reduction,
    is_nonnegative_poisson,
    is_reducible,
)
from jaxcode._rows import (
    Rows,
    TrainingSet,
    all_entries,
    as_array,
    chunk_rows,
    chunks,
    is_array,
    is_narrowed,
    is_on_accelerator,
    map_blocks,
    map_rows,
    own_count,
    repeated,
    shares_of,
    storage,
    warn_of_underflow,
    working_type,
)
from jaxcode._scheme import (
    Scheme,
    expect_job,
    is_all_built_in,
    is_linear,
    training_hashes,
    unannotated,
)
from jaxcode._union import first_searched, is_centres, parts_of
from jaxcode.decoders._decoder import is_built_in
from jaxcode.sets._codes import as_indices
from jaxcode.sets._set import structure
from jaxcode.solvers._default import chosen
from jaxcode.solvers._local.proposals import with_checked_encoder, with_trusted_encoder
from jaxcode.solvers._solver import BatchSpec, Solution, Solver, applies

_TELLING_ROWS = 16  # Fewer say too little of a radius.
_BOUNDARY = 0.999


@public
def encode(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    solver: Solver | None = None,
    init: Float[ArrayLike, "rows k"] | Int[ArrayLike, "rows ..."] | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
    prior: bool = False,
) -> Encoding:
    """For each row z, search the codebook for the code h with the least |z - f(h)|^2, or loss.

    Each row's result is its own: one that is not finite gets its own status and the error NaN.
    The errors have the envelope gradient in the decoder and the data, as for `risk`. Continuous
    codes are differentiated by the implicit function theorem. Each solver names its own algorithm.

    Args:
        scheme: the codebook and the decoder.
        data: one row per entry of the first axis; or an iterable of such batches. A frame's nulls
            and an array's masked entries count as unobserved.
        solver: one of `jaxcode.solvers`, or your own; by default, `solvers.default(scheme)`.
        init: a code per row to start from, in place of the nearest of the scheme's starts. For a
            finite codebook, it may be `Encoding.indices`.
        mask: true where an entry was observed, or a nonnegative weight for its squared residual.
            It has the data's shape, or broadcasts to it. Unobserved entries never matter.
        operator: a matrix (d, m), or a function of one row. `data` are then the measurements
            `f(h) @ operator` or `operator(f(h))`.
        prior: whether to add the penalty of `scheme.prior`, which gives the likeliest code. The
            errors leave the penalty out.

    Returns:
        An `Encoding`, with `codes` of shape (rows, k), and `errors`, `status` and `steps` of shape
        (rows,). For a finite codebook, its `indices` name the members.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Box(1), jc.decoders.Linear([[1.0]]))
    >>> encoding = jc.encode(scheme, [[0.5], [5.0]])
    >>> encoding.codes.round(3).tolist(), encoding.errors.round(3).tolist()
    ([[0.5], [1.0]], [0.0, 16.0])
    """
    if not isinstance(prior, bool | np.bool_):
        raise ValueError("prior must be True or False; a Prior goes in scheme.replace(prior=...)")
    encoding = encoding_of(Problem.of(scheme, data, mask, operator, prior=prior), solver, init)
    warn_of_small_radius(scheme, encoding)
    return encoding


def encoding_of(
    problem: Problem, solver: Solver | None = None, init: ArrayLike | None = None
) -> Encoding:
    """`encode`, for a problem that has been checked."""
    return encoding_from(problem, *run_solver(encode_chunk, problem, solver, init))


def warn_of_small_radius(scheme: Scheme, encoding: Encoding) -> None:
    """Tell a user whose own decoder has most of its codes on the boundary of a ball."""
    ball = structure(scheme.codebook).has_only("radius")
    given = not (is_built_in(scheme.decoder) or is_linear(scheme) or training_hashes(scheme))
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
    scheme = problem.scheme
    if scheme.codebook.sizes is None:
        codes = with_derivative(problem, solution) if is_traced(problem) else solution.codes
        if scheme.prior is not None and is_traced(problem):
            # The code moves too, and at the minimum the error gains what the penalty loses.
            prior = jax.lax.stop_gradient(scheme.prior)
            penalty = (prior.noise * prior.surprise(codes)).astype(errors.dtype)
            errors -= penalty - jax.lax.stop_gradient(penalty)
        return Encoding(errors, solution.status, solution.steps, None, codes)
    return Encoding(errors, solution.status, solution.steps, solution.codes, scheme.codebook)


@public
def risk(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    weights: Float[ArrayLike, " rows"] | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
    solver: Solver | None = None,
) -> Float[Array, ""]:
    """The mean error of `encode`.

    Its gradient holds the codes fixed, which by the envelope theorem is the gradient of the
    minimum. So `jax.grad` of it trains a decoder. A row that is not finite makes the risk NaN,
    unless its weight is 0, and adds no gradient.

    Args:
        scheme, data, mask, operator, solver: as for `encode`.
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
    problem = Problem.of(scheme, data, mask, operator)
    if not isinstance(own_count(problem.rows), int | None):
        raise ValueError("risk needs a known number of rows; export the errors of encode instead")
    # A stream's length is only known after its pass.
    shares = None if own_count(problem.rows) is None else shares_of(weights, problem.rows)
    errors = errors_of(problem, solver)
    return mean_error(errors, shares_of(weights, errors) if shares is None else shares)


def errors_of(problem: Problem, solver: Solver | None) -> Float[Array, " rows"]:
    """The error of every row, in whichever process it is."""
    _, errors = run_solver(error_chunk, problem, solver, None)
    return errors if is_traced(errors) else all_entries(errors, problem.rows)  # type: ignore[return-value]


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
    chunk_kernel: Callable[..., Chunk],
    problem: Problem,
    solver: Solver | None,
    init: ArrayLike | None,
) -> tuple[Any, Float[Array, " rows"]]:
    """The solution, if the kernel keeps it, and the errors of the rows as they were given."""
    scheme, rows, mask = problem
    if parts_of(scheme):
        return _run_parts(chunk_kernel, problem, solver, init)
    usual = solver is None and init is None and chunk_kernel in (encode_chunk, error_chunk)
    if usual and is_nonnegative_poisson(problem):
        return by_nonzero_counts(problem, lambda own: run_solver(encode_chunk, own, None, None))
    spec = BatchSpec(working_type(rows), init is not None, mask is not None)
    init, init_type = (None, None) if init is None else _checked_init(problem, init)
    if is_reducible(problem):
        starts = None if init is None else np.asarray(init)
        return by_reduction(
            problem,
            lambda own, which: run_solver(chunk_kernel, own, solver, entries(starts, which)),
        )
    solver = solver_for(scheme, solver, spec.dtype)
    expect_job(scheme, rows, mask)
    types = spec.dtype, init_type or spec.dtype, spec.dtype
    shared = share(scheme, solver, spec)
    width = solver.numbers_per_row(scheme)
    # With a mask or an `init`, a solver's first method may call LAPACK too.
    threads = mask is None and init is None and is_own(type(solver)) and is_all_built_in(scheme)

    def run(rows: Rows, init: Rows | None, mask: Rows | None) -> tuple[Any, Array]:
        solution, errors, blurred = map_rows(
            chunk_kernel, shared, [rows, init, mask], types, width, threads=threads
        )
        if is_traced(errors) or not is_array(rows) or not errors.is_fully_addressable:
            return solution, errors
        warn_of_underflow(
            rows, cast(Any, errors) if is_on_accelerator(rows) else np.asarray(errors)
        )
        if not is_narrowed(rows) or not np.asarray(blurred).any():
            return solution, errors

        def again(part: Problem, which: np.ndarray) -> Encoding:
            own = share(part.scheme, solver, spec)
            arrays = [part.rows, entries(repeated(init, len(rows)), which), part.mask]
            return encoding_from(part, *map_rows(encode_chunk, own, arrays, types, width)[:2])

        return remeasure(Problem(scheme, rows, mask), solution, errors, np.asarray(blurred), again)

    return map_blocks(run, shared, rows, [init, mask])


def _run_parts(
    chunk_kernel: Callable[..., Chunk],
    problem: Problem,
    solver: Solver | None,
    init: ArrayLike | None,
) -> tuple[Any, Float[Array, " rows"]]:
    """`run_solver` for a union. A part that the user's solver does not suit gets its default."""
    if init is not None:
        raise ValueError("a union of schemes takes no init; pass scheme.decoder.parts[-1]")
    dtype = working_type(problem.rows)
    solver_for(problem.scheme, solver, dtype)
    keeping = encode_chunk if chunk_kernel is error_chunk else chunk_kernel

    def solve(part: Problem) -> tuple[Any, Float[Array, " rows"]]:
        searched = least_squares_form(first_searched(part.scheme), dtype)
        suits = solver is not None and not is_centres(part.scheme) and applies(solver, searched)
        return run_solver(keeping, part, solver if suits else None, None)

    return by_parts(problem, solve)


def solver_for(scheme: Scheme, solver: Solver | None, dtype: DTypeLike) -> Solver:
    """The user's solver or the default, for the problem as it will be given to that."""
    return chosen(least_squares_form(first_searched(scheme), dtype), solver)


def rehearse_encoding(scheme: Scheme, data: TrainingSet) -> None:
    """Compile what `encode` needs for these rows and a scheme like this one, for `rehearsing`."""
    if storage(data.rows).axes or not is_all_built_in(scheme) or scheme.loss is not None:
        return
    scheme = unannotated(scheme)
    solver = chosen(scheme, None)
    expect_job(scheme, data.rows, data.mask)
    with_checked_encoder(scheme)  # In a dry run, the check fails.
    scheme = with_trusted_encoder(scheme)
    spec = BatchSpec(data.dtype, False, data.mask is not None)
    _, size = next(chunks(len(data.rows), chunk_rows(solver.numbers_per_row(scheme))))
    zeros: Any = np.zeros((size, data.width), data.dtype)
    shared = share(scheme, solver, spec)
    encode_chunk(shared, cast(Array, np.int32(0)), zeros, None, zeros if spec.has_mask else None)


def _checked_init(problem: Problem, init: ArrayLike) -> tuple[Rows, DTypeLike | None]:
    """The codes to start from, and their type if they are indices. Integers may be codes too."""
    codebook = problem.scheme.codebook
    count = own_count(problem.rows)
    codes = as_array(init, "init")
    are_vectors = codes.shape[1:] == (codebook.dim,)
    named = codebook.sizes and is_integer(codes) and not are_vectors
    alike = 1 < len(codebook.sizes or ()) == codebook.dim and not structure(codebook).whole
    if are_vectors and is_integer(codes) and alike:
        warn("init could be codes or indices here, and is read as codes; pass codes as floats")
    starts = as_indices(codebook, codes, "init") if named else codes
    if starts.ndim != 2 or not (named or are_vectors) or count not in (None, codes.shape[0]):
        raise ValueError(f"init must have shape {(count, codebook.dim)}, not {codes.shape}")
    return starts, np.int32 if named else None
