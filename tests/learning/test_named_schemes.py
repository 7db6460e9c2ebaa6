"""One contract for all the classical schemes."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from tests.examples import assert_same_tree, normal

ITERATIVE = {
    "kmeans": functools.partial(jc.kmeans, k=3, key=0),
    "nmf": functools.partial(jc.nmf, k=3, key=0),
    "l1 dictionary": functools.partial(jc.dictionary, k=3, key=0, radius=4),
    "sparse dictionary": functools.partial(jc.dictionary, k=3, key=0, nonzeros=1),
    "archetypes": functools.partial(jc.archetypes, k=3, key=0),
    "product quantizer": functools.partial(jc.product_quantizer, blocks=2, k=3, key=0),
}
LEARNERS = ITERATIVE | {"pca": functools.partial(jc.pca, k=3)}
every_learner = pytest.mark.parametrize("learn", LEARNERS.values(), ids=LEARNERS)
every_iterative = pytest.mark.parametrize("learn", ITERATIVE.values(), ids=ITERATIVE)

CENTRES = np.float32([[4, 0, 1, 0, 2, 0], [0, 4, 2, 1, 0, 4], [1, 2, 4, 4, 4, 1]])
ROWS = CENTRES[np.arange(30) % 3] + 0.3 * np.abs(normal(30, 6))


def atoms(result):
    decoder = result.scheme.decoder
    return np.asarray(decoder.atoms if hasattr(decoder, "atoms") else decoder.weight)


@every_learner
@pytest.mark.slow_after_first
def test_an_ordinary_scheme_comes_back(learn, tmp_path):
    rows = ROWS.reshape(30, 2, 3).copy()
    result = learn(rows)
    assert_array_equal(rows, ROWS.reshape(30, 2, 3))
    assert result.converged
    assert result.risk == jc.risk(result.scheme, rows)
    assert result.risk < 0.5 * np.sum(np.var(ROWS, 0))
    assert_allclose(result.history[-1], result.risk, rtol=0.02)
    assert jc.decode(result.scheme, jc.encode(result.scheme, rows).codes).shape == rows.shape
    with pytest.raises(ValueError, match="training rows"):
        jc.certify(result.scheme, rows, domain=jc.sets.Box(6, 0, 6))
    jc.save(result.scheme, tmp_path / "scheme")
    assert (
        result.risk
        < jc.certify(jc.load(tmp_path / "scheme"), rows, domain=jc.sets.Box(6, 0, 6)).upper
    )
    assert_same_tree(jc.load(tmp_path / "scheme"), result.scheme)
    assert_same_tree(learn(rows).scheme, result.scheme)


@every_learner
def test_weights_act_as_repeated_rows(learn):
    counts, rows = np.arange(30) % 4, ROWS.copy()
    rows[0] = 1e6  # Its weight is 0.
    repeated = learn(np.repeat(rows, counts, 0))
    assert_allclose(learn(rows, weights=counts).risk, repeated.risk, rtol=0.01)


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("scale", [1e-10, 1e10])
def test_units_do_not_matter(name, scale):
    learn, options = LEARNERS[name], {"radius": 4 * scale} if name == "l1 dictionary" else {}
    assert_allclose(learn(ROWS * scale, **options).risk / scale**2, learn(ROWS).risk, rtol=0.01)


@pytest.mark.parametrize("name", ["kmeans", "pca", "archetypes", "product quantizer"])
def test_an_offset_does_not_matter(name):
    assert_allclose(LEARNERS[name](ROWS + 1e4).risk, LEARNERS[name](ROWS).risk, rtol=0.02)


@every_learner
@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.slow_after_first
def test_constant_rows(learn, value):
    result = learn(np.full((30, 6), value))
    assert result.converged and result.risk < 1e-8
    assert np.isfinite(atoms(result)).all()


@every_learner
@pytest.mark.slow_after_first
def test_float64(learn, x64):
    result = learn(ROWS.astype(float))
    assert result.risk.dtype == atoms(result).dtype == np.float64
    assert result.risk < 0.5 * np.sum(np.var(ROWS, 0))


@every_iterative
def test_starting_and_fixed_atoms(learn):
    init = np.float32([[0.5, 0, 0.1, 0, 0.3, 0], [0, 0.5, 0.2, 0, 0, 0.5]])
    for fixed in ([1], [False, True]):
        result = learn(ROWS, init=init, fixed=fixed)
        assert_array_equal(atoms(result)[1], init[1])
        assert not np.allclose(atoms(result)[0], init[0], atol=1e-3)
    free = learn(ROWS)
    assert learn(ROWS, init=atoms(free), max_steps=1).risk <= 1.01 * free.risk


@every_iterative
def test_stopping_early_still_reports_a_fresh_risk(learn):
    seen = []
    stopped = learn(ROWS, callback=lambda progress: seen.append(progress) or True)
    assert_same_tree(stopped.scheme.replace(prior=None), seen[0].scheme)
    for result in (stopped, learn(ROWS, max_steps=1)):
        assert len(result.history) == 1 and not result.converged
        assert result.risk == jc.risk(result.scheme, ROWS)


@every_learner
def test_bad_input(learn):
    spoiled = ROWS.copy()
    spoiled[7, 2] = np.nan
    for rows, options, message in [
        (spoiled, {}, "row 7 of data is not finite"),
        (ROWS[:0], {}, "no rows"),
        (ROWS, {"k": 0}, "k must be"),
        (ROWS, {"weights": -np.ones(30)}, "row 0"),
        (ROWS, {"tolerance": -1}, "tolerance"),
    ]:
        with pytest.raises(ValueError, match=message):
            learn(rows, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.nmf(ROWS - 1, 2, key=0, loss="poisson"), "row 0 of data has a negative entry"),
        (lambda: jc.nmf(ROWS, 2, key=0, init=-ROWS[:2]), "init has a negative entry"),
        (lambda: jc.pca(ROWS, 7), "k must be at most"),
        (lambda: jc.dictionary(ROWS, 2, key=0), "needs radius"),
        (lambda: jc.dictionary(ROWS, 2, key=0, nonzeros=3), "nonzeros must be at most"),
        (lambda: jc.dictionary(ROWS, 2, key=0, radius=1, init=ROWS[:1], fixed=[0]), "above 1"),
        (lambda: jc.kmeans(ROWS, 2, key=0, metric="l1"), "metric"),
        (lambda: jc.kmeans(ROWS * 0, 2, key=0, metric="cosine"), "row 0 of data is all zeros"),
        (lambda: jc.kmeans(ROWS, 2, key=0, init=ROWS[:3]), "at most k = 2"),
        (lambda: jc.kmeans(ROWS, 2, key=0, fixed=[0]), "fixed must be"),
        (lambda: jc.product_quantizer(ROWS, 7, 2, key=0), "blocks must be at most"),
    ],
)
def test_limits(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("mask", [None, normal(16, 6, seed=1) < 1], ids=["whole", "masked"])
def test_pca_reports_each_round_of_its_history(mask):
    seen = []
    result = jc.pca(normal(16, 6), 2, mask=mask, callback=seen.append)
    assert [now.step for now in seen] == list(range(1, len(result.history) + 1))
    assert_allclose([now.estimate for now in seen], result.history, rtol=1e-6)
    assert seen[-1].scheme.codebook.dim == 2


def test_sketched_kmeans_does_not_depend_on_the_units():
    rows = 3 * normal(20, 192)[np.arange(4100) % 20] + normal(4100, 192, seed=1)
    plain, huge = (jc.kmeans(unit * rows, 20, key=0) for unit in np.float32([1, 2.0**59]))
    assert_allclose(plain.risk, 192, rtol=0.01)
    assert_allclose(huge.risk, 2.0**118 * float(plain.risk), rtol=1e-4)
