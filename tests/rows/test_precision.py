"""Rows that float32 cannot hold as they stand: a large offset, or a scale near its limits."""

import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxcode as jc
from jaxcode._encoding import Problem, least_squares_form
from jaxcode._rows.origin import Glimpse
from jaxcode._rows.precision import require_cast_harmless
from jaxcode.decoders import MLP, Linear, from_function
from jaxcode.sets import Ball, Basis, Box
from jaxcode.solvers._proposals import with_checked_encoder

RANDOM = np.random.default_rng(0)
PLANE = 10 * RANDOM.normal(size=(200, 2)) @ RANDOM.normal(size=(2, 4))
PLANE += 0.1 * RANDOM.normal(size=PLANE.shape)
BURSTS = RANDOM.integers(5, size=200)
TIMES = np.round(1.75e9 + 60 * BURSTS + 3 * RANDOM.normal(size=200))[:, None]
CENTRES = np.array([TIMES[burst == BURSTS].mean(0) for burst in range(5)])


def true_errors(scheme, rows):
    return np.sum((rows - jc.decode(scheme, jc.encode(scheme, rows))) ** 2, 1)


def test_pca_keeps_every_digit_of_an_offset():
    near, far = jc.pca(PLANE, 2), jc.pca(PLANE + 1e8, 2)
    assert_allclose(far.scheme.decoder.weight, near.scheme.decoder.weight, atol=1e-5)
    assert_allclose(far.scheme.decoder.bias - 1e8, PLANE.mean(0), atol=1e-5)
    found = jc.encode(far.scheme, PLANE + 1e8)
    assert_allclose(found.codes, jc.encode(near.scheme, PLANE).codes, atol=1e-3)
    assert_allclose(found.errors, true_errors(far.scheme, PLANE + 1e8), atol=1e-5)
    assert_allclose(far.risk, near.risk, rtol=1e-3)


@pytest.mark.parametrize(
    "form",
    [np.array, np.int64, np.int32, sparse.csr_array, jc.shard, lambda x: lambda: np.split(x, 2)],
)
def test_timestamps_cluster(form):
    fit = jc.kmeans(form(TIMES), 5, key=0)
    assert_allclose(np.sort(fit.scheme.decoder.weight, 0), CENTRES, rtol=0, atol=1e-3)
    assert_allclose(fit.risk, np.mean((TIMES - CENTRES[BURSTS]) ** 2), rtol=1e-4)


def test_nanoseconds_cluster_beside_a_constant_column():
    stamps = 1_750_000_000 * 10**9 + 10**5 * BURSTS + RANDOM.integers(5000, size=200)
    table = pd.DataFrame({"at": stamps, "station": 2**60 + 2**10})
    labels = jc.encode(jc.kmeans(table, 5, key=0).scheme, table).indices
    assert len(set(zip(BURSTS, labels.tolist(), strict=True))) == len(set(labels.tolist())) == 5


def test_the_origin_outlasts_files_pickles_and_changes(tmp_path):
    scheme = jc.pca(PLANE + 1e8, 2).scheme
    jc.save(scheme, tmp_path / "scheme")
    loaded = jc.load(tmp_path / "scheme")
    turned = scheme.replace(decoder=scheme.decoder.replace(weight=-scheme.decoder.weight))
    for own in loaded, pickle.loads(pickle.dumps(loaded)), turned:
        assert_array_equal(own.decoder.bias, scheme.decoder.bias)
        assert_allclose(
            true_errors(own, PLANE + 1e8), jc.encode(scheme, PLANE + 1e8).errors, 0, 1e-5
        )


def test_centres_of_the_users_own_keep_their_digits():
    assert_array_equal(jc.encode(jc.Scheme(Basis(5), Linear(CENTRES)), TIMES).indices, BURSTS)
    assert isinstance(Linear(CENTRES - 1.75e9).weight, jax.Array)


