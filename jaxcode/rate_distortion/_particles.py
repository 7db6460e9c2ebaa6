"""Blahut-Arimoto for real rows, with reproduction points that move and a rate that is held."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcode._core import divide, kernel


class Source(NamedTuple):
    """Centred rows of about unit size, in blocks. Padding has no share."""

    rows: Float[Array, "blocks size d"]
    shares: Float[Array, "blocks size"]

    @classmethod
    def of(cls, rows: np.ndarray, shares: np.ndarray, partners: int) -> "Source":
        """Cut the rows so that a block's distances to `partners` points stay in cache."""
        blocks = -(-len(rows) * partners // 2**19)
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


def squared_distances(u: Float[Array, "n d"], v: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """From differences in a few dimensions, and from a product in more."""
    if u.shape[1] <= 4:
        first, *rest = ((u[:, i, None] - v[None, :, i]) ** 2 for i in range(u.shape[1]))
        return sum(rest, first)
    return jnp.maximum(jnp.sum(u**2, 1)[:, None] + jnp.sum(v**2, 1)[None] - 2 * u @ v.T, 0)


def observe(source: Source, particles: Particles) -> tuple[Observed, Float[Array, "blocks size"]]:
    """The channel's figures, and for each row minus the log of its normalising sum."""
    points, logs, beta = particles.points, jax.nn.log_softmax(particles.logs), particles.beta

    def block(rows: Array, shares: Array) -> tuple[Observed, Array]:
        squares = squared_distances(rows, points)
        nearest = jnp.min(squares, 1)
        beyond = squares - nearest[:, None]
        odds = jnp.exp(logs[None] - beta * beyond)
        totals = jnp.sum(odds, 1)
        mean, square = jnp.sum(odds * beyond, 1) / totals, jnp.sum(odds * beyond**2, 1) / totals
        sums = (
            (shares / totals)[:, None] * jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1)
        ).T @ odds
        figures = -jnp.log(totals) - beta * mean, nearest + mean, square - mean**2
        seen = Observed(*(shares @ own for own in figures), sums[-1], sums[:-1].T)  # type: ignore[call-arg]
        return seen, beta * nearest - jnp.log(totals)

    def add(total: Observed, part: Source) -> tuple[Any, Array]:
        seen, prices = block(*part)
        return jax.tree.map(jnp.add, total, seen), prices

    zero = jnp.zeros_like(beta)
    return lax.scan(add, Observed(zero, zero, zero, 0 * logs, 0 * points), source)


def _towards(rate: Array, beta: Array, seen: Observed) -> Array:
    """A Newton step for the beta that gives this rate. The rate's slope in it is beta * scatter."""
    change = (rate - seen.rate) / jnp.maximum(beta**2 * seen.scatter, 1e-6 * rate)
    return jnp.minimum(beta * jnp.exp(jnp.clip(change, -0.5, 0.5)), 1e12)


@kernel
def descend(source: Source, particles: Particles, rate: Array, steps: Array) -> Particles:
    """Move each point to the mean of what it is sent, give it that mass, and correct beta."""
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

    def step(state: Any) -> Any:
        count, now, seen, _ = state
        now = now._replace(beta=jnp.where(count == 0, now.beta, _towards(rate, now.beta, seen)))
        return count + 1, now, *observe(source, now)

    zero = jnp.zeros_like(rate)
    unseen = Observed(zero, zero, zero, 0 * particles.logs, 0 * particles.points)
    return lax.while_loop(
        lambda state: (state[0] < 8) & (jnp.abs(state[2].rate - rate) > 1e-7 * rate),
        step,
        (jnp.int32(0), particles, unseen, 0 * source.shares),
    )[1:]
