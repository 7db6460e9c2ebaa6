"""Sums by label that round alike in every run, and are not slowed by a crowded label."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcode._core.device import profile
from jaxcode._core.numerics import choose


def segment_summer(
    labels: Int[Array, " n"], count: int
) -> Callable[[Float[Array, "n ..."]], Float[Array, "count ..."]]:
    """`jax.ops.segment_sum` for these labels, which must lie from 0 to under `count`.

    An accelerator sorts them once, and then adds neighbours in a tree: Hillis and Steele's scan.
    """
    if profile().scatter_adds:
        return lambda values: jax.ops.segment_sum(values, labels, count, mode="promise_in_bounds")
    places = jnp.arange(len(labels), dtype=jnp.int32)
    ordered, order = lax.sort_key_val(labels, places)
    everyone = jnp.arange(count, dtype=labels.dtype)
    ends = jnp.maximum(jnp.searchsorted(ordered, everyone, "right") - 1, 0)

    def double(level: Array, sums: Array) -> Array:
        earlier = places - (1 << level)
        same = (earlier >= 0) & (ordered[earlier] == ordered)
        return choose(same, sums + sums[earlier], sums)

    def summed(values: Array) -> Array:
        sums = lax.fori_loop(0, (len(labels) - 1).bit_length(), double, values[order])[ends]
        return choose(ordered[ends] == everyone, sums, jnp.zeros_like(sums))

    return summed


def add_at(
    totals: Float[Array, "count ..."], labels: Int[Array, " n"], values: Float[Array, "n ..."]
) -> Float[Array, "count ..."]:
    """`totals.at[labels].add(values)`, for labels that serve only once."""
    if profile().scatter_adds:
        return totals.at[labels].add(values)
    return totals + segment_summer(labels, len(totals))(values)
