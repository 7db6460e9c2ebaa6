"""Train any decoder by stochastic gradients, with one stored code per row.

The learning rate is annealed over a planned number of steps. Shortly before a plan ends, the error
on held-out rows is compared with that after half as many steps. If it is still falling fast, the
plan is doubled, which raises the rate again. Otherwise the held-out rows join the last steps.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

from jaxcode._arguments import whole
from jaxcode._binding import in_context, out_of_context
from jaxcode._core import epsilon, is_brief, small_job
from jaxcode._encoding import decode
from jaxcode._learning.code_law import law_of_codes
from jaxcode._learning.gradient.batches import host_round, sharded_round
from jaxcode._learning.gradient.descent import ROUND, Descent, State, first_state
from jaxcode._learning.gradient.point_samples import PointSampler
from jaxcode._learning.gradient.validation import (
    WORTHWHILE_GAIN,
    Sample,
    Score,
    checked_rows,
    hold_out,
)
from jaxcode._learning.preparation import sample_rows, with_encoder
from jaxcode._learning.principal_axes import summarise
from jaxcode._learning.progress import Callback, Report, reporting
from jaxcode._learning.result import Fit, fit_of
from jaxcode._learning.starts import random_rows, rows_for_starts, start_count
from jaxcode._learning.training_risk import risk_from_codes
from jaxcode._rows import Rows, bucket, chunk_rows, padded_size, shuffled_passes
from jaxcode._scheme import Scheme
from jaxcode.decoders._budget import Limits
from jaxcode.decoders._decoder import decoding_cost
from jaxcode.sets import Set
from jaxcode.sets._domain import require_inside
from jaxcode.sets._set import structure

_PASSES = 5
_LEAST_STEPS = 1500
_LONGEST_PLAN = 16  # In usual numbers of steps.
_CHECK_AT = 0.8  # The share of a plan after which it is checked.
_OUTPUT_ROUNDING = 4  # The roundings in a decoder's output, which no training removes.


class Options(NamedTuple):
    """The arguments of `fit` that say how to train by gradients."""

    optimizer: optax.GradientTransformation | None = None
    steps: int | None = None
    batch_size: int = 128
    callback: Callback | None = None
    progress: bool | None = None
    prepared: bool = False  # Whether the result gets an encoder, as from `prepare`.
    measured: bool = True  # If not, `Fit.risk` is the last round's estimate, and not for users.
    sampler: PointSampler | None = None  # If a step takes only some of each row's points.
    longest: int | None = None  # The longest plan, if it is not the usual one.
    gain: float = WORTHWHILE_GAIN  # The share of the error that a doubling must remove.


def require_in_domain(domain: Set, data: Rows) -> None:
    """Raise if a row is outside. Of a row with gaps, only a box can tell."""
    if data.mask is None or structure(domain).is_box:
        require_inside(domain, data)


def planned_steps(steps: int | None, count: int, batch: int) -> int:
    """How many batches to train on: as the user asked, or else the usual number."""
    usual = max(_LEAST_STEPS, math.ceil(_PASSES * count / batch))
    return usual if steps is None else whole("steps", steps)


@dataclasses.dataclass
class Candidate:
    """A decoder in training, and the result of its last check.

    Attributes:
        planned: the steps over which the learning rate is annealed.
        estimates: the training risk in each round so far, from the stored codes.
        score: the errors on the held-out rows; without any, one estimate of the training risk.
        improving: whether the last doubling of the steps lowered the error by the usual share.
        pays: whether it did so by the share for which the plan is doubled again.
    """

    descent: Descent
    state: State
    codes: np.ndarray  # On the host, as they are kept.
    planned: int
    step: int = 0
    estimates: tuple[float, ...] = ()
    score: Score = dataclasses.field(default_factory=lambda: Score(np.full(1, np.inf), np.ones(1)))
    improving: bool = True
    pays: bool = True

    def recent_risk(self, share: float = 1.0) -> float:
        """The training risk in the last tenth of this share of the rounds."""
        rounds = max(1, round(share * len(self.estimates)))
        return float(np.mean(self.estimates[rounds - max(1, rounds // 10) : rounds]))


class Trainer:
    """One call's rows, settings and history, over all the decoders that it trains.

    Codes stay on the host. Each round gathers one block of the rows, so a step costs the same
    whatever their number.

    Attributes:
        summary: a sample of the rows, and its moments.
        held: the rows that are held out until `finish`, if any.
        rest: the rows, with no weight on those.
        exact: whether the caller chose the number of steps.
        stopped: whether the callback asked for a stop. No more steps are taken then.
    """

    def __init__(self, data: Rows, random: np.random.Generator, options: Options) -> None:
        self.data, self._random, self._options = data, random, options
        data.keep_on_device()
        self.summary = summarise(data, random)
        self._batch = min(whole("batch_size", options.batch_size), bucket(data.count))
        form = options.sampler.form if options.sampler else data.form
        width = max(1 if options.sampler else data.width, form.width if form else 1)
        self._form, self._round = form, max(1, min(ROUND, 16 * chunk_rows(width) // self._batch))
        self.exact = options.steps is not None
        self._steps = planned_steps(options.steps, data.count, self._batch)
        self._longest = options.longest or _LONGEST_PLAN
        mean, spread = (np.asarray(x).astype(float) for x in self.summary[1:])
        self._unit = float(spread) or float(np.abs(mean).max()) or 1.0
        rounding = _OUTPUT_ROUNDING * epsilon(data.dtype)
        self._negligible = float(rounding**2 * (mean @ mean + spread**2))
        self.rest: Rows = data
        self.held: Sample | None = None
        self._kept = self._starts = np.zeros(0, int)
        self._history: list[float] = []
        self._taken = 0
        self.stopped = False

    @contextlib.contextmanager
    def training(self, *, validate: bool, far: bool = False) -> Iterator[None]:
        """A context for all the steps, which are reported to the user.

        `validate` says whether to hold rows out, and `far` whether the farthest are among them.
        """
        if validate and self._check_step(self._steps) > 0:
            centre = np.asarray(self.summary.mean) if far else None
            most = checked_rows(self.data, pointwise=self._options.sampler is not None)
            self.rest, self.held = hold_out(self.data, self._random, centre, most)
        self._orders = shuffled_passes(self.rest.shares, self._random, self._round * self._batch)
        # Besides the longest plan, a second candidate may be trained as far as its first check.
        most = self._steps if self.exact else (self._longest + 1) * self._steps
        watchers = self._options.callback, self._options.progress
        with reporting(most, *watchers, planned=self._steps) as report:
            self._report: Report = report
            yield

    def begin(self, scheme: Scheme, codes: np.ndarray, limits: Limits | None = None) -> Candidate:
        """Train as far as the usual plan's check, from a code for every row."""
        data = self.data
        if scheme.loss is not None:  # The rounding of squared errors says nothing of another loss.
            self._negligible = 0.0
        if not len(self._kept):
            self._kept = random_rows(data, np.random.default_rng(0), rows_for_starts(scheme))
            held = () if self.held is None else self.held.numbers
            self._starts = self._kept[~np.isin(self._kept, held)]
        bare = in_context(scheme.replace(starts=None), self._form)
        bare = bare if self._form else bare.replace(row_shape=data.row_shape)
        unit, steps = jax.device_put((data.dtype.type(self._unit), np.int32(self._steps)))
        descent = Descent(bare, limits, unit, steps, self._options.optimizer, data.source.axes)
        with small_job(is_brief(decoding_cost(scheme.decoder))):
            candidate = Candidate(descent, first_state(descent), np.array(codes), self._steps)
        for plan in (self._steps // 2, self._steps):
            self._train_and_check(candidate, self._check_step(plan))
        return candidate

    def prolong(self, candidate: Candidate) -> Candidate:
        """Double the plan for as long as that pays."""
        longest = self._steps if self.exact else self._longest * self._steps
        while candidate.pays and candidate.planned < longest and not self.stopped:
            planned = 2 * candidate.planned
            descent = candidate.descent.replace(steps=jax.device_put(np.int32(planned)))
            longer = dataclasses.replace(
                candidate, descent=descent, codes=candidate.codes.copy(), planned=planned
            )
            self._train_and_check(longer, self._check_step(planned))
            overfitted = not longer.improving and candidate.score.clearly_below(longer.score)
            if not self.stopped and self.data.anywhere(overfitted):
                return dataclasses.replace(candidate, improving=False, pays=False)
            candidate = longer
        return candidate

    def finish(self, candidate: Candidate) -> Fit:
        """Take the plan's last steps on all rows."""
        # A training risk that rises says that the optimizer is unstable, not that it is done.
        settled = not candidate.improving and (
            (1 - WORTHWHILE_GAIN) * candidate.recent_risk()
            <= candidate.recent_risk(0.5) + self._negligible
        )
        if self.held is not None and not self.stopped:
            self._orders = shuffled_passes(
                self.data.shares, self._random, self._round * self._batch
            )
            self._starts = self._kept
        self._train(candidate, candidate.planned)
        scheme = self._ready(candidate, self.data)
        # A network fits its own rows better than it will fit new ones.
        checked = self.held is not None and math.isfinite(candidate.score.mean)
        risk = candidate.score.mean if checked else candidate.recent_risk()
        scheme = scheme.replace(prior=law_of_codes(scheme, self.data, candidate.codes, risk))
        if not self._options.measured:
            return self.result(scheme, settled, candidate.recent_risk())
        return self.result(scheme, settled, risk_from_codes(scheme, self.data, candidate.codes))

    def result(self, scheme: Scheme, converged: bool, risk: float | None = None) -> Fit:
        """This scheme, with the history of all training."""
        converged = converged and not self.stopped
        return fit_of(scheme, self.data, self._history, converged, known_risk=risk)

    def _check_step(self, planned: int) -> int:
        return int(_CHECK_AT * planned) // self._round * self._round

    def _scheme(self, candidate: Candidate) -> Scheme:
        descent, parameters = candidate.descent, candidate.state.parameters
        if descent.axes:
            # A scheme belongs to no mesh, so that it can be used anywhere.
            parameters = jax.device_put(jax.device_get(parameters))
        # With one count, the checks and data sets of other lengths share their programs.
        count = min(start_count(descent.scheme), padded_size(self.data.count))
        return out_of_context(descent.trained(parameters, candidate.codes[self._starts], count))

    def _ready(self, candidate: Candidate, data: Rows) -> Scheme:
        """The candidate's scheme as the user will get it, having learned from `data` alone."""
        scheme = self._scheme(candidate)
        if not self._options.prepared:
            return scheme
        random = np.random.default_rng(0)
        which = np.unique(data.draw(random, sample_rows(scheme)))
        codes = candidate.codes[which]
        rows = data.read(which) if data.mask is None else decode(scheme, codes)
        return with_encoder(scheme, np.asarray(rows).reshape(len(which), -1), codes, random)

    def _train_and_check(self, candidate: Candidate, until: int) -> None:
        earlier = candidate.score
        first = candidate.step == 0
        self._train(candidate, until)
        if self.stopped or until == 0:
            return
        if self.held is None:
            candidate.score = Score(np.array([candidate.recent_risk()]), np.ones(1))
        else:
            candidate.score, codes = self.held.score(self._ready(candidate, self.rest))
            candidate.codes[self.held.numbers] = codes
        candidate.improving, candidate.pays = (
            self.data.anywhere(first or candidate.score.gained_on(earlier, self._negligible, gain))
            for gain in (WORTHWHILE_GAIN, self._options.gain)
        )

    def _train(self, candidate: Candidate, until: int) -> None:
        on_host = functools.partial(host_round, sampler=self._options.sampler)
        take_round = sharded_round if candidate.descent.axes else on_host
        while candidate.step < until and not self.stopped:
            batches = next(self._orders).reshape(self._round, self._batch)
            candidate.state, estimate = take_round(
                candidate.descent, candidate.state, self.data, candidate.codes, batches
            )
            steps = min(self._round, until - candidate.step)
            candidate.step += steps
            self._taken += steps
            risk = float(jax.device_get(estimate)) * self._unit**2
            if not math.isfinite(risk):
                raise ValueError(
                    f"training diverged: the risk was not finite by step {self._taken}; "
                    "lower the optimizer's learning rate, or check the decoder's outputs"
                )
            candidate.estimates += (risk,)
            self._history.append(risk)
            wish = self._report(self._taken, risk, lambda: self._scheme(candidate))
            self.stopped = self.data.anywhere(wish)
