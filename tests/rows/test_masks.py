"""Missing entries, per-entry weights, operators and the conformal threshold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode import sets
from jaxcode.decoders import MLP, Blockwise, Linear
from tests.examples import SETS, grid, least_squares, network, normal

WEIGHT, ROWS = normal(3, 6), normal(16, 6, seed=1)
MASK = (np.random.default_rng(0).random((16, 6)) < 0.7) * np.exp(normal(16, 6, seed=2))
MASK[0], MASK[1] = 0, np.eye(6)[2]
GAPPED = np.where(MASK > 0, ROWS, np.resize([np.nan, np.inf, 1e30], ROWS.shape)).astype("f")
SCHEMES = {name: jc.Scheme(SETS[name], Linear(WEIGHT)) for name in ("ball", "simplex", "finite")}
SCHEMES["network"] = network()
SCHEMES["quantizer"] = jc.Scheme(sets.Product(*[sets.Basis(3)] * 2), Blockwise(WEIGHT, 2))


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.slow_after_first
def test_masked_errors_are_the_least(name):
    scheme = SCHEMES[name]
    solver = jc.solvers.QuasiNewton(restarts=7) if name == "network" else None
    found = jc.encode(scheme, GAPPED, mask=MASK, solver=solver)
    assert_array_equal(found.codes, jc.encode(scheme, ROWS, mask=MASK, solver=solver).codes)
    residuals = ROWS - np.asarray(jc.decode(scheme, found.codes))
    assert_allclose(found.errors, np.sum(MASK * residuals**2, 1), rtol=1e-5, atol=1e-7)
    if name in ("ball", "simplex"):
        pairs = zip(np.sqrt(MASK), ROWS, strict=True)
        least = [
            least_squares(scheme.codebook, WEIGHT * w, z * w)[0] if w.any() else 0 for w, z in pairs
        ]
    else:
        members = grid(scheme.codebook) if name != "quantizer" else scheme.codebook.sample(0, 200)
        outputs = np.asarray(jc.decode(scheme, members))
        least = [np.min((outputs - z) ** 2 @ w) for z, w in zip(ROWS, MASK, strict=True)]
    assert found.converged.all() and (found.errors <= np.multiply(least, 1.001) + 1e-5).all()


def test_a_masked_entry_is_imputed_and_has_no_gradient():
    def run(weight, row):
        scheme = jc.Scheme(sets.Box(1, 0, 10), Linear(weight))
        found = jc.encode(scheme, row, mask=[True, False, True])
        return jnp.concatenate([found.errors, jc.decode(scheme, found.codes)[:, 1]])

    arguments = np.ones((1, 3), "f"), np.array([[2, np.nan, 4]], "f")
    values, (by_weight, by_row) = jax.jit(lambda *x: (run(*x), jax.jacrev(run, (0, 1))(*x)))(
        *arguments
    )
    assert_allclose(values, [2, 3], rtol=1e-5)
    assert_allclose(by_row[:, 0], [[-2, 0, 2], [0.5, 0, 0.5]], atol=1e-4)
    assert_allclose(by_weight[0, 0], [6, 0, -6], atol=1e-3)


def test_weights_of_any_range():
    scheme = jc.Scheme(sets.Ball(2), Linear(np.diag([1, 1e4])))
    assert_allclose(jc.encode(scheme, [[0.5, 5000]], mask=[1, 1e-8]).codes, [[0.5, 0.5]], rtol=1e-4)


def test_masks_broadcast_and_bad_ones_are_named():
    scheme, rows = SCHEMES["finite"].replace(row_shape=(2, 3)), ROWS.reshape(16, 2, 3)
    wanted = jc.risk(scheme, rows, mask=np.tile([1, 0, 2], (16, 2)))
    for mask in ([1, 0, 2], [1, 0, 2] * 2, [[1, 0, 2]] * 2, np.tile([1, 0, 2], (16, 1, 1))):
        assert jc.risk(scheme, rows, mask=mask) == wanted
    for mask, message in [(np.ones(16), "shape"), (np.ones((5, 6)), "shape"), (-MASK, "row 1")]:
        with pytest.raises(ValueError, match=message):
            jc.encode(scheme, rows, mask=mask)
    spoiled = jnp.ones((16, 6)).at[3, 0].set(-1).at[4, 0].set(np.nan)
    status = jax.jit(lambda mask: jc.encode(scheme, rows, mask=mask).status)(spoiled)
    assert np.flatnonzero(status).tolist() == [3, 4]


@pytest.mark.parametrize("learner", [jc.pca, lambda *args, mask: jc.nmf(*args, key=0, mask=mask)])
@pytest.mark.slow_after_first
def test_a_planted_matrix_is_recovered_from_half_of_its_entries(learner):
    random = np.random.default_rng(0)
    truth = random.random((200, 5)) @ random.random((5, 60))
    mask = random.random(truth.shape) < 0.5
    rows = np.where(mask, truth, np.nan)
    result = learner(rows, 5, mask=mask)
    found = jc.encode(result.scheme, rows, mask=mask)
    missed = np.linalg.norm((jc.decode(result.scheme, found.codes) - truth)[~mask])
    assert missed < 0.01 * np.linalg.norm((truth - truth.mean(0))[~mask])
    assert_allclose(result.risk, found.errors.mean(), rtol=1e-4)
    if learner is jc.pca:
        axes = np.asarray(result.scheme.decoder.weight)
        assert_allclose(
            abs(axes @ np.linalg.svd(truth - truth.mean(0))[2][:5].T), np.eye(5), atol=0.02
        )


@pytest.mark.slow
def test_a_network_learns_from_rows_with_gaps():
    random = np.random.default_rng(0)
    truth = 0.5 + 0.4 * np.sin(random.uniform(0, 3, (256, 1)) + np.arange(12))
    mask = random.random(truth.shape) < 0.5
    rows = np.where(mask, truth, np.nan)
    result = jc.autodecoder(rows, 1, key=0, hidden=(16,), mask=mask, domain=sets.Box(12), steps=800)
    imputed = jc.decode(result.scheme, jc.encode(result.scheme, rows, mask=mask).codes)
    assert np.mean((imputed - truth)[~mask] ** 2) < 0.03 * truth.var(0).mean()
    with pytest.raises(ValueError, match="row 0 of data is not finite"):
        jc.fit(result.scheme, rows, key=0, mask=np.ones(12))


def blur(row):
    return (row[1:] + row[:-1]) / 2


@pytest.mark.parametrize("name", ["ball", "network", "quantizer"])
@pytest.mark.slow_after_first
def test_codes_are_recovered_from_measurements(name):
    scheme, matrix = SCHEMES[name], np.asarray(jax.vmap(blur)(np.eye(6, dtype="f")))
    rows = np.asarray(jc.decode(scheme, scheme.codebook.sample(0, 16)))
    for operator in (matrix, blur) if name == "network" else (matrix,):
        found = jc.encode(scheme, rows @ matrix, operator=operator)
        assert_allclose(jc.decode(scheme, found.codes), rows, atol=5e-3)
    with pytest.raises(ValueError, match=r"operator must have shape \(6, "):
        jc.encode(scheme, rows @ matrix, operator=matrix.T)
    with pytest.raises(ValueError, match="measurements"):
        jc.encode(scheme, rows, operator=matrix)


def test_an_operator_sees_shaped_rows_after_the_domain(compilations):
    scheme = jc.Scheme(
        sets.Finite([[0.2], [5.0]]), MLP([1, 4], key=0), sets.Box(4), row_shape=(2, 2)
    )
    rows = np.asarray(jc.decode(scheme, [[5.0], [0.2]]))

    gains = np.ones(2, "f")

    def operator(image):
        return gains * image.sum(0)

    assert jc.encode(scheme, rows.sum(1), operator=operator).indices.tolist() == [1, 0]
    gains = np.full(2, 3, "f")
    with compilations() as names:
        found = jc.encode(scheme, 3 * rows.sum(1), operator=operator)
    assert not names and found.errors.max() < 1e-10
    slope = jax.grad(lambda gain: jc.risk(scheme, rows.sum(1), operator=lambda x: x.sum(0) + gain))
    assert_allclose(slope(1e-3), 4e-3, rtol=1e-3)


@pytest.mark.slow
def test_the_threshold_has_its_coverage():
    origin, rows = jc.Scheme(sets.Basis(1), Linear([[0.0]])), normal(1000, 20)
    covered = [row[-1] ** 2 <= jc.error_threshold(origin, row[:-1], coverage=0.9) for row in rows]
    assert 0.875 < np.mean(covered) < 0.925
    assert jc.error_threshold(origin, np.arange(99.0)) == 98**2
    with pytest.raises(ValueError, match="at least 99 held-out rows, not 98"):
        jc.error_threshold(origin, np.arange(98.0))
    with pytest.raises(ValueError, match="row 1 of held_out"):
        jc.error_threshold(origin, [0, np.nan], coverage=0.5)


@pytest.mark.slow
def test_a_subclass_of_linear_is_not_folded_into_the_operator():
    class Doubled(Linear):
        def __call__(self, code):
            return 2 * super().__call__(code)

    scheme = jc.Scheme(sets.Box(1), Doubled([[1.0]]))
    assert_allclose(jc.encode(scheme, [[3.0]], operator=[[3.0]]).codes, 0.5, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "given", "advice"),
    [
        ((4, 5, 3), (2, 4, 5), r"the channel axis, of length 3, so pass mask\[..., None\]"),
        ((4, 5, 3), (4, 5), "the channel axis"),
        ((3, 4, 5), (2, 4, 5), r"the channel axis, .* numpy.expand_dims\(mask, -3\)"),
    ],
)
def test_a_missing_channel_axis_is_named(shape, given, advice):
    scheme = jc.Scheme(jc.sets.Basis(1), jc.decoders.Linear(np.ones((1, 60))), row_shape=shape)
    with pytest.raises(ValueError, match=f"lacks {advice}"):
        jc.encode(scheme, np.ones((2, *shape)), mask=np.ones(given, bool))


def test_an_operator_whose_jitted_closure_changed():
    scheme, rows, current = (
        jc.Scheme(jc.sets.Ball(1, 9), jc.decoders.Linear([[1.0, 2.0]])),
        [[1.0]],
        {},
    )

    def operator(row):
        return current["measure"](row)

    for matrix in np.float32([[[1], [0]], [[0], [1]]]):
        current["measure"] = jax.jit(lambda row, matrix=matrix: row @ matrix)
        codes = jc.encode(scheme, rows, operator=operator).codes
        assert_allclose(codes, 1 / (np.array([[1, 2]]) @ matrix), rtol=1e-4)
