"""The contract of a solver, tested on one scheme's rows, whole and with gaps."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._core import kernel, squared_error
from jaxcode._encoding import decode_kept, encode, prepare
from jaxcode._scheme import Scheme
from jaxcode.extend._contract import (
    ROUNDING,
    naming_failures,
    require,
    require_instance,
    trial,
)
from jaxcode.sets._codes import as_vectors, compact
from jaxcode.solvers import Solver
from jaxcode.solvers._default import chosen
from jaxcode.solvers._solver import Batch, malformed

_IMPROVABLE = 0.02  # A row that a polish improves by more than this share had not converged.
_UNLUCKY = 0.05  # Rounding may tip this share of the rows of a nonconvex problem into other basins.


@naming_failures
def check_solver(
    solver: Solver, scheme: Scheme, data: Float[ArrayLike, "rows ..."] | None = None
) -> None:
    """Test a solver's codes and its claims of convergence, with and without a mask.

    Codes must be members, must not depend on other rows, and must be no worse than `init`. A row
    that is called converged must not gain over 2% from the default solver, begun at its code.

    Args:
        solver: an instance of a subclass of `solvers.Solver`.
        scheme: one to which it applies.
        data: a few finite rows; by default, noisy outputs of the scheme.

    Raises:
        AssertionError: names the first promise that is broken.

    >>> import jaxcode as jc
    >>> centres = jc.Scheme(jc.sets.Basis(2), jc.decoders.Linear(np.eye(2)))
    >>> check_solver(jc.solvers.Exhaustive(), centres)
    """
    require_instance(solver, Solver)
    holds = functools.partial(require, owner=solver)
    scheme, rows = trial(scheme, data)
    codebook = scheme.codebook
    chosen(scheme, solver)
    rounding = ROUNDING**2 * np.sum(rows**2, 1)
    weights = np.random.default_rng(0).choice(np.array([0, 0.5, 1, 2], np.float32), rows.shape)

    def mostly_under(errors: ArrayLike, limits: ArrayLike) -> bool:
        above = np.asarray(errors) > (1 + _IMPROVABLE) * np.asarray(limits) + rounding
        return bool(above.mean() <= _UNLUCKY)

    # `encode` would mend codes that are not members, and pad the rows, so it is bypassed here.
    batch = Batch(jnp.asarray(rows), jnp.ones(len(rows), bool))
    prepared = prepare(scheme, solver, batch.spec)
    solve = functools.partial(kernel(type(solver).solve), solver, scheme, prepared)
    raw = solve(batch)
    complaint = malformed(raw, len(rows))
    holds(complaint is None, breach=str(complaint))
    members = codebook.contains(as_vectors(codebook, raw.codes, rows.dtype))
    holds(members, breach="its codes must be members of the codebook")
    for mask, case in ((None, ""), (weights, ", with a mask")):
        found = encode(scheme, rows, solver=solver, mask=mask)
        holds(np.isfinite(found.errors), breach=f"its codes must be finite{case}")
        polished = encode(scheme, rows, init=found.codes, mask=mask)
        is_true = mostly_under(found.errors * found.converged, polished.errors)
        holds(is_true, breach=f"rows that it calls converged can be improved{case}")
    # The first half of the rows get new company.
    kept = np.arange(len(rows))[:, None] < len(rows) // 2
    mixed = solve(batch._replace(rows=jnp.where(kept, rows, 100 * rows + 1)))
    codes = (compact(codebook, own.codes) for own in (raw, mixed))
    outputs = (decode_kept(scheme, own, rows.dtype).reshape(rows.shape) for own in codes)
    before, after = (kept[:, 0] * squared_error(own - rows) for own in outputs)
    is_own_result = mostly_under(before, after) and mostly_under(after, before)
    holds(is_own_result, breach="a row's result must not depend on the other rows")
    again = encode(scheme, rows, solver=solver, init=polished.codes, mask=weights)
    holds(
        mostly_under(again.errors, polished.errors), breach="its codes must be no worse than `init`"
    )
