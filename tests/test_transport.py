"""Brackets against POT's exact solver, gradients, generative laws and transport certificates."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import jaxcode as jc
from jaxcode import sets
from jaxcode._core import device
from jaxcode.transport import nearest_law, smooth_law, wasserstein
from tests.examples import network, normal

N, M = 90, 70  # Each shape compiles anew, so most tests share this one, in three dimensions.


def exact(x, y, p=2, x_weights=None, y_weights=None):
    ot = pytest.importorskip("ot")
    x, y = (np.asarray(cloud, float).reshape(len(cloud), -1) for cloud in (x, y))
    a, b = (
        np.ones(len(c)) if w is None else np.asarray(w, float)
        for c, w in [(x, x_weights), (y, y_weights)]
    )
    costs = cdist(x, y) ** p
    unit = costs[np.ix_(a > 0, b > 0)].max() or 1
    return (unit * ot.emd2(a / a.sum(), b / b.sum(), costs / unit, numItermax=10**7)) ** (1 / p)


def problem(seed, dim):
    """Clouds of many kinds. Points with no mass stand in for smaller clouds."""
    random = np.random.default_rng(seed)
    centres = 20 * random.normal(size=(3, dim))
    draw = [
        lambda n: random.normal(size=(n, dim)) * random.uniform(0.5, 2, dim),
        lambda n: random.standard_t(1.5, (n, dim)),
        lambda n: random.integers(3, size=(n, dim)) * 1.0,
        lambda n: centres[random.integers(3, size=n)] + random.normal(size=(n, dim)),
    ][seed % 4]
    scale, offset = 10 ** random.uniform(-15, 15), random.choice([0, 1e3, 1e9])
    clouds, weights = [], []
    for n in (N, M):
        masses = np.exp(random.choice([0, 1, 4]) * random.normal(size=n))
        masses[random.integers(1, 2 * n) :] = 0
        clouds.append(scale * (draw(n) + offset + 1e6 * (masses == 0)[:, None]))
        weights.append(masses * 10 ** random.uniform(-20, 20))
    return clouds, dict(x_weights=weights[0], y_weights=weights[1])


@pytest.fixture
def no_float64():
    """A second search in float64 would hide a float32 margin that is too small."""
    with device.using_profile(dataclasses.replace(device.profile(), has_float64=False)):
        yield


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.slow_after_first
def test_the_exact_distance_is_in_every_bracket(p, dim, no_float64):
    for seed in range(40):
        clouds, weights = problem(seed, dim)
        truth = exact(*clouds, p, **weights)
        for settings in (dict(max_steps=1), dict(tolerance=0, max_steps=4), {}):
            found = jax.device_get(wasserstein(*clouds, p=p, **weights, **settings))
            assert found.lower <= truth <= found.upper, seed
            assert found.lower <= found.estimate <= found.upper
        assert found.converged and found.upper - found.lower <= 0.01 * found.upper, seed
        if dim == 1:
            assert_allclose(found.estimate, truth, rtol=1e-4)


@pytest.mark.slow
def test_clouds_of_several_tiles_in_float64_and_in_bounded_memory(x64):
    x, y = normal(1100, 12).astype(float), normal(1050, 12, seed=1).astype(float) ** 2
    found = wasserstein(x, y, tolerance=1e-3)
    assert found.lower <= exact(x, y) <= found.upper <= found.lower / (1 - 1e-3)
    cloud = jax.ShapeDtypeStruct((200_000, 12), "float32")
    program = jax.export.export(jax.jit(wasserstein), platforms=["cuda", "tpu"])(cloud, cloud)
    assert "200000x200000" not in program.mlir_module()


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.slow_after_first
def test_distances_and_not_costs(p):
    origin, point = np.zeros((N, 3)), np.tile([3.0, 4.0, 0.0], (M, 1))
    weights = dict(x_weights=np.ones(N), y_weights=np.ones(M))
    assert_allclose(jax.tree.leaves(wasserstein(origin, point, p=p, **weights))[:3], 5, 1e-4)
    for x in (normal(N, 3), origin):
        same = wasserstein(x, x[:M], p=p, **weights | dict(x_weights=np.arange(N) < M))
        assert same.lower == 0 == same.estimate and same.upper < 0.02 and same.converged


def test_distances_far_under_the_spread():
    for y, weights in [([1.0, 1001.0], [1, 1]), ([1.0, 1.0, 1001.0, 1001.0], None)]:
        assert_allclose(
            jax.tree.leaves(wasserstein([0.0, 1000.0], y, y_weights=weights))[:3], 1, 1e-6
        )
    x = normal(N, 3)
    found = wasserstein(x, x[:M] + 1e-3, x_weights=np.arange(N) < M)
    truth = exact(x[:M], x[:M] + 1e-3)  # Its square is a few eps of the spread.
    assert found.converged and 0.99 * truth < found.lower <= truth <= found.upper
    assert wasserstein(jnp.array([1e6]), np.array([1e6 + 0.03])).lower > 0.0299


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("columns", [slice(None), slice(1)], ids=["row", "entry"])
def test_a_far_point_that_the_clouds_share(p, columns):
    x, y = normal(N, 3), normal(M, 3, seed=1)
    weights = dict(x_weights=np.arange(N) < M, y_weights=np.ones(M))
    for far in (9999, 999_999):
        x[0, columns] = y[5, columns] = far
        # The far points can only go to each other, so their place does not matter.
        truth = exact(np.minimum(x, 99), np.minimum(y, 99), p, **weights)
        found = wasserstein(x, y, p=p, **weights)
        assert found.converged and found.lower <= truth <= found.upper
        assert found.estimate.dtype == np.float32
        assert_allclose(found.estimate, truth, rtol=0.01)


def test_a_traced_distance_is_not_called_0_beside_a_far_point():
    x, y = normal(12, 3), normal(12, 3, seed=1)
    traced = jax.jit(wasserstein)
    for far in (1e4, 1e5, 1e6):
        x[0] = y[0] = far
        found = traced(x, y)
        assert found.lower <= exact(x[1:], y[1:]) * (11 / 12) ** 0.5 <= found.upper
        assert found.estimate > 0 and not found.converged


def test_a_distance_too_small_for_float32_is_not_called_0():
    x, y = 1e-40 * normal(N, 3).astype(float), 1e-40 * normal(M, 3, seed=1).astype(float)
    found = wasserstein(x, y, x_weights=np.ones(N), y_weights=np.ones(M))
    assert float(found.lower) <= exact(x, y) <= float(found.upper) and not found.converged


def test_equal_lines_are_sorted():
    x, y = normal(1000) + 1e4, normal(1000, seed=1) + 1e4
    for other in (y, y[:300]):
        found, truth = wasserstein(x, other), exact(x, other)
        assert truth * (1 - 1e-3) < found.lower <= truth <= found.upper < truth * (1 + 1e-3)


@pytest.mark.parametrize(("p", "dim"), [(1, 3), (2, 3), (2, 1)])
@pytest.mark.slow_after_first
def test_batched_gradients_with_shared_points(p, dim):
    x, y = normal(12, dim), normal(12, dim, seed=1)
    x[0] = y[0] = 9

    def loss(x, weights):
        found = wasserstein(x, y, p=p, x_weights=weights, tolerance=1e-4)
        return found.estimate, found

    clouds, weights = np.stack([x, y, x * np.nan, x]), np.ones((4, 12), "f")
    weights[3, 5] = -1
    slopes, found = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(clouds, weights)
    assert_allclose(found.estimate[:2], [exact(x, y, p), 0], rtol=2e-4)
    assert np.isfinite(slopes[:2]).all()
    assert np.isnan(found.upper[2:]).all() and not found.converged[2:].any()
    move = normal(12, dim, seed=2).astype(float) * (np.arange(12) > 0)[:, None]
    wanted = (exact(x + 1e-6 * move, y, p) - exact(x, y, p)) / 1e-6
    assert_allclose(np.sum(slopes[0] * move), wanted, rtol=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(x=np.zeros((0, 3))), "x has no rows"),
        (dict(y=np.zeros((4, 2))), "those of y have shape"),
        (dict(y=np.full((4, 3), np.inf)), "row 0 of y"),
        (dict(x_weights=[1, -1]), "x_weights must be finite and not negative; row 1"),
        (dict(y_weights=[0, 0]), "y_weights are all zero"),
        (dict(p=3), "p must be 1 or 2"),
        (dict(tolerance=-1), "tolerance must be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        wasserstein(**dict(x=np.zeros((2, 3)), y=np.ones((2, 3))) | changes)


def test_ott_is_loaded_only_when_it_is_needed():
    check = "import sys, jaxcode.transport; sys.exit('ott' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def padded(rows, weights):
    """The same cloud with M points."""
    spare = M - len(rows)
    return np.pad(rows, ((0, spare), (0, 0))), np.pad(weights, (0, spare))


def test_pollards_identity_for_k_means():
    rows, weights = normal(N, 3), 1 + np.arange(N) % 3
    result = jc.kmeans(rows, 5, key=0, weights=weights)
    law = nearest_law(result.scheme, rows, weights=weights)
    y, masses = padded(law.rows, law.weights)
    found = wasserstein(rows, y, x_weights=weights, y_weights=masses, tolerance=1e-3)
    assert found.converged and found.lower**2 <= result.risk == law.risk <= found.upper**2
    drawn = smooth_law(result.scheme, rows, key=0, weights=weights).sample_codes(0, 4000)
    assert_allclose(np.mean(drawn, 0), law.weights, atol=0.03)


@pytest.mark.slow
def test_proposition_2_1_for_a_network():
    scheme, rows = network(), normal(64, 6)
    law = nearest_law(scheme, rows, solver=jc.solvers.default(scheme).replace(max_steps=0))
    assert (
        jc.risk(scheme, rows)
        < exact(rows, law.rows, 2, None, law.weights) ** 2
        <= law.risk * 1.00001
    )
    assert exact(rows, jc.decode(scheme, scheme.codebook.sample(0, 64))) ** 2 > law.risk


@pytest.mark.slow
def test_a_smooth_law_follows_the_codes_and_makes_new_rows():
    def draw(n, seed):
        side = np.random.default_rng(seed).random((n, 1)) < 0.25
        return (normal(n, 3, seed=seed) * [1, 0.3, 0.1] + 8 * side + 1000).astype("f")

    scheme = jc.Scheme(sets.Box(3, 0, 1008), jc.decoders.Linear(np.eye(3)))
    train, test = draw(1000, 0), np.minimum(draw(1000, 1), 1008)
    law = smooth_law(scheme, train, key=0, components=4)
    new = np.asarray(law.sample(1, 1000))
    assert scheme.codebook.contains(new).all() and cdist(new, train).min(1).mean() > 0.01
    assert_allclose(np.mean(new[:, 2] > 1004), np.mean(train[:, 2] > 1004), atol=0.04)
    assert exact(new[new[:, 2] < 1004], test[test[:, 2] < 1004]) < 0.3
    found = law.distance(test[:M], key=2)
    assert found.lower <= exact(law.sample(2, M), test[:M]) <= found.upper


@pytest.mark.parametrize("p", [1, 2])
def test_a_transport_certificate_covers_a_decoder_that_memorises(p):
    train, fresh = (
        np.random.default_rng(0).random((5, 1)),
        np.random.default_rng(1).random((4000, 1)),
    )
    bound, law = (
        jc.certify_transport(train, fresh, domain=sets.Box(1), p=p),
        np.linspace(0, 1, 2001),
    )
    chance = (np.log(20) / 8000) ** 0.5
    assert_allclose(bound.upper**p, exact(train, fresh, p) ** p + chance, rtol=1e-3)
    assert exact(train, law, p) < bound.upper and f"W{p}" in str(bound)
    scheme = jc.Scheme(sets.Basis(5), jc.decoders.Linear(train))
    certificate = bound.certify(scheme)
    assert certificate.empirical < 1e-12 < jc.risk(scheme, law[:, None]) < certificate.upper
    assert not certificate.vacuous
    train[0] /= 2
    with pytest.raises(ValueError, match="were changed"):
        bound.certify(scheme)
    with pytest.raises(ValueError, match="of fresh lies outside"):
        jc.certify_transport(train, 2 * fresh, domain=sets.Box(1))


def test_a_weight_that_float32_would_lose_still_counts():
    x, y, weights = np.array([[0.0, 0.0], [1e30, 0.0]]), np.array([[0.0, 1.0]]), [1, 1e-50]
    found = jc.transport.wasserstein(x, y, x_weights=weights)
    assert found.lower <= 1e5 <= found.upper
    traced = jax.jit(lambda x: jc.transport.wasserstein(x, y, x_weights=weights))(np.float32(x))
    assert traced.lower <= 1e5 <= traced.upper and not traced.converged


def test_nearby_numbers_of_points_compile_nothing(compilations):
    x, y = np.random.default_rng(0).random((2, 128, 3), "f")
    jc.transport.wasserstein(x, y)
    with compilations() as compiled:
        found = jc.transport.wasserstein(x[:65], y[:100])
    assert found.converged and not compiled
