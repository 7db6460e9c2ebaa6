"""A scheme whose codes take a given number of bytes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import generator, whole
from jaxcode._core import SAMPLE_NUMBERS, expect_work, public
from jaxcode._learning.progress import reporting
from jaxcode._learning.quantizers.budget import Budget
from jaxcode._learning.quantizers.correction import network_numbers, with_network
from jaxcode._learning.quantizers.effort import EFFORTS, Effort
from jaxcode._learning.quantizers.rotated_product import finish_product, trial_product
from jaxcode._learning.quantizers.sample import (
    Frame,
    Sample,
    framed,
    with_copies_together,
    with_extremes_trained,
)
from jaxcode._learning.quantizers.stages import are_narrow, learn_stages
from jaxcode._learning.quantizers.trellises import learn_trellises
from jaxcode._learning.result import Fit, fit_of
from jaxcode._learning.units import Units
from jaxcode._origin import is_movable
from jaxcode._rows import Rows, for_training
from jaxcode._scheme import Scheme
from jaxcode.decoders import Quantizer
from jaxcode.decoders._trellis import Trellis
from jaxcode.sets import Grid, Set
from jaxcode.sets._domain import domain_for, require_inside

METHODS = "product", "residual", "trellis", "neural"
MOST_BYTES = 1024
_WIDEST = 4096  # Wider rows are cut down to so many principal axes,
_WIDE = 2048  # or to so many, if that still leaves
_AXES_PER_BYTE = 32  # this many for each byte.
# A rough product quantizer trains on if its error is under this many times the trellis's.
_PROMISING = 1.25
_PLANNED_ROUNDS = 16
_MOST_ROUNDS = 2**12


class _Tables(NamedTuple):
    """A quantizer in its sample's frame, its held-out error there, and if that levelled off."""

    centres: Float[np.ndarray, "stages size rank"]
    trellises: list[Trellis]
    error: float
    levelled: bool
    beam: int


