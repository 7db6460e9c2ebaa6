"""`encode` and `risk`: everything about encoding that does not depend on the solver."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxcode._core import (
    Mask,
    cast_floats,
    choose,
    entries,
    epsilon,
    is_traced,
    kernel,
    public,
    static_kernel,
)
from jaxcode._encoding.float64_rows import mend
from jaxcode._encoding.implicit_derivative import with_derivative
from jaxcode._encoding.operators import Operator
from jaxcode._encoding.problem import Problem, finite_rows, observed, relative, squared_error
from jaxcode._encoding.result import Encoding
from jaxcode._rows import (
    Rows,
    Source,
    Stream,
    all_entries,
    as_array,
    map_blocks,
    map_rows,
    own_count,
    repeated,
    shares_of,
    working_type,
)
from jaxcode._rows.precision import is_narrowed, warn_of_underflow
from jaxcode._scheme import Scheme
from jaxcode.solvers._default import chosen
from jaxcode.solvers._solver import Rough, Solution, Solver
from jaxcode.solvers._status import Status

# The cast moves a row by under eps |z| / 2, so an error above this many squares of eps |z| is true
# to 1%.
_SHARP = 1e4


class _Chunk(NamedTuple):
    solution: Solution
    errors: Float[Array, " rows"]
    blurred: Bool[Array, " rows"]  # Whether a cast to the working type could have spoilt the error.


@public
def encode(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    solver: Solver | None = None,
    init: Float[ArrayLike, "rows k"] | None = None,
    mask: ArrayLike | None = None,
    operator: Operator | None = None,
) -> Encoding:
    """For each row z, search the codebook for the code h with the least |z - f(h)|^2.

    Each row's result is its own: one that is not finite gets its own status and the error NaN.
    The errors have the envelope gradient in the decoder and the data, as for `risk`. Continuous
    codes are differentiated by the implicit function theorem. Each solver names its own algorithm.

    Args:
        scheme: the codebook and the decoder.
        data: one row per entry of the first axis; or an iterable of such batches.
        solver: one of `jaxcode.solvers`; by default, `solvers.default(scheme)`.
        init: a code per row to start from, in place of the nearest of the scheme's starts.
        mask: true where an entry was observed, or a nonnegative weight for its squared residual.
            It has the data's shape, or broadcasts to it. Unobserved entries never matter.
        operator: a matrix (d, m), or a function of one row. `data` are then the measurements
            `f(h) @ operator` or `operator(f(h))`.

    Returns:
        An `Encoding`, with `codes` of shape (rows, k), and `errors`, `status` and `steps` of shape
        (rows,). For a finite codebook, its `indices` name the members.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Box(1), jc.decoders.Linear([[1.0]]))
    >>> encoding = jc.encode(scheme, [[0.5], [5.0]])
    >>> encoding.codes.round(3).tolist(), encoding.errors.round(3).tolist()
    ([[0.5], [1.0]], [0.0, 16.0])
    """
    problem = Problem.of(scheme, data, mask, operator)
    return _encoding(problem, *_run(_encode_chunk, problem, solver, init))


def _encoding(problem: Problem, solution: Solution, errors: Float[Array, " rows"]) -> Encoding:
    scheme = problem.scheme
    if scheme.codebook._choices is None:
        codes = with_derivative(problem, solution) if is_traced(problem) else solution.codes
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
    # A stream's length is only known after its pass.
    shares = None if isinstance(problem.rows, Stream) else shares_of(weights, problem.rows)
    errors = errors_of(problem, solver)
    return mean_error(errors, shares_of(weights, errors) if shares is None else shares)


def errors_of(problem: Problem, solver: Solver | None) -> Float[Array, " rows"]:
    """The error of every row, in whichever process it is."""
    _, errors = _run(_error_chunk, problem, solver, None)
    return errors if is_traced(errors) else all_entries(errors, problem.rows)  # type: ignore[return-value]


def mean_error(errors: Float[Array | np.ndarray, " rows"], shares: Any) -> Float[Array, ""]:
    """The weighted mean, in which a row with no share counts for nothing even if it is NaN."""
    if not is_traced((errors, shares)):
        total = np.sum(shares * np.where(shares == 0, 0, np.asarray(errors)))
        return jax.device_put(total.astype(errors.dtype))
    # Equal shares are one number, which keeps a constant per row out of the program.
    equal = isinstance(shares, np.ndarray) and shares.strides == (0,)
    shares = jnp.asarray(shares[0] if equal else shares, errors.dtype)
    return jnp.sum(shares * jnp.where((shares == 0) & ~jnp.isfinite(errors), 0, errors))


def _run(chunk_kernel: Any, problem: Problem, solver: Solver | None, init: Any) -> Any:
    """The solution, if the kernel keeps it, and the errors of the rows as they were given."""
    (scheme, rows, mask), dim = problem, problem.scheme.codebook.dim
    solver = chosen(scheme, solver)
    if init is not None:
        init = as_array(init, "init")
        count = own_count(rows)
        if init.shape[1:] != (dim,) or count not in (None, len(init)):
            raise ValueError(f"init must have shape {(count, dim)}, not {init.shape}")
    dtype, solver = working_type(rows), solver if mask is None else solver._for_masks()
    shared = scheme, solver, _prepare(scheme, solver, dtype, init is not None)
    width = solver._width(scheme)

    def run(rows: Rows, init: Any, mask: Any) -> Any:
        solution, errors, blurred = map_rows(chunk_kernel, shared, [rows, init, mask], dtype, width)
        if is_traced(errors) or isinstance(rows, Source) or not errors.is_fully_addressable:
            return solution, errors
        warn_of_underflow(rows, jax.device_get(errors))
        if not is_narrowed(rows) or not (blurred := jax.device_get(blurred)).any():
            return solution, errors

        def again(part: Problem, which: np.ndarray) -> Encoding:
            own = part.scheme, solver, _prepare(part.scheme, solver, dtype, init is not None)
            arrays = [part.rows, entries(repeated(init, len(rows)), which), part.mask]
            return _encoding(part, *map_rows(_encode_chunk, own, arrays, dtype, width)[:2])

        return mend(Problem(scheme, rows, mask), solution, errors, blurred, again)

    if isinstance(rows, Stream):
        return map_blocks(run, shared, rows, [init, mask])
    return run(rows, init, mask)


@static_kernel("dtype", "warm")
def _prepare(scheme: Scheme, solver: Solver, dtype: Any, warm: bool) -> Any:
    # Without the barrier, XLA folds a scheme that the caller's jit closed over, very slowly.
    fixed = lax.stop_gradient(cast_floats((scheme, solver), dtype))
    scheme, solver = lax.optimization_barrier(fixed)
    return solver._prepare(scheme, dtype, warm)


def _encode_chunk(*arguments: Any) -> _Chunk:
    first = _solve_chunk(*arguments, None)
    (scheme, solver, _), *_ = arguments
    if scheme.codebook._choices is not None or isinstance(solver, Rough):
        return first
    if is_traced(first) or np.any(jax.device_get(first.solution.status) == Status.MAX_STEPS):
        return _solve_chunk(*arguments, first.solution)
    return first


@kernel
def _solve_chunk(
    shared: tuple[Scheme, Solver, Any],
    count: Array,
    rows: Float[Array, "rows d"],
    init: Float[Array, "rows k"] | None,
    mask: Mask,
    found: Solution | None,
) -> _Chunk:
    """Solve a chunk, or finish what was `found`, and compute its errors afresh."""
    scheme, solver = cast_floats(shared[:2], rows.dtype)
    fixed, solver, prepared = lax.stop_gradient((scheme, solver, shared[2]))
    codebook, origin = fixed.codebook, fixed._origin(rows.dtype)

    fault = jnp.zeros(len(rows), jnp.int32)
    if init is not None:
        fault = jnp.where(finite_rows(init), fault, int(Status.NONFINITE_INIT))
        init = codebook._project(choose(fault == 0, lax.stop_gradient(init), origin[None]))
    rows, mask, usable = observed(rows, mask)
    fault = jnp.where(usable, fault, int(Status.NONFINITE_ROW))
    wanted = (fault == 0) & (jnp.arange(len(rows)) < count)

    plain, weights = lax.stop_gradient((rows, relative(mask)))
    if found is None:
        codes, status, steps = solver._solve(fixed, prepared, plain, init, wanted, weights)
    else:
        unfinished = wanted & (found.status == int(Status.MAX_STEPS))
        found = lax.stop_gradient(found)
        codes, status, steps = solver._finish(
            fixed, prepared, plain, init, unfinished, weights, found
        )
    if codebook._choices is None:
        codes = checkpoint_name(choose(wanted, codes, origin[None]), "solution")
        # A row with no code borrows one that works, so that its gradient is 0 and not 0 * NaN.
        decoded = jax.vmap(scheme._row)(choose(wanted, codes, codes[jnp.argmax(wanted)][None]))
    else:
        indices = codes if jnp.issubdtype(codes.dtype, jnp.integer) else codebook._locate(codes)
        indices = checkpoint_name(
            choose(wanted, indices, codebook._locate(origin)[None]), "solution"
        )
        decoded = jax.vmap(lambda named: scheme._member(named, rows.dtype))(indices)
        codes = indices[:, 0] if indices.shape[1] == 1 else indices

    errors = squared_error(jnp.where(wanted[:, None], rows - decoded, 0), mask)
    status = jnp.where(jnp.isfinite(errors), status, int(Status.NONFINITE_ERROR))
    solution = Solution(codes, jnp.where(wanted, status, fault), jnp.where(wanted, steps, 0))
    blurred = errors < _SHARP * squared_error(epsilon(rows) * plain, mask)
    # Padding is all zeros, which is no fault, so that `jax_debug_nans` sees only real ones.
    return _Chunk(solution, jnp.where(fault == 0, errors, jnp.nan), blurred & wanted)


def _error_chunk(*arguments: Any) -> Any:
    """The errors alone, so that `risk` keeps no codes and shares `encode`'s compilations."""
    return None, *_encode_chunk(*arguments)[1:]
