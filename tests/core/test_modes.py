"""jaxcode under JAX's debugging modes, and in a process that runs for a long time."""

import contextlib

import jax
import numpy as np
import pytest

import jaxcode as jc
from jaxcode._core import compilation
from tests.examples import network, normal

ROWS = np.abs(normal(60, 6))
MASK = normal(60, 6, seed=1) > -1
BOX = jc.sets.Box(6, 0, 10)


def classical(learn):
    scheme = learn().scheme
    encoding = jc.encode(scheme, ROWS)
    return encoding.converged, jc.decode(scheme, encoding.codes), jc.risk(scheme, ROWS, mask=MASK)


JOBS = {
    "kmeans": lambda key: classical(lambda: jc.kmeans(ROWS, 3, key=key)),
    "pca": lambda key: classical(lambda: jc.pca(ROWS, 3)),
    "nmf": lambda key: classical(lambda: jc.nmf(ROWS, 3, key=key)),
    "sparse": lambda key: jc.dictionary(ROWS, 3, key=key, nonzeros=2).risk,
    "archetypes": lambda key: jc.archetypes(ROWS, 3, key=key).risk,
    "quantizer": lambda key: jc.product_quantizer(ROWS, 2, 3, key=key).risk,
    "search": lambda key: jc.encode(network(), ROWS).codes,
    "autodecoder": lambda key: jc.autodecoder(ROWS, 2, key=key, hidden=(8,), steps=20).risk,
    "certify": lambda key: jc.certify(jc.pca(ROWS[:30], 3).scheme, ROWS[30:], domain=BOX).upper,
    "transport": lambda key: jc.transport.wasserstein(ROWS[:30], ROWS[30:]).upper,
    "sets": lambda key: BOX.farthest(BOX.sample(key, 2)),
    "bounds": lambda key: jc.bounds.kl_inverse(0.1, 0.01),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_debugging_modes_find_nothing_in_clean_data(job):
    key = jax.random.key(0)
    with contextlib.ExitStack() as modes:
        modes.enter_context(jax.debug_nans(True))
        modes.enter_context(jax.debug_key_reuse(True))
        modes.enter_context(jax.numpy_dtype_promotion("strict"))
        modes.enter_context(jax.transfer_guard("disallow"))
        results = job(key)
        assert jax.numpy_dtype_promotion.value == "strict"
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_a_gradient_under_strict_promotion():
    scheme = jc.Scheme(jc.sets.Box(1), jc.decoders.Linear([[2.0]]))
    with jax.numpy_dtype_promotion("strict"):
        slope = jax.grad(lambda z: jc.encode(scheme, z).codes[0, 0])(np.float32([[1]]))
    assert slope == pytest.approx(0.5)


def test_results_compile_nothing_for_a_new_row_count(compilations, cpu_profile):
    scheme = jc.Scheme(jc.sets.Basis(3), jc.decoders.Linear(ROWS[:3]))
    assert jc.encode(scheme, ROWS).codes.shape == (60, 3)
    with compilations() as compiled:
        encoding = jc.encode(scheme, ROWS[:41])
        codes, converged = np.asarray(encoding.codes), np.asarray(encoding.converged)
    assert not compiled and converged.all()
    assert np.array_equal(codes, np.eye(3)[encoding.indices])


@pytest.mark.skipif(not compilation._MAPS.exists(), reason="only Linux limits memory maps")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's programs hold maps")
@pytest.mark.slow
def test_programs_are_released_before_the_maps_run_out(monkeypatch, tmp_path):
    def maps_after(sizes):
        for k in sizes:
            jc.encode(jc.Scheme(jc.sets.Ball(k), jc.decoders.Linear(ROWS[:k])), ROWS)
        return len(compilation._MAPS.read_bytes().splitlines())

    monkeypatch.setattr(compilation, "_MOST_PROGRAMS", 10**9)
    first, second = maps_after([11]), maps_after(range(12, 16))
    (tmp_path / "limit").write_text(str(2 * first))
    monkeypatch.setattr(compilation, "_MOST_MAPS", tmp_path / "limit")
    assert maps_after(range(16, 22)) < second + (second - first)
