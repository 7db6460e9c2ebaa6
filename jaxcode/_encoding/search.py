"""The loop that local searches share: starts, restarts, the step cap and non-finite values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcode._arguments import whole
from jaxcode._encoding.pool import on_busy_slots, run_pool
from jaxcode._encoding.result import Status, status_of
from jaxcode._encoding.solver import Iterative, Solution
from jaxcode._encoding.starts import corrected, linear_inverse, nearest_starts
from jaxcode._nearest import Table, tabulate
from jaxcode._numerics import Mask, Scalar, choose, entries, epsilon, masked
from jaxcode._pytree import static
from jaxcode._rows import on_cpu
from jaxcode._scheme import Scheme
from jaxcode.sets import Set

_PROBES = 16  # Starts decoded to learn the decoder's scale and curvature.


class Point(NamedTuple):
    """A member of the codebook, with its error and gradient in the search's own unit."""

    code: Float[Array, " k"]
    error: Float[Array, ""]
    gradient: Float[Array, " k"]


class _Prepared(NamedTuple):
    starts: Float[Array, "starts k"]
    table: Table | None  # The decoded starts, unless every search begins at `init`.
    inverse: Float[Array, "d k"] | None  # A linear map from changes of row to changes of code.
    unit: Float[Array, ""]  # Residuals are measured in it, so that no product overflows.
    method: Any


class _Slot(NamedTuple):
    trial: Float[Array, " k"]  # The code to evaluate next.
    point: Point  # The best of this search.
    memory: Any
    first_error: Float[Array, ""]
    step: Int[Array, ""]
    search: Int[Array, ""]
    best: Solution  # The best of the row's finished searches, with the steps of all.
    best_error: Float[Array, ""]


