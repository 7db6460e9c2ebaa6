"""Residual stages: learned one at a time, and then refitted together on a beam's codes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import divide, kernel, segment_summer, static_kernel, steering
from jaxcode._learning.alternating.lloyd import shrinkage
from jaxcode._learning.quantizers.allocation import first_layer_bits, rates_at
from jaxcode._learning.quantizers.centres import after_lloyd, first_centres, nearest_centres
from jaxcode._learning.quantizers.effort import Effort
from jaxcode._learning.quantizers.sample import Sample, Spectrum
from jaxcode._rows import in_blocks
from jaxcode.solvers._beam import beam_search, extend_beam

LEVELLED = 0.003  # Rounds end once they lower the held-out error by less than this share.
_ROWS_PER_CENTRE = 8  # With fewer for each of 256 centres, a stage has 16.
# A trellis does about as well as an ideal code with this share of its bits.
_TRELLIS_EFFICIENCY = 0.9
_SHORT_TRELLIS = 12  # One with no more bits is a single table, which a stage would beat.
# Far rows with centres of their own would leave no residuals, from which later stages could learn
# to reach new far rows. So a split leaves at least so many rows on each side.
_LEAST_HALF = 4
_SWEEPS = 2
_GREEDY_ROWS = 2**15
_DEPTH = 3  # An axis matters if its variance is over the water level divided by this.
_RANK_STEP = 32  # Nearby numbers of such axes share their kernels.
_NARROW, _NARROW_BEAM = 64, 16  # With so few such axes, stages alone gain from so wide a beam.
_BEAM_ROWS, _MOST_KEPT = 2**16, 8  # The residuals on which such a stage trains, and of each row.


class Stages(NamedTuple):
    """Centres, what they leave of the sample, whether their refits levelled off, and their beam."""

    centres: Float[np.ndarray, "stages size d"]
    left: Sample
    levelled: bool
    beam: int

    @property
    def bits(self) -> int:
        stages, size, _ = self.centres.shape
        return stages * (size.bit_length() - 1)


def learn_stages(
    sample: Sample,
    bits: int,
    effort: Effort,
    random: np.random.Generator,
    report: Callable[[float], object],
    *,
    spare: int,
    spend_all: bool,
    affordable: int,
) -> Stages:
    """Stages for all the bits, or else for as long as one does better than a trellis would.

    `spare` bits are left in any case, and the stages have at most `affordable` centres in all if
    they can.
    """
    each = 8 if sample.training_count >= _ROWS_PER_CENTRE * 256 else 4
    each = 4 if spend_all and bits // each * 2**each > affordable else each
    most = min(min(bits - spare, 8 * effort.stages) // each, affordable // 2**each)
    most = bits // each if spend_all else most
    spectrum = sample.spectrum()
    # Labels are found along the axes that matter at this rate, and the others then follow them.
    basis = spectrum.axes[:, : _rank(spectrum, bits)]
    leading = sample._replace(rows=_projected(sample.rows, basis))
    tail = float(spectrum.held[basis.shape[1] :].sum())

    stages: list[Array] = []
    left = leading.head(_GREEDY_ROWS)
    spectrum = left.spectrum()
    is_narrow = spend_all and effort.beam > 1 and are_narrow(spectrum, bits)
    if is_narrow:
        stages = _on_a_beam(leading, most, 2**each, effort, random)
    while len(stages) < most:
        drawn = left.gumbel(random), left.draw(random, 2**each)
        rounds = np.int32(effort.lloyd_rounds)
        centres, rows = _new_stage(left.rows, left.trained, *drawn, _dimensions(spectrum), rounds)
        left = left._replace(rows=rows)
        unspent = bits - each * len(stages)
        is_short = first_layer_bits(spectrum.variances, unspent) <= _SHORT_TRELLIS
        without = spectrum.error_at(0 if is_short else _TRELLIS_EFFICIENCY * unspent)
        spectrum = left.spectrum()
        later = 0 if is_short else _TRELLIS_EFFICIENCY * (unspent - each)
        if not spend_all and spectrum.error_at(later) >= without:
            break
        stages.append(centres)
        report(left.error() + tail)
    if not stages:
        return Stages(np.zeros((0, 1, len(basis)), basis.dtype), sample, True, effort.beam)
    centres, labels, levelled = _refitted(
        np.stack(stages), leading, effort, lambda error: report(error + tail)
    )
    centres = np.asarray(centres) @ basis.T
    whole, rows = _backfit(centres, labels, sample.rows, sample.trained)
    if not is_narrow:
        return Stages(np.asarray(whole), sample._replace(rows=rows), levelled, effort.beam)
    # Along the leading axes, one more refit has been found not to pay.
    centres += np.asarray(whole) - np.asarray(whole) @ basis @ basis.T
    held, beam = sample.head(0), max(effort.beam, _NARROW_BEAM)
    rows = _encoded(centres, held.rows, min(beam, 2**bits))[1]
    return Stages(centres, held._replace(rows=rows), levelled, beam)


def are_narrow(spectrum: Spectrum, bits: int) -> bool:
    """Whether so few axes matter that stages alone may beat a trellis, and are cheap to try."""
    return _rank(spectrum, bits) <= _NARROW


def _rank(spectrum: Spectrum, bits: int) -> int:
    level = rates_at(spectrum.variances, bits)[1]
    mattering = int(np.count_nonzero(spectrum.variances > level / _DEPTH))
    return _RANK_STEP * max(1, -(-mattering // _RANK_STEP))


def _on_a_beam(
    sample: Sample, count: int, size: int, effort: Effort, random: np.random.Generator
) -> list[Array]:
    """Stages that are each trained on several of every row's best residuals so far.

    Narrow rows are soon fitted so well that their own best residuals are far less than a new row's.
    """
    sample = sample.head(_GREEDY_ROWS)
    kept = int(np.clip(_BEAM_ROWS // len(sample.rows), 2, _MOST_KEPT))
    weights = [np.repeat(own, kept) for own in (sample.trained, sample.held)]
    residuals: Any = np.asarray(sample.rows)[:, None]
    stages = []
    for _ in range(count):
        rows = np.broadcast_to(residuals, (len(sample.rows), kept, residuals.shape[2]))
        left = Sample(rows.reshape(len(weights[0]), -1), *weights)  # type: ignore[arg-type]
        drawn = left.gumbel(random), left.draw(random, size), _dimensions(left.spectrum())
        stages.append(_new_stage(left.rows, left.trained, *drawn, 2 * effort.lloyd_rounds)[0])
        residuals = _extended(residuals, stages[-1], kept)
    return stages


@static_kernel("width")
def _extended(residuals: Float[Array, "rows held d"], stage: Array, width: int) -> Array:
    with steering():
        numbers = 2 * width * max(stage.shape)
        return in_blocks(lambda block: extend_beam(block, stage, width)[0], residuals, numbers)


def _dimensions(spectrum: Spectrum) -> float:
    """The participation ratio: how many equal variances would be as concentrated as these."""
    shares = spectrum.trained / (spectrum.trained.sum() or 1)
    return float(1 / (shares @ shares or 1))


def _refitted(
    centres: Any, sample: Sample, effort: Effort, report: Callable[[float], object]
) -> tuple[Float[Array, "stages size d"], Int[Array, "stages rows"], bool]:
    """Alternate the beam's labels and the centres, and say whether the error levelled off."""
    width = min(effort.beam, centres.shape[1] ** len(centres))
    labels, rows = _encoded(centres, sample.rows, width)
    error = sample._replace(rows=rows).error()
    for _ in range(effort.refits):
        trial, _ = _backfit(centres, labels, sample.rows, sample.trained)
        found, rows = _encoded(trial, sample.rows, width)
        before, error = error, sample._replace(rows=rows).error()
        if error < before:
            centres, labels = trial, found
            report(error)
        if error >= (1 - LEVELLED) * before:
            return centres, labels, True
    return centres, labels, False


