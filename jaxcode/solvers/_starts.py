"""Where a row's searches begin: at `init`, at the encoder's guess, or at the nearest starts."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._arguments import whole
from jaxcode._core import Mask, argmin, branch, profile, static, where
from jaxcode._rows import in_blocks
from jaxcode._scheme import (
    Scheme,
    activations,
    objective,
    operations,
    over_rows,
    start_codes,
    usual_starts,
)
from jaxcode.decoders._context import given
from jaxcode.decoders._decoder import has_layers
from jaxcode.losses._loss import family, total_loss
from jaxcode.sets._codes import as_vectors
from jaxcode.solvers._iterate import update_rows
from jaxcode.solvers._proposals import is_current, proposed
from jaxcode.solvers._solver import Batch, BatchSpec, Iterative, Solver

PROBES = 16  # Starts decoded to learn the decoder's scale and curvature.
# A cheap decoder gets more starts than usual: as many as take this much arithmetic to decode,
_START_OPERATIONS = 2**22
_MOST_STARTS = 2**13
_STARTS_PER_AXIS = 16  # or as make a grid this fine.
_LEAST_IN_CONTEXT = 32  # Each row decodes its own starts then, so a costly decoder has only these.


class Starts(NamedTuple):
    """Members of the codebook and their outputs; or neither, where an encoder may serve."""

    codes: Float[Array, "starts k"] | None
    outputs: Float[Array, "starts d"] | None  # None if searches begin at `init`, or in a context.
    current: Bool[Array, ""] | None = None  # Whether the encoder knows the decoder, if in doubt.


class Multistart(Iterative):
    """A solver that goes downhill from the scheme's starts."""

    restarts: int = static(default=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(restarts=whole("restarts", self.restarts, 0))

    def _takes_context(self) -> bool:
        return True

    def _prepare_starts(self, scheme: Scheme, spec: BatchSpec) -> Starts:
        if spec.has_context:
            count = max(_affordable_starts(scheme), _LEAST_IN_CONTEXT, self.restarts + 1)
            least = count if scheme.starts is None else self.restarts + 1
            codes = start_codes(scheme, spec.dtype, least)
            places = np.linspace(0, len(codes) - 1, min(count, len(codes))).round().astype(int)
            return Starts(codes[places], None)
        if scheme.encoder is None or spec.has_mask or self.restarts or scheme.loss is not None:
            return self._decode_starts(scheme, spec)
        current = is_current(scheme)
        return Starts(None, None, None if current is True else jnp.asarray(current))

    def _decode_starts(self, scheme: Scheme, spec: BatchSpec) -> Starts:
        least = max(PROBES, self.restarts + 1)
        needed = not spec.has_init or self.restarts > 0
        # A small network's search is so short that comparing more starts would be most of its time.
        if needed and scheme.starts is None and not (scheme.loss or has_layers(scheme.decoder)):
            usual = usual_starts(scheme.width + scheme.codebook.dim)
            least = max(least, usual, _affordable_starts(scheme))
        codes = start_codes(scheme, spec.dtype, least)
        return Starts(codes, over_rows(scheme, scheme.row, codes) if needed else None)

    def _first_codes(
        self, scheme: Scheme, starts: Starts, batch: Batch, copies: int = 1
    ) -> Float[Array, "rows searches k"]:
        """Where each of a row's searches begins, if there are `copies` times as many as asked for.

        `init` or the encoder's guess serves the first `copies` of them.
        """
        rows, init = batch.rows, batch.init
        searches = copies * (self.restarts + 1)
        if init is not None:
            first = jnp.repeat(as_vectors(scheme.codebook, init, rows.dtype)[:, None], copies, 1)
            if not self.restarts:
                return first
        if starts.codes is None:
            return branch(
                True if starts.current is None else starts.current,
                lambda: jnp.repeat(proposed(scheme, rows)[:, None], copies, 1),
                lambda: self._first_codes(
                    scheme, self._decode_starts(scheme, batch.spec), batch, copies
                ),
            )
        nearest = nearest_starts(scheme, starts.codes, starts.outputs, batch, searches)
        codes = starts.codes.at[nearest].get(mode="clip", wrap_negative_indices=False)
        if init is None:
            return codes
        return jnp.concatenate([first, codes[:, : searches - copies]], 1)


def _affordable_starts(scheme: Scheme) -> int:
    k = scheme.codebook.dim
    affordable = _START_OPERATIONS // max(operations(scheme), 4 * (scheme.width + k))
    return int(min(affordable, _MOST_STARTS, _STARTS_PER_AXIS ** min(k, 8)))


def nearest_starts(
    scheme: Scheme,
    codes: Float[Array, "starts k"] | None,
    outputs: Float[Array, "starts d"] | None,
    batch: Batch,
    groups: int = 1,
) -> Int[Array, "rows groups"]:
    """Deal the starts into groups, and find each row's best in each.

    That is cheaper than ranking the starts, and spreads the searches more widely. The codes are
    only needed for a prior, or for rows that have a context, in which there are no outputs yet.
    """
    plain = scheme.loss is None and scheme.prior is None
    count = len(jax.tree.leaves((codes, outputs))[0])
    # The group of a start is its number modulo `groups`, so stored starts are shared out evenly.
    order = jnp.minimum(jnp.arange(-(-count // groups) * groups), count - 1)
    order = order.reshape(-1, groups).T
    if groups > 1:
        codes, outputs = jax.tree.map(lambda part: part[order.ravel()], (codes, outputs))

    def search(block: tuple[Array, Mask]) -> Array:
        assert outputs is not None
        values = (
            _distances(outputs, *block) if plain else _objectives(scheme, codes, outputs, *block)
        )
        values = values.reshape(len(values), groups, -1)
        return argmin(values) if plain else jnp.argmin(values, -1).astype(jnp.int32)

    if batch.context is None:
        places = in_blocks(search, (batch.rows, batch.mask), order.size)
    else:
        assert codes is not None
        places = _nearest_in_context(scheme, codes, batch, groups)
    return places if groups == 1 else order[jnp.arange(groups)[None], places]


def _nearest_in_context(
    scheme: Scheme, codes: Float[Array, "starts k"], batch: Batch, groups: int
) -> Int[Array, "rows groups"]:
    def nearest(row: tuple[Array, Mask, Array | None], _: Array) -> Array:
        own = given(scheme, row[2])
        values = over_rows(scheme, lambda code: objective(own, code, *row[:2]), codes)
        values = where(jnp.isnan(values), jnp.inf, values)
        return jnp.argmin(values.reshape(groups, -1), 1).astype(jnp.int32)

    block = max(1, profile().tangents.numbers // (len(codes) * activations(scheme)))
    first = jnp.zeros((len(batch.rows), groups), jnp.int32)
    return update_rows(nearest, (batch.rows, batch.mask, batch.context), first, batch.wanted, block)


def _distances(
    outputs: Float[Array, "starts d"], rows: Float[Array, "rows d"], mask: Mask
) -> Float[Array, "rows starts"]:
    """Half the squared distances, less a constant for each row."""
    # Measured from the shortest output, neither an offset nor a far output costs digits.
    squares = jnp.sum(outputs**2, 1)
    centre = outputs[jnp.argmin(where(jnp.isnan(squares), jnp.inf, squares))][None]
    outputs, rows = outputs - centre, centre - rows
    squares = jnp.sum(outputs**2, 1, keepdims=True) / 2
    finite = jnp.isfinite(squares)
    outputs = where(finite, outputs, 0)
    if mask is not None:
        rows, outputs = jnp.c_[mask * rows, mask], jnp.c_[outputs, outputs**2 / 2]
    return rows @ outputs.T + where(finite, squares if mask is None else 0 * squares, jnp.inf).T


def _objectives(
    scheme: Scheme,
    codes: Float[Array, "starts k"] | None,
    outputs: Float[Array, "starts d"],
    rows: Float[Array, "rows d"],
    mask: Mask,
) -> Float[Array, "rows starts"]:
    prior = scheme.prior
    penalties = 0 if prior is None or codes is None else prior.noise * prior.surprise(codes)

    def of_row(pair: tuple[Array, Mask]) -> Array:
        values = (
            jax.vmap(lambda output: total_loss(scheme.loss, output, *pair))(outputs) + penalties
        )
        return where(jnp.isnan(values), jnp.inf, values)

    size = max(1, profile().chunk_numbers // outputs.size)
    return lax.map(of_row, (rows, mask), batch_size=min(size, len(rows)))


def takes_proposals(solver: Solver, scheme: Scheme) -> bool:
    """Whether the solver would descend from a start that an encoder proposes."""
    return hasattr(solver, "_first_codes") and family(scheme.loss) == "squared"
