"""Where an accelerator's arithmetic or methods need more care than a CPU's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode._core import binary_magnitude, device
from jaxcode.solvers._iterative_refinement import orthonormalise
from jaxcode.solvers._reduction import decompose
from tests.examples import normal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_binary_magnitudes_are_exact_powers_of_2(dtype, x64):
    limits = np.finfo(dtype)
    powers = np.ldexp(dtype(1), np.arange(limits.minexp, limits.maxexp - 2))[:, None]
    for factor in 1, -1.5, 2 - limits.eps:
        assert_array_equal(binary_magnitude(jnp.asarray(dtype(factor) * powers), 1), powers)


@jax.default_matmul_precision("highest")
def test_atoms_of_any_length_get_a_basis():
    lengths = np.float32([[1e25], [1], [1e-25]])
    basis, atoms = jax.device_get(orthonormalise(jnp.asarray(lengths * normal(3, 6))))
    assert_allclose(atoms / lengths @ basis.T, normal(3, 6), atol=1e-5)


@pytest.mark.parametrize("roundings", [0, 40, 400])
@jax.default_matmul_precision("highest")
def test_the_backward_error_holds_for_an_svd_of_any_accuracy(roundings, monkeypatch):
    eps = np.finfo(np.float32).eps

    def inexact_svd(matrix, svd=jnp.linalg.svd, **options):
        noise = normal(*matrix.shape, seed=2)
        size = roundings * eps * jnp.linalg.norm(matrix, 2) / np.linalg.norm(noise, 2)
        return svd(matrix + size * noise, **options)

    monkeypatch.setattr(jnp.linalg, "svd", inexact_svd)
    atoms = normal(48, 32) @ normal(32, 96, seed=1)
    parts = jax.device_get(jax.jit(lambda atoms: decompose(atoms, atoms[0]))(atoms))
    rebuilt = np.float64(parts.left) * parts.gains[None] @ np.float64(parts.right.T)
    error = np.linalg.norm(atoms / np.float64(parts.unit) - rebuilt, 2)
    assert error <= parts.backward_error <= 2 * (roundings + 40) * eps
    assert np.count_nonzero(parts.gains) == 32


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
