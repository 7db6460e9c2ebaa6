"""Poisson's loss for nonnegative codes and atoms, at the cost of the nonzero counts alone.

For a line of counts z, the loss is sum(z log(z / f) - z) over its nonzeros, plus h @ totals, where
`totals` holds each atom's sum. A line is a row, or in training a column too. Its nonzeros are cut
into segments of one length, so that lines of any length share one kernel.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from jaxcode._core import LoopState, divide, in_order, kernel, profile, segment_summer, small_job
from jaxcode.losses._standard import LEAST_RATE

_SEGMENT = 32
_SWEEPS_PER_TEST = 4
_CHUNK_NUMBERS = 2**18  # Of gathered atoms, few enough to stay in a CPU's cache.


class _Chunk(NamedTuple):
    places: Int[Array, "length segments"]
    counts: Float[Array, "length segments"]
    weights: Float[Array, "length segments"] | None  # Those of a mask, if there is one.
    owners: Int[Array, " segments"]  # Each segment's line, numbered within the chunk.


class Effort(NamedTuple):
    """How far to take each line."""

    sweeps: int  # The most.
    shrink: float  # The least share of an entry that a step leaves.
    tolerance: float  # For the duality gap, as a share of the loss.


class Improved(NamedTuple):
    codes: Float[np.ndarray, "lines k"]
    losses: Float[np.ndarray, " lines"]
    settled: Bool[np.ndarray, " lines"]
    sweeps: Int[np.ndarray, " lines"]


class Lines:
    """The rows of a sparse matrix of counts, in chunks on the device."""

    def __init__(
        self, counts: sparse.csr_array, weights: np.ndarray | None, k: int, dtype: DTypeLike
    ) -> None:
        """`weights` has one for each stored count."""
        self._dtype = dtype
        lengths = np.diff(counts.indptr)
        pieces = np.maximum(-(-lengths // _SEGMENT), 1)
        ends = np.cumsum(pieces)
        numbers = _CHUNK_NUMBERS if profile().shares_host_memory else profile().chunk_numbers
        size = max(pieces.max(), min(ends[-1], numbers // (k * _SEGMENT)))
        size = 1 << int(size - 1).bit_length()
        self._runs: list[slice] = []
        while (start := self._runs[-1].stop if self._runs else 0) < len(ends):
            room = ends[start] - pieces[start] + size
            self._runs.append(slice(start, int(np.searchsorted(ends, room, "right"))))
        self._size = size
        # Rows and columns pad their tables alike, so that they share a compilation.
        self._spare = max(counts.shape) - counts.shape[1]

        def cut(run: slice) -> _Chunk:
            stored = slice(counts.indptr[run.start], counts.indptr[run.stop])
            firsts = _SEGMENT * (np.cumsum(pieces[run]) - pieces[run])
            shifts = firsts - (counts.indptr[run] - stored.start)
            slots = np.arange(stored.stop - stored.start) + np.repeat(shifts, lengths[run])

            def spread(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
                padded = np.zeros(size * _SEGMENT, dtype)
                padded[slots] = values[stored]
                return padded.reshape(size, _SEGMENT).T.copy()

            owners = np.repeat(np.arange(run.stop - run.start, dtype=np.int32), pieces[run])
            parts = (
                spread(counts.indices, np.int32),
                spread(counts.data, dtype),
                None if weights is None else spread(weights, dtype),
                np.pad(owners, (0, size - len(owners)), "edge"),
            )
            return _Chunk(*jax.device_put(parts))

        self._chunks = [cut(run) for run in self._runs]

    def improve(
        self,
        codes: Float[np.ndarray, "lines k"],
        atoms: Float[np.ndarray, "width k"],
        totals: Float[np.ndarray, "#lines k"],
        effort: Effort,
        free: Bool[np.ndarray, " k"] | None = None,
    ) -> Improved:
        """Sweep over each code's `free` entries, with a step of Newton's method on each."""
        totals = np.broadcast_to(totals, codes.shape)
        table = jax.device_put(np.pad(atoms.astype(self._dtype), ((0, self._spare), (0, 0))))
        free = np.ones(codes.shape[1], bool) if free is None else free
        settings = jax.device_put((free, effort))

        def run(piece: tuple[slice, _Chunk]) -> list[np.ndarray]:
            which, chunk = piece
            count = which.stop - which.start
            lines = np.zeros((2, codes.shape[1], self._size), self._dtype)
            lines[:, :, :count] = codes[which].T, totals[which].T
            return [np.asarray(x)[:count] for x in _improve(chunk, table, lines, *settings)]

        with small_job(False):
            parts = list(in_order(run, zip(self._runs, self._chunks, strict=True), threads=True))
        return Improved(*map(np.concatenate, zip(*parts, strict=True)))


@kernel
def _improve(
    chunk: _Chunk,
    table: Float[Array, "width k"],
    lines: Float[Array, "2 k lines"],
    free: Bool[Array, " k"],
    effort: Effort,
) -> tuple[Array, ...]:
    places, counts, weights, owners = chunk
    codes, totals = lines
    size = codes.shape[1]
    atoms = jnp.moveaxis(table.at[places].get(mode="promise_in_bounds"), 2, 0)
    masses = counts if weights is None else weights * counts
    least = jnp.where(counts > 0, LEAST_RATE * counts, 1)
    summer = segment_summer(owners, size)

    def by_line(*terms: Array) -> Array:
        # On a CPU, a product with ones is the fastest sum.
        return summer(jnp.stack([jnp.ones(_SEGMENT, term.dtype) @ term for term in terms], 1)).T

    def rates_of(codes: Array) -> Array:
        def add(rates: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            return rates + pair[0] * pair[1][owners][None], None

        return lax.scan(add, jnp.zeros_like(counts), (atoms, codes))[0]

    def step(rates: Array, entry: tuple[Array, ...]) -> tuple[Array, Array]:
        atom, code, total, moves = entry
        shares = atom / jnp.maximum(rates, least)
        pull, bend = by_line(masses * shares, masses * shares * shares)
        # This is Newton's step on 1 / pull = 1 / total, which is exact for a single count.
        move = jnp.where(bend > 0, divide(pull, bend) * (divide(pull, total) - 1), -code)
        move = jnp.where(moves, jnp.maximum(move, (effort.shrink - 1) * code), 0)
        return rates + move[owners][None] * atom, code + move

    def losses_of(codes: Array, rates: Array) -> Array:
        floored = jnp.maximum(rates, least)
        logarithms = jnp.log(jnp.where(counts > 0, counts, 1) / floored)
        (terms,) = by_line(masses * (logarithms - 1 + (floored - rates) / least))
        return jnp.maximum(terms + jnp.sum(codes * totals, 0), 0)

    def is_settled(codes: Array, rates: Array) -> Array:
        """Scaled by the largest of pull / total, the ratios z / f are a feasible dual point."""
        ratios = masses / jnp.maximum(rates, least)
        pulls = lax.map(lambda atom: by_line(atom * ratios)[0], atoms)
        explained = jnp.sum(codes * pulls, 0)
        largest = jnp.max(divide(pulls, totals), 0)
        gap = jnp.sum(codes * totals, 0) - explained
        gap += explained * jnp.log(jnp.where(largest > 0, largest, 1))
        gap = jnp.where((explained == 0) & (largest > 0), jnp.inf, gap)
        rounding = 8 * jnp.finfo(gap.dtype).eps * explained
        return gap <= effort.tolerance * losses_of(codes, rates) + rounding

    def sweep(state: LoopState) -> LoopState:
        taken, codes, rates, busy, sweeps = state
        rates, codes = lax.scan(step, rates, (atoms, codes, totals, free[:, None] & busy[None]))
        rates, settled = lax.cond(
            (effort.tolerance > 0) & (taken % _SWEEPS_PER_TEST == _SWEEPS_PER_TEST - 1),
            lambda: (fresh := rates_of(codes), is_settled(codes, fresh)),
            lambda: (rates, ~busy),
        )
        return taken + 1, codes, rates, busy & ~settled, sweeps + busy

    start = jnp.int32(0), codes, rates_of(codes), jnp.ones(size, bool), jnp.zeros(size, jnp.int32)
    _, codes, rates, busy, sweeps = lax.while_loop(
        lambda state: (state[0] < effort.sweeps) & jnp.any(state[3]), sweep, start
    )
    return codes.T, losses_of(codes, rates), ~busy, sweeps
