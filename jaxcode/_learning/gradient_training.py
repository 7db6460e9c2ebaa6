"""Train any decoder by stochastic gradients, with one stored code per row."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcode._arguments import whole
from jaxcode._learning.descent import ROUND, Descent, first_state
from jaxcode._learning.principal import Summary
from jaxcode._learning.progress import Callback, reporting
from jaxcode._learning.result import Fit
from jaxcode._learning.rounds import host_round, sharded_round
from jaxcode._learning.training_set import TrainingSet
from jaxcode._rows import Shards, Stream, all_entries, as_source, bucket, chunk_rows
from jaxcode._scheme import Scheme, usual_starts
from jaxcode.decoders._budget import Limits, confine
from jaxcode.sets import Box, Set
from jaxcode.sets._domain import require_inside

_PASSES = 5
_LEAST_STEPS = 1500


def random_access(data: Any, weights: Any, mask: Any) -> TrainingSet:
    """Training rows of which any can be read at any time."""
    if isinstance(rows := as_source(data), Stream):
        raise ValueError(
            "gradient training keeps a code per row and reads the rows in random order, so it "
            "takes an array or a memory map, not batches"
        )
    return TrainingSet.of(rows, weights, mask, spread=True)


def require_in_domain(domain: Set, data: TrainingSet) -> None:
    """Raise if a row is outside. Of a row with gaps, only a box can tell."""
    if data.mask is None or isinstance(domain, Box):
        require_inside(domain, data.rows, "data")


def usual_steps(count: int, batch: int) -> int:
    """How many batches to train on by default."""
    return max(_LEAST_STEPS, math.ceil(_PASSES * count / batch))


def train(
    scheme: Scheme,
    data: TrainingSet,
    first: Float[Array, "rows k"],
    summary: Summary,
    random: np.random.Generator,
    *,
    optimizer: Any,
    steps: int | None,
    batch_size: int,
    callback: Callback | None,
    progress: bool | None,
    limits: Limits | None = None,
) -> Fit:
    """Train from these codes, which are as `map_rows` gave them.

    Codes stay on the host, and so do rows that are not sharded. Each round moves one block to the
    device, so a step costs the same whatever the number of rows.
    """
    batch = min(whole("batch_size", batch_size), bucket(data.count))
    steps = usual_steps(data.count, batch) if steps is None else whole("steps", steps)
    length = max(1, min(ROUND, 16 * chunk_rows(data.width) // batch))
    unit = float(summary.spread) or float(np.abs(summary.mean).max()) or 1.0
    bare = scheme.replace(starts=None, row_shape=data.row_shape)
    codes = np.array(all_entries(first, data.rows))
    axes = data.rows.layout.axes if isinstance(data.rows, Shards) else ()
    descent = Descent(bare, limits, data.dtype.type(unit), jax.numpy.int32(steps), optimizer, axes)
    state, take_round = first_state(descent), sharded_round if axes else host_round
    kept = np.unique(data.draw(random, usual_starts(data.width + scheme.codebook.dim) - 1))

    def current() -> Scheme:
        # A scheme belongs to no mesh, so that it can be used anywhere.
        parameters = jax.device_put(jax.device_get(state.parameters)) if axes else state.parameters
        decoder = bare.decoder._trained(parameters)
        decoder = decoder if limits is None else confine(decoder, limits)
        return bare.replace(decoder=decoder, starts=codes[kept])

    history: list[float] = []
    orders, stopped = data.stream(random, length * batch), False
    with reporting(steps, callback, progress) as report:
        for start in range(0, steps, length):
            state, estimate = take_round(
                descent, state, data, codes, next(orders).reshape(length, batch)
            )
            history.append(float(estimate) * unit**2)
            step = min(start + length, steps)
            if not math.isfinite(history[-1]):
                raise ValueError(
                    f"training diverged: the risk was not finite by step {step}; "
                    "lower the optimizer's learning rate, or check the decoder's outputs"
                )
            if stopped := data.anywhere(report(step, history[-1], current)):
                break
    converged = not stopped and _levelled_off(history, unit**2)
    return Fit._of(current(), data, history, converged, defer=True)


def _levelled_off(history: list[float], variance: float) -> bool:
    """Whether the last tenth of training changed the risk by under 10%, or 0.1% of the variance."""
    tenth = max(1, len(history) // 10)
    if len(history) < 2 * tenth:
        return False
    before, last = np.mean(history[-2 * tenth : -tenth]), np.mean(history[-tenth:])
    return bool(abs(before - last) <= max(0.1 * last, 1e-3 * variance))
