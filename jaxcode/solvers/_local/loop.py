"""The loop that local searches share: starts, restarts, the step cap and non-finite values."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcode._arguments import whole
from jaxcode._core import (
    Scalar,
    branch,
    choose,
    entries,
    epsilon,
    profile,
    squared_error,
    static,
    steering,
    steers_fast,
)
from jaxcode._encoder import Encoder
from jaxcode._nearest import Table, tabulate, unit_of
from jaxcode._scheme import Scheme, activations, over_rows, start_codes
from jaxcode.decoders._decoder import has_layers
from jaxcode.sets import Set
from jaxcode.sets._codes import as_vectors
from jaxcode.sets._set import has_support, nearest_to_zero
from jaxcode.solvers._local.levenberg_marquardt import exact_constraints, levenberg_marquardt
from jaxcode.solvers._local.projected_newton import WIDEST_FOR_MATRICES
from jaxcode.solvers._local.proposals import is_current, proposed, some_starts
from jaxcode.solvers._local.search import Point, Search
from jaxcode.solvers._local.starts import corrected, linear_inverse, nearest_starts
from jaxcode.solvers._local.stationarity import stationary
from jaxcode.solvers._pool import on_busy_slots, run_pool
from jaxcode.solvers._solver import Batch, BatchSpec, Iterative, Solution, Solver, first_share
from jaxcode.solvers._status import Status, status_of

PROBES = 16  # Starts decoded to learn the decoder's scale and curvature.
_CHECKED = 20  # The row's own curvature may still promise this many tolerances.
_CLOSELY = 0.01  # A formula's, only this many: near a saddle, it promises little for a while.
_ESTIMATED = 2  # A descent only estimates how far above the minimum it stops: so many tolerances.
_FEW_CONSTANTS = 4  # For each output: as many as a curve's abscissae and coefficients might take.
_FAST_STEPS = 16  # The most that are taken at a precision that the user has lowered.
_MATRICES = 8  # About how many of k x k a step holds for each row.
_LONGER = 4  # A chunk may have this many times the usual rows.


class _Prepared(NamedTuple):
    starts: Float[Array, "starts k"]
    table: Table | None  # The decoded starts, unless every search begins at `init`.
    inverse: Float[Array, "d k"] | None  # A linear map from changes of row to changes of code.
    unit: Float[Array, ""]  # Residuals are measured in it, so that no product overflows.
    study: PyTree


class _Recalled(NamedTuple):
    """What takes the place of `_Prepared` for a scheme with an encoder."""

    current: Bool[Array, ""] | None  # Whether the encoder knows the decoder; None if that is sure.
    unit: Float[Array, ""]
    study: PyTree


class _Slot(NamedTuple):
    trial: Float[Array, " k"]  # The code to evaluate next.
    point: Point  # The best of this search.
    memory: PyTree
    first_error: Float[Array, ""]
    step: Int[Array, ""]
    search: Int[Array, ""]
    best: Solution  # The best of the row's finished searches, with the steps of all.
    best_error: Float[Array, ""]


class LocalSearch(Iterative):
    """A descent from the nearest start. A subclass supplies `start` and `step`, for one row.

    Each step costs one gradient. The descent never decides that a row has converged. Its end is
    tested in the row's own curvature, and Levenberg-Marquardt steps go on from wherever that
    promises more.

    Attributes:
        max_steps: the most steps in one search.
        tolerance: the share of the error that makes a `Search`'s slack. A row has converged once
            its own Gauss-Newton model promises less than twenty times this share.
        restarts: how many further searches to run from other starts, keeping the best.
    """

    max_steps: int = 500
    tolerance: Scalar = 3e-4
    restarts: int = static(default=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(restarts=whole("restarts", self.restarts, 0))

    def numbers_per_row(self, scheme: Scheme) -> int:
        # The pool idles at the end of every chunk, so chunks are longer where there is room.
        roomy = _LONGER**2 * profile().chunk_numbers <= profile().held_numbers
        return max(scheme.width, scheme.codebook.dim) // (_LONGER if roomy else 1)

    def study(
        self, scheme: Scheme, codes: Float[Array, "probes k"], unit: Float[Array, ""]
    ) -> PyTree:
        """What all searches should know of the decoder, from a few typical codes; by default, None.

        Residuals are divided by `unit` before they are squared.
        """
        return None

    @abstractmethod
    def start(self, study: PyTree, code: Float[Array, " k"]) -> PyTree:
        """The method's memory at the start of a search from this code."""

    @abstractmethod
    def step(
        self, codebook: Set, memory: PyTree, search: Search
    ) -> tuple[PyTree, Float[Array, " k"], Bool[Array, ""]]:
        """Learn from the trial. Return the memory, the next member to try, and whether to stop."""

    def _stopping_slack(self) -> Scalar:
        return _ESTIMATED * self.tolerance

    def _recall(self, scheme: Scheme, encoder: Encoder) -> PyTree:
        """`study`, from what `jaxcode.prepare` kept if that will do."""
        return self.study(scheme, some_starts(scheme, PROBES), encoder.unit)

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> _Prepared | _Recalled:
        encoder = scheme.encoder
        if encoder is None or spec.has_mask or self.restarts:
            return self._survey(scheme, spec)
        current = is_current(scheme)
        unit, study = branch(
            current,
            lambda: (encoder.unit, self._recall(scheme, encoder)),
            lambda: self._survey(scheme, spec._replace(has_init=True))[-2:],
        )
        return _Recalled(None if current is True else jnp.asarray(current), unit, study)

    def _survey(self, scheme: Scheme, spec: BatchSpec) -> _Prepared:
        starts = start_codes(scheme, spec.dtype, max(PROBES, self.restarts + 1))
        probes = starts[:: len(starts) // PROBES][:PROBES]
        unit = unit_of(over_rows(scheme, scheme.row, probes))
        table = (
            None
            if spec.has_init and not self.restarts
            else tabulate(over_rows(scheme, scheme.row, starts))
        )
        worthwhile = not spec.has_init and len(starts) > 4 * scheme.codebook.dim
        inverse = linear_inverse(starts, table) if table is not None and worthwhile else None
        return _Prepared(starts, table, inverse, unit, self.study(scheme, probes, unit))

    def solve(self, scheme: Scheme, prepared: _Prepared | _Recalled, batch: Batch) -> Solution:
        found = self._solve_unchecked(scheme, prepared, batch)
        codebook = scheme.codebook
        ran = batch.wanted & (found.status <= int(Status.MAX_STEPS))
        if codebook.sizes is not None:
            return found
        passed = jnp.zeros_like(ran)
        testable = codebook.convex and has_support(codebook) and codebook.dim <= WIDEST_FOR_MATRICES
        if testable and not _is_formula(scheme):
            share = _CHECKED * self.tolerance
            passed = stationary(scheme, batch.rows, batch.mask, found.codes, ran, share)
        return found._replace(status=jnp.where(ran, status_of(passed), found.status))

    def finish(
        self, scheme: Scheme, prepared: _Prepared | _Recalled, batch: Batch, found: Solution
    ) -> Solution:
        starts = found.codes[:, None]
        share = _CHECKED * self.tolerance
        budgets = self.max_steps - jnp.minimum(found.steps, first_share(self.max_steps))[:, None]
        isotropic = np.zeros(1, bool)
        if _is_formula(scheme):
            # Its curvature varies too much for an average, which may have led the descent into
            # another basin. It is cheap, so each start is searched again with both dampings.
            again = jnp.repeat(self._starts(scheme, prepared, batch), 2, 1)
            starts = jnp.concatenate([starts, again], 1)
            share = _CLOSELY * self.tolerance
            afresh = jnp.full(again.shape[:2], self.max_steps, budgets.dtype)
            budgets = jnp.concatenate([budgets, afresh], 1)
            isotropic = np.arange(starts.shape[1]) % 2 == 1
        budgets = jnp.where(batch.wanted[:, None], budgets, 0)
        ends, distances = levenberg_marquardt(
            scheme, batch, starts, jnp.asarray(isotropic), budgets, share
        )
        ends = ends._replace(steps=ends.steps.at[:, 0].add(found.steps))
        # Of searches that end alike, one that converged speaks for the row.
        distances *= jnp.where(ends.status == int(Status.CONVERGED), 1, 1 + share)
        distances = jnp.where((budgets > 0) & jnp.isfinite(distances), distances, jnp.inf)
        best = jnp.arange(len(starts)), jnp.argmin(distances, 1)
        return choose(jnp.isfinite(distances[best]), jax.tree.map(lambda x: x[best], ends), found)

    def _starts(
        self, scheme: Scheme, prepared: _Prepared | _Recalled, batch: Batch
    ) -> Float[Array, "rows searches k"]:
        """Where each of a row's searches begins."""
        rows, _, init, mask = batch
        init = None if init is None else as_vectors(scheme.codebook, init, rows.dtype)
        if isinstance(prepared, _Recalled):
            if init is not None:
                return init[:, None]
            return branch(
                True if prepared.current is None else prepared.current,
                lambda: proposed(scheme, rows)[:, None],
                lambda: self._starts(scheme, self._survey(scheme, batch.spec), batch),
            )
        table = prepared.table
        if table is None:
            assert init is not None
            return init[:, None]
        nearest = nearest_starts(table, rows, self.restarts + 1, mask)
        starts = prepared.starts[nearest]
        if init is None and prepared.inverse is not None:
            decoded = table.points[nearest[:, 0]]
            init = corrected(scheme, starts[:, 0], decoded, rows, prepared.inverse, mask)
        return starts if init is None else starts.at[:, 0].set(init)

    def _solve_unchecked(
        self, scheme: Scheme, prepared: _Prepared | _Recalled, batch: Batch
    ) -> Solution:
        starts = self._starts(scheme, prepared, batch)
        most = first_share(self.max_steps)
        if self.restarts or not steers_fast():
            return self._descend(scheme, prepared, batch, starts, most)
        # Fast products only find a better start. The descent from it decides everything.
        few = jnp.minimum(most // 2, _FAST_STEPS)
        early = self._descend(scheme, prepared, batch, starts, few, steering)
        before, after = (
            over_rows(scheme, scheme.error, codes, batch.rows, batch.mask)
            for codes in (starts[:, 0], early.codes)
        )
        starts = choose(after < before, early.codes[:, None], starts)
        found = self._descend(scheme, prepared, batch, starts, most - few)
        return found._replace(steps=early.steps + found.steps)

    def _descend(
        self,
        scheme: Scheme,
        prepared: _Prepared | _Recalled,
        batch: Batch,
        starts: Float[Array, "rows searches k"],
        most: Int[Array, ""],
        products: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> Solution:
        """At most so many steps from each start, with the decoder in the context `products`."""
        rows, wanted, _, mask = batch
        searches = self.restarts + 1
        k = scheme.codebook.dim
        held = activations(scheme) + _MATRICES * min(k, WIDEST_FOR_MATRICES) * k
        size = profile().fitting(held, profile().search_rows)
        fractions = (2, 8) if min(size, len(rows)) * held >= profile().branch_numbers else ()
        # Rounding the decoder's output leaves about this much error in a row that fits exactly.
        noise = squared_error(epsilon(rows) * rows / prepared.unit, mask)

        def begin(row: Array) -> _Slot:
            zero = jnp.int32(0)
            infinity = jnp.array(jnp.inf, rows.dtype)
            code = starts[row, 0]
            point = Point(code, infinity, code)
            memory = self.start(prepared.study, code)
            best = Solution(code, jnp.int32(Status.NONFINITE_ERROR), zero)
            return _Slot(code, point, memory, infinity, zero, zero, best, infinity)

        def error(code: Array, row: Array) -> Array:
            return squared_error((scheme.row(code) - rows[row]) / prepared.unit, entries(mask, row))

        def evaluate(row: Array, code: Array) -> Point:
            with products():
                return Point(code, *jax.value_and_grad(error)(code, row))

        def advance(row: Array, slot: _Slot, trial: Point) -> tuple[_Slot, Array]:
            slot, ended, exact = self._take(scheme.codebook, slot, trial, noise[row], most)
            if searches == 1:
                return slot, ended
            following = slot.search + 1
            code = starts[row, jnp.minimum(following, self.restarts)]
            memory = self.start(prepared.study, code)
            again = slot._replace(trial=code, memory=memory, step=jnp.int32(0), search=following)
            return choose(ended, again, slot), ended & (exact | (following == searches))

        def step(row: Array, slots: _Slot, busy: Array) -> tuple[_Slot, Array]:
            trials = on_busy_slots(jax.vmap(evaluate), busy, fractions, row, slots.trial)
            return jax.vmap(advance)(row, slots, trials)

        steps = profile().steps_per_test
        return run_pool(jax.vmap(begin), step, lambda slot: slot.best, wanted, size, steps)

    def _take(
        self, codebook: Set, slot: _Slot, trial: Point, noise: Array, most: Array
    ) -> tuple[_Slot, Bool[Array, ""], Bool[Array, ""]]:
        """One step of one search: the new slot, whether it ended, and whether the fit is exact."""
        first = slot.step == 0
        finite = jnp.isfinite(trial.error) & jnp.isfinite(jnp.sum(trial.gradient))
        trial = choose(finite, trial, Point(trial.code, jnp.inf, slot.point.gradient))  # type: ignore[arg-type]
        before = choose(first, trial, slot.point)
        point = choose(trial.error < before.error, trial, before)
        first_error = jnp.where(first, trial.error, slot.first_error)

        slack = (self.tolerance + epsilon(noise)) * point.error
        search = Search(before, trial, slot.step, slack)
        memory, code, settled = self.step(codebook, slot.memory, search)
        failed = first & ~finite
        settled |= point.error <= noise
        ended = failed | settled | (slot.step >= most)
        exact = ~failed & (point.error <= self.tolerance**2 * first_error + noise)

        found = Solution(point.code, status_of(settled), slot.best.steps)
        improved = ended & (point.error < slot.best_error)
        best, best_error = choose(improved, (found, point.error), (slot.best, slot.best_error))
        best = best._replace(steps=best.steps + ~first)
        slot = _Slot(code, point, memory, first_error, slot.step + 1, slot.search, best, best_error)
        return slot, ended, exact


def _is_formula(scheme: Scheme) -> bool:
    """Whether the decoder is like a fitted curve, with few constants, and not like a network."""
    k, width = scheme.codebook.dim, scheme.width
    if has_layers(scheme.decoder) or exact_constraints(scheme, jnp.float32) is None:
        return False
    program = jax.make_jaxpr(lambda code: scheme.decoder(code))(
        nearest_to_zero(scheme.codebook, jnp.float32)
    )
    constants = sum(np.size(constant) for constant in program.consts)
    return constants <= _FEW_CONSTANTS * width + min(k * width, 1024)


def searches_locally(solver: Solver) -> bool:
    """Whether the solver descends from a start, which a scheme's encoder can propose."""
    return hasattr(solver, "_recall")
