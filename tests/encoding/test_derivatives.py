"""The derivatives of codes, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxcode as jc
from benchmarks.gauntlet.optima import best_codes
from jaxcode import sets
from jaxcode.decoders import Linear
from tests.examples import CONVEX, SETS, least_squares, network, normal


@pytest.mark.parametrize("name", CONVEX)
@pytest.mark.slow_after_first
def test_inside_and_on_the_boundary_of_every_convex_set(name, x64):
    codebook, weight = CONVEX[name], normal(3, 6).astype(float)
    inside = np.mean(np.asarray(codebook.sample(0, 20), float), 0) @ weight
    rows = inside + normal(8, 6, seed=1) * np.geomspace(0.01, 10, 8)[:, None]
    moves = normal(3, 6, seed=2).astype(float), normal(8, 6, seed=3).astype(float)

    solver = jc.solvers.ADMM(tolerance=1e-10)

    @jax.jit
    def derivative(weight, rows):
        def codes(weight, rows):
            return jc.encode(jc.Scheme(codebook, Linear(weight)), rows, solver=solver).codes

        return jax.jvp(codes, (weight, rows), moves)[1]

    def by_scipy(step):
        moved = zip([weight + step * moves[0]] * 8, rows + step * moves[1], strict=True)
        return np.array([least_squares(codebook, *pair)[1] for pair in moved])

    assert_allclose(derivative(weight, rows), (by_scipy(1e-3) - by_scipy(-1e-3)) / 2e-3, atol=1e-3)


@pytest.mark.slow
def test_a_network_on_its_ball_in_reverse_mode(x64):
    scheme = jax.tree.map(lambda leaf: np.asarray(leaf, float), network())
    near = jc.decode(scheme, 0.5 * np.asarray(scheme.codebook.sample(0, 2), float))
    rows = np.vstack(
        [near + 0.05 * normal(2, 6), 3 * normal(2, 6, seed=1), np.full((1, 6), np.nan)]
    )
    solver, pull = jc.solvers.QuasiNewton(tolerance=0), normal(5, 3, seed=2)

    @jax.jit
    @jax.value_and_grad
    def layer(point):
        codes = jc.encode(scheme.replace(decoder=point[0]), point[1], solver=solver).codes
        return jnp.nansum(pull * codes)

    point = scheme.decoder, rows
    move = jax.tree.map(lambda leaf: np.cos(np.arange(leaf.size)).reshape(leaf.shape), point)
    ahead, behind = (
        layer(jax.tree.map(lambda x, v, s=s: x + s * v, point, move))[0] for s in (1e-4, -1e-4)
    )
    slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, layer(point)[1], move)))
    assert_allclose(slope, (ahead - behind) / 2e-4, rtol=2e-3)


@pytest.mark.slow
def test_clipped_codes_finite_codebooks_and_twin_atoms():
    def slopes(codebook, weight, rows):
        scheme = jc.Scheme(codebook, Linear(weight))
        return jax.jit(jax.grad(lambda z: jc.encode(scheme, z).codes[:, 0].sum()))(
            np.array(rows, "f")
        )

    assert_allclose(slopes(sets.Box(1), [[1.0]], [[0.5], [5.0]]), [[1], [0]], atol=1e-5)
    assert not slopes(SETS["finite"], normal(3, 1), [[0.5], [5.0]]).any()
    assert_allclose(slopes(sets.Ball(2), np.diag([1e-3, 1]), [[3e-4, 0.3]]), [[1000, 0]], rtol=1e-4)
    # Of all the moves of two equal atoms that fit, the shortest is taken.
    shortest = optimize.lsq_linear([[1.0, 1.0]], [1.0]).x[0]
    assert_allclose(slopes(sets.Ball(2), [[1.0], [1.0]], [[0.5]]), [[shortest]], rtol=1e-4)


def central_difference(function, at, step):
    return (function(at + step) - function(at - step)) / (2 * step)


EXACT = jc.solvers.Newton(tolerance=1e-14)
SCHEMES = {
    "ball": lambda t, linear: jc.Scheme(sets.Ball(3, t), linear),
    "box": lambda t, linear: jc.Scheme(sets.Box(3, -t, t**2), linear),
    "l1": lambda t, linear: jc.Scheme(sets.L1Ball(3, t), linear),
    "sphere": lambda t, linear: jc.Scheme(sets.Sphere(3, t), linear),
    "domain": lambda t, linear: jc.Scheme(sets.Sphere(3), linear, sets.Ball(6, 2 * t)),
    "loss": lambda t, linear: jc.Scheme(sets.Ball(3), linear, loss=jc.losses.Huber(t)),
    "prior": lambda t, linear: jc.Scheme(sets.Ball(3), linear, prior=jc.Prior(t)),
}


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.slow_after_first
def test_two_orders_in_every_leaf(name, x64):
    weight, rows = np.float64(normal(3, 6)), np.float64(normal(6, 6, seed=1))

    def summary(t):
        scheme = SCHEMES[name](t, Linear(weight + t * weight[::-1] / 4))
        found = jc.encode(scheme, rows * (1 + t), solver=EXACT, prior=name == "prior")
        return jnp.stack([found.errors.sum(), (found.codes * np.arange(3)[None]).sum()])

    @jax.jit
    def orders(t):
        (value, first), (_, second) = jax.jvp(
            lambda t: jax.jvp(summary, (t,), (1.0,)), (t,), (1.0,)
        )
        return jnp.stack([value, first, second])

    differences = central_difference(orders, 0.5, 1e-3)
    assert_allclose(orders(0.5)[1:], differences[:2], rtol=2e-3, atol=1e-3)


def test_the_hessian_of_the_risk_is_that_of_a_distance_to_a_plane():
    basis = np.linalg.qr(normal(8, 2))[0]
    scheme = jc.Scheme(sets.Ball(2, 100.0), Linear(normal(2, 2, seed=1) @ basis.T))
    hessian = jax.jit(jax.hessian(lambda row: jc.risk(scheme, row[None])))(normal(8))
    assert_allclose(hessian, 2 * (np.eye(8) - basis @ basis.T), atol=1e-4)


def test_a_finite_codebooks_points_have_a_gradient():
    def risk(points):
        return jc.risk(jc.Scheme(sets.Finite(points), Linear([[1.0]])), [[1.0], [5.0]])

    assert_allclose(jax.grad(risk)(jnp.array([[0.0], [3.0]])), [[-1], [-2]])


@pytest.mark.slow
def test_overcomplete_codes_are_differentiated_on_their_true_face():
    atoms, rows, head = normal(32, 8), normal(16, 8, seed=1), normal(16, 32, seed=2)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    scheme = jc.Scheme(sets.L1Ball(32, 2.0), Linear(atoms))
    found = jax.jit(jax.grad(lambda rows: (jc.encode(scheme, rows).codes * head).sum()))(rows)

    def read(rows):
        return (best_codes(scheme.codebook, np.float64(atoms), rows) * head).sum(1)

    rows = np.float64(rows)
    true = np.stack(
        [(read(rows + step) - read(rows - step)) / 2e-5 for step in 1e-5 * np.eye(8)], 1
    )
    assert np.linalg.norm(found - true) < 0.01 * np.linalg.norm(true)


@pytest.mark.slow
def test_a_faulty_row_alone_in_its_batch_adds_no_gradient():
    def total(weight, rows):
        scheme = jc.Scheme(sets.Ball(2), Linear(weight))
        return jnp.nansum(jax.vmap(lambda row: jc.encode(scheme, row[None]).codes)(rows))

    found = jax.jit(jax.grad(total))(jnp.eye(2), jnp.array([[np.nan, 0], [0.1, 0.2]]))
    assert_allclose(found, [[-0.1, -0.1], [-0.2, -0.2]], rtol=1e-3)


@pytest.mark.slow
def test_a_bound_that_binds_with_a_tiny_slope():
    def summary(high):
        found = jc.encode(jc.Scheme(sets.Box(2, 0, high), Linear(np.diag([1, 1e-6]))), [[2.0, 2.0]])
        return jnp.stack([found.errors[0], found.codes[0, 1]])

    found = jax.jit(jax.jacfwd(summary))(jnp.array([1, 1e6]))
    assert_allclose(found, [[-2, -2e-6], [0, 1]], rtol=1e-3)
