"""Empirical risk minimisation for any scheme."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import as_key, generator, whole
from jaxcode._encoding.choice import default
from jaxcode._encoding.encode import encode
from jaxcode._encoding.reduction import is_linear
from jaxcode._encoding.solver import Iterative, Solver
from jaxcode._learning.alternation import Run
from jaxcode._learning.first_codes import principal_codes
from jaxcode._learning.gradient_training import train
from jaxcode._learning.linear_fit import fit_linear
from jaxcode._learning.principal import Summary, moments, summarise
from jaxcode._learning.progress import Callback
from jaxcode._learning.result import Fit
from jaxcode._learning.training_set import TrainingSet
from jaxcode._numerics import cast_floats, divide, kernel
from jaxcode._scheme import Scheme, check_scheme, require_inside
from jaxcode.decoders import Decoder, Norms
from jaxcode.decoders._budget import confine, limits_of


def fit(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    key: PRNGKeyArray | int,
    weights: Float[ArrayLike, " rows"] | None = None,
    budget: Norms | None = None,
    optimizer: Any = None,
    steps: int | None = None,
    batch_size: int = 128,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Fit:
    """Train a scheme's decoder from its present weights, to lower the risk on `data`.

    A `Linear` decoder without a domain is trained by the alternating loop of the classical
    schemes, with no limits on its atoms, unless an optimizer or a budget is given. `steps` caps
    its rounds.

    Args:
        scheme: what to train. Its codebook and domain stay as they are.
        data: one row per entry of the first axis.
        key: a JAX key or an integer.
        weights: a weight per row. A weight of 2 acts as the row given twice.
        budget: limits on the norms of a built-in decoder's layers. The weights are projected after
            every step, and the result's `decoder.norms` are within the limits.
        optimizer: any optax optimizer, for the decoder. The default needs no learning rate.
        steps: how many batches to train on; by default five passes, and at least 1,500 batches.
        batch_size: rows per step.
        callback: given a `Progress` after each round of steps. Returning True stops training.
        progress: whether to show a bar; by default, if a terminal or a notebook is watching.
    """
    check_scheme(scheme)
    given = scheme._rows(data)
    # An explicit row shape outlives training on flat rows.
    given = given.reshape(len(given), *scheme.row_shape) if scheme.row_shape else given
    rows, key = TrainingSet.of(given, weights), as_key(key)
    if scheme.domain is not None:
        require_inside(scheme.domain, rows.rows, "data")
    random = generator(key)
    limits = None if budget is None else limits_of(budget, scheme.decoder)
    if optimizer is None and limits is None and is_linear(scheme):
        run = Run(5e-4, 1000 if steps is None else whole("steps", steps), callback, progress)
        return fit_linear(scheme, rows, random, run)

    summary = summarise(rows, random)
    # A decoder that has learned something keeps its own codes. For one that has not, they would
    # be arbitrary, and principal scores are a far better layout to train towards.
    solver, sample = default(scheme), rows.draw(random, 256)
    if isinstance(solver, Iterative):
        solver = solver.replace(max_steps=16)
    if scheme.starts is not None or _has_learned(scheme, rows.read(sample), summary, solver):
        codes = encode(scheme, rows.rows, solver=solver).codes
    else:
        codes = principal_codes(scheme.codebook, rows, summary, key)
        if optimizer is None:
            scheme = scheme.replace(decoder=_in_units(scheme, summary, np.asarray(codes)[sample]))
    if limits is not None:
        # Scaling keeps the shape of an untrained layer, of which a projection might leave little.
        scheme = scheme.replace(decoder=confine(scheme.decoder, limits))
    return train(
        scheme,
        rows,
        np.array(codes),
        summary,
        random,
        optimizer=optimizer,
        steps=steps,
        batch_size=batch_size,
        callback=callback,
        progress=progress,
        limits=limits,
    )


@kernel
def _in_units(scheme: Scheme, data: Summary, codes: Float[Array, "sample k"]) -> Decoder:
    """Bring an untrained decoder's outputs to the data's mean and a fifth of their spread."""
    decoder = cast_floats(scheme.decoder, codes.dtype)
    outputs = moments(jax.vmap(decoder)(codes).reshape(len(codes), -1).astype(codes.dtype))
    gain = jax.numpy.where(outputs.spread > 0, divide(data.spread, 5 * outputs.spread), 1)
    return decoder._rescaled(gain, data.mean - gain * outputs.mean)


def _has_learned(scheme: Scheme, rows: Any, summary: Summary, solver: Solver) -> bool:
    """Whether the scheme explains half of the variance, with more than a speck of its codebook."""
    trial = jax.device_get(encode(scheme, rows, solver=solver))
    explains = np.mean(trial.errors) < 0.5 * float(summary.spread) ** 2
    return bool(
        explains and np.linalg.norm(np.std(trial.codes, 0)) > 1e-3 * scheme.codebook.diameter
    )
