"""Learners with their defaults, on rows whose right answer is known and easily missed."""

import numpy as np
import pytest
from scipy import sparse, special
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer

import jaxcode as jc
from jaxcode._learning.likely_entries import _is_determined
from jaxcode._learning.quantizers.sample import held_count, with_copies_together
from jaxcode._learning.starts import mean_starts
from jaxcode._rows import Rows, for_training
from jaxcode.sklearn import SchemeImputer, SchemeOutlierDetector


def relative_miss(scheme, rows, clean, **options):
    rebuilt = jc.decode(scheme, jc.encode(scheme, rows, **options))
    return np.linalg.norm(rebuilt - clean) / np.linalg.norm(clean)


def mixed_peaks(random, count, width):
    bands = np.linspace(0, 1, 80)
    peaks = np.exp(-(((bands - np.array([[0.25], [0.5], [0.75]])) / width) ** 2))
    return random.gamma(2, size=(count, 3)) @ peaks


def test_starts_are_means_of_disjoint_groups_of_neighbours():
    codes = np.float32(np.random.default_rng(0).permutation(16))[:, None] * [1, -2]
    starts = mean_starts(jc.sets.Ball(2, 99), codes, 6)
    assert sorted(starts[:4, 0]) == [1.5, 5.5, 9.5, 13.5]
    assert np.all((starts[4:, 0] > 1.5) & (starts[4:, 0] < 13.5)) and len(set(starts[:, 0])) == 6
    assert mean_starts(jc.sets.Ball(2, 99), codes[:3], 1) == pytest.approx(codes[:3].mean(0)[None])


@pytest.mark.parametrize("learn", ["prepare", pytest.param("autodecoder", marks=pytest.mark.slow)])
def test_no_start_decodes_to_a_training_row(learn):
    rows, fresh = np.random.default_rng(0).random((2, 300, 4), "f")
    if learn == "prepare":
        decoder = jc.decoders.from_function(lambda _, code: code)
        scheme = jc.prepare(jc.Scheme(jc.sets.Box(4), decoder), rows, key=0)
    else:
        scheme = jc.autodecoder(rows, 4, key=0, hidden=(32,), steps=300).scheme
    decoded = jc.decode(scheme, scheme.starts)
    trained, new = (cdist(part, decoded).min(1) for part in (rows, fresh))
    assert trained.min() > 1e-3 and np.median(trained) > 0.7 * np.median(new)


def test_nmf_averages_noise_that_dips_below_zero():
    random = np.random.default_rng(0)
    clean = mixed_peaks(random, 200, 0.04)
    rows = clean + 0.3 * random.normal(size=clean.shape)
    whole, clipped = jc.nmf(rows, 3, key=0).scheme, jc.nmf(rows.clip(0), 3, key=0).scheme
    assert np.min(whole.decoder.weight) >= 0
    assert relative_miss(whole, rows, clean) < 0.7 * relative_miss(clipped, rows.clip(0), clean)


def test_pca_heeds_inverse_variances_of_very_different_sizes():
    random = np.random.default_rng(0)
    clean = mixed_peaks(random, 300, 0.15)
    deviations = 0.05 * random.lognormal(0, 1.5, clean.shape)
    rows, weights = clean + deviations * random.normal(size=clean.shape), deviations**-2
    fit = jc.pca(rows, 3, mask=weights)
    assert fit.converged and fit.risk < jc.risk(jc.pca(clean, 3).scheme, rows, mask=weights)


def test_a_share_of_the_variance_near_one():
    places, rates = np.linspace(0, 1, 400), np.random.default_rng(0).uniform(0.1, 3, (100, 1))
    rows = 1 / (1 + rates * places + (rates * places) ** 2)
    variances = np.linalg.svd(rows - rows.mean(0), compute_uv=False) ** 2
    needed = np.argmax(np.cumsum(variances) >= (1 - 1e-10) * variances.sum()) + 1
    assert jc.pca(rows, 1 - 1e-10).scheme.codebook.dim == needed


def test_empty_columns_change_no_sparse_axis():
    narrow = sparse.random_array((200, 60), density=0.1, format="csr", dtype="f", rng=0)
    wide = sparse.hstack([sparse.csr_array((200, 500), dtype="f"), narrow], "csr")
    few, many = (np.asarray(jc.pca(rows, 3).scheme.decoder.weight) for rows in (narrow, wide))
    assert not many[:, :500].any() and many[:, 500:] == pytest.approx(few, abs=1e-5)


@pytest.mark.slow
def test_poisson_nmf_finds_small_topics():
    random, sizes = np.random.default_rng(0), 0.6 ** np.arange(12)
    topics = random.dirichlet(np.full(100, 0.05), 12)
    rates = 300 * topics[random.choice(12, 1500, p=sizes / sizes.sum())]
    counts = np.float32(random.poisson(rates))
    assert (
        jc.nmf(counts, 12, key=0, loss="poisson").risk < special.kl_div(counts, rates).sum(1).mean()
    )


@pytest.mark.slow
def test_a_dictionary_finds_every_planted_atom():
    random = np.random.default_rng(0)
    atoms = random.normal(size=(64, 32))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    used = np.argsort(random.random((4000, 64)), 1)[:, :3]
    rows = np.einsum("ns,nsd->nd", random.uniform(0.5, 1.5, used.shape), atoms[used])
    fit = jc.dictionary(rows + 0.01 * random.normal(size=rows.shape), 64, key=0, nonzeros=3)
    assert np.abs(atoms @ np.asarray(fit.scheme.decoder.weight).T).max(1).min() > 0.99


