"""The kl bounds, the uniform bounds and planning."""

import functools
import math

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate

from jaxcode import bounds
from jaxcode.bounds import paper


def kl_inverse(p, c):
    with mp.workdps(40):
        p, low, high = mp.mpf(p), mp.mpf(p), mp.mpf(1)
        for _ in range(100 * (p < 1)):
            q = (low + high) / 2
            far = (p and p * mp.log(p / q)) + (1 - p) * mp.log((1 - p) / (1 - q)) > c
            low, high = (low, q) if far else (q, high)
        return float(low)


@pytest.mark.parametrize(("double", "rtol"), [(False, 1e-4), (True, 1e-12)])
def test_the_kl_inverse_is_just_above_the_true_one(double, rtol):
    random = np.random.default_rng(0)
    p = (
        np.append([0, 0, 1, 0.5, 1 - 2**-20], 10 ** random.uniform(-9, 0, 60))
        .astype("f")
        .astype(float)
    )
    c = (
        np.append([0.1, 50, 0.1, 0, 1e-9], 10 ** random.uniform(-12, 1, 60))
        .astype("f")
        .astype(float)
    )
    wanted = np.vectorize(kl_inverse)(p, c)
    with jax.enable_x64(double):
        found = np.asarray(bounds.kl_inverse(p, c))
    assert (found >= wanted).all()
    assert_allclose(found, wanted, rtol=rtol)


def test_kl_bounds_on_a_risk(x64):
    sample = dict(n=60_000, delta=0.05, worst=196.0)

    def described(point):
        return bounds.description_length(**sample, empirical=point[0], bits=point[1])

    value, slopes = jax.jit(jax.value_and_grad(described))(np.array([21.0, 700.0]))
    assert_allclose(value, 196 * kl_inverse(21 / 196, math.log(20 * 2**700) / 60_000))
    nudged = [described(np.array(point)) for point in ([21 + 1e-5, 700], [21, 700 + 1e-5])]
    assert_allclose(slopes, (np.array(nudged) - value) / 1e-5, rtol=1e-3)
    least = 196 * kl_inverse(
        35 / 196, math.log(20 * 64 * 65 * math.comb(60_000, 64)) / (60_000 - 64)
    )
    assert least <= bounds.sample_compression(**sample, empirical=35.0, size=64) < 1.002 * least
    assert bounds.sample_compression(**sample, empirical=0.0, size=60_000) == 196
    assert jnp.isnan(jax.jit(described)(np.array([-1.0, 0.0])))
    with pytest.raises(ValueError, match="bits must be"):
        described([1.0, -1.0])


@pytest.mark.parametrize("l1", [False, True])
@pytest.mark.slow_after_first
def test_uniform_bounds_are_never_above_the_papers(l1):
    @jax.jit
    @jax.vmap
    def both(n, diameter, norms):
        own = dict(code_norm=1.0, widths=[3, 40, 10], norms=norms, lipschitz=1.0)
        covering = functools.partial(bounds.network_covering, **own, l1=l1)
        ours = bounds.uniform_gap(n=n, delta=0.025, diameter=diameter, log_covering=covering)
        theorem = paper.wide_net if l1 else paper.deep_net
        sample = dict(n=n, delta=0.05, diameter=diameter)
        others = [theorem(**sample, **own), paper.chaining(**sample, log_covering=covering)]
        return ours, jnp.minimum(*others)

    random = np.random.default_rng(0)
    draws = (
        10 ** random.uniform(*ends, size)
        for ends, size in [((0, 12), 60), ((-2, 2), 60), ((-3, 2), (60, 2))]
    )
    ours, theirs = both(*draws)
    assert (ours <= theirs).all() and np.median(theirs / ours) > 1.5


def test_chains_beat_the_integral_and_one_step_follows_its_formula(x64):
    n, diameter, p = 1e6, 2.0, 6
    own = dict(n=n, delta=0.05, diameter=diameter, log_covering=lambda u: p * jnp.log1p(2 / u))
    chance = diameter**2 * math.sqrt(math.log(20) / (2 * n))
    integral = integrate.quad(lambda u: math.sqrt(p * math.log1p(2 / u)), 0, 1)[0]
    assert chance < bounds.uniform_gap(**own) <= 8 * diameter * (2 / n) ** 0.5 * integral + chance
    # A class of two members, a diameter apart, gets Hoeffding's inequality for two.
    pair = bounds.uniform_gap(**own | dict(log_covering=lambda u: math.log(2) + 0 * u))
    assert_allclose(pair, diameter**2 * math.sqrt(math.log(40) / (2 * n)), 1e-9)

    def at(eps):
        c = (p * math.log1p(2 / eps) + math.log(64 * 20)) / n
        return (eps + diameter * kl_inverse(min(1, (0.1 + eps) ** 2 / 4), c) ** 0.5) ** 2

    assert_allclose(
        bounds.one_step(**own, empirical=0.01), min(at(2 * 2 ** (-j / 2)) for j in range(64)), 1e-9
    )


def test_the_dimension_free_gaps_cover_the_worst_member():
    # Rows are uniform on 2 d signed axes, where the worst subspace takes the commonest ones.
    random, n, d, k = np.random.default_rng(0), 400, 40, 10
    counts = np.sort(random.multinomial(n, np.full(d, 1 / d), 300), 1)
    gaps, own = counts[:, -k:].sum(1) / n - k / d, dict(n=n, delta=0.05, radius=1.0, k=k)
    bound = float(bounds.subspace_gap(**own))
    assert gaps.max() < bound < 3 * gaps.mean()
    chance = math.sqrt(math.log(20) / (2 * n))
    assert_allclose(
        bounds.subspace_gap(**own, offset=1.0), (k**0.5 + 2) / n**0.5 + 4 * chance, 1e-4
    )
    assert_allclose(bounds.kmeans_gap(**own), 5 * k / n**0.5 + 4 * chance, 1e-4)


def test_planning_finds_the_least_number_of_rows(x64):
    own = dict(delta=0.05, diameter=28.0, code_norm=1.0, widths=[16, 784], norms=3.0, lipschitz=1.0)
    n = bounds.rows_needed(paper.wide_net, 10.0, **own)
    assert paper.wide_net(n=n, **own) <= 10 < paper.wide_net(n=n - 1, **own)
    held_out = dict(delta=0.05, empirical=20.0, worst=784.0)
    assert bounds.rows_needed(bounds.description_length, 784.0, **held_out) == 1
    with pytest.raises(ValueError, match="no n reaches 19"):
        bounds.rows_needed(bounds.description_length, 19.0, **held_out)
