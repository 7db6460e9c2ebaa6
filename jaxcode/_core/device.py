"""The sizes and choices that depend on the kind of device, in one profile.

A CPU wants its temporaries in cache, and small enough for the allocator to keep them. An
accelerator wants few, large operations.

On a GPU the host tests each loop of unknown length and picks each branch, a scatter-add rounds
differently from run to run, and CUDA decomposes a batch of matrices past 32 x 32 one at a time.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Budget:
    """A limit on what a loop holds at once: so many items, and so many numbers in all."""

    items: int
    numbers: int

    def count(self, numbers_each: int, least: int = 1) -> int:
        """How many items fit, if each takes `numbers_each` numbers."""
        return max(least, min(self.items, self.numbers // numbers_each))


@dataclasses.dataclass(frozen=True)
class Profile:
    """How to cut up work for one kind of device.

    Attributes:
        chunk_numbers: the size of each temporary array of a chunk of rows.
        chunk_threads: the most chunks that run side by side.
        search_rows: the rows that a local search advances together.
        admm_rows: the rows that ADMM advances together; None for the whole chunk.
        pursuit_rows: the rows that matching pursuit advances together.
        finish_rows: the rows that a solver's slower second method takes together.
        tangents: the columns of Jacobians that Gauss-Newton steps hold together.
        doubtful_rows: the rows whose nearest point is settled by exact distances together.
        tile_points: the points in one tile of a transport sweep.
        field_points: the points of one row at which a field is evaluated together.
        lone_tableau: a row whose active-set tableau has this many numbers is solved alone, since
            it loses by waiting for others; None for never.
        unrolled_taps: a convolution with at most this many taps is a sum of shifted products.
        skips_optimiser: whether a small job is compiled without the optimiser.
        avoids_triton: whether matrix products are left to cuBLAS, which spares compiling them.
        shares_host_memory: whether NumPy can view the device's arrays without a copy.
        has_float64: whether the device computes in float64.
        capacity: the device's bytes of memory, as assumed for one that does not report them.
        held_numbers: what a decoder's activations may take, over all the rows in progress.
        steps_per_test: the steps that a loop takes between tests, each of which is a wait.
        serial_steps: whether a chain of tiny operations costs no more than their arithmetic.
        scatter_adds: whether adding into shared entries is fast, and rounds alike in every run.
        dense_pairs: the most pairs of points over which Sinkhorn's iterations are a cheap start.
    """

    chunk_numbers: int
    chunk_threads: int
    search_rows: int
    admm_rows: Budget | None
    pursuit_rows: Budget
    finish_rows: Budget
    tangents: Budget
    doubtful_rows: Budget
    tile_points: int
    field_points: int
    lone_tableau: int | None
    unrolled_taps: int
    skips_optimiser: bool
    avoids_triton: bool
    shares_host_memory: bool
    has_float64: bool
    capacity: int
    held_numbers: int
    steps_per_test: int
    serial_steps: bool
    scatter_adds: bool
    dense_pairs: int

    def fitting(self, numbers_each: int, most: int) -> int:
        """How many rows may be in progress, up to `most`, if each holds so many numbers."""
        return Budget(most, self.held_numbers).count(numbers_each)

    def within(self, numbers: int) -> Profile:
        """The profile for a working memory of so many numbers."""

        def capped(budget: Budget) -> Budget:
            return Budget(budget.items, min(budget.numbers, numbers // 8))

        return dataclasses.replace(
            self,
            held_numbers=numbers // _HELD_SHARE,
            chunk_numbers=min(self.chunk_numbers, numbers // 16),
            admm_rows=self.admm_rows and capped(self.admm_rows),
            pursuit_rows=capped(self.pursuit_rows),
            finish_rows=capped(self.finish_rows),
            tangents=capped(self.tangents),
            doubtful_rows=capped(self.doubtful_rows),
            tile_points=min(self.tile_points, math.isqrt(numbers // 16)),
        )


CPU = Profile(
    chunk_numbers=2**20,
    chunk_threads=4,
    search_rows=128,
    admm_rows=Budget(2048, 2**13),
    pursuit_rows=Budget(256, 2**18),
    finish_rows=Budget(64, 2**19),
    tangents=Budget(1024, 2**22),
    doubtful_rows=Budget(8, 2**20),
    tile_points=1024,
    field_points=1024,
    lone_tableau=2**13,
    unrolled_taps=27,
    skips_optimiser=True,
    avoids_triton=False,
    shares_host_memory=True,
    has_float64=True,
    capacity=2**34,
    held_numbers=2**27,
    steps_per_test=1,
    serial_steps=True,
    scatter_adds=True,
    dense_pairs=0,
)
GPU = Profile(
    chunk_numbers=2**26,
    chunk_threads=1,
    search_rows=4096,
    admm_rows=None,
    pursuit_rows=Budget(2**16, 2**24),
    finish_rows=Budget(4096, 2**27),
    tangents=Budget(2**14, 2**27),
    doubtful_rows=Budget(256, 2**27),
    tile_points=4096,
    field_points=2**15,
    lone_tableau=None,
    unrolled_taps=0,
    skips_optimiser=False,
    avoids_triton=True,
    shares_host_memory=False,
    has_float64=True,
    capacity=2**34,
    held_numbers=2**28,
    steps_per_test=4,
    serial_steps=False,
    scatter_adds=False,
    dense_pairs=2**28,
)
TPU = dataclasses.replace(GPU, has_float64=False, avoids_triton=False)

# Any other accelerator is treated as a TPU, which assumes the least.
_BY_PLATFORM = {"cpu": CPU, "gpu": GPU}
# JAX keys its caches on this, so a kernel that was traced for one profile never serves another.
_override = jax.make_user_context(None)
_working_bytes = jax.make_user_context(None)
_LEAST_BYTES = 2**20
_WORKING_SHARE = 4  # By default, work takes at most one part in this many of a device's memory.
# Activations get one part in this many of that. A chunk's temporaries and XLA's own take the rest.
_HELD_SHARE = 4


def profile() -> Profile:
    """The profile of JAX's default device, unless `using_profile` has set another."""
    device = jax.default_device.value
    platform = getattr(device, "platform", device or jax.default_backend())
    usual = _override.value or _BY_PLATFORM.get(platform, TPU)
    if usual.shares_host_memory and _working_bytes.value is None:
        return usual
    return _fitted(usual, default_device(), _working_bytes.value, jax.enable_x64.value)