@pytest.mark.slow
def test_the_estimators_choose_a_k_that_suits_the_table():
    rows = load_breast_cancer().data
    rows = (rows - rows.mean(0)) / rows.std(0)
    hidden = np.random.default_rng(0).random(rows.shape) < 0.1
    filled = SchemeImputer().fit_transform(np.where(hidden, np.nan, rows))
    assert np.sqrt(np.mean((filled - rows)[hidden] ** 2)) < 0.43  # IterativeImputer's is 0.395.
    assert SchemeOutlierDetector().fit(rows[:, :1]).predict([[0.0], [50.0]]).tolist() == [1, -1]


@pytest.mark.slow
def test_the_detector_is_not_fooled_by_its_own_training_rows():
    random = np.random.default_rng(0)
    blobs = 10 * random.normal(size=(3, 6))[random.integers(3, size=500)]
    rows = np.float32(np.r_[100 * random.normal(size=(5, 6)), blobs + random.normal(size=(500, 6))])
    detector = SchemeOutlierDetector("kmeans", 8, contamination=0.01, random_state=0)
    assert (detector.fit_predict(rows)[:5] == -1).all()

    wide = np.float32(random.normal(size=(400, 300)) / np.arange(1, 301) ** 0.5)
    detector = SchemeOutlierDetector("pca", 20, random_state=0).fit(wide[:100])
    assert 0.02 < np.mean(detector.predict(wide[100:]) == -1) < 0.2
    detector.set_params(contamination=0.5).fit(wide[:100])
    assert 0.3 < np.mean(detector.predict(wide[100:]) == -1) < 0.7


def test_cross_fitting_changes_no_score_where_nothing_is_overfitted():
    rows = np.float32(np.random.default_rng(0).normal(size=(1000, 2)) * [3, 1] + 50)
    detector = SchemeOutlierDetector("pca", 1, random_state=0).fit(rows)
    unseen, _ = detector._cross_fit(detector._checked(rows, reset=False))
    assert np.median(unseen / detector.score_samples(rows)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_a_quantizer_sets_copies_aside_together(noise):
    random = np.random.default_rng(0)
    kinds = random.permutation(np.repeat(np.arange(300), 10))
    rows = random.normal(size=(300, 20))[kinds] + noise * random.normal(size=(3000, 20))
    ordered = with_copies_together(rows, random)
    held, trained = np.split(ordered, [held_count(3000)])
    assert np.sum(cdist(held, trained).min(1) < 0.1) < 10  # The last group may be cut.
    assert np.array_equal(np.sort(ordered, 0), np.sort(rows, 0))
    for unchanged in random.normal(size=(3000, 2)), rows[random.integers(5, size=3000)]:
        assert with_copies_together(unchanged, random) is unchanged


@pytest.mark.parametrize("batches", [False, True])
def test_thin_columns_or_rows_call_for_a_prior(batches):
    def is_determined(seen):
        rows = np.where(seen, 1, np.nan).astype("f")
        given = np.split(np.ma.masked_invalid(rows), [7, 30]) if batches else None
        data = Rows.of(given) if given else Rows.of(rows, mask=seen)
        return _is_determined(for_training(data, gaps=True), seen.sum(1), 2)

    seen = np.ones((60, 90), bool)
    assert is_determined(seen)
    seen[3:, 45:] = False
    assert not is_determined(seen) and not is_determined(seen.T)


def test_the_prior_of_an_overcomplete_dictionary_is_no_larger_than_its_atoms(tmp_path):
    rows = np.float32(np.random.default_rng(0).normal(size=(200, 4)))
    jc.save(jc.dictionary(rows, 16, key=0, radius=2, max_steps=2).scheme, tmp_path / "scheme")
    scheme = jc.load(tmp_path / "scheme")
    assert scheme.prior.whitening.shape == (16,)
    full = scheme.replace(prior=scheme.prior.replace(whitening=np.diag(scheme.prior.whitening)))
    errors = (jc.encode(own, rows[:9], prior=True).errors for own in (scheme, full))
    np.testing.assert_allclose(*errors, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("share", [0.3, 0.8])
def test_the_risk_of_masked_pca_is_that_of_a_fresh_search(share):
    random = np.random.default_rng(0)
    rows = np.float32(random.normal(size=(300, 12)) * np.arange(1, 13))
    mask, weights = random.random(rows.shape) < share, random.random(300)
    fit = jc.pca(rows, 3, mask=mask, weights=weights)
    fresh = jc.risk(fit.scheme, rows, mask=mask, weights=weights)
    np.testing.assert_allclose(fit.risk, fresh, rtol=2e-3)


@pytest.mark.slow
def test_the_risk_of_a_quantizer_counts_rare_rows_that_it_never_trained_on():
    random = np.random.default_rng(1)
    rows = np.float32(random.normal(0, 1e-2, (300_000, 4)))
    rows[:, :2] += random.random((len(rows), 2))
    rows[[123_457, 200_001], 3] = 3
    fit = jc.quantizer(rows, 2, key=0, effort="fast")
    np.testing.assert_allclose(fit.risk, jc.risk(fit.scheme, rows), rtol=1e-5)
