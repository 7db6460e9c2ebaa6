"""Learn a network that is small and coarse enough for its training rows to certify it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from jaxcode._arguments import as_key, probability, whole
from jaxcode._certificates.certificate import Certificate
from jaxcode._certificates.inputs import checked_domain
from jaxcode._certificates.training.certify import certificate_of
from jaxcode._certificates.training.claims import Setting
from jaxcode._certificates.training.description_length.occam_bound import described, estimate
from jaxcode._certificates.training.description_length.quantisation import (
    grid_steps,
    price_of_a_bit,
    quantised,
    short,
)
from jaxcode._certificates.training.small_networks import small_networks
from jaxcode._core import Scalar, public
from jaxcode._learning.alternating.seeding import atom_count
from jaxcode._learning.fit import fit_by_gradients
from jaxcode._learning.gradient.trainer import Options
from jaxcode._learning.result import Fit
from jaxcode._rows import Rows, for_training, require_finite
from jaxcode._scheme import Scheme
from jaxcode.decoders import Decoder
from jaxcode.sets import Ball, Set
from jaxcode.solvers._default import rough_default

_SAMPLE = 4096  # So few weights need no more rows, and each code then gets many steps.
_COARSER = 1.5  # Codes and further training make up for some of the rounding.
_RATE = 0.2  # In steps of the grid.
_TOLERANCE = 2e-2


@public
def fit_certified(
    train: Float[ArrayLike, "rows ..."],
    k: int,
    *,
    key: PRNGKeyArray | int,
    domain: Set,
    delta: float = 0.05,
    steps: int = 1000,
    progress: bool | None = None,
) -> Certificate:
    """Learn a small neural scheme so as to minimise its own description-length certificate.

    Its architecture follows from the rows' shape and number: give images as images. It trains on at
    most 4,096 rows, first freely, and then for the error plus the price of the weights' bits, with
    straight-through gradients for their rounding. The certificate is Occam's razor bound on all the
    rows: the betting bound of `certify`, at delta 2^-bits. Every choice made on the rows is in the
    bits that are paid for.

    Args:
        train: independent draws from the law in question.
        k: the length of a code.
        key: a JAX key or an integer.
        domain: a convex set that holds every row that the law can give, known in advance.
        delta: the chance allowed for the bound to be wrong.
        steps: batches in each of the two stages: free weights, then quantised ones.
        progress: as for `fit`.

    Returns:
        A `Certificate` with the learned `scheme` and its `bits`. With probability at least
        1 - delta over the rows, that scheme's risk under exact encoding is at most `upper`; a local
        solver may do worse.

    References:
        - Langford (2005), Tutorial on practical prediction theory for classification.
        - Waudby-Smith and Ramdas (2024), Estimating means of bounded random variables by betting.
    """
    rows = Rows.of(train, "train").whole()
    k = atom_count(k, rows)
    key = as_key(key)
    require_finite(rows)
    domain = checked_domain(domain, rows)
    setting = Setting.of(rows, domain, probability("delta", delta), movable=True)
    sample = setting.rows.take(slice(None, None, -(-len(rows) // _SAMPLE))).values
    data = for_training(Rows(sample))
    steps = whole("steps", steps)

    def fit(scheme: Scheme, optimizer: optax.GradientTransformation | None) -> Fit:
        options = Options(optimizer, steps, progress=progress, measured=False)
        return fit_by_gradients(scheme, data, key, options)

    schemes = [_learn(scheme, setting, fit, steps) for scheme in _untrained(setting, k, key)]
    # Any code gives an upper bound. The last digits of each error, and the proof that it is
    # stationary, would take most of the time and lower the bound by little.
    solver = rough_default(schemes[0], tolerance=_TOLERANCE)
    setting = dataclasses.replace(setting, solver=solver)
    if len(schemes) > 1:
        schemes.sort(key=lambda scheme: estimate(scheme, sample, setting))
    found = certificate_of(described(schemes[0], setting), setting)
    return found.replace(scheme=setting.finished(found.scheme, rows))


def _untrained(setting: Setting, k: int, key: PRNGKeyArray) -> Iterator[Scheme]:
    """With no biases, the code 0 gives the domain's centre, so no row's error can be large."""
    centre, radius = setting.ball()
    shape = setting.rows.row_shape
    scale = np.asarray(short(radius / math.sqrt(len(centre)) or 1), setting.dtype)
    for network in small_networks(k, shape, setting.n, key):
        decoder = network.replace(scale=scale, shift=centre.astype(setting.dtype))
        yield Scheme(Ball(k), decoder, setting.domain, row_shape=shape or None)


def _learn(
    scheme: Scheme, setting: Setting, fit: Callable[[Scheme, Any], Fit], steps: int
) -> Scheme:
    first = fit(scheme, None)
    scheme = first.scheme
    error = float(first.history[-1])
    price = price_of_a_bit(setting.worst(scheme), error, setting.n) or 1.0
    assert scheme.starts is not None
    grid = grid_steps(scheme.replace(starts=None), scheme.starts[:64], price)
    grid = jax.tree.map(lambda step: short(_COARSER * step), grid)
    terms = _Terms(grid, price, float(steps))
    rounding = scheme.replace(decoder=_Rounding(scheme.decoder, terms))
    trained: Any = fit(rounding, _PAYING_FOR_BITS).scheme
    return trained.replace(decoder=quantised(trained.decoder.network, grid))


class _Terms(NamedTuple):
    """They reach the optimizer among the parameters, so that new values compile nothing."""

    grid: PyTree
    price: Scalar
    steps: Scalar


class _Rounding(Decoder):
    """A network that is run with rounded weights. Gradients pass straight through the rounding."""

    network: Decoder
    terms: _Terms

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, "..."]:
        def rounded(weights: Array, step: Array) -> Array:
            return (
                weights
                - lax.stop_gradient(weights)
                + lax.stop_gradient(jnp.round(weights / step) * step)
            )

        weights = jax.tree.map(rounded, self.network.trainable_weights(), self.terms.grid)
        return self.network.with_weights(weights)(code)

    def trainable_weights(self) -> Any:
        return self.network.trainable_weights(), self.terms

    def with_weights(self, trainable: PyTree) -> Self:
        return self.replace(network=self.network.with_weights(trainable[0]), terms=trainable[1])


def _bits(weights: PyTree, grid: PyTree) -> Float[Array, ""]:
    """The entropy of a two-sided geometric law with the multiples' mean size, near enough."""

    def own(weights: Array, step: Array) -> Array:
        return weights.size * jnp.log2(1 + 2 * math.e * jnp.mean(jnp.abs(weights)) / step)

    return jnp.sum(jnp.stack(jax.tree.leaves(jax.tree.map(own, weights, grid))))


def _update(gradient: PyTree, state: PyTree, parameters: PyTree) -> tuple[Any, Any]:
    """Adam on the error plus the price of the bits, with steps that are a share of the grid's."""
    weights, terms = parameters
    rate = _RATE * (1 + jnp.cos(jnp.pi * state.count.astype(terms.steps.dtype) / terms.steps)) / 2
    # Adam squares the gradient, so it is taken in bits: in the data's units it could underflow.
    in_bits = jax.tree.map(lambda own: own / terms.price, gradient[0])
    priced = optax.tree.add(in_bits, jax.grad(_bits)(weights, terms.grid))
    moves, state = _ADAM.update(priced, state)
    moves = jax.tree.map(lambda move, step: -rate * move * step, moves, terms.grid)
    return (moves, jax.tree.map(jnp.zeros_like, terms)), state


_ADAM = optax.scale_by_adam(b2=0.99, eps=1e-30)
_PAYING_FOR_BITS = optax.GradientTransformation(lambda both: _ADAM.init(both[0]), _update)
