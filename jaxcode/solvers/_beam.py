"""A quantizer's search: a beam through its stages, then its trellises, then its network."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._arguments import whole
from jaxcode._core import Mask, argmin, choose, magnitude, squared_error, static
from jaxcode._rows import in_blocks
from jaxcode._scheme import Scheme, over_rows, quantizer_of
from jaxcode.decoders._quantizer import Quantizer, as_quantizer, is_own_grid, row_for, table_sum
from jaxcode.solvers._solver import Batch, BatchSpec, Solution, Solver
from jaxcode.solvers._status import Status
from jaxcode.solvers._viterbi import best_strings

_PER_FINALIST = 4  # One in this many of the beam's sums goes on through the trellises.
_WIDEST = 1024
_MASKED_ROUNDS = 3


class _Found(NamedTuple):
    indices: Int[Array, "rows factors"]
    sums: Float[Array, "rows d"]
    errors: Float[Array, " rows"]


class Beam(Solver):
    """For a `decoders.Quantizer`: beam search through its stages, and Viterbi's algorithm after.

    A quarter of the beam goes through the trellises, and the code with the least true error wins.
    With a network or a mask, the row is moved by the gradient of that error and quantised again:
    for a network once from a width of 4, twice from 16, and so on; and three times for a mask.

    A product quantizer, a lone stage, and a lone trellis with one gain are solved exactly.
    Otherwise the status is `Status.APPROXIMATE`.

    Attributes:
        width: the one dial, from 1, which is greedy and fastest, to 1,024. Time grows about in
            proportion. By default it is the decoder's `beam`.

    References:
        - Babenko and Lempitsky (2014), Additive quantization for extreme vector compression.
        - Viterbi (1967), Error bounds for convolutional codes and an asymptotically optimum
          decoding algorithm.
    """

    width: int | None = static(default=None)

    def __post_init__(self) -> None:
        if self.width is not None:
            self._set(width=whole("width", self.width))
            if self.width > _WIDEST:
                raise ValueError(f"width must be at most {_WIDEST}, not {self.width}")

    def objection(self, scheme: Scheme) -> str | None:
        decoder = as_quantizer(scheme.decoder)
        if decoder is None or not is_own_grid(decoder, scheme.codebook):
            return "Beam needs a Quantizer as the decoder, on the codebook Grid(decoder.sizes)"
        return None

    def numbers_per_row(self, scheme: Scheme) -> int:
        return scheme.width * _finalists(self._width(quantizer_of(scheme)))

    def prepare(self, scheme: Scheme, spec: BatchSpec) -> tuple[Quantizer, Float[Array, ""]]:
        # In a unit of the tables' own size, no score overflows or underflows.
        decoder = quantizer_of(scheme)
        sizes = [trellis.gains.max() * abs(trellis.tables).max() for trellis in decoder.trellises]
        unit = magnitude(jnp.stack([abs(decoder.centres).max(initial=0), *sizes]))
        trellises = tuple(
            trellis.replace(gains=trellis.gains / unit) for trellis in decoder.trellises
        )
        return decoder.replace(centres=decoder.centres / unit, trellises=trellises), unit

    def solve(self, scheme: Scheme, prepared: tuple[Quantizer, Array], batch: Batch) -> Solution:
        decoder = quantizer_of(scheme)
        scaled, unit = prepared
        width = self._width(decoder)
        rows = batch.rows
        # Weights of at most 1 make the plain distance from the moved row a majorant of the error.
        mask = None if batch.mask is None else batch.mask / magnitude(batch.mask, 1)

        def error(y: Array, row: Array, mask: Mask) -> Float[Array, ""]:
            output = row_for(decoder, unit * y)
            output = output if scheme.domain is None else scheme.domain.project(output)
            return squared_error((row - output) / unit, mask)

        def attempt(targets: Float[Array, "rows d"]) -> _Found:
            indices, residuals = _candidates(scaled, targets, width)
            sums = targets[:, None] - residuals
            errors = over_rows(scheme, jax.vmap(error, (0, None, None)), sums, rows, mask)
            best = jnp.arange(len(rows)), jnp.argmin(errors, 1) if sums.shape[1] > 1 else 0
            return _Found(indices[best], sums[best], errors[best])

        def again(_: Array, state: tuple[_Found, Array]) -> tuple[_Found, Array]:
            best, targets = state
            found = attempt(targets)
            slopes = over_rows(scheme, jax.grad(error), found.sums, rows, mask)
            return choose(found.errors < best.errors, found, best), found.sums - slopes / 2

        targets = (rows - decoder.mean[None]) / unit
        targets = targets if mask is None else jnp.where(mask > 0, targets, 0)
        rounds = 1 if decoder.network is None else (width.bit_length() + 1) // 2
        rounds += 0 if mask is None else _MASKED_ROUNDS
        if rounds == 1 and batch.init is None:
            best = attempt(targets)
        else:
            start = _Found(
                jnp.zeros((len(rows), decoder.code_dim), jnp.int32),
                targets,
                jnp.full(len(rows), jnp.inf, rows.dtype),
            )
            if batch.init is not None:
                sums = jax.vmap(table_sum, (None, 0))(scaled, batch.init)
                start = _Found(batch.init, sums, over_rows(scheme, error, sums, rows, mask))
            best, _ = lax.fori_loop(0, rounds, again, (start, targets))
        exact = _is_exact(decoder) and mask is None and scheme.domain is None
        status = jnp.full(len(rows), Status.CONVERGED if exact else Status.APPROXIMATE, jnp.int32)
        return Solution(best.indices, status, jnp.full_like(status, rounds))

    def _width(self, decoder: Quantizer) -> int:
        return self.width or decoder.beam


def _finalists(width: int) -> int:
    return max(1, width // _PER_FINALIST)


def _is_exact(decoder: Quantizer) -> bool:
    parts = len(decoder.centres) + sum(len(trellis.gains) for trellis in decoder.trellises)
    return parts == 1 and decoder.network is None and decoder.limits is None


def _candidates(
    decoder: Quantizer, rows: Float[Array, "rows d"], width: int
) -> tuple[Int[Array, "rows finalists factors"], Float[Array, "rows finalists d"]]:
    """A few codes for each row, and what their table sums leave of it."""
    width = min(width, decoder.centres.shape[1] ** len(decoder.centres))
    labels, residuals = beam_search(decoder.centres, rows, width, _finalists(width))
    shape = residuals.shape
    residuals = residuals.reshape(-1, shape[2])
    parts = [labels]
    for trellis in decoder.trellises:
        strings = best_strings(trellis, residuals @ trellis.axes.T)
        residuals -= jax.vmap(trellis)(strings)
        parts.append(strings.reshape(*shape[:2], -1))
    return jnp.concatenate(parts, 2), residuals.reshape(shape)


def extend_beam(
    residuals: Float[Array, "rows held d"], stage: Float[Array, "size d"], width: int
) -> tuple[Float[Array, "rows width d"], Int[Array, "rows width"]]:
    """The least residuals after one more stage, and each one's parent * size + centre."""
    (count, held, d), size = residuals.shape, len(stage)
    products = (residuals.reshape(-1, d) @ stage.T).reshape(count, held, size)
    scores = jnp.sum(stage**2, 1)[None, None] / 2 - products
    if width == 1:
        choices = argmin(scores)
        return residuals - stage[choices], choices
    scores += jnp.sum(residuals**2, 2, keepdims=True) / 2
    _, choices = lax.top_k(-scores.reshape(count, -1), min(width, held * size))
    parents = residuals[jnp.arange(count)[:, None], choices // size]
    return parents - stage[choices % size], choices


def beam_search(
    centres: Float[Array, "stages size d"], rows: Float[Array, "rows d"], width: int, kept: int
) -> tuple[Int[Array, "rows kept stages"], Float[Array, "rows kept d"]]:
    """Keep the `width` best partial sums after each stage, and give the best `kept` at the end."""
    stages, size, d = centres.shape
    if stages == 0:
        return jnp.zeros((len(rows), 1, 0), jnp.int32), rows[:, None]

    extend = functools.partial(extend_beam, width=width)

    def back(places: Array, choices: Array) -> tuple[Array, Array]:
        chosen = jnp.take_along_axis(choices, places, 1)
        return chosen // size, chosen % size

    def search(block: Array) -> tuple[Array, Array]:
        residuals = block[:, None]
        opening: list[Array] = []
        while residuals.shape[1] < width and len(opening) < stages:  # The beam is still filling.
            residuals, choices = extend(residuals, centres[len(opening)])
            opening.append(jnp.pad(choices, [(0, 0), (0, width - choices.shape[1])])[None])
        residuals, later = lax.scan(extend, residuals, centres[len(opening) :])
        best = jnp.broadcast_to(jnp.arange(kept, dtype=jnp.int32), (len(block), kept))
        _, labels = lax.scan(back, best, jnp.concatenate([*opening, later]), reverse=True)
        return labels.transpose(1, 2, 0), residuals[:, :kept]

    return in_blocks(search, rows, 2 * width * max(size, d))
