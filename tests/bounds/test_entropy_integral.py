"""The entropy integral's derivatives, and the checks on its covering number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcode import bounds
from jaxcode.bounds import paper


def integral(log_covering, diameter=2.0):
    return paper.entropy_integral(n=1e6, diameter=diameter, log_covering=log_covering)


def test_a_jump_that_moves_has_its_derivative_and_no_second_one():
    def area(width):
        return integral(lambda u: jnp.where(u < width, 9.0, 0.0))

    assert_allclose(jax.grad(area)(0.4), 3, rtol=2e-3)
    assert_allclose(jax.grad(lambda offset: area(offset - 100))(100.4), 3, rtol=2e-3)
    assert np.isnan(jax.jit(jax.grad(jax.grad(area)))(0.4))


def network(norm):
    sizes = {"code_norm": 1.0, "widths": [4, 16, 8], "lipschitz": 1.0, "l1": True}
    return functools.partial(bounds.network_covering, norms=jnp.stack([norm, 2.0]), **sizes)


JUMPING = {
    "Maurey": (lambda r: integral(lambda u: bounds.maurey_covering(u, dim=5, radius=r)), 0.5),
    "volume": (lambda r: integral(lambda u: bounds.volumetric_covering(u, dim=5, radius=r)), 0.5),
    "diameter": (lambda size: integral(lambda u: jnp.ceil(2 / u), size), 1.7),
    "logarithm": (lambda t: integral(lambda u: jnp.ceil(jnp.exp(t - 0.7) / u)), 0.0),
    "network": (lambda norm: integral(network(norm)), 3.0),
}


@pytest.mark.parametrize("name", JUMPING)
@pytest.mark.slow_after_first
def test_gradients_count_the_jumps(name):
    function, at = JUMPING[name]
    step = 0.1 * (at or 1)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(function)))(at + step * np.arange(-1, 2))
    assert_allclose(slopes[1], (values[2] - values[0]) / (2 * step), rtol=0.03)


def test_a_smooth_covering_number_has_second_derivatives():
    def scaled(factor):
        return integral(lambda u: factor * jnp.log1p(2 / u))

    # It grows as the factor's root.
    assert_allclose(jax.jit(jax.grad(jax.grad(scaled)))(2.0), -scaled(2.0) / 16, rtol=1e-3)


@pytest.mark.parametrize(
    "bound",
    [
        paper.chaining,
        bounds.uniform_gap,
        functools.partial(bounds.one_step, empirical=0.1),
    ],
)
def test_a_covering_number_that_is_negative_or_rises_is_refused(bound):
    sample = {"n": 1000, "delta": 0.05, "diameter": 2.0}
    for wrong in (jnp.log, lambda u: 100 * u, lambda u: jnp.log(0.1 / u), lambda u: u * jnp.nan):
        with pytest.raises(ValueError, match="must not rise"):
            bound(**sample, log_covering=wrong)
    assert np.isnan(jax.jit(lambda c: bound(**sample, log_covering=lambda u: c * u))(100.0))


def test_numbers_past_float32_round_outwards_or_are_refused():
    sample = {"n": 1000, "delta": 0.05}
    for empirical, worst in [(1e-40, 1e-39), (1e-39, 1e-37), (0, 1e-37), (0.7, 0.7)]:
        found = float(bounds.description_length(**sample, empirical=empirical, worst=worst))
        assert found >= max(empirical, 0.0029 * worst)
    with pytest.raises(ValueError, match="empirical is too large for float32"):
        bounds.description_length(**sample, empirical=1e39, worst=1e40)


def test_the_excess_risk_takes_a_gap_with_one_side():
    sample = {"n": 10_000, "diameter": 2.0, "log_covering": lambda u: 2 * jnp.log1p(2 / u)}
    wanted = bounds.uniform_gap(delta=0.025, **sample) + 4 * np.sqrt(np.log(40) / 20_000)
    assert wanted <= paper.excess_risk(bounds.uniform_gap, delta=0.05, **sample) <= 1.001 * wanted
    with pytest.raises(ValueError, match="a bound on the gap"):
        paper.excess_risk(bounds.one_step, delta=0.05, empirical=0.1, **sample)
