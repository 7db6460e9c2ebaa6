"""Kernels, and the one flag that says how they are compiled.

A small job spends nearly all of its first call in XLA's optimiser. So its kernels are compiled
without that, which is several times faster, and gives code that is several times slower. The
choice follows from the job's size and its own count of steps, so the same call always gives the
same result.

On a GPU, most of a first call would go to compiling and timing rival Triton kernels for each matrix
product. So products are left to cuBLAS.
"""

import contextlib
import contextvars
import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax

from jaxcode._core.device import profile
from jaxcode._core.numerics import is_traced, is_tracing
from jaxcode._core.products import full_products

T = TypeVar("T")

SMALL_ROWS = 8192  # A job with more is never small.
_BRIEF_NUMBERS = 2**22  # Going over so many, even unoptimised, takes less time than optimising.
# The most multiplications for decoding one row. A network's kernels take longer to optimise, and
# spend more of their time in matrix products, which the optimiser does not speed up.
_SMALL_LINEAR_MAP = 2**14
_SMALL_NETWORK = 2**16
# Or for one search of all rows, the most multiplications, and the most entries of outputs and k x k
# matrices, on which the optimiser does gain. It then takes several calls to repay its time.
_SMALL_SEARCH, _SMALL_SEARCH_ENTRIES = 2**27, 2**19
# These compile twice as fast, and may run slower. Later releases of JAX have no others.
_OLD_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_MAPS = Path("/proc/self/maps")
_MOST_MAPS = Path("/proc/sys/vm/max_map_count")
_TRACES_BETWEEN_COUNTS = 8
_MOST_PROGRAMS = 48  # Of one kernel. Each holds several megabytes.
_traces = 0
_crowded: list[Callable[[], None]] = []  # For each kernel that has so many, what drops them.


Options: TypeAlias = Mapping[str, int | bool]
_UNOPTIMISED: Options = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,  # Each further module has a fixed cost.
    **_OLD_EMITTERS,
}
_LIGHT: Options = {"xla_backend_optimization_level": 1, **_OLD_EMITTERS}
# Turning off all tuning compiles little faster, and makes convolutions six times slower.
_NO_TRITON: Options = {"xla_gpu_enable_triton_gemm": False}

_small = contextvars.ContextVar("small job", default=False)
_listeners = contextvars.ContextVar[tuple[Callable[[], object], ...]]("listeners", default=())


def kernel(function: Callable[..., T], *, light: bool = False, **options: Any) -> Callable[..., T]:
    """`jax.jit`, with every product at full precision; GPUs and TPUs round them by default.

    A `light` kernel runs no faster with the whole optimiser, so a CPU gives it the first level.
    """

    @functools.cache
    def compiled_with(small: bool, settings: tuple[tuple[str, int | bool], ...]) -> Any:
        # JAX keeps traces by function, so a small job has its own, and may trace less.
        @functools.wraps(function)
        def precise(*args: Any, **kwargs: Any) -> T:
            global _traces
            _traces += 1
            if next(programs) % _MOST_PROGRAMS == 0:
                _crowded.append(compiled_with.cache_clear)
            for listener in _listeners.get():
                listener()
            with full_products(), jax.numpy_dtype_promotion("standard"), small_job(small):
                return function(*args, **kwargs)

        return jax.jit(precise, compiler_options=dict(settings) or None, **options)

    programs = itertools.count(1)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        settings = _compiler_options(light)
        # Only an outermost `jit` may have compiler options.
        if not settings or is_traced((args, kwargs)) or is_tracing():
            return _run(compiled_with(False, ()), args, kwargs)
        return _run(compiled_with(is_small_job(), tuple(settings.items())), args, kwargs)

    return call


def _compiler_options(light: bool) -> Options:
    if is_small_job():
        return _UNOPTIMISED
    if light and profile().skips_optimiser:
        return _LIGHT
    return _NO_TRITON if profile().avoids_triton else {}


def _run(jitted: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    """Every kernel of an accelerator's is called here, where a test can lower it too."""
    return jitted(*args, **kwargs)


def static_kernel(
    *names: str, light: bool = False
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`kernel`, for a function whose named arguments are static."""
    return lambda function: kernel(function, light=light, static_argnames=names)


def expect_work(
    rows: int | None, per_row: int, *, linear: bool, entries: int | None = None
) -> None:
    """Declare the size of the running public call.

    `rows` is None for batches and shards. A call that only searches each row once gives the
    `entries` that a step of the search works on for a row.
    """
    few = rows is not None and rows <= SMALL_ROWS
    cheap = per_row <= (_SMALL_LINEAR_MAP if linear else _SMALL_NETWORK)
    if rows and entries and not linear:
        cheap |= rows * per_row <= _SMALL_SEARCH and rows * entries <= _SMALL_SEARCH_ENTRIES
    _small.set(bool(few and cheap and profile().skips_optimiser))


def is_small_job() -> bool:
    """Whether the running call is too small for optimised kernels to repay their compilation."""
    return _small.get()


@contextlib.contextmanager
def compilation_scope(on_trace: Callable[[], object] | None = None) -> Iterator[None]:
    """What `expect_work` declares lasts until this ends. `on_trace` hears of each new kernel."""
    listeners = _listeners.set((*_listeners.get(), *([on_trace] if on_trace else [])))
    try:
        with small_job(is_small_job()):
            yield
    finally:
        _listeners.reset(listeners)


@contextlib.contextmanager
def small_job(small: bool) -> Iterator[None]:
    """A context for work whose size is not that of the job around it."""
    earlier = _small.set(small)
    try:
        yield
    finally:
        _small.reset(earlier)


def is_brief(numbers: float) -> bool:
    """Whether kernels that run seldom, on so many numbers, are a small job."""
    return is_small_job() or (numbers <= _BRIEF_NUMBERS and profile().skips_optimiser)


def forget_programs_if_crowded() -> None:
    """Drop the programs of any kernel that has many, or all of JAX's if maps are running out.

    Each program holds memory maps, and Linux ends a process that has too many.
    """
    global _traces
    if _crowded:
        renewals, _crowded[:] = _crowded[:], []
        for renew in renewals:
            renew()
        gc.collect()
    if _traces < _TRACES_BETWEEN_COUNTS or not _MOST_MAPS.exists():
        return
    _traces = 0
    if _MAPS.read_bytes().count(b"\n") > int(_MOST_MAPS.read_text()) // 2:
        jax.clear_caches()
        gc.collect()
