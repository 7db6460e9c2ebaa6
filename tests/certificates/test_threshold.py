"""`error_threshold` covers tied rows in any batch shape, and stays tight."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import sets
from jaxcode.decoders import Linear
from tests.examples import network, normal

ATOMS, BIAS = normal(3, 48), normal(1, 48, seed=1)[0]
SCHEMES = {
    "subspace": jc.Scheme(sets.Ball(3, 20.0), Linear(ATOMS, BIAS)),
    "offset": jc.Scheme(sets.Ball(3, 20.0), Linear(ATOMS, 1000 + BIAS)),
    "cone": jc.Scheme(sets.NonnegativeBall(3, 20.0), Linear(ATOMS)),
    "centres": jc.Scheme(sets.Basis(3), Linear(ATOMS)),
    "network": network(),
}


def rows_near(scheme, count, noise):
    rows = np.asarray(jc.decode(scheme, 0.2 * scheme.codebook.sample(0, count)))
    return rows + noise * normal(*rows.shape, seed=2)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.slow
def test_a_tied_row_is_covered_in_any_batch_shape(name):
    scheme, alone = SCHEMES[name], jax.jit(lambda row: jc.encode(SCHEMES[name], row[None]).errors)
    for row in np.vstack([rows_near(scheme, 8, 0.3), rows_near(scheme, 8, 0)]):
        threshold = jc.error_threshold(scheme, np.tile(row, (200, 1)))
        assert alone(row) <= threshold >= jc.encode(scheme, row[None]).errors


@pytest.mark.parametrize("name", SCHEMES)
def test_the_threshold_is_the_order_statistic_but_for_a_little(name):
    scheme = SCHEMES[name]
    rows = rows_near(scheme, 199, 0.3)
    errors = np.sort(jc.encode(scheme, rows).errors)
    assert errors[179] <= jc.error_threshold(scheme, rows, coverage=0.9) < 1.002 * errors[179]


def test_a_float64_row_is_covered_as_given_and_as_cast():
    scheme = jc.Scheme(sets.Basis(1), Linear([[1e4]]))
    for value in 1e4 + 1 + np.random.default_rng(0).random(8):
        threshold = jc.error_threshold(scheme, np.full((200, 1), value))
        errors = (np.array([value, np.float32(value)]) - 1e4) ** 2
        assert errors.max() <= threshold * (1 + 1e-7) < 1.005 * errors.max()


def test_a_loose_solver_may_stop_anywhere_within_its_tolerance():
    scheme = SCHEMES["cone"]
    rows, loose = rows_near(scheme, 199, 0.3), jc.solvers.ADMM(tolerance=0.1)
    ratio = jc.error_threshold(scheme, rows, solver=loose) / jc.error_threshold(scheme, rows)
    assert 1.09 < ratio < 1.25


def test_batches_masks_and_operators():
    scheme = SCHEMES["subspace"]
    rows, seen = rows_near(scheme, 199, 0.3), normal(199, 48, seed=3) > 0
    rows_with_gaps = np.where(seen, rows, np.nan)
    errors = np.sort(jc.encode(scheme, rows, mask=seen).errors)
    for data in (rows_with_gaps, iter(np.split(rows_with_gaps, [0, 7]))):
        assert_allclose(jc.error_threshold(scheme, data, mask=seen), errors[197], rtol=1e-4)
    for wrong in (seen[1:], np.vstack([seen, seen])):
        with pytest.raises(ValueError, match="an entry for each row"):
            jc.error_threshold(scheme, iter([rows]), mask=wrong)
    assert_allclose(
        jc.error_threshold(scheme, rows[:, :9], operator=np.eye(48, 9)),
        jc.error_threshold(scheme, rows, mask=np.arange(48) < 9),
        rtol=1e-4,
    )
