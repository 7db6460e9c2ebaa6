"""Codes that depend on their own row alone, to the last bit.

A batch's unfinished rows are regrouped as the others finish, and XLA rounds each shape in its own
way. Here every row is a batch of one, in the body of one loop.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import Mask, choose, on_cpu, static_kernel
from jaxcode._encoding.chunk import Chunk, Shared, encode_chunk, solve_chunk
from jaxcode._encoding.encode import encoding_from, run_solver
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.result import Encoding
from jaxcode.solvers._solver import Solution
from jaxcode.solvers._status import Status


def encode_one_by_one(problem: Problem) -> Encoding:
    """`encode` with the default solver, for one array of rows."""
    # Rows that are cast on the way in may be encoded again, and the whole batch decides that.
    scheme, rows = problem.centred()
    rows = rows.holding(rows.read(slice(None)).reshape(rows.values.shape))
    chunk_kernel = functools.partial(encode_chunk, solve=_solve_each)
    # An accelerator would wait for the host at every step of every row.
    with on_cpu(scheme, rows.mask) as (scheme, mask):
        problem = Problem(scheme, rows.carrying(mask=mask))
        return encoding_from(problem, *run_solver(chunk_kernel, problem, None))


@static_kernel("finishes")
def _solve_each(
    shared: Shared,
    count: Int[Array, ""],
    rows: Float[Array, "rows d"],
    init: None,
    mask: Mask,
    context: None,
    found: Solution | None,
    finishes: bool = False,
) -> Chunk:
    def solve(entry: tuple[Array, ...]) -> Chunk:
        wanted, *arrays = entry
        chunk = solve_chunk(shared, wanted, *jax.tree.map(lambda x: x[None], arrays), finishes)
        return jax.tree.map(lambda x: x[0], chunk)

    wanted = (jnp.arange(len(rows)) < count).astype(jnp.int32)
    chunk = lax.map(solve, (wanted, rows, init, mask, context, found))
    if found is None:
        return chunk
    # Whether a chunk is finished depends on all its rows, so the others keep every bit.
    unfinished = found.status == int(Status.MAX_STEPS)
    return chunk._replace(solution=choose(unfinished, chunk.solution, found))
