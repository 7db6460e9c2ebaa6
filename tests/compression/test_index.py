import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode._compression import search as searching
from jaxcode._compression.packing import Packing
from tests.compression.schemes import WIDTH, mixed, scheme_of, trellis
from tests.examples import normal

METRICS = "euclidean", "inner_product", "cosine"
LAYERS = trellis(3, 2, gains=np.geomspace(0.1, 2, 16)), trellis(1, 3, gains=[0.1], seed=1)
SCHEME = scheme_of(2, LAYERS)
QUERIES = 3 * normal(3, WIDTH, seed=2)
SAMPLE = Path(__file__).parents[1] / "data" / "index5.safetensors"


def random_bytes(scheme, count):
    sizes = scheme.codebook.sizes
    indices = np.random.default_rng(0).integers(sizes, size=(count, len(sizes)), dtype=np.int32)
    return Packing.of(scheme).pack(indices)


def all_scores(scheme, packed, queries, metric):
    rows, queries = np.float64(jc.decompress(scheme, packed)), np.float64(queries)
    if metric == "euclidean":
        return np.sum((queries[:, None] - rows[None]) ** 2, 2)
    if metric == "cosine":
        rows, queries = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (rows, queries))
    return queries @ rows.T


def assert_best(found, scores, metric):
    """The rows are different, have these scores, and no others are better."""
    indices, sign = np.asarray(found.indices), 1 if metric == "euclidean" else -1
    assert all(len(set(row)) == len(row) for row in indices.tolist())
    assert_allclose(found.scores, np.take_along_axis(scores, indices, 1), rtol=1e-4, atol=1e-6)
    best = sign * np.sort(sign * scores)[:, : indices.shape[1]]
    assert_allclose(found.scores, best, rtol=1e-4, atol=1e-6)


@pytest.fixture
def no_scan(monkeypatch):
    monkeypatch.setattr(searching, "scan", None)
    monkeypatch.setattr("jaxcode._compression.lookup._SEGMENT_ROWS", 4096)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.slow_after_first
def test_tables_give_the_result_of_brute_force(metric, no_scan):
    packed = random_bytes(SCHEME, 9000)
    centres = np.array(SCHEME.decoder.centres)
    centres[0, ::2] += 1000  # Distances within the far cluster cancel.
    far = SCHEME.replace(decoder=SCHEME.decoder.replace(centres=centres))
    for scheme, own, queries in [
        (SCHEME, packed, QUERIES),
        (SCHEME, np.repeat(packed[:3], 3000, 0), QUERIES),
        (SCHEME, np.tile(packed[:1500], (6, 1)), QUERIES),
        (far, packed, QUERIES + 1000),
    ]:
        found = jc.Index(scheme, own).search(queries, 20, metric=metric)
        assert_best(found, all_scores(scheme, own, queries, metric), metric)


@pytest.mark.slow
def test_a_network_is_searched_by_a_shortlist(no_scan):
    scheme = mixed()
    index = jc.Index(scheme, packed := random_bytes(scheme, 5000))
    scores = all_scores(scheme, packed, QUERIES, "euclidean")
    assert_best(index.search(QUERIES, 5, shortlist=5000), scores, "euclidean")
    found = index.search(QUERIES, 5)
    assert_allclose(
        found.scores, np.take_along_axis(scores, np.asarray(found.indices), 1), rtol=1e-4
    )


@pytest.mark.parametrize("unit", [1e-50, 1e50])
@pytest.mark.slow
def test_units_that_the_norms_cannot_hold(unit, x64):
    plain = scheme_of(3).decoder
    decoder = plain.replace(mean=np.zeros(WIDTH), centres=unit * np.float64(plain.centres))
    network = jc.decoders.MLP([2, 4, WIDTH], key=0).replace(scale=np.zeros(WIDTH))
    decoder = decoder.replace(features=np.zeros((WIDTH, 2)), network=network)
    scheme = jc.Scheme(jc.sets.Grid(decoder.sizes), decoder)
    packed = random_bytes(scheme, 5000)
    found = jc.Index(scheme, packed).search(QUERIES, metric="cosine")
    assert_best(found, all_scores(scheme, packed, QUERIES, "cosine"), "cosine")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.slow_after_first
def test_only_candidates_are_ranked_and_each_once(metric):
    packed = random_bytes(SCHEME, 50)
    candidates = np.array([[7, 7, 3, -1, 40], [-1] * 5, [49, 0, -1, 0, 49]])
    scores = all_scores(SCHEME, packed, QUERIES, metric)
    originals = np.asarray(jc.decompress(SCHEME, packed))

    def search(candidates, **options):
        return jc.search(
            SCHEME, packed, QUERIES, 6, metric=metric, candidates=candidates, **options
        )

    traced = jax.jit(search)(np.where(candidates < 0, 50, candidates))
    for found in search(candidates), traced, search(candidates, originals=originals):
        for query, (given, indices, own) in enumerate(zip(candidates, *found, strict=True)):
            rows = sorted(set(given) - {-1}, key=scores[query].__getitem__)
            rows = rows if metric == "euclidean" else rows[::-1]
            assert indices.tolist() == rows + [-1] * (6 - len(rows))
            assert_allclose(own, [*scores[query, rows], *[np.nan] * (6 - len(rows))], rtol=1e-4)
    for wrong, message in [(candidates + 1, "0 to 49"), (candidates[0], "a row for each query")]:
        with pytest.raises(ValueError, match=message):
            search(wrong)


