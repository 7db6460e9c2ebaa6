"""Where gradient training begins: the first codes, and a decoder in the data's units."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcode._core import Mask, cast_floats, divide, is_traced, kernel
from jaxcode._encoding import decode, encode, kept_codes
from jaxcode._learning.gradient.principal_codes import principal_placement, scattered_codes
from jaxcode._learning.principal_axes import Summary, moments
from jaxcode._origin import can_move, centred
from jaxcode._rows import Origin, Rows
from jaxcode._scheme import Scheme, is_linear
from jaxcode.decoders import Decoder
from jaxcode.decoders._budget import Limits, confine
from jaxcode.losses import Loss
from jaxcode.losses._loss import total_loss
from jaxcode.losses._standard import outputs_for
from jaxcode.sets import Set
from jaxcode.sets._codes import Codes, as_vectors
from jaxcode.sets._domain import centred_domain
from jaxcode.sets._set import nearest_to_zero
from jaxcode.solvers._default import rough_default

TRIAL_ROWS = 256  # Rows on which a decoder shows whether it has learned anything.
_ROUGH_STEPS = 16  # Training moves the codes anyway.


def trains_anywhere(scheme: Scheme, budget: object, optimizer: object) -> bool:
    """Whether moving the rows would only move the trained scheme with them.

    A budget limits the biases, and the user's optimizer may hold linear atoms to some place.
    """
    return budget is None and (optimizer is None or not is_linear(scheme)) and can_move(scheme)


def start_near(scheme: Scheme, origin: Origin | None) -> Scheme:
    """The scheme to train from, for rows less this origin.

    Outputs that lie near the origin move with the rows. Those of an untrained decoder lie near 0,
    and stay there.
    """
    if origin is None:
        return scheme
    code = nearest_to_zero(scheme.codebook, np.float32)
    output = np.ravel(decode(scheme.replace(domain=None), code))
    follows = abs(output - origin) < abs(output)
    start = centred(scheme, np.where(follows, origin, 0)) if follows.any() else scheme
    return start.replace(domain=centred_domain(scheme.domain, origin))


def open_training(
    scheme: Scheme,
    rows: Rows,
    summary: Summary,
    trial: Rows,
    key: PRNGKeyArray,
    limits: Limits | None,
    *,
    rescale: bool,
) -> tuple[Scheme, Codes]:
    """The scheme to train from, and a code for each row. `trial` is a few of them, flat.

    A decoder that has learned something keeps its own codes. For one that has not, they would be
    arbitrary, and principal scores are a far better layout to train towards.
    """
    solver = rough_default(scheme, max_steps=_ROUGH_STEPS)
    decoder = cast_floats(scheme.decoder, summary.mean.dtype)

    def keep() -> tuple[Decoder, Array]:
        return decoder, kept_codes(encode(scheme, rows, solver=solver))

    def lay_out() -> tuple[Decoder, Array]:
        if rows.context is not None:
            count = cast(int, rows.source.own_count)
            return decoder, scattered_codes(scheme.codebook, key, count, rows.dtype)
        placement = principal_placement(scheme.codebook, summary, key)
        few = as_vectors(scheme.codebook, placement.codes(trial.values), summary.mean.dtype)
        fitted = _in_units(decoder, summary, few, scheme.loss) if rescale else decoder
        return fitted, placement.codes(rows.values)

    learned: Any = scheme.starts is not None
    if not learned:
        found = encode(scheme, trial, solver=solver)
        spread = summary.spread if scheme.loss is None else _spread_under(scheme.loss, summary)
        learned = _has_learned(found.errors, found.codes, trial.mask, spread, scheme.codebook)
    if is_traced(learned):
        decoder, codes = lax.cond(learned, keep, lay_out)
    else:
        decoder, codes = keep() if learned else lay_out()
    # Scaling keeps the shape of an untrained layer, of which a projection might leave little.
    return scheme.replace(decoder=decoder if limits is None else confine(decoder, limits)), codes


@kernel
def _in_units(
    decoder: Decoder, data: Summary, codes: Float[Array, "sample k"], loss: Loss | None
) -> Decoder:
    """Bring an untrained decoder's outputs to the data's mean and a fifth of their spread."""
    outputs = moments(jax.vmap(decoder)(codes).reshape(len(codes), -1).astype(codes.dtype))
    gain = jnp.where(outputs.spread > 0, divide(data.spread, 5 * outputs.spread), 1)
    return decoder.rescaled(gain, outputs_for(loss, data.mean) - gain * outputs.mean)


@kernel
def _spread_under(loss: Loss, summary: Summary) -> Float[Array, ""]:
    """The root of the risk of the mean row."""
    return jnp.sqrt(
        jnp.mean(total_loss(loss, outputs_for(loss, summary.mean[None]), summary.rows, None))
    )


@kernel
def _has_learned(
    errors: Array, codes: Array, mask: Mask, spread: Array, codebook: Set
) -> Bool[Array, ""]:
    """Whether the scheme explains half of the variance, with more than a speck of its codebook."""
    # Filled entries add nothing to the spread, so only the size of the weights needs removing.
    weight = 1 if mask is None else divide(jnp.sum(mask), jnp.sum(mask > 0))
    explains = jnp.mean(errors) < 0.5 * weight * spread**2
    return explains & (jnp.linalg.norm(jnp.std(codes, 0)) > 1e-3 * codebook.diameter)
