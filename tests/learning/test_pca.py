"""PCA keeps the small axes that a covariance in the working type would lose."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode._learning.models import pca as pca_module
from jaxcode._learning.subspace import masked_pca

SHAPES = {"tall": (1000, 100), "wide": (100, 1000)}


def totals(random, count, width):
    rows = random.normal(size=(count, width)) / np.arange(1, width + 1)
    rows[:, :2] = random.normal(5e4, 3e4, (count, 2))
    rows[:, -1] = rows[:, :2].sum(1)
    return rows


def smooth_curves(random, count, width):
    centres = random.random((count, 1))
    return np.exp(-((np.linspace(0, 1, width) - centres) ** 2) / 0.25)


def mixed_units(random, count, width):
    mixed = random.normal(size=(count, 12)) @ random.normal(size=(12, width))
    mixed[:, :4] *= [1e5, 1e4, 1e3, 1e2]
    return mixed


def rare_far_rows(random, count, width):
    rows = random.normal(size=(count, width)) / np.arange(1, width + 1)
    rows[:3] += 1e4 * random.normal(size=(3, width))
    return rows


def low_rank(random, count, width):
    return random.normal(size=(count, 3)) * [1, 1e-2, 1e-4] @ random.normal(size=(3, width))


def repeats(random, count, width):
    return random.normal(size=(6, width))[random.integers(6, size=count)]


def allowed(rows, k):
    """1% over the least risk, and a few roundings of the rows."""
    exact = rows.astype(float)
    least = np.sum(np.linalg.svd(exact - exact.mean(0), compute_uv=False)[k:] ** 2)
    return (1.01 * least + (4 * np.finfo(rows.dtype).eps) ** 2 * np.sum(exact**2)) / len(rows)


@pytest.fixture(params=["svd", "exact", "iterative"])
def path(request, monkeypatch):
    if request.param != "svd":
        monkeypatch.setattr(pca_module, "_DIRECT", 0)
    if request.param == "iterative":
        monkeypatch.setattr(pca_module, "_EXACT", 0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "kind", [totals, smooth_curves, mixed_units, rare_far_rows, low_rank, repeats]
)
@pytest.mark.slow_after_first
def test_small_axes_are_kept(kind, shape, path):
    rows = np.float32(kind(np.random.default_rng(0), *SHAPES[shape]))
    result = jc.pca(rows, 8)
    axes = np.asarray(result.scheme.decoder.weight)
    assert result.converged
    assert len(result.history) <= 5
    assert result.risk <= allowed(rows, 8)
    assert np.abs(axes @ axes.T - np.eye(8)).max() < 1e-5


def test_small_axes_are_kept_in_batches(path):
    rows = np.float32(totals(np.random.default_rng(1), 1000, 100))
    assert jc.pca(lambda: iter(np.split(rows, [300, 600])), 8).risk <= allowed(rows, 8)


def test_small_axes_are_kept_with_weights(path):
    random = np.random.default_rng(2)
    rows = np.float32(totals(random, 1000, 100))
    counts = random.integers(4, size=1000)
    assert jc.pca(rows, 8, weights=counts).risk <= allowed(np.repeat(rows, counts, 0), 8)


def test_small_axes_are_kept_in_float64(x64, path):
    random = np.random.default_rng(0)
    turn = np.linalg.qr(random.normal(size=(100, 100)))[0]
    rows = random.normal(size=(200, 100)) * 0.04 ** np.arange(100) @ turn
    assert jc.pca(rows, 8).risk <= allowed(rows, 8)


@pytest.mark.parametrize("path", ["exact", "iterative"], indirect=True)
def test_a_covariance_that_lost_axes_is_not_converged(path):
    rows = np.float32(totals(np.random.default_rng(0), 1000, 100))
    assert not jc.pca(rows, 8, max_steps=1).converged


def test_ordinary_rows_take_one_pass():
    assert len(jc.pca(jc.datasets.digits(), 8).history) == 1


def test_equal_rows_and_a_huge_row_without_weight(path):
    rows = np.ones((1000, 100), np.float32)
    rows[0] = 1e30
    result = jc.pca(rows, 8, weights=np.arange(1000) > 0)
    assert result.converged
    assert result.risk == 0


def masked_risk(axes, mean, rows, mask):
    total = 0.0
    for row, seen in zip(np.float64(rows) - np.float64(mean), mask, strict=True):
        atoms = np.float64(axes)[:, seen].T
        total += np.sum((atoms @ np.linalg.lstsq(atoms, row[seen])[0] - row[seen]) ** 2)
    return total / len(rows)


def steep(random, count, width):
    turn = np.linalg.qr(random.normal(size=(width, width)))[0]
    return random.normal(size=(count, width)) / np.arange(1, width + 1) ** 3 @ turn


def gentle(random, count, width):
    signal = random.normal(size=(count, 8)) @ random.normal(size=(8, width))
    return signal + random.normal(size=(count, width))


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("kind", [smooth_curves, steep, gentle])
@pytest.mark.slow_after_first
def test_gaps_do_not_bury_small_axes(kind, sampled, monkeypatch):
    if sampled:
        monkeypatch.setattr(masked_pca, "_SAMPLE_ROWS", 0)
        monkeypatch.setattr(masked_pca, "_FEW_SAMPLES", 1)
    random = np.random.default_rng(0)
    rows = np.float32(kind(random, 500, 30))
    mask = random.random(rows.shape) > 0.2
    result = jc.pca(np.where(mask, rows, np.nan), 8, mask=mask)
    mean = rows.mean(0, float)
    complete = masked_risk(np.linalg.svd(rows - mean)[2][:8], mean, rows, mask)
    rounding = np.finfo(rows.dtype).eps ** 2 * np.mean(np.sum(rows**2, 1))
    decoder = result.scheme.decoder
    assert result.converged
    assert masked_risk(decoder.weight, decoder.bias, rows, mask) <= 1.02 * complete + rounding


def test_gaps_that_leave_rows_and_columns_nearly_empty():
    random = np.random.default_rng(0)
    rows = np.float32(gentle(random, 500, 30))
    mask = random.random(rows.shape) > 0.2
    mask[1] = mask[4:, 1] = mask[2, 3:] = False
    mask[3, 1] = True
    rows[0] = 1e30
    result = jc.pca(rows, 8, mask=mask, weights=np.arange(500) > 0)
    assert_allclose(result.risk, jc.pca(rows[1:], 8, mask=mask[1:]).risk, rtol=0.01)
    assert jc.pca(np.ones((500, 30)), 8, mask=mask).risk == 0


def test_the_span_of_wide_rows_holds_them_to_one_rounding():
    rows = smooth_curves(np.random.default_rng(0), 200, 625).astype(np.float32)
    decoder = jc.pca(rows, 16).scheme.decoder
    centred = rows - np.asarray(decoder.bias, float)
    basis = np.linalg.qr(np.asarray(decoder.weight, float).T)[0]
    outside = centred - centred @ basis @ basis.T
    assert np.linalg.norm(outside) <= np.finfo(np.float32).eps / 2 * np.linalg.norm(rows)


def test_a_constant_column_costs_no_digits():
    """Its float32 sums would round the same way at every row, unless it is centred first."""
    rows = 0.058 * np.random.default_rng(0).standard_normal((400_000, 16), np.float32)
    rows[:, 0] *= 17
    rows[:, -1] = 1.9
    least = np.linalg.eigvalsh(np.cov(rows.T, bias=True))[:-1].sum()
    assert float(jc.pca(rows, 1).risk) == pytest.approx(least, rel=1e-4)
