"""Sets, decoders, solvers and learners as a user writes them, from public names alone."""

import jax
import jax.numpy as jnp

import jaxcode as jc
from jaxcode.extend import Solution, static


class Cube(jc.sets.Set):
    """The required members alone, with a projection that only suits one point."""

    dim: int
    half: float = 1.0
    convex = True

    @property
    def max_norm(self):
        return self.half * self.dim**0.5

    def project(self, x):
        return jnp.stack([jnp.clip(entry, -self.half, self.half) for entry in x])


class SupportedCube(Cube):
    def support(self, v):
        return self.half * jnp.abs(v).sum()


class Signs(jc.sets.Set):
    dim: int = static()
    convex: bool = False

    @property
    def max_norm(self):
        return self.dim**0.5

    @property
    def sizes(self):
        return (2,) * self.dim

    def project(self, x):
        return jnp.where(x > 0, 1.0, -1.0)

    def members(self, indices, dtype):
        return 2 * indices - 1

    def locate(self, x):
        return (x > 0).astype(int)


class Squashed(jc.decoders.Decoder):
    weight: jax.Array
    activation: str = "tanh"

    def __call__(self, code):
        return getattr(jnp, self.activation)(code @ self.weight)

    def as_layers(self):
        return (jc.extend.dense_layer(self.weight, None, self.activation),)

    def with_layers(self, layers):
        return self.replace(weight=layers[0].kernel)


class Symmetric(jc.decoders.Decoder):
    """Its weights are tied: each row reads the same backwards."""

    half: jax.Array

    def __call__(self, code):
        return code @ self.affine_form()[0]

    def affine_form(self):
        weight = jnp.concatenate([self.half, self.half[:, ::-1]], 1)
        return weight, jnp.zeros_like(weight[0])


class Constant(jc.solvers.Solver):
    value: float = 0.0
    converged: bool = static(default=False)

    def prepare(self, scheme, spec):
        return jnp.full(scheme.codebook.dim, self.value, spec.dtype)

    def solve(self, scheme, prepared, batch):
        codes = jnp.tile(prepared, (len(batch.rows), 1)) if batch.init is None else batch.init
        return Solution.of(codes, self.converged, 0)


class Means(jc.extend.Learner):
    """Lloyd's algorithm, with steps that are `rate` times the usual ones."""

    rate: float = 1.0

    def init(self, scheme, rows, key):
        return scheme.decoder.weight

    def statistics(self, state, batch):
        weights = jax.nn.one_hot(batch.codes, len(state)) * batch.shares[:, None]
        return weights.sum(0), weights.T @ batch.rows

    def update(self, state, statistics):
        masses, sums = statistics
        means = jnp.where(masses[:, None] > 0, sums / masses[:, None], state)
        return state + self.rate * (means - state)

    def scheme(self, state):
        return jc.Scheme(jc.sets.Basis(len(state)), jc.decoders.Linear(state))
