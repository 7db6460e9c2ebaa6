"""The user's precision steers training, and changes nothing that is reported."""

import re

import jax
import numpy as np
import pytest
from flax import linen
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode._core import device
from jaxcode.decoders._conv_layer import _max_pool
from tests.examples import network, normal

ROWS = normal(64, 6)
# A CPU does not round for "bfloat16", and a GPU refuses the other for some products.
ROUNDED = "F16_F16_F16" if jax.default_backend() == "cpu" else "bfloat16"


def true_errors(scheme, codes):
    first, second = jax.tree.map(np.float64, jax.device_get(scheme.decoder.layers))
    decoded = np.tanh(np.float64(codes) @ first["kernel"] + first["bias"]) @ second["kernel"]
    return np.sum((decoded + second["bias"] - ROWS) ** 2, 1)


def precisions(function):
    with jax.default_matmul_precision("bfloat16"):
        text = jax.jit(function).lower(ROWS).as_text()
    return set(re.findall(r"stablehlo\.dot_general.*precision = \[(\w+)", text))


@pytest.mark.slow
def test_encoding_takes_no_fast_products():
    scheme = network()
    linear = jc.Scheme(jc.sets.Box(3), jc.decoders.Linear(normal(3, 6)))
    assert precisions(lambda z: jc.encode(scheme, z).errors) == {"HIGHEST"}
    assert precisions(lambda z: jc.encode(linear, z).errors) == {"HIGHEST"}
    assert precisions(lambda z: jc.decode(scheme, z[:, :3])) == {"HIGHEST"}


@pytest.mark.slow
def test_training_with_fast_products_reports_the_truth():
    scheme = network().replace(starts=normal(9, 3))
    state = jc.training.init(scheme, ROWS, key=0)
    which = np.arange(64)
    usual, _ = jc.training.step(state, ROWS, which)
    with jax.default_matmul_precision(ROUNDED):
        fast, error = jc.training.step(state, ROWS, which)
        fit = jc.fit(scheme, ROWS, key=0, steps=60)
    assert_allclose(error, true_errors(state.scheme, state.codes).mean(), rtol=2e-6)
    assert any(
        (a != b).any()
        for a, b in zip(*map(jax.tree.leaves, (usual._state, fast._state)), strict=True)
    )
    assert_allclose(fit.risk, jc.risk(fit.scheme, ROWS), rtol=1e-3)
    assert_allclose(fit.risk, jc.fit(scheme, ROWS, key=0, steps=60).risk, rtol=0.05)
    assert fit.history[-1] < fit.history[0]


def test_float64_work_says_that_it_needs_the_cpu(monkeypatch):
    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return jax.devices()

    monkeypatch.setattr(jax, "local_devices", local_devices)
    with pytest.raises(RuntimeError, match="JAX_PLATFORMS=cuda,cpu"):
        jc.transport.wasserstein([0.0], [1.0])


def test_a_device_without_float64_computes_in_float32(x64):
    scheme = jc.Scheme(jc.sets.Ball(3), jc.decoders.Linear(np.float64(normal(3, 6))))
    with device.using_profile(device.TPU):
        assert jc.risk(scheme, np.float64(ROWS)).dtype == np.float32
    assert jc.risk(scheme, np.float64(ROWS)).dtype == np.float64


def test_max_pooling_has_a_repeatable_gradient():
    x = normal(7, 9, 2)
    assert_allclose(_max_pool(x, (3, 2), (2, 3)), linen.max_pool(x, (3, 2), (2, 3)))
    gradient = jax.jit(jax.grad(lambda x: _max_pool(x, (3, 2), (2, 3)).sum()))
    assert "scatter" not in gradient.lower(x).as_text()
