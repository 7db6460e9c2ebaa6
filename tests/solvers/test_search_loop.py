"""The loop that runs every iterative method, and the size of the programs that it makes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcode as jc
from jaxcode._core import device, inner_programs
from jaxcode.solvers._iterate import Method, iterate, update_rows
from tests.examples import normal


class Collatz(Method):
    """Rows take very different numbers of steps."""

    def init(self, row):
        return row, jnp.int32(0)

    def step(self, row, state):
        value, steps = state
        return jnp.where(value % 2, 3 * value + 1, value // 2), steps + 1

    def done(self, state):
        return state[0] == 1


def collatz_steps(value):
    return 0 if value == 1 else 1 + collatz_steps(3 * value + 1 if value % 2 else value // 2)


@pytest.mark.parametrize("block", [1, 7, 64])
@pytest.mark.parametrize("profile", [device.CPU, device.GPU], ids=["cpu", "gpu"])
def test_each_wanted_row_takes_its_own_steps_and_no_more(block, profile):
    rows, wanted = jnp.arange(1, 41, dtype="int32"), normal(40) > -0.5
    with device.using_profile(profile):
        _, steps = iterate(Collatz(), rows, wanted, block)
        once = update_rows(jnp.add, rows, rows, wanted, block)
        _, none = iterate(Collatz(), rows, np.zeros(40, bool), block)
    assert np.array_equal(steps, wanted * np.array(list(map(collatz_steps, range(1, 41)))))
    assert np.array_equal(once, (1 + wanted) * rows) and not none.any()


def equations(jaxpr):
    return sum(1 + sum(map(equations, inner_programs(equation))) for equation in jaxpr.eqns)


def generator(layers, code):
    (first, first_bias), (last, last_bias) = layers
    return jax.nn.sigmoid(jax.nn.relu(code @ first + first_bias) @ last + last_bias)


def test_a_neural_search_is_a_small_program(cpu_profile):
    layers = [(normal(20, 400), normal(400)), (normal(400, 784), normal(784))]
    scheme = jc.Scheme(jc.sets.Ball(20), jc.decoders.from_function(generator, layers))
    assert equations(jax.make_jaxpr(jc.encode)(scheme, normal(256, 784))) <= 1500
