"""The peers for neural schemes: the jitted Adam loops that people write for these jobs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

import jaxcode as jc


@functools.partial(jax.jit, static_argnames="cosine")
def encode(
    scheme: jc.Scheme,
    rows: Float[Array, "rows d"],
    codes: Float[Array, "rows k"],
    rate: float,
    steps: int,
    cosine: bool = True,
    operator: Float[Array, "d m"] | None = None,
) -> Float[Array, "rows k"]:
    """Projected Adam on all rows at once, from these codes."""
    adam = optax.scale_by_adam(b2=0.99)

    def loss(codes: Array) -> Array:
        decoded = jax.vmap(scheme.decoder)(codes)
        return jnp.sum(((decoded if operator is None else decoded @ operator) - rows) ** 2)

    def step(count: Array, carry: Any) -> Any:
        codes, state = carry
        update, state = adam.update(jax.grad(loss)(codes), state)
        size = rate * (1 + jnp.cos(jnp.pi * count / steps)) / 2 if cosine else rate
        return scheme.codebook.project(codes - size * update), state

    return jax.lax.fori_loop(0, steps, step, (codes, adam.init(codes)))[0]


@functools.partial(jax.jit, static_argnames=("widths", "activation", "batch"))
def train(
    rows: Float[Array, "rows d"],
    widths: tuple[int, ...],
    activation: str,
    batch: int,
    rate: float,
    code_rate: float,
    epochs: int,
) -> jc.Scheme:
    """Adam with a cosine schedule on a sigmoid network, and on one code per row in the unit ball.

    The codes start as whitened principal scores, and only a batch's own codes and moments move.
    """
    key, ball = jax.random.key(0), jc.sets.Ball(widths[0])
    network = jc.decoders.MLP(widths, key=key, activation=activation, final_activation="sigmoid")
    mean = rows.mean(0)
    last = {**network.layers[-1], "bias": jax.scipy.special.logit(jnp.clip(mean, 0.01, 0.99))}
    network = network.replace(layers=(*network.layers[:-1], last))
    variances, axes = jnp.linalg.eigh(jnp.cov(rows[:4096].T))
    whitening = (axes / jnp.sqrt(variances * ball.dim))[:, -ball.dim :]
    codes = ball.project(0.5 * (rows - mean) @ whitening)
    adam, per_epoch = optax.scale_by_adam(b2=0.99), len(rows) // batch

    def loss(network: Any, codes: Array, rows: Array) -> Array:
        return jnp.sum((jax.vmap(network)(codes) - rows) ** 2) / batch

    def epoch(number: Array, carry: Any) -> Any:
        def step(carry: Any, which: Array) -> Any:
            network, state, codes, moments = carry
            done = state.count / (epochs * per_epoch)
            share = jnp.minimum(done / 0.03 + 0.01, (1 + jnp.cos(jnp.pi * done)) / 2)
            gradient, slopes = jax.grad(loss, (0, 1))(network, codes[which], rows[which])
            update, state = adam.update(gradient, state)
            network = jax.tree.map(lambda w, u: w - share * rate * u, network, update)
            move, own = adam.update(slopes, optax.ScaleByAdamState(number, *moments[:, which]))
            codes = codes.at[which].set(ball.project(codes[which] - share * code_rate * move))
            return (network, state, codes, moments.at[:, which].set(jnp.stack(own[1:]))), None

        order = jax.random.permutation(jax.random.fold_in(key, number), len(rows))
        return jax.lax.scan(step, carry, order[: per_epoch * batch].reshape(-1, batch))[0]

    start = network, adam.init(network), codes, jnp.zeros((2, *codes.shape))
    network, _, codes, _ = jax.lax.fori_loop(0, epochs, epoch, start)
    return jc.Scheme(ball, network, starts=codes[:2048])
