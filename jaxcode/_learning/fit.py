"""Empirical risk minimisation for any scheme."""

from __future__ import annotations

from typing import cast

import jax
import optax
from jaxtyping import ArrayLike, Float, PRNGKeyArray, PyTree

from jaxcode._arguments import as_key, generator, whole
from jaxcode._binding import with_rows
from jaxcode._code_radius import is_on_ball, narrowed
from jaxcode._core import public
from jaxcode._learning.alternating.measured import fit_by_learner
from jaxcode._learning.gradient.initialisation import (
    TRIAL_ROWS,
    open_training,
    start_near,
    trains_anywhere,
)
from jaxcode._learning.gradient.point_samples import sampler_for
from jaxcode._learning.gradient.trainer import Options, Trainer, require_in_domain
from jaxcode._learning.learner import Learner
from jaxcode._learning.likely_entries import learn_regularised
from jaxcode._learning.models.linear import fit_linear
from jaxcode._learning.progress import Callback
from jaxcode._learning.result import Fit, fit_of
from jaxcode._learning.run import Run
from jaxcode._learning.units import Units, weighted_loss
from jaxcode._rows import ROOM, Rows, for_training, is_array, longest, spooled
from jaxcode._scheme import (
    Scheme,
    check_scheme,
    expect_job,
    is_linear,
    trained_on,
    training_hashes,
    unannotated,
)
from jaxcode._union import require_single
from jaxcode.decoders import Norms
from jaxcode.decoders._budget import Limits, limits_of
from jaxcode.decoders._decoder import is_built_in
from jaxcode.losses import Loss
from jaxcode.losses._loss import column_weights, family

_TOLERANCE = 5e-4  # Rounds end once they lower the risk by less than this share.
_MOST_ROUNDS = 1000


@public
def fit(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    key: PRNGKeyArray | int,
    weights: Float[ArrayLike, " rows"] | None = None,
    mask: ArrayLike | None = None,
    budget: Norms | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    callback: Callback | None = None,
    progress: bool | None = None,
    learner: Learner | None = None,
    standardize: bool = False,
    loss: Loss | str | None = None,
    prior: bool = True,
    context: PyTree = None,
) -> Fit:
    """Train a scheme's decoder from its present weights, to lower the risk on `data`.

    The method is generative latent optimisation: each row keeps a code, and every batch moves the
    decoder and its rows' codes together. Here a code takes a projected Gauss-Newton step, or is
    found by search if `solvers.Beam` or `solvers.Exhaustive` applies.

    A `Linear` decoder without a domain is instead trained by alternating least squares, with no
    limits on its atoms, unless an optimizer or a budget is given. `steps` caps its rounds.

    Args:
        scheme: what to train. Its codebook and domain stay as they are.
        data: one row per entry of the first axis; or a re-iterable source of such batches.
            Gradient training reads rows in random order, so past 2^24 entries it first copies the
            batches to a temporary file.
        key: a JAX key or an integer.
        weights: a weight per row. A weight of 2 acts as the row given twice.
        mask: which entries were observed, or their weights, as for `encode`.
        budget: limits on the norms of a built-in decoder's layers. The weights are projected after
            every step, and the result's `decoder.norms` are within the limits.
        optimizer: any optax optimizer, for the decoder. The default is Adam with step sizes read
            off the decoder, so it needs no learning rate.
        steps: how many batches to train on. The default is five passes and at least 1,500 batches,
            doubled up to four times while that cuts the error on held-out rows by a fifth.
        batch_size: rows per step.
        callback: given a `Progress` after each round of steps. Returning True stops training.
        progress: whether to show a bar; by default, if a terminal or a notebook is watching.
        learner: your own method, an `extend.Learner`, in place of those above. `steps` caps its
            rounds, at 1,000 by default. They end once the true risk has levelled off, and the best
            round's scheme is returned. It takes no optimizer and no budget.
        standardize: as for `kmeans`.
        loss: any of `jaxcode.losses` or your own, in place of the scheme's. Alternating least
            squares takes squared error alone, so any other is trained by gradients.
        prior: as for `nmf`. Your own learner always gets the mask as it is.
        context: as for `encode`. Your own learner takes none. A `Field` is trained on a sample of
            each row's points, if the rows are one array and the scheme has no domain or weights.

    Returns:
        A `Fit` with a new scheme. After gradient training, its `starts` are means of codes,
        and a scheme that was prepared is prepared again.

    References:
        - Bojanowski et al. (2017), Optimizing the latent space of generative networks.
        - Kingma and Ba (2015), Adam: a method for stochastic optimization.
    """
    check_scheme(scheme)
    require_single(scheme, "fit")
    scheme, given = with_rows(scheme, data, mask=mask, weights=weights, context=context)
    if scheme.row_shape and is_array(given.values):  # An explicit shape outlives flat rows.
        shape = -1, *scheme.row_shape
        values, seen = jax.tree.map(lambda x: x.reshape(shape), (given.values, given.mask))
        given = given.holding(values, mask=seen)
    if learner is not None and not isinstance(learner, Learner):
        raise ValueError(
            f"learner must be an instance of a jaxcode.extend.Learner, not {learner!r}"
        )
    if learner is not None and (optimizer is not None or budget is not None):
        raise ValueError("a learner makes its own updates, so it takes no optimizer and no budget")
    if learner is not None and context is not None:
        raise ValueError("a learner's batches hold no context; leave learner out")
    rows = for_training(given, gaps=True)
    key = as_key(key)
    if loss is None and standardize and column_weights(scheme.loss) is not None:
        loss = cast(Loss, scheme.loss).replace(weights=None)
    loss = weighted_loss(rows, standardize, scheme.loss if loss is None else loss)
    start = unannotated(scheme).replace(loss=loss)
    if start.domain is not None:
        require_in_domain(start.domain, rows)
    units = Units(rows, movable=learner is None and trains_anywhere(start, budget, optimizer))
    start = start_near(start, units.origin)
    expect_job(start, units.rows)
    units.rows.keep_on_device()
    options = Options(optimizer, steps, batch_size, units.callback(callback), progress)
    options = options._replace(sampler=sampler_for(start, given, generator(key)))

    def learn(training: Rows) -> Fit:
        return _by_method(start, training, key, options, budget, learner)

    if prior and learner is None and context is None and family(loss) == "squared":
        result = learn_regularised(units.rows, start.codebook.dim, learn, start.domain, loss)
    else:
        result = learn(units.rows)
    result = result.replace(scheme=trained_on(result.scheme, *training_hashes(scheme)))
    return units.result(result, scheme.domain)


