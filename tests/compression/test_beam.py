"""The quantizer's decoder and solver, against enumeration."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import jaxcode as jc
from jaxcode.solvers import Beam
from tests.compression.schemes import by_hand, mixed, scheme_of, trellis
from tests.examples import normal

ROWS = normal(64, 6, seed=3)


def least_errors(scheme):
    members = np.array(list(itertools.product(*map(range, scheme.codebook.sizes))))
    return cdist(ROWS, jc.decode(scheme, indices=members), "sqeuclidean").min(1)


@pytest.mark.parametrize("shape", [(3, 2, 16), (2, 3, 16), (6, 4, 2), (2, 1, 256), (1, 2, 16)])
@pytest.mark.slow_after_first
def test_viterbi_finds_the_best_string(shape):
    scheme = scheme_of(0, [trellis(*shape, gains=[0.7])])
    found = jc.encode(scheme, ROWS)
    assert found.converged.all()
    assert_allclose(found.errors, least_errors(scheme), rtol=1e-4)


def test_a_beam_that_holds_everything_is_exact_and_a_narrow_one_says_that_it_may_not_be():
    scheme = scheme_of(3)
    greedy, some, wide = (jc.encode(scheme, ROWS, solver=Beam(width)) for width in (1, 4, 256))
    assert_allclose(wide.errors, least_errors(scheme), rtol=1e-4)
    assert wide.errors.mean() < some.errors.mean() < greedy.errors.mean()
    assert (np.asarray(greedy.status) == jc.Status.APPROXIMATE).all()


def test_all_the_parts_decode_as_the_manual_says():
    scheme = mixed()
    found = jc.encode(scheme, ROWS)
    wanted = [by_hand(scheme.decoder, own) for own in np.asarray(found.indices)]
    assert_allclose(jc.decode(scheme, found), wanted, atol=1e-5)
    assert_allclose(jc.decode(scheme, found.codes), wanted, atol=1e-5)


@pytest.mark.slow
def test_the_contracts_hold():
    jc.extend.check_set(mixed().codebook)
    jc.extend.check_solver(Beam(), mixed())


def test_a_mask_hides_entries_and_a_good_start_is_kept():
    scheme = scheme_of(2, [trellis(3, 2, gains=[0.5])])
    mask = np.arange(6) < 4
    found = jc.encode(scheme, np.where(mask, ROWS, np.nan), mask=mask)
    assert_array_equal(found.indices, jc.encode(scheme, np.where(mask, ROWS, 9), mask=mask).indices)
    blind = jc.decode(scheme, jc.encode(scheme, ROWS * mask))
    assert found.errors.mean() < 0.9 * np.sum(((blind - ROWS) ** 2)[:, :4], 1).mean()
    good = jc.encode(scheme, ROWS, solver=Beam(64))
    again = jc.encode(scheme, ROWS, solver=Beam(1), init=good.indices)
    assert np.all(again.errors <= 1.0001 * good.errors)


def test_the_risk_has_the_envelope_gradient():
    scheme = scheme_of(1, [trellis(3, 2)])
    slopes = jax.grad(jc.risk)(scheme, ROWS)
    misses = jc.decode(scheme, jc.encode(scheme, ROWS)) - ROWS
    assert_allclose(slopes.decoder.mean, 2 * misses.mean(0), atol=1e-5)


def test_bad_arguments():
    with pytest.raises(ValueError, match="width must be at most"):
        Beam(2000)
    with pytest.raises(ValueError, match="Beam needs a Quantizer"):
        jc.encode(scheme_of(1).replace(codebook=jc.sets.Grid([3])), ROWS, solver=Beam())
    with pytest.raises(ValueError, match="through an operator"):
        jc.encode(scheme_of(1), ROWS, operator=np.eye(6))
    with pytest.raises(ValueError, match="a power of 16 entries"):
        trellis(3, 2).replace(tables=normal(3, 200, 2))
