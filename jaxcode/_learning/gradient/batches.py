"""Bring the rows of a round of gradient steps to the device, or find them there."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcode._core import entries, is_small_job, kernel, small_job, static_kernel
from jaxcode._learning.gradient.descent import Batch, Descent, Probes, State, descend, open_round
from jaxcode._learning.gradient.point_samples import PointSampler
from jaxcode._rows import Rows, Shards, on_host, padded_size, sharded_array
from jaxcode.sets._codes import Codes

_open_round = kernel(open_round)
# A small network's steps run as fast with the first level of the optimiser, which compiles sooner.
_descend = {light: static_kernel("size", light=light)(descend) for light in (False, True)}


def host_round(
    descent: Descent,
    state: State,
    data: Rows,
    codes: np.ndarray,
    batches: np.ndarray,
    sampler: PointSampler | None,
) -> tuple[State, Array]:
    """Take a step for each batch of row numbers, and update those rows' codes in place."""
    which, inverse = np.unique(batches, return_inverse=True)
    padded = np.resize(which, min(batches.size, padded_size(data.count)))
    places: Any = inverse.astype(np.int32)
    arrays: Any
    if sampler is None:
        arrays = *data.fetch(padded), codes[padded], data.fetch_context(padded)
    else:
        values, mask, points = sampler.draw(batches.ravel())
        arrays = values, mask, codes[padded], points, None, places.ravel()
        places = np.arange(batches.size, dtype=np.int32).reshape(batches.shape)
    probes = Probes(codes[batches[0]], entries(arrays[3], places[0]))
    block, places = jax.device_put((Batch(*arrays), places))
    state, metric, recoded = _open_round(descent, state, block, places, probes)
    steps = _descend[is_small_job()]
    with small_job(False):  # There are thousands of steps, whatever the number of rows.
        state, moved, estimate = steps(
            descent, state, metric, block._replace(codes=recoded), places, size=batches.shape[1]
        )
    codes[which] = np.asarray(moved)[: len(which)]
    return state, estimate


def sharded_round(
    descent: Descent, state: State, data: Rows, codes: np.ndarray, batches: np.ndarray
) -> tuple[State, Array]:
    """The same round, with each device taking the rows of each batch that it holds already."""
    rows = cast(Shards, data.values)
    parts = rows.layout.parts
    owners, places = rows.locate(batches)
    mine = owners[None] == np.arange(parts)[:, None, None]
    # Room for a device's usual part of a batch, and four standard deviations more.
    usual = batches.shape[1] / parts
    room = min(batches.shape[1], math.ceil(usual + 4 * math.sqrt(usual)))
    room = room if mine.sum(2).max() <= room else batches.shape[1]
    numbers = np.full((parts, len(batches) * room), -1)
    local = np.full((parts, len(batches), room), -1)
    for part in range(parts):
        which, inverse = np.unique(batches[mine[part]], return_inverse=True)
        numbers[part, : len(which)] = which
        local[part][np.arange(room) < mine[part].sum(1, keepdims=True)] = inverse
    numbers = numbers.ravel()
    places = np.where(numbers >= 0, rows.locate(numbers)[1], -1)
    cut = (
        rows.array,
        sharded_array(data.mask),
        sharded_array(data.context),
        places.astype(np.int32),
        codes[numbers],
        local.reshape(-1, room).astype(np.int32),
    )
    probes: Any = codes[batches[0]], data.fetch_context(batches[0])
    shared = descent, jax.tree.map(rows.layout.copy, state), Probes(*probes)
    (state, estimate), moved = rows.layout.apply(_on_each_device, shared, *cut)
    codes[numbers[numbers >= 0]] = on_host(moved)[numbers >= 0]
    return state, estimate


def _on_each_device(
    shared: tuple[Descent, State, Probes],
    rows: Array,
    mask: Array | None,
    context: Array | None,
    places: Array,
    codes: Codes,
    batches: Array,
) -> tuple[tuple[State, Array], Codes]:
    descent, state, probes = shared

    def gathered(whole: Array) -> Array:
        # Padding must not read a real row: one with no weight may be large enough to overflow.
        taken = jnp.where(places[:, None] >= 0, whole[places].reshape(len(places), -1), 0)
        return taken.astype(descent.unit.dtype)

    if context is not None:  # Padding needs one in which the decoder is finite.
        context = jnp.where(places[:, None] >= 0, gathered(context), probes.context[:1])  # type: ignore[index]
    block = Batch(gathered(rows), None if mask is None else gathered(mask), codes, context)
    state, metric, codes = open_round(descent, state, block, batches, probes)
    block = block._replace(codes=codes)
    state, codes, estimate = descend(descent, state, metric, block, batches, len(probes.codes))
    return (state, estimate), codes
