"""A certificate for a scheme that takes few bits to write down."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxcode._certificates.training.claims import Claim, Setting
from jaxcode._certificates.training.description_length.arithmetic_code import Unwritable
from jaxcode._certificates.training.description_length.prefix_code import write
from jaxcode._certificates.training.description_length.quantisation import (
    grid_steps,
    price_of_a_bit,
    quantised,
    rough_bits,
)
from jaxcode._encoding import encode, kept_codes
from jaxcode._scheme import Scheme, is_linear
from jaxcode.bounds._means import risk_bound
from jaxcode.decoders._decoder import is_built_in
from jaxcode.sets._codes import as_vectors
from jaxcode.solvers import BlockByBlock
from jaxcode.solvers._solver import applies

_TRIAL = 1024  # Rows on which the quantisations are compared.
_PROBES = 64  # Codes at which the weights' sensitivities are measured.
_FACTORS = (0.5, 1.0, 2.0, 4.0)


def by_description(scheme: Scheme, setting: Setting) -> Iterator[Claim]:
    """Try a few quantisations on some rows, and certify the best. Its bits pay for the choice."""
    if not is_built_in(scheme.decoder):
        return
    # A linear scheme's solvers are worth more than a projection, unless it has one already.
    scheme = (
        scheme
        if is_linear(scheme) or applies(BlockByBlock(), scheme)
        else setting.projected(scheme)
    )
    sample = setting.rows.take(slice(None, None, -(-setting.n // _TRIAL))).values
    found = jax.device_get(encode(scheme, sample, solver=setting.solver_for(scheme)))
    price = price_of_a_bit(setting.worst(scheme), float(found.errors.mean()), setting.n)
    if not (math.isfinite(price) and price > 0):
        return
    steps = grid_steps(
        scheme.replace(starts=None),
        as_vectors(scheme.codebook, kept_codes(found)[:_PROBES], setting.dtype),
        price,
    )
    decoders = [scheme.decoder, *(quantised(scheme.decoder, steps, own) for own in _FACTORS)]
    trials = [estimate(scheme.replace(decoder=own), sample, setting) for own in decoders]
    best = int(np.argmin(trials))
    if trials[best] < 1.2 * setting.to_beat:
        yield described(scheme.replace(decoder=decoders[best]), setting)


def estimate(scheme: Scheme, sample: np.ndarray, setting: Setting) -> float:
    """About what `described` would give, if the sample's errors are typical; or infinity."""
    worst = setting.worst(scheme)
    # Even with no error at all, these bits would leave this much.
    if not -worst * math.expm1(
        -rough_bits((scheme.codebook, scheme.decoder)) * math.log(2) / setting.n
    ) < min(setting.to_beat, 0.99 * worst):
        return math.inf
    try:
        surprise = len(write(scheme, setting.domain, 7 * setting.n)) * math.log(2) - math.log(
            setting.delta
        )
    except Unwritable:
        return math.inf
    errors = np.asarray(encode(scheme, sample, solver=setting.solver_for(scheme)).errors, float)
    if not np.isfinite(errors).all():
        return math.inf
    return risk_bound(errors, worst, surprise * len(sample) / setting.n)


def described(scheme: Scheme, setting: Setting) -> Claim:
    """The betting bound at delta 2^-bits. By Kraft's inequality, those sum to at most delta."""
    message = write(scheme, setting.domain)
    errors = setting.errors(scheme)
    surprise = len(message) * math.log(2) - math.log(setting.delta)
    upper = risk_bound(errors.upper, setting.worst(scheme), surprise)
    return Claim(upper, errors.empirical, scheme, "description length", message)
