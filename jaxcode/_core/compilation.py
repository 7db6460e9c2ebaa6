"""Kernels, and how much effort the compiler spends on them.

A small job spends nearly all of its first call in XLA's optimiser. So its kernels are compiled
without that, which is several times faster, and gives code that is several times slower. The
choice follows from the job's size and its own count of steps, so the same call always gives the
same result.

On a GPU, most of a first call would go to compiling and timing rival Triton kernels for each matrix
product. So products are left to cuBLAS.
"""

import contextlib
import contextvars
import enum
import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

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


class _Effort(enum.Enum):
    LEAST = enum.auto()
    SOME = enum.auto()
    NO_TRITON = enum.auto()
    FULL = enum.auto()


_OPTIONS: dict[_Effort, dict[str, int | bool]] = {
    _Effort.LEAST: {
        "xla_backend_optimization_level": 0,
        "xla_cpu_parallel_codegen_split_count": 1,  # Each further module has a fixed cost.
        **_OLD_EMITTERS,
    },
    _Effort.SOME: {"xla_backend_optimization_level": 1, **_OLD_EMITTERS},
    # Turning off all tuning compiles little faster, and makes convolutions six times slower.
    _Effort.NO_TRITON: {"xla_gpu_enable_triton_gemm": False},
    _Effort.FULL: {},
}
_effort = contextvars.ContextVar("effort", default=_Effort.FULL)
_hand_over = contextvars.ContextVar[Callable[[Any], object] | None]("hand over", default=None)
_listeners = contextvars.ContextVar[tuple[Callable[[], object], ...]]("listeners", default=())


def kernel(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`jax.jit`, with every product at full precision; GPUs and TPUs round them by default."""

    def compiled_with(effort: _Effort) -> Any:
        # JAX keeps traces by function, so each effort has its own, and may trace less.
        @functools.wraps(function)
        def precise(*args: Any, **kwargs: Any) -> T:
            global _traces
            _traces += 1
            if next(programs) % _MOST_PROGRAMS == 0:
                _crowded.append(renew)
            for listener in _listeners.get():
                listener()
            with (
                full_products(),
                jax.numpy_dtype_promotion("standard"),
                _with_effort(effort),
            ):
                return function(*args, **kwargs)

        return jax.jit(precise, compiler_options=_OPTIONS[effort] or None, **options)

    def renew() -> None:
        variants.update({effort: compiled_with(effort) for effort in _Effort})

    variants: dict[_Effort, Any] = {}
    programs = itertools.count(1)
    renew()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        effort, hand_over = _effort.get(), _hand_over.get()
        if effort is _Effort.FULL and profile().avoids_triton:
            effort = _Effort.NO_TRITON
        usual = effort is _Effort.FULL and hand_over is None
        # Only an outermost `jit` may have compiler options.
        if usual or is_traced((args, kwargs)) or is_tracing():
            return _run(variants[_Effort.FULL], args, kwargs)
        if hand_over is None:
            return _run(variants[effort], args, kwargs)
        traced = variants[effort].trace(*args, **kwargs)
        hand_over(lambda: traced.lower().compile())
        return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), traced.out_info)

    return call


def _run(jitted: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    """Every kernel of an accelerator's is called here, where a test can lower it too."""
    return jitted(*args, **kwargs)


def static_kernel(*names: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`kernel`, for a function whose named arguments are static."""
    return lambda function: kernel(function, static_argnames=names)


def expect_work(
    rows: int | None, per_row: int, *, linear: bool, entries: int | None = None
) -> None:
    """Declare the size of the running public call.

    `rows` is None for batches and shards. A call that only searches each row once gives the
    `entries` that a step of the search works on for a row.
    """
    few = rows is not None and rows <= SMALL_ROWS
    light = per_row <= (_SMALL_LINEAR_MAP if linear else _SMALL_NETWORK)
    if rows and entries and not linear:
        light |= rows * per_row <= _SMALL_SEARCH and rows * entries <= _SMALL_SEARCH_ENTRIES
    _effort.set(_Effort.LEAST if few and light and profile().skips_optimiser else _Effort.FULL)


def is_small_job() -> bool:
    """Whether the running call is too small for optimised kernels to repay their compilation."""
    return _effort.get() is _Effort.LEAST


@contextlib.contextmanager
def compilation_scope(on_trace: Callable[[], object] | None = None) -> Iterator[None]:
    """What `expect_work` declares lasts until this ends. `on_trace` hears of each new kernel."""
    listeners = _listeners.set((*_listeners.get(), *([on_trace] if on_trace else [])))
    try:
        with _with_effort(_effort.get()):
            yield
    finally:
        _listeners.reset(listeners)


def not_small() -> AbstractContextManager[None]:
    """A context for work that has nothing to do with the size of the job around it."""
    return _with_effort(_Effort.FULL)


def long_running() -> AbstractContextManager[None]:
    """A context for work that needs the optimiser, however small the job around it is."""
    return _with_effort(_Effort.SOME if is_small_job() else _effort.get())


def briefly(numbers: float) -> AbstractContextManager[None]:
    """A context for kernels that run seldom, on so many numbers, however large the job is."""
    brief = numbers <= _BRIEF_NUMBERS and profile().skips_optimiser
    return _with_effort(_Effort.LEAST if brief else _effort.get())


@contextlib.contextmanager
def _with_effort(effort: _Effort) -> Iterator[None]:
    earlier = _effort.set(effort)
    try:
        yield
    finally:
        _effort.reset(earlier)


def begin_dry_run(hand_over: Callable[[Callable[[], object]], object]) -> None:
    """From now on in this context, a kernel is only traced, and gives zeros.

    What compiles it is given to `hand_over`. No listener hears of it.
    """
    _listeners.set(())
    _hand_over.set(hand_over)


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


def is_dry_run() -> bool:
    """Whether kernels give zeros in this context."""
    return _hand_over.get() is not None
