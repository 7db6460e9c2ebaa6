"""Training rows that are passed as held out."""

import copy
import itertools

import jax
import numpy as np
import pytest

import jaxcode as jc
from jaxcode._certificates.overlap import log_chance_of_overlap

BOX = jc.sets.Box(6)
TRAIN, FRESH = np.random.default_rng(0).random((2, 1000, 6))


@pytest.fixture(scope="module")
def scheme():
    return jc.pca(TRAIN, 2).scheme


def refused():
    return pytest.raises(ValueError, match="holds training rows")


@pytest.mark.parametrize(
    "rows",
    [
        TRAIN,
        TRAIN[::-1],
        TRAIN[::50],
        np.asfortranarray(TRAIN, "f"),
        np.vstack([FRESH, TRAIN[:50]]),
        TRAIN[np.random.default_rng(1).integers(1000, size=1000)],
    ],
    ids=["the same", "reversed", "a subset", "another type", "a part", "a bootstrap"],
)
def test_training_rows_are_noticed(scheme, rows):
    with refused():
        jc.certify(scheme, rows, domain=BOX)
    with refused():
        jc.error_threshold(scheme, iter(np.split(rows, [7])), coverage=0.9)


def test_a_sample_of_many_training_rows_is_enough():
    rows = np.random.default_rng(0).random((61_000, 6))
    scheme = jc.pca(lambda: np.split(rows[:60_000], 4), 2).scheme
    jc.certify(scheme, rows[-1000:], domain=BOX)
    with refused():
        jc.certify(scheme, rows[-1150:-150], domain=BOX)


@pytest.mark.parametrize("kinds", [2, 30, 1000, 30_000])
def test_real_repeats_are_not(kinds):
    random = np.random.default_rng(kinds)
    values, chances = random.random((kinds, 6)), random.dirichlet(np.ones(kinds))
    train, fresh = values[random.choice(kinds, (2, 1000), p=chances)]
    distinct, counts = np.unique(train, axis=0, return_counts=True)
    weights = random.integers(1, 5, 1000)
    for rows, own in [(train, None), (train[np.argsort(train[:, 0])], weights), (distinct, counts)]:
        scheme = jc.pca(rows, 1, weights=own).scheme
        for count in (30, 1000):
            assert not jc.certify(scheme, fresh[:count], domain=BOX).vacuous
    jc.certify_transport(train[:, :1], fresh[:, :1], domain=jc.sets.Box(1))


def test_the_chance_is_a_bound_on_that_of_every_deal():
    pooled = np.repeat(np.arange(8), [2, 2, 2, 2, 2, 2, 3, 1]).astype(np.uint32)
    for size in (4, 7):
        deals = [list(deal) for deal in itertools.combinations(range(len(pooled)), size)]
        logs = np.array([log_chance_of_overlap(np.delete(pooled, d), pooled[d]) for d in deals])
        for level in np.unique(logs):
            assert np.mean(logs <= level) <= np.exp(level)
    assert logs.min() < np.log(0.1)


def test_rows_of_no_weight_are_held_out():
    scheme = jc.pca(TRAIN, 2, weights=np.arange(1000) < 500).scheme
    jc.certify(scheme, TRAIN[500:], domain=BOX)
    with refused():
        jc.certify(scheme, TRAIN[:500], domain=BOX)


def test_rows_are_hashed_as_the_learner_was_given_them():
    rows = 1e4 + TRAIN
    with refused():
        jc.error_threshold(jc.kmeans(rows, 2, key=0).scheme, rows)


def test_rows_with_gaps_are_noticed():
    seen = FRESH > 0.2
    scheme = jc.pca(np.where(seen, TRAIN, np.nan), 1, mask=seen).scheme
    jc.error_threshold(scheme, FRESH, mask=seen)
    with refused():
        jc.error_threshold(scheme, TRAIN, mask=seen)


@pytest.mark.slow
def test_copies_and_further_training_remember(scheme):
    tuned = jc.fit(scheme, FRESH, key=0, steps=2).scheme
    for other in [
        copy.copy(scheme),
        copy.deepcopy(scheme),
        scheme.replace(starts=None),
        tuned,
        jc.certify_training(jc.Scheme(scheme.codebook, scheme.decoder), TRAIN, domain=BOX).scheme,
    ]:
        with refused():
            jc.certify(other, TRAIN, domain=BOX)
    with refused():
        jc.certify(tuned, FRESH, domain=BOX)
    jc.certify(scheme, FRESH, domain=BOX)


def test_the_hashes_are_no_part_of_the_pytree(scheme):
    parts = {name: getattr(scheme, name) for name in ("row_shape", "starts", "prior")}
    plain = jc.Scheme(scheme.codebook, scheme.decoder, **parts)
    assert jax.tree.structure(plain) == jax.tree.structure(scheme)
    jc.certify(plain, TRAIN, domain=BOX)


def test_transport_notices_them_too():
    train, fresh, unit = TRAIN[:, :1], FRESH[:, :1], jc.sets.Box(1)
    for rows in (train, train[:4], np.round(10 * train) / 10):
        with pytest.raises(ValueError, match="the same rows as train"):
            jc.certify_transport(rows, rows[::-1], domain=unit)
    with refused():
        jc.certify_transport(train, np.vstack([fresh[100:], train[:100]]), domain=unit)
    jc.certify_transport([[0], [0], [1]], [[0], [1], [0]], domain=unit)
