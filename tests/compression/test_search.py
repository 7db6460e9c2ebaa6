"""`search`, against SciPy's distances on the decoded rows."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import jaxcode as jc
from jaxcode._compression.packing import Packing
from jaxcode.decoders import Blockwise, Linear
from jaxcode.sets import Basis, Product
from tests.compression.schemes import mixed, scheme_of, trellis
from tests.examples import normal

QUERIES = normal(70, 6, seed=1)
SCHEMES = {
    "blocks": jc.Scheme(Product(*[Basis(11)] * 4), Blockwise(normal(11, 6), 4)),
    "product": scheme_of(0, [trellis(3, 1, 256)]),
    "mixed": mixed(),
}


def random_bytes(scheme, count):
    sizes = scheme.codebook.sizes
    indices = np.random.default_rng(0).integers(sizes, size=(count, len(sizes)), dtype=np.int32)
    return Packing(sizes).pack(indices)


def assert_best(found, rows, queries, metric, atol=1e-5):
    if metric == "euclidean":
        scores = cdist(queries, rows, "sqeuclidean")
    else:
        scores = 1 - cdist(queries, rows, metric) if metric == "cosine" else queries @ rows.T
    best = np.sort(scores, 1)[:, :: 1 if metric == "euclidean" else -1]
    indices = np.asarray(found.indices)
    assert all(len(set(own)) == len(own) for own in indices)
    for claimed in found.scores, np.take_along_axis(scores, indices, 1):
        assert_allclose(claimed, best[:, : indices.shape[1]], rtol=1e-4, atol=atol)


@pytest.mark.parametrize("metric", ["euclidean", "inner_product", "cosine"])
@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
@pytest.mark.slow_after_first
def test_it_is_exact_over_several_chunks(scheme, metric):
    packed = random_bytes(scheme, 3001)
    with jc.working_memory(2**21):
        found = jc.search(scheme, packed, QUERIES, metric=metric)
    assert_best(found, np.asarray(jc.decompress(scheme, packed)), QUERIES, metric)


@pytest.mark.parametrize("name", ["blocks", "mixed"])
def test_under_jit_on_streams_and_for_all_rows(name):
    scheme = SCHEMES[name]
    packed = random_bytes(scheme, 101)
    rows = np.asarray(jc.decompress(scheme, packed))
    traced = jax.jit(lambda *arrays: jc.search(scheme, *arrays, 3))(packed, QUERIES)
    streamed = jc.search(scheme, iter(np.array_split(packed, 4)), QUERIES, 101)
    for found in traced, streamed:
        assert_best(found, rows, QUERIES, "euclidean")
    assert jc.search(scheme, packed, QUERIES[:0]).indices.shape == (0, 10)


def test_row_numbers_run_on_through_a_long_stream():
    scheme = jc.Scheme(Basis(2), Linear([[0.0], [1.0]]))
    packed = np.zeros((70_000, 1), np.uint8)
    packed[[5, 69_999]] = 1
    found = jc.search(scheme, iter([packed]), [[2.0]], 2)
    assert_array_equal(found.indices, [[5, 69_999]])


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_ties_and_far_centres_change_nothing(metric):
    atoms = normal(11, 6) * np.where(np.arange(11) == 10, 1e5, 1)[:, None]
    scheme = SCHEMES["blocks"].replace(decoder=Blockwise(atoms, 4))
    packed = random_bytes(scheme, 3001)
    packed[::3] = 0
    rows = np.asarray(jc.decompress(scheme, packed))
    queries = np.vstack([1.01 * rows[:1], QUERIES[1:]])
    with jc.working_memory(2**21):
        found = jc.search(scheme, packed, queries, metric=metric)
    assert_best(found, rows, queries, metric)


def test_scores_that_underflow_are_refused():
    scheme = jc.Scheme(Basis(2), Linear([[0.0], [1e-25]]))
    with pytest.raises(ValueError, match="underflow float32"):
        jc.search(scheme, np.uint8([[0], [1]]), [[1e-25]], 1)


def test_near_rows_are_told_apart_in_far_clusters():
    centres = normal(200, 6) / 10 + 1e4 * np.float32(np.arange(200) % 2)[:, None]
    scheme = jc.Scheme(Basis(200), Linear(centres))
    queries = centres[:20] + normal(20, 6, seed=2) / 10
    found = jc.search(scheme, np.arange(200, dtype=np.uint8)[:, None], queries)
    assert_best(found, centres, queries, "euclidean", atol=0)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.slow_after_first
def test_originals_rank_the_shortlist_again(metric):
    scheme = SCHEMES["blocks"]
    rows = normal(90, 6, seed=4)
    packed = jc.compress(scheme, rows)

    def search(rows):
        return jc.search(scheme, packed, QUERIES, metric=metric, originals=rows)

    for found in search(rows), jax.jit(search)(rows):
        assert_best(found, rows, QUERIES, metric)
    short = jc.search(scheme, packed, QUERIES, metric=metric, originals=rows, shortlist=10)
    plain = jc.search(scheme, packed, QUERIES, metric=metric)
    assert_array_equal(np.sort(short.indices), np.sort(plain.indices))


def test_under_jit_bad_bytes_and_queries_find_nothing():
    packed = np.uint8([[0, 0], [15, 0], [1, 0]])
    queries = np.vstack([QUERIES[:1], np.full((1, 6), np.nan)])
    found = jax.jit(lambda *arrays: jc.search(SCHEMES["blocks"], *arrays, 3))(packed, queries)
    assert np.sort(found.indices).tolist() == [[-1, 0, 2], [-1, -1, -1]]
    assert_array_equal(np.isnan(found.scores), found.indices < 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"count": 21}, "packed has only 20 rows"),
        ({"metric": "l1"}, "metric must be one of"),
        ({"queries": QUERIES[0]}, r"pass queries\[None\]"),
        ({"queries": np.full((2, 6), np.nan)}, "row 0 of queries is not finite"),
        ({"queries": np.full((70, 6), 1e30)}, "scores of query 0 overflow"),
        ({"packed": np.zeros((20, 3), np.uint8)}, "must have 2 bytes"),
        ({"originals": normal(19, 6)}, "originals has 19"),
        ({"shortlist": 15}, "pass originals="),
        ({"originals": normal(20, 6), "shortlist": 3}, "at least 10"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"packed": np.zeros((20, 2), np.uint8), "queries": QUERIES} | changes
    with pytest.raises(ValueError, match=message):
        jc.search(SCHEMES["blocks"], **arguments)
