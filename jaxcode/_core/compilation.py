"""Kernels, and how much effort the compiler spends on them.

A small job spends nearly all of its first call in XLA's optimiser. So its kernels are compiled
without that, which is several times faster, and gives code that is several times slower. The
choice follows from the job's size and its own count of steps, so the same call always gives the
same result.
"""

import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxcode._core.device import profile
from jaxcode._core.numerics import is_traced, is_tracing

T = TypeVar("T")

# A small job pads its rows to one of these, so that data sets of similar length share their
# kernels. A job with more rows is never small.
ROW_CLASSES = 16, 256, 8192
# The most multiplications for decoding one row. A network's kernels take longer to optimise, and
# spend more of their time in matrix products, which the optimiser does not speed up.
_SMALL_LINEAR_MAP = 2**14
_SMALL_NETWORK = 2**16
_UNOPTIMISED: dict[str, int | bool] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # Later releases have no other emitters, and refuse the option.
    _UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False

_MAPS = Path("/proc/self/maps")
_MOST_MAPS = Path("/proc/sys/vm/max_map_count")
_TRACES_BETWEEN_COUNTS = 8
_traces = 0
_small = contextvars.ContextVar("small job", default=False)
_on_trace = contextvars.ContextVar[Callable[[], object]]("on trace", default=lambda: None)


def kernel(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`jax.jit`, with every product at full precision; GPUs and TPUs round them by default."""

    @functools.wraps(function)
    def precise(*args: Any, **kwargs: Any) -> T:
        global _traces
        _traces += 1
        _on_trace.get()()
        with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    optimised = jax.jit(precise, **options)
    unoptimised = jax.jit(precise, compiler_options=_UNOPTIMISED, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        # Only an outermost `jit` may have compiler options.
        cheap = _small.get() and not (is_traced((args, kwargs)) or is_tracing())
        return (unoptimised if cheap else optimised)(*args, **kwargs)

    return call


def static_kernel(*names: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`kernel`, for a function whose named arguments are static."""
    return lambda function: kernel(function, static_argnames=names)


def expect_work(rows: int | None, per_row: int, *, linear: bool) -> None:
    """Declare the size of the running public call. `rows` is None for batches and shards."""
    few = rows is not None and rows <= ROW_CLASSES[-1]
    light = per_row <= (_SMALL_LINEAR_MAP if linear else _SMALL_NETWORK)
    _small.set(few and light and profile().skips_optimiser)


def is_small_job() -> bool:
    """Whether the running call is too small for optimised kernels to repay their compilation."""
    return _small.get()


@contextlib.contextmanager
def compilation_scope(on_trace: Callable[[], object] | None = None) -> Iterator[None]:
    """What `expect_work` declares lasts until this ends. `on_trace` hears of each new kernel."""
    small = _small.set(_small.get())
    listener = _on_trace.set(on_trace or _on_trace.get())
    try:
        yield
    finally:
        _on_trace.reset(listener)
        _small.reset(small)


@contextlib.contextmanager
def not_small() -> Iterator[None]:
    """A context for work that may be long, however small the job around it is."""
    with compilation_scope():
        _small.set(False)
        yield


def forget_programs_if_crowded() -> None:
    """Each compiled program holds memory maps, and Linux ends a process that has too many."""
    global _traces
    if _traces < _TRACES_BETWEEN_COUNTS or not _MOST_MAPS.exists():
        return
    _traces = 0
    if _MAPS.read_bytes().count(b"\n") > int(_MOST_MAPS.read_text()) // 2:
        jax.clear_caches()
        gc.collect()
