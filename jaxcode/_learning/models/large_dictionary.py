"""A dictionary by minibatch steps: their batches, from an array or a stream, and their plan.

The rate is constant until the last part of the plan, over which it falls to 0. So the plan may
grow on the way, as it does while a stream lasts or the risk falls fast.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcode._core import CACHE_NUMBERS, normalised
from jaxcode._learning.gradient.atom_steps import BATCH, AtomTrainer
from jaxcode._learning.gradient.descent import ROUND
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Round, Run
from jaxcode._rows import Reservoir, Rows, TrainingBatch, longest, shuffled_passes, spooled
from jaxcode._scheme import Scheme
from jaxcode.sets import SparseBall

_LARGE = 2**30  # Multiplications for one product of all the rows with the atoms.
_LARGE_FOR_STREAMS = 2**16  # Entries of the atoms.
_LEAST_STEPS, _PASSES, _USES = 300, 2, 800  # A plan has so many, and so many uses of each atom.
_ANNEALED = 0.6  # The share of the plan over which the rate falls.
_REVIVING = 0.6  # Under this share of the rate, a new atom could no longer find its place.
_FAST_GAIN = 0.25  # If the last doubling of the steps gained this share, they are doubled again,
_DOUBLINGS = 3  # at most so often.
_FRESH = 3 * BATCH // 4  # A stream's rows in each batch. The others recall what it had earlier.
_MEASURED_ROWS = 2**13
_ROUNDS_OF_A_LENGTH = 64  # A stream's rounds then double, so that it fits within the cap on them.


def is_large(rows: Rows, k: int) -> bool:
    """Whether full passes over an array would be slow. A mask takes a Gram matrix a coordinate."""
    return rows.count * k * rows.width * (1 if rows.mask is None else max(1, k // 16)) >= _LARGE


def is_large_stream(rows: Rows, k: int) -> bool:
    """The same for batches, whose length is not known."""
    return k * rows.width >= _LARGE_FOR_STREAMS


def kept_rows(k: int, width: int) -> int:
    """How many of a stream's rows are held in memory."""
    return max(k, BATCH, CACHE_NUMBERS // 2 // width)


def learn_by_steps(
    rows: Rows,
    stream: Iterator[TrainingBatch] | None,
    codebook: SparseBall,
    given: Float[np.ndarray, "given d"],
    held: Bool[np.ndarray, " k"],
    random: np.random.Generator,
    run: Run,
    steps: int | None,
    scheme: Callable[[Float[Array, "k d"]], Scheme],
) -> Fit:
    """Train on the rows; or on a stream, of which they are the first."""
    rows = rows if rows.source.random_access else spooled(rows)
    k = codebook.dim
    trainer = AtomTrainer(codebook, _seeds(rows, k, given, random), held, longest(rows))
    usual = max(_LEAST_STEPS, _PASSES * rows.count / BATCH, _USES * k / codebook.nonzeros / BATCH)
    plan = _Plan(min(steps or math.ceil(usual), run.max_steps * ROUND), steps is not None, run)
    if stream is None:
        run.take(plan.rounds(trainer, iter(()), lambda: _batches(rows, random)), rows, scheme)
    else:
        recalled = Reservoir(kept_rows(k, rows.width), rows, random)
        # A sample of its own, since the atoms fit the recalled rows better than the others.
        measured = Reservoir(min(_MEASURED_ROWS, kept_rows(k, rows.width)), rows, random)
        fresh = _stream_batches(stream, recalled, measured, random)
        rounds = plan.rounds(trainer, fresh, lambda: _batches(recalled.rows(), random))
        run.take(rounds, rows, scheme)
        rows = measured.rows()
    run.converged = plan.is_level and not run.stopped
    return run.result(scheme(trainer.atoms), rows)


class _Plan:
    """How many steps to take, and at what rates.

    Attributes:
        is_level: whether the risk had stopped falling before the rate did.
    """

    def __init__(self, steps: int, exact: bool, run: Run) -> None:
        self._annealed = math.ceil(_ANNEALED * steps)
        self._constant, self._exact, self._run = steps - self._annealed, exact, run
        self.is_level = False

    def rounds(
        self,
        trainer: AtomTrainer,
        fresh: Iterator[TrainingBatch],
        repeated: Callable[[], Iterator[TrainingBatch]],
    ) -> Iterator[Round]:
        """Steps on the fresh batches, and then on endless others."""
        risks: list[float] = []
        room = self._run.max_steps - math.ceil(self._annealed / ROUND)
        taken = 0

        def constant(batches: Iterator[TrainingBatch], steps: int) -> Round:
            nonlocal taken
            taken += steps
            risks.append(trainer.take_steps(batches, np.ones(steps), revive=True))
            return Round(risks[-1], False, trainer.atoms)

        while (first := next(fresh, None)) is not None and len(risks) < room:
            steps = ROUND << len(risks) // _ROUNDS_OF_A_LENGTH
            yield constant(itertools.chain([first], fresh), steps)
        batches = repeated()
        for doublings in range(1 if self._exact else _DOUBLINGS + 1):
            while (left := (self._constant << doublings) - taken) > 0 and len(risks) < room:
                yield constant(batches, min(left, ROUND))
            if not _gain(risks) > _FAST_GAIN:
                break
        is_whole = first is None
        self.is_level = is_whole and _gain(risks) <= self._run.tolerance * len(risks) / 2
        rates = 1 - np.arange(self._annealed) / self._annealed
        for start in range(0, len(rates), ROUND):
            part = rates[start : start + ROUND]
            risk = trainer.take_steps(batches, part, revive=part[-1] > _REVIVING)
            yield Round(risk, start + ROUND >= len(rates), trainer.atoms)


def _gain(risks: list[float]) -> float:
    """The share of the risk that the second half of the rounds removed; NaN if they are too few."""
    window, half = max(2, len(risks) // 8), (len(risks) + 1) // 2 + 1
    if len(risks) < 2 * window:
        return math.nan
    earlier, later = np.mean(risks[half - window : half]), np.mean(risks[-window:])
    return float(1 - later / earlier) if earlier > 0 else 0.0


def _seeds(
    rows: Rows, k: int, given: Float[np.ndarray, "given d"], random: np.random.Generator
) -> Float[np.ndarray, "k d"]:
    """The given atoms; the directions of the mean, and of rows from it; and then random ones."""
    normal: Any = random.standard_normal((k, rows.width), rows.dtype)
    atoms = np.array(normalised(normal))
    atoms[: len(given)] = given
    which = random.choice(np.flatnonzero(rows.shares), min(k, rows.count), replace=False)
    sample = rows.read(which)
    mean = sample.mean(0, keepdims=True)
    rays: Any = np.vstack([mean, sample - mean])
    starts = np.vstack([given, np.asarray(normalised(rays))])[:k]
    usable = np.flatnonzero(starts.any(1))
    atoms[usable] = starts[usable]
    return atoms


def _batches(rows: Rows, random: np.random.Generator) -> Iterator[TrainingBatch]:
    for which in shuffled_passes(rows.shares, random, BATCH):
        values, mask = rows.fetch(np.sort(which))
        yield TrainingBatch(values, np.ones(BATCH, rows.dtype), mask)  # type: ignore[arg-type]


def _stream_batches(
    stream: Iterator[TrainingBatch],
    recalled: Reservoir,
    measured: Reservoir,
    random: np.random.Generator,
) -> Iterator[TrainingBatch]:
    for block in stream:
        recalled.offer(block)
        measured.offer(block)
        order = random.permutation(len(block.rows))
        for which in np.array_split(order, math.ceil(len(order) / _FRESH)):
            yield recalled.joined_by_draws(jax.tree.map(lambda x, at=which: x[at], block), BATCH)
