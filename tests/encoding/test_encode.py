"""What `encode` and `risk` promise, whatever the solver."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode import sets
from jaxcode._core import profile
from jaxcode.decoders import Linear, from_function
from tests.examples import affine, network, normal

SCHEME, ROWS = network(), 0.5 * normal(64, 6)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("steps", [0, 2, 500])
@pytest.mark.slow
def test_errors_are_true_residuals(seed, steps):
    scheme, rows = network(seed), normal(64, 6, seed=seed)
    encoding = jc.encode(scheme, rows, solver=jc.solvers.QuasiNewton(max_steps=steps))
    assert scheme.codebook.contains(encoding.codes).all()
    assert encoding.steps.max() <= steps
    residuals = rows - np.asarray(jc.decode(scheme, encoding.codes), float)
    assert_allclose(encoding.errors, np.sum(residuals**2, 1), rtol=1e-5)


def test_a_rows_result_is_its_own():
    rows = 0.5 * normal(1000, 6)  # More than the pool holds.
    whole, order = jc.encode(SCHEME, rows), np.random.default_rng(0).permutation(1000)
    assert whole.converged.all()
    assert_allclose(jc.encode(SCHEME, rows[order]).errors, whole.errors[order], rtol=1e-3)
    assert_allclose(jc.encode(SCHEME, rows[-50:]).errors, whole.errors[-50:], rtol=1e-3)


def test_a_bad_row_harms_no_other():
    rows = ROWS.copy()
    rows[3, 1], rows[10, 0], rows[20] = np.nan, -np.inf, 1e30
    clean, mixed = jc.encode(SCHEME, ROWS), jc.encode(SCHEME, rows)
    good = np.setdiff1d(np.arange(64), [3, 10, 20])
    assert_array_equal(mixed.codes[good], clean.codes[good])
    assert [jc.Status(int(mixed.status[i])).name for i in (3, 10, 20)] == [
        "NONFINITE_ROW",
        "NONFINITE_ROW",
        "NONFINITE_ERROR",
    ]
    assert np.isnan(mixed.errors[3]) and mixed.steps[3] == 0
    assert SCHEME.codebook.contains(mixed.codes[good]).all()
    assert np.isnan(np.delete(mixed.codes, good, 0)).all()


@pytest.mark.parametrize("solver", [jc.solvers.QuasiNewton(), jc.solvers.ProjectedGradient()])
@pytest.mark.parametrize(
    ("scale", "offset", "size"), [(1e-15, 0, 1), (1e15, 0, 1e-6), (1, 1e3, 1e6)]
)
def test_units_do_not_matter(solver, scale, offset, size):
    first, last = SCHEME.decoder.layers
    layers = (
        {"kernel": first["kernel"] / size, "bias": first["bias"]},
        {"kernel": last["kernel"] * scale, "bias": last["bias"] + offset},
    )
    other = jc.Scheme(sets.Ball(3, 1.5 * size), SCHEME.decoder.replace(layers=layers))
    encoding = jc.encode(other, ROWS * scale + offset, solver=solver)
    assert_allclose(encoding.errors / scale**2, jc.encode(SCHEME, ROWS).errors, rtol=5e-3)
    assert encoding.converged.all()


def test_warm_starts_save_steps():
    cold = jc.encode(SCHEME, ROWS)
    warm = jc.encode(SCHEME, ROWS, init=cold.codes)
    assert warm.steps.sum() < cold.steps.sum() / 2
    assert np.all(warm.errors <= cold.errors * (1 + 1e-5))


@pytest.mark.slow
def test_jit_and_vmap_agree_with_plain_calls():
    plain = jc.encode(SCHEME, ROWS)
    closed = jax.jit(lambda: jc.encode(SCHEME, ROWS))()
    assert_allclose(closed.errors, plain.errors, rtol=1e-3)
    pair = jax.tree.map(lambda *leaves: jnp.stack(leaves), SCHEME, network(1))
    risks = jax.jit(jax.vmap(jc.risk, (0, None)))(pair, ROWS)
    assert_allclose(risks, [jc.risk(SCHEME, ROWS), jc.risk(network(1), ROWS)], rtol=1e-3)


def test_finite_codebooks_give_indices():
    points = np.array([[0.0], [20000.0], [20001.0]])
    scheme = jc.Scheme(sets.Finite(points), Linear([[1.0]]))
    encoding = jc.encode(scheme, [[20000.75], [1.0]])
    assert encoding.indices.tolist() == [2, 0]
    assert encoding.errors.tolist() == [0.0625, 1]
    stacked = jax.vmap(jc.encode, (None, 0))(scheme, jnp.array([[[20000.75]], [[1.0]]]))
    assert stacked.codes.tolist() == [[[20001]], [[0]]]
    assert jc.encode(SCHEME, ROWS).indices is None


@pytest.mark.slow
def test_chunks_join_in_order_inside_and_outside_jit():
    scheme = jc.Scheme(sets.Basis(2), Linear([[0.0], [1.0]]))
    rows = np.random.default_rng(0).random((40_001, 1), np.float32)
    wanted = np.minimum(rows, 1 - rows)[:, 0] ** 2
    assert_allclose(jc.encode(scheme, rows).errors, wanted, atol=1e-7)
    assert_allclose(jax.jit(jc.encode)(scheme, rows).errors, wanted, atol=1e-7)
    slopes = jax.grad(lambda z: jc.encode(scheme, z).errors.sum())(rows)
    assert_allclose(slopes, 2 * (rows - np.round(rows)), atol=1e-6)


def test_large_integers_do_not_wrap_under_jit():
    scheme = jc.Scheme(sets.Basis(2), Linear([[0.0], [3e9]]))
    assert jax.jit(lambda: jc.risk(scheme, np.array([[3_000_000_000]])))() == 0


@pytest.mark.slow
def test_envelope_gradient():
    def error(weight, row):
        return jc.risk(jc.Scheme(sets.Box(1), from_function(affine, weight)), row)

    gradient = jax.jit(jax.grad(error, (0, 1)))
    assert_allclose(np.ravel(gradient(np.ones((1, 1)), np.array([[0.5]]))), [0, 0], atol=1e-4)
    assert_allclose(np.ravel(gradient(np.ones((1, 1)), np.array([[5.0]]))), [-8, 8])


@pytest.mark.slow
def test_gradient_of_risk_trains_a_decoder_and_ignores_bad_rows():
    def loss(decoder, rows, weights):
        return jc.risk(SCHEME.replace(decoder=decoder), rows, weights=weights)

    differentiate, adam = jax.jit(jax.value_and_grad(loss)), optax.adam(0.02)
    rows, weights = ROWS.copy(), np.ones(64)
    rows[0] = np.nan
    value, spoiled = differentiate(SCHEME.decoder, rows, weights)
    assert np.isnan(value)
    weights[0] = 0
    first, clean = differentiate(SCHEME.decoder, rows, weights)
    assert_allclose(spoiled.layers[0]["kernel"] * 64, clean.layers[0]["kernel"] * 63, atol=1e-4)
    decoder, state = SCHEME.decoder, adam.init(SCHEME.decoder)
    for _ in range(40):
        last, gradient = differentiate(decoder, rows, weights)
        updates, state = adam.update(gradient, state)
        decoder = optax.apply_updates(decoder, updates)
    assert last < 0.7 * first


def test_weights_act_as_repeated_rows():
    counts = np.arange(30) % 3
    repeated = jc.risk(SCHEME, np.repeat(ROWS[:30], counts, 0))
    assert_allclose(jc.risk(SCHEME, ROWS[:30], weights=counts), repeated, rtol=1e-5)


def test_new_numbers_and_row_counts_do_not_compile(compilations):
    before, other = jc.encode(SCHEME, ROWS), network(1).replace(codebook=sets.Ball(3, 2))
    jc.risk(SCHEME, ROWS)
    with compilations() as names:
        after = jc.encode(other, ROWS, solver=jc.solvers.QuasiNewton(max_steps=9, tolerance=0.1))
        for count in (17, 30, 63):
            jc.risk(SCHEME, ROWS[:count])
    assert names == []
    assert not np.allclose(after.errors, before.errors, rtol=0.01)
    with compilations() as names:
        jax.jit(lambda x: x + 1)(1.0)
    assert len(names) == 1


def test_working_memory_does_not_grow_with_the_rows():
    scheme = jc.Scheme(sets.Basis(1024), Linear(normal(1024, 768)))

    def temporaries(count):
        rows = jax.ShapeDtypeStruct((count, 768), jnp.float32)
        return jax.jit(jc.risk).lower(scheme, rows).compile().memory_analysis().temp_size_in_bytes

    most = max(2**28, 16 * profile().chunk_numbers)  # An accelerator's chunks take 256 MB each.
    assert temporaries(1_000_000) < 1.5 * temporaries(100_000) < most


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators_at_full_precision(platform):
    def everything(scheme, rows):
        codes = jc.encode(scheme, rows).codes
        return jc.decode(scheme, codes), jax.grad(jc.risk, 1)(scheme, rows)

    scheme = jc.Scheme(sets.Simplex(3), from_function(affine, normal(3, 6)))
    traced = jax.jit(everything).trace(scheme, ROWS)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("HIGHEST" in line for line in products)
    assert "callback" not in text
    assert "optimization_barrier" in text


@pytest.mark.slow
def test_float64_only_where_asked(x64):
    solver = jc.solvers.QuasiNewton(tolerance=1e-12)
    rows = jc.decode(SCHEME, 0.3 * normal(8, 3).astype(float))
    precise = jc.encode(SCHEME, rows, solver=solver)
    assert precise.errors.dtype == precise.codes.dtype == np.float64
    assert precise.errors.max() < 1e-20
    assert jc.encode(SCHEME, rows.astype(np.float32)).codes.dtype == np.float32


def test_importing_changes_nothing():
    program = """
