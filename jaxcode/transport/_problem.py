"""Two weighted clouds in their own units, and plans between them."""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcode._core import epsilon, profile

PAIRS_PER_CALL = 2**29  # Visited between returns to the host, where Ctrl-C is heard.

Orders: TypeAlias = tuple[Int[Array, " n"], Int[Array, " m"]]  # A permutation of each cloud.


class Cloud(NamedTuple):
    """Points near the origin, of about unit size, and their masses, which sum to 1."""

    points: Float[Array, "n d"]
    masses: Float[Array, " n"]

    @property
    def squares(self) -> Float[Array, " n"]:
        return jnp.sum(self.points**2, 1)


class Plan(NamedTuple):
    """Mass on some pairs of points. A pair may be listed more than once."""

    sources: Int[Array, " pairs"]
    targets: Int[Array, " pairs"]
    masses: Float[Array, " pairs"]

    def gaps(self, x: Cloud, y: Cloud) -> Float[Array, "pairs d"]:
        return x.points[self.sources] - y.points[self.targets]


class Outcome(NamedTuple):
    """Bounds on W_p in the clouds' units, a guess between them, and the plan behind the upper."""

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    estimate: Float[Array, ""]
    plan: Plan
    vanishes: Bool[Array, ""]  # Whether the plan's own cost is no more than rounding.


def pair_off(first: Float[Array, " n"], second: Float[Array, " m"], orders: Orders) -> Plan:
    """Pair off two clouds' masses in these orders, given their running totals in them."""
    sides = (jnp.arange(len(first) + len(second)) < len(first)).astype(jnp.int32)
    cuts, sides = lax.sort_key_val(jnp.concatenate([first, second]), sides)
    sources = jnp.cumsum(sides, dtype=jnp.int32) - sides
    targets = jnp.arange(len(cuts), dtype=jnp.int32) - sources
    masses = jnp.diff(jnp.minimum(cuts, jnp.minimum(first[-1], second[-1])), prepend=0)
    return Plan(
        orders[0][jnp.minimum(sources, len(first) - 1)],
        orders[1][jnp.minimum(targets, len(second) - 1)],
        masses,
    )


def in_parts(plan: Plan, width: int) -> Plan:
    """The plan cut into parts to scan over, whose points of this width fit in a cache."""
    size = min(len(plan.masses), max(256, profile().chunk_numbers // width))
    return Plan(*(jnp.pad(own, (0, -len(own) % size)).reshape(-1, size) for own in plan))


def root(cost: Array, p: int) -> Array:
    """A distance from its p-th power."""
    return jnp.sqrt(cost) if p == 2 else cost


def product_rounding(points: Float[Array, "n d"]) -> float:
    """|x|^2 + |y|^2 - 2 <x, y> is within this times |x|^2 + |y|^2 of |x - y|^2.

    That includes the rounding of the points, when they were centred and scaled.
    """
    return (points.shape[1] + 8) * epsilon(points)


def power(squares: Array, p: int) -> Array:
    """Distances to the power p, from their squares."""
    return squares if p == 2 else jnp.sqrt(squares)


def scramble(values: Array, seed: Array | int) -> Array:
    """Whole numbers that look random, and take far less to compile than a JAX generator."""
    x = values.astype(jnp.uint32) + jnp.asarray(seed, jnp.uint32) * jnp.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # Those of MurmurHash3's finaliser.
        x = (x ^ (x >> 16)) * jnp.uint32(multiplier)
    return x ^ (x >> 15)


def uniform(count: int, seed: Array | int, like: Array) -> Float[Array, " count"]:
    """Scrambled numbers in (0, 1), of the type of `like`."""
    return ((scramble(jnp.arange(count), seed) >> 9).astype(like.dtype) + 0.5) / 2**23
