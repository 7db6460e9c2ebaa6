"""What is compiled, how, and how seldom."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode._core import compilation, device, public
from tests.examples import normal

ROWS = np.abs(normal(8193, 6))
CENTRES = jc.Scheme(jc.sets.Basis(3), jc.decoders.Linear(ROWS[:3]))
LEARNERS = {
    "pca": lambda rows: jc.pca(rows, 3),
    "kmeans": lambda rows: jc.kmeans(rows, 3, key=0),
    "nmf": lambda rows: jc.nmf(rows, 3, key=0),
    "dictionary": lambda rows: jc.dictionary(rows, 3, key=0, nonzeros=2),
}


@pytest.mark.parametrize("learn", LEARNERS.values(), ids=LEARNERS)
@pytest.mark.slow_after_first
def test_small_data_sets_of_any_length_share_their_programs(learn, compilations, cpu_profile):
    jc.encode(learn(ROWS[:900]).scheme, ROWS[:900])
    with compilations() as names:
        for count in 40, 300, 1500, 5000:
            jc.encode(learn(ROWS[:count]).scheme, ROWS[:count])
    assert names == []


def test_the_choice_follows_from_the_jobs_size_alone(cpu_profile):
    seen = []

    class Watched(jc.solvers.Exhaustive):
        def numbers_per_row(self, scheme):
            seen.append(compilation.is_small_job())
            return scheme.width

    wide = jc.Scheme(jc.sets.Basis(200), jc.decoders.Linear(normal(200, 100)))
    for scheme, rows in (CENTRES, ROWS[:8192]), (CENTRES, ROWS), (wide, normal(5, 100)):
        jc.encode(scheme, rows, solver=Watched())
    with device.using_profile(device.GPU):
        jc.encode(CENTRES, ROWS[:5], solver=Watched())
    assert seen == [True, False, False, False]
    assert not compilation.is_small_job()


def test_a_callback_is_no_part_of_a_small_job():
    seen = []
    jc.kmeans(ROWS[:50], 3, key=0, callback=lambda _: seen.append(compilation.is_small_job()))
    assert set(seen) == {False}


def test_a_small_job_still_runs_inside_jit_even_on_constants():
    risk = jc.risk(CENTRES, ROWS[:9])
    assert_allclose(jax.jit(lambda: jc.risk(CENTRES, ROWS[:9]))(), risk, rtol=1e-6)


def test_the_bar_says_when_it_waits_for_the_compiler(capsys):
    for expected in True, False:
        jc.kmeans(normal(50, 13), 7, key=0, progress=True)
        assert ("compiling" in capsys.readouterr().err) == expected


@pytest.mark.slow
def test_a_second_process_finds_every_program_in_the_cache(tmp_path):
    program = """
import jax, jaxcode as jc
jax.numpy.ones(3) + 1  # JAX has now decided that it has no cache.
print(jc.enable_cache())
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jc.kmeans([[0.0], [1.0], [5.0]], 2, key=0)
print(*(sum(name in event for event in events) for name in ("requests_use_cache", "cache_hits")))
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-c", program]
    first, second = (subprocess.check_output(command, env=environment, text=True) for _ in "12")
    folder, counts = second.splitlines()
    requests, hits = map(int, counts.split())
    assert folder == str(tmp_path / "jaxcode")
    assert first.split()[-1] == "0" and hits == requests > 0


def test_a_cache_that_cannot_be_made_changes_nothing(own_cache, tmp_path):
    before = dict(jax.config.values)
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        jc.enable_cache(tmp_path / "file")
    assert jax.config.values == before
    assert jc.enable_cache(tmp_path / "chosen") == jc.enable_cache() == tmp_path / "chosen"


def test_nearby_numbers_of_centres_share_their_programs(compilations, cpu_profile):
    jc.kmeans(ROWS[:900], 17, key=0)
    with compilations() as names:
        for k in 18, 25, 32:
            fit = jc.kmeans(ROWS[:900], k, key=0)
            centres = np.asarray(fit.scheme.decoder.weight)
            distances = ((ROWS[:900, None] - centres) ** 2).sum(2)
            assert centres.shape == (k, 6) and fit.used == k
            assert np.array_equal(jc.encode(fit.scheme, ROWS[:900]).indices, distances.argmin(1))
    assert names == []


def test_a_kernel_keeps_only_so_many_programs(monkeypatch, compilations):
    monkeypatch.setattr(compilation, "_MOST_PROGRAMS", 3)
    doubled = public(compilation.kernel(lambda x: 2 * x))
    with compilations() as names:
        for size in 1, 2, 1, 2:
            doubled(np.ones(size, "f"))
        assert len(names) == 2
        for size in 3, 1:
            doubled(np.ones(size, "f"))
        assert len(names) == 4


def test_pca_of_an_array_compiles_nothing(compilations, cpu_profile):
    rows = normal(3000, 400) / np.arange(1, 401, dtype="f") ** 0.5
    for own in rows, rows.T, np.hstack([rows] * 4):
        with compilations() as names:
            fit = jc.pca(own, 5)
            risk = np.asarray(fit.risk)
        assert set(names) <= {"jit(_probe)"}
        assert_allclose(risk, jc.risk(fit.scheme, own), rtol=2e-5)
