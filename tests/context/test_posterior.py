"""Draws against the closed form of a linear scheme's posterior, and intervals against coverage."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcode as jc

RANDOM = np.random.default_rng(0)
ATOMS, BIAS = RANDOM.normal(size=(2, 5)), RANDOM.normal(size=5)
MEAN, COVARIANCE, NOISE = np.array([1.0, -1.0]), np.array([[2.0, 0.8], [0.8, 1.0]]), 0.3
LINEAR = jc.Scheme(
    jc.sets.Ball(2, 1e3), jc.decoders.Linear(ATOMS, BIAS), prior=jc.Prior(NOISE, MEAN, COVARIANCE)
)
ROW = RANDOM.normal(size=(1, 5))
WEIGHTS = np.array([4.0, 0.25, 0.0, 1.0, 0.0])
SEEN = np.arange(5) < 2


def exact(matrix, precisions):
    """The mean and the covariance of the code, given `ROW @ matrix`."""
    atoms = ATOMS @ matrix
    covariance = np.linalg.inv(atoms * precisions @ atoms.T + np.linalg.inv(COVARIANCE))
    pull = atoms * precisions @ ((ROW[0] - BIAS) @ matrix) + np.linalg.solve(COVARIANCE, MEAN)
    return covariance @ pull, covariance


def draw_rows(random, count):
    codes = random.multivariate_normal(MEAN, COVARIANCE, count)
    return codes @ ATOMS + BIAS + NOISE**0.5 * random.normal(size=(count, 5))


@pytest.mark.parametrize("case", ["mask", "operator", "column weights"])
def test_a_linear_schemes_posterior_is_the_exact_one(case, random):
    scheme, matrix, options, own = LINEAR, np.eye(5), {"mask": WEIGHTS}, NOISE
    precisions = WEIGHTS / NOISE
    if case == "operator":
        matrix, precisions = random.normal(size=(5, 1)), 1 / 2.0
        options = {"operator": matrix, "noise": 2.0}
    if case == "column weights":
        scheme, options = LINEAR.replace(loss=jc.losses.Squared(WEIGHTS + 1)), {}
        precisions, own = (WEIGHTS + 1) / NOISE, NOISE / (WEIGHTS + 1)
    found = jc.posterior(scheme, ROW @ matrix, key=0, draws=20_000, **options)
    mean, covariance = exact(matrix, precisions)
    white = (np.asarray(found.codes[0]) - mean) @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    assert_allclose(white.mean(0), 0, atol=0.03)
    assert_allclose(np.cov(white.T), np.eye(2), atol=0.04)
    spread = np.sqrt(np.diag(ATOMS.T @ covariance @ ATOMS) + own)
    wanted = stats.norm.interval(0.8, mean @ ATOMS + BIAS, spread)
    assert_allclose(np.vstack(found.interval(0.8)) / spread, wanted / spread, atol=0.05)


def test_draws_reach_both_modes():
    square = jc.decoders.from_function(lambda _, code: jnp.r_[code**2, code])
    scheme = jc.Scheme(jc.sets.Ball(1, 5.0), square, prior=jc.Prior(0.01))
    codes = jc.posterior(scheme, [[1.0, np.nan]], key=0, draws=200).codes
    assert_allclose(abs(codes), 1, atol=0.25)
    assert 0.35 < np.mean(codes > 0) < 0.65


@pytest.mark.slow
def test_a_rows_draws_are_its_own_and_the_same_under_jit(random):
    rows = draw_rows(random, 3)

    def ends(rows):
        return jc.posterior(LINEAR, rows, key=0, mask=SEEN).interval()

    clean = np.array(ends(rows))
    rows[1, 0] = np.inf
    traced = np.array(jax.jit(ends)(rows))
    assert np.isnan(traced[:, 1]).all()
    assert_allclose(traced[:, ::2], clean[:, ::2], atol=1e-4)


def test_calibration_mends_a_wrong_prior_and_counts_hidden_entries_alone(random):
    wrong = LINEAR.replace(prior=jc.Prior(NOISE / 30, MEAN, COVARIANCE))
    held, new = draw_rows(random, 500), draw_rows(random, 2000)
    scale = jc.posterior(wrong, held, key=0, mask=SEEN, draws=8).calibrate(held)
    found = jc.posterior(wrong, new, key=1, mask=SEEN, draws=8)

    def coverage(scale):
        low, high = found.interval(scale=scale)
        return np.mean(((low <= new) & (new <= high))[:, ~SEEN])

    assert coverage(1) < 0.5 and 0.87 < coverage(scale) < 0.93


def test_rows_are_the_unit_of_the_guarantee():
    """A row's entries all miss together, so it is the guarantee of one number for each row."""
    flat = jc.Scheme(jc.sets.Ball(1), jc.decoders.Linear(np.zeros((1, 50))), prior=jc.Prior(1.0))
    rows = np.arange(1.0, 40)[:, None] * np.ones(50)

    def reach(count, coverage):
        found = jc.posterior(flat, rows[:count], key=0, draws=2)
        return found.interval(coverage, scale=found.calibrate(rows[:count], coverage))[1].max()

    assert 19 <= reach(19, 0.95) < 19.001 and 37 <= reach(39, 0.91) < 37.001
    with pytest.raises(ValueError, match=r"at least 19 rows.*not 18"):
        reach(18, 0.95)


