"""One contract for all solvers, on problems whose optimum an outside oracle knows."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.spatial.distance import cdist

import jaxcode as jc
from jaxcode import sets, solvers
from jaxcode.decoders import from_function
from tests.examples import CONVEX, NONCONVEX, affine, grid, least_squares, network, normal

SEARCHES = [solvers.QuasiNewton(), solvers.ProjectedGradient(), solvers.Newton()]
every_search = pytest.mark.parametrize("solver", SEARCHES, ids=lambda s: type(s).__name__)


def skewed(k, d, condition):
    """Atoms whose weak and strong directions do not follow the axes."""
    left, _, right = np.linalg.svd(normal(k, d), full_matrices=False)
    return (left * np.geomspace(1, condition, k) @ right).astype(np.float32)


@every_search
@pytest.mark.parametrize("codebook", CONVEX.values(), ids=CONVEX)
@pytest.mark.slow
def test_optimum_on_every_convex_set(solver, codebook):
    weight = skewed(3, 6, 20)
    rows = 1.5 * normal(64, 3, seed=1) @ weight + 0.3 * normal(64, 6, seed=2)
    scheme = jc.Scheme(codebook, from_function(affine, weight))
    encoding = jc.encode(scheme, rows, solver=solver, init=np.zeros((64, 3)))
    best = [least_squares(codebook, weight, row)[0] for row in rows]
    assert_allclose(encoding.errors, best, rtol=2e-3)
    assert encoding.converged.all()
    assert codebook.contains(encoding.codes).all()


@pytest.mark.parametrize("codebook", [sets.Box(20), sets.Simplex(20), sets.NonnegativeBall(20, 2)])
@every_search
@pytest.mark.slow
def test_many_active_constraints(codebook, solver):
    weight = skewed(20, 30, 30)
    rows = 0.5 * normal(16, 20, seed=1) @ weight + normal(16, 30, seed=2)
    encoding = jc.encode(jc.Scheme(codebook, from_function(affine, weight)), rows, solver=solver)
    best = [least_squares(codebook, weight, row)[0] for row in rows]
    assert_allclose(encoding.errors, best, rtol=2e-3)
    assert encoding.converged.all()


@pytest.mark.parametrize("solver", [None, solvers.ProjectedGradient()], ids=["default", "gradient"])
@pytest.mark.parametrize("codebook", NONCONVEX.values(), ids=NONCONVEX)
@pytest.mark.slow
def test_nonconvex_sets_against_a_grid(solver, codebook):
    scheme, rows = network().replace(codebook=codebook), 0.5 * normal(16, 6)
    encoding = jc.encode(scheme, rows, solver=solver)
    best = cdist(rows, jc.decode(scheme, grid(codebook)), "sqeuclidean").min(1)
    assert np.all(encoding.errors <= best * 1.01 + 1e-6)
    assert codebook.contains(encoding.codes).all()
    residuals = rows - jc.decode(scheme, encoding.codes)
    assert_allclose(encoding.errors, np.sum(residuals**2, 1), rtol=1e-5)


@every_search
@pytest.mark.slow_after_first
def test_network_against_a_grid(solver):
    scheme, rows = network(), 0.5 * normal(64, 6)
    best = cdist(rows, jc.decode(scheme, grid(scheme.codebook)), "sqeuclidean").min(1)
    assert np.all(jc.encode(scheme, rows, solver=solver).errors <= best * 1.002)


def wave(params, code):
    return jnp.concatenate([jnp.sin(9 * code), code])


@every_search
@pytest.mark.slow
def test_restarts_escape_a_local_minimum(solver):
    scheme = jc.Scheme(sets.Box(1, 0, 3), from_function(wave), starts=[[0.1], [1.0], [2.9]])
    rows, init = jc.decode(scheme, np.linspace(2.0, 2.9, 5)[:, None]), np.full((5, 1), 0.1)
    stuck = jc.encode(scheme, rows, solver=solver.replace(max_steps=1), init=init)
    assert stuck.errors.min() > 0.01
    freed = jc.encode(scheme, rows, solver=solver.replace(restarts=31), init=init)
    assert freed.errors.max() < 1e-6


@every_search
@pytest.mark.slow_after_first
def test_small_cases(solver):
    scheme = jc.Scheme(sets.Box(1), from_function(affine, np.ones((1, 1))))

    def solve(scheme, row, start, solver=solver):
        return jc.encode(scheme, [[row]], solver=solver, init=[[start]])

    boundary = solve(scheme, 5.0, 0.2)
    assert (boundary.codes, boundary.errors, boundary.converged) == (1, 16, True)
    assert boundary.steps <= (4 if isinstance(solver, solvers.Newton) else 3)  # It searches twice.
    exact = solve(scheme, 0.25, 0.25)
    assert (exact.errors, exact.converged, exact.steps) == (0, True, 0)
    constant = solve(scheme.replace(decoder=from_function(affine, np.zeros((1, 1)))), 2.0, 0.5)
    assert (constant.errors, constant.status, constant.steps) == (4, jc.Status.FLAT, 0)
    capped = solve(scheme, 0.75, 0.25, solver.replace(max_steps=0))
    assert (capped.codes, capped.status, capped.steps) == (0.25, jc.Status.MAX_STEPS, 0)
    broken = solve(scheme, 0.5, np.nan)
    assert (broken.status, broken.steps) == (jc.Status.NONFINITE_INIT, 0)
    assert np.isnan(broken.errors)
    assert solve(scheme, 1e30, 0.5).status == jc.Status.NONFINITE_ERROR


def logarithm(params, code):
    return jnp.log(code)


@every_search
@pytest.mark.slow_after_first
def test_a_decoder_that_fails_on_part_of_the_codebook(solver):
    scheme = jc.Scheme(sets.Box(1, -1, 1), from_function(logarithm))
    encoding = jc.encode(scheme, [[-1.0], [-9.0]], solver=solver)
    assert_allclose(encoding.codes[:, 0], np.exp([-1, -9]), rtol=1e-2)


def test_a_wide_code_gets_a_solver_without_matrices():
    weight, rows = normal(300, 400) / 20, normal(4, 400, seed=1)
    scheme = jc.Scheme(sets.Box(300), from_function(affine, weight))
    assert isinstance(solvers.default(scheme), solvers.ProjectedGradient)
    best = [2 * optimize.lsq_linear(weight.T.astype(float), row, (0, 1)).cost for row in rows]
    assert_allclose(jc.encode(scheme, rows).errors, best, rtol=1e-3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: solvers.QuasiNewton(max_steps=-1), "max_steps"),
        (lambda: solvers.QuasiNewton(tolerance=np.nan), "tolerance"),
        (lambda: solvers.ProjectedGradient(restarts=0.5), "restarts"),
        (lambda: jc.encode(network(), np.ones((1, 6)), solver=solvers.Exhaustive()), "finite"),
        (lambda: jc.encode(network(), np.ones((1, 6)), solver=solvers.QuasiNewton), "instance"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
