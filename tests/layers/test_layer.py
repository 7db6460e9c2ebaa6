import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode import sets
from jaxcode.decoders import MLP, Linear

RANDOM = np.random.default_rng(0)
ATOMS, X = (RANDOM.normal(size=shape).astype("f") for shape in [(6, 4), (2, 3, 4)])
SCHEMES = {
    "centres": jc.Scheme(sets.Basis(6), Linear(ATOMS)),
    "plane": jc.Scheme(sets.Ball(2, 50.0), Linear(ATOMS[:2], ATOMS[2])),
    "sparse": jc.Scheme(sets.SparseBall(6, 2, 50.0, nonnegative=True), Linear(ATOMS)),
    "network": jc.Scheme(sets.Ball(2), MLP([2, 8, 4], key=0, activation="tanh")),
}


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.slow_after_first
def test_a_layer_keeps_the_shape_and_the_type(name):
    scheme, half = SCHEMES[name], jnp.asarray(X, jnp.bfloat16)
    wanted = jc.encode(scheme, half.astype("f").reshape(6, 4))
    for call in jc.layer, jax.jit(jc.layer):
        found = call(scheme, half)
        assert (found.output.shape, found.output.dtype) == (X.shape, jnp.bfloat16)
        assert found.errors.dtype == found.codes.dtype == jnp.float32
        assert_allclose(found.errors, wanted.errors.reshape(2, 3), rtol=1e-3)
        assert_allclose(found.codes, wanted.codes.reshape(2, 3, -1), atol=1e-2)
        decoded = jc.decode(scheme, found.codes)
        assert_allclose(found.output.astype("f"), decoded, rtol=2**-7, atol=1e-5)
    assert_array_equal(pickle.loads(pickle.dumps(found)).codes, found.codes)


def test_any_leading_axes():
    scheme = SCHEMES["centres"].replace(row_shape=(2, 2))
    x = X.reshape(2, 3, 2, 2)
    whole = jc.layer(scheme, x)
    assert_array_equal(whole.output, ATOMS[whole.indices].reshape(x.shape))
    assert jc.layer(scheme, x[1, 2]).indices == whole.indices[1, 2]
    assert jc.layer(scheme, x[:, :0]).codes.shape == (2, 0, 6)
    assert_array_equal(jc.layer(scheme, x.astype(float)).output, whole.output)
    mapped = jax.vmap(jc.layer, (None, 0))(scheme, x)
    assert_array_equal(mapped.codes, whole.codes)
    for wrong, message in [(X, "must end in the shape"), (x.astype(int), "must hold floats")]:
        with pytest.raises(ValueError, match=message):
            jc.layer(scheme, wrong)


def test_a_finite_codebook_has_the_usual_gradients():
    def usual(centres, x):
        nearest = centres[jnp.argmin(jnp.sum((x[..., None, :] - centres[None, None]) ** 2, -1), -1)]
        output = x + jax.lax.stop_gradient(nearest - x)
        return jnp.sum(jnp.sin(output)) + jnp.sum((x - nearest) ** 2)

    def ours(centres, x):
        found = jc.layer(jc.Scheme(sets.Basis(6), Linear(centres)), x)
        return jnp.sum(jnp.sin(found.output)) + jnp.sum(found.errors)

    for pair in zip(*(jax.jit(jax.grad(f, (0, 1)))(ATOMS, X) for f in (ours, usual)), strict=True):
        assert_allclose(*pair, atol=1e-5)


@pytest.mark.parametrize(
    "codebook",
    [
        sets.Ball(3, 0.8),
        sets.Ball(6, 0.1),
        sets.SparseBall(6, 2, 0.9),
        sets.SparseBall(6, 3, 0.9, nonnegative=True),
    ],
)
@pytest.mark.slow_after_first
def test_implicit_derivatives_agree_with_differences(codebook, x64):
    """The radius binds for some rows, and moves too."""
    moves = [np.random.default_rng(1).normal(size=x.shape) for x in (ATOMS, X)]

    @jax.jit
    def loss(t):
        atoms = (ATOMS + t * moves[0])[: codebook.dim]
        scheme = jc.Scheme(codebook.replace(radius=codebook.radius + t), Linear(atoms))
        found = jc.layer(scheme, X + t * moves[1])
        return jnp.sum(jnp.sin(found.output)) + jnp.sum(found.errors) + jnp.sum(found.codes**3)

    slope = jax.jit(jax.grad(loss))
    assert_allclose(slope(0.0), (loss(1e-6) - loss(-1e-6)) / 2e-6, rtol=1e-5)
    assert_allclose(jax.jacfwd(slope)(0.0), (slope(1e-6) - slope(-1e-6)) / 2e-6, rtol=1e-4)


@pytest.mark.parametrize("name", ["centres", "plane", "sparse"])
@pytest.mark.slow_after_first
def test_a_row_that_is_not_finite_harms_no_other(name):
    def loss(scheme, x):
        found = jc.layer(scheme, x)
        return jnp.sum(found.output[0] ** 2) + jnp.sum(found.errors[0])

    spoilt = X.copy()
    spoilt[1, 0, 0] = np.nan
    assert np.isnan(jc.layer(SCHEMES[name], spoilt).output[1, 0]).all()
    slopes = jax.jit(jax.grad(loss))
    assert_allclose(*(slopes(SCHEMES[name], x).decoder.weight for x in (spoilt, X)), atol=1e-5)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.slow
def test_a_scheme_is_a_parameter_under_scan_and_remat(name):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, total, x):
            found = jc.layer(self.param("scheme", lambda key: SCHEMES[name]), x)
            return total + jnp.sum(found.output * x) + found.errors.sum(), found

    model = nn.scan(nn.remat(Block), variable_broadcast="params", split_rngs={"params": False})()
    variables = {"params": {"scheme": SCHEMES[name]}}
    scanned = jax.jit(jax.grad(lambda own: model.apply(own, 0.0, X), has_aux=True))
    slopes, found = scanned(variables)
    plain = jax.jit(jax.grad(lambda own: Block().apply(own, 0.0, X)[0]))(variables)
    jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-2, atol=1e-3), slopes, plain)
    assert_allclose(found.codes, jc.layer(SCHEMES[name], X).codes, atol=1e-2)


def test_a_scheme_is_a_parameter_of_an_nnx_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # The newest jax breaks it.

    class Model(nnx.Module):
        def __init__(self):
            self.scheme = nnx.Param(SCHEMES["centres"])

    slopes = nnx.grad(lambda model: jc.layer(model.scheme.get_value(), X).errors.mean())(Model())
    wanted = jax.grad(jc.risk)(SCHEMES["centres"], X.reshape(6, 4))
    assert_allclose(*jax.tree.leaves((slopes, wanted)), rtol=1e-5)


@pytest.mark.slow
def test_a_sparse_gradient_holds_nothing_of_k_squared():
    scheme = jc.Scheme(sets.SparseBall(2048, 4, 50.0), Linear(np.ones((2048, 4), "f")))
    slopes = jax.jit(jax.grad(lambda scheme: jc.layer(scheme, X).output.sum()))
    assert "2048x2048" not in slopes.lower(scheme).as_text()
