"""A mixture of Gaussians with full covariances, by expectation-maximisation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcode._arguments import generator
from jaxcode._core import SAMPLE_NUMBERS, divide, kernel, magnitude
from jaxcode._learning.alternating.seeding import seed_atoms
from jaxcode._rows import Rows

_MOST_STEPS = 100
_LEAST_GAIN = 1e-3  # In nats per row. A step that gains less is the last.


class Mixture(NamedTuple):
    """A draw from a component is its mean plus its root times a standard normal vector."""

    weights: Float[Array, " components"]
    means: Float[Array, "components k"]
    roots: Float[Array, "components k k"]

    def draw(self, key: PRNGKeyArray, n: int) -> Float[Array, "n k"]:
        """`n` independent points."""
        first, second = jax.random.split(key)
        labels = jax.random.choice(first, len(self.weights), (n, 1), p=self.weights)
        normal = jax.random.normal(second, (n, self.means.shape[1]), self.means.dtype)

        def fill(label: Array, points: Array) -> Array:
            own = self.means[label][None] + normal @ self.roots[label].T
            return jnp.where(labels == label, own, points)

        return lax.fori_loop(0, len(self.weights), fill, normal)


def fit_mixture(
    points: Float[Array, "rows k"],
    shares: Float[Array, " rows"],
    components: int,
    key: PRNGKeyArray,
) -> Mixture:
    """Fit from k-means++ seeds, on a sample if there are very many points."""
    k = points.shape[1]
    random = generator(key)
    if components * k * k > SAMPLE_NUMBERS:
        raise ValueError(
            f"{components} covariances of {k} x {k} have more than {SAMPLE_NUMBERS} entries; "
            "ask for fewer components"
        )
    data = Rows.of(points, weights=shares).sample(random, max(2**15, 50 * k * components))
    seeds = seed_atoms(data, components, np.zeros((0, k), data.dtype), random)
    return _maximise(data.read(slice(None)), data.shares.astype(data.dtype), seeds)


@kernel
def _maximise(
    points: Float[Array, "rows k"],
    shares: Float[Array, " rows"],
    seeds: Float[Array, "components k"],
) -> Mixture:
    components, k = seeds.shape
    centre = (shares @ points)[None]
    points, seeds = points - centre, seeds - centre
    labels = jnp.argmin(lax.map(lambda seed: jnp.sum((points - seed[None]) ** 2, 1), seeds), 0)
    unit = magnitude(points, 0)
    points /= unit
    # Each covariance is given a small share of the whole one, so that none collapses to a point.
    whole = (points.T * shares[None]) @ points
    prior = jnp.sum(shares**2) * whole / components ** (2 / k)
    # These ridges are above float32's rounding, and the second is for entries that never vary.
    floor = 1e-5 * jnp.diag(jnp.diag(whole)) + 1e-12 * jnp.eye(k, dtype=points.dtype)

    def component(claims: Float[Array, " rows"]) -> tuple[Mixture, Array]:
        masses = claims * shares
        weight = jnp.sum(masses)
        mean = divide(masses @ points, weight)
        centred = points - mean[None]
        scatter = (centred.T * masses[None]) @ centred + prior
        covariance = scatter / (weight + jnp.sum(shares**2))
        root = jnp.linalg.cholesky(covariance + floor + 1e-5 * jnp.diag(jnp.diag(covariance)))
        # Rounding can leave a singular covariance indefinite. Its diagonal never is.
        root = jnp.where(
            jnp.isnan(root).any(), jnp.diag(jnp.sqrt(jnp.diag(covariance + floor))), root
        )
        inverse = jax.scipy.linalg.solve_triangular(root, jnp.eye(k, dtype=root.dtype), lower=True)
        heights = -jnp.sum((centred @ inverse.T) ** 2, 1) / 2 - jnp.sum(jnp.log(jnp.diag(root)))
        return Mixture(weight, mean, root), jnp.log(weight) + heights

    def is_rising(state: tuple[Array, Array, Array, Array]) -> Array:
        count, _, _, gain = state
        return (count < _MOST_STEPS) & (gain > _LEAST_GAIN)

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, claims, score, _ = state
        logs = lax.map(lambda own: component(own)[1], claims)
        higher = shares @ jax.nn.logsumexp(logs, 0)
        return count + 1, jax.nn.softmax(logs, 0), higher, higher - score

    claims = jax.nn.one_hot(labels, components, dtype=points.dtype).T
    never = jnp.inf + 0 * unit[0, 0]
    _, claims, _, _ = lax.while_loop(is_rising, step, (jnp.int32(0), claims, -never, never))
    weights, means, roots = lax.map(lambda own: component(own)[0], claims)
    return Mixture(weights, centre + unit * means, unit.T[None] * roots)
