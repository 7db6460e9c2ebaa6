"""Programs for CUDA and TPU, from the accelerator's own branches, and exported encoders."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import sets
from jaxcode._core import compilation, device, kernel
from jaxcode.decoders import Blockwise, Conv, Linear, Norms
from tests.examples import SETS, network, normal

ROWS = normal(16, 6)


def linear(name):
    return lambda z: jc.encode(jc.Scheme(SETS[name], Linear(normal(3, 6))), z, mask=z > 0).errors


def convolutional():
    return jc.Scheme(sets.Ball(2), Conv(2, (6,), key=0, channels=2))


def train(z):
    budget = Norms(l1=9.0, spectral=2.0, filters=3.0)
    state = jc.training.init(convolutional().replace(starts=z[:, :2]), z, key=0, budget=budget)
    return jc.training.step(state, z[state.batch], state.batch)[0].scheme.decoder.lipschitz


def bound(z):
    own = dict(code_norm=1.0, widths=[2, 3], norms=z[0, 0], lipschitz=1.0)
    cover = jax.tree_util.Partial(jc.bounds.network_covering, **own)
    sample = dict(n=z[0, 1], delta=0.1, diameter=1.0)
    return jc.bounds.paper.chaining(**sample, log_covering=cover), jc.bounds.paper.deep_net(
        **sample, **own
    )


QUANTIZER = jc.Scheme(sets.Product(*[sets.Basis(3)] * 2), Blockwise(normal(3, 6), 2))
KERNELS = {name: linear(name) for name in ("ball", "l1", "sparse", "finite")} | {
    "quantizer": lambda z: jc.risk(QUANTIZER, z),
    "operator": lambda z: jc.encode(network(), z[:, :4], operator=normal(6, 4)).codes,
    "derivative": jax.grad(lambda z: jc.encode(network(), z).codes.sum()),
    "gradient steps": lambda z: jc.risk(network(), z, solver=jc.solvers.ProjectedGradient()),
    "training": train,
    "wasserstein": jax.grad(lambda z: jc.transport.wasserstein(z, z[:5] ** 2).estimate),
    "sinkhorn": jax.grad(lambda z: jc.transport.sinkhorn(z, z[:5] ** 2, p=1).estimate),
    "blahut-arimoto": lambda z: jc.rate_distortion.blahut_arimoto(z[:, 0], z, 1.0).rate,
    "covering": lambda z: jc.estimate_covering(z, 1.0).covering,
    "bounds": bound,
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow_after_first
def test_kernels_lower_for_accelerators_at_full_precision(name):
    with device.using_profile(device.TPU):
        exported = jax.export.export(jax.jit(KERNELS[name]), platforms=["cuda", "tpu"])(ROWS)
    text = exported.mlir_module()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products or name in ("covering", "bounds")
    assert all("HIGHEST" in line for line in products) and "callback" not in text


def test_only_a_gpus_outermost_kernels_avoid_triton(monkeypatch):
    monkeypatch.setattr(compilation, "_NO_TRITON", {"no_such_option": 0})
    doubled = kernel(lambda x: 2 * x)
    for profile in device.CPU, device.TPU:
        with device.using_profile(profile):
            assert doubled(1.0) == 2
    with device.using_profile(device.GPU):
        assert jax.jit(doubled)(1.0) == jax.jit(lambda: doubled(1.0))() == 2
        with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
            doubled(1.0)


def test_each_profile_gets_its_own_program():
    decode = jax.jit(lambda codes: jc.decode(convolutional(), codes))

    def convolves(profile):
        with device.using_profile(profile):
            return "stablehlo.convolution" in decode.lower(normal(4, 2)).as_text()

    assert [convolves(own) for own in (device.CPU, device.GPU, device.CPU)] == [False, True, False]


@pytest.mark.slow
def test_an_exported_encoder_runs_without_jaxcode(tmp_path):
    scheme = jc.Scheme(SETS["ball"], Linear(normal(3, 6)))
    exported = jax.export.export(jax.jit(lambda rows: jc.encode(scheme, rows).codes))(ROWS)
    (tmp_path / "encoder").write_bytes(exported.serialize())
    np.save(tmp_path / "rows.npy", ROWS)
    program = """
import sys; sys.modules["jaxcode"] = None
import jax, numpy as np
encoder = jax.export.deserialize(bytearray(open("encoder", "rb").read()))
np.save("codes.npy", encoder.call(np.load("rows.npy")))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
    assert_allclose(np.load(tmp_path / "codes.npy"), jc.encode(scheme, ROWS).codes, atol=1e-5)


def network_with_a_mask(rows):
    return jc.encode(network(), rows, mask=np.arange(6) > 0).errors


def centres(rows):
    scheme = jc.Scheme(sets.Basis(3), Linear(normal(3, 6)))
    found = jc.encode(scheme, rows, mask=rows > -1)
    return found.codes, jc.decode(scheme, found)


def from_a_start(rows):
    return jc.encode(jc.Scheme(SETS["box"], Linear(normal(3, 6))), rows, init=rows[:, :3]).codes


@pytest.mark.parametrize("job", [network_with_a_mask, centres, from_a_start])
@pytest.mark.slow_after_first
def test_an_exported_encoder_takes_any_number_of_rows(job):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 6"), np.float32)
    exported = jax.export.export(jax.jit(job))(shape)
    rows = normal(300, 6)
    wanted = jax.tree.leaves(job(rows))
    for count in (1, 300):
        for found, whole in zip(jax.tree.leaves(exported.call(rows[:count])), wanted, strict=True):
            assert_allclose(found, whole[:count], rtol=2e-3, atol=1e-4)
