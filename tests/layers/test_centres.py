import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcode as jc
from jaxcode.training import init_centres, update_centres

ROWS = np.random.default_rng(0).normal(size=(4, 64, 3)).astype("f")
update = jax.jit(update_centres)


def centres_of(points):
    return jc.Scheme(jc.sets.Basis(len(points)), jc.decoders.Linear(points))


def half_dead():
    return init_centres(centres_of(np.vstack([ROWS[0, :4], 99 + ROWS[0, :4]])))


def test_without_decay_a_centre_is_the_weighted_mean_of_its_rows():
    state, weights = init_centres(centres_of(ROWS[0, :2]), decay=1), 1 + np.arange(256) % 3
    labels = np.arange(256).reshape(4, 64) % 2
    for rows, own, indices in zip(ROWS, weights.reshape(4, 64), labels, strict=True):
        state = update(state, rows, weights=own, indices=indices)
    means = [np.average(ROWS.reshape(-1, 3)[i::2], 0, weights[i::2]) for i in range(2)]
    assert_allclose(state.scheme.decoder.weight, means, atol=1e-6)
    assert_array_equal(pickle.loads(pickle.dumps(state)).masses, state.masses)


def test_a_dead_centre_becomes_a_row_and_survives():
    first = update(half_dead(), ROWS)
    assert np.all(np.asarray(first.scheme.decoder.weight[4:]) > 90)
    second = update(first, ROWS)
    new = np.asarray(second.scheme.decoder.weight[4:])
    assert len(np.unique(new, axis=0)) == 4 and not second.masses[4:].any()
    assert all((centre == ROWS).all(-1).any() for centre in new)
    # It stays even through a large batch that has no row for it.
    elsewhere = np.broadcast_to(second.scheme.decoder.weight[0], ROWS.shape) + ROWS / 1e3
    assert_array_equal(update(second, elsewhere).scheme.decoder.weight[4:], new)


def test_padding_changes_nothing():
    padded = np.concatenate([ROWS[:, :9] * np.nan, ROWS, ROWS[:, :9] * 1e30], 1)
    weights = np.pad(np.ones((4, 64)), [(0, 0), (9, 9)])
    plain = state = half_dead()
    for _ in range(3):
        plain, state = update(plain, ROWS), update(state, padded, weights=weights)
        same = update(state, padded, weights=0 * weights)
        jax.tree.map(assert_array_equal, same, state)
    jax.tree.map(lambda *pair: assert_allclose(*pair, atol=1e-5), state, plain)


def test_every_shard_gets_the_same_centres():
    sharded = jax.vmap(lambda *own: update_centres(*own, axis_name="x"), (None, 0), axis_name="x")
    start = update(half_dead(), ROWS)
    wanted, found = update(start, ROWS), sharded(start, ROWS)
    for shard in found.scheme.decoder.weight:
        assert_array_equal(shard, found.scheme.decoder.weight[0])
        assert_allclose(shard, wanted.scheme.decoder.weight, atol=1e-5)


def test_refusals():
    for call, message in [
        (lambda: init_centres(jc.pca(ROWS[0], 2).scheme), "needs a Basis"),
        (lambda: init_centres(centres_of(ROWS[0]), decay=2), "at most 1"),
        (lambda: update_centres(centres_of(ROWS[0]), ROWS), "from init_centres"),
        (lambda: update_centres(half_dead(), ROWS, weights=np.ones(4)), "leading shape"),
        (lambda: update_centres(half_dead(), ROWS, weights=ROWS[..., 0]), "not negative"),
        (lambda: update_centres(half_dead(), ROWS, indices=ROWS[..., 0]), "integers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_an_autoencoder_beside_the_usual_straight_through_layer():
    images, k, steps = jnp.asarray(jc.datasets.digits().reshape(-1, 64)), 128, 1500
    keys = jax.random.split(jax.random.key(0), 3)
    start = {
        "in": jax.random.normal(keys[0], (64, 32)) / 8,
        "out": jax.random.normal(keys[1], (32, 64)) / 6,
        "centres": jax.random.normal(keys[2], (k, 8)),
    }

    def usual(weights, state, h):
        squares = jnp.sum((h[:, :, None] - weights["centres"][None, None]) ** 2, -1)
        nearest = weights["centres"][indices := jnp.argmin(squares, -1)]
        commitment = jnp.sum((h - jax.lax.stop_gradient(nearest)) ** 2, -1)
        penalty = 0.25 * commitment + jnp.sum((jax.lax.stop_gradient(h) - nearest) ** 2, -1)
        return h + jax.lax.stop_gradient(nearest - h), penalty, indices, state

    def ours(weights, state, h):
        found = jc.layer(state.scheme, h)
        state = update_centres(state, h, indices=found.indices)
        return found.output, 0.25 * found.errors, found.indices, state

    def trained(quantize):
        def loss(weights, state, rows):
            h = jnp.tanh(rows @ weights["in"]).reshape(-1, 4, 8)
            output, penalty, indices, state = quantize(weights, state, h)
            error = jnp.sum((output.reshape(-1, 32) @ weights["out"] - rows) ** 2, 1).mean()
            return error + penalty.mean(), (state, error, indices)

        def step(carry, key):
            weights, moments, state = carry
            rows = jax.random.choice(key, images[:1400], (128,))
            slopes, (state, *_) = jax.grad(loss, has_aux=True)(weights, state, rows)
            moves, moments = adam.update(slopes, moments)
            return (optax.apply_updates(weights, moves), moments, state), None

        adam = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
        carry = start, adam.init(start), init_centres(centres_of(start["centres"]))
        (weights, _, state), _ = jax.lax.scan(step, carry, jax.random.split(keys[0], steps))
        _, error, indices = loss(weights, state, images[1400:])[1]
        return error, len(np.unique(indices)) / k

    (error, used), (usual_error, _) = trained(ours), trained(usual)
    assert error <= usual_error and used >= 0.95
