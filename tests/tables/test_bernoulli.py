"""The logistic loss, whose outputs are logits and no rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.linear_model import LogisticRegression

import jaxcode as jc
from jaxcode.sklearn import SchemeTransformer

RANDOM = np.random.default_rng(0)
ATOMS = 2 * RANDOM.normal(size=(2, 40))
CHANCES = special.expit(RANDOM.normal(size=(400, 2)) @ ATOMS)
ROWS = RANDOM.random(CHANCES.shape) < CHANCES
SEEN = RANDOM.random(ROWS.shape) < 0.7
TRUE = jc.Scheme(
    jc.sets.Ball(2, 50.0), jc.decoders.Linear(ATOMS), loss="bernoulli", prior=jc.Prior(0.5)
)


def test_it_is_the_kl_divergence_and_keeps_its_contract():
    logits, rows = np.meshgrid([-30, -1, 0, 2, 30.0], [0, 0.3, 1])
    pairs = (rows, special.expit(logits)), (1 - rows, special.expit(-logits))
    wanted = sum(special.rel_entr(*pair) for pair in pairs)
    assert_allclose(jc.losses.Bernoulli()(logits, rows), wanted, rtol=1e-5, atol=1e-7)
    jc.extend.check_loss(jc.losses.Bernoulli())
    with pytest.raises(ValueError, match=r"row 1 of data has an entry outside \[0, 1\]"):
        jc.encode(TRUE, np.arange(1.0, 3)[:, None] * np.ones(40))


def test_a_gap_gets_the_chance_that_logistic_regression_gives():
    filled = jc.impute(TRUE, ROWS[:5], mask=SEEN[:5])
    for row, seen, ours in zip(ROWS, SEEN, filled, strict=False):
        peer = LogisticRegression(fit_intercept=False, tol=1e-8).fit(ATOMS.T[seen], row[seen])
        assert_allclose(ours, np.where(seen, row, peer.predict_proba(ATOMS.T)[:, 1]), atol=5e-3)


@pytest.mark.slow
def test_a_network_learns_the_chances_and_its_domain_leaves_the_logits_alone(tmp_path):
    options = {"hidden": (16,), "steps": 600, "loss": "bernoulli", "domain": jc.sets.Box(40)}
    jc.save(jc.autodecoder(ROWS[:300], 2, key=0, **options).scheme, tmp_path / "scheme")
    scheme = jc.load(tmp_path / "scheme")
    assert jc.decode(scheme, scheme.starts).min() < -3
    learned, least = (
        np.mean((jc.impute(own, ROWS, mask=SEEN) - CHANCES)[300:][~SEEN[300:]] ** 2)
        for own in (scheme, TRUE)
    )
    assert learned < 2 * least < CHANCES.var() / 3
    found = jc.certify(scheme, ROWS[300:])
    assert found.empirical < found.upper < found.baseline < 40 * np.log(2)


@pytest.mark.slow
def test_an_estimator_turns_codes_back_into_chances():
    options = {"loss": "bernoulli", "hidden": (16,), "steps": 20}
    model = SchemeTransformer("autodecoder", 2, options=options, random_state=0).fit(ROWS[:300])
    codes = np.float32([[0.5, -0.5]])
    wanted = special.expit(jc.decode(model.scheme_, codes))
    assert_allclose(model.inverse_transform(codes), wanted, rtol=1e-4)
