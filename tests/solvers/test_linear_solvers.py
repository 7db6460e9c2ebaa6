"""The solvers that use a linear decoder's structure."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize
from scipy.spatial.distance import cdist

import jaxcode as jc
from jaxcode import sets, solvers
from jaxcode.decoders import Blockwise, Linear
from jaxcode.solvers._solver import FirstMethod
from tests.examples import CONVEX, least_squares, normal


@pytest.mark.parametrize(
    ("codebook", "kind"),
    [
        (sets.Ball(4), solvers.ClosedForm),
        (sets.L1Ball(4), solvers.ADMM),
        (sets.SparseBall(4, 2), solvers.MatchingPursuit),
        (sets.Basis(4), solvers.Exhaustive),
        (sets.Product(*[sets.Basis(100)] * 5), solvers.BlockByBlock),
        (sets.Sphere(4), solvers.QuasiNewton),
    ],
)
@pytest.mark.slow
def test_structure_decides_the_solver(codebook, kind):
    scheme = jc.Scheme(codebook, Linear(normal(codebook.dim, 6)))
    assert type(solvers.default(scheme)) is kind
    rows = normal(5, 6, seed=1)
    rows[2] = np.nan
    encoding = jax.jit(jc.encode)(scheme, rows)
    assert encoding.status.tolist() == [0, 0, jc.Status.NONFINITE_ROW, 0, 0]
    assert codebook.contains(encoding.codes).tolist() == [True, True, False, True, True]
    assert np.isnan(encoding.codes[2]).all()
    residuals = rows - jc.decode(scheme, encoding.codes)
    assert_allclose(encoding.errors, np.sum(residuals**2, 1), rtol=1e-4)
    for platform in ("cuda", "tpu"):
        jax.jit(jax.grad(jc.risk)).trace(scheme, rows).lower(lowering_platforms=(platform,))
    if kind is not solvers.Exhaustive:
        clipped = scheme.replace(domain=sets.Box(6))
        assert isinstance(solvers.default(clipped), solvers.QuasiNewton | solvers.ProjectedGradient)


@pytest.mark.parametrize("codebook", CONVEX.values(), ids=CONVEX)
@pytest.mark.slow
def test_convex_sets_against_scipy(codebook):
    repeated, zero = normal(3, 6)[[0, 1, 0]], np.zeros((3, 6), np.float32)
    skewed = normal(3, 6) * np.float32([[1], [0.1], [0.01]])
    for weight in (normal(3, 6), skewed, repeated, zero):
        rows, bias = 1.5 * normal(16, 3, seed=1) @ weight + 0.3 * normal(16, 6, seed=2), normal(6)
        best = [least_squares(codebook, weight, row)[0] for row in rows]
        for scale, offset in [(1, 0), (1e-12, 0), (1e12, 0), (1, 100)]:
            scheme = jc.Scheme(codebook, Linear(weight * scale, bias * scale + offset))
            encoding = jc.encode(scheme, (rows + bias) * scale + offset)
            assert_allclose(encoding.errors / scale**2, best, rtol=3e-4)
            assert encoding.converged.all()
            assert codebook.contains(encoding.codes).all()


@pytest.mark.parametrize("codebook", [sets.L1Ball(8, 0.7), sets.Simplex(8), sets.Ball(8, 0.3)])
@pytest.mark.parametrize("tolerance", [0.3, 1e-2, 1e-4])
def test_the_gap_bounds_the_excess_with_more_atoms_than_coordinates(codebook, tolerance):
    weight, rows = normal(8, 4), 3 * normal(16, 4, seed=1)
    solver = solvers.ADMM(tolerance=tolerance)
    encoding = jc.encode(jc.Scheme(codebook, Linear(weight)), rows, solver=solver)
    best = np.array([least_squares(codebook, weight, row)[0] for row in rows])
    sizes = np.linalg.norm(rows, axis=1) + 2 * np.linalg.norm(weight, 2) * codebook.max_norm
    floor = 1e-4 + (tolerance * sizes / 10) ** 2
    assert np.all(encoding.errors - best <= tolerance * encoding.errors + floor)
    assert encoding.converged.all()


@pytest.mark.slow
def test_nonnegative_codes_against_nnls():
    weight, rows = np.abs(normal(12, 30)), np.abs(normal(16, 30, seed=1))
    scheme = jc.Scheme(sets.NonnegativeBall(12, 1e4), Linear(weight))
    encoding = jc.encode(scheme, rows)
    assert_allclose(encoding.errors, [optimize.nnls(weight.T, z)[1] ** 2 for z in rows], rtol=1e-4)
    capped = jc.encode(scheme, rows, solver=solvers.ADMM(max_steps=3))
    assert capped.steps.max() == 3 and not capped.converged.any()
    assert np.all(jc.encode(scheme, rows, init=encoding.codes).errors <= encoding.errors * 1.00001)


def test_no_row_cycles_on_the_simplex():
    rows = jc.datasets.digits()[:500].reshape(-1, 4, 2, 4, 2).mean((2, 4)).reshape(-1, 16)
    assert jc.encode(jc.Scheme(sets.Simplex(5), Linear(rows[:5])), rows).steps.max() < 100


def test_admm_proves_rows_near_a_corner_without_the_finish():
    """Their errors are so small that the rounding of a multiplier once held the gap open."""
    random = np.random.default_rng(0)
    atoms = np.float32(random.random((3, 40)) * [[1], [0.1], [0.7]])
    codes = random.dirichlet([0.05, 20, 0.3], 1000)
    rows = np.float32(codes @ atoms + 0.002 * random.normal(size=(1000, 40)))
    scheme = jc.Scheme(sets.Simplex(3), Linear(atoms))
    assert jc.encode(scheme, rows, solver=FirstMethod(solvers.ADMM())).converged.all()


def test_the_rounding_of_an_early_bound_never_proves_a_later_code():
    """A far start makes the first errors millions of times the least one."""
    random = np.random.default_rng(1)
    atoms = np.float32(random.random((8, 30)) * np.logspace(0, -3, 8)[:, None])
    codes = 0.9 * random.dirichlet(np.full(8, 0.1), 2000) * random.choice([-1, 1], (2000, 8))
    rows = np.float32(codes @ atoms + 2e-5 * random.normal(size=(2000, 30)))
    init = np.float32(random.dirichlet(np.ones(8), 2000))
    found = jc.encode(jc.Scheme(sets.L1Ball(8), Linear(atoms)), rows, init=init)
    best = np.linalg.lstsq(np.float64(atoms.T), np.float64(rows.T))[0].T
    ours, least = (np.sum((np.float64(own) @ atoms - rows) ** 2, 1) for own in (found.codes, best))
    inside = np.abs(best).sum(1) <= 1
    assert inside.mean() > 0.5
    assert found.converged.all()
    assert np.max((ours / least)[inside]) < 1.01


def test_the_right_active_set():
    scheme = jc.Scheme(sets.NonnegativeBall(2, 10), Linear([[1, 1], [0, 1]]))
    encoding = jc.encode(scheme, [[-1, 2]])
    assert_allclose(encoding.codes, [[0, 2]], atol=0.01)
    assert_allclose(encoding.errors, 1, rtol=1e-4)


def test_a_shared_offset_in_simplex_atoms_costs_nothing():
    weight, rows = np.round(8 * normal(3, 6)) / 8, np.round(8 * normal(16, 6, seed=1)) / 8
    near, far = (
        jc.encode(jc.Scheme(sets.Simplex(3), Linear(weight + offset)), rows + offset)
        for offset in (0, 1e4)
    )
    assert_allclose(far.codes, near.codes, atol=0.01)


def test_rows_in_the_range_of_an_orthonormal_decoder():
    weight = linalg.orth(normal(512, 64)).T
    rows = normal(16, 64, seed=1) @ weight
    errors = jc.encode(jc.Scheme(sets.Ball(64, 100), Linear(weight)), rows).errors
    assert np.sqrt(errors / np.sum(rows**2, 1)).max() < 2e-6


def forward_selection(atoms, row, count):
    """Try every atom with those chosen so far, by least squares in float64."""

    def code_on(support):
        code = np.zeros(len(atoms))
        code[support] = np.linalg.lstsq(atoms[support].T, row)[0]
        return code

    chosen = []
    for _ in range(count):
        others = ([*chosen, atom] for atom in range(len(atoms)) if atom not in chosen)
        chosen = min(others, key=lambda support: np.sum((row - code_on(support) @ atoms) ** 2))
    return code_on(chosen)


@pytest.mark.parametrize("shape", [(30, 12), (12, 30)])
@pytest.mark.slow_after_first
def test_matching_pursuit_against_forward_selection(shape):
    weight, rows = normal(*shape).astype(float), normal(16, shape[1], seed=1)
    wanted = [forward_selection(weight, row, 4) for row in rows]
    scheme = jc.Scheme(sets.SparseBall(shape[0], 4, 100), Linear(weight))
    assert_allclose(jc.encode(scheme, rows).codes, wanted, atol=1e-4)

    tight = jc.encode(scheme.replace(codebook=sets.SparseBall(shape[0], 4, 0.2)), rows)
    supports = [weight[np.flatnonzero(code)] for code in tight.codes]
    best = [least_squares(sets.Ball(4, 0.2), *pair)[0] for pair in zip(supports, rows, strict=True)]
    assert_allclose(tight.errors, best, rtol=1e-4)

    exact = jc.encode(scheme, np.vstack([3 * weight[5], 0 * weight[5]]))
    assert exact.steps.tolist() == [1, 0] and exact.converged.all()
    assert exact.errors.max() < 1e-9


def test_pursuit_that_runs_out_of_steps_keeps_a_short_atom():
    scheme = jc.Scheme(sets.SparseBall(3, 3, 1e12), Linear(np.diag([1, 1e-7, 1])))
    assert jc.risk(scheme, [[2, 1, 0]], solver=solvers.MatchingPursuit(max_steps=2)) < 1e-10


def test_matching_pursuit_passes_over_an_atom_too_short_for_the_radius():
    scheme = jc.Scheme(sets.SparseBall(2, 1), Linear([[1e-3, 0], [0.9, 0.1]]))
    assert_allclose(jc.encode(scheme, [[1, 0]]).errors, 0.02, rtol=1e-4)


@pytest.mark.slow
def test_a_small_column_is_fitted_beside_a_large_one():
    weight = np.float32([[-1, -1], [1, -1], [1, 1], [-1, 1], [0, 0]]) * [3e3, 10]
    rows = np.random.default_rng(0).dirichlet(np.ones(5), 16) @ weight
    assert jc.encode(jc.Scheme(sets.Simplex(5), Linear(weight)), rows).errors.max() < 0.5


def test_block_by_block_is_exact_on_separate_coordinates():
    atoms, rows = normal(4, 7), normal(16, 7, seed=1)
    codebook = sets.Product(*[sets.Basis(4)] * 3)
    dense = linalg.block_diag(*np.array_split(atoms, 3, 1))
    choices = np.array(list(itertools.product(range(4), repeat=3)))
    decoded = np.eye(4)[choices].reshape(-1, 12) @ dense
    distances = cdist(rows, decoded, "sqeuclidean")
    for decoder, solver in [
        (Blockwise(atoms, 3), None),
        (Linear(dense), solvers.BlockByBlock()),
        (Linear(dense), solvers.Exhaustive()),
    ]:
        scheme = jc.Scheme(codebook, decoder)
        encoding = jc.encode(scheme, rows, solver=solver)
        assert_array_equal(encoding.indices, choices[distances.argmin(1)])
        assert_allclose(encoding.errors, distances.min(1), rtol=1e-5)
        assert_allclose(jc.decode(scheme, encoding.codes), decoded[distances.argmin(1)], atol=1e-6)
        assert encoding.converged.all()


def test_overlapping_factors_end_where_no_single_change_helps():
    codebook, rows = sets.Product(sets.Basis(3), sets.Finite(normal(5, 2))), normal(16, 4, seed=1)
    scheme = jc.Scheme(codebook, Linear(normal(5, 4, seed=2), normal(4, seed=3)))
    encoding = jc.encode(scheme, rows, solver=solvers.BlockByBlock())
    codes = [np.append(a, b) for a in np.eye(3) for b in codebook.sets[1].points]
    table = cdist(rows, jc.decode(scheme, codes), "sqeuclidean").reshape(16, 3, 5)
    for errors, (first, second) in zip(table, np.asarray(encoding.indices), strict=True):
        assert errors[first, second] == errors[first].min() == errors[:, second].min()


def test_exact_search_across_scales():
    scheme = jc.Scheme(sets.Basis(4), Linear([[1e12], [0], [20000], [20001]]))
    encoding = jc.encode(scheme, [[20000.75], [20000.25], [3.0], [1e18]])
    assert encoding.indices.tolist() == [3, 2, 1, 0]
    assert encoding.errors[0] == 0.0625


def test_the_penalty_settles_so_that_no_row_cycles(x64):
    scales = np.geomspace(1, 0.01, 12)
    scheme = jc.Scheme(sets.L1Ball(48), Linear(normal(48, 12) * scales))
    rows = normal(64, 12, seed=1) * scales / 2
    assert jc.encode(scheme, rows, solver=solvers.ADMM(20_000, 1e-10)).converged.all()
