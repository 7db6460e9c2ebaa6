"""ott's Sinkhorn iterations, on the few pairs that a sweep found."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxcode._core import choose

with warnings.catch_warnings():  # ott imports JAXopt, which announces its own retirement.
    warnings.simplefilter("ignore", DeprecationWarning)
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.acceleration import Momentum
    from ott.solvers.linear.sinkhorn import Sinkhorn

_BURST = 16  # Iterations between absorptions of the scalings into the potentials.
_MOST_BURSTS = 40  # Between sweeps.
_RELAXATION = 1.85  # 1 is the plain iteration, and from 2 up it would not converge.
_WIDEST = 1e8  # The most that one burst may scale a point's mass by.


class Pairs(NamedTuple):
    """A number for each partner of each x, and one for each partner of each y."""

    by_row: Shaped[Array, "row_slots n"]
    by_column: Shaped[Array, "column_slots m"]

    def ends(self, f: Array, g: Array) -> tuple["Pairs", "Pairs"]:
        """For pairs of indices: the value of f at each pair's x, and that of g at its y."""
        return (
            Pairs(jnp.broadcast_to(f[None], self.by_row.shape), _at(f, self.by_column)),
            Pairs(_at(g, self.by_row), jnp.broadcast_to(g[None], self.by_column.shape)),
        )

    @property
    def turned(self) -> "Pairs":
        return Pairs(self.by_column, self.by_row)

    def flat(self) -> Array:
        return jnp.concatenate([self.by_row.ravel(), self.by_column.ravel()])


def _at(values: Array, indices: Array) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def least_by_row(indices: Pairs, values: Pairs) -> Float[Array, " n"]:
    """For each x, the least value among its pairs."""
    return jnp.min(values.by_row, 0).at[indices.by_column].min(values.by_column)


@jax.tree_util.register_pytree_node_class
class _Sparse(Geometry):
    """A Gibbs kernel that is 0 except on some pairs."""

    def __init__(self, indices: Pairs, kernel: Pairs) -> None:
        super().__init__(epsilon=1.0)
        self.indices, self.kernel = indices, kernel

    @property
    def shape(self) -> tuple[int, int]:
        return self.kernel.by_row.shape[1], self.kernel.by_column.shape[1]

    @property
    def dtype(self) -> jnp.dtype:
        return self.kernel.by_row.dtype

    def apply_kernel(self, vec: Array, eps: float | None = None, axis: int = 0) -> Array:
        indices, kernel = (x if axis == 1 else x.turned for x in (self.indices, self.kernel))
        own = jnp.sum(kernel.by_row * _at(vec, indices.by_row), 0)
        return own.at[indices.by_column].add(
            kernel.by_column * vec[None], mode="promise_in_bounds", wrap_negative_indices=False
        )

    def update_scaling(
        self, scaling: Array, marginal: Array, iteration: Array | None = None, axis: int = 0
    ) -> Array:
        # If the pairs cannot carry the masses, the scalings would grow without end.
        reached = self.apply_kernel(scaling, axis=axis)
        return jnp.where(marginal > 0, jnp.clip(marginal / reached, 1 / _WIDEST, _WIDEST), 1)

    def tree_flatten(self) -> tuple[tuple[Pairs, Pairs], None]:
        return (self.indices, self.kernel), None

    @classmethod
    def tree_unflatten(cls, structure: None, children: tuple[Pairs, Pairs]) -> "_Sparse":
        return cls(*children)


class _Relaxed(Momentum):
    """Over-relaxation, held back where a full overshoot would lower the dual objective."""

    def __call__(
        self, weight: float, value: Array, new_value: Array, lse_mode: bool = True
    ) -> Array:
        step = jnp.clip(jnp.log(new_value / value), -1, 1)
        return new_value * jnp.exp((weight - 1) * step / (1 + jnp.maximum(step, 0) / 3))


@jax.tree_util.register_pytree_node_class
class _Burst(Sinkhorn):
    """A fixed number of iterations. ott rebuilds solvers, and would drop a plain momentum."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(
            lse_mode=False, inner_iterations=_BURST, min_iterations=_BURST, max_iterations=_BURST
        )
        self.momentum = _Relaxed(value=_RELAXATION, inner_iterations=_BURST)


class Balanced(NamedTuple):
    """Where the iterations stand."""

    f: Float[Array, " n"]  # Changes to the potentials.
    g: Float[Array, " m"]
    moves: tuple[Array, Array]  # Their last ones.
    run: Float[Array, ""]  # Bursts since the momentum was last dropped.
    bursts: Float[Array, ""]
    error: Float[Array, ""]  # The mass that is out of place.


def balance(
    indices: Pairs,
    reduced: Pairs,
    a: Float[Array, " n"],
    b: Float[Array, " m"],
    first: Array,
    last: Array,
    goal: Array,
) -> tuple[Balanced, Pairs]:
    """Scale the masses min(a, b) exp(-reduced / epsilon) of the pairs towards the marginals.

    Epsilon falls from `first` to `last`, and the iterations go on until the error is under `goal`.
    After each burst the scalings are absorbed into the potentials, so they never overflow. The
    potentials keep momentum from burst to burst, which carries mass over long distances sooner.
    """
    capacity = jax.tree.map(jnp.minimum, *indices.ends(a, b))

    def masses(f: Array, g: Array, epsilon: Array) -> Pairs:
        def mass(most: Array, cost: Array, f: Array, g: Array) -> Array:
            return most * jnp.exp(jnp.minimum((f + g - cost) / epsilon, 30))  # Far from overflow.

        return jax.tree.map(mass, capacity, reduced, *indices.ends(f, g))

    def burst(now: Balanced) -> Balanced:
        epsilon = jnp.maximum(last, first * 0.6**now.bursts)
        df, dg = (jnp.maximum(now.run - 1, 0) / (now.run + 2) * move for move in now.moves)
        geometry = _Sparse(indices, masses(now.f + df, now.g + dg, epsilon))
        with jax.numpy_rank_promotion("allow"):
            result = _Burst()(LinearProblem(geometry, a, b), (jnp.ones_like(a), jnp.ones_like(b)))
        df, dg = df + epsilon * result.f, dg + epsilon * result.g
        error = jnp.where(epsilon > last, jnp.inf, result.errors[-1])
        onward = (a @ (result.f * df) + b @ (result.g * dg) > 0) & (error < 1.5 * now.error)
        run = jnp.where(onward, now.run + 1, 0)
        new = Balanced(now.f + df, now.g + dg, (df, dg), run, now.bursts + 1, error)
        overshot = (now.run > 1) & (a @ df + b @ dg < 0) & (error > 2 * now.error)
        return choose(overshot, now._replace(run=0 * run, bursts=new.bursts), new)

    zero = jnp.zeros_like(first)
    f, g = jnp.zeros_like(a), jnp.zeros_like(b)
    start = Balanced(f, g, (f, g), zero, zero, zero + jnp.inf)
    end = lax.while_loop(lambda now: (now.bursts < _MOST_BURSTS) & (now.error > goal), burst, start)
    return end, masses(end.f, end.g, last)
