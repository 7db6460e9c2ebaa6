"""Rate-distortion functions against closed forms and convex programs, and floors under the risk."""

import itertools
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.special import entr

import jaxcode as jc
from jaxcode import sets
from jaxcode.rate_distortion import blahut_arimoto, distortion_rate, floors
from jaxcode.rate_distortion._semidefinite import _stratified, centres_floor
from tests.examples import normal

HAMMING = 1 - np.eye(2)


def curve(law, table, betas, **settings):
    points = jax.vmap(lambda beta: blahut_arimoto(law, table, beta, **settings))(np.asarray(betas))
    return jax.device_get(points)


def binary_entropy(p):
    return entr(p) + entr(1 - p)


@pytest.mark.parametrize("p", [0.25, 0.5, 0.01])
def test_a_bernoulli_source(p):
    betas = np.array([1e-6, 1e4, 1e30, *np.geomspace(0.01, 20, 200)])
    points = curve([1 - p, p], HAMMING, betas)
    distortion = np.minimum(p, np.exp(-np.logaddexp(0, betas)))
    assert points.converged.all()
    assert_allclose(points.rate, binary_entropy(p) - binary_entropy(distortion), atol=1e-4)
    assert_allclose(points.distortion, distortion, atol=1e-4)


def test_a_gaussian_source_on_a_grid():
    grid = np.linspace(-5.5, 5.5, 57)
    betas = np.array([0.1, 0.7, 1, 2, 5, 8])
    points = curve(np.exp(-(grid**2) / 2), (grid[:, None] - grid) ** 2, betas)
    assert points.converged.all()
    assert_allclose(points.distortion, np.minimum(1, 0.5 / betas), rtol=1e-3)
    assert_allclose(points.rate, -np.log(points.distortion) / 2, atol=1e-4)


def test_erasures_cost_one_and_mistakes_are_forbidden():
    point = blahut_arimoto([1, 1], [[0, np.inf, 1], [np.inf, 0, 1]], 2.0)
    assert point.converged
    assert_allclose([point.rate, point.distortion], [math.log(2), 0], atol=1e-4)


def test_the_gap_holds_at_every_step():
    law, table = np.array([0.5, 0.0, 0.2, 0.2999, 1e-4]), 100 + np.abs(normal(5, 4))
    for beta in (0.0, 3.0, 10.0):
        kernel = np.exp(-beta * (table.astype(float) - 100))
        least = optimize.minimize(
            lambda x, kernel=kernel: -law @ np.log(kernel @ x**2 / (x @ x)), np.ones(4), tol=1e-12
        ).fun
        for steps in (0, 1, 5, 1000):
            point = jax.device_get(blahut_arimoto(3 * law, table, beta, max_steps=steps))
            value = point.rate + beta * (float(point.distortion) - 100)
            assert value - point.gap <= least + 1e-9 <= value + 1e-5 * beta + 1e-7
        assert point.converged
    assert np.isnan(curve(law, table, [-1.0]).rate).all()


@pytest.mark.parametrize("rate", [0.05, 0.3, 0.6])
def test_two_points_need_reproductions_between_them(rate):
    # The best channel is symmetric, and sends each point to the mean of where it may have been.
    flip = optimize.brentq(lambda e: math.log(2) - binary_entropy(e) - rate, 1e-9, 0.5)
    found = distortion_rate(1e6 + np.array([[-3.0, 4.0], [3.0, -4.0]]), rate, key=0, tolerance=0.01)
    assert found.lower <= 100 * flip * (1 - flip) <= found.upper <= found.lower / 0.99


@pytest.mark.parametrize("scale", [1e20, 1e-25, 1e-200])
def test_a_distortion_outside_the_working_type_has_not_converged(scale):
    found = distortion_rate([[-scale], [scale]], 0.0, key=0)
    assert float(found.lower) <= scale**2 < float(found.upper) and not found.converged


def test_the_ends_of_the_curve():
    rows = np.repeat([[-1.0, 0.0], [1.0, 0.0]], 5, 0)
    assert distortion_rate(rows, 0.7, key=0).upper == 0
    found = distortion_rate(rows, 0, key=0, weights=[3] * 5 + [1] * 5)
    assert found.converged and 0.7499 < found.lower <= 0.75 <= found.upper < 0.7501
    assert distortion_rate(np.ones((3, 2)), 0, key=0).upper == 0
    with pytest.raises(ValueError, match="rate must be"):
        distortion_rate(rows, -1, key=0)


@pytest.mark.parametrize("bits", [1, 4])
def test_brackets_in_the_plane_are_narrow_and_under_k_means(bits):
    random = np.random.default_rng(0)
    centres = 20 * random.normal(size=(5, 2))
    for rows in (
        normal(300, 2),
        random.standard_t(2, (300, 2)),
        centres.repeat(60, 0) + normal(300, 2),
    ):
        found = distortion_rate(rows, bits * math.log(2), key=0)
        assert found.converged and 0.95 * found.upper <= found.lower
        assert found.lower <= jc.kmeans(rows, 2**bits, key=0).risk


