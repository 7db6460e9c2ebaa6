"""Priors on codes, and what is built on them: `impute` and `anomaly_scores`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode import sets
from jaxcode.decoders import Linear, from_function
from tests.examples import normal

ATOMS, BIAS = normal(2, 6, seed=1), normal(6, seed=2)
ROWS = normal(300, 2) * np.float32([[3, 1]]) @ ATOMS + BIAS + 0.3 * normal(300, 6, seed=3)
SEEN = normal(300, 6, seed=4) > -0.5
GAPS = np.where(SEEN, ROWS, np.nan)
MEAN, COVARIANCE = np.array([0.5, -1]), np.array([[2, 0.5], [0.5, 1]])
PLANE = jc.Scheme(sets.Ball(2, 100.0), Linear(ATOMS, BIAS), prior=jc.Prior(0.7, MEAN, COVARIANCE))


def likeliest(rows, weights, atoms=ATOMS, bias=BIAS):
    precision = 0.7 * np.linalg.inv(COVARIANCE)
    grams = np.einsum("nd,ad,bd->nab", weights, atoms, atoms) + precision
    pulls = (weights * (rows - bias)) @ atoms.T + precision @ MEAN
    return np.linalg.solve(grams, pulls[..., None])[..., 0]


@pytest.mark.parametrize("form", ["linear", "function", "Huber"])
@pytest.mark.slow_after_first
def test_the_prior_gives_the_ridge_solution_and_errors_stay_residuals(form):
    scheme = PLANE
    if form == "function":
        scheme = scheme.replace(decoder=from_function(lambda own, h: h @ own + BIAS, ATOMS))
    if form == "Huber":
        scheme = scheme.replace(loss=jc.losses.Huber(1e3))
    weights = 3.0 * SEEN[:12]
    found = jc.encode(scheme, GAPS[:12], mask=weights, prior=True)
    assert_allclose(found.codes, likeliest(ROWS[:12], weights), atol=0.02)
    residuals = ROWS[:12] - np.asarray(found.codes) @ ATOMS - BIAS
    assert_allclose(found.errors, np.sum(weights * residuals**2, 1), rtol=1e-3, atol=1e-5)


def test_plain_encode_ignores_the_prior_and_an_operator_keeps_it():
    assert_array_equal(
        jc.encode(PLANE, ROWS).codes, jc.encode(PLANE.replace(prior=None), ROWS).codes
    )
    matrix = normal(6, 1, seed=5)
    found = jc.encode(PLANE, ROWS @ matrix, operator=matrix, prior=True)
    wanted = likeliest(ROWS @ matrix, np.ones((300, 1)), ATOMS @ matrix, BIAS @ matrix)
    assert_allclose(found.codes, wanted, atol=1e-3)


@pytest.mark.slow
def test_errors_and_scores_have_their_true_gradients_under_jit():
    def both(rows):
        errors = jc.encode(PLANE, rows, prior=True).errors
        return jnp.stack([errors.sum(), jc.anomaly_scores(PLANE, rows).sum()])

    direction = normal(4, 6, seed=6)
    slopes = np.sum(np.asarray(jax.jit(jax.jacrev(both))(ROWS[:4])) * direction, (1, 2))
    wanted = (both(ROWS[:4] + 0.1 * direction) - both(ROWS[:4] - 0.1 * direction)) / 0.2
    assert_allclose(slopes, wanted, rtol=2e-3)


def test_pca_scores_are_the_mahalanobis_distances_of_probabilistic_pca():
    centred = ROWS - ROWS.mean(0, dtype=float)
    variances, axes = np.linalg.eigh(centred.T @ centred / 300)
    variances[:4] = variances[:4].mean()
    scores = jc.anomaly_scores(jc.pca(ROWS, 2).scheme, ROWS)
    assert_allclose(scores, np.sum((centred @ axes) ** 2 / variances, 1), rtol=1e-3)


def test_a_threshold_on_scores_is_their_order_statistic():
    scores = np.sort(jc.anomaly_scores(PLANE, ROWS[:99]))
    assert (
        scores[89]
        <= jc.error_threshold(PLANE, ROWS[:99], coverage=0.9, prior=True)
        < 1.001 * scores[89]
    )


def test_a_rare_centre_is_a_surprise():
    rows = np.r_[np.zeros(90), np.full(10, 10)][:, None] + 0.1 * normal(100, 1)
    scheme = jc.kmeans(rows, 2, key=0).scheme
    scores = jc.anomaly_scores(scheme, np.sort(scheme.decoder.weight, 0))
    assert_allclose(scores, -2 * np.log([0.9, 0.1]), rtol=1e-3)


@pytest.mark.slow
def test_impute_keeps_what_was_observed_in_every_form():
    given = GAPS.astype(float) + 1e-9
    given[0] = np.nan
    filled = jc.impute(PLANE, given)
    seen = ~np.isnan(given)
    assert_array_equal(filled[seen], given[seen])
    assert_allclose(filled[~seen], (likeliest(ROWS, 1.0 * seen) @ ATOMS + BIAS)[~seen], atol=1e-3)
    assert_allclose(filled[0], MEAN @ ATOMS + BIAS, atol=1e-4)
    junk = np.where(seen, given, 99)
    assert_allclose(jc.impute(PLANE, junk, mask=seen), filled)
    assert_allclose(jc.impute(PLANE, np.ma.array(junk, mask=~seen)), filled)
    assert_allclose(jax.jit(jc.impute)(PLANE, given), filled, atol=1e-3)
    with pytest.raises(ValueError, match="row 1 of data has an observed entry"):
        jc.impute(PLANE, [[0.0] * 6, [np.inf, *[np.nan] * 5]])


@pytest.mark.parametrize(
    "learn",
    [
        jc.pca,
        functools.partial(jc.nmf, key=0),
        pytest.param(
            functools.partial(jc.autodecoder, key=0, hidden=(16,)), marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.slow
def test_a_code_that_is_nearly_as_long_as_the_row_still_beats_column_means(learn):
    rows, gaps = ROWS - ROWS.min(), GAPS - ROWS.min()
    fit = learn(gaps, 5, mask=SEEN)
    assert_allclose(fit.risk, jc.risk(fit.scheme, gaps, mask=SEEN), rtol=1e-4, atol=1e-8)
    errors = [
        np.linalg.norm((own - rows)[~SEEN])
        for own in (jc.impute(fit.scheme, gaps), np.nanmean(gaps, 0))
    ]
    assert errors[0] < 0.6 * errors[1]


def test_masked_pca_finds_the_noise():
    assert_allclose(jc.pca(GAPS, 2, mask=SEEN).scheme.prior.noise, 0.09, rtol=0.15)


def test_a_column_that_is_never_observed_is_named():
    with pytest.raises(ValueError, match="column 2 of data has no observed entry"):
        jc.pca(ROWS, 2, mask=np.arange(6) != 2)


@pytest.mark.parametrize("job", [jc.impute, jc.anomaly_scores])
def test_a_scheme_with_no_prior_says_how_to_get_one(job):
    with pytest.raises(ValueError, match=r"replace\(prior=jaxcode.Prior"):
        job(PLANE.replace(prior=None), ROWS)


def test_bad_priors_are_refused_and_stale_ones_are_dropped():
    with pytest.raises(ValueError, match="positive definite"):
        jc.Prior(1.0, covariance=np.ones((2, 2)))
    with pytest.raises(ValueError, match="noise must be positive"):
        jc.Prior(0)
    with pytest.raises(ValueError, match="for codes of length 3"):
        PLANE.replace(prior=jc.Prior(1.0, np.zeros(3)))
    assert PLANE.replace(codebook=sets.Ball(1), decoder=Linear(ATOMS[:1])).prior is None
    assert PLANE.replace(codebook=sets.Box(2)).prior is PLANE.prior


def test_a_small_radius_around_the_users_decoder_is_pointed_out():
    scheme = jc.Scheme(sets.Ball(2, 0.1), from_function(lambda own, h: h @ own + BIAS, ATOMS))
    with pytest.warns(UserWarning, match="radius of 0.1 may be too small"):
        jc.encode(scheme, ROWS[:16])
    with pytest.warns() as heard:
        jc.encode(scheme.replace(codebook=sets.Ball(2, 100.0)), ROWS[:16])
        jc.encode(scheme, ROWS[:16])
    assert len(heard) == 1


def test_variances_alone_get_advice():
    with pytest.raises(ValueError, match=r"pass numpy\.diag"):
        jc.Prior(0.1, covariance=[1.0, 4.0])
