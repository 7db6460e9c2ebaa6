"""`transport.sinkhorn`."""

import functools
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.spatial import distance

import jaxcode as jc
from benchmarks.gauntlet.transport import entropic_estimate
from jaxcode.transport import sinkhorn
from tests.examples import normal

X, Y = normal(40, 5), 1.5 * normal(30, 5, seed=1) + 0.3
A, B = (np.random.default_rng(0).uniform(0.5, 2, count) for count in (40, 30))


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.slow_after_first
def test_the_estimate_is_the_documented_divergence(p):
    pytest.importorskip("ot")
    found = sinkhorn(X, Y, p=p, epsilon=0.1, x_weights=A, y_weights=B)
    wanted = entropic_estimate(np.float64(X), np.float64(Y), (A / A.sum(), B / B.sum()), p, 0.1)
    assert found.converged
    assert_allclose(found.estimate, wanted, rtol=1e-4)


@pytest.mark.parametrize("p", [1, 2])
def test_the_default_is_near_the_distance(p):
    costs = distance.cdist(np.repeat(X, 3, 0), np.repeat(Y, 4, 0)) ** p
    exact = costs[optimize.linear_sum_assignment(costs)].mean() ** (1 / p)
    assert_allclose(sinkhorn(X, Y, p=p).estimate, exact, rtol=0.02)


@pytest.mark.parametrize("width", [2, 64])
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.slow_after_first
def test_a_shifted_copy_at_any_scale_and_offset(width, p):
    cloud = np.float64(normal(100, width))
    for length in (0, 0.1, 3):
        for scale, offset in [(1, 0), (1e-25, 0), (1e25, 0), (1, 1e8)]:
            x, y = (scale * own + offset for own in (cloud, cloud + length / width**0.5))
            assert_allclose(
                sinkhorn(x, y, p=p).estimate / scale, length, rtol=0.02, atol=2e-3 * (not length)
            )


def test_the_plan_has_the_marginals_and_can_be_applied():
    found = sinkhorn(X, Y, x_weights=A, y_weights=B)
    plan = np.asarray(found.plan)
    assert_allclose(plan.sum(1), A / A.sum(), rtol=1e-5)
    assert np.abs(plan.sum(0) - B / B.sum()).sum() < 2e-3
    assert_allclose(np.sum(plan * distance.cdist(X, Y) ** 2) ** 0.5, found.estimate, rtol=0.02)
    assert_allclose(found.apply(Y), plan @ Y, atol=1e-6)
    with pytest.raises(ValueError, match="values must have shape"):
        found.apply(X)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.slow_after_first
def test_gradients_match_differences_even_at_a_point_with_no_mass(p, x64):
    def loss(x, y, a, b):
        return sinkhorn(x, y, p=p, epsilon=0.3, x_weights=a, y_weights=b).estimate

    arguments = [np.float64(X), np.float64(Y), np.r_[0, A[1:]], B]
    slopes = jax.grad(loss, range(4))(*arguments)
    for place, slope in enumerate(slopes):
        move = np.abs(normal(*slope.shape, seed=place), dtype=float)
        moved = [
            own + 1e-6 * move if other == place else own for other, own in enumerate(arguments)
        ]
        assert_allclose(np.vdot(slope, move), (loss(*moved) - loss(*arguments)) / 1e-6, rtol=5e-3)


def test_identical_clouds_and_far_padding():
    value, slope = jax.value_and_grad(lambda x: sinkhorn(x, X, p=1).estimate)(X)
    assert value < 1e-4 and np.isfinite(slope).all()
    padded = sinkhorn(np.r_[X, np.full((1, 5), 1e30, "f")], Y, x_weights=np.r_[A, 0])
    assert_allclose(padded.estimate, sinkhorn(X, Y, x_weights=A).estimate, rtol=1e-4)
    assert not padded.plan[-1].any()


def test_vmap_keeps_bad_values_apart():
    clouds = np.stack([X, 2 * X, X])
    clouds[2, 3, 1] = np.nan
    found = jax.vmap(lambda x: sinkhorn(x, Y))(clouds)
    assert found.converged.tolist() == [True, True, False] and np.isnan(found.estimate[2])
    alone = sinkhorn(2 * X, Y)
    assert_allclose(found.estimate[1], alone.estimate, rtol=1e-4)
    assert_allclose(found.plan[1], alone.plan, atol=1e-4)


