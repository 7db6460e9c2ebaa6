"""Sources of batches and memory maps."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode import sets
from jaxcode._rows import Rows, for_training, spooled
from tests.examples import normal

ROWS = normal(1000, 3)
SCHEME = jc.Scheme(sets.Basis(5), jc.decoders.Linear(ROWS[:5]))


class Loader:
    """Batches that are written over one another, as some loaders do."""

    def __init__(self, rows, cuts):
        self.batches, self.buffer = np.split(rows, cuts), np.empty_like(rows)

    def __iter__(self):
        for batch in self.batches:
            self.buffer[: len(batch)] = batch
            yield self.buffer[: len(batch)]


def test_one_pass_serves_encode_risk_and_certify():
    def once():
        return iter(Loader(ROWS, [1, 8, 8]))

    weights, mask, box = np.arange(1000), normal(1000, 3, seed=1) > 0, sets.Box(3, -9, 9)
    assert_array_equal(jc.encode(SCHEME, once()).indices, jc.encode(SCHEME, ROWS).indices)
    own = dict(weights=weights, mask=mask)
    assert jc.risk(SCHEME, once(), **own) == jc.risk(SCHEME, ROWS, **own)
    assert (
        jc.certify(SCHEME, once(), domain=box).upper == jc.certify(SCHEME, ROWS, domain=box).upper
    )
    # A scheme knows its rows' shape, so equal batches cannot be taken for rows.
    assert jc.risk(SCHEME, np.split(ROWS, 4)) == jc.risk(SCHEME, ROWS)


def test_uneven_batches_count_by_their_rows():
    for source in (np.split(ROWS, [1, 8]), Loader(ROWS, [1, 8]), lambda: iter(np.split(ROWS, 4))):
        assert_allclose(
            jc.kmeans(source, 1, key=0).scheme.decoder.weight[0], ROWS.mean(0), atol=1e-6
        )
    rows = normal(203, 10)
    streamed, whole = jc.pca(Loader(rows, [100, 200]), 8), jc.pca(rows, 8)
    assert_allclose(streamed.scheme.decoder.weight, whole.scheme.decoder.weight, atol=1e-5)
    assert_allclose(streamed.risk, np.linalg.eigvalsh(np.cov(rows.T, bias=True))[:2].sum(), 1e-4)


POSITIVE = (
    np.abs(normal(1000, 2)) @ np.abs(normal(2, 4, seed=1)) + np.abs(normal(1000, 4, seed=2)) / 4
)
SEEN = normal(1000, 4, seed=3) > -1
LEARNERS = {
    "nmf": lambda data, **own: jc.nmf(data, 2, key=0, **own),
    "pca": lambda data, **own: jc.pca(data, 2, **own),
    "autodecoder": lambda data, **own: jc.autodecoder(data, 2, key=0, hidden=(8,), steps=40, **own),
    "dictionary": lambda data, **own: jc.dictionary(data, 3, key=0, nonzeros=2, **own),
    "archetypes": lambda data, **own: jc.archetypes(data, 3, key=0, **own),
    "quantizer": lambda data, **own: jc.product_quantizer(data, 2, 3, key=0, **own),
}


@pytest.fixture
def small_blocks(monkeypatch):
    """So a thousand rows are several blocks, and too many to keep in memory."""
    monkeypatch.setattr("jaxcode._rows.source.BLOCK_NUMBERS", 256 * 64)
    monkeypatch.setattr("jaxcode._rows.spool.CACHE_NUMBERS", 100)


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.slow
def test_every_learner_takes_batches(name, small_blocks):
    weights = np.arange(1000) % 3
    found = LEARNERS[name](Loader(POSITIVE, [1, 300]), weights=weights)
    assert_allclose(found.risk, jc.risk(found.scheme, POSITIVE, weights=weights), rtol=1e-3)
    assert_allclose(found.risk, LEARNERS[name](POSITIVE, weights=weights).risk, rtol=0.02)
    assert pickle.loads(pickle.dumps(found)).risk == found.risk


@pytest.mark.parametrize("name", ["nmf", "pca", "autodecoder"])
@pytest.mark.slow
def test_batches_take_a_mask_whole_or_in_batches(name, small_blocks):
    wanted = LEARNERS[name](POSITIVE, mask=SEEN).risk
    rows = Loader(np.where(SEEN, POSITIVE, np.nan), [1, 300])
    for mask in (SEEN, Loader(SEEN, [700])):
        found = LEARNERS[name](rows, mask=mask)
        assert_allclose(found.risk, wanted, rtol=0.02)
        assert_allclose(jc.risk(found.scheme, rows, mask=mask), found.risk, rtol=1e-3)


def test_batches_in_a_file_are_read_in_any_order(small_blocks):
    rows = spooled(for_training(Rows.of(Loader(ROWS, [7])))).values
    assert not isinstance(rows, np.ndarray)
    for which in (slice(None), slice(5, 5), np.array([999, 3, 4, 5, 5, 0])):
        assert_array_equal(rows[which], ROWS[which])


def test_batches_may_come_in_a_new_order_each_time():
    random = np.random.default_rng(0)
    fit = jc.pca(lambda: [random.permutation(ROWS)], 2)
    assert_allclose(fit.risk, jc.pca(ROWS, 2).risk, rtol=1e-4)


def test_sources_that_cannot_work():
    used = iter(np.split(ROWS, 4))
    for call, message in [
        (lambda: jc.kmeans(iter(Loader(ROWS, [9])), 2, key=0), "is an iterator"),
        (lambda: jc.pca(lambda: used, 2), "1000 rows on its first pass and 0"),
        (lambda: jc.encode(SCHEME, used), "no batches"),
        (lambda: jc.pca(np.split(ROWS, 4), 2), "could be rows or batches"),
        (lambda: jc.encode(SCHEME, iter([ROWS, ROWS[:, :2]])), "batch 1 of data has rows of shape"),
        (lambda: jc.encode(SCHEME, iter([(ROWS, ROWS[:, 0])])), "give the rows alone"),
        (lambda: jc.encode(SCHEME, iter([ROWS]), mask=np.ones((9, 3))), "an entry for each row"),
        (lambda: jc.pca(lambda: [[ROWS]], 2), "give the rows alone"),
        (lambda: jc.pca([ROWS, ROWS[:1] * np.nan], 2), "row 1000 of data"),
        (lambda: jc.fit(SCHEME, iter(Loader(ROWS, [9])), key=0), "is an iterator"),
        (lambda: jc.pca(Loader(ROWS, [9]), 2, mask=iter([ROWS > 0])), "mask is an iterator"),
        (lambda: jc.pca(Loader(ROWS, [9]), 2, mask=lambda: [ROWS[:9] > 0]), "an entry for each"),
        (lambda: jc.pca(Loader(ROWS, [9]), 2, mask=ROWS[:9] > 0), "an entry for each"),
        (lambda: jc.pca(Loader(ROWS, [9]), 2, mask=lambda: [ROWS]), "not negative"),
        (lambda: jc.pca(Loader(ROWS, [9]), 2, mask=lambda: [ROWS[:, :2] > 0]), "rows of mask"),
        (lambda: jc.risk(SCHEME, Loader(ROWS, [9]), mask=lambda: [ROWS]), "not negative"),
        (lambda: jc.risk(SCHEME, jc.shard(ROWS), mask=jc.shard(ROWS)), "not negative"),
        (lambda: jc.risk(SCHEME, ROWS, mask=lambda: [ROWS > 0]), "only if the data is"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_neither_a_memory_map_nor_a_stream_is_loaded_whole(tmp_path):
    count, width = 2**18, 512
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.uint8, (count, width))
    rows[::2] = np.arange(width) % 7
    rows[-1, 0] = 200
    scheme = jc.Scheme(sets.Basis(2), jc.decoders.Linear(rows[:2]))
    network = jc.Scheme(sets.Ball(1), jc.decoders.MLP([1, width], key=0))

    def batches():
        return (rows[start : start + 10_000] for start in range(0, count, 10_000))

    tracemalloc.start()
    try:
        for data in (rows, batches):
            assert_allclose(jc.risk(scheme, data), 200**2 / count, 1e-5)
            assert jc.kmeans(data, 2, key=0).risk < 0.16 > jc.pca(data, 1).risk
            with pytest.raises(ValueError, match=f"row {count - 1} of held_out lies outside"):
                jc.certify(scheme, data, domain=sets.Box(width, 0, 100))
        jc.fit(network, rows, key=0, steps=20)
        assert tracemalloc.get_traced_memory()[1] < 0.6 * 4 * rows.size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("opening", [np.zeros((0, 1), "f"), np.full((3, 1), 1.7e9, "f")])
def test_a_certificate_sees_later_batches_as_they_are_given(opening):
    """In float32 all these rows are 1.7e9, which the scheme fits exactly."""
    rows = 1.7e9 + 60 * np.random.default_rng(0).random((2000, 1))
    scheme = jc.Scheme(sets.Basis(1), jc.decoders.Linear([[1.7e9]]))
    found = jc.certify(scheme, iter([opening, rows]), domain=sets.Box(1, 1.7e9, 1.7e9 + 60))
    assert_allclose(found.empirical, np.mean((np.vstack([opening, rows]) - 1.7e9) ** 2))


def test_no_batch_is_narrowed_in_silence(x64):
    wide = 1e9 + ROWS.astype(np.float64)
    narrow = np.full((2, 3), 1e9, "f")
    whole = np.vstack([narrow, wide])
    fitted = jc.kmeans(lambda: [narrow, wide], 1, key=0)
    assert_allclose(fitted.risk, whole.var(0).sum(), rtol=1e-6)
    assert jc.risk(fitted.scheme, iter([narrow[:0], wide])) == jc.risk(fitted.scheme, wide)
    assert_allclose(jc.risk(fitted.scheme, iter([narrow, wide])), fitted.risk, rtol=1e-9)