class LocalSearch(Iterative):
    """A descent from the nearest start. A subclass supplies the step; each costs one gradient."""

    max_steps: int = 500
    tolerance: Scalar = 3e-4
    restarts: int = static(default=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(restarts=whole("restarts", self.restarts, 0))

    def _width(self, scheme: Scheme) -> int:
        # Only the pool holds much per row, and it idles at the end of every chunk.
        return max(scheme._width, scheme.codebook.dim) // 4

    def _study(self, scheme: Scheme, codes: Float[Array, "probes k"], unit: Array) -> Any:
        """What the method wants to know of the decoder, from a few typical codes."""
        return None

    def _begin(self, study: Any, code: Float[Array, " k"]) -> Any:
        """The method's memory at the start of a search."""
        raise NotImplementedError

    def _step(
        self, codebook: Set, memory: Any, point: Point, trial: Point, step: Array, slack: Array
    ) -> tuple[Any, Float[Array, " k"], Bool[Array, ""]]:
        """Learn from `trial`; return the memory, the next code to try, and whether to stop.

        `point` was the best before `trial`, which replaces it if its error is lower. A trial that
        failed has an infinite error. At step 0 both are the start. A gain of `slack` is negligible.
        """
        raise NotImplementedError

    def _prepare(self, scheme: Scheme, dtype: Any, warm: bool) -> _Prepared:
        starts = scheme._start_codes(dtype, max(_PROBES, self.restarts + 1))
        probes = starts[:: len(starts) // _PROBES][:_PROBES]
        unit = tabulate(jax.vmap(scheme._row)(probes)).unit
        table = None if warm and not self.restarts else tabulate(jax.vmap(scheme._row)(starts))
        worthwhile = not warm and len(starts) > 4 * scheme.codebook.dim
        inverse = linear_inverse(starts, table) if table is not None and worthwhile else None
        return _Prepared(starts, table, inverse, unit, self._study(scheme, probes, unit))

    def _solve(
        self,
        scheme: Scheme,
        prepared: _Prepared,
        rows: Float[Array, "rows d"],
        init: Float[Array, "rows k"] | None,
        wanted: Bool[Array, " rows"],
        mask: Mask = None,
    ) -> Solution:
        searches = self.restarts + 1
        table = prepared.table
        if table is not None:
            nearest = nearest_starts(table, rows, searches, mask)
            if init is None:
                init = prepared.starts[nearest[:, 0]]
                if prepared.inverse is not None:
                    init = corrected(
                        scheme, init, table.points[nearest[:, 0]], rows, prepared.inverse, mask
                    )
        assert init is not None
        # Rounding the decoder's output leaves about this much error in a row that fits exactly.
        noise = jnp.sum(masked(epsilon(rows) * rows / prepared.unit, mask) ** 2, 1)

        def begin(row: Array) -> _Slot:
            zero, infinity = jnp.int32(0), jnp.array(jnp.inf, rows.dtype)
            code = init[row]
            point, memory = Point(code, infinity, code), self._begin(prepared.method, code)
            best = Solution(code, jnp.int32(Status.NONFINITE_ERROR), zero)
            return _Slot(code, point, memory, infinity, zero, zero, best, infinity)

        def error(code: Array, row: Array) -> Array:
            residual = (scheme._row(code) - rows[row]) / prepared.unit
            return jnp.sum(masked(residual, entries(mask, row)) ** 2)

        def evaluate(row: Array, code: Array) -> Point:
            return Point(code, *jax.value_and_grad(error)(code, row))

        def advance(row: Array, slot: _Slot, trial: Point) -> tuple[_Slot, Array]:
            slot, ended, exact = self._take(scheme.codebook, slot, trial, noise[row])
            if searches == 1:
                return slot, ended
            following = slot.search + 1
            code = prepared.starts[nearest[row, jnp.minimum(following, self.restarts)]]
            memory = self._begin(prepared.method, code)
            again = slot._replace(trial=code, memory=memory, step=jnp.int32(0), search=following)
            return choose(ended, again, slot), ended & (exact | (following == searches))

        def step(row: Array, slots: _Slot, busy: Array) -> tuple[_Slot, Array]:
            trials = on_busy_slots(jax.vmap(evaluate), busy, (2, 8), row, slots.trial)
            return jax.vmap(advance)(row, slots, trials)

        slots = 256 if on_cpu() else 4096
        return run_pool(jax.vmap(begin), step, lambda slot: slot.best, wanted, slots)

    def _take(
        self, codebook: Set, slot: _Slot, trial: Point, noise: Array
    ) -> tuple[_Slot, Bool[Array, ""], Bool[Array, ""]]:
        """One step of one search: the new slot, whether it ended, and whether the fit is exact."""
        first = slot.step == 0
        finite = jnp.isfinite(trial.error) & jnp.isfinite(jnp.sum(trial.gradient))
        trial = choose(finite, trial, Point(trial.code, jnp.inf, slot.point.gradient))  # type: ignore[arg-type]
        before = choose(first, trial, slot.point)
        point = choose(trial.error < before.error, trial, before)
        first_error = jnp.where(first, trial.error, slot.first_error)

        # An error that is heading for 0 never stops falling in relative terms, hence the floor.
        floor = self.tolerance**2 * first_error + noise
        slack = (self.tolerance + epsilon(noise)) * point.error
        memory, code, settled = self._step(codebook, slot.memory, before, trial, slot.step, slack)
        failed = first & ~finite
        exact = ~failed & (point.error <= floor)
        ended = failed | exact | settled | (slot.step >= self.max_steps)

        found = Solution(point.code, status_of(exact | settled), slot.best.steps)
        improved = ended & (point.error < slot.best_error)
        best, best_error = choose(improved, (found, point.error), (slot.best, slot.best_error))
        best = best._replace(steps=best.steps + ~first)
        slot = _Slot(code, point, memory, first_error, slot.step + 1, slot.search, best, best_error)
        return slot, ended, exact


def backtrack(point: Point, trial: Point) -> Float[Array, ""]:
    """The factor by which to shorten a rejected step: where a parabola through it is least."""
    slope = point.gradient @ (trial.code - point.code)
    least = -slope / (2 * (trial.error - point.error - slope))
    return jnp.clip(jnp.nan_to_num(least, nan=0.5), 0.1, 0.5)
