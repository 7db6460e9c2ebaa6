"""Under an accelerator's profile: what is held, what is moved, and how often the host waits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from benchmarks import traffic
from benchmarks.accelerator import compiled_bytes
from jaxcode._core import device, segment_summer
from jaxcode._rows import Rows, fold_blocks, sample_hashes
from jaxcode.solvers._solver import FirstMethod
from tests.examples import normal

ROWS = normal(20_000, 8) @ normal(8, 512, seed=1) + 0.1 * normal(20_000, 512, seed=2)


@pytest.fixture(autouse=True)
def gpu():
    with device.using_profile(device.GPU):
        yield


class Device:
    def __init__(self, bytes_limit):
        self.memory_stats = lambda: {"bytes_limit": bytes_limit}


def test_the_meter_sees_each_way_of_moving_an_array():
    double = jax.jit(lambda x: 2 * x)
    host = np.ones((100, 10), "f")
    first, second = double(host), double(host)
    with traffic.transfers() as moved:
        jax.device_put(host), double(host), double(first)
        np.asarray(first), np.asarray(first), np.where(True, second, 0)
    assert (moved.uploaded, moved.downloaded) == (8000, 8000)


def test_the_meter_sees_each_wait():
    def job(x):
        x = lax.while_loop(lambda x: x < 3, lambda x: x + 1, x)
        return lax.cond(x > 0, lambda: lax.fori_loop(0, 9, lambda _, x: x + 1, x), lambda: x)

    assert traffic.waits(lambda: jax.jit(job)(0)) == (12, 5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow_after_first
def test_rows_are_uploaded_once(dtype):
    rows = ROWS.astype(dtype)
    with traffic.transfers() as moved:
        jc.kmeans(rows, 4, key=0, max_steps=5)
    assert 1 <= moved.uploaded / ROWS.nbytes < 1.02


@pytest.mark.slow
def test_rows_that_do_not_fit_pass_through_in_chunks(monkeypatch):
    rows = ROWS[:3000]
    own = {"key": 0, "init": rows[:4], "max_steps": 5}
    wanted = jc.kmeans(rows, 4, **own).risk
    small = Device(rows.nbytes)
    monkeypatch.setattr(device, "default_device", lambda: small)
    with traffic.transfers() as moved:
        assert_allclose(jc.kmeans(rows, 4, **own).risk, wanted, rtol=1e-3)
    assert moved.uploaded >= 2 * rows.nbytes


def test_a_later_call_sees_rows_that_have_changed():
    rows = normal(100, 3)
    scheme = jc.kmeans(rows, 1, key=0).scheme
    rows += 1
    assert_allclose(jc.risk(scheme, rows), 3 + rows.var(0).sum(), rtol=1e-5)


def test_device_rows_stay_there():
    rows = jax.device_put(ROWS)
    with traffic.transfers() as moved:
        fit = jc.pca(rows, 8)
    errors = 4 * len(ROWS)  # The host sums them for `fit.risk`.
    assert moved.uploaded + moved.downloaded - errors < 0.01 * ROWS.nbytes
    with traffic.transfers() as moved:
        decoded = jc.decode(fit.scheme, jc.encode(fit.scheme, rows))
    assert moved.uploaded + moved.downloaded < 1e-4 * ROWS.nbytes
    least = np.linalg.eigvalsh(np.cov(ROWS.T, bias=True))[:-8].sum()
    assert_allclose([fit.risk, np.sum((decoded - ROWS) ** 2) / len(ROWS)], least, rtol=1e-3)


def test_rows_on_a_device_are_checked_and_recognised_as_on_the_host():
    rows = np.r_[normal(50, 7), [[-0.0, 0, 1e-40, 1, 2, 3, 4]]].astype("f")
    hashes = [sample_hashes(Rows(own)).hashes for own in (rows, jax.device_put(rows))]
    assert_array_equal(*hashes)
    with pytest.raises(ValueError, match="row 9 of data is not finite"):
        jc.pca(jnp.asarray(rows).at[9, 2].set(jnp.inf), 2)


@pytest.mark.parametrize("codebook", [jc.sets.Ball(8, 9.0), jc.sets.L1Ball(8, 9.0)], ids=repr)
@pytest.mark.slow_after_first
def test_a_descent_waits_once_in_several_steps(codebook):
    scheme = jc.Scheme(codebook, jc.decoders.MLP([8, 32, 20], key=0, activation="tanh"))
    rows = normal(200, 20) / 2
    descent = FirstMethod(jc.solvers.default(scheme))
    first, count = traffic.waits(lambda: jc.encode(scheme, rows, solver=descent))
    assert 2 < count <= first.steps.max() / 2
    # Rounding decides how many Gauss-Newton steps follow, and each factorises several matrices.
    found, total = traffic.waits(lambda: jc.encode(scheme, rows))
    assert found.converged.all() and total - count <= 32 * (1 + (found.steps - first.steps).max())


def test_sums_by_label_take_no_scatter():
    labels, values = np.int32([5, 0, 5, 2, 5, 5, 0]), normal(7, 3)
    summed = jax.jit(lambda labels, values: segment_summer(labels, 7)(values))
    assert_allclose(summed(labels, values), np.eye(7)[labels].T @ values, atol=1e-6)
    distance = jax.jit(jax.grad(lambda x: jc.transport.wasserstein(x, x[:5] ** 2).estimate))
    assert "scatter-add" not in str(distance.trace(values).jaxpr)


def two_layers(params, code):
    return jnp.tanh(jnp.sin(code @ params[0])) @ params[1]


@pytest.mark.parametrize(
    ("profile", "hidden", "width"),
    [(device.CPU, 6000, 6), (device.GPU, 6000, 6), (device.GPU, 6, 1024)],
)
@pytest.mark.slow_after_first
def test_a_budget_holds_for_a_decoder_of_ones_own(profile, hidden, width):
    weights = normal(3, hidden), normal(hidden, width) / 100
    scheme = jc.Scheme(jc.sets.Ball(3), jc.decoders.from_function(two_layers, weights))
    budget = 2**25
    with device.using_profile(profile), jc.working_memory(budget):
        assert compiled_bytes(scheme, 5000) <= budget


@pytest.mark.slow
def test_a_budget_changes_no_result():
    scheme = jc.Scheme(jc.sets.Ball(3), jc.decoders.MLP([3, 500, 6], key=0, activation="tanh"))
    rows = normal(300, 6)
    with jc.working_memory(2**20):
        found = jc.encode(scheme, rows).errors
    assert_allclose(found, jc.encode(scheme, rows).errors, rtol=1e-3)


@pytest.mark.parametrize("nbytes", [8, "8 GB", None, np.inf, np.nan])
def test_a_budget_must_be_a_number_of_bytes(nbytes):
    with pytest.raises(ValueError, match="number of bytes"):
        jc.working_memory(nbytes)


def test_the_default_budget_follows_the_devices_capacity():
    fitted = device._fitted(device.GPU, Device(2**30), None, False)
    assert fitted.capacity == 2**30 and 4 * fitted.held_numbers == 2**26
    assert device._fitted(device.GPU, Device(0), None, False) == device.GPU


def test_a_call_inside_a_callback_sees_its_own_rows():
    buffer, means = np.zeros((50, 4), "f"), []

    def callback(progress):
        buffer[:] = len(means)
        means.append(float(jc.kmeans(buffer, 1, key=0).scheme.decoder.weight.mean()))

    jc.kmeans(normal(50, 4), 2, key=0, callback=callback, max_steps=2)
    assert means == [0, 1]


def test_host_rows_of_another_length_compile_nothing(compilations):
    scheme = jc.Scheme(jc.sets.Box(3), jc.decoders.Linear(normal(3, 6)))
    jc.encode(scheme, normal(100, 6))
    with compilations() as compiled:
        jc.encode(scheme, normal(101, 6))
    assert not compiled


def test_blocks_stay_small_when_they_do_not_divide_the_rows():
    def add(total, block):
        assert len(block) <= 256
        return total + block.sum()

    with device.using_profile(device.CPU):
        assert fold_blocks(add, jnp.zeros(()), jnp.ones(1001), 4096) == 1001
