import json
import pickle

import jax
import numpy as np
import pytest
import safetensors
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

import jaxcode as jc
from jaxcode.decoders import MLP, Linear
from jaxcode.sets import SparseBall
from jaxcode.solvers import MatchingPursuit

RANDOM = np.random.default_rng(0)
ATOMS, ROWS = (RANDOM.normal(size=shape).astype("f") for shape in [(30, 12), (16, 12)])
SCHEME = jc.Scheme(SparseBall(30, 4, 100.0), Linear(ATOMS, ROWS[0] / 2))


class Holder(jc.solvers.Solver):
    inner: jc.solvers.Solver

    def prepare(self, scheme, spec):
        return self.inner.prepare(scheme, spec)

    def solve(self, scheme, prepared, batch):
        return self.inner.solve(scheme, prepared, batch)


def test_support_and_values_are_the_codes():
    rows = np.vstack([ROWS, ROWS[0] / 2 + 3 * ATOMS[7], np.full(12, np.nan)], dtype="f")
    for found in jc.encode(SCHEME, rows), jax.jit(jc.encode)(SCHEME, rows):
        assert all(leaf.shape in [(18,), (18, 4)] for leaf in jax.tree.leaves(found))
        assert found.support[-2:].tolist() == [[7, -1, -1, -1], [-1] * 4]
        assert_array_equal(
            np.take_along_axis(found.codes, found.support, 1)[:16], found.values[:16]
        )
        assert np.isnan(found.codes[-1]).all() and np.isnan(found.values[-1]).all()
        wanted = np.asarray(found.codes) @ ATOMS + ROWS[:1] / 2
        assert_allclose(jc.decode(SCHEME, found), wanted, atol=1e-5)
        assert_allclose(found.errors, np.sum((wanted - rows) ** 2, 1), atol=1e-5, rtol=1e-5)
    assert_array_equal(pickle.loads(pickle.dumps(found)).codes, found.codes)
    assert jc.encode(jc.pca(ROWS, 2).scheme, ROWS).support is None


def test_decoding_a_support():
    decoded = jc.decode(SCHEME, support=[[[2, -1, 2]]], values=[[[1.0, 9.0, 2.0]]])
    assert_allclose(decoded[0, 0], 3 * ATOMS[2] + ROWS[0] / 2, rtol=1e-5)
    outside = jax.jit(lambda support: jc.decode(SCHEME, support=support, values=np.ones((2, 1))))
    assert np.isnan(outside(np.array([[30], [29]]))).all(1).tolist() == [True, False]
    for options, message in [
        ({"support": [[0]]}, "together"),
        ({"support": [[30]], "values": [[1.0]]}, "from 0 to 29"),
        ({"support": np.array([[3 - 2**32]]), "values": [[1.0]]}, "from 0 to 29"),
        ({"support": [[0.5]], "values": [[1.0]]}, "must be integers"),
        ({"support": [[0]], "values": [[1.0]], "codes": np.ones(30)}, "either"),
    ]:
        with pytest.raises(ValueError, match=message):
            jc.decode(SCHEME, **options)


@pytest.mark.slow
def test_a_network_on_a_sparse_set_has_a_support_too():
    scheme = jc.Scheme(SparseBall(4, 2, nonnegative=True), MLP([4, 8, 12], key=0))
    found = jc.encode(scheme, ROWS)
    assert found.support.shape == (16, 2) and found.values.min() >= 0
    assert_allclose(np.sum((jc.decode(scheme, found) - ROWS) ** 2, 1), found.errors, rtol=1e-5)


@pytest.mark.parametrize("nonzeros", [6, 30])
@pytest.mark.slow_after_first
def test_nonnegative_codes_are_the_best_on_their_atoms(nonzeros):
    atoms, rows = ATOMS + 1, ROWS + 1
    scheme = jc.Scheme(SparseBall(30, nonzeros, 1e4, nonnegative=True), Linear(atoms))
    found = jc.encode(scheme, rows)
    assert found.converged.all() and scheme.codebook.contains(found.codes).all()
    allowed = (np.asarray(found.codes) > 0) | (nonzeros == 30)
    best = [
        optimize.nnls(atoms[own].T, row)[1] ** 2 for own, row in zip(allowed, rows, strict=True)
    ]
    assert_allclose(found.errors, best, rtol=1e-3, atol=1e-4)
    tight = scheme.replace(codebook=scheme.codebook.replace(radius=0.3))
    assert tight.codebook.contains(jc.encode(tight, rows).codes).all()


@pytest.mark.parametrize("form", ["plain", "weighted", "wide", "sparse"])
@pytest.mark.slow_after_first
def test_a_target_stops_at_the_first_atom_that_meets_it(form):
    k = 30 if form in ("plain", "weighted") else 5
    scheme = jc.Scheme(SparseBall(k, 5, 100.0), Linear(ATOMS[:k]))
    mask = np.random.default_rng(1).uniform(0, 3, ROWS.shape) if form == "weighted" else None
    rows = sparse.csr_array(ROWS) if form == "sparse" else ROWS
    errors = [np.sum((1 if mask is None else mask) * ROWS**2, 1)]
    for steps in range(1, 6):
        errors.append(jc.encode(scheme, rows, mask=mask, solver=MatchingPursuit(steps)).errors)
    found = jc.encode(scheme, rows, mask=mask, solver=Holder(MatchingPursuit(target=7.0)))
    assert_array_equal(found.steps, np.minimum(np.sum(np.array(errors) > 7, 0), 5))
    assert found.converged.all() and len(set(found.steps.tolist())) > 2


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.slow_after_first
def test_a_diagonal_prior_gives_the_codes_of_its_matrix(nonnegative):
    random = np.random.default_rng(2)
    prior = jc.Prior(0.3, random.normal(size=30) / 3, np.diag(random.uniform(0.1, 2, 30)))
    mask = random.random(ROWS.shape) < np.linspace(0, 1, 16)[:, None]
    scheme = SCHEME.replace(codebook=SCHEME.codebook.replace(nonnegative=nonnegative))
    full, diagonal = (
        jc.encode(scheme.replace(prior=own), ROWS, mask=mask, prior=True)
        for own in (prior, prior.replace(whitening=np.diag(prior.whitening)))
    )
    assert_allclose(diagonal.codes, full.codes, atol=1e-4)


def test_only_a_nonnegative_set_needs_the_newest_format(tmp_path):
    for nonnegative, version in [(False, 1), (True, 5)]:
        codebook = SparseBall(30, 4, nonnegative=nonnegative)
        jc.save(SCHEME.replace(codebook=codebook), tmp_path / "file")
        with safetensors.safe_open(tmp_path / "file", "numpy") as file:
            text = file.metadata()["jaxcode"]
        assert json.loads(text)["version"] == version and ("nonnegative" in text) == nonnegative
        assert jc.load(tmp_path / "file").codebook.nonnegative == nonnegative
