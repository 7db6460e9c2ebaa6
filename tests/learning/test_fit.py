"""Gradient training: `fit` and `autodecoder`."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import sets
from jaxcode._learning.gradient import trainer
from jaxcode.decoders import MLP, from_function
from tests.examples import affine, assert_same_tree


def arc(count):
    """A curve in the plane. The best line leaves an error of 0.09."""
    angles = np.linspace(0, 3, count, dtype=np.float32)
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def learn(rows, **options):
    return jc.autodecoder(rows, 1, **{"key": 0, "hidden": (32,)} | options)


def untrained():
    return jc.Scheme(sets.Ball(1), MLP([1, 32, 2], key=0, activation="gelu"))


@pytest.fixture(autouse=True)
def no_longer_plans(monkeypatch):
    """On a curve with no noise, training would pay right up to the cap."""
    monkeypatch.setattr(trainer, "_LONGEST_PLAN", 1)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-8, 0), (1e8, 0), (1, 1e3)])
@pytest.mark.slow_after_first
def test_training_needs_no_tuning_in_any_units(scale, offset):
    rows = arc(50) * scale + offset
    for result in (learn(rows), jc.fit(untrained(), rows, key=0)):
        assert result.risk < 2e-3 * scale**2
        assert result.risk == jc.risk(result.scheme, rows)
        assert result.history[-1] < result.history[0] / 50


def test_the_key_decides_the_result():
    first = learn(arc(50), steps=40).scheme
    assert_same_tree(first, learn(arc(50), steps=40, key=jax.random.key(0)).scheme)
    assert_same_tree(first, learn(arc(50), steps=40, key=jax.random.PRNGKey(0)).scheme)
    assert not np.allclose(first.starts, learn(arc(50), steps=40, key=1).scheme.starts)


def test_fit_goes_on_from_the_present_decoder():
    trained = learn(arc(50))
    assert jc.fit(trained.scheme, arc(50), key=1, steps=20).risk < 2 * trained.risk


@pytest.mark.slow
def test_weights():
    rows, weights = arc(60), np.ones(60)
    rows[50:], weights[50:], weights[:5] = 100, 0, 4
    result = learn(rows, weights=weights)
    assert result.risk < 1e-3
    assert result.risk == jc.risk(result.scheme, rows, weights=weights)
    point = jc.Scheme(sets.Basis(1), from_function(affine, np.zeros((1, 2))))
    mean = jc.fit(point, rows, key=0, weights=weights).scheme.decoder.params[0]
    assert_allclose(mean, np.average(rows, 0, weights), atol=0.01)


@pytest.mark.parametrize(
    "optimizer",
    [optax.chain(optax.adamw(0.01), optax.contrib.reduce_on_plateau(patience=500)), optax.lbfgs()],
    ids=["needs the value", "needs the function"],
)
@pytest.mark.slow_after_first
def test_any_optax_optimizer(optimizer):
    # The codes move under L-BFGS, which now and then stalls it.
    fits = [
        jc.fit(untrained(), arc(50), key=key, optimizer=optimizer, steps=600) for key in range(5)
    ]
    history = np.median([fit.history for fit in fits], 0)
    assert history[-1] < 0.11 < history[0]


def test_callback_and_progress_bar(capsys):
    seen = []

    def watch(progress):
        seen.append(progress)
        return progress.step >= 60

    result = learn(arc(50), callback=watch)
    assert [progress.step for progress in seen] == [20, 40, 60]
    assert_allclose(result.history, [progress.estimate for progress in seen], rtol=1e-6)
    assert_same_tree(result.scheme.replace(encoder=None, prior=None), seen[-1].scheme)
    assert not result.converged
    assert capsys.readouterr().err == ""
    learn(arc(50), steps=20, progress=True)
    assert "training" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fits_risk_is_that_of_the_rows_as_they_were():
    rows = arc(9000)
    result = learn(rows, steps=100)
    risk = jc.risk(result.scheme, rows)
    rows[0] = 7
    assert result.risk == risk


@pytest.mark.slow
def test_a_generous_domain_costs_no_digits():
    assert learn(arc(50), domain=sets.Box(2, -1e6, 1e6)).risk < 1e-3


def test_constant_rows():
    assert learn(np.full((50, 2), 3.0)).risk == 0


@pytest.mark.slow
def test_training_in_float64(x64):
    result = learn(arc(50).astype(float), domain=sets.Ball(2, 1.01))
    assert result.risk.dtype == result.scheme.decoder.layers[0]["kernel"].dtype == np.float64
    assert result.risk < 1e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learn([[0, 1], [1, 2], [np.nan, 0]]), "row 2 of data is not finite"),
        (lambda: learn([[0, 1], [1e300, 2]]), "row 1 of data is not finite"),
        (lambda: learn(arc(50), domain=sets.Box(2)), "row 26 of data lies outside"),
        (lambda: learn(arc(50), domain=sets.Box(3)), "domain has dim 3"),
        (lambda: learn(arc(50), steps=0), "steps"),
        (lambda: learn(arc(50), hidden=32), "hidden"),
        (lambda: learn(arc(50), optimizer=optax.adam), "optimizer"),
        (lambda: learn(arc(50), optimizer=optax.sgd(1e6)), "diverged"),
        (lambda: learn(np.zeros((0, 2))), "no rows"),
        (lambda: jc.autodecoder(arc(50), 0, key=0), "k must be"),
        (lambda: jc.fit(untrained(), np.ones((5, 3)), key=0), "shape"),
        (lambda: jax.jit(learn)(arc(50)), "outside jit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_a_fit_of_many_rows_is_measured_from_its_codes_and_holds_none_of_them(monkeypatch):
    monkeypatch.setattr("jaxcode._learning.training_risk.FEW_ROWS", 2000)
    rows = np.float32(np.random.default_rng(0).normal(size=(3000, 2)) * [1, 0.3])
    rows[:3] *= 30  # A sample must not miss these.
    with monkeypatch.context() as patch:
        patch.setattr("jaxcode._learning.result.risk", None)
        fits = [jc.fit(untrained(), rows, key=key, steps=100) for key in (0, 1)]
    assert_allclose(fits[0].risk, jc.risk(fits[0].scheme, rows), rtol=0.01)
    assert jax.tree.structure(fits[0].replace(scheme=None)) == jax.tree.structure(
        fits[1].replace(scheme=None)
    )
    risks = [fit.risk for fit in fits]
    assert_allclose(jax.tree.map(lambda *both: np.stack(both), *fits).risk, risks)
