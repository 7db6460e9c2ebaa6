import contextlib
import gc
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxcode._core import device
from jaxcode._core.compilation import compilation_scope

# Most of the suite's time is compilation, and this skips the costly last stage of it.
if not os.environ.get("JAXCODE_TEST_OPTIMISED"):
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    if jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

os.environ["MPLBACKEND"] = "agg"
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_collection_finish():
    """Tracing makes many objects, and the collector would keep going over all that are imported."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    started = set()
    for item in filter(lambda item: item.get_closest_marker("slow_after_first"), items):
        if item.function in started:
            item.add_marker(pytest.mark.slow)
        started.add(item.function)


@pytest.fixture(autouse=True)
def own_scope():
    """Some tests call inner functions, which rely on a public call to reset what they declare."""
    with compilation_scope():
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def cpu_profile():
    """For tests of what only a CPU's profile does, such as work in NumPy."""
    is_usual = device.profile() is device.CPU  # Naming the profile would turn threads off.
    with contextlib.nullcontext() if is_usual else device.using_profile(device.CPU):
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Keep `enable_cache` out of the home folder, and turn it off again afterwards."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: jax.config.values[name] for name in names}
    yield tmp_path / "cache" / "jaxcode"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture
def compilations(monkeypatch):
    """A context manager that lists what XLA compiles inside it."""
    # Otherwise the count of earlier tests' programs would decide when a kernel drops its own.
    monkeypatch.setattr("jaxcode._core.compilation._MOST_PROGRAMS", 10**9)

    @contextlib.contextmanager
    def watch():
        names = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                names.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch


_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compiled.append(event)
)


@pytest.fixture(autouse=True, scope="module")
def forget_programs():
    """Each compiled program holds memory maps, and Linux allows a process only 65,530."""
    yield
    if len(_compiled) > 300:
        _compiled.clear()
        jax.clear_caches()
        gc.collect()
