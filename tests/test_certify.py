"""Held-out certificates."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcode as jc
from jaxcode import sets
from jaxcode.bounds._means import betting_bound
from jaxcode.decoders import Linear, from_function
from tests.examples import network, normal

# The one codeword is 0, so a row z of [0, 1] has the error z^2.
ORIGIN, UNIT = jc.Scheme(sets.Basis(1), Linear([[0.0]])), sets.Box(1)


@pytest.mark.parametrize("count", [1, 10, 60])
@pytest.mark.parametrize("delta", [0.05, 0.3])
def test_exact_failure_rate_on_coins(count, delta):
    """For losses of 0 or 1 the chance of failure is a binomial sum, with no sampling."""
    heads = np.arange(count + 1)
    bounds = np.array([betting_bound((np.arange(count) < h) * 1.0, -np.log(delta)) for h in heads])
    means = np.linspace(0, 1, 501)[:, None]
    failure = np.sum(stats.binom.pmf(heads, count, means) * (bounds < means), 1)
    assert delta / 10 < failure.max() <= delta


@pytest.mark.parametrize(
    ("draw", "risk"),
    [
        (lambda random: random.random((40, 1)), 1 / 3),
        (lambda random: 1.0 * (random.random((40, 1)) < 0.06), 0.06),
    ],
    ids=["uniform", "rare large errors"],
)
def test_failure_rate_stays_under_delta(draw, risk):
    random = np.random.default_rng(0)
    results = [jc.certify(ORIGIN, draw(random), delta=0.2, domain=UNIT) for _ in range(200)]
    assert np.mean([result.upper < risk for result in results]) < 0.2
    # The measured error, taken for a bound, does fail this experiment.
    assert np.mean([result.empirical < risk for result in results]) > 0.2


def test_the_bound_is_tight_and_monotone():
    losses = np.random.default_rng(0).beta(2, 100, 10_000)
    bound = betting_bound(losses, -np.log(0.05))
    assert losses.mean() < bound < 1.03 * losses.mean()
    assert betting_bound(losses * 1.01, -np.log(0.05)) > bound > betting_bound(losses, -np.log(0.1))
    assert betting_bound(np.ones(5), -np.log(0.05)) == 1


def test_the_largest_error_comes_from_the_scheme():
    rows = np.random.default_rng(0).random((40, 1))
    outside = jc.certify(ORIGIN.replace(decoder=Linear([[1000.0]])), rows, domain=UNIT)
    assert_allclose(outside.trivial, 1000**2, rtol=1e-5)
    assert outside.upper > 999.5**2
    centre = jc.certify(ORIGIN.replace(decoder=Linear([[0.5]])), rows, domain=UNIT)
    assert_allclose(centre.trivial, 0.25, rtol=1e-5)
    assert centre.trivial >= 0.25 > centre.upper


@pytest.mark.parametrize(
    ("centre", "reach", "distance"), [(1e8, 3, 3), (1000, 0.1, 0.1), (1e6 + 0.5, 0.5, 0.9375)]
)
def test_rounding_never_shrinks_the_domain(centre, reach, distance):
    """In the last case the rows lie outside the box, but within float32's tolerance of it."""
    scheme, domain = (
        ORIGIN.replace(decoder=Linear([[centre]])),
        sets.Box(1, [centre - reach], [centre + reach]),
    )
    assert (
        jc.certify(scheme, np.full((40, 1), centre + distance), domain=domain).upper >= distance**2
    )
    assert domain.farthest([centre]) >= reach


def test_a_decoder_that_changes_in_float64_is_refused():
    decoder = from_function(lambda _, h: h * jax.random.normal(jax.random.key(0), (1,)))
    with pytest.raises(ValueError, match="other rows in float64"):
        jc.certify(ORIGIN.replace(decoder=decoder), [[0.5]], domain=UNIT)


def test_any_solver_gives_a_bound_and_nothing_leaks():
    scheme, rows = network().replace(domain=sets.Box(6, -1, 1)), np.tanh(normal(64, 6))
    good = jc.certify(scheme, rows)
    lazy = jc.certify(scheme, rows, solver=jc.solvers.QuasiNewton(max_steps=0))
    assert good.empirical < good.upper < lazy.upper <= good.trivial
    assert_allclose(good.empirical, jc.risk(scheme, rows), rtol=1e-5)
    assert not jax.config.jax_enable_x64


def test_the_sentence_rounds_up():
    result = jc.certify(ORIGIN, np.ones((40, 1)), delta=0.01, domain=UNIT)
    assert result.vacuous and "vacuous" in str(result)
    text = str(result.replace(upper=0.12341))
    assert text.startswith("risk <= 0.1235 with probability 0.99, if the 40 held-out rows")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[0.5]], {}, "needs a domain"),
        ([[0.5], [1.001]], {"domain": UNIT}, "row 1 of held_out lies outside"),
        ([[0.5], [np.nan]], {"domain": UNIT}, "row 1 of held_out is not finite"),
        ([[0.5]], {"domain": sets.Box(2)}, "domain has dim 2"),
        ([[0.5]], {"domain": UNIT, "delta": 1}, "delta"),
        (np.zeros((0, 1)), {"domain": UNIT}, "no rows"),
    ],
)
def test_bad_input(rows, options, message):
    with pytest.raises(ValueError, match=message):
        jc.certify(ORIGIN, rows, **options)
