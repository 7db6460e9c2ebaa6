"""Certificates from training rows, their prefix code, their coverage, and proofs of encodings."""

import itertools
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from benchmarks import coverage
from jaxcode import sets
from jaxcode._certificates.training.description_length import arithmetic_code, prefix_code
from jaxcode.bounds._means import risk_bound
from jaxcode.decoders import MLP, Blockwise, Conv, ConvLayer, Linear, Shallow, from_function
from tests.examples import CONVEX, SETS, affine, assert_same_tree, grid, least_squares, normal

BOX = sets.Box(6)


def test_no_message_is_a_prefix_of_another():
    messages = []
    for values in itertools.product([0, 1, -1, 5, 2**70], repeat=3):
        writer = arithmetic_code.Writer()
        for value in values:
            writer.integer("shared", value)
        messages.append(writer.finish())
        for rest in ("0" * 60, "1" * 60):
            reader = arithmetic_code.Reader(messages[-1] + rest)
            assert tuple(reader.integer("shared", 0) for _ in values) == values
    assert not any(b.startswith(a) for a, b in itertools.pairwise(sorted(messages)))
    assert 0.1 < sum(2.0 ** -len(own) for own in messages) <= 1


def test_the_bits_give_back_every_kind_of_scheme():
    plan = [ConvLayer(2, (3,), upsample=2), ConvLayer(1, pool="max", pool_stride=1)]
    decoders = [
        Linear(normal(3, 6) * np.geomspace(1e-30, 1e30, 6), np.zeros(6)),
        Blockwise(normal(1, 6), 3),
        MLP([3, 2, 6], key=0, final_activation="sigmoid").replace(scale=np.float32(0.3), shift=-1),
        Shallow(3, 6, 2, key=0, bias=False),
        Conv(3, (6,), key=0, plan=plan, channels=1),
    ]
    domains = itertools.cycle([None, BOX, sets.Ball(6, 0.1)])
    for codebook, decoder, domain in zip(SETS.values(), itertools.cycle(decoders), domains):
        scheme = jc.Scheme(codebook, decoder, domain, row_shape=(2, 3))
        assert_same_tree(prefix_code.read(prefix_code.write(scheme, BOX), BOX), scheme)
    with pytest.raises(prefix_code.Unwritable):
        prefix_code.write(jc.Scheme(sets.Ball(3), from_function(affine, normal(3, 6))), BOX)


def test_the_domains_centre_costs_the_same_in_any_units():
    def bits(high):
        box = sets.Box(6, 0, high)
        scheme = jc.Scheme(sets.Ball(1), Linear(np.ones((1, 6)), high / 2))
        written = prefix_code.write(scheme, box)
        assert_same_tree(prefix_code.read(written, box), scheme)
        return len(written)

    assert bits(np.full(6, 8.0)) == bits(1e-12 * np.arange(1, 7))


def clusters(n, seed=0):
    random = np.random.default_rng(seed)
    centres = np.random.default_rng(0).uniform(0.2, 0.8, (4, 6))
    return centres, np.clip(
        centres[random.integers(4, size=n)] + 0.05 * normal(n, 6, seed=seed), 0, 1
    ).astype("f")


@pytest.mark.slow
def test_a_certificate_is_for_the_scheme_that_its_bits_spell():
    centres, rows = clusters(4000)
    scheme = jc.Scheme(sets.Simplex(4), Linear(centres))
    found = jc.certify_training(scheme, rows, domain=BOX)
    assert found.method == "description length" and found.bits < 32 * centres.size / 2
    spelled = prefix_code.read(found._message, BOX)
    assert_same_tree(spelled, found.scheme.replace(starts=None))
    errors = np.asarray(jc.encode(spelled, rows).errors, float)
    surprise = found.bits * math.log(2) + math.log(5 / 0.05)
    assert_allclose(found.upper, risk_bound(errors, found.trivial, surprise), 1e-3)
    assert jc.risk(found.scheme, clusters(4000, 1)[1]) < found.upper < 0.1 * found.trivial
    assert "local solver" in str(found)


@pytest.mark.slow
def test_wide_rows_get_sample_compression_or_a_subspace():
    random, box = np.random.default_rng(0), sets.Box(600)
    centres = random.random((3, 600))
    rows = (0.9 * centres[random.integers(3, size=1000)] + 0.1 * random.random((1000, 600))).astype(
        "f"
    )
    found = jc.certify_training(jc.Scheme(sets.Basis(12), Linear(rows[:12])), rows, domain=box)
    assert found.method == "sample compression" and not found.vacuous
    assert_array_equal(found.scheme.decoder.weight[-12:], rows[:12])
    others = np.asarray(jc.encode(found.scheme, rows).errors, float)[12:]
    surprise = math.log(math.comb(1000, 12) * 2 * 12 * 13 * 5 / 0.05)
    assert_allclose(found.upper, risk_bound(others, found.trivial, surprise), 1e-4)

    found = jc.certify_training(jc.pca(rows, 2, radius=0.1).scheme, rows, domain=box)
    assert found.method == "subspace" and found.empirical < 1 < found.upper < 50
    assert found.scheme.codebook.radius >= box.farthest(found.scheme.decoder.bias)


