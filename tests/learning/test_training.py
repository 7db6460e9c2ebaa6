"""The pure training step, and checkpoints of its state."""

import functools

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxcode as jc
from jaxcode import sets, training
from tests.examples import assert_same_tree

ROWS = np.sin(np.random.default_rng(0).uniform(0, 3, (50, 1)) + np.arange(6)).astype("f")
SETTINGS = dict(steps=400, batch_size=16)


def scheme(key):
    return jc.Scheme(sets.Ball(1), jc.decoders.MLP([1, 16, 6], key=key, activation="tanh"))


def run(state, steps):
    for _ in range(steps):
        state, _ = training.step(state, ROWS[state.batch], state.batch)
    return state


@pytest.mark.slow
def test_several_schemes_train_at_once():
    def train(key, rows):
        def step(state, _):
            return training.step(state, rows[state.batch], state.batch)

        return lax.scan(step, training.init(scheme(key), rows, key=key, **SETTINGS), length=400)

    states, errors = jax.jit(jax.vmap(train, (0, None)))(
        jax.random.split(jax.random.key(0), 3), ROWS
    )
    assert (errors[:, -1] < 0.01 * ROWS.var(0).sum()).all() and len(
        set(errors[:, -1].tolist())
    ) == 3
    second = jax.tree.map(lambda leaf: leaf[1], states.scheme)
    assert jc.risk(second, ROWS) < 0.01 * ROWS.var(0).sum()


@pytest.mark.filterwarnings("ignore:jax.sharding.SingleDeviceSharding")  # orbax still uses it.
@pytest.mark.slow
def test_a_checkpoint_resumes_to_the_result_of_an_unbroken_run(tmp_path):
    begin = functools.partial(
        training.init, scheme(0), ROWS, optimizer=optax.adam(0.02), **SETTINGS
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", run(begin(key=0), 30))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", begin(key=1))
    state = run(begin(key=0), 70)
    assert_same_tree(run(restored, 40), state)

    # A pass holds every row, and a step moves its own rows' codes alone.
    assert {int(i) for steps in range(2, 6) for i in run(state, steps).batch} == set(range(50))
    which = np.arange(16)
    first, _ = training.step(state, ROWS[which], which)
    second, _ = training.step(first, ROWS[which + 16], which + 16)
    assert_array_equal(np.any(second.codes != first.codes, 1), np.arange(50) // 16 == 1)
    with pytest.raises(ValueError, match="from 0 to 49"):
        training.step(state, ROWS[which], which + 40)
    with pytest.raises(ValueError, match="16 row numbers"):
        training.step(state, ROWS[which], which[:3])
