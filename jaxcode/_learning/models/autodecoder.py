"""A neural scheme in one call.

On rows that are nearly linear, a network from random weights can lose to PCA by orders of
magnitude. So unless it is clearly better at its first check, a second is trained from PCA written
as a network, and the better goes on. `history` covers both. Given `steps`, there is no second, and
a callback that stops training gets the network as it stands.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import as_key, generator, whole
from jaxcode._core import MOST_NUMBERS, cast_floats, divide, is_brief, kernel, public, small_job
from jaxcode._learning.alternating.seeding import atom_count
from jaxcode._learning.gradient.affine_network import can_carry
from jaxcode._learning.gradient.principal_codes import principal_placement
from jaxcode._learning.gradient.trainer import Candidate, Options, Trainer, require_in_domain
from jaxcode._learning.likely_entries import learn_regularised
from jaxcode._learning.models.pca_baseline import MANY_ROWS, Baseline
from jaxcode._learning.preparation import prepare
from jaxcode._learning.principal_axes import Summary
from jaxcode._learning.progress import Callback
from jaxcode._learning.result import Fit
from jaxcode._learning.units import Units
from jaxcode._origin import is_movable
from jaxcode._rows import Rows, expect_rows, for_training, spooled
from jaxcode._scheme import Scheme
from jaxcode.decoders import MLP
from jaxcode.losses import Loss
from jaxcode.losses._standard import outputs_for, takes_logits
from jaxcode.sets import Ball, Set
from jaxcode.sets._domain import domain_for
from jaxcode.sets._set import structure

_LEAST_RATE = 0.01  # A column that the sample has no count in starts at this share of the mean.


@public
def autodecoder(
    data: Float[ArrayLike, "rows ..."],
    k: int,
    *,
    key: PRNGKeyArray | int,
    hidden: Sequence[int] = (128, 256),
    domain: Set | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    mask: ArrayLike | None = None,
    activation: str = "gelu",
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    callback: Callback | None = None,
    progress: bool | None = None,
    standardize: bool = False,
    loss: Loss | str | None = None,
    prior: bool = True,
) -> Fit:
    """Learn a fully connected decoder on the unit ball of R^k.

    It is trained as by `fit`: generative latent optimisation, from principal scores as the codes.

    The network must beat `pca(data, k)`, both on the training rows and on a few that are held out
    until the last steps. If it does not, a second one is trained from PCA itself. If that fails
    too, the result is PCA, written as a network. Under another loss, PCA plays no part.

    Args:
        data: one row per entry of the first axis; or batches, as for `fit`.
        k: the length of a code.
        key: a JAX key or an integer.
        hidden: the widths of the hidden layers.
        domain: a convex set that holds every flattened row, now and in future. `certify` needs
            one. A `Box` of about the rows' size is reached by a sigmoid, and others by projection.
        activation: the name of the hidden layers' activation.
        weights, mask, optimizer, steps, batch_size, callback, progress: as for `fit`.
        standardize, loss, prior: as for `fit`. For counts, a softplus keeps rates positive.

    Returns:
        A `Fit` whose scheme has the codebook `Ball(k)`, an `MLP` as its decoder, and `domain`.
        It is prepared, as by `prepare`.

    References:
        Bojanowski et al. (2017), Optimizing the latent space of generative networks.

    >>> import numpy as np, jaxcode as jc
    >>> angles = np.linspace(0, 3, 50)
    >>> arc = np.stack([np.cos(angles), np.sin(angles)], 1)
    >>> bool(jc.autodecoder(arc, 1, key=0, hidden=(16,), steps=1500).risk < 1e-3)
    True
    """
    rows = for_training(Rows.of(data, mask=mask, weights=weights), gaps=True)
    k = atom_count(k, rows)
    key = as_key(key)
    if not hasattr(hidden, "__len__"):
        raise ValueError(f"hidden must be a sequence of widths, such as (64, 64), not {hidden!r}")
    rows = spooled(rows)
    rows.keep_on_device()
    if domain is not None:
        domain = domain_for(domain, rows, convex=True)
        require_in_domain(domain, rows)
    widths = [k, *(whole("each of hidden", width) for width in hidden), rows.width]
    if (weight_count := sum(map(math.prod, itertools.pairwise(widths)))) > MOST_NUMBERS:
        raise ValueError(f"these widths need {weight_count:,} weights, more than 2^28")
    units = Units(rows, standardize, loss, movable=is_movable(domain))
    inner = units.domain(domain)
    options = Options(
        optimizer, steps, batch_size, units.callback(callback), progress, units.loss is None
    )

    def learn(rows: Rows) -> Fit:
        return _learn(rows, widths, activation, inner, units.loss, key, options)

    regularised = prior and units.loss is None
    fit = learn_regularised(units.rows, k, learn, inner) if regularised else learn(units.rows)
    return units.result(fit, domain)


def _learn(
    rows: Rows,
    widths: Sequence[int],
    activation: str,
    domain: Set | None,
    loss: Loss | None,
    key: PRNGKeyArray,
    options: Options,
) -> Fit:
    k = widths[0]
    size = sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    expect_rows(rows, size, k, linear=False)
    random = generator(key)
    trainer = Trainer(rows, random, options)
    summary = trainer.summary
    # A clipped output has no gradient outside the box, and a sigmoid always has one.
    # In a box far wider than the rows nothing is clipped, and a sigmoid would waste digits.
    is_box = domain is not None and structure(domain).is_box
    box = domain if domain and is_box and domain.diameter < 100 * summary.spread else None
    box = None if takes_logits(loss) else box
    last = "sigmoid" if box else "softplus" if loss and loss.nonnegative else None
    network = MLP(widths, key=key, activation=activation, final_activation=last)
    with small_job(is_brief(size)):
        network, code_key = _adapt(network, box, summary, key, loss)
    scheme = Scheme(Ball(k), network, domain, loss=loss)
    placement = principal_placement(scheme.codebook, summary, code_key)
    codes = rows.source.everyones(placement.codes(rows.values))
    with trainer.training(validate=True, far=True):
        candidate = trainer.begin(scheme, codes)
        if trainer.stopped or loss is not None:
            return trainer.finish(trainer.prolong(candidate))
        return _better_than_pca(trainer, candidate, scheme, random)


def _better_than_pca(
    trainer: Trainer, candidate: Candidate, untrained: Scheme, random: np.random.Generator
) -> Fit:
    """Finish the best network. Unless it beats PCA on held-out and training rows, give PCA."""
    data = trainer.data
    k = untrained.codebook.dim
    # Among many rows, the few held-out ones give PCA no advantage, and one fit serves for all.
    many = len(data) > MANY_ROWS
    rival = Baseline(data if many else trainer.rest, k, random, rough=True)
    target = None if trainer.held is None else trainer.held.score(rival.scheme)[0]

    def wins(candidate: Candidate) -> bool:
        if target is None:
            return not data.anywhere(candidate.score.mean >= rival.risk)
        return data.anywhere(candidate.score.clearly_below(target))

    if not (wins(candidate) or trainer.exact) and can_carry(cast(MLP, untrained.decoder)):
        second = trainer.begin(*rival.as_start(untrained))
        ahead = wins(second) or second.score.mean < candidate.score.mean
        candidate = second if trainer.stopped or data.anywhere(ahead) else candidate
    candidate = trainer.prolong(candidate)
    network = trainer.finish(candidate)
    if trainer.stopped:
        return network

    generalises = target is None or wins(candidate)
    if many:
        if generalises and not data.anywhere(rival.excess(network.scheme) >= 0):
            return network
        linear = rival if rival.complete else Baseline(data, k, random)
    else:
        risk = float(jax.device_get(network.risk))
        # No subspace fits all rows better than the rival fits its own part of them.
        if generalises and risk < rival.risk * data.shares[trainer.rest.shares > 0].sum():
            return network
        linear = rival if trainer.held is None else Baseline(data, k, random)
        if generalises and risk <= linear.risk:
            return network
    scheme = prepare(linear.exactly(untrained), key=0).replace(prior=linear.prior)
    return trainer.result(scheme, network.converged and linear.fit.converged)


@kernel
def _adapt(
    network: MLP, box: Set | None, summary: Summary, key: PRNGKeyArray, loss: Loss | None
) -> tuple[MLP, PRNGKeyArray]:
    """Give a new network the data's units, and make it start out near their mean.

    Returns:
        The network, and a fresh key.
    """
    key, fresh = jax.random.fold_in(key, 1), jax.random.fold_in(key, 2)
    dtype = summary.mean.dtype
    width = len(summary.mean)
    network, box = cast_floats((network, box), dtype)
    typical = summary.spread / math.sqrt(width)
    if network.final_activation == "softplus":
        shift = jnp.zeros(width, dtype)
        scale = jnp.maximum(summary.mean, _LEAST_RATE * jnp.mean(summary.mean))
        bias = jnp.full(width, math.log(math.e - 1), dtype)  # Where the softplus is 1.
        gain = jnp.ones((), dtype)
    elif box is None:
        shift = outputs_for(loss, summary.mean)
        scale = jnp.full(width, 1 if takes_logits(loss) else typical, dtype)
        bias = jnp.zeros(width, dtype)
        gain = jnp.ones((), dtype)
    else:
        shift, high = (jnp.full(width, end) for end in structure(box)[:2])
        scale = high - shift
        # Saturating further than this would gain little, and leave no gradient.
        edge = jnp.clip(divide(typical, 30 * scale), 1e-6, 0.01)
        share = jnp.clip(divide(summary.mean - shift, scale), edge, 1 - edge)
        bias = jnp.log(share) - jnp.log1p(-share)
        gain = jnp.minimum(1, divide(typical, jnp.mean(scale * share * (1 - share))))

    layers = []
    for depth, layer in enumerate(network.layers):
        # The first codes have a norm of about 0.4; the first layer brings its outputs to size 1.
        weight = layer["kernel"] * (2.5 * math.sqrt(network.widths[0] + 2) if depth == 0 else 1)
        if depth == len(network.layers) - 1:
            layers.append({"kernel": 0.1 * gain * weight, "bias": bias})
        else:
            offsets = jax.random.normal(jax.random.fold_in(key, depth), layer["bias"].shape, dtype)
            layers.append({"kernel": math.sqrt(2) * weight, "bias": offsets / 2})
    return network.replace(layers=tuple(layers), scale=scale, shift=shift), fresh
