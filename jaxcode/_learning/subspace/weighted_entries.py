"""`pca`'s results from the methods that weigh each entry: with a prior, and with Huber's loss."""

from collections.abc import Callable

import numpy as np

from jaxcode._learning.alternating.least_squares import require_room_for_masks
from jaxcode._learning.code_law import law_of_signals
from jaxcode._learning.result import Fit
from jaxcode._learning.run import Run
from jaxcode._learning.subspace import probabilistic_pca, robust_pca
from jaxcode._learning.subspace.masked_pca import with_plane
from jaxcode._learning.subspace.matrix_completion import Plane
from jaxcode._learning.training_risk import risk_of_masked_plane
from jaxcode._rows import ROOM, Rows, spooled
from jaxcode._scheme import Scheme
from jaxcode.decoders import Linear
from jaxcode.losses import Huber
from jaxcode.sets import Ball


def with_prior(filled: Scheme, data: Rows, run: Run) -> Fit:
    """Probabilistic PCA. `filled` is the PCA of the rows with their gaps filled."""
    k = filled.codebook.dim
    require_room_for_masks(data, k + 1)

    def scheme(model: probabilistic_pca.Model) -> Scheme:
        _, sizes, axes = np.linalg.svd(model.loadings, full_matrices=False)
        prior = law_of_signals(data, sizes**2, model.unexplained)
        return with_plane(filled, Plane(axes, model.mean), data).replace(prior=prior)

    sample = probabilistic_pca.training_sample(data, k)
    model = probabilistic_pca.grown(sample, k)
    if sample.count < data.count:
        model = probabilistic_pca.levelled(model, sample, run.tolerance, run.max_steps)
        sample = data
    last = run.take(probabilistic_pca.rounds(model, sample, run.tolerance), data, scheme)
    found = scheme(last.state)
    return run.result(found, data, known_risk=risk_of_masked_plane(found, data))


def by_huber(
    data: Rows, k: int, run: Run, finish: Callable[[Scheme], Scheme], delta: float | None
) -> Fit:
    """Robust PCA. With no delta, the residuals' own scale sets it."""
    require_room_for_masks(data, k + 1, always=True)
    data = spooled(data)

    def scheme(state: robust_pca.Robust) -> Scheme:
        found = state.completion
        # A code is measured from the start's mean, and then from the codes' own.
        ball = Ball(k, 2 * ROOM * state.reach or 1)
        like = Scheme(
            ball, Linear(found.plane.axes), row_shape=data.row_shape, loss=Huber(state.delta)
        )
        variances = np.linalg.eigvalsh(found.code_covariance)[::-1]
        prior = law_of_signals(data, variances, state.inlier_risk / max(data.width - k, 1))
        return finish(with_plane(like, found.principal(), data).replace(prior=prior))

    last = run.take(robust_pca.rounds(data, k, delta, run.tolerance), data, scheme)
    return run.result(scheme(last.state), data)
