"""Masked rows of a linear decoder, and the factorisations that they use in place of LAPACK's."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import sets
from jaxcode._core import device
from jaxcode.decoders import Linear
from jaxcode.solvers._factorisations import gram_schmidt, invert
from tests.examples import least_squares, normal

CODEBOOKS = [
    sets.Ball(4),
    sets.Simplex(4),
    sets.SparseBall(4, 2),
    sets.Product(sets.Ball(2), sets.NonnegativeBall(2)),
]


@pytest.mark.parametrize("profile", [device.CPU, device.GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("width", [3, 9])
@pytest.mark.parametrize("codebook", CODEBOOKS, ids=str)
@pytest.mark.slow_after_first
def test_the_only_call_of_lapack_is_the_svd_that_rows_share(codebook, width, profile):
    scheme, rows = jc.Scheme(codebook, Linear(normal(4, width))), normal(40, width, seed=1)
    with device.using_profile(profile):
        traced = jax.jit(lambda scheme, rows: jc.encode(scheme, rows, mask=rows > -1)).trace(
            scheme, rows
        )
        program = traced.lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r"custom_call @lapack_(\w+).* : \(tensor<(\w+)>", program)
    assert program.count("@lapack") == len(calls)
    assert calls in ([], [("sgesdd_ffi", f"{width}x4xf32")])


@pytest.mark.slow
def test_two_threads_impute_at_once():
    program = """
import jax, numpy as np, jaxcode as jc
from concurrent.futures import ThreadPoolExecutor
random = np.random.default_rng(0)
rows = random.standard_normal((512, 64), "f")
scheme, gappy = jc.pca(rows, 32).scheme, np.where(random.random(rows.shape) > 0.2, rows, np.nan)
for impute in jc.impute, jax.jit(jc.impute):
    alone = np.asarray(impute(scheme, gappy))
    with ThreadPoolExecutor(2) as pool:
        print(all(pool.map(lambda _: np.array_equal(impute(scheme, gappy), alone), range(20))))
"""
    # With two threads in XLA's pool, each call can hold the one that the other waits for.
    environment = os.environ | {"PJRT_NPROC": "2"}
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True, env=environment, timeout=300) == "True\n" * 2


@pytest.mark.parametrize("shape", [(6, 9), (9, 6)])
@pytest.mark.slow_after_first
def test_too_few_observed_entries_give_the_code_of_least_norm(shape):
    weight, rows = normal(*shape), normal(16, shape[1], seed=1)
    mask = np.argsort(normal(*rows.shape, seed=2)) < 4
    encoding = jc.encode(jc.Scheme(sets.Ball(shape[0], 1e3), Linear(weight)), rows, mask=mask)
    pairs = zip(np.float64(rows), mask, strict=True)
    shortest = [np.linalg.lstsq(np.float64(weight.T[seen]), row[seen])[0] for row, seen in pairs]
    assert_allclose(encoding.codes, shortest, atol=1e-4)
    assert encoding.converged.all()


@pytest.mark.slow
def test_a_radius_that_binds_on_masked_rows_needs_no_finish():
    weight, rows = normal(4, 12) * np.float32([[1], [0.3], [0.1], [0.01]]), normal(16, 12, seed=1)
    codebook, mask = sets.Ball(4, 0.2), normal(16, 12, seed=2) > -0.5
    scheme = jc.Scheme(codebook, Linear(weight))
    solver, batch = jc.solvers.ClosedForm(), jc.extend.Batch(rows * mask, np.ones(16, bool))
    batch = batch._replace(mask=np.float32(mask))
    with jax.default_matmul_precision("highest"):
        found = jax.jit(solver.solve)(scheme, solver.prepare(scheme, batch.spec), batch)
    pairs = zip(rows, mask, strict=True)
    best = [least_squares(codebook, weight[:, seen], row[seen])[0] for row, seen in pairs]
    assert_allclose(np.sum(mask * (rows - np.asarray(found.codes) @ weight) ** 2, 1), best, 1e-4)
    assert not found.status.any()


@pytest.mark.parametrize("rank", [0, 3, 6])
@jax.default_matmul_precision("highest")
def test_gram_schmidt_reproduces_atoms_of_any_length_and_rank(rank):
    lengths = np.float32(np.geomspace(1e-20, 1e20, 8))[:, None]
    directions = normal(8, 6) * (np.arange(6) < rank)[None]
    basis, coordinates = jax.device_get(jax.jit(gram_schmidt)(lengths * directions))
    assert_allclose(coordinates / lengths @ basis, directions, atol=2e-6)
    assert_allclose(basis @ basis.T, np.diag(np.arange(6) < rank), atol=1e-6)


@jax.default_matmul_precision("highest")
def test_the_inverse_is_accurate_at_any_scaling_and_skips_what_is_dependent():
    columns, scales = normal(20, 5), np.float32(np.geomspace(1e-6, 1e6, 5))
    gram, units = columns.T @ columns, np.outer(scales, scales)
    assert_allclose(
        np.asarray(jax.jit(invert)(gram * units)) * units, np.linalg.inv(gram), atol=1e-6
    )
    assert_allclose(jax.jit(invert)(np.ones((2, 2), np.float32)), [[1, 0], [0, 0]], atol=1e-6)