@public
def quantizer(
    data: Float[ArrayLike, "rows ..."],
    nbytes: int,
    *,
    key: PRNGKeyArray | int,
    method: str | None = None,
    domain: Set | None = None,
    effort: str = "balanced",
    weight_bytes: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Learn a scheme for `compress`, whose codes take `nbytes` bytes.

    It learns from a sample, of which an eighth, up to 2,048 rows, is set aside for its choices.
    Copies of a row go with it.

    Args:
        data: one row per entry of the first axis; or a re-iterable source of such batches.
        nbytes: from 1 to 1,024.
        key: a JAX key or an integer.
        method: by default, whichever of these does best on the rows set aside.

            - "product": a learned rotation, then 256 centres for each of `nbytes` runs of
              coordinates. A row needs at least `nbytes` entries.
            - "residual": a sum of one centre from each stage, refitted on a beam's codes.
            - "trellis": as many such stages as pay, then a trellis code on the principal axes.
            - "neural": the same, corrected by a network that trains with the quantiser in the loop.
        domain: a convex set that holds every flattened row, now and in future. Decoded rows are
            projected onto it.
        effort: "fast", "balanced" or "thorough". It sets how long training goes on, the size of
            the tables, and the width of `solvers.Beam`. "fast" compares no methods: by default
            it gives "trellis", or "residual" if the stages take every bit.
        weight_bytes: the most bytes of the scheme's file. It is an error if no scheme fits. By
            default, and in any case, it may take what the codes save of the rows in float32, unless
            those are under 1 MB; if no scheme fits in that, the smallest is taken.
        progress: whether to show a bar; by default, if a terminal or a notebook is watching.

    Returns:
        A `Fit` whose scheme has a `sets.Grid` as its codebook and a `decoders.Quantizer`.
        `decoder.method` says which was chosen. `history` is the least error so far on the rows set
        aside, and `used` is None. `risk` takes a search of every row, however few were trained on.

    References:
        - Ge et al. (2013), Optimized product quantization for approximate nearest neighbor search.
        - Martinez et al. (2016), Revisiting additive quantization.
        - Marcellin and Fischer (1990), Trellis coded quantization of memoryless and Gauss-Markov
          sources.

    >>> import jaxcode as jc
    >>> rows = np.random.default_rng(0).normal(size=(500, 8))
    >>> fit = jc.quantizer(rows, 2, key=0, effort="fast")
    >>> fit.scheme.decoder.method, bool(fit.risk < 1)
    ('trellis', True)
    """
    rows = for_training(Rows.of(data))
    nbytes = whole("nbytes", nbytes)
    random = generator(key)
    rank = min(_WIDEST, max(_WIDE, _AXES_PER_BYTE * nbytes))
    limits = checked_effort(nbytes, method, effort, rows.width)
    if domain is not None:
        domain = domain_for(domain, rows, convex=True)
        require_inside(domain, rows)
    budget = Budget.of(rows, nbytes, weight_bytes)
    units = Units(rows, movable=is_movable(domain))
    rows = units.rows
    chosen = rows.sample(random, min(limits.rows, max(2**12, SAMPLE_NUMBERS // rows.width)))
    drawn = chosen.read(random.permutation(len(chosen)))
    drawn = with_extremes_trained(with_copies_together(drawn, np.random.default_rng(0)))
    frame, sample = framed(rows, drawn, rank, random)
    expect_work(None, 0, linear=True)
    history: list[float] = []

    with reporting(_MOST_ROUNDS, None, progress, _PLANNED_ROUNDS) as show:

        def report(error: float) -> None:
            history.append(min([error, *history[-1:]]))
            show(len(history), history[-1], lambda: scheme)

        def report_in_frame(error: float) -> None:
            report(error * frame.unit**2)

        explores = method is None and effort != "fast"
        tables = _learn(sample, nbytes, method, explores, limits, random, report_in_frame, budget)
        decoder = _in_own_units(tables, frame, tables.beam)
        scheme = Scheme(
            Grid(decoder.sizes), decoder, units.domain(domain), row_shape=rows.row_shape
        )
        levelled = tables.levelled
        if method == "neural" or explores:
            neural = with_network(
                scheme,
                drawn,
                frame,
                sample,
                limits,
                random,
                report,
                insist=not explores,
                budget=budget,
            )
            scheme, levelled = neural or (scheme, levelled)
    if weight_bytes is not None:
        _require_within(scheme, rows, weight_bytes)
    fit = fit_of(scheme, rows, history, levelled, count_used=False).replace(rows=len(rows))
    return units.result(fit, domain)


def _require_within(scheme: Scheme, rows: Rows, weight_bytes: int) -> None:
    # The budget has kept room for the mean.
    if (left := Budget.within(weight_bytes, rows).less(scheme.decoder).numbers + rows.width) < 0:
        raise ValueError(
            f"weight_bytes is {weight_bytes:,}, but this method needs about "
            f"{weight_bytes - int(left * rows.dtype.itemsize):,} for codes of this length; "
            "raise it, or lower nbytes"
        )


def checked_effort(nbytes: int, method: object, effort: object, width: int) -> Effort:
    """What the effort allows, if these arguments suit rows of this width."""
    if nbytes > MOST_BYTES:
        raise ValueError(f"nbytes must be at most {MOST_BYTES:,}, not {nbytes:,}")
    if method is not None and method not in METHODS:
        raise ValueError(f"method must be None or one of {METHODS}, not {method!r}")
    if method == "product" and nbytes > width:
        raise ValueError(
            f'the method "product" needs an entry for each of the {nbytes} bytes, '
            f"but a row has {width}"
        )
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise ValueError(f"effort must be one of {tuple(EFFORTS)}, not {effort!r}")
    return EFFORTS[effort]


def _learn(
    sample: Sample,
    nbytes: int,
    method: str | None,
    explores: bool,
    effort: Effort,
    random: np.random.Generator,
    report: Callable[[float], object],
    budget: Budget,
) -> _Tables:
    """The tables of this method; or, if it `explores`, of whichever does best."""
    width = sample.rows.shape[1]
    if method == "neural":
        network = network_numbers(sample, 8 * nbytes, budget.width)
        budget = budget._replace(numbers=budget.numbers - network)

    def staged(method: str | None) -> _Tables:
        spare = 8 * (method == "trellis")  # A trellis that was asked for gets at least a byte.
        spend_all = method == "residual"
        affordable = budget.rows_after(0)
        if not spend_all and budget.numbers < math.inf:
            affordable = budget.centres(sample.spectrum().variances, 8 * nbytes)
        options = {"spare": spare, "spend_all": spend_all, "affordable": affordable}
        stages = learn_stages(sample, 8 * nbytes, effort, random, report, **options)  # type: ignore[arg-type]
        left = 8 * nbytes - stages.bits
        trellises, error, levelled = learn_trellises(
            stages.left, left, effort, random, report, budget.less(stages.centres)
        )
        return _Tables(stages.centres, trellises, error, stages.levelled and levelled, stages.beam)

    candidates = [] if method == "product" else [staged(method)]
    if explores and nbytes <= effort.stages and are_narrow(sample.spectrum(), 8 * nbytes):
        candidates.append(staged("residual"))
    if method == "product" or (explores and nbytes <= width):
        product = trial_product(sample, nbytes, random)
        if not candidates or product.error < _PROMISING * candidates[0].error:
            levelled = finish_product(product, sample, effort, report)
            if method == "product":  # No rival and no network is left to be judged.
                product.absorb_held_rows(sample, effort.lloyd_rounds)
            none = np.zeros((0, 1, width), sample.rows.dtype)
            candidates.append(
                _Tables(none, [product.trellis], product.error, levelled, effort.beam)
            )
    return min(candidates, key=lambda x: (max(0, -budget.less(x[:2]).numbers), x.error))


def _in_own_units(tables: _Tables, frame: Frame, beam: int) -> Quantizer:
    def moved(trellis: Trellis) -> Trellis:
        # A lone gain goes into the tables, which are then in the rows' unit.
        gains = np.asarray(trellis.gains) * frame.unit
        factor, gains = (gains[0], np.ones_like(gains)) if len(gains) == 1 else (1, gains)
        entries = np.asarray(trellis.tables) * factor
        return trellis.replace(tables=entries, axes=frame.directions(trellis.axes), gains=gains)

    centres = frame.directions(tables.centres) * frame.unit
    return Quantizer(frame.mean, centres, tuple(map(moved, tables.trellises)), beam=beam)  # type: ignore[arg-type]
