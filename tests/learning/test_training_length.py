"""Gradient training goes on while that pays, and `autodecoder` never ends behind PCA."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode._learning.gradient import trainer
from jaxcode._learning.gradient.affine_network import as_network
from jaxcode._learning.gradient.validation import Score
from jaxcode._learning.models import autodecoder as autodecoder_module
from jaxcode.decoders import ACTIVATIONS, MLP

USUAL_STEPS = 200


@pytest.fixture(autouse=True)
def short_plans(monkeypatch):
    monkeypatch.setattr(trainer, "_LEAST_STEPS", USUAL_STEPS)


def learn(rows, **options):
    """A fit, and how many steps it took."""
    seen = []
    options = {"key": 0, "hidden": (32,), "callback": seen.append} | options
    result = jc.autodecoder(rows, 3, **options)
    assert len(seen) == len(result.history)
    assert seen[-1].step <= seen[-1].steps
    return result, seen[-1].step


def split(rows):
    return np.split(np.float32(rows), [200])


def plane(noise):
    random = np.random.default_rng(0)
    signal = random.normal(size=(400, 3)) * [1, 0.1, 0.01] @ random.normal(size=(3, 12))
    return split(5 + signal + noise * random.normal(size=signal.shape))


def waves(noise=0.0):
    random = np.random.default_rng(0)
    clean = np.sin(random.uniform(0, 1.5, (400, 1)) * np.arange(12))
    return split(clean + noise * random.normal(size=clean.shape))


def assert_not_behind_pca(result, train, test, **options):
    linear = jc.pca(train, 3, **options)
    rounding = 1e-12 * np.median(np.sum(test**2, 1))
    assert result.risk <= 1.001 * linear.risk + rounding
    assert jc.risk(result.scheme, test) <= 1.001 * jc.risk(linear.scheme, test) + rounding


@pytest.mark.parametrize("steps", [None, 10, 100])
@pytest.mark.parametrize("noise", [0, 1e-4, 0.1])
@pytest.mark.slow
def test_on_a_plane_the_network_is_as_good_as_pca(noise, steps):
    train, test = plane(noise)
    result, taken = learn(train, steps=steps)
    assert_not_behind_pca(result, train, test)
    assert result.scheme.decoder.widths == (3, 32, 12)
    assert steps in (None, taken)


@pytest.mark.slow
def test_with_gaps_a_domain_and_shaped_rows_too():
    train, test = (rows.reshape(-1, 3, 4) for rows in plane(1e-3))
    mask = np.random.default_rng(1).random(train.shape) < 0.8
    result, _ = learn(train, mask=mask, domain=jc.sets.Box(12, -5, 15), steps=100)
    assert result.risk <= 1.01 * jc.pca(train, 3, mask=mask).risk
    assert jc.decode(result.scheme, jc.encode(result.scheme, test).codes).shape == test.shape


@pytest.mark.parametrize("many", [False, True], ids=["few rows", "many rows"])
@pytest.mark.slow_after_first
def test_a_rare_far_row_counts_in_the_comparison(many, monkeypatch):
    if many:
        monkeypatch.setattr(autodecoder_module, "MANY_ROWS", 0)
    train, _ = waves()
    train[7, 0] = 1e4
    result, _ = learn(train, steps=400)
    assert result.risk <= 1.001 * jc.pca(train, 3).risk


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_do_not_leave_the_network_behind(seed):
    random = np.random.default_rng(seed)
    codes = random.lognormal(size=(400, 3))
    bend = np.sin(codes @ random.normal(size=(3, 12)))
    train, test = split(codes @ random.normal(size=(3, 12)) + 0.3 * bend)
    assert_not_behind_pca(learn(train, steps=1500)[0], train, test)


def test_a_slight_bend_is_learned_from_pca(monkeypatch):
    monkeypatch.setattr(trainer, "_LEAST_STEPS", 1500)
    monkeypatch.setattr(trainer, "_LONGEST_PLAN", 1)
    random = np.random.default_rng(0)
    codes = random.uniform(-1, 1, (400, 3))
    bend = np.sin(codes @ random.normal(size=(3, 12)))
    train, test = split(codes @ random.normal(size=(3, 12)) + 1e-3 * bend)
    result, _ = learn(train)
    assert jc.risk(result.scheme, test) < 0.6 * jc.risk(jc.pca(train, 3).scheme, test)


@pytest.mark.parametrize("hidden", [(), (3,), (6, 9)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_affine_map_as_a_network(activation, hidden):
    random = np.random.default_rng(0)
    weight, bias, codes = (np.float32(random.normal(size=size)) for size in [(3, 5), 5, (9, 3)])
    network = as_network(MLP([3, *hidden, 5], key=0, activation=activation), weight, bias, 0.1)
    assert_allclose(jax.vmap(network)(codes), codes @ weight + bias, atol=1e-5)


@pytest.mark.slow
def test_more_codes_than_entries():
    rows = waves()[0][:, :2]
    assert learn(rows, steps=20)[0].risk < 1e-12


def test_training_goes_on_while_it_pays():
    train, test = waves()
    (usual, _), (longer, taken) = learn(train, steps=USUAL_STEPS), learn(train)
    assert not usual.converged
    assert taken >= 4 * USUAL_STEPS
    assert jc.risk(longer.scheme, test) < jc.risk(usual.scheme, test) / 4


def test_training_that_still_pays_at_the_cap_is_not_converged(monkeypatch):
    monkeypatch.setattr(trainer, "_LONGEST_PLAN", 2)
    result, taken = learn(waves()[0])
    assert taken == 2 * USUAL_STEPS
    assert not result.converged


@pytest.mark.parametrize("scale", [1, 1e-8, 1e8])
def test_training_ends_once_only_noise_is_left(scale):
    train, test = (scale * rows for rows in waves(0.1))
    result, taken = learn(train)
    assert result.converged
    assert USUAL_STEPS <= taken <= 8 * USUAL_STEPS
    assert jc.risk(learn(train, steps=4 * taken)[0].scheme, test) > 0.8 * jc.risk(
        result.scheme, test
    )


@pytest.mark.slow
def test_fit_goes_on_while_it_pays():
    train, _ = waves()
    scheme = jc.Scheme(jc.sets.Ball(3), MLP([3, 32, 12], key=0, activation="gelu"))
    usual = jc.fit(scheme, train, key=0, steps=USUAL_STEPS)
    assert not usual.converged
    assert jc.fit(scheme, train, key=0).risk < usual.risk / 4


def test_one_row_neither_hides_progress_nor_a_loss():
    shares = np.full(10, 0.1)
    before, after = (Score(np.r_[100, np.full(9, rest)], shares) for rest in (1.0, 0.5))
    assert after.gained_on(before, 0)
    assert not before.gained_on(before, 0)
    assert after.clearly_below(before)
    risky = Score(np.r_[103, np.full(9, 0.5)], shares)
    assert risky.mean < before.mean
    assert not risky.clearly_below(before)


def test_a_huge_row_without_weight_does_no_harm():
    train, _ = waves()
    weights = np.arange(len(train)) > 0
    clean = learn(train, weights=weights, steps=400)[0]
    train[0] = 3e38
    assert learn(train, weights=weights, steps=400)[0].risk == clean.risk


@pytest.mark.slow
def test_no_key_is_used_twice_and_no_kernel_gives_nan():
    train, _ = waves()
    scheme = jc.Scheme(jc.sets.Ball(3), MLP([3, 32, 12], key=0, activation="gelu"))
    with jax.debug_key_reuse(True), jax.debug_nans(True):
        learn(train, key=jax.random.key(0), steps=40)
        learn(plane(0.1)[0], key=jax.random.key(0))
        jc.fit(scheme, train, key=jax.random.key(0), steps=40)
        state = jc.training.init(scheme, train, key=jax.random.key(0))
        jc.training.step(state, train[state.batch], state.batch)
