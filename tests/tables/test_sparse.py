"""Sparse rows give what dense ones do, and the linear methods never make them dense."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import jaxcode as jc
from jaxcode._rows import Sparse
from jaxcode._scheme import training_hashes

RANDOM = np.random.default_rng(0)
RATES = RANDOM.gamma(0.3, size=(150, 3)) @ RANDOM.gamma(0.3, size=(3, 80))
ROWS = RANDOM.poisson(3 * RATES).astype(np.float32)
ROWS[0] = ROWS[:, 0] = 0
MATRIX = sparse.csr_array(ROWS)
LEARNERS = {
    "pca": jc.pca,
    "kmeans": functools.partial(jc.kmeans, key=0, init=ROWS[1:4]),
    "nmf": functools.partial(jc.nmf, key=0),
    "poisson": functools.partial(jc.nmf, key=0, loss="poisson"),
    "standardized": functools.partial(jc.pca, standardize=True),
}


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.slow_after_first
def test_a_learner_agrees_with_its_dense_self_and_reads_no_dense_row(name, monkeypatch):
    weights = np.arange(150) % 3
    dense = LEARNERS[name](ROWS, 3, weights=weights)
    monkeypatch.setattr(Sparse, "__getitem__", None)
    fit = LEARNERS[name](MATRIX, 3, weights=weights)
    assert fit.converged
    assert_allclose(fit.risk, dense.risk, rtol=0.05 if name == "kmeans" else 5e-3)
    assert_allclose(fit.risk, jc.risk(fit.scheme, ROWS, weights=weights), rtol=1e-3)
    assert_allclose(
        jc.encode(fit.scheme, MATRIX).errors,
        jc.encode(fit.scheme, ROWS).errors,
        rtol=5e-3,
        atol=1e-3,
    )
    assert_array_equal(*(training_hashes(own.scheme)[0].hashes for own in (fit, dense)))


def test_every_format_and_every_job_takes_sparse_rows():
    scheme = jc.pca(ROWS[100:], 3).scheme
    wanted = jc.risk(scheme, ROWS)
    rows, columns = np.tile(MATRIX.nonzero(), 2)
    repeats = sparse.coo_matrix((np.tile(MATRIX.data, 2) / 2, (rows, columns)), ROWS.shape)
    for matrix in (
        repeats,
        MATRIX.tocsc().astype(np.uint16),
        MATRIX.tolil(),
        iter([MATRIX[:9], MATRIX[9:]]),
    ):
        assert_allclose(jc.risk(scheme, matrix), wanted, rtol=1e-4)
    assert repeats.nnz == 2 * MATRIX.nnz
    assert_allclose(jax.jit(lambda own: jc.risk(own, MATRIX))(scheme), wanted, rtol=1e-4)
    seen = RANDOM.random(ROWS[:100].shape) < 0.8
    jobs = [
        lambda z: jc.anomaly_scores(scheme, z),
        lambda z: jc.risk(scheme, z, mask=seen),
        lambda z: jc.impute(scheme, z, mask=seen),
        lambda z: jc.error_threshold(scheme, z),
        lambda z: jc.certify(scheme, z, domain=jc.sets.Box(80, 0, 200)).upper,
        lambda z: jc.dictionary(z, 2, key=0, nonzeros=1, max_steps=2).risk,
    ]
    for job in jobs:
        assert_allclose(job(MATRIX[:100]), job(ROWS[:100]), rtol=1e-3, atol=1e-4)


def test_a_column_with_an_offset_costs_no_digits():
    rows = ROWS + np.eye(1, 80, dtype=np.float32) * 1e5
    for learn in LEARNERS["pca"], functools.partial(jc.kmeans, key=0, init=rows[1:4]):
        assert_allclose(learn(sparse.csr_array(rows), 3).risk, learn(rows, 3).risk, rtol=0.05)


def test_spherical_centres_and_fixed_atoms():
    centres = jc.kmeans(MATRIX[ROWS.any(1)], 3, key=0, metric="cosine").scheme.decoder.weight
    assert_allclose(np.linalg.norm(centres, axis=1), 1, rtol=1e-5)
    for name in "kmeans", "nmf", "poisson":
        scheme = LEARNERS[name](MATRIX, 3, init=ROWS[1:3], fixed=[1]).scheme
        assert_array_equal(scheme.decoder.weight[1], ROWS[2])


def test_poisson_nmf_of_rank_one_is_the_product_of_the_margins():
    rates = np.outer(ROWS.sum(1), ROWS.sum(0)) / ROWS.sum()
    fit = jc.nmf(MATRIX, 1, key=0, loss="poisson")
    assert_allclose(fit.risk, special.kl_div(ROWS, rates).sum(1).mean(), rtol=1e-4)


def test_poisson_nmf_never_sees_a_hidden_count():
    seen = RANDOM.random(ROWS.shape) < 0.7
    fit = jc.nmf(np.where(seen, ROWS, -1), 3, key=0, loss="poisson", mask=seen)
    assert_allclose(fit.history[-1], fit.risk, rtol=5e-3)
    rates = np.asarray(jc.decode(fit.scheme, jc.encode(fit.scheme, ROWS, mask=seen)))
    assert np.linalg.norm(rates - 3 * RATES) < 0.25 * np.linalg.norm(3 * RATES)


def test_bad_sparse_rows_are_named():
    for value, complaint in (
        (np.nan, "row 7 of data is not finite"),
        (-1, "row 7 of data has a neg"),
    ):
        rows = ROWS.copy()
        rows[7, 5] = value
        with pytest.raises(ValueError, match=complaint):
            jc.nmf(sparse.csr_array(rows), 3, key=0, loss="poisson")
    with pytest.raises(ValueError, match="needs a dense array"):
        jc.transport.wasserstein(*[sparse.csr_array((10**5, 10**5))] * 2)


@pytest.mark.parametrize("lines", [1, len(ROWS)], ids=["one mask", "a mask for each row"])
def test_masked_counts_encode_alike_when_they_are_sparse(lines):
    scheme = jc.nmf(MATRIX, 3, key=0, loss="poisson").scheme
    mask = np.random.default_rng(1).choice([0, 0.5, 1, 2], (lines, ROWS.shape[1]))
    mask[1:2] = 0
    for given in scheme, scheme.replace(codebook=jc.sets.NonnegativeBall(3, 1.0)):
        found = jc.encode(given, MATRIX, mask=mask)
        rates = np.float64(jc.decode(given, found))
        assert found.converged.all()
        assert_allclose(found.errors, jc.encode(given, ROWS, mask=mask).errors, 1e-2, 1e-4)
        fair = (rates >= 1e-7 * ROWS).all(1)
        losses = (mask * np.where(fair[:, None], special.kl_div(ROWS, rates), 0)).sum(1)
        assert fair.any()
        assert_allclose(np.asarray(found.errors)[fair], losses[fair], 1e-3, 1e-4)


def test_advice_for_one_sparse_row_works():
    scheme, row = jc.pca(MATRIX, 2).scheme, sparse.coo_array(ROWS[0])
    with pytest.raises(ValueError, match=r"pass data\.reshape\(1, -1\)"):
        jc.encode(scheme, row)
    assert_allclose(jc.risk(scheme, row.reshape(1, -1)), jc.risk(scheme, ROWS[:1]), rtol=1e-4)


def clustered_counts():
    random = np.random.default_rng(0)
    topics = random.gamma(1, size=(4, 80)) * (random.random((4, 80)) < 0.2)
    return np.float32(random.poisson(3 * topics[random.integers(4, size=300)]))


@pytest.mark.parametrize("offset", [1e3, 1e5])
def test_nmf_of_sparse_rows_with_an_offset_finds_every_part(offset):
    rows = clustered_counts() + np.eye(1, 80, dtype=np.float32) * np.float32(offset)
    assert jc.nmf(sparse.csr_array(rows), 4, key=0).risk < 1.02 * jc.nmf(rows, 4, key=0).risk


@pytest.mark.parametrize("container", [sparse.csr_array, np.asarray])
def test_a_very_heavy_row_is_never_merged_for_free(container):
    rows, weights = container(clustered_counts()), np.ones(300)
    totals = []
    for weights[0] in 1e6, 1e10:
        totals.append(jc.kmeans(rows, 4, key=1, weights=weights).risk * weights.sum())
    assert totals[1] < 1.1 * totals[0]


def test_nmf_finds_the_few_positive_rows():
    rows = -clustered_counts()
    rows[:10] *= -0.3
    gains = [
        np.sum(rows**2) / 300 - jc.nmf(own, 4, key=0).risk for own in (rows, sparse.csr_array(rows))
    ]
    assert min(gains) > 0.5 * np.sum(rows[:10] ** 2) / 300


def test_atoms_have_norm_one_though_no_row_is_positive():
    rows = -clustered_counts()
    for own in rows, sparse.csr_array(rows):
        fit = jc.nmf(own, 4, key=0)
        assert_allclose(np.linalg.norm(fit.scheme.decoder.weight, axis=1), 1, rtol=1e-5)
        assert_allclose(fit.risk, np.sum(rows**2) / 300, rtol=1e-4)
