"""The sizes and choices that depend on the kind of device, in one profile.

A CPU wants its temporaries in cache, and small enough for the allocator to keep them. An
accelerator wants few, large operations.
"""

import dataclasses
from contextlib import AbstractContextManager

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
        finish_rows: the rows that a solver's slower second method takes together.
        tangents: the columns of Jacobians that the stationarity test holds together.
        doubtful_rows: the rows whose nearest point is settled by exact distances together.
        tile_points: the points in one tile of a transport sweep.
        lone_tableau: a row whose active-set tableau has this many numbers is solved alone, since
            it loses by waiting for others; None for never.
        unrolled_taps: a convolution with at most this many taps is a sum of shifted products.
        skips_optimiser: whether a small job is compiled without the optimiser.
        shares_host_memory: whether NumPy can view the device's arrays without a copy.
        has_float64: whether the device computes in float64.
    """

    chunk_numbers: int
    chunk_threads: int
    search_rows: int
    admm_rows: Budget | None
    finish_rows: Budget
    tangents: Budget
    doubtful_rows: Budget
    tile_points: int
    lone_tableau: int | None
    unrolled_taps: int
    skips_optimiser: bool
    shares_host_memory: bool
    has_float64: bool


CPU = Profile(
    chunk_numbers=2**20,
    chunk_threads=4,
    search_rows=256,
    admm_rows=Budget(2048, 2**17),
    finish_rows=Budget(256, 2**19),
    tangents=Budget(1024, 2**22),
    doubtful_rows=Budget(8, 2**20),
    tile_points=1024,
    lone_tableau=1024,
    unrolled_taps=27,
    skips_optimiser=True,
    shares_host_memory=True,
    has_float64=True,
)
GPU = Profile(
    chunk_numbers=2**26,
    chunk_threads=1,
    search_rows=4096,
    admm_rows=None,
    finish_rows=Budget(4096, 2**27),
    tangents=Budget(2**14, 2**27),
    doubtful_rows=Budget(256, 2**27),
    tile_points=4096,
    lone_tableau=None,
    unrolled_taps=0,
    skips_optimiser=False,
    shares_host_memory=False,
    has_float64=True,
)
TPU = dataclasses.replace(GPU, has_float64=False)

# Any other accelerator is treated as a TPU, which assumes the least.
_BY_PLATFORM = {"cpu": CPU, "gpu": GPU}
# JAX keys its caches on this, so a kernel that was traced for one profile never serves another.
_override = jax.make_user_context(None)


def profile() -> Profile:
    """The profile of JAX's default device, unless `using_profile` has set another."""
    device = jax.default_device.value
    platform = getattr(device, "platform", device or jax.default_backend())
    return _override.value or _BY_PLATFORM.get(platform, TPU)


def using_profile(chosen: Profile) -> AbstractContextManager[None]:
    """A context in which kernels are built for this profile, on whatever device runs them."""
    return _override(chosen)
