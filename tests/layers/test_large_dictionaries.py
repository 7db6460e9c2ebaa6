import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc

RANDOM = np.random.default_rng(0)
ATOMS = RANDOM.normal(size=(32, 24))
ATOMS /= np.linalg.norm(ATOMS, axis=1, keepdims=True)
USED = np.argsort(RANDOM.random((8000, 32)), 1)[:, :2]
ROWS = np.einsum("ns,nsd->nd", RANDOM.uniform(0.5, 1.5, USED.shape), ATOMS[USED])
ROWS = np.float32(ROWS + 0.01 * RANDOM.normal(size=ROWS.shape))


def learn(data, **options):
    return jc.dictionary(data, 32, key=0, nonzeros=2, nonnegative=True, **options)


def found(fit):
    """The share of the planted atoms that were learned."""
    return np.mean((ATOMS @ np.asarray(fit.scheme.decoder.weight).T).max(1) > 0.99)


@pytest.fixture
def small_memory(monkeypatch):
    """So 8,000 rows are a long stream."""
    monkeypatch.setattr("jaxcode._rows.source.BLOCK_NUMBERS", 256 * 64)
    monkeypatch.setattr("jaxcode._learning.models.large_dictionary.CACHE_NUMBERS", 48_000)


@pytest.mark.parametrize("steps", [300, None])
@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.slow_after_first
def test_planted_atoms_are_found(steps, gaps):
    mask = np.random.default_rng(1).random((3000, 24)) > 0.25 if gaps else None
    rows = np.where(mask, ROWS[:3000], np.nan) if gaps else ROWS[:3000]
    fit = learn(rows, mask=mask, steps=steps)
    assert found(fit) == 1
    assert_allclose(fit.risk, jc.risk(fit.scheme, rows, mask=mask), rtol=1e-4)


@pytest.mark.slow
def test_one_long_row_spoils_no_atom():
    rows = ROWS[:3000].copy()
    rows[0] = 1e4 * np.eye(24)[0]
    assert found(jc.dictionary(rows, 34, key=0, nonzeros=2, nonnegative=True, steps=300)) == 1


@pytest.mark.slow
def test_dead_atoms_are_replaced_and_fixed_ones_are_not():
    rows = np.pad(ROWS, [(0, 0), (0, 1)])
    useless = np.tile(np.eye(25)[-1], (34, 1))
    useless[:8] = np.pad(ATOMS[:8], [(0, 0), (0, 1)])
    fit = jc.dictionary(rows, 34, key=0, nonzeros=2, init=useless, fixed=[0, 33], steps=300)
    atoms = np.asarray(fit.scheme.decoder.weight)
    assert_array_equal(atoms[[0, 33]], np.float32(useless[[0, 33]]))
    assert np.abs(ATOMS @ atoms[:, :24].T).max(1).min() > 0.99


@pytest.mark.slow
def test_a_sorted_stream_is_read_once_and_not_forgotten(small_memory):
    rows = ROWS[np.argsort(USED.max(1))]
    fit = learn(iter(np.array_split(rows, 37)))
    assert found(fit) == 1
    # The risk is that of 1,000 of the rows. Some 16 that pursuit misses make a quarter of the mean.
    errors = np.sort(jc.encode(fit.scheme, rows).errors)
    assert 0.95 * errors[:-80].mean() < fit.risk < errors.mean() + 3 * errors.std() / 1000**0.5


@pytest.mark.slow
def test_a_stream_takes_weights_and_gaps(small_memory):
    weights = np.arange(8000) % 3
    rows = np.ma.masked_array(np.where(weights[:, None] > 0, ROWS, 1e30), False)
    rows[4000:][np.random.default_rng(1).random((4000, 24)) < 0.2] = np.ma.masked
    passes = []
    fit = learn(lambda: passes.append(1) or np.split(rows, 8), weights=weights, steps=300)
    assert found(fit) == 1 and passes == [1]
    with pytest.raises(ValueError, match="row 7000 of data"):
        learn(iter([ROWS[:7000], ROWS[:5] * np.nan]))


def test_a_short_iterator_is_an_array():
    fits = [learn(data, max_steps=2) for data in (iter(np.split(ROWS[:200], 4)), ROWS[:200])]
    assert_array_equal(*(fit.scheme.decoder.weight for fit in fits))


def test_steps_heed_units_the_cap_and_the_callback():
    one, large = (learn(scale * ROWS[:3000], steps=40) for scale in (1, 2.0**30))
    assert_allclose(large.risk, 2.0**60 * one.risk, rtol=1e-3)
    assert len(learn(ROWS[:3000], steps=300, max_steps=3).history) == 3
    stopped = learn(ROWS[:3000], steps=300, callback=lambda now: now.step == 2)
    assert len(stopped.history) == 2 and not stopped.converged
    with pytest.raises(ValueError, match="only with nonzeros"):
        jc.dictionary(ROWS, 3, key=0, radius=1, nonnegative=True)
