"""The default radius binds for no new row, and costs searches and certificates nothing."""

import functools

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxcode as jc
from jaxcode._code_radius import best_code_ratio, narrowed

ROWS = np.float32(jc.datasets.digits().reshape(-1, 64)[:300])


@functools.cache
def learned(name):
    options = {"pca": {}, "nmf": {"key": 0}, "dictionary": {"key": 0, "nonzeros": 5}}[name]
    return getattr(jc, name)(ROWS, 5, **options).scheme


def least_errors(name, rows):
    weight, bias = (np.asarray(part, float) for part in learned(name).decoder.affine_form())
    solve = optimize.nnls if name == "nmf" else np.linalg.lstsq
    codes = np.array([solve(weight.T, row)[0] for row in rows - bias])
    return np.sum((rows - bias - codes @ weight) ** 2, 1)


@pytest.mark.parametrize("name", ["pca", "nmf", "dictionary"])
@pytest.mark.slow_after_first
def test_far_rows_get_their_free_codes(name):
    rows = 1e5 * ROWS[:20]
    found = jc.encode(learned(name), rows)
    assert np.all(found.status == jc.Status.CONVERGED)
    assert_allclose(found.errors, least_errors(name, rows), rtol=1e-3)


@pytest.mark.parametrize("name", ["pca", "nmf"])
@pytest.mark.slow_after_first
def test_the_duality_gap_closes(name):
    rows = ROWS[:20] * np.float32(np.geomspace(1e-3, 1e5, 20))[:, None]
    bracket, least = jc.certify_encoding(learned(name), rows), least_errors(name, rows)
    assert bracket.converged.all()
    assert np.all((bracket.lower <= least) & (least <= bracket.upper))


@pytest.mark.parametrize("shape", [(3, 8), (8, 3), (12, 12)])
@pytest.mark.parametrize("offset", [0, 1, 3])
def test_no_code_is_longer_than_the_ratio_allows(shape, offset):
    random = np.random.default_rng(0)
    weight = np.float32((random.normal(size=shape) + offset) * random.lognormal(size=(shape[0], 1)))
    ratio = best_code_ratio(
        jc.Scheme(jc.sets.NonnegativeBall(shape[0]), jc.decoders.Linear(weight))
    )
    codes = np.vstack([np.eye(shape[0]), random.random((1000, shape[0])) ** 8])
    assert np.all(np.linalg.norm(codes, axis=1) <= ratio * np.linalg.norm(codes @ weight, axis=1))
    assert np.isfinite(ratio) or offset < 3


def test_only_a_radius_that_is_far_too_wide_is_cut():
    scheme = jc.Scheme(jc.sets.Ball(2, 50), jc.decoders.Linear([[2.0, 0.0], [0.0, 0.5]]))
    assert narrowed(scheme, 3) is scheme
    assert narrowed(scheme, 1.5).codebook.radius == 4


@pytest.mark.slow
def test_a_training_certificate_takes_its_radius_from_the_domain():
    scheme, domain = learned("nmf"), jc.sets.Box(64)
    narrow = scheme.replace(codebook=jc.sets.NonnegativeBall(5, 32))
    ours, theirs = (jc.paper_bounds(one, ROWS, domain=domain) for one in (scheme, narrow))
    assert ours["chaining"].gap <= theirs["chaining"].gap
    certificate = jc.certify_training(scheme, np.tile(ROWS, (4, 1)), domain=domain)
    assert certificate.method != "trivial" and certificate.scheme.codebook.radius <= 32


@pytest.mark.slow
def test_descents_begin_at_the_size_of_the_rows():
    scheme = learned("nmf")
    plain = jc.risk(scheme, ROWS)
    for start in (scheme, jc.fit(scheme, ROWS, key=0, steps=1).scheme):
        assert jc.risk(start.replace(domain=jc.sets.Box(64)), ROWS) <= plain
    refit = jc.fit(scheme, ROWS, key=0, optimizer=optax.adam(1e-3), steps=100)
    assert refit.risk <= plain and refit.scheme.codebook.radius == scheme.codebook.radius


def test_an_atom_that_a_mask_leaves_tiny_is_still_used():
    atoms = jc.decoders.Linear(np.float32([[1, 0, 0], [0, 3e-7, 1]]))
    row = np.float32([[1, 1, 0]])
    found = jc.encode(jc.Scheme(jc.sets.NonnegativeBall(2, 1e7), atoms), row, mask=row)
    assert found.errors[0] < 1e-9