import sys, jax
before = dict(jax.config.values)
import jaxcode
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"ott", "matplotlib", "sklearn"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Raises once a back end has started.
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_arrays_as_users_hold_them(tmp_path):
    clean = np.random.default_rng(0).integers(0, 3, (64, 6)).astype(np.float32)
    np.save(tmp_path / "rows.npy", clean)
    wanted = jc.encode(SCHEME, clean).errors
    for rows in [
        *(clean.astype(kind) for kind in (np.uint8, np.uint16, np.float16, float, ">f4")),
        np.asfortranarray(clean),
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        clean.tolist(),
        clean.reshape(64, 2, 3),
        jnp.asarray(clean, jnp.bfloat16),
        pd.DataFrame(clean).astype({0: "Int64", 1: int}),
    ]:
        assert_array_equal(jc.encode(SCHEME, rows).errors, wanted, strict=True)
        assert_array_equal(np.asarray(rows, np.float32).reshape(64, 6), clean)
    assert jc.encode(SCHEME, np.zeros((0, 6))).codes.shape == (0, 3)
    assert jax.eval_shape(jc.encode, SCHEME, np.zeros((0, 6))).codes.shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.encode(SCHEME, ROWS + 1j), "complex"),
        (lambda: jc.encode(SCHEME, [["1"] * 6]), "text"),
        (lambda: jc.encode(SCHEME, pd.DataFrame({"a": [1], "b": ["x"]})), "text"),
        (lambda: jc.encode(SCHEME, [[1.0] * 6, [1.0]]), "ragged"),
        (lambda: jc.encode(SCHEME, ROWS[:, :5]), r"shape \(5,\)"),
        (lambda: jc.encode(SCHEME, ROWS[0]), "single row"),
        (lambda: jc.encode(SCHEME, np.stack([ROWS, ROWS])), r"pass data\.reshape\(-1, \d+\)"),
        (lambda: jc.encode(SCHEME.replace(row_shape=(2, 3)), np.ones((1, 3, 2))), "shape"),
        (lambda: jc.encode(SCHEME, ROWS, init=np.ones((64, 2))), "init must have shape"),
        (lambda: jc.encode(ROWS, SCHEME), "must be a Scheme"),
        (lambda: jc.risk(SCHEME, ROWS[:0]), "no rows"),
        (lambda: jc.risk(SCHEME, ROWS, weights=np.ones(3)), "one per row"),
        (lambda: jc.risk(SCHEME, ROWS[:2], weights=[1, -1]), "row 1"),
        (lambda: jc.risk(SCHEME, ROWS[:2], weights=[0, 0]), "all zero"),
    ],
)
def test_arrays_that_cannot_work(call, message):
    with pytest.raises(ValueError, match=message):
        call()
