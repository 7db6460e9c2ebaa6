"""Count what would cross between the host and an accelerator, while a job runs on the CPU."""

import contextlib
import ctypes
import dataclasses
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import lax

_LOGGED = re.compile(r"host-to-device transfer: (?:aval=ShapedArray\((\w+)\[([\d,]*)\])?")
_BUFFER_SLOT = 18  # How many pointers lie between a type's object header and its `tp_as_buffer`.
_TRACING = jax.make_user_context(None)


@dataclasses.dataclass
class Traffic:
    """Bytes, in each direction."""

    uploaded: int = 0
    downloaded: int = 0


@contextlib.contextmanager
def transfers() -> Iterator[Traffic]:
    """Count the bytes that are moved inside this context. They are known once it has ended."""
    traffic = Traffic()
    with _downloads(traffic), _uploads(traffic):
        yield traffic


@contextlib.contextmanager
def _uploads(traffic: Traffic) -> Iterator[None]:
    """JAX's transfer guard logs each to the process's standard error, unless jaxcode lifts it.

    The fast path of `jit` logs no sizes, so the programs of this context never get one.
    """
    saved = os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        try:
            with (
                jax.transfer_guard_host_to_device("log_explicit"),
                mock.patch("jax.transfer_guard", lambda _: contextlib.nullcontext()),
                mock.patch("jax._src.pjit._get_fastpath_data", lambda *_, **__: None),
                _TRACING("no fast path"),
            ):
                yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        log.seek(0)
        for dtype, shape in _LOGGED.findall(log.read()):
            if not dtype:
                raise RuntimeError("JAX logged an upload without its size, so the count is unsure")
            traffic.uploaded += (
                math.prod(map(int, re.findall(r"\d+", shape))) * np.dtype(dtype).itemsize
            )


@contextlib.contextmanager
def _downloads(traffic: Traffic) -> Iterator[None]:
    """NumPy views a CPU array through the buffer protocol, which nothing can watch.

    An accelerator's arrays have no such buffer. So it is taken away here too, and NumPy must ask
    for the value.
    """
    kind = type(jax.device_put(0))
    value = kind._value
    fetched: dict[int, Any] = {}  # JAX keeps an array's host copy, so each is fetched once.

    def counted(array: Any) -> np.ndarray:
        if id(array) not in fetched:
            fetched[id(array)] = array
            traffic.downloaded += array.nbytes
        return value.fget(array)

    place = id(kind) + object.__basicsize__ + _BUFFER_SLOT * ctypes.sizeof(ctypes.c_void_p)
    slot = ctypes.c_void_p.from_address(place)
    buffer, slot.value = slot.value, None
    try:
        with mock.patch.object(kind, "_value", property(counted)):
            yield
    finally:
        slot.value = buffer


def waits(job: Callable[[], Any]) -> tuple[Any, int]:
    """A job's result, and how often its kernels test a loop of unknown length or take a branch."""
    count = 0
    while_loop, fori_loop = lax.while_loop, lax.fori_loop

    def add() -> None:
        nonlocal count
        count += 1

    def counting(function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any, **options: Any) -> Any:
            jax.debug.callback(add)  # With no argument, it runs once for a whole batch.
            return function(*arguments, **options)

        return counted

    def counted_while(going: Any, step: Any, state: Any) -> Any:
        return counting(while_loop)(going, counting(step), state)

    def counted_fori(start: Any, stop: Any, step: Any, state: Any) -> Any:
        if isinstance(start, int) and isinstance(stop, int):
            return fori_loop(start, stop, step, state)
        return counting(fori_loop)(start, stop, counting(step), state)

    branches = {"cond": counting(lax.cond), "switch": counting(lax.switch)}
    # A new value of this context gets each kernel traced again, and these traces never reused.
    with (
        _TRACING(object()),
        mock.patch.multiple(lax, while_loop=counted_while, fori_loop=counted_fori, **branches),
    ):
        result = jax.block_until_ready(job())
        jax.effects_barrier()
    return result, count