def test_adding_changes_no_index_and_seldom_copies():
    rows = normal(40, WIDTH)
    indexes = [jc.Index(SCHEME)]
    for row in rows:
        indexes.append(indexes[-1].add(row[None]))
    branch = indexes[20].add(-rows[:3])
    packed = np.asarray(jc.compress(SCHEME, rows))
    for count, index in enumerate(indexes):
        assert_array_equal(index.packed, packed[:count])
    assert_array_equal(branch.packed, np.vstack([packed[:20], jc.compress(SCHEME, -rows[:3])]))
    assert len({index.packed.ctypes.data for index in indexes[1:]}) <= 6
    assert not branch.packed.flags.writeable and len(branch.add(rows[:0])) == 23
    assert_array_equal(
        branch.search(rows, 3).indices, jc.search(SCHEME, branch.packed, rows, 3).indices
    )


def test_one_file_is_mapped_checked_and_safe_to_replace(tmp_path, no_scan):
    path, packed = tmp_path / "index", random_bytes(SCHEME, 5000)
    jc.save(SCHEME, path)
    alone = path.stat().st_size
    jc.save(jc.Index(SCHEME, iter([packed[:9], packed[9:]])), path)
    assert path.stat().st_size <= alone + 5000 * (packed.shape[1] + 4) + 256
    first = jc.load(path)
    assert isinstance(first.packed, np.memmap)
    jc.save(first.add(QUERIES), path)
    second = pickle.loads(pickle.dumps(jc.load(path)))
    assert_array_equal(second.packed, np.vstack([packed, jc.compress(SCHEME, QUERIES)]))
    for index in first, second:
        scores = all_scores(SCHEME, index.packed, QUERIES, "euclidean")
        assert_best(index.search(QUERIES), scores, "euclidean")
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    (tmp_path / "damaged").write_bytes(content)
    with pytest.raises(ValueError, match="checksum"):
        jc.load(tmp_path / "damaged")


def test_an_empty_index_and_one_of_centres_are_saved(tmp_path):
    centres = jc.Scheme(jc.sets.Basis(3), jc.decoders.Linear(QUERIES))
    for scheme, count in (SCHEME, 0), (centres, 3):
        jc.save(jc.Index(scheme).add(QUERIES[:count]), tmp_path / "index")
        index = jc.load(tmp_path / "index").add(QUERIES)
        assert len(index) == count + 3
    assert index.search(QUERIES, 1).indices.ravel().tolist() == [0, 1, 2]


def test_the_sample_of_an_index_opens():
    index = jc.load(SAMPLE)
    assert_array_equal(index.packed, random_bytes(SCHEME, 20))
    assert_allclose(
        jc.decompress(index.scheme, index.packed), jc.decompress(SCHEME, index.packed), atol=1e-5
    )


def test_a_long_scan_is_cut_into_short_calls(monkeypatch):
    """So that Ctrl-C is heard between them."""
    scan, lengths = searching.scan, []
    monkeypatch.setattr(searching, "_SEGMENT_WORK", 2**16)
    monkeypatch.setattr(searching, "scan", lambda *own: lengths.append(own[3]) or scan(*own))
    packed = random_bytes(SCHEME, 700)
    found = jc.search(SCHEME, packed, QUERIES)
    assert max(lengths) == 256 and sum(lengths) == 700
    assert_best(found, all_scores(SCHEME, packed, QUERIES, "euclidean"), "euclidean")


@pytest.mark.parametrize("cap", [None, 150_000, 40_000])
@pytest.mark.slow
def test_a_quantizers_file_is_within_its_cap(cap, tmp_path):
    rows = normal(2100, 128) / np.arange(1, 129, dtype="f")[None] ** 0.3
    fit = jc.quantizer(rows, 16, key=0, weight_bytes=cap)
    jc.save(fit.scheme, tmp_path / "file")
    assert (tmp_path / "file").stat().st_size <= (cap or rows.nbytes)
    assert jc.compress(fit.scheme, rows[:2]).shape == (2, 16)
    assert fit.risk < 0.5 * rows.var(0).sum()
    weights = 8 * sum(leaf.nbytes for leaf in jax.tree.leaves(fit.scheme.decoder)) / rows.size
    assert f"1 bits per entry and {1 + weights:.3g} with the weights" in repr(fit)


@pytest.mark.parametrize("method", [None, "neural"])
@pytest.mark.slow
def test_a_refused_cap_names_one_that_will_do(method):
    def learn(cap):
        return jc.quantizer(
            normal(300, 16), 2, key=0, method=method, effort="fast", weight_bytes=cap
        )

    with pytest.raises(ValueError, match="weight_bytes is 1,000, but this method needs") as refusal:
        learn(1000)
    needed = int(re.search(r"about ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    for cap in needed, needed + 1000:
        assert sum(leaf.nbytes for leaf in jax.tree.leaves(learn(cap).scheme)) < cap
