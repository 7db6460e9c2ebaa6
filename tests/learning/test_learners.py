"""What each classical learner finds, against scikit-learn and planted solutions."""

import itertools
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.spatial import ConvexHull
from scipy.spatial.distance import cdist
from sklearn import cluster, datasets, decomposition

import jaxcode as jc
from jaxcode import sets
from jaxcode._nearest import with_repeats
from jaxcode.decoders import Linear
from tests.examples import normal

DIGITS = jc.datasets.digits().reshape(-1, 64)[:1000]


def atoms(result):
    return np.asarray(result.scheme.decoder.weight)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.slow
def test_kmeans_is_as_good_as_scikit_learn():
    theirs = np.mean([cluster.KMeans(10, random_state=s).fit(DIGITS).inertia_ for s in range(5)])
    assert np.mean([jc.kmeans(DIGITS, 10, key=s).risk for s in range(5)]) < 1.002 * theirs / 1000


def test_one_run_finds_planted_clusters_even_from_a_bad_start():
    centres = np.float32(list(itertools.product(range(5), repeat=2)))
    rows = np.repeat(centres, 40, 0) + 0.12 * normal(1000, 2)
    for options in [{"key": 0}, {"key": 1}, {"key": 2}, {"key": 0, "init": rows[:25]}]:
        result = jc.kmeans(rows, 25, **options)
        assert cdist(centres, atoms(result)).min(1).max() < 0.1
        assert result.used == 25


def test_more_centres_than_points():
    result = jc.kmeans(np.repeat([0, 1, 2], 50), 5, key=0)
    assert (result.risk, result.used, result.converged) == (0, 3, True)
    assert len(result.history) <= 4 and np.isfinite(atoms(result)).all()


@pytest.mark.slow
def test_kmeans_through_a_sketch_ends_at_the_means_of_all_rows():
    centres, labels = 3 * normal(16, 192), np.arange(4500) % 16
    rows = centres[labels] + normal(4500, 192, seed=1)
    result = jc.kmeans(rows, 16, key=0)
    means = [rows[labels == label].mean(0) for label in range(16)]
    assert cdist(means, atoms(result)).min(1).max() < 1e-3
    assert result.risk == jc.risk(result.scheme, rows)


def test_cosine_kmeans_ignores_lengths():
    rays, labels = unit(normal(4, 6)), np.arange(60) % 4
    rows = (rays[labels] + 0.02 * normal(60, 6, seed=1)) * np.geomspace(0.01, 100, 60)[:, None]
    result = jc.kmeans(rows, 4, key=0, metric="cosine")
    wanted = unit(np.array([unit(rows[labels == label]).sum(0) for label in range(4)]))
    assert cdist(wanted, atoms(result)).min(1).max() < 1e-4
    found = jc.encode(result.scheme, rows).indices
    assert_allclose(atoms(result)[found], wanted[labels], atol=1e-4)


@pytest.mark.parametrize("rows", [DIGITS, DIGITS.T], ids=["tall", "wide"])
def test_pca_agrees_with_scikit_learn(rows):
    theirs, result = decomposition.PCA(5, svd_solver="full").fit(rows), jc.pca(rows, 5)
    assert_allclose(atoms(result), theirs.components_, atol=2e-4)
    assert_allclose(jc.encode(result.scheme, rows).codes, theirs.transform(rows), atol=2e-3)
    far = theirs.mean_ + 5 * (rows[:16] - theirs.mean_)
    assert_allclose(jc.encode(result.scheme, far).codes, theirs.transform(far), atol=1e-2)


@pytest.mark.parametrize("decay", [0, 0.5])
def test_large_pca_is_within_its_tolerance(decay):
    rows = normal(9000, 700) / np.arange(1, 701, dtype=np.float32) ** decay + 50
    result = jc.pca(rows, 8)
    least = np.linalg.eigvalsh(np.cov(rows.T, bias=True))[:-8].sum()
    assert result.converged
    assert least * (1 - 1e-5) <= result.risk <= least * 1.002


def test_large_pca_finds_what_its_sample_missed():
    rows = normal(9000, 700) * 30 / np.arange(1, 701, dtype=np.float32)
    rows[:, -1], weights = 0, np.ones(9000)
    rows[0, -1], weights[0] = 1e6, 1e-3
    assert atoms(jc.pca(rows, 8, weights=weights))[0, -1] > 0.99


@pytest.mark.slow
def test_large_wide_pca():
    rows = normal(500, 100) / np.arange(1, 101) @ normal(100, 20_000, seed=1)
    least = np.sum(np.linalg.svd(rows - rows.mean(0), compute_uv=False)[8:] ** 2) / 500
    assert jc.pca(rows, 8).risk <= 1.002 * least