@pytest.mark.slow
def test_tiles_give_the_same_result_and_bound_the_memory():
    x, y = normal(200, 5), normal(150, 5, seed=1) ** 2
    with jc.working_memory(2**20):
        tiled = sinkhorn(x, y, epsilon=0.1).estimate
    assert_allclose(tiled, sinkhorn(x, y, epsilon=0.1).estimate, rtol=1e-5)
    cloud = jax.ShapeDtypeStruct((2, 40_000, 5), np.float32)
    slope = jax.jit(jax.vmap(jax.grad(lambda x, y: sinkhorn(x, y).estimate)))
    assert slope.lower(cloud, cloud).compile().memory_analysis().temp_size_in_bytes < 200e6


def test_too_few_iterations_are_not_called_converged():
    assert not sinkhorn(X, Y, epsilon=1e-7).converged


@pytest.mark.parametrize(
    ("options", "message"),
    [({"epsilon": 0}, "positive"), ({"epsilon": -1}, "negative"), ({"p": 3}, "1 or 2")],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        sinkhorn(X, Y, **options)


def exact_distance(x, y, p):
    costs = distance.cdist(x, y) ** p
    return costs[optimize.linear_sum_assignment(costs)].mean() ** (1 / p)


def awkward_clouds(kind, width):
    x, y = normal(120, width), normal(120, width, seed=1)
    if kind == "far clusters":
        x[:60, 0] += 3000
        y[:60, 0] += 3000
    elif kind == "a shared far row":
        x[0] = y[0] = 9999
    else:
        y = x + 2e-5 * y
    return x, y


@pytest.mark.parametrize("width", [2, 8])
@pytest.mark.parametrize("p", [2, 1])
@pytest.mark.slow_after_first
def test_the_default_follows_the_distance_and_not_the_spread(p, width):
    for kind in ("far clusters", "a shared far row", "near"):
        x, y = awkward_clouds(kind, width)
        found = sinkhorn(x, y, p=p)
        assert found.converged and found.estimate.dtype == found.plan.dtype == np.float32
        assert_allclose(found.estimate, exact_distance(x, y, p), rtol=0.1)
        assert np.abs(np.asarray(found.plan).sum(0) - 1 / 120).sum() < 0.02


def test_an_estimate_that_rounding_hides_under_jit_is_not_called_converged():
    found = jax.jit(sinkhorn)(*awkward_clouds("a shared far row", 8))
    assert not found.converged and found.estimate > 0


def test_near_clouds_have_the_gradient_of_their_distance():
    x, y = awkward_clouds("near", 8)
    slope = jax.grad(lambda x: sinkhorn(x, y).estimate)(x)
    assert_allclose(slope, (x - y) / 120 / exact_distance(x, y, 2), atol=2e-4)


@pytest.mark.parametrize("name", ["sinkhorn", "wasserstein"])
def test_returns_to_the_host_change_nothing(name, monkeypatch):
    """They are where Ctrl-C is heard."""
    module, function = sys.modules[f"jaxcode.transport._{name}"], getattr(jc.transport, name)
    function = functools.partial(function, tolerance=1e-4) if name == "wasserstein" else function
    whole = function(X, Y).estimate
    inner = {"sinkhorn": "_advance", "wasserstein": "_refine"}[name]
    monkeypatch.setattr(module, inner, spy := mock.Mock(wraps=getattr(module, inner)))
    monkeypatch.setattr(module, "PAIRS_PER_CALL", 1)
    assert function(X, Y).estimate == whole and spy.call_count > 1


def test_a_little_mass_that_must_go_far_counts():
    x = np.zeros((3000, 2), "f")
    x[1500:, 0] = 1
    y = np.r_[x[1:], x[-1:]]
    assert_allclose(sinkhorn(x, y).estimate, 3000**-0.5, rtol=0.05)
    near, weights = normal(40, 2), np.r_[np.ones(40), 1.6e-4]
    further = np.r_[near, np.float32([[10, 0]])]
    exact = jc.transport.wasserstein(near, further, y_weights=weights).estimate
    assert_allclose(sinkhorn(near, further, y_weights=weights).estimate, exact, rtol=0.1)
