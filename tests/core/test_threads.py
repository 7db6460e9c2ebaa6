"""Threads change no result, and leave nothing behind."""

import dataclasses
import functools
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import threadpoolctl

import jaxcode as jc
from jaxcode._core import device, threads
from jaxcode._core.entry import own_modes
from jaxcode._core.threads import in_order, serial_blas
from jaxcode._encoding import chunk
from jaxcode._rows import reduce
from tests.examples import assert_same_tree, network, normal


@pytest.fixture(autouse=True)
def inside_a_call_on_two_cores(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    if device.profile() is not device.CPU:  # An accelerator's profile starts no threads.
        monkeypatch.setattr(threads, "profile", lambda: device.CPU)
    with own_modes():
        yield


def where(_):
    return threading.current_thread() is threading.main_thread(), jax.enable_x64.value


def test_items_keep_their_order_and_their_callers_settings(x64):
    assert list(in_order(lambda n: n * n, range(20), threads=True)) == [n * n for n in range(20)]
    assert set(in_order(where, range(5), threads=True)) == {(False, True)}
    assert set(in_order(where, range(5), threads=False)) == {(True, True)}
    with jax.debug_nans(True):  # A setting that another thread is not given.
        assert set(in_order(where, range(5), threads=True)) == {(True, True)}


def test_an_exception_arrives_and_ends_the_threads():
    with pytest.raises(ZeroDivisionError):
        list(in_order(lambda n: 1 / (n - 3), range(50), threads=True))
    assert not any(own.name.startswith("jaxcode") for own in threading.enumerate())


def test_results_are_those_of_one_thread(monkeypatch):
    rows = np.abs(normal(9000, 5))
    together = jc.nmf(rows, 2, key=0, max_steps=5)
    assert not any(own.name.startswith("jaxcode") for own in threading.enumerate())
    monkeypatch.setitem(
        device._BY_PLATFORM, "cpu", dataclasses.replace(device.CPU, chunk_threads=1)
    )
    assert_same_tree(together, jc.nmf(rows, 2, key=0, max_steps=5))


def test_blas_gets_its_threads_back():
    before = threadpoolctl.threadpool_info()
    with pytest.raises(KeyError), serial_blas(2**14):
        own = [x for x in threadpoolctl.threadpool_info() if "numpy" in x["filepath"]]
        assert all(x["num_threads"] == 1 for x in own)
        raise KeyError
    assert threadpoolctl.threadpool_info() == before


@pytest.mark.slow
def test_a_users_set_stays_in_the_callers_thread():
    seen = set()

    class Watched(jc.sets.Set):
        dim: int = jc.extend.static()
        convex, max_norm = True, 1.0

        def project(self, x):
            seen.add(threading.current_thread())
            return x.clip(-1, 1)

    codebook = jc.sets.Product(Watched(1), jc.sets.Ball(1))
    scheme = jc.Scheme(codebook, jc.decoders.Linear(normal(2, 4)))
    jc.fit(scheme, normal(600, 4), key=0, steps=2)
    assert seen == {threading.current_thread()}


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_can_still_learn():
    program = """
import threading, numpy as np, jaxcode as jc
def late():
    threading.main_thread().join()
    print(jc.kmeans(np.arange(600.0)[:, None] % 2, 2, key=0).risk)
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0.0\n"


ROWS = np.abs(normal(8200, 5))
JOBS = {
    "masked": lambda: jc.nmf(ROWS, 2, key=0, mask=ROWS < 1.5, max_steps=2, prior=False),
    "gaps filled": lambda: jc.nmf(ROWS, 2, key=0, mask=ROWS < 1.5, max_steps=2),
    "pursuit": lambda: jc.dictionary(ROWS, 3, key=0, nonzeros=2, max_steps=2),
    "pursuit in a radius": lambda: jc.dictionary(ROWS, 3, key=0, nonzeros=2, radius=1, max_steps=2),
    "nmf": lambda: jc.nmf(ROWS, 2, key=0, max_steps=2),
    "network": lambda: jc.encode(network(), normal(600, 6), solver=jc.solvers.QuasiNewton(2)),
}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's kernels call LAPACK")
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
@pytest.mark.slow_after_first
def test_no_kernel_calls_lapack_beside_another(job, monkeypatch):
    programs = {}

    def watch(module, name):
        real = getattr(module, name)

        def call(*arguments, **options):
            side_by_side = not where(None)[0]
            if side_by_side:
                static = arguments[: name == "_call"]
                programs.setdefault(
                    name, (functools.partial(real, *static, **options), arguments[len(static) :])
                )
            return real(*arguments, **options)

        monkeypatch.setattr(module, name, call)

    watch(chunk, "solve_chunk")
    watch(chunk, "_finish_linear")
    watch(reduce, "_call")
    job()
    assert programs
    for function, arguments in programs.values():
        assert "@lapack" not in jax.jit(function).lower(*arguments).as_text()
