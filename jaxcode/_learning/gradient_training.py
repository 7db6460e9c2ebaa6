"""Train any decoder by stochastic gradients, with one stored code per row."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcode._arguments import whole
from jaxcode._learning.descent import descend, first_state
from jaxcode._learning.principal import Summary
from jaxcode._learning.progress import Callback, reporting
from jaxcode._learning.result import Fit
from jaxcode._learning.training_set import TrainingSet
from jaxcode._rows import bucket, chunk_rows
from jaxcode._scheme import Scheme, usual_starts
from jaxcode.decoders._budget import Limits, confine

_PASSES = 5
_LEAST_STEPS = 1500
_ROUND = 20


def train(
    scheme: Scheme,
    data: TrainingSet,
    codes: Float[np.ndarray, "rows k"],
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
    """Train from these codes, which are updated in place.

    Rows and codes stay on the host. Each round moves one block of both to the device, so a step
    costs the same whatever the number of rows.
    """
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise ValueError(f"optimizer must be like optax.adam(1e-3), not {optimizer!r}")
    batch = min(whole("batch_size", batch_size), bucket(data.count))
    if steps is None:
        steps = max(_LEAST_STEPS, math.ceil(_PASSES * data.count / batch))
    steps = whole("steps", steps)
    length = max(1, min(_ROUND, 16 * chunk_rows(data.width) // batch))
    block = min(length * batch, bucket(data.count))
    unit = float(summary.spread) or float(np.abs(summary.mean).max()) or 1.0
    bare = scheme.replace(starts=None, row_shape=data.row_shape)
    state = first_state(bare, optimizer, data.dtype)
    kept = np.unique(data.draw(random, usual_starts(data.width + scheme.codebook.dim) - 1))

    def current() -> Scheme:
        decoder = bare.decoder._trained(state.parameters)
        decoder = decoder if limits is None else confine(decoder, limits)
        return bare.replace(decoder=decoder, starts=codes[kept])

    history: list[float] = []
    orders, stopped = data.stream(random, length * batch), False
    with reporting(steps, callback, progress) as report:
        for start in range(0, steps, length):
            which, batches = np.unique(next(orders), return_inverse=True)
            padded = np.resize(which, block)
            state, moved, estimate = descend(
                bare,
                optimizer,
                limits,
                state,
                data.read(padded),
                codes[padded],
                batches.reshape(length, batch).astype(np.int32),
                np.int32(steps),
                data.dtype.type(unit),
            )
            codes[which] = np.asarray(moved)[: len(which)]
            history.append(float(estimate) * unit**2)
            step = min(start + length, steps)
            if not math.isfinite(history[-1]):
                raise ValueError(
                    f"training diverged: the risk was not finite by step {step}; "
                    "lower the optimizer's learning rate, or check the decoder's outputs"
                )
            if stopped := report(step, history[-1], current):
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
