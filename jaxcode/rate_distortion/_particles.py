"""Blahut-Arimoto for real rows, with reproduction points that move and a rate that is held."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import divide, kernel

_BLOCK_DISTANCES = 2**19  # As many as stay in cache.


class Source(NamedTuple):
    """Centred rows of about unit size, in blocks. Padding has no share."""

    rows: Float[Array, "blocks size d"]
    shares: Float[Array, "blocks size"]

    @classmethod
    def of(
        cls, rows: Float[np.ndarray, "n d"], shares: Float[np.ndarray, " n"], partners: int
    ) -> "Source":
        """Cut the rows so that a block's distances to `partners` points stay in cache."""
        blocks = -(-len(rows) * partners // _BLOCK_DISTANCES)
        spare = -len(rows) % blocks
        rows, shares = np.pad(rows, ((0, spare), (0, 0))), np.pad(shares, (0, spare))
        return cls(rows.reshape(blocks, -1, rows.shape[1]), shares.reshape(blocks, -1))  # type: ignore[arg-type]


class Particles(NamedTuple):
    """The channel that sends a row z to point j in proportion to exp(logs_j - beta |z - y_j|^2)."""

    points: Float[Array, "m d"]
    logs: Float[Array, " m"]
    beta: Float[Array, ""]


class Observed(NamedTuple):
    """What a channel achieves."""

    rate: Float[Array, ""]  # Its divergence from the particles' law, which bounds its information.
    distortion: Float[Array, ""]
    scatter: Float[Array, ""]  # The mean variance of a row's squared distance.
    masses: Float[Array, " m"]
    pulls: Float[Array, "m d"]

    @classmethod
    def nothing(cls, particles: Particles) -> "Observed":
        zero = jnp.zeros_like(particles.beta)
        return cls(zero, zero, zero, 0 * particles.logs, 0 * particles.points)


def squared_distances(u: Float[Array, "n d"], v: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """From differences in a few dimensions, and from a product in more."""
    if u.shape[1] <= 4:
        first, *rest = ((u[:, i, None] - v[None, :, i]) ** 2 for i in range(u.shape[1]))
        return sum(rest, first)
    return jnp.maximum(jnp.sum(u**2, 1)[:, None] + jnp.sum(v**2, 1)[None] - 2 * u @ v.T, 0)


def observe(source: Source, particles: Particles) -> tuple[Observed, Float[Array, "blocks size"]]:
    """The channel's figures, and for each row minus the log of its normalising sum."""
    particles = particles._replace(logs=jax.nn.log_softmax(particles.logs))
    points, logs, beta = particles

    def add(total: Observed, block: Source) -> tuple[Observed, Float[Array, " size"]]:
        rows, shares = block
        squares = squared_distances(rows, points)
        nearest = jnp.min(squares, 1)
        beyond = squares - nearest[:, None]
        odds = jnp.exp(logs[None] - beta * beyond)
        totals = jnp.sum(odds, 1)
        mean, square = jnp.sum(odds * beyond, 1) / totals, jnp.sum(odds * beyond**2, 1) / totals
        sums = (
            (shares / totals)[:, None] * jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1)
        ).T @ odds
        seen = Observed(
            rate=shares @ (-jnp.log(totals) - beta * mean),
            distortion=shares @ (nearest + mean),
            scatter=shares @ (square - mean**2),
            masses=sums[-1],
            pulls=sums[:-1].T,
        )
        return jax.tree.map(jnp.add, total, seen), beta * nearest - jnp.log(totals)

    return lax.scan(add, Observed.nothing(particles), source)


def _towards(rate: Array, beta: Array, seen: Observed) -> Array:
    """A Newton step for the beta that gives this rate. The rate's slope in it is beta * scatter."""
    # The limits keep the step short, and beta finite, where the rate no longer responds to it.
    change = (rate - seen.rate) / jnp.maximum(beta**2 * seen.scatter, 1e-6 * rate)
    return jnp.minimum(beta * jnp.exp(jnp.clip(change, -0.5, 0.5)), 1e12)


@kernel
def descend(source: Source, particles: Particles, rate: Array, steps: Array) -> Particles:
    """Move each point to the mean of what it is sent, give it that mass, and correct beta."""
    # Every point keeps a mass, far under that of any row, from which it can return.
    floor = 1e-3 * jnp.min(jnp.where(source.shares > 0, source.shares, 1)) / len(particles.logs)

    def step(_: Array, now: Particles) -> Particles:
        seen, _ = observe(source, now)
        means = divide(seen.pulls, seen.masses[:, None])
        points = jnp.where(seen.masses[:, None] > 1e-30, means, now.points)
        logs = jnp.log(jnp.maximum(seen.masses, jnp.maximum(floor, 1e-20)))
        return Particles(points, logs, _towards(rate, now.beta, seen))

    return lax.fori_loop(0, steps, step, particles)


@kernel
def settle(source: Source, particles: Particles, rate: Array) -> tuple[Particles, Observed, Array]:
    """Correct beta alone, and observe the result."""

    def is_off(state: tuple[Array, Particles, Observed, Array]) -> Array:
        count, _, seen, _ = state
        # Newton's steps are few. A rate that is still off costs tightness, not validity.
        return (count < 8) & (jnp.abs(seen.rate - rate) > 1e-7 * rate)

    def step(
        state: tuple[Array, Particles, Observed, Array],
    ) -> tuple[Array, Particles, Observed, Array]:
        count, now, seen, _ = state
        now = now._replace(beta=jnp.where(count == 0, now.beta, _towards(rate, now.beta, seen)))
        return count + 1, now, *observe(source, now)

    start = jnp.int32(0), particles, Observed.nothing(particles), 0 * source.shares
    return lax.while_loop(is_off, step, start)[1:]
