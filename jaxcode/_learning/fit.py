"""Empirical risk minimisation for any scheme."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import as_key, generator, whole
from jaxcode._core import public
from jaxcode._learning.alternating.loop import Run
from jaxcode._learning.gradient.initialisation import open_training
from jaxcode._learning.gradient.trainer import Trainer, random_access, require_in_domain
from jaxcode._learning.models.linear import fit_linear
from jaxcode._learning.principal_axes import summarise
from jaxcode._learning.progress import Callback
from jaxcode._learning.result import MEASURED_AT_ONCE, Fit
from jaxcode._learning.training_set import TrainingSet
from jaxcode._rows import Shards, Source, all_entries, as_mask, row_shape
from jaxcode._scheme import Scheme, check_scheme
from jaxcode.decoders import Norms
from jaxcode.decoders._budget import Limits, limits_of
from jaxcode.sets import Basis
from jaxcode.solvers._linear.reduction import is_linear


@public
def fit(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    key: PRNGKeyArray | int,
    weights: Float[ArrayLike, " rows"] | None = None,
    mask: ArrayLike | None = None,
    budget: Norms | None = None,
    optimizer: Any = None,
    steps: int | None = None,
    batch_size: int = 128,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Fit:
    """Train a scheme's decoder from its present weights, to lower the risk on `data`.

    The method is generative latent optimisation: each row keeps a code, and every batch moves the
    decoder and its rows' codes together. Here a code takes a projected Gauss-Newton step, or is
    found by search if `solvers.Exhaustive` applies.

    A `Linear` decoder without a domain is instead trained by alternating least squares, with no
    limits on its atoms, unless an optimizer or a budget is given. `steps` caps its rounds. On
    shards, only a `Basis` codebook is trained that way.

    Args:
        scheme: what to train. Its codebook and domain stay as they are.
        data: one row per entry of the first axis. An iterable of batches is refused.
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

    Returns:
        A `Fit` with a new scheme. After gradient training, its `starts` are some rows' codes.

    References:
        - Bojanowski et al. (2017), Optimizing the latent space of generative networks.
        - Kingma and Ba (2015), Adam: a method for stochastic optimization.
    """
    check_scheme(scheme)
    given = scheme._rows(data)
    if scheme.row_shape and not isinstance(given, Source):
        # An explicit row shape outlives training on flat rows.
        shape = row_shape(given)
        mask = (
            None
            if mask is None
            else as_mask(mask, len(given), shape).reshape(-1, *scheme.row_shape)
        )
        given = given.reshape(len(given), *scheme.row_shape)
    rows, key = random_access(given, weights, mask), as_key(key)
    if scheme.domain is not None:
        require_in_domain(scheme.domain, rows)
    random = generator(key)
    limits = None if budget is None else limits_of(budget, scheme.decoder)
    # On shards, only k-means can alternate without keeping codes between rounds.
    alternates = isinstance(scheme.codebook, Basis) or not isinstance(rows.rows, Shards)
    if optimizer is None and limits is None and is_linear(scheme) and alternates:
        run = Run(5e-4, 1000 if steps is None else whole("steps", steps), callback, progress)
        return fit_linear(scheme, rows, random, run)._continuing(scheme)
    return fit_by_gradients(
        scheme,
        rows,
        key,
        random,
        limits=limits,
        optimizer=optimizer,
        steps=steps,
        batch_size=batch_size,
        callback=callback,
        progress=progress,
    )


def fit_by_gradients(
    scheme: Scheme,
    rows: TrainingSet,
    key: PRNGKeyArray,
    random: np.random.Generator,
    *,
    steps: int | None,
    progress: bool | None,
    limits: Limits | None = None,
    optimizer: Any = None,
    batch_size: int = 128,
    callback: Callback | None = None,
    at_once: int = MEASURED_AT_ONCE,
) -> Fit:
    """`fit`, for arguments that have been checked. `at_once` is as for `Fit._of`."""
    summary = summarise(rows, random)
    sample = rows.draw(random, 256)
    trial = rows.read(sample), rows.read_mask(sample)
    scheme, codes = open_training(
        scheme, rows.rows, rows.mask, summary, trial, key, limits, rescale=optimizer is None
    )
    # With its steps given, there is nothing for held-out rows to decide.
    trainer = Trainer(
        rows,
        summary,
        random,
        optimizer=optimizer,
        steps=steps,
        batch_size=batch_size,
        validate=steps is None,
    )
    with trainer.watched(callback, progress):
        candidate = trainer.begin(scheme, all_entries(codes, rows.rows), limits)
        return trainer.finish(trainer.prolong(candidate), at_once)