def test_with_nothing_to_say_it_says_so():
    scheme, rows = jc.Scheme(sets.Basis(3), from_function(affine, normal(3, 6))), clusters(2)[1]
    found = jc.certify_training(scheme, rows, domain=BOX)
    assert found.vacuous and found.upper == found.trivial and found.scheme is scheme
    assert "vacuous" in str(found)
    with pytest.raises(ValueError, match="needs a domain"):
        jc.certify_training(scheme, rows)
    with pytest.raises(ValueError, match="row 0 of train lies outside"):
        jc.certify_training(scheme, rows + 1, domain=BOX)
    with pytest.raises(ValueError, match="row 0 of train lies outside"):
        jc.fit_certified(rows + 1, 1, key=0, domain=BOX)


@pytest.mark.slow
def test_training_for_the_certificate():
    def draw(seed):
        pictures = np.random.default_rng(seed).random((3000, 2, 2)).repeat(3, 1).repeat(3, 2)
        return (100 + 50 * pictures).astype("f")

    box = sets.Box(36, 100, 150)
    found = jc.fit_certified(draw(0), 4, key=0, domain=box, steps=600)
    assert jc.risk(found.scheme, draw(1)) < found.upper < 0.5 * draw(1).var(0).sum()
    written = found.scheme.replace(starts=None, prior=None)
    assert_same_tree(prefix_code.read(found._message, box), written)
    assert jc.certify_training(found.scheme, draw(0)).upper < 1.05 * found.upper


@pytest.mark.slow
def test_certificates_fail_less_often_than_delta_and_a_wrong_bound_does_not():
    draws, delta, worst = 25, 0.2, {}
    for name in ("rare large errors", "a memorised sample", "memorised common rows"):
        counts = coverage.failures(coverage.laws()[name], draws, delta)
        assert counts["by compression"][1] == counts["by covering"][1] == draws
        for kind, (failed, _) in counts.items():
            worst[kind] = max(worst.get(kind, 0), failed)
    assert len(worst) == 14
    for kind, failed in worst.items():
        assert (failed > delta * draws) == (kind in coverage.WRONG), kind


@pytest.mark.parametrize("name", ["ball", "l1", "nonnegative", "sparse"])
@pytest.mark.slow_after_first
def test_the_least_error_is_bracketed(name):
    weight, rows = normal(3, 6), normal(16, 6, seed=1)
    scheme = jc.Scheme(SETS[name], Linear(weight))
    if name in CONVEX:
        least = np.array([least_squares(SETS[name], weight, row)[0] for row in rows])
    else:
        least = np.min(np.sum((rows[:, None] - grid(SETS[name], 21) @ weight) ** 2, 2), 1)
    found = jc.certify_encoding(scheme, rows)
    assert (found.lower <= least * (1 + 1e-7)).all() and found.lower.any()
    if name in CONVEX:
        assert found.converged.all() and (least <= found.upper * (1 + 1e-7)).all()
        poor = jc.certify_encoding(scheme, rows, jax.tree.map(np.flipud, jc.encode(scheme, rows)))
        assert poor.converged.mean() < 0.3
        assert_allclose(poor.lower[~poor.converged], least[~poor.converged], rtol=1e-3)
    with pytest.raises(ValueError, match="without a domain"):
        jc.certify_encoding(scheme.replace(domain=BOX), rows)


def test_rows_that_fit_exactly_get_a_closed_bracket():
    scheme = jc.Scheme(sets.L1Ball(12), Linear(normal(12, 6)))
    rows = 0.95 * np.asarray(jc.decode(scheme, scheme.codebook.sample(0, 16)))
    found = jc.certify_encoding(scheme, rows)
    assert found.converged.all() and not found.lower.any() and found.upper.max() < 1e-10


@pytest.mark.slow
def test_a_trained_certificate_is_free_of_units():
    rows = np.random.default_rng(0).random((2000, 1)).repeat(3, 1)

    def bound(scale):
        box = sets.Box(3, 0, scale)
        return jc.fit_certified(scale * rows, 1, key=0, domain=box, steps=200).upper / scale**2

    # Writing the scale down takes a few more bits.
    assert_allclose([bound(1e-12), bound(1e12)], bound(1), rtol=0.15)
