"""A neural field in one call."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import as_key, generator
from jaxcode._binding import in_context, with_rows
from jaxcode._core import public, require_concrete
from jaxcode._learning.gradient.point_samples import sampler_for
from jaxcode._learning.gradient.principal_codes import scattered_codes
from jaxcode._learning.gradient.trainer import Options, Trainer
from jaxcode._learning.progress import Callback
from jaxcode._learning.result import Fit
from jaxcode._learning.units import Units
from jaxcode._rows import Rows, as_array, for_training, on_host
from jaxcode._scheme import Scheme, expect_job
from jaxcode.decoders import Field
from jaxcode.losses import Loss
from jaxcode.losses._loss import column_weights
from jaxcode.losses._standard import as_loss, outputs_for, takes_logits
from jaxcode.sets import Ball

_BATCH = 64
_LONGEST_PLAN = 2  # Fields with no noise go on gaining for as long as they are trained.
_GAIN = 1 / 3  # For less, a closer fit of whole rows rebuilds them no better from a few points.
_CYCLES_PER_POINT = 0.4  # Along an axis. Past Nyquist's 0.5, a feature is free between the points.
_MOST_CYCLES = 32
_LOGIT_SCALE = 4.0


@public
def neural_field(
    values: Float[ArrayLike, "rows m *channels"],
    k: int,
    *,
    points: Float[ArrayLike, "*rows m dim"],
    key: PRNGKeyArray | int,
    mask: ArrayLike | None = None,
    hidden: Sequence[int] = (64, 64, 64),
    steps: int | None = None,
    loss: Loss | str | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Fit:
    """Learn a family of functions, each of which was seen at its own points, as codes of length k.

    It trains a `decoders.Field` and a code for each row together, by the gradient method of `fit`.
    Each step takes 64 rows, and a random sample of their points. To rebuild a new row from a few
    points, call `encode` with them as its `context` and `prior=True`, and `decode` at any others.

    Args:
        values: of shape (rows, m), or (rows, m, channels).
        k: the length of a code.
        points: of shape (rows, m, dim), or (m, dim) if all rows share them.
        key: a JAX key or an integer.
        mask: true where a point was observed, or each channel of it; or their weights. Rows that
            have fewer points are padded to m, and their padding may hold anything.
        hidden: the widths of the hidden layers.
        steps: how many batches to train on. The default is five passes and at least 1,500 batches,
            doubled once if their second half cuts the error on held-out rows by a third.
        loss: any of `jaxcode.losses` that has no weights; for occupancies, "bernoulli".
        callback, progress: as for `fit`.

    Returns:
        A `Fit` whose scheme has the codebook `Ball(k)`, a `Field` as its decoder, and a prior.

    References:
        Park et al. (2019), DeepSDF: learning continuous signed distance functions for shape
        representation.

    >>> import jaxcode as jc
    >>> times = np.random.default_rng(0).random((30, 8, 1))
    >>> lines = np.linspace(-1, 1, 30)[:, None] * times[..., 0]
    >>> scheme = jc.neural_field(lines, 1, points=times, key=0, hidden=(16,), steps=300).scheme
    >>> found = jc.encode(scheme, [[0.25]], context=[[0.5]], prior=True)
    >>> f"{jc.decode(scheme, found, context=[[0.8]])[0, 0]:.1f}"
    '0.4'
    """
    require_concrete("neural_field", values, points, mask)
    key, loss = as_key(key), as_loss(loss)
    if column_weights(loss) is not None:
        raise ValueError("a field's rows have no columns to weigh; pass the weights as mask")
    bare = Rows.of(values, "values").whole(gaps=True)
    bare = dataclasses.replace(bare, columns=None)
    places = as_array(points, "points")
    _require_matching(bare.values.shape, places.shape)
    dim, (length, *channels) = places.shape[-1], bare.row_shape

    def field(count: float) -> Field:
        cycles = min(_CYCLES_PER_POINT * count ** (1 / dim), _MOST_CYCLES)
        sizes = {"channels": next(iter(channels), None), "hidden": hidden, "cycles": cycles}
        return Field(k, dim, key=key, **sizes)  # type: ignore[arg-type]

    _, given = with_rows(Scheme(Ball(k), field(length)), bare, mask=mask, context=places)
    units = Units(for_training(given, gaps=True), False, loss)
    seen = np.array(True) if given.mask is None else on_host(given.mask) > 0
    seen = np.broadcast_to(seen, bare.values.shape).reshape(len(given), length, -1)
    decoder = _in_units(field(seen.any(2).sum(1).mean()), given, seen, loss)
    scheme = in_context(Scheme(Ball(k), decoder, loss=loss), given.form)
    expect_job(scheme, units.rows)
    random = generator(key)
    options = Options(
        steps=steps,
        batch_size=_BATCH,
        callback=callback,
        progress=progress,
        sampler=sampler_for(scheme, given, random),
        longest=_LONGEST_PLAN,
        gain=_GAIN,
    )
    trainer = Trainer(units.rows, random, options)
    codes = np.asarray(scattered_codes(scheme.codebook, key, len(given), given.dtype))
    with trainer.training(validate=True):
        return units.result(trainer.finish(trainer.prolong(trainer.begin(scheme, codes))))


def _require_matching(values: tuple[int, ...], points: tuple[int, ...]) -> None:
    if len(values) not in (2, 3):
        raise ValueError(f"values must have shape (rows, m) or (rows, m, channels), not {values}")
    rows, length = values[:2]
    lacks_axis = points in ((rows, length), (length,)) and length > 1
    if lacks_axis or points[:-1] not in ((rows, length), (1, length), (length,)):
        hint = "; for points on a line, pass points[..., None]" * lacks_axis
        raise ValueError(
            f"points must have shape ({rows}, {length}, dim), or ({length}, dim) if all rows share "
            f"them, not {points}{hint}"
        )


def _in_units(field: Field, rows: Rows, seen: np.ndarray, loss: Loss | None) -> Field:
    """Give a new field the range of the observed points, and the mean and spread of the values."""
    if not (counts := seen.sum((0, 1))).all():
        raise ValueError(f"channel {np.argmin(counts)} of values has no observed entry")
    values = on_host(rows.values).reshape(seen.shape)
    points = on_host(rows.context).reshape(-1, seen.shape[1], field.dim)
    points = np.broadcast_to(points, (len(rows), *points.shape[1:]))
    counted = seen.any(2, keepdims=True)
    low = points.min((0, 1), where=counted, initial=np.inf).astype(float)
    high = points.max((0, 1), where=counted, initial=-np.inf).astype(float)
    with np.errstate(all="ignore"):
        mean, spread = (moment((0, 1), float, where=seen) for moment in (values.mean, values.std))
    arrays = {
        "centre": low / 2 + high / 2,
        "extent": np.where(high > low, high / 2 - low / 2, 1),
        "scale": np.full_like(spread, _LOGIT_SCALE) if takes_logits(loss) else spread,
        "shift": outputs_for(loss, mean),
    }
    return field.replace(
        **jax.device_put({name: x.astype(rows.dtype) for name, x in arrays.items()})
    )