def _by_method(
    scheme: Scheme,
    rows: Rows,
    key: PRNGKeyArray,
    options: Options,
    budget: Norms | None,
    learner: Learner | None,
) -> Fit:
    if learner is None and not (
        options.optimizer is None and budget is None and _alternates(scheme)
    ):
        limits = None if budget is None else limits_of(budget, scheme.decoder)
        prepared = scheme.encoder is not None and scheme.codebook.sizes is None and not scheme.loss
        rows, options = spooled(rows), options._replace(prepared=prepared)
        # The codes' first layout and their steps are in proportion to the codebook.
        near = (
            narrowed(scheme, ROOM * longest(rows)) if is_on_ball(scheme) and not limits else scheme
        )
        found = fit_by_gradients(near, rows, key, options, limits)
        if near is scheme:
            return found
        wide = found.scheme.replace(codebook=scheme.codebook)
        return fit_of(wide, rows, found.history, found.converged)
    most = _MOST_ROUNDS if options.steps is None else whole("steps", options.steps)
    if learner is not None:
        run = Run(_TOLERANCE, most, options.callback, options.progress)
        return fit_by_learner(scheme, rows, learner, key, run)
    units = Units(rows, False, scheme.loss)
    run = Run(_TOLERANCE, most, units.callback(options.callback), options.progress)
    return units.unscaled(fit_linear(units.scaled(scheme), units.rows, generator(key), run))


def _alternates(scheme: Scheme) -> bool:
    """Whether alternating least squares applies. A user's affine map may tie its weights."""
    return is_linear(scheme) and is_built_in(scheme.decoder) and family(scheme.loss) == "squared"


def fit_by_gradients(
    scheme: Scheme,
    rows: Rows,
    key: PRNGKeyArray,
    options: Options,
    limits: Limits | None = None,
) -> Fit:
    """`fit`, for arguments that have been checked."""
    random = generator(key)
    trainer = Trainer(rows, random, options)
    sample = rows.draw(random, TRIAL_ROWS)
    trial = rows.subset(sample, rows.shares[sample]).carrying(weights=None)
    rescale = options.optimizer is None
    scheme, codes = open_training(
        scheme, rows, trainer.summary, trial, key, limits, rescale=rescale
    )
    # With its steps given, there is nothing for held-out rows to decide.
    with trainer.training(validate=options.steps is None):
        candidate = trainer.begin(scheme, rows.source.everyones(codes), limits)
        return trainer.finish(trainer.prolong(candidate))
