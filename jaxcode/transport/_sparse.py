"""Sinkhorn's iterations on the few pairs that a sweep found, over-relaxed and with momentum."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxcode._core import choose, segment_summer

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


def _scaler(
    indices: Pairs, a: Float[Array, " n"], b: Float[Array, " m"]
) -> Callable[[Pairs], tuple[Array, Array, Array]]:
    """For a kernel on these pairs: the scalings after a burst, and the mass out of place."""
    onto_x = segment_summer(indices.by_column.ravel(), len(a))
    onto_y = segment_summer(indices.by_row.ravel(), len(b))

    def scale(kernel: Pairs) -> tuple[Array, Array, Array]:
        def at_x(v: Array) -> Array:
            own = jnp.sum(kernel.by_row * _at(v, indices.by_row), 0)
            return own + onto_x((kernel.by_column * v[None]).ravel())

        def at_y(u: Array) -> Array:
            own = jnp.sum(kernel.by_column * _at(u, indices.by_column), 0)
            return own + onto_y((kernel.by_row * u[None]).ravel())

        def iterate(_: int, scalings: tuple[Array, Array]) -> tuple[Array, Array]:
            u, v = scalings
            v = _relaxed(v, b, at_y(u))
            return _relaxed(u, a, at_x(v)), v

        u, v = lax.fori_loop(0, _BURST, iterate, (jnp.ones_like(a), jnp.ones_like(b)))
        return u, v, jnp.sum(jnp.abs(v * at_y(u) - b))

    return scale


def _relaxed(scaling: Array, wanted: Array, reached: Array) -> Array:
    """The next scaling, over-relaxed but held back where that would lower the dual objective."""
    # If the pairs cannot carry the masses, the scalings would grow without end.
    plain = jnp.where(wanted > 0, jnp.clip(wanted / reached, 1 / _WIDEST, _WIDEST), 1)
    step = jnp.clip(jnp.log(plain / scaling), -1, 1)
    return plain * jnp.exp((_RELAXATION - 1) * step / (1 + jnp.maximum(step, 0) / 3))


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
    scale = _scaler(indices, a, b)

    def masses(f: Array, g: Array, epsilon: Array) -> Pairs:
        def mass(most: Array, cost: Array, f: Array, g: Array) -> Array:
            return most * jnp.exp(jnp.minimum((f + g - cost) / epsilon, 30))  # Far from overflow.

        return jax.tree.map(mass, capacity, reduced, *indices.ends(f, g))

    def burst(now: Balanced) -> Balanced:
        epsilon = jnp.maximum(last, first * 0.6**now.bursts)
        df, dg = (jnp.maximum(now.run - 1, 0) / (now.run + 2) * move for move in now.moves)
        u, v, misplaced = scale(masses(now.f + df, now.g + dg, epsilon))
        df, dg = df + epsilon * jnp.log(u), dg + epsilon * jnp.log(v)
        error = jnp.where(epsilon > last, jnp.inf, misplaced)
        onward = (a @ (jnp.log(u) * df) + b @ (jnp.log(v) * dg) > 0) & (error < 1.5 * now.error)
        run = jnp.where(onward, now.run + 1, 0)
        new = Balanced(now.f + df, now.g + dg, (df, dg), run, now.bursts + 1, error)
        overshot = (now.run > 1) & (a @ df + b @ dg < 0) & (error > 2 * now.error)
        return choose(overshot, now._replace(run=0 * run, bursts=new.bursts), new)

    zero = jnp.zeros_like(first)
    f, g = jnp.zeros_like(a), jnp.zeros_like(b)
    start = Balanced(f, g, (f, g), zero, zero, zero + jnp.inf)
    end = lax.while_loop(lambda now: (now.bursts < _MOST_BURSTS) & (now.error > goal), burst, start)
    return end, masses(end.f, end.g, last)
