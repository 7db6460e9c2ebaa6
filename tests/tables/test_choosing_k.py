"""`risk_curve`, and PCA for a share of the variance."""

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import jaxcode as jc
from tests.examples import normal

ROWS = normal(300, 3) @ normal(3, 20, seed=1) + 0.5 * normal(300, 20, seed=2)


def by_pca(rows, k, key):
    return jc.pca(rows, k)


@pytest.mark.slow
def test_the_curve_has_its_minimum_at_the_rank_with_gaps_too():
    for rows in ROWS, np.ma.masked_where(normal(300, 20, seed=3) > 1, ROWS):
        curve = jc.risk_curve(by_pca, rows, [6, 2, 3], key=0)
        assert curve.best == 3 and curve.standard_errors[2] == 0
    assert 0.8 * 20 * 0.25 < curve.errors[2] < 1.3 * 20 * 0.25
    ax = jc.plot.risk_curve(curve)
    assert_allclose(ax.lines[0].get_xydata(), np.c_[[2, 3, 6], curve.errors[np.array([1, 2, 0])]])
    pyplot.close(ax.figure)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((by_pca, ROWS, 5), "sizes must list"),
        ((by_pca, ROWS[:4], [1]), "five rows"),
        ((lambda *_: None, ROWS, [1]), "must give a Fit"),
        ((by_pca, ROWS * np.nan, [1]), "not finite"),
    ],
)
def test_bad_arguments(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        jc.risk_curve(*arguments, key=0)


@pytest.mark.parametrize("share", [0.1, 0.6, 0.95, 0.9999])
def test_pca_keeps_a_share_of_the_variance(share):
    rows = normal(200, 50) * np.linspace(1, 2, 50)
    variances = np.linalg.svd(rows - rows.mean(0), compute_uv=False) ** 2
    wanted = 1 + np.searchsorted(np.cumsum(variances) / variances.sum(), share)
    assert jc.pca(rows, share).scheme.codebook.dim == wanted
