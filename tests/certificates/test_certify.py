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
@pytest.mark.slow_after_first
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


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.slow_after_first
def test_a_decoder_that_changes_in_float64_is_refused(offset):
    domain = sets.Box(1, offset - 5, offset + 5)
    random = from_function(lambda _, h: offset + h * jax.random.normal(jax.random.key(0), (1,)))
    for codebook in (sets.Basis(1), sets.Ball(1)):
        with pytest.raises(ValueError, match="other rows in float64"):
            jc.certify(jc.Scheme(codebook, random), [[offset]], domain=domain)
    jc.certify(jc.Scheme(sets.Ball(1), from_function(shifted, offset)), [[offset]], domain=domain)


def shifted(offset, code):
    return offset + code / 3


def decoded_errors(scheme, rows):
    decoded = jc.decode(scheme, jc.encode(scheme, rows).codes)
    return np.sum((np.float64(rows) - np.float64(decoded)) ** 2, 1)


@pytest.mark.slow
def test_certificates_cover_the_decoder_that_runs():
    """Near 2^22 float32 has steps of a half, so the one output, a quarter above, is rounded."""
    start = 2.0**22
    scheme = jc.Scheme(sets.Finite([[0.25]]), Linear([[1.0]], [start]))
    rows, domain = np.full((4000, 1), start + 0.5, "f"), sets.Box(1, start, start + 0.5)
    assert (decoded_errors(scheme, rows) == 0.25).all()  # In float64 they are a 16th.

    held_out = jc.certify(scheme, rows, domain=domain)
    assert held_out.empirical == 0.25 < held_out.upper < 0.4
    assert jc.certify_transport(rows, rows[1:], domain=domain).certify(scheme).empirical == 0.25
    trained = jc.certify_training(scheme, rows, domain=domain)
    assert trained.upper >= trained.empirical >= decoded_errors(trained.scheme, rows).mean()
    bracket = jc.certify_encoding(scheme, rows[:1], jc.encode(scheme, rows[:1]))
    assert bracket.lower <= 1 / 16 and 0.25 <= bracket.upper < 0.26


def test_an_offset_leaves_a_certificate_tight():
    rows = np.float32(1000 + np.tanh(normal(20_000, 6)))
    scheme = jc.pca(rows[:1000], 2).scheme
    found = jc.certify(scheme, rows[1000:], domain=sets.Box(6, 999, 1001))
    assert 1 < found.upper / decoded_errors(scheme, rows[1000:]).mean() < 1.02


def test_a_solver_that_is_worse_than_a_start_is_named():
    class Farthest(jc.solvers.Exhaustive):
        def solve(self, scheme, prepared, batch):
            return super().solve(scheme, prepared, batch._replace(rows=batch.rows + 100))

    scheme = jc.Scheme(sets.Basis(2), Linear([[0.5], [9.0]]))
    with pytest.raises(ValueError, match="errors have no bound"):
        jc.certify(scheme, [[0.5]], domain=UNIT, solver=Farthest())


def test_a_row_outside_is_described_in_the_domains_terms():
    scheme = jc.Scheme(sets.Basis(1), Linear([[0.0, 0.0]]))
    for domain, message in [
        (sets.Ball(2, 4.5), "its norm is 5, .* distance from the domain is 0.5"),
        (sets.L1Ball(2, 6.0), "its l1 norm is 7"),
        (sets.Box(2, 0, [5, 3.5]), "entry 1 is above 3.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            jc.certify(scheme, [[3.0, 4.0]], domain=domain)


@pytest.mark.slow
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
    assert "with probability 1 - 1e-30," in str(result.replace(delta=1e-30))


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