def test_pca_of_columns_on_very_different_scales():
    rows = datasets.load_breast_cancer().data
    least = np.linalg.eigvalsh(np.cov(rows.T, bias=True))[:-15].sum()
    assert_allclose(jc.pca(rows, 15).risk, least, rtol=0.01)


def test_a_start_far_from_the_rows():
    for seed in range(4):
        result = jc.kmeans(normal(1000, 2, seed=seed) + 1e5, 25, key=0, init=normal(25, 2))
        assert result.used == 25 and result.risk < 0.15


@pytest.mark.slow
def test_nmf_with_a_large_offset_or_a_binding_radius():
    rows = np.random.default_rng(0).random((30, 6))
    assert jc.nmf(rows + 1000, 3, key=0).risk < 0.8 * jc.nmf(rows + 1000, 1, key=0).risk
    bound = jc.nmf(10 * rows, 3, key=0, radius=1)
    assert_allclose(bound.history[-1], bound.risk, rtol=0.01)


def test_nmf_is_as_good_as_scikit_learn():
    theirs = decomposition.NMF(6, max_iter=2000, random_state=0).fit(DIGITS).reconstruction_err_
    result = jc.nmf(DIGITS, 6, key=0)
    assert result.risk < 1.01 * theirs**2 / 1000
    assert atoms(result).min() >= 0
    codes = jc.encode(result.scheme, DIGITS).codes
    assert np.linalg.norm(codes, axis=1).max() < result.scheme.codebook.radius / 5


def test_nmf_recovers_planted_factors_through_a_sample():
    planted = np.maximum(normal(3, 6, seed=3), 0)
    rows = np.maximum(normal(9000, 3, seed=1), 0) @ planted
    result = jc.nmf(rows, 3, key=0)
    assert result.risk < 1e-5 * np.sum(np.var(rows, 0))
    assert result.risk == jc.risk(result.scheme, rows)


@pytest.mark.parametrize("options", [{"radius": 3}, {"nonzeros": 1}])
@pytest.mark.slow
def test_dead_atoms_are_repaired(options):
    rays = unit(normal(8, 10))
    rows = rays[np.arange(240) % 8] * np.linspace(2, 3, 240)[:, None]
    result = jc.dictionary(rows, 8, key=0, init=rays[[0, 0, 0, 0, 1, 2, 3, 4]], **options)
    assert np.abs(rays @ atoms(result).T).max(1).min() > 0.999


def test_atoms_do_not_grow_to_dodge_the_radius(tmp_path):
    result = jc.dictionary(DIGITS[:60], 4, key=0, radius=0.1)
    assert np.linalg.norm(atoms(result), axis=1).max() <= 1 + 1e-6
    jc.save(result.scheme, tmp_path / "scheme")
    codes = jc.encode(jc.load(tmp_path / "scheme"), DIGITS[:60]).codes
    assert np.abs(codes).sum(1).max() <= 0.1 * (1 + 1e-6)


@pytest.mark.slow
def test_archetypes_reach_every_vertex_of_a_flat_table():
    random = np.random.default_rng(0)
    large = np.round(random.gamma(3, 2e4, (300, 2)))
    rows = np.float32(np.c_[large, large.sum(1), 30 * random.random((300, 9))])
    vertices = rows[ConvexHull(large).vertices]
    enclosing = jc.risk(jc.Scheme(sets.Simplex(len(vertices)), Linear(vertices)), rows)
    result = jc.archetypes(rows, len(vertices) + 2, key=0, init=rows[:1], fixed=[0])
    assert result.risk <= enclosing
    assert_allclose(atoms(result)[0], rows[0])
    # Exchanges that are judged by ADMM's codes without the finish fail for some keys.
    for key in range(4):
        assert jc.archetypes(rows, len(vertices) + 2, key=key).risk <= enclosing


@pytest.mark.slow
def test_archetypes_take_an_exchange_that_pays_only_once_the_others_move():
    random = np.random.default_rng(3)
    parts = random.gamma(1, 1, (12, 12))[:6]
    rows = random.gamma(1, 1, (300, 6)) @ parts + 0.02 * random.normal(size=(300, 12))
    # Alternation alone ends at 5.89, and the best risk that is known is 5.69.
    assert jc.archetypes(np.float32(rows), 8, key=0).risk < 5.75


