"""Losses: their values, encoding and training under them, and what can be certified."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxcode as jc
from jaxcode import sets
from jaxcode.decoders import Linear
from jaxcode.losses import Huber, Poisson, Squared
from tests.examples import normal

RANDOM = np.random.default_rng(0)
RATES = 20 * np.exp(-((np.linspace(0, 1, 12) - RANDOM.random((200, 1))) ** 2) / 0.05)
COUNTS = RANDOM.poisson(RATES).astype(np.float32)
LEVEL = jc.Scheme(sets.Box(1, 0, 100), Linear(np.ones((1, 5))))
ROWS = np.float32([[1, 2, 3, 4, 90], [0, 0, 0, 0, 5]])


class LogCosh(jc.extend.Loss):
    def __call__(self, output, row):
        return jnp.logaddexp(output - row, row - output) - jnp.log(2)


@pytest.mark.parametrize(
    "loss", [Squared(), Squared([1, 2, 0, 4]), Huber(0.5), Poisson(), LogCosh()]
)
def test_a_loss_keeps_its_contract(loss):
    jc.extend.check_loss(loss)


def test_the_contract_finds_a_loss_that_is_negative_or_wavy_and_a_false_bound():
    class Lowered(Squared):
        def __call__(self, output, row):
            return (output - row) ** 2 - 1

    class Wavy(Squared):
        def __call__(self, output, row):
            return jax.numpy.sin(3 * (output - row)) ** 2

    class Hopeful(LogCosh):
        def largest(self, output, low, high):
            return self(output, low)

    faulty = (Lowered(), "not negative"), (Wavy(), "single minimum"), (Hopeful(), "`largest`")
    for loss, breach in faulty:
        with pytest.raises(AssertionError, match=breach):
            jc.extend.check_loss(loss)
    assert isinstance(jc.solvers.default(LEVEL.replace(loss=Lowered())), jc.solvers.Newton)


def test_poisson_is_the_divergence_and_is_finite_everywhere():
    rates, counts = np.float32([[1e-3, 2, 1000.5, 7, 0], [5, 0, 1000, 7, 0]])
    assert_allclose(
        Poisson()(rates, counts), special.kl_div(*np.float64([counts, rates])), rtol=1e-3
    )
    assert np.all(np.diff(Poisson()(np.float32([1e-3, 0, -1]), np.ones(3, np.float32))) > 0)


@pytest.mark.parametrize(
    ("loss", "codes"),
    [(Poisson(), [20, 1]), (Huber(1.0), [3, 0.25]), (Squared([1, 1, 1, 1, 0]), [2.5, 0])],
)
def test_the_best_level_is_the_losss_own_kind_of_mean(loss, codes):
    found = jc.encode(LEVEL.replace(loss=loss), ROWS)
    assert found.converged.all()
    assert_allclose(found.codes[:, 0], codes, atol=0.02)
    assert_allclose(
        found.errors, jax.vmap(loss)(found.codes * np.ones((1, 5)), ROWS).sum(1), rtol=1e-5
    )


def test_the_best_centre_depends_on_the_loss():
    scheme = jc.Scheme(sets.Basis(2), Linear([[3.0] * 5, [20.0] * 5]))
    chosen = [jc.encode(scheme.replace(loss=own), ROWS[:1]).indices[0] for own in (None, "huber")]
    assert chosen == [1, 0]


def test_gradients_of_the_risk_and_of_the_codes():
    scheme = LEVEL.replace(loss="poisson")
    rows = ROWS[:1]
    assert_allclose(jax.grad(lambda z: jc.risk(scheme, z))(rows), np.log(rows / 20), atol=1e-3)
    assert_allclose(jax.grad(lambda z: jc.encode(scheme, z).codes.sum())(rows), 0.2, atol=1e-3)


def test_a_negative_count_is_named_unless_it_is_hidden():
    scheme, rows = LEVEL.replace(loss="poisson"), ROWS - 1
    with pytest.raises(ValueError, match="row 1 of data has a negative entry"):
        jc.encode(scheme, rows)
    assert np.isfinite(jc.risk(scheme, rows, mask=rows >= 0))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [Poisson(), Huber(2.0), LogCosh()])
def test_a_network_trains_under_any_loss(loss):
    fit = jc.autodecoder(COUNTS, 1, key=0, hidden=(16,), loss=loss, steps=1000)
    assert fit.risk < 1.2 * jax.vmap(loss)(np.float32(RATES), COUNTS).sum(1).mean()


@pytest.mark.slow
def test_fit_trains_a_linear_decoder_on_counts():
    start = jc.Scheme(sets.NonnegativeBall(4, 10.0), Linear(COUNTS[:4] + 1))
    fit = jc.fit(start, COUNTS, key=0, loss="poisson")
    assert fit.risk < 1.5 * jc.nmf(COUNTS, 4, key=0, loss="poisson").risk


def test_huber_pca_recovers_a_corrupted_matrix():
    clean = normal(200, 3) @ normal(3, 40, seed=1)
    rows = clean + 30 * normal(200, 40, seed=2) * (RANDOM.random(clean.shape) < 0.05)
    fit = jc.pca(rows, 3, loss="huber")
    assert fit.converged
    assert_allclose(jc.decode(fit.scheme, jc.encode(fit.scheme, rows)), clean, atol=0.01)
    assert jc.pca(rows, 3, loss=Huber(0.3)).scheme.loss.delta == 0.3


@pytest.mark.parametrize("loss", [Poisson(), Huber(0.1), Squared([9.0])])
def test_a_certificate_holds_for_a_bounded_loss(loss):
    scheme = jc.Scheme(sets.Basis(1), Linear([[0.4]]), loss=loss)
    certificate = jc.certify(scheme, RANDOM.random((4000, 1)), domain=sets.Box(1))
    grid = np.linspace(0, 1, 1001, dtype=np.float32)[:, None]
    losses = jax.vmap(loss)(0.4 + 0 * grid, grid)
    assert losses.mean() < certificate.upper < 1.15 * losses.mean()
    assert losses.max() <= certificate.trivial < 1.001 * losses.max()


def test_a_certificate_needs_the_largest_loss():
    with pytest.raises(ValueError, match="`largest`, which LogCosh lacks"):
        jc.certify(LEVEL.replace(loss=LogCosh()), ROWS, domain=sets.Box(5, 0, 100))


@pytest.mark.parametrize(
    "job",
    [
        lambda scheme: jc.certify_training(scheme, ROWS, domain=sets.Box(5, 0, 100)),
        lambda scheme: jc.certify_encoding(scheme, ROWS),
        lambda scheme: jc.paper_bounds(scheme.replace(domain=sets.Box(5, 0, 100)), ROWS),
        lambda scheme: jc.rate_distortion.floors(scheme, ROWS, key=0),
        lambda scheme: jc.transport.nearest_law(scheme, ROWS),
        lambda scheme: jc.encode(scheme, ROWS, solver=jc.solvers.ADMM()),
        lambda scheme: jc.nmf(ROWS, 1, key=0, loss=scheme.loss),
    ],
)
def test_what_rests_on_squared_error_refuses_another_loss_by_name(job):
    with pytest.raises(ValueError, match="Huber"):
        job(LEVEL.replace(loss="huber"))


class Logistic(jc.losses.Loss):
    def __call__(self, output, row):
        return jax.nn.softplus(output) - row * output


@pytest.mark.slow
def test_a_loss_on_logits_is_accepted_and_trains():
    logits = 2 * normal(300, 2) @ normal(2, 40, seed=1)
    rows = np.float32(np.random.default_rng(0).random(logits.shape) < 1 / (1 + np.exp(-logits)))
    jc.extend.check_loss(Logistic(), rows)
    start = jc.Scheme(jc.sets.Ball(2), jc.decoders.Linear(normal(2, 40, seed=2)), loss=Logistic())
    planted = np.mean(np.sum(np.logaddexp(0, logits) - rows * logits, 1))
    assert jc.fit(start, rows, key=0).risk < 1.05 * planted