@kernel
def _projected(rows: Float[Array, "rows d"], basis: Float[Array, "d rank"]) -> Array:
    return rows @ basis


@kernel
def _new_stage(
    rows: Float[Array, "rows d"],
    weights: Float[Array, " rows"],
    gumbel: Float[Array, " rows"],
    spares: Int[Array, " size"],
    dimensions: Float[Array, ""],
    rounds: Int[Array, ""],
) -> tuple[Float[Array, "size d"], Float[Array, "rows d"]]:
    start = first_centres(rows, weights, gumbel, len(spares), dimensions)
    centres = after_lloyd(start, rows, weights, rows[spares], rounds, _LEAST_HALF)
    return centres, rows - centres[nearest_centres(centres, rows)]


@static_kernel("width")
def _encoded(
    centres: Float[Array, "stages size d"], rows: Float[Array, "rows d"], width: int
) -> tuple[Int[Array, "stages rows"], Float[Array, "rows d"]]:
    with steering():
        labels, residuals = beam_search(centres, rows, width, 1)
    return labels[:, 0].T, residuals[:, 0]


@kernel
def _backfit(
    centres: Float[Array, "stages size d"],
    labels: Int[Array, "stages rows"],
    rows: Float[Array, "rows d"],
    weights: Float[Array, " rows"],
) -> tuple[Float[Array, "stages size d"], Float[Array, "rows d"]]:
    """Gauss-Seidel sweeps on the ridge regression of rows on their labels; and its residuals."""
    size = centres.shape[1]

    def refit(residuals: Array, stage: tuple[Array, Array]) -> tuple[Array, Array]:
        old, chosen = stage
        summed = segment_summer(jnp.where(weights > 0, chosen, size), size + 1)
        sums = summed(residuals)[:size]
        counts = summed(weights)[:size, None]
        total = weights @ jnp.sum(residuals**2, 1) + jnp.sum(old * (2 * sums + counts * old))
        means = old + divide(sums, counts)
        between = jnp.sum(counts * means**2)
        new = jnp.where(counts > 0, shrinkage(counts, total - between, between) * means, old)
        return residuals - (new - old)[chosen], new

    def sweep(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        residuals, centres = state
        return lax.scan(refit, residuals, (centres, labels))

    residuals, _ = lax.scan(
        lambda left, stage: (left - stage[0][stage[1]], None), rows, (centres, labels)
    )
    return lax.fori_loop(0, _SWEEPS, sweep, (residuals, centres))[::-1]