@pytest.mark.slow
def test_archetypes_find_the_corners_and_stay_in_the_hull():
    corners = 3 * normal(3, 6)
    mixed = np.random.default_rng(0).dirichlet([0.2] * 3, 250) @ corners
    rows = (mixed + 0.01 * normal(250, 6, seed=1)).astype(np.float32)
    found = atoms(jc.archetypes(rows, 3, key=0, init=corners[:1] * 10))
    assert cdist(corners, found).min(1).max() < 0.1
    system = np.vstack([rows.T, np.full(250, 100)])
    assert max(optimize.nnls(system, np.append(atom, 100))[1] for atom in found) < 1e-4


@pytest.mark.slow
def test_product_quantizer_is_kmeans_on_each_block():
    result = jc.product_quantizer(DIGITS[:, :31], 2, 4, key=0)
    blocks = np.array_split(DIGITS[:, :31], 2, 1)
    theirs = sum(cluster.KMeans(4, n_init=3, random_state=0).fit(b).inertia_ for b in blocks) / 1000
    assert result.risk < 1.03 * theirs
    assert result.used == (4, 4)
    assert jc.encode(result.scheme, DIGITS[:, :31]).indices.shape == (1000, 2)


def test_fit_on_linear_schemes():
    decoder = Linear(normal(3, 64), np.zeros(64))
    subspace = jc.fit(jc.Scheme(sets.Ball(3, 100), decoder), DIGITS, key=0)
    assert_allclose(subspace.risk, jc.pca(DIGITS, 3).risk, rtol=2e-3)
    assert len(subspace.history) < 100
    blank = jc.Scheme(sets.Ball(3, 100), Linear(np.zeros((3, 64)), np.zeros(64)))
    assert_allclose(jc.fit(blank, DIGITS, key=0).risk, subspace.risk, rtol=2e-3)
    centres = jc.fit(jc.Scheme(sets.Basis(3), decoder), DIGITS, key=0)
    assert centres.used == 3
    assert_allclose(centres.risk, jc.kmeans(DIGITS, 3, key=0).risk, rtol=0.03)


def parts_and_rows():
    random = np.random.default_rng(0)
    parts = unit(random.gamma(0.7, 5, (3, 6)))
    return parts, np.abs(random.gamma(1, 10, (30, 3)) @ parts + 0.3 * normal(30, 6))


@pytest.mark.slow
def test_nmf_works_harder_when_its_atoms_are_nearly_parallel():
    random = np.random.default_rng(0)
    rows = random.random((1000, 6)) ** 3 @ random.random((6, 64)) + 0.1 * random.random((1000, 64))
    squares = np.linalg.svd(rows, compute_uv=False) ** 2 / 1000
    result = jc.nmf(rows, 16, key=0)
    assert result.converged and result.risk < 1.1 * squares[16:].sum()


@pytest.mark.slow
def test_the_length_of_a_fixed_atom_does_not_matter():
    parts, rows = parts_and_rows()
    risks = []
    for init in (np.float32(length * parts[:2]) for length in (1, 0.03, 1000)):
        result = jc.nmf(rows, 3, key=0, init=init, fixed=[0, 1])
        assert np.array_equal(atoms(result)[:2], init)
        risks.append(result.risk)
    assert_allclose(risks, risks[0], rtol=0.01)


@pytest.mark.parametrize("copies", [1, 12])
def test_kmeans_finds_rare_far_rows(copies):
    rows = np.random.default_rng(0).random((20_000, 6), "f")
    for axis in range(3):
        rows[100 * axis : 100 * axis + copies, axis] += 300 / copies**0.5
    for key in range(4):
        assert jc.kmeans(rows, 4, key=key).risk < 1.01 * 6 / 12


def test_nmf_finds_rare_far_rows():
    rows = np.pad(np.abs(normal(9000, 1)) * [1, 2, 3], ((0, 0), (0, 3)))
    rows[0, 3], rows[1, 4] = 100, 100
    assert all(jc.nmf(rows, 3, key=key).risk < 1e-6 for key in range(4))


@pytest.mark.parametrize("learn", [jc.nmf, jc.archetypes, partial(jc.dictionary, nonzeros=2)])
def test_a_huge_row_without_weight_does_no_harm(learn):
    rows, weights = parts_and_rows()[1], np.arange(30) > 0
    clean = learn(rows, 3, key=0, weights=weights)
    rows[0] = 1e30
    assert learn(rows, 3, key=0, weights=weights).risk == clean.risk


def test_one_round_of_a_sparse_dictionary_learns():
    rows = parts_and_rows()[1]
    first = jc.dictionary(rows, 3, key=0, nonzeros=2, max_steps=1)
    assert first.risk < first.history[0]


def test_very_wide_centres_get_no_padding():
    assert with_repeats(np.zeros((2, 100))).shape == (16, 100)
    assert with_repeats(np.zeros((2, 100_000))).shape == (2, 100_000)
