"""Optimised product quantization: blocks of coordinates, after a learned rotation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core import kernel, steering
from jaxcode._learning.quantizers.allocation import dealt, picked
from jaxcode._learning.quantizers.centres import after_lloyd, first_centres, nearest_centres
from jaxcode._learning.quantizers.effort import Effort
from jaxcode._learning.quantizers.sample import Sample
from jaxcode._learning.quantizers.stages import LEVELLED
from jaxcode.decoders._blockwise import runs
from jaxcode.decoders._trellis import Trellis

_SIZE = 256
_TRIAL_ROWS = 2**12
_ROTATION_ROWS = 2**14
_TRIAL_ROUNDS = 4
_SCARCE = 16  # With fewer rows for each centre, those that were set aside are missed.
_ROUNDS_PER_ROTATION = 2
_LEAST_VARIANCE = 1e-12  # As a share of the largest, so that every logarithm is finite.


class Blocks:
    """A product quantizer in training.

    Attributes:
        error: on the rows set aside.
    """

    def __init__(
        self, axes: Float[np.ndarray, "blocks run d"], random: np.random.Generator
    ) -> None:
        self.axes = axes
        self.error = np.inf
        self._random = random
        self._tables: Array | None = None

    def improve(self, sample: Sample, rounds: int) -> Float[Array, "blocks*run d"]:
        """Take Lloyd's rounds in each block, and give the moments that `rotate` needs."""
        drawn = sample.draw(self._random, _SIZE)
        if self._tables is None:
            self._tables = _first_tables(self.axes, sample, sample.gumbel(self._random))
        self._tables, moments, error = _rounds(
            self._tables, self.axes, sample, drawn, np.int32(rounds)
        )
        self.error = float(error)
        return moments

    def absorb_held_rows(self, sample: Sample, rounds: int) -> None:
        """If rows are scarce, train on those set aside too. They can judge nothing after that."""
        if sample.training_count < _SCARCE * _SIZE:
            self.improve(sample._replace(trained=sample.real), rounds)

    def rotate(self, moments: Float[Array, "blocks*run d"]) -> None:
        """Solve the orthogonal Procrustes problem for the axes that are not padding."""
        real = self.axes.any(2)
        left, _, right = np.linalg.svd(np.asarray(moments)[real.ravel()])
        self.axes = np.zeros_like(self.axes)
        self.axes[real] = left @ right

    @property
    def trellis(self) -> Trellis:
        axes = self.axes.reshape(-1, self.axes.shape[2])
        return Trellis(self._tables, axes, np.ones(1, axes.dtype), _SIZE)  # type: ignore[arg-type]


def trial_product(sample: Sample, blocks: int, random: np.random.Generator) -> Blocks:
    """The better of two rough starts: the rows' own columns, and balanced principal axes."""
    width = sample.rows.shape[1]
    run = -(-width // blocks)
    columns = np.array(
        [np.pad(x, (0, run - len(x)), constant_values=width) for x in runs(width, blocks)]
    )
    spectrum = sample.spectrum()
    logs = np.log(spectrum.variances / (spectrum.variances[0] or 1) + _LEAST_VARIANCE)
    balanced, _ = dealt(logs - logs.min() + _LEAST_VARIANCE, np.zeros(blocks), run, width)
    few = sample.head(_TRIAL_ROWS)
    trials = []
    for axes, groups in (
        (np.eye(width, dtype=sample.rows.dtype), columns),
        (spectrum.axes.T, balanced),
    ):
        trials.append(Blocks(picked(axes, groups).reshape(blocks, run, width), random))
        trials[-1].improve(few, _TRIAL_ROUNDS)
    return min(trials, key=lambda trial: trial.error)


def finish_product(
    product: Blocks, sample: Sample, effort: Effort, report: Callable[[float], object]
) -> bool:
    """Alternate the centres and the rotation, and say whether the error levelled off."""
    part = sample.head(_ROTATION_ROWS)
    levelled = False
    for _ in range(effort.rotations):
        before = product.error
        moments = product.improve(part, _ROUNDS_PER_ROTATION)
        report(product.error)
        if levelled := product.error >= (1 - LEVELLED / 4) * before:
            break
        product.rotate(moments)
    product.improve(sample, effort.lloyd_rounds)
    report(product.error)
    return levelled


@kernel
def _first_tables(
    axes: Float[Array, "blocks run d"], sample: Sample, gumbel: Float[Array, " rows"]
) -> Float[Array, "blocks size run"]:
    rows, trained, _ = jax.tree.map(jnp.asarray, sample)
    return lax.map(lambda run: first_centres(rows @ run.T, trained, gumbel, _SIZE, len(run)), axes)


@kernel
def _rounds(
    tables: Float[Array, "blocks size run"],
    axes: Float[Array, "blocks run d"],
    sample: Sample,
    spares: Int[Array, " size"],
    rounds: Int[Array, ""],
) -> tuple[Float[Array, "blocks size run"], Float[Array, "blocks*run d"], Float[Array, ""]]:
    rows, trained, held = sample
    points = (rows @ axes.reshape(-1, rows.shape[1]).T).reshape(len(rows), *axes.shape[:2])

    def block(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        centres, runs = inputs
        centres = after_lloyd(centres, runs, trained, runs[spares], rounds)  # type: ignore[arg-type]
        return centres, centres[nearest_centres(centres, runs)]

    tables, decoded = lax.map(block, (tables, points.swapaxes(0, 1)))
    decoded = decoded.swapaxes(0, 1)
    error = held @ jnp.sum((points - decoded) ** 2, (1, 2)) / held.sum()
    with steering():
        return tables, (decoded.reshape(len(rows), -1).T * trained[None]) @ rows, error
