"""One contract for all sets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist

from jaxcode import sets
from tests.examples import CONVEX, SETS, grid, least_squares, normal

every_set = pytest.mark.parametrize("codebook", SETS.values(), ids=SETS)
convex_sets = pytest.mark.parametrize("codebook", CONVEX.values(), ids=CONVEX)


def test_the_contract_covers_every_set():
    assert {type(member).__name__ for member in SETS.values()} == set(sets.__all__) - {"Set"}


@every_set
@pytest.mark.slow_after_first
def test_geometry_agrees_with_a_grid(codebook):
    members, x = grid(codebook), 2 * normal(40, 3)
    distances = cdist(x, members)
    assert np.all(np.linalg.norm(codebook.project(x) - x, axis=1) <= distances.min(1) + 1e-5)
    for claimed, found in [
        (codebook.farthest(x), distances.max(1)),
        (codebook.support(x), (x @ members.T).max(1)),
        (codebook.max_norm, np.linalg.norm(members, axis=1).max()),
        (codebook.diameter, pdist(grid(codebook, 11)).max()),
    ]:
        assert np.all(claimed >= found - 1e-5)
        assert_allclose(claimed, found, atol=0.02)
    assert codebook.convex == (codebook in CONVEX.values())


@convex_sets
def test_projection_agrees_with_scipy(codebook):
    x = 2 * normal(12, 3)
    wanted = [least_squares(codebook, np.eye(3), row)[1] for row in x]
    assert_allclose(codebook.project(x), wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("codebook", "oracle"),
    [
        (sets.Simplex(300), optax.projections.projection_simplex),
        (sets.L1Ball(300, 2.5), lambda x: optax.projections.projection_l1_ball(x, 2.5)),
        (sets.Ball(300, 2.5), lambda x: optax.projections.projection_l2_ball(x, 2.5)),
    ],
)
def test_wide_projections_agree_with_optax(codebook, oracle):
    x = normal(30, 300) * np.logspace(-4, 1, 30, dtype=np.float32)[:, None]
    assert_allclose(codebook.project(x), jax.vmap(oracle)(x), atol=3e-6)
    assert codebook.contains(codebook.project(x)).all()


@every_set
@pytest.mark.slow_after_first
def test_projection_is_feasible_at_any_scale_or_offset(codebook):
    x = np.clip(normal(20, 3), -2, 2)
    scaled = [x * scale for scale in (0, 1e-38, 1e-20, 1, 1e20, 1.5e38)]
    shifted = [x + offset for offset in (1e3, -1e5, 1e7, 1e30)]
    projected = jax.jit(codebook.project)(np.concatenate(scaled + shifted))
    assert codebook.contains(projected).all()
    assert_allclose(codebook.project(projected), projected, atol=1e-6)


@every_set
@pytest.mark.slow_after_first
def test_membership_and_samples(codebook):
    sample = codebook.sample(0, 500)
    assert sample.shape == (500, 3)
    assert codebook.contains(sample).all()
    assert len(np.unique(sample, axis=0)) > 2
    far = 10 + normal(5, 3)
    beyond = codebook.project(far) + 1e-4 * (far - codebook.project(far))
    assert not codebook.contains(beyond).any()
    assert not codebook.contains([[np.nan, 0, 0], [np.inf, 0, 0]]).any()


@every_set
@pytest.mark.slow_after_first
def test_methods_act_on_the_last_axis_under_jit_and_vmap(codebook):
    x = normal(2, 5, 3)

    def everything(codebook, x):
        return codebook.project(x), codebook.contains(x), codebook.support(x), codebook.farthest(x)

    mapped = jax.jit(jax.vmap(jax.vmap(everything, (None, 0)), (None, 0)))(codebook, x)
    for direct, other in zip(jax.jit(everything)(codebook, x), mapped, strict=True):
        assert_allclose(direct, other, atol=1e-6)
    with pytest.raises(ValueError, match="last axis of 3"):
        codebook.project(np.zeros(4))


@every_set
@pytest.mark.slow_after_first
def test_covering_bound_is_above_a_packing(codebook):
    """Members more than 2 eps apart each need their own ball."""
    members, radii = grid(codebook, 21), np.array([0.1, 0.3, 1.0, 10.0])
    for eps, bound in zip(radii, codebook.log_covering(radii), strict=True):
        left, count = members, 0
        while len(left):
            left, count = left[np.linalg.norm(left - left[0], axis=1) > 2 * eps], count + 1
        assert np.log(count) <= bound <= 3 * np.log(1 + 10 / eps)
    assert codebook.log_covering(10.0) == 0


def test_bounds_are_not_rounded_down():
    assert sets.Basis(2).log_covering(np.float32(2**0.5)) >= np.log(2)
    assert sets.Sphere(2, 1e-25).farthest([0, 0]) >= 1e-25
    assert sets.Box(1, 1e8, 1e8 + 3).log_covering(0.1) >= np.log(15)


def test_covering_an_interval_is_exact():
    assert_allclose(sets.Box(1).log_covering([0.051, 0.3, 0.51]), np.log([10, 2, 1]), atol=1e-5)


@convex_sets
def test_derivative_agrees_with_finite_differences(codebook, x64):
    x, v = np.concatenate([2 * normal(10, 3), 0.2 * normal(5, 3)]).astype(float), np.ones((15, 3))
    v[:, 0] = -2
    difference = (codebook.project(x + 1e-6 * v) - codebook.project(x - 1e-6 * v)) / 2e-6
    assert_allclose(jax.jvp(codebook.project, (x,), (v,))[1], difference, atol=1e-6)


@pytest.mark.parametrize("kind", [sets.Ball, sets.L1Ball, sets.NonnegativeBall, sets.Sphere])
def test_extreme_radii(kind):
    x = 3 * np.abs(normal(8, 4)) + 1
    for radius in (1e-25, 1e25):
        assert_allclose(kind(4, radius).project(x * radius) / radius, kind(4).project(x), atol=1e-6)
    assert_allclose(kind(4, 0).project(np.vstack([x, 0 * x])), 0)


def test_the_origin():
    for codebook in (sets.Ball(3), sets.L1Ball(3)):
        assert_allclose(jax.jacrev(codebook.project)(jnp.zeros(3)), np.eye(3))
    assert_allclose(np.linalg.norm(sets.Sphere(3).project(np.zeros(3))), 1)


def test_samples_are_uniform():
    """Half the volume of a three-dimensional ball lies within 2^(-1/3) of its centre."""
    for codebook, order in [(sets.Ball(3), 2), (sets.L1Ball(3), 1), (sets.NonnegativeBall(3), 2)]:
        sizes = np.linalg.norm(codebook.sample(1, 4000), order, axis=1)
        assert_allclose(np.median(sizes), 0.5 ** (1 / 3), atol=0.015)


@pytest.mark.slow
def test_nearest_point_survives_cancellation():
    points = np.concatenate([normal(30, 4), 20000 + normal(30, 4, seed=1), [[1e9] * 4]])
    points = points.astype(np.float32)
    x = np.concatenate([normal(100, 4, seed=2), 20000 + normal(100, 4, seed=3)])
    assert_allclose(sets.Finite(points).project(x), points[cdist(x, points).argmin(1)], rtol=0)
    assert sets.Finite([[-1.0], [1.0]]).project([1e20]) == 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sets.Ball(0), "dim must be"),
        (lambda: sets.Ball(2.5), "dim must be"),
        (lambda: sets.Ball(2, -1), "radius must be"),
        (lambda: sets.Ball(2).replace(radius=np.inf), "radius must be"),
        (lambda: sets.Ball(2).replace(size=3), "has the fields"),
        (lambda: sets.Box(2, 1, 0), "low must not be above"),
        (lambda: sets.Box(2, [0, 0, 0]), "one number or 2"),
        (lambda: sets.Box(2, high=np.inf), "high must be finite"),
        (lambda: sets.SparseBall(2, 3), "at most dim"),
        (lambda: sets.Finite(np.zeros((0, 2))), "shape"),
        (lambda: sets.Finite([[np.nan]]), "finite"),
        (lambda: sets.Product(), "one or more sets"),
        (lambda: sets.Ball(2).log_covering(0), "positive"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_sets_are_frozen():
    points = normal(4, 2)
    codebook = sets.Finite(points)
    points[:] = 0
    assert_allclose(codebook.points, normal(4, 2))
    with pytest.raises(AttributeError):
        codebook.points = points


@pytest.mark.parametrize("codebook", [sets.L1Ball(2048), sets.Simplex(2048)])
@pytest.mark.slow_after_first
def test_a_member_with_many_tiny_entries_is_contained(codebook):
    random = np.random.default_rng(0)
    points = random.uniform(size=(64, 2048)) * np.logspace(-9, -6, 64)[:, None]
    points[:, :4] = random.uniform(size=(64, 4))
    points = np.float32(points / points.sum(1, keepdims=True) * (1 + 3e-7))
    assert codebook.contains(points).all()
    assert not codebook.contains(np.float32(1.001 * points)).any()
