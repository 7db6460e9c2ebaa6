"""A finite codebook's codes are indices through encoding, decoding and training."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode import sets
from jaxcode._learning.gradient.trainer import Trainer
from jaxcode.decoders import MLP, Blockwise, Linear
from tests.examples import normal

WEIGHT, ROWS = normal(4, 6), normal(40, 6, seed=1)
PAIRS = sets.Product(sets.Basis(2), sets.Basis(2))
SCHEMES = {
    "centres": jc.Scheme(sets.Basis(4), Linear(WEIGHT), row_shape=(2, 3)),
    "blocks": jc.Scheme(PAIRS, Blockwise(WEIGHT[:2], 2)),
    "network": jc.Scheme(sets.Finite(normal(5, 4)), MLP([4, 8, 6], key=0), sets.Box(6)),
}


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_indices_decode_as_their_codes_do(scheme):
    found = jc.encode(scheme, ROWS)
    wanted = jc.decode(scheme, found.codes)
    traced = jax.jit(lambda indices: jc.decode(scheme, indices=indices))
    small = np.asarray(found.indices, np.uint8)
    for rows in jc.decode(scheme, found), jc.decode(scheme, indices=small), traced(found.indices):
        assert_allclose(rows, wanted, atol=1e-6, strict=True)
    assert_allclose(jc.decode(scheme, indices=small[3]), wanted[3], atol=1e-6, strict=True)


def test_a_million_members_decode_with_no_one_hot_codes():
    centres = np.arange(2**20, dtype=np.float32)[:, None]
    indices = np.random.default_rng(0).permutation(2**20)  # As one-hot codes, 4 TB.
    rows = jc.decode(jc.Scheme(sets.Basis(2**20), Linear(centres)), indices=indices)
    assert_array_equal(rows, centres[indices])


def test_indices_keep_the_schemes_float64(x64):
    centres = np.array([[1 + 1e-12], [2.0]])
    assert_array_equal(
        jc.decode(jc.Scheme(sets.Basis(2), Linear(centres)), indices=[0, 1]), centres
    )


def test_bad_indices_are_refused_or_give_nan():
    scheme = SCHEMES["centres"]
    for indices in [4], [-1], [2**32]:
        with pytest.raises(ValueError, match="from 0 to under"):
            jc.decode(scheme, indices=indices)
    with pytest.raises(ValueError, match="must be integers"):
        jc.decode(scheme, indices=[1.0])
    with pytest.raises(ValueError, match="last axis of 2"):
        jc.decode(SCHEMES["blocks"], indices=[0, 1, 1])
    with pytest.raises(ValueError, match="pass indices as indices="):
        jc.decode(scheme, [0, 1, 1])
    with pytest.raises(ValueError, match="either codes or indices"):
        jc.decode(scheme)
    rows = jax.jit(lambda x: jc.decode(scheme, indices=x))(np.array([-1, 3, 4]))
    assert np.isnan(rows).all((1, 2)).tolist() == [True, False, True]


def test_no_indices_give_no_rows():
    assert jc.decode(SCHEMES["centres"], indices=[]).shape == (0, 2, 3)


def test_integer_codes_are_still_codes():
    assert_allclose(jc.decode(SCHEMES["centres"], [1, 0, 0, 1]).ravel(), WEIGHT[0] + WEIGHT[3])


def test_a_search_starts_from_indices():
    scheme, solver = jc.Scheme(PAIRS, Linear(WEIGHT)), jc.solvers.BlockByBlock(max_steps=0)
    indices = np.random.default_rng(0).integers(0, 2, (40, 2))
    for init in indices, PAIRS.members(indices):
        assert_array_equal(jc.encode(scheme, ROWS, solver=solver, init=init).indices, indices)


@pytest.mark.slow
def test_gradient_training_keeps_an_index_per_row(monkeypatch):
    kept, finish = [], Trainer.finish

    def watched(self, candidate, *rest):
        kept.append(candidate.codes)
        return finish(self, candidate, *rest)

    monkeypatch.setattr(Trainer, "finish", watched)
    scheme = jc.Scheme(sets.Basis(4), MLP([4, 8, 6], key=0))
    assert jc.fit(scheme, ROWS, key=0, steps=60).risk < jc.risk(scheme, ROWS)
    assert (kept[0].dtype, kept[0].shape) == (np.int32, (40, 1))