def test_timestamps_are_searched():
    scheme = jc.product_quantizer(rows := PLANE + 1.75e9, 2, 16, key=0).scheme
    packed = jc.compress(scheme, rows)
    decoded = jc.decompress(scheme, packed)
    nearest = jc.search(scheme, packed, rows[:9], 1).scores[:, 0]
    assert_allclose(nearest, np.sum((rows[:9, None] - decoded) ** 2, 2).min(1), rtol=1e-4)
    highest = jc.search(scheme, packed, PLANE[:9], 1, metric="inner_product").indices[:, 0]
    products = PLANE[:9] @ (decoded - 1.75e9).T
    assert_allclose(products[np.arange(9), highest], products.max(1), rtol=1e-5)


def test_measurements_of_rows_with_an_offset():
    matrix = RANDOM.normal(size=(4, 3))
    near, far = (
        jc.encode(jc.pca(rows, 2).scheme, rows @ matrix, operator=matrix).codes
        for rows in (PLANE, PLANE + 1e8)
    )
    assert_allclose(far, near, atol=1e-3)


def test_a_scheme_with_an_origin_works_inside_jit_and_grad():
    scheme = jc.pca(PLANE + 1e5, 2).scheme
    rows = np.float32(PLANE + 1e5)
    assert_allclose(jax.jit(lambda x: jc.risk(scheme, x))(rows), jc.risk(scheme, rows), rtol=1e-4)
    slopes = jax.grad(lambda x: jc.encode(scheme, x).codes[:, 0].sum())(rows)
    assert_allclose(slopes, np.tile(scheme.decoder.weight[0], (200, 1)), atol=1e-4)


@pytest.mark.slow
def test_a_network_learns_timestamps_and_keeps_its_encoder():
    start = jc.Scheme(Ball(2), MLP([2, 8, 4], key=0))
    near, far = (jc.fit(start, rows, key=0, steps=300) for rows in (PLANE, PLANE + 1.75e9))
    assert_allclose(far.risk, near.risk, rtol=0.3)
    assert jc.fit(far.scheme, PLANE + 1.75e9, key=0, steps=300).risk < 1.1 * far.risk
    box = Box(4, 1.75e9 - 200, 1.75e9 + 200)
    fit = jc.autodecoder(PLANE + 1.75e9, 2, key=0, steps=300, domain=box, standardize=True)
    assert fit.scheme.domain is box
    assert_allclose(jc.risk(fit.scheme, PLANE + 1.75e9), fit.risk, rtol=1e-2)
    searched = least_squares_form(Problem.of(fit.scheme, PLANE).centred().scheme, np.float32)
    assert with_checked_encoder(searched).encoder is not None


def test_x64_holds_timestamps(x64):
    assert 7 < jc.kmeans(TIMES, 5, key=0).risk < 11


def test_fixed_centres_stay_and_callbacks_see_the_rows_own_place():
    seen = []
    init = np.float32([[0.1, 0, 0, 0], [1e5] * 4])
    far = jc.kmeans(PLANE + 1e5, 4, key=0, init=init, fixed=[0], callback=seen.append)
    assert np.array_equal(far.scheme.decoder.weight[0], init[0])
    assert_allclose(seen[0].scheme.decoder.weight[1:], 1e5, rtol=0.01)
    assert_allclose(far.risk, jc.kmeans(PLANE, 3, key=0).risk, rtol=0.05)


def test_a_rare_row_that_the_cast_would_hide():
    scheme = jc.Scheme(Basis(2), Linear([[0.0], [2.0**30]]))
    rows = np.r_[np.linspace(-30, 30, 9), 2**30 + 20][:, None]
    filters = list(warnings.filters)
    assert jc.encode(scheme, rows).errors[-1] == 400
    assert warnings.filters == filters


def test_an_offset_that_cannot_be_taken_out_is_refused():
    line = jc.Scheme(Ball(1, 300.0), from_function(lambda _, code: 1.75e9 + code))
    for call in lambda: jc.risk(line, TIMES), lambda: jc.nmf(TIMES + PLANE, 1, key=0):
        with pytest.raises(ValueError, match=r"float32 cannot hold.*x64"):
            call()


