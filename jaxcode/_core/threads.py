"""Work for idle cores: chunks side by side.

XLA's CPU back end runs a kernel's small operations on one core. Threads change no result, and none
outlives the call that started it.

Two kernels that each hand LAPACK a batch must never run at once. Each may block one of XLA's
threads until the others have done its batch, and with two cores that is a deadlock.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import threadpoolctl

from jaxcode._core.device import profile
from jaxcode._core.entry import own_modes

# For fewer, BLAS starts no threads, and for more they gain more than they cost.
_SERIAL_NUMBERS = range(2**12, 2**19)
_limiting = threading.Lock()  # The limit is the whole process's, so one thread holds it at a time.

Item = TypeVar("Item")
T = TypeVar("T")


def in_order(function: Callable[[Item], T], items: Iterable[Item], *, threads: bool) -> Iterator[T]:
    """Each item's finished result, with a few in progress at a time.

    Without `threads`, one computes while the next is read. Users' code is never given threads,
    since it may call back into Python. With them, no kernel may hand LAPACK a batch.
    """
    workers = min(profile().chunk_threads, os.cpu_count() or 1) if threads else 1
    rest = iter(items)
    first = list(itertools.islice(rest, min(workers, 2)))
    items = itertools.chain(first, rest)
    if len(first) < 2:
        del first
        yield from map(jax.block_until_ready, _ahead(map(function, items), 1))
        return

    def finished(item: Item) -> T:
        return jax.block_until_ready(function(item))

    with _pool(workers) as pool:
        tasks = (functools.partial(finished, item) for item in items)
        started = ((task, _offer(pool, _as_here(task))) for task in tasks)
        for task, future in _ahead(started, 2 * workers):
            results = future and future.result()
            yield results[0] if results else task()


@contextlib.contextmanager
def serial_blas(numbers: int | None = None) -> Iterator[None]:
    """A context for NumPy's algebra on a matrix of so many numbers, just before some kernels.

    BLAS's threads spin for a while after their work, on cores that the kernels need. With no
    size, it is for algebra of any size that runs in several threads of jaxcode's own.
    """
    pays = numbers is None or numbers in _SERIAL_NUMBERS
    if not (pays and _limiting.acquire(blocking=False)):
        yield
        return
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _limiting.release()


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """The items, each given only after so many more have been made."""
    waiting: collections.deque[Item] = collections.deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


@contextlib.contextmanager
def _pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(workers, "jaxcode")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _offer(pool: ThreadPoolExecutor, task: Callable[[], T]) -> Future[T] | None:
    try:
        return pool.submit(task)
    except RuntimeError:  # Python starts no threads once the main one has ended.
        return None


def _as_here(task: Callable[[], T]) -> Callable[[], list[T]]:
    """The task, for another thread. It gives no result if that thread's JAX settings differ."""
    context, settings, x64 = contextvars.copy_context(), _settings(), jax.enable_x64.value

    def run() -> list[T]:
        with jax.enable_x64(x64), own_modes():
            return [context.run(task)] if _settings() == settings else []

    return run


def _settings() -> tuple[Any, ...]:
    return jax.config.values, jax.sharding.get_abstract_mesh(), profile()
