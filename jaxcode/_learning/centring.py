"""Learn from float64 rows less their offset, which the cast to float32 would otherwise blur."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxcode._learning.result import Fit, fit_of
from jaxcode._learning.run import Run
from jaxcode._rows import TrainingSet, offset_of
from jaxcode._scheme import Scheme

Origin = Float[np.ndarray, " d"]


def learn_centred(
    data: TrainingSet,
    run: Run,
    learn: Callable[[TrainingSet, Origin], Fit],
    moved: Callable[[Scheme, Origin], Scheme],
) -> Fit:
    """Run a learner that does not depend on the origin.

    Args:
        learn: learns from some rows, given the origin that was subtracted from them.
        moved: a scheme with that origin added to its outputs.
    """
    origin = offset_of(data.rows)
    if origin is None:
        return learn(data, np.zeros(data.width, data.dtype))
    if callable(callback := run.callback):
        run.callback = lambda now: callback(now.replace(scheme=moved(now.scheme, origin)))
    fit = learn(data.less(origin), origin)
    return fit_of(moved(fit.scheme, origin), data, fit.history, fit.converged)
