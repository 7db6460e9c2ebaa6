"""Encoding where a shared decomposition or an averaged metric is wrong for the row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn import datasets

import jaxcode as jc
from benchmarks.gauntlet import judge
from benchmarks.gauntlet.optima import best_codes
from jaxcode import sets, solvers
from jaxcode._nearest import _screen, nearest, tabulate
from jaxcode.decoders import Linear, from_function
from jaxcode.solvers._active_set import least_squares
from jaxcode.solvers._constraints import constraints_of
from jaxcode.solvers._factorisations import cholesky_qr
from tests.examples import CONVEX, affine, network, normal
from tests.examples import least_squares as scipy_least_squares

TIMES = np.linspace(0, 1, 40, dtype=np.float32)


def awkward(kind, seed):
    """Six atoms, and noisy mixtures of them."""
    random = np.random.default_rng(seed)
    atoms = random.gamma(0.7, 1, (6, 12)) + 1e3 * (kind == "baseline")
    if kind == "parallel":
        atoms[1::2] = atoms[::2] + 1e-3 * atoms[1::2]
    if kind == "units":
        atoms *= np.geomspace(1e-3, 1e4, 12)
    rows = random.dirichlet(np.full(6, 0.4), 16) @ atoms
    rows += 0.02 * rows.std(0) * random.normal(size=rows.shape)
    if kind == "lengths":
        atoms *= np.geomspace(1e-4, 1e4, 6)[:, None]
    return judge.representable(atoms), judge.representable(rows)


@pytest.mark.parametrize(
    ("codebook", "masked"),
    [
        (sets.NonnegativeBall(6, 1e6), False),
        (sets.Ball(6, 1e6), True),
        (sets.Simplex(6), False),
        (sets.L1Ball(6, 2.0), False),
    ],
    ids=str,
)
@pytest.mark.slow_after_first
def test_linear_encoding_is_exact_at_any_scaling(codebook, masked):
    mask = normal(16, 12) > -0.7 if masked else None
    for seed, kind in enumerate(["baseline", "parallel", "units", "lengths"]):
        atoms, rows = awkward(kind, seed)
        encoding = jc.encode(jc.Scheme(codebook, Linear(atoms)), np.float32(rows), mask=mask)
        found, best = (
            judge.linear_residuals(rows, np.float64(codes), atoms, mask=mask)
            for codes in (encoding.codes, best_codes(codebook, atoms, rows, mask))
        )
        assert np.all(found.errors <= 1.002 * best.errors + best.rounding), kind
        assert encoding.converged.all() and codebook.contains(encoding.codes).all()


@pytest.mark.parametrize(
    "codebook", [*CONVEX.values(), sets.Product(sets.Ball(1, 0.3), sets.Ball(2, 0.5))], ids=str
)
@pytest.mark.slow_after_first
def test_the_active_set_method_alone(codebook):
    start = codebook.project(np.zeros(3))

    @jax.jit
    @jax.default_matmul_precision("highest")
    def solve(atoms, row):
        limits = constraints_of(codebook, jnp.float32)
        return least_squares(limits, atoms, row - start @ atoms, start, 100)

    for atoms in (normal(3, 6), normal(3, 6)[[0, 1, 0]], np.zeros((3, 6), np.float32)):
        for row in 1.5 * normal(8, 3, seed=1) @ atoms + 0.3 * normal(8, 6, seed=2):
            found = solve(atoms, row)
            error = np.sum((row - np.asarray(found.code) @ atoms) ** 2)
            assert found.optimal and codebook.contains(found.code)
            assert_allclose(error, scipy_least_squares(codebook, atoms, row)[0], rtol=1e-4)


def test_a_mask_that_hides_a_large_column():
    rows = judge.representable(datasets.load_breast_cancer().data[:64])
    rows = judge.representable(rows - rows.mean(0))
    atoms = judge.representable(np.linalg.svd(rows)[2][:10])
    mask, codebook = np.random.default_rng(0).random(rows.shape) > 0.2, sets.Ball(10, 1e7)
    errors = jc.encode(jc.Scheme(codebook, Linear(atoms)), rows, mask=mask).errors
    best = judge.linear_residuals(rows, best_codes(codebook, atoms, rows, mask), atoms, mask=mask)
    assert np.all(errors <= 1.01 * best.errors + best.rounding)


def test_an_offset_column_does_not_hide_the_others():
    atoms, rows = awkward("lengths", 0)
    codebook, bias = sets.NonnegativeBall(6, 1e6), np.zeros(12)
    atoms[:, 0], rows[:, 0], bias[0] = 0, 2**30, 2**30
    encoding = jc.encode(jc.Scheme(codebook, Linear(atoms, bias)), np.float32(rows))
    best = np.sum((rows - bias - best_codes(codebook, atoms, rows - bias) @ atoms) ** 2, 1)
    assert_allclose(encoding.errors, best, rtol=0.01)


def test_an_exact_fit_by_many_even_atoms_needs_no_finish():
    encoding = jc.encode(jc.Scheme(sets.Ball(24, 10), Linear(normal(24, 6))), normal(16, 6, seed=1))
    assert encoding.converged.all() and not encoding.steps.any()


def test_a_decoder_whose_gradient_is_a_callback():
    weight = normal(2, 5)

    @jax.custom_vjp
    def simulate(code):
        return code @ weight

    def backwards(_, change):
        like = jax.ShapeDtypeStruct((2,), change.dtype)
        return (jax.pure_callback(weight.dot, like, change, vmap_method="sequential"),)

    simulate.defvjp(lambda code: (simulate(code), None), backwards)
    scheme = jc.Scheme(sets.Box(2), from_function(lambda _, code: simulate(code)))
    encoding = jc.encode(scheme, [[0.25, 0.5] @ weight], solver=solvers.ProjectedGradient())
    assert_allclose(encoding.codes, [[0.25, 0.5]], atol=1e-4)


def decay(params, code):
    return code[0] * jnp.exp(-code[1] * TIMES) + code[2]


def test_a_curve_in_a_wide_box_is_fitted_as_scipy_fits_it():
    random, high, guess = np.random.default_rng(0), np.array([1e3, 20, 10]), [2, 3.5, 0.25]
    truth = random.uniform([1, 1, 0], [3, 6, 0.5], (16, 3))
    rows = truth[:, :1] * np.exp(-truth[:, 1:2] * TIMES) + truth[:, 2:] + 0.02 * normal(16, 40)

    def least(row):
        def residual(code):
            return code[0] * np.exp(-code[1] * TIMES) + code[2] - row

        return 2 * optimize.least_squares(residual, guess, bounds=(0, high)).cost

    scheme = jc.Scheme(sets.Box(3, 0, high), from_function(decay))
    encoding = jc.encode(scheme, rows, init=np.tile(guess, (16, 1)))
    assert_allclose(encoding.errors, [least(row) for row in rows], rtol=1e-3)
    assert encoding.converged.all()
    capped = jc.encode(scheme, rows, init=np.tile(guess, (16, 1)), solver=solvers.QuasiNewton(1))
    assert np.all(capped.errors[capped.converged] <= 1.01 * encoding.errors[capped.converged])


def test_rosenbrocks_valley():
    valley = from_function(lambda _, h: jnp.stack([10 * (h[1] - h[0] ** 2), h[0]]))
    scheme = jc.Scheme(sets.Box(2, -3, 9), valley)
    encoding = jc.encode(scheme, [[0, 1], [0, 1]], init=[[0, 0], [-1.2, 1]])
    assert_allclose(encoding.codes, 1, atol=1e-5)


def test_only_a_stationary_code_passes_the_check():
    scheme, rows = network(), 0.5 * normal(64, 6)
    codes = jc.encode(scheme, rows).codes

    def passed(codes):
        return jc.encode(scheme, rows, init=codes, solver=solvers.QuasiNewton(0)).converged.mean()

    assert passed(codes) > 0.9 and passed(0.7 * codes) < 0.1


def test_a_flat_objective_is_not_called_converged():
    atoms = normal(4, 40)
    scheme = jc.Scheme(sets.Ball(4, 5.0), Linear(atoms))
    found = jc.encode(scheme, np.sign(normal(32, 4, seed=1) @ atoms), operator=jnp.sign)
    assert (found.errors > 0).any()
    assert np.array_equal(found.status, np.where(found.errors > 0, jc.Status.FLAT, 0))


def test_a_cheap_decoder_gets_starts_in_every_basin():
    def wave(_, code):
        return code[0] * jnp.sin(2 * np.pi * code[1] * TIMES + code[2]) + code[3]

    scheme = jc.Scheme(sets.Box(4, [0, 0.5, 0, -5], [5, 10, 7, 5]), from_function(wave))
    truth = np.random.default_rng(1).uniform([0.3, 1, 0.5, -3], [2, 9, 6.5, 3], (60, 4))
    assert np.sum(jc.encode(scheme, jc.decode(scheme, truth)).errors > 1e-6) <= 3


def test_the_default_follows_the_decoders_arithmetic():
    def default(function, params=None, k=3):
        return type(solvers.default(jc.Scheme(sets.Box(k), from_function(function, params))))

    def simulator(_, code):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((3,), code.dtype), code)

    deep = normal(3, 200), normal(200, 40)
    assert default(decay) is solvers.Newton
    assert default(lambda _, code: jnp.tanh(code @ deep[0]) @ deep[1]) is solvers.QuasiNewton
    assert default(simulator) is solvers.QuasiNewton


def test_restarts_under_another_loss():
    scheme = jc.Scheme(
        sets.Box(1, 0, 3),
        from_function(lambda _, code: jnp.concatenate([jnp.sin(9 * code), code])),
        loss="huber",
    )
    rows, init = jc.decode(scheme, [[2.0], [2.9]]), [[0.1], [0.1]]
    assert jc.encode(scheme, rows, init=init).errors.min() > 0.01
    assert jc.encode(scheme, rows, init=init, solver=solvers.Newton(restarts=3)).errors.max() < 1e-6


@pytest.mark.slow
def test_a_long_code_under_another_loss_and_a_prior():
    weight, rows = normal(80, 120) / 10, 2 * normal(3, 120, seed=1)
    scheme = jc.Scheme(
        sets.Ball(80, 100.0), from_function(affine, weight), loss="huber", prior=jc.Prior(0.5)
    )

    def objective(code, row):
        return 2 * special.huber(1, code @ weight - row).sum() + 0.5 * code @ code

    found = jc.encode(scheme, rows, prior=True)
    best = [optimize.minimize(objective, np.zeros(80), (row,)).fun for row in rows]
    assert_allclose(list(map(objective, np.float64(found.codes), rows)), best, rtol=1e-3)
    assert found.converged.all()


@pytest.mark.parametrize("operations", [1, pytest.param(999, marks=pytest.mark.slow)])
def test_a_slope_that_is_infinite_at_a_bound(operations):
    def roots(_, code):
        return jnp.sqrt(code) + 0 * jnp.sum(code[0] * np.ones(operations, "f"))

    scheme = jc.Scheme(sets.Box(2), from_function(roots))
    found = jc.encode(scheme, [[0.01, 0.5], [-1.0, 0.5]], init=np.ones((2, 2)))
    is_best = np.abs(np.asarray(found.errors) - [0, 1]) < 1e-3
    assert np.array_equal(is_best, found.converged) and is_best[0]
    assert is_best[1] or operations > 1  # Only a cheap decoder's steps are corrected.
    for steps in 1, 2, 3:
        solver = solvers.Newton(steps)
        assert jc.encode(scheme, [[-1, 0.5]], init=[[0.9, 0.9]], solver=solver).errors < 4


@pytest.mark.parametrize("extra", ["far", "repeated"])
def test_odd_centres_leave_the_fast_search_to_decide(extra):
    centres, rows = normal(8, 6), normal(256, 6, seed=1)
    centres = np.vstack([centres, centres if extra == "repeated" else [[1e5] * 6, [-1e9] * 6]])
    table = tabulate(jnp.float32(centres))
    assert _screen(table, rows, None)[1].sum() <= 1
    distances = np.sum((rows[:, None] - centres) ** 2, 2)
    assert np.array_equal(nearest(table, jnp.asarray(rows)), distances.argmin(1))


def test_pursuit_tells_apart_atoms_on_a_common_baseline():
    random = np.random.default_rng(0)
    atoms = np.float32((1e4 + random.gamma(0.7, 1, (48, 30))) * random.choice([-1, 1], (48, 1)))
    scheme = jc.Scheme(sets.SparseBall(48, 1, 10.0), Linear(atoms))
    assert_allclose(jc.encode(scheme, -2 * atoms).codes, -2 * np.eye(48), atol=1e-5)


@pytest.mark.slow
def test_a_column_that_vanishes_is_not_taken_for_a_kink():
    def costly(_, code):
        return jnp.stack([code[0], code[1] ** 2]) + 0 * jnp.sum(code[0] * np.ones(999, "f"))

    scheme = jc.Scheme(sets.Box(2, -1000, 1000), from_function(costly))
    found = jc.encode(scheme, [[1.0, -1.0]], init=[[0, 1e-6]], solver=solvers.Newton())
    assert_allclose(found.errors, 1, rtol=1e-3)


def test_dependent_columns_give_the_shortest_step():
    vectors = np.float32(normal(12, 5) * [1, 3, 10, 30, 100])
    lengths = np.linalg.norm(vectors, axis=1)
    factors = jax.jit(cholesky_qr)(vectors, lengths, np.zeros(12, "f"))
    target = np.float64(vectors[0] - vectors[1])
    shortest = np.linalg.lstsq((vectors / lengths[:, None]).T.astype(float), target)[0]
    assert factors.is_rank_deficient()
    whitening = np.asarray(factors.whitening, float)
    step = whitening @ (vectors @ target) @ whitening
    assert np.linalg.norm(step * lengths) <= 1.1 * np.linalg.norm(shortest)
    assert np.linalg.norm(step @ vectors - target) <= 1e-3 * np.linalg.norm(target)