def test_brackets_in_more_dimensions():
    plane, axes = normal(300, 2), np.linalg.qr(normal(8, 8))[0]
    flat, lifted = (distortion_rate(rows, 1.0, key=0) for rows in (plane, plane @ axes[:2]))
    assert lifted.converged and lifted.lower <= flat.upper and flat.lower <= lifted.upper
    # The corners of a cube are independent pairs of points, whose rates add.
    corners = (np.arange(256)[:, None] >> np.arange(8)) % 2 * 2.0 - 1
    flip = optimize.brentq(lambda e: 8 * (math.log(2) - binary_entropy(e)) - 2, 1e-9, 0.5)
    found = distortion_rate(corners, 2.0, key=0)
    assert 0.5 * found.upper < found.lower <= 32 * flip * (1 - flip) <= found.upper


def test_floors_under_k_means():
    rows = normal(300, 2) * [2, 1]
    result = jc.kmeans(rows, 2, key=0)
    listed = floors(result.scheme, rows, key=0, entropy=math.log(4 * math.pi * math.e))
    assert [floor[1:4] for floor in listed] == [
        ("rate-distortion", "all", "sample"),
        ("Shannon", "all", "law"),
        ("semidefinite", "all", "sample"),
        ("PCA tail", "all", "sample"),
        ("PCA tail", "affine", "sample"),
    ]
    assert listed.risk == result.risk and 0.7 * result.risk < listed[0].value < result.risk
    tail = np.linalg.eigvalsh(np.cov(rows.T, bias=True))[0]
    assert_allclose([floor.value for floor in listed[1::2]], [2, tail], rtol=1e-5)
    assert listed[4].value == listed[3].value < listed[0].value < listed[2].value < result.risk
    assert "unprojected affine decoders" in str(listed)


@pytest.mark.parametrize("seed", range(6))
def test_the_semidefinite_floor_is_under_the_best_of_all_partitions(seed):
    random = np.random.default_rng(seed)
    k = 1 + seed % 3
    rows = random.normal(size=(8, 3)) * 10.0 ** random.integers(-20, 20)
    shares = random.dirichlet(np.full(8, 2.0))
    members = np.eye(k)[list(itertools.product(range(k), repeat=8))] * shares[:, None]
    masses, sums = members.sum(1), np.einsum("pnk,nd->pkd", members, rows)
    explained = np.sum(np.sum(sums**2, 2) / np.where(masses > 0, masses, 1), 1)
    best = shares @ np.sum(rows**2, 1) - explained.max()
    assert (
        0.85 * best
        < centres_floor(rows, shares, np.eye(rows.shape[1]), k, random, 0.0, 200)
        <= best
    )


def test_the_semidefinite_floor_proves_clear_clusters_optimal_in_blocks():
    centres = 10 * np.eye(3, 20)
    rows = normal(600, 20) + centres[np.arange(600) % 3]
    scheme = jc.Scheme(sets.Basis(3), jc.decoders.Linear(centres))
    listed = floors(scheme, rows, key=0, max_steps=40)
    assert listed[1].method == "semidefinite" and 0.97 * listed.risk < listed[1].value < listed.risk
    axes, random = np.eye(rows.shape[1]), np.random.default_rng(0)
    assert centres_floor(rows[:3], np.full(3, 1 / 3), axes, 3, random, 0.05, 9) is None


@pytest.mark.slow
def test_floors_name_the_class_that_they_hold_for():
    rows, decoder = normal(300, 2), jc.decoders.Linear([[1.0, 0.0]])
    scheme = jc.Scheme(sets.Box(1, -0.5, 0.5), decoder)
    lipschitz, shannon, affine = floors(scheme, rows, key=0, entropy=math.log(2 * math.pi * math.e))
    assert (lipschitz.decoders, shannon.concerns, affine.decoders) == ("Lipschitz", "law", "affine")
    assert 0.5 < lipschitz.value < jc.risk(scheme, rows) and 1 <= lipschitz.lipschitz < 1.001
    assert 0.8 < shannon.value < 1.42
    # Clipping bends the line, and nothing is known of the slope of the user's own function.
    clipped = floors(scheme.replace(domain=sets.Box(2)), rows, key=0, lipschitz=1e6)
    assert [(floor.decoders, floor.value) for floor in clipped] == [("Lipschitz", 0)]
    own = jc.decoders.from_function(lambda _, h: h.repeat(2))
    assert floors(scheme.replace(decoder=own), rows, key=0) == ()


def test_blocks_share_out_every_row_and_every_cluster():
    random = np.random.default_rng(0)
    labels = random.permutation(np.arange(403) % 4)
    scores = 100.0 * np.eye(4)[labels] * [1, 2, 4, 8] + random.normal(size=(403, 4))
    blocks = _stratified(scores, 10, random)
    assert sorted(np.concatenate(blocks)) == list(range(403))
    assert all(np.bincount(labels[block], minlength=4).min() >= 8 for block in blocks)