def test_calibration_matches_labels_and_knows_what_a_box_cuts_off(random):
    rows = pd.DataFrame(draw_rows(random, 200))
    found = jc.posterior(LINEAR, rows, key=0, mask=SEEN, draws=8)
    assert found.calibrate(rows.iloc[::-1]) == found.calibrate(rows)
    boxed = found.replace(scheme=LINEAR.replace(domain=jc.sets.Box(5, -1, 1)))
    with pytest.raises(ValueError, match="outside the scheme's domain"):
        boxed.calibrate(rows)
    weighted = jc.posterior(LINEAR, rows, key=0, mask=np.full(5, 1.0), draws=8)
    assert 0.5 < weighted.calibrate(rows) < 1


def test_intervals_keep_an_origin_and_stay_in_a_box(random):
    rows = draw_rows(random, 50)
    near, far = (
        jc.posterior(jc.pca(rows + offset, 2).scheme, rows + offset, key=0, mask=SEEN)
        for offset in (0, 1e9)
    )
    assert_allclose(np.array(far.interval()) - 1e9, near.interval(), atol=1e-3)
    boxed = near.replace(scheme=near.scheme.replace(domain=jc.sets.Box(5, -1, 1)))
    assert_array_equal([np.min(boxed.interval()), np.max(boxed.interval())], [-1, 1])


def test_each_channel_may_have_its_own_scale_and_a_plot_follows_it():
    field = jc.decoders.Field(3, 1, key=0, channels=2, hidden=(8,))
    scheme = jc.Scheme(jc.sets.Ball(3), field, prior=jc.Prior(0.01))
    points = np.float32([[0.0], [0.5], [1.0]])
    found = jc.Posterior(np.zeros((2, 4, 3), "f"), np.zeros((2, 4), int), scheme, points, None)
    widths = np.diff(found.interval(0.8), axis=0)
    assert_allclose(np.diff(found.interval(0.8, scale=[1, 3]), axis=0), widths * [1, 3], 1e-5)
    options = {"channel": 1, "coverage": 0.8, "scale": [1, 3], "ax": Figure().subplots()}
    band = jc.plot.field(scheme, found, count=1, **options).collections[0].get_paths()[0].vertices
    assert_allclose(np.ptp(band[band[:, 0] == 1, 1]), 3 * widths[0, 0, -1, 1], 1e-4)
    for scale, message in ([1, 2, 3], "a row has"), ([1, -1], "not negative"):
        with pytest.raises(ValueError, match=message):
            found.interval(scale=scale)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("dim", "kind"), [(1, "collections"), (2, "images")])
def test_a_plot_shows_a_fields_intervals(dim, kind):
    field = jc.decoders.Field(3, dim, key=0, hidden=(8,))
    scheme = jc.Scheme(jc.sets.Ball(3), field, prior=jc.Prior(0.01))
    found = jc.Posterior(np.zeros((2, 4, 3), "f"), np.zeros((2, 4), int), scheme, None, None)
    assert len(getattr(jc.plot.field(scheme, found, count=1, ax=Figure().subplots()), kind)) == 1


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        (LINEAR.replace(prior=None), {}, "has no prior"),
        (LINEAR.replace(loss="huber"), {}, "takes squared error"),
        (LINEAR.replace(codebook=jc.sets.Basis(2)), {}, "not finite"),
        (LINEAR, {"draws": 1}, "draws"),
        (LINEAR, {"draws": 2**28}, "at most 2"),
        (LINEAR, {"noise": 0.0}, "noise must be positive"),
    ],
)
def test_bad_input(scheme, options, message):
    with pytest.raises(ValueError, match=message):
        jc.posterior(scheme, ROW, key=0, **options)
