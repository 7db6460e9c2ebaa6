"""The derivatives of codes, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxcode as jc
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