@functools.lru_cache
def _fitted(usual: Profile, device: Any, nbytes: int | None, x64: bool) -> Profile:
    capacity = (device.memory_stats() or {}).get("bytes_limit") or usual.capacity
    itemsize = 8 if x64 else 4
    numbers = min(_HELD_SHARE * usual.held_numbers, capacity // _WORKING_SHARE // itemsize)
    fitted = usual.within(numbers if nbytes is None else nbytes // itemsize)
    return dataclasses.replace(fitted, capacity=capacity)


def default_device() -> Any:
    """The device on which JAX puts a new array."""
    device = jax.default_device.value
    return device if hasattr(device, "platform") else jax.local_devices(backend=device)[0]


def committed_device(array: object) -> Any:
    """The one device to which an array is committed, if there is one and no mesh is set."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return None
    alone = array.committed and len(array.devices()) == 1 and array.is_fully_addressable
    return next(iter(array.devices())) if alone and jax.sharding.get_abstract_mesh().empty else None


def free_bytes() -> int:
    """About how much of the default device's memory is not in use."""
    return profile().capacity - (default_device().memory_stats() or {}).get("bytes_in_use", 0)


def working_memory(nbytes: float) -> AbstractContextManager[None]:
    """A context in which work is cut into pieces that take about this much memory on a device.

    That covers a decoder's activations and gradients, and the solvers' own arrays. It leaves out
    the rows, the weights, the result and a batch of gradient training. A piece is at least one row.
    The default is 2 GB on a CPU, and on an accelerator a quarter of its memory, up to 4 GB.
    Under a budget, a CPU takes one piece at a time, and `jit` compiles again for each new value.

    Args:
        nbytes: at least 2^20.

    Returns:
        A context manager.

    >>> import jaxcode as jc
    >>> with jc.working_memory(50e6):
    ...     float(jc.kmeans([[0.0], [1.0]], 1, key=0).risk)
    0.25
    """
    if not isinstance(nbytes, Real) or not _LEAST_BYTES <= nbytes < math.inf:
        raise ValueError(f"nbytes must be a number of bytes of at least 2^20, not {nbytes!r}")
    return _working_bytes(int(nbytes))


def using_profile(chosen: Profile | None) -> AbstractContextManager[None]:
    """A context in which kernels are built for this profile; with None, for the device's own."""
    return _override(chosen)
