"""`certify_excess`, on laws whose best risk is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcode as jc
from jaxcode.bounds._means import mean_floor
from jaxcode.decoders import MLP, Linear
from jaxcode.sets import Ball, Basis, Box

SQUARE = Box(2)
LINE = jc.Scheme(Ball(1, 9.0), Linear([[1.0, 0.0]], [0.0, 0.4]))  # Its risk is 1 / 12 + 0.01.
PAIR = jc.Scheme(Basis(2), Linear([[0.2, 0.5], [0.8, 0.5]]))
UNIFORM = np.random.default_rng(0).random((20_000, 2))


def test_the_bound_is_just_above_the_excess():
    found = jc.certify_excess(LINE, UNIFORM[:5000], key=0, domain=SQUARE, train=UNIFORM[5000:])
    assert 0.075 < found.floor < 1 / 12 and 0.01 < found.upper < 0.022
    assert "excess risk over the best of all affine subspaces of dimension 1 <=" in str(found)
    assert "15,000 training rows" in str(found) and "floor=" in repr(found)
    assert jc.certify_excess(LINE, UNIFORM[:5000], key=0, domain=SQUARE).floor < found.floor


def test_centres_are_compared_with_all_sets_of_as_many():
    found = jc.certify_excess(PAIR, UNIFORM[:1000], key=0, domain=SQUARE, train=UNIFORM[1000:3000])
    assert 0.06 < found.floor < 1 / 12 + 1 / 48 and "all sets of 2 centres" in str(found)


@pytest.mark.parametrize("count", [30, 300])
@pytest.mark.slow_after_first
def test_floors_fail_less_often_than_delta_and_the_samples_own_do_not(count):
    """Rare rows at one end make the sample's least risk as uneven as it can be."""
    random, chance, delta = np.random.default_rng(1), 0.1, 0.3
    point = jc.Scheme(Ball(1, 9.0), Linear([[0.0, 1.0]]))
    floors, naive = [], []
    for _ in range(200):
        rows = np.c_[random.random(count) < chance, random.random(count) < 0.5].astype("f")
        floors.append(jc.certify_excess(point, rows, key=0, domain=SQUARE, delta=delta).floor)
        naive.append(np.linalg.eigvalsh(np.cov(rows.T, bias=True))[0])
    best = chance * (1 - chance)
    assert np.mean(np.array(floors) > best) < 0.6 * delta < np.mean(np.array(naive) > best)


def test_the_kl_floor_is_under_the_exact_binomial_one():
    for ones, count in [(1, 10), (30, 100), (500, 500), (7, 10**6)]:
        exact = stats.beta.ppf(0.05, ones, count - ones + 1)
        assert 0.3 * exact < mean_floor(3 * ones / count, count, 3.0, np.log(20)) / 3 <= exact
    assert_allclose(mean_floor(1.0, 500, 1.0, np.log(20)), 0.05 ** (1 / 500), 1e-6)


def test_a_network_has_a_lipschitz_class_and_a_function_has_none():
    network = jc.Scheme(Ball(1, 0.05), MLP([1, 4, 2], key=0, activation="tanh"))
    found = jc.certify_excess(network, UNIFORM[:500], key=0, domain=SQUARE, train=UNIFORM[500:])
    assert "Lipschitz decoders" in str(found) and "training rows" not in str(found)
    assert 0 < found.floor < 1 / 6 and found.floor + found.upper > found.empirical
    with pytest.raises(ValueError, match="the same rows as train"):
        jc.certify_excess(network, UNIFORM[:500], key=0, domain=SQUARE, train=UNIFORM[:500])
    function = jc.Scheme(Ball(2), jc.decoders.from_function(lambda _, code: code**2))
    with pytest.raises(ValueError, match="needs its Lipschitz constant"):
        jc.certify_excess(function, UNIFORM[:50], key=0, domain=SQUARE)


@pytest.mark.parametrize(
    ("train", "message"),
    [(UNIFORM[:200], "held_out holds training rows"), (UNIFORM[200:300] + 1, "train lies outside")],
)
def test_training_rows_are_checked(train, message):
    with pytest.raises(ValueError, match=message):
        jc.certify_excess(LINE, UNIFORM[:100], key=0, domain=SQUARE, train=train)


def test_a_sentence_names_groups_and_the_loss():
    rows, groups = UNIFORM[:100], np.arange(100) // 2
    for found in (
        jc.certify(PAIR, rows, domain=SQUARE, groups=groups),
        jc.certify_tail(PAIR, rows, 0.1, groups=groups),
    ):
        assert "with each group counted equally, <=" in str(found)
    robust = jc.certify(PAIR.replace(loss=jc.losses.Huber(1.0)), rows, domain=SQUARE)
    assert str(robust).startswith("risk under the loss Huber(delta=1.0) <=")


def test_an_offset_costs_the_floor_nothing():
    floors = []
    for offset in (0, 1e9):
        train, held_out = UNIFORM[:2000] + offset, UNIFORM[2000:4000] + offset
        domain, scheme = Box(2, offset, offset + 1), jc.pca(train, 1).scheme
        floors.append(jc.certify_excess(scheme, held_out, key=0, domain=domain, train=train).floor)
    assert_allclose(*floors, rtol=1e-3)