def test_scales_whose_squares_leave_float32():
    with pytest.raises(ValueError, match=r"underflow.*x64"):
        jc.kmeans(1e-22 * PLANE, 3, key=0)
    for learn in (lambda rows: jc.kmeans(rows, 3, key=0), lambda rows: jc.pca(rows, 2)):
        with pytest.raises(ValueError, match=r"overflow.*x64"):
            learn(1e22 * PLANE)


@pytest.mark.parametrize("size", [1, 1e9])
def test_a_column_that_varies_only_by_its_own_rounding_is_constant(size):
    totals = np.float32(size * RANDOM.dirichlet(np.ones(7), 200)).sum(1)
    wanted = jc.pca(PLANE, 2, standardize=True).risk
    assert np.ptp(totals) > 0
    mixed = pd.DataFrame(PLANE).assign(total=totals)
    for rows in np.float32(np.c_[PLANE, totals]), mixed:
        assert_allclose(jc.pca(rows, 2, standardize=True).risk, wanted, rtol=0.01)
    # The same numbers vary in earnest if they were given in a wider type.
    assert jc.pca(mixed.astype(float), 2, standardize=True).risk > 10 * wanted


def test_a_constant_sparse_column_has_the_weight_1():
    rows = sparse.csr_array(np.c_[np.maximum(PLANE, 0), np.full(200, 0.1)])
    weights = jc.pca(rows, 1, standardize=True).scheme.loss.weights
    assert_allclose(weights, [*1 / np.maximum(PLANE, 0).var(0), 1], rtol=1e-6)


def test_groups_that_no_one_origin_suits_get_true_errors_or_an_error():
    placeholders = np.where(np.arange(200)[:, None] < 120, 0, TIMES)
    for rows in placeholders, TIMES + 2e8 * (np.arange(200)[:, None] % 2):
        for data in rows, lambda rows=rows: np.split(rows, 2):
            with pytest.raises(ValueError, match="no one origin"):
                jc.kmeans(data, 10, key=0)
    counted = placeholders[:, 0] > 0
    fit = jc.kmeans(placeholders, 5, key=0, weights=counted)
    assert_allclose(fit.risk, jc.kmeans(TIMES[counted], 5, key=0).risk, rtol=1e-4)
    coarse = jc.Scheme(Basis(2), Linear([[0.0], [2.0**30]]))
    rows = np.where(placeholders > 0, TIMES - 1.75e9 + 2**30, 0)
    assert_allclose(jc.encode(coarse, rows).errors, np.where(counted, TIMES[:, 0] - 1.75e9, 0) ** 2)


def test_constant_rows_keep_their_digits():
    assert (
        jc.kmeans(np.full((5, 1), 1_700_000_001), 1, key=0).scheme.decoder.weight == 1_700_000_001
    )


def test_a_gradient_in_the_decoder_sees_the_rows_as_they_were_given():
    scheme = jc.pca(PLANE + 1.75e9, 2).scheme
    cast = scheme.replace(decoder=jax.tree.map(jax.numpy.asarray, scheme.decoder))
    value, _ = jax.value_and_grad(lambda own: jc.risk(scheme.replace(decoder=own), PLANE + 1.75e9))(
        scheme.decoder
    )
    axes, gaps = np.float64(cast.decoder.weight), PLANE + 1.75e9 - np.float64(cast.decoder.bias)
    assert_allclose(value, np.sum((gaps - gaps @ axes.T @ axes) ** 2, 1).mean(), rtol=1e-2)


def test_a_learners_own_rounding_does_not_hide_the_casts():
    """In float32 a reconstruction of these rows is off by a few times 128, and so is its risk."""
    few = Glimpse.of(TIMES + PLANE, None)
    with pytest.raises(ValueError, match="float32 cannot hold"):
        require_cast_harmless(few, None, None, risk=4 * 500.0**2)
    require_cast_harmless(few, None, None, risk=4 * 5000.0**2)
