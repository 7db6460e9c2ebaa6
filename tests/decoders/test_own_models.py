"""flax and equinox models as decoders."""

import functools
import sys

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen
from numpy.testing import assert_allclose

import jaxcode as jc
from jaxcode import sets
from jaxcode.decoders import from_flax, from_function
from tests.examples import assert_same_tree, normal

CODES = normal(16, 2) / 3


@functools.cache
def nnx_class():
    if jax.__version_info__ >= (0, 12, 2):
        # flax 0.12.12's nnx imports a private name that jax no longer has.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    from flax import nnx

    class Modern(nnx.Module):
        def __init__(self, seed):
            rngs = nnx.Rngs(seed)
            self.first, self.last = nnx.Linear(2, 8, rngs=rngs), nnx.Linear(8, 6, rngs=rngs)
            self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, h):
            return self.last(self.drop(nnx.tanh(self.norm(self.first(h))))).reshape(len(h), 2, 3)

    return Modern


class Classic(linen.Module):
    @linen.compact
    def __call__(self, h, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(8)(h))
        # A module that would drop out whatever it is told.
        x = linen.Dropout(
            0.5, deterministic=not self.has_rng("dropout") and self.is_initializing()
        )(x)
        return linen.Dense(6)(linen.tanh(x))


def call(model, code):
    return model(code)


@jax.default_matmul_precision("highest")
def build(kind, seed):
    """A decoder, and its outputs at CODES by the library's own way of evaluating it."""
    if kind == "nnx":
        module = nnx_class()(seed)
        module(5 + CODES)  # This moves the running statistics.
        decoder = from_flax(module)
        assert not module.drop.deterministic
        module.eval()
        return decoder, module(CODES)
    if kind == "linen":
        variables = Classic().init(jax.random.key(seed), CODES, train=False)
        first, last = (variables["params"][f"Dense_{j}"]["kernel"] for j in (0, 1))
        return from_flax(Classic(), variables), np.tanh(CODES @ first / (1 + 1e-5) ** 0.5) @ last
    network = eqx.nn.MLP(2, 6, 8, 1, jax.nn.tanh, key=jax.random.key(seed))
    return from_function(call, eqx.nn.Sequential([network, eqx.nn.Dropout()])), jax.vmap(network)(
        CODES
    )


@pytest.mark.parametrize("kind", ["nnx", "linen", "equinox"])
@pytest.mark.slow
def test_own_models_are_frozen_trained_and_saved(kind, compilations, tmp_path):
    (decoder, rows), (other, _) = build(kind, 0), build(kind, 1)
    scheme, rows = jc.Scheme(sets.Ball(2), decoder), np.asarray(rows)
    assert_allclose(jc.decode(scheme, CODES), rows, atol=1e-5)
    assert jc.risk(scheme, rows) < 0.01 * rows.var(0).sum()
    start = scheme.replace(decoder=other)
    with compilations() as names:
        before = jc.risk(start, rows)
    assert not names

    result = jc.fit(start, rows, key=0, steps=400)
    trained = result.scheme.decoder
    assert result.risk < 0.05 * before
    if kind == "equinox":
        rebuilt = trained.params
    else:
        assert_same_tree(trained.state, other.state)
        rebuilt = (
            from_flax(trained.module) if kind == "nnx" else from_flax(Classic(), trained.variables)
        )
    with jax.default_matmul_precision("highest"):
        again = jax.vmap(rebuilt)(CODES)
    assert_allclose(again, jc.decode(result.scheme, CODES), atol=1e-5)
    jc.save(result.scheme, tmp_path / "scheme")
    assert_same_tree(jc.load(tmp_path / "scheme", like=scheme), result.scheme)
    assert jax.eval_shape(jax.grad(lambda own: jc.risk(scheme.replace(decoder=own), rows)), decoder)


def test_linen_modules_need_no_nnx(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.delattr("flax.nnx", raising=False)
    decoder, rows = build("linen", 0)
    assert_allclose(decoder(CODES[0]), rows[0], atol=1e-5)


def test_equinox_statistics_and_settings_are_not_trained():
    class Model(eqx.Module):
        norm: eqx.nn.BatchNorm
        gain: float = 2.0

    model, state = eqx.nn.make_with_state(Model)(eqx.nn.BatchNorm(2, "rows", mode="batch"))
    decoder = from_function(lambda own, h: own[0].norm(h, own[1])[0], (model, state))
    assert [leaf.shape for leaf in jax.tree.leaves(decoder.trainable_weights())] == [(2,), (2,)]
    assert decoder.params[0].norm.inference and decoder.params[0].gain == 2


def test_modules_that_cannot_work():
    with pytest.raises(ValueError, match="needs its variables"):
        from_flax(Classic())
    with pytest.raises(ValueError, match="from_function"):
        from_flax(call)
    with pytest.raises(ValueError, match="no method 'decode'"):
        jc.Scheme(sets.Ball(2), from_flax(Classic(), {}, method="decode"))


def test_linen_attention_drops_nothing():
    class Attending(linen.Module):
        rate: float

        @linen.compact
        def __call__(self, h):
            tokens = linen.Dense(6)(h).reshape(len(h), 3, 2)
            return linen.MultiHeadAttention(1, dropout_rate=self.rate, deterministic=False)(tokens)

    variables = Attending(0.0).init(jax.random.key(0), CODES)
    with jax.default_matmul_precision("highest"):
        expected = Attending(0.0).apply(variables, CODES)
    scheme = jc.Scheme(sets.Ball(2), from_flax(Attending(0.5), variables))
    assert_allclose(jc.decode(scheme, CODES), expected, atol=1e-5)
