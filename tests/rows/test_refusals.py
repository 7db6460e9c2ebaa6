"""Faulty rows, sizes past a limit, and memory maps that must not be copied."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxcode as jc
from jaxcode._union import union
from jaxcode.decoders import MLP, Blockwise, Linear
from jaxcode.sets import Ball, Basis, Box, NonnegativeBall, Product
from jaxcode.sklearn import SchemeTransformer
from tests.examples import normal

ROWS = normal(40, 8)
SCHEMES = {
    "centres": jc.Scheme(Basis(3), Linear(ROWS[:3])),
    "blocks": jc.Scheme(Product(Basis(3), Basis(3)), Blockwise(ROWS[:3], 2)),
    "parts": jc.Scheme(NonnegativeBall(2, 9.0), Linear(ROWS[:2])),
    "network": jc.Scheme(Ball(2), MLP([2, 4, 8], key=0)),
}
SCHEMES["union"] = union([SCHEMES["centres"], SCHEMES["parts"]])


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.slow_after_first
def test_a_faulty_row_gets_no_code(name):
    scheme, rows = SCHEMES[name], ROWS.copy()
    rows[0, 1], rows[1, 2], rows[2] = np.nan, np.inf, 1e30
    faulty = np.arange(40) < 3
    for found in (
        jc.encode(scheme, rows),
        jc.encode(scheme, sparse.csr_array(rows)),
        jc.encode(scheme, [np.ma.array(rows[:9]), pd.DataFrame(rows[9:])]),
        jax.jit(jc.encode)(scheme, rows),
    ):
        for values in found.codes, jc.decode(scheme, found):
            assert_array_equal(np.isnan(values), np.broadcast_to(faulty[:, None], values.shape))
        if found.indices is not None:
            assert_array_equal((found.indices == -1).reshape(40, -1).all(1), faulty)
            again = jc.encode(scheme, ROWS, init=found.indices)
            assert_array_equal(again.status == jc.Status.NONFINITE_INIT, faulty)


def test_negative_counts_are_refused_in_any_form():
    counts = np.abs(ROWS)
    scheme = jc.Scheme(NonnegativeBall(2, 9.0), Linear(counts[:2]), loss="poisson")
    counts[27, 1] = -3
    for data in counts, iter(np.split(counts, 4)), jc.shard(counts), sparse.csr_array(counts):
        with pytest.raises(ValueError, match="row 27 of data has a negative entry"):
            jc.risk(scheme, data)


@pytest.mark.parametrize("beside", [{"weights": np.arange(40)}, {"mask": ROWS > -1}])
def test_a_source_that_reshuffles_takes_no_array_beside_it(beside):
    random = np.random.default_rng(0)
    with pytest.raises(ValueError, match="another order"):
        jc.pca(lambda: [random.permutation(ROWS)], 1, **beside)


def test_a_source_that_reshuffles_keeps_its_own_gaps():
    random, table = np.random.default_rng(0), pd.DataFrame(ROWS).where(ROWS > -1)
    fit = jc.pca(lambda: [table.sample(frac=1, random_state=random)], 1, standardize=True)
    assert_allclose(fit.risk, jc.pca(table, 1, standardize=True).risk, rtol=0.01)


def test_a_gap_in_a_late_batch_is_a_gap(monkeypatch):
    monkeypatch.setattr("jaxcode._rows.source.BLOCK_NUMBERS", 16 * 64)
    table = pd.DataFrame(ROWS)
    table.iloc[37, 2] = np.nan
    batches = [table[:5], table[5:]]
    fit = jc.pca(table, 2)
    assert_allclose([jc.pca(batches, 2).risk, jc.risk(fit.scheme, batches)], fit.risk, rtol=0.01)
    with pytest.raises(ValueError, match="row 37 of data has a gap in column 2"):
        jc.kmeans(batches, 2, key=0)


@pytest.mark.parametrize(
    "learn",
    [
        lambda k: jc.kmeans(ROWS, k, key=0),
        lambda k: jc.pca(ROWS, k),
        lambda k: jc.nmf(abs(ROWS), k, key=0),
        lambda k: jc.dictionary(ROWS, k, key=0, nonzeros=1),
        lambda k: jc.archetypes(ROWS, k, key=0),
        lambda k: jc.product_quantizer(ROWS, 2, k, key=0),
        lambda k: jc.autodecoder(ROWS, k, key=0),
        lambda k: jc.autodecoder(ROWS, 2, key=0, hidden=(k, k)),
        lambda k: jc.fit_certified(ROWS, k, key=0, domain=Box(8, -9, 9)),
    ],
)
def test_an_absurd_k_is_refused(learn):
    for k in 10**5, 10**12:
        with pytest.raises(ValueError, match=r"k must be at most|more than 2\^28"):
            learn(k)


@pytest.mark.parametrize(
    "job",
    [
        lambda rows: jc.pca(rows, 1, standardize=True),
        lambda rows: jc.kmeans(rows, 2, key=0, standardize=True, max_steps=2),
        lambda rows: jc.risk(jc.pca(rows[:99], 1).scheme, rows),
        lambda rows: jc.risk_curve(lambda own, k, _: jc.pca(own, k), rows, [1], key=0),
    ],
)
@pytest.mark.slow_after_first
def test_a_memory_map_with_an_offset_is_never_copied(job, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcode._rows.source.BLOCK_NUMBERS", 2**18)
    monkeypatch.setattr("jaxcode._rows.spool.CACHE_NUMBERS", 2**18)
    monkeypatch.setattr("jaxcode._rows.reduce.CACHE_NUMBERS", 2**18)
    monkeypatch.setattr("jaxcode._learning.models.kmeans._SAMPLE_ROWS", 2**12)
    np.save(tmp_path / "rows.npy", 1e6 + np.random.default_rng(0).random((200_000, 64)))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")

    def run():
        with jc.working_memory(2**26):  # An accelerator's usual chunk would hold all these rows.
            job(rows)

    run()
    tracemalloc.start()
    try:
        run()
        # Even a copy in float32 would take half.
        assert tracemalloc.get_traced_memory()[1] < 0.3 * rows.nbytes
    finally:
        tracemalloc.stop()


def test_an_estimators_training_rows_are_refused_as_held_out():
    scheme = SchemeTransformer("pca", 1).fit(ROWS).scheme_
    with pytest.raises(ValueError, match="holds training rows"):
        jc.certify(scheme, ROWS, domain=Box(8, -9, 9))


def test_training_rows_that_differ_only_past_float32_are_refused():
    train, fresh = 1.75e9 + np.random.default_rng(0).random((2, 200, 2))
    scheme = jc.kmeans(train, 2, key=0).scheme
    jc.error_threshold(scheme, fresh)
    with pytest.raises(ValueError, match="holds training rows"):
        jc.error_threshold(scheme, train)


def test_a_learner_that_starts_from_all_the_rows_gets_no_certificate():
    rows = normal(300, 8)
    warm = jc.kmeans(rows, 3, key=0).scheme
    with pytest.raises(ValueError, match="must use only the rows that it is given"):
        jc.certify_learning(
            lambda own, key: jc.fit(warm, own, key=key), rows, key=0, domain=Box(8, -9, 9)
        )


def test_training_rows_with_an_offset_are_known_in_float32_too():
    rows = normal(200, 3) / np.float64(3) + [2000, 0, 0]
    with pytest.raises(ValueError, match="holds training rows"):
        jc.certify_tail(jc.pca(rows, 1).scheme, np.float32(rows), 1.0)


def test_a_faulty_row_adds_no_gradient_through_decode():
    def loss(scheme, rows):
        return (jc.decode(scheme, jc.encode(scheme, rows))[:3] ** 2).sum()

    rows = np.where(np.arange(4)[:, None] == 3, np.nan, ROWS[:4])
    slopes = (jax.grad(loss)(SCHEMES["parts"], own).decoder.weight for own in (rows, ROWS[:4]))
    assert_allclose(*slopes, rtol=1e-5, equal_nan=False)
