"""Where an accelerator's arithmetic or methods need more care than a CPU's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode._core import binary_magnitude, device
from jaxcode.solvers._linear.iterative_refinement import orthonormalise
from tests.examples import normal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_binary_magnitudes_are_exact_powers_of_2(dtype, x64):
    limits = np.finfo(dtype)
    powers = np.ldexp(dtype(1), np.arange(limits.minexp, limits.maxexp - 2))[:, None]
    for factor in 1, -1.5, 2 - limits.eps:
        assert_array_equal(binary_magnitude(jnp.asarray(dtype(factor) * powers), 1), powers)


def test_atoms_of_any_length_get_a_basis_from_a_qr_that_does_not_scale(monkeypatch):
    def plain_qr(matrix, qr=jnp.linalg.qr):
        squares = jnp.sum(matrix**2, 0, keepdims=True)
        return qr(matrix * squares / squares)

    monkeypatch.setattr(jnp.linalg, "qr", plain_qr)
    lengths = np.float32([[1e25], [1], [1e-25]])
    basis, atoms = jax.device_get(orthonormalise(jnp.asarray(lengths * normal(3, 6))))
    assert_allclose(atoms / lengths @ basis.T, normal(3, 6), atol=1e-5)


def test_kmeans_survives_centres_whose_squared_distance_overflows():
    rows = 3 * normal(20, 192)[np.arange(4100) % 20] + normal(4100, 192, seed=1)
    with device.using_profile(device.GPU):
        fit = jc.kmeans(np.float32(2.0**59) * rows, 20, key=0)
    assert_allclose(float(fit.risk) / 2.0**118, 192, rtol=0.01)
    assert fit.history.min() >= 0.999 * fit.risk


def test_kmeans_pads_its_centres_without_nan():
    with device.using_profile(device.GPU), jax.debug_nans(True):
        assert jc.kmeans(normal(60, 4), 3, key=0).used == 3


@pytest.mark.slow
def test_masked_rows_that_need_a_qr_are_reduced_together():
    weight = normal(3, 12) * np.float32([[1], [1e-2], [1e-4]])
    scheme = jc.Scheme(jc.sets.Ball(3, 1e6), jc.decoders.Linear(weight))
    rows, mask = normal(50, 12, seed=1), normal(50, 12, seed=2) > -1
    pairs = zip(np.float64(rows), mask, strict=True)
    wanted = [np.linalg.lstsq(np.float64(weight.T[seen]), row[seen])[1][0] for row, seen in pairs]
    with device.using_profile(device.GPU):
        assert_allclose(jc.encode(scheme, rows, mask=mask).errors, wanted, rtol=1e-3)
