"""Centres that follow a stream of activations, by moving averages, and never stay dead."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxcode._arguments import nonnegative
from jaxcode._core import (
    Pytree,
    add_at,
    choose,
    divide,
    finite_rows,
    is_traced,
    magnitude,
    public,
    static_kernel,
    where,
)
from jaxcode._core.display import Tabulated
from jaxcode._encoding import as_activations, encode
from jaxcode._rows import as_array, gathered
from jaxcode._scheme import Scheme, affine_parts, check_scheme, is_linear
from jaxcode.decoders import Linear
from jaxcode.losses._loss import column_weights, family
from jaxcode.sets._set import structure

_PATIENCE = 16  # A centre is dead once it has had no row while the average one had so many,
_LEAST_UPDATES = 2  # over at least so many updates.


class Centres(Pytree, Tabulated):
    """A finite codebook as `update_centres` carries it.

    Attributes:
        scheme: the centres as they stand, for `layer`.
        masses: the weight of each centre's recent rows; 0 if it has just been replaced.
    """

    scheme: Scheme
    masses: Float[Array, " k"]
    _idle: Float[Array, " k"]  # The share of its patience that each has used up.
    _decay: Float[Array, ""]


@public
def init_centres(scheme: Scheme, *, decay: float = 0.9) -> Centres:
    """Prepare to train a scheme's centres on rows that are seen once, such as activations.

    Args:
        scheme: a `Basis` with a `Linear` decoder, as `kmeans` gives. Random centres will do.
        decay: the share of its earlier rows' weight that a centre keeps at each update.

    Returns:
        The `Centres` before any update.
    """
    check_scheme(scheme)
    are_centres = structure(scheme.codebook).is_one_hot and is_linear(scheme)
    if not (are_centres and family(scheme.loss) == "squared"):
        raise ValueError(
            "init_centres needs a Basis, a Linear decoder, squared error and no domain; other "
            "schemes learn from the gradient of layer's errors"
        )
    if not is_traced(kept := nonnegative("decay", decay)) and kept > 1:
        raise ValueError(f"decay must be at most 1, not {decay}")
    weight, bias = affine_parts(scheme)
    centres = jnp.asarray(weight + bias[None])
    centres = centres.astype(jnp.promote_types(centres.dtype, jnp.float32))
    plain = scheme.replace(decoder=Linear(centres), row_shape=scheme.decoded_shape, prior=None)
    masses, idle = jnp.zeros((2, len(centres)), centres.dtype)
    return Centres(plain, masses, idle, jnp.asarray(kept, centres.dtype))


@public
def update_centres(
    state: Centres,
    x: Float[ArrayLike, "*batch d"],
    *,
    weights: Float[ArrayLike, " *batch"] | None = None,
    indices: Int[ArrayLike, " *batch"] | None = None,
    axis_name: Hashable | None = None,
) -> Centres:
    """Move each centre to the moving average of its rows, and replace those that have had none.

    A centre is dead after two updates or more in which it had no row while the average centre had
    16. It becomes one of these rows, drawn in proportion to their errors. There is no gradient.

    Args:
        state: from `init_centres` or an earlier update.
        x: rows with any leading axes, as for `layer`.
        weights: one for each row. A row that has the weight 0, or is not finite, changes nothing.
        indices: those that `layer` gave for `x` with `state.scheme`, which spares a second search.
        axis_name: inside `shard_map` or `pmap`, the axis over which the batch is divided. Every
            shard then gets the same state. Under `jit`, a sharded batch needs none.

    Returns:
        The new `Centres`.

    >>> import jaxcode as jc
    >>> start = jc.Scheme(jc.sets.Basis(2), jc.decoders.Linear([[0.0], [99.0]]))
    >>> state = init_centres(start)
    >>> for _ in range(60):
    ...     state = update_centres(state, jnp.tile(jnp.array([[1.0], [5.0]]), (16, 1)))
    >>> sorted(state.scheme.decoder.weight.round(1).ravel().tolist())
    [1.0, 5.0]
    """
    if not isinstance(state, Centres):
        raise ValueError(f"state must come from init_centres, not be a {type(state).__name__}")
    rows, batch = as_activations(state.scheme, x)
    state, rows = lax.stop_gradient((state, rows))
    labels = _per_row(indices, "indices", batch)
    if labels is None:
        labels = encode(state.scheme, rows).indices
    elif labels.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, not {labels.dtype}")
    shares = _per_row(weights, "weights", batch)
    if shares is not None and not is_traced(shares) and not np.all(np.asarray(shares) >= 0):
        raise ValueError("weights must be numbers that are not negative")
    arrays = jax.tree.map(gathered, (rows, labels, shares))
    return _update(state, *arrays, axis_name=axis_name) if len(rows) else state


def _per_row(value: ArrayLike | None, name: str, batch: tuple[int, ...]) -> Any:
    if value is None:
        return None
    if (array := as_array(value, name)).shape != batch:
        raise ValueError(f"{name} must have x's leading shape {batch}, not {array.shape}")
    return array.reshape(math.prod(batch))


@static_kernel("axis_name")
def _update(
    state: Centres, rows: Array, labels: Array, weights: Array | None, axis_name: Hashable | None
) -> Centres:
    def total(local: Any) -> Any:
        return local if axis_name is None else lax.psum(local, axis_name)

    centres = affine_parts(state.scheme)[0]
    k, dtype = len(centres), centres.dtype
    rows = rows.reshape(len(rows), -1).astype(dtype)
    weights = jnp.ones(len(rows), dtype) if weights is None else weights.astype(dtype)
    counted = (weights > 0) & finite_rows(rows * weights[:, None]) & (labels >= 0) & (labels < k)
    weights, labels = where(counted, lax.stop_gradient(weights), 0), where(counted, labels, 0)
    # Sums of residuals, unlike sums of rows, lose no digits to an offset.
    residuals = where(counted[:, None], rows - centres[labels], 0)
    mass = total(add_at(jnp.zeros(k, dtype), labels, weights))
    pull = total(add_at(jnp.zeros_like(centres), labels, weights[:, None] * residuals))
    count = total(jnp.sum(counted, dtype=dtype))

    masses = state._decay * state.masses + mass
    centres = centres + divide(pull, masses[:, None])
    idle = where(
        mass > 0, 0, state._idle + jnp.minimum(count / (_PATIENCE * k), 1 / _LEAST_UPDATES)
    )
    scales = column_weights(state.scheme.loss)
    squares = residuals**2 if scales is None else residuals**2 * scales[None]
    drawn, is_drawn = _draws(rows, weights * jnp.sum(squares, 1), idle >= 1, axis_name)
    replaced = total(is_drawn.astype(jnp.int32)) > 0
    centres = choose(replaced, total(choose(is_drawn, drawn, jnp.zeros((), dtype))), centres)
    scheme = state.scheme.replace(decoder=Linear(centres))
    new = Centres(scheme, where(replaced, 0, masses), where(replaced, 0, idle), state._decay)
    return choose(count > 0, new, state)


def _draws(
    rows: Float[Array, "rows d"],
    chances: Float[Array, " rows"],
    dead: Bool[Array, " k"],
    axis_name: Hashable | None,
) -> tuple[Float[Array, "k d"], Bool[Array, " k"]]:
    """A row for each dead centre, by systematic sampling, and whether this shard holds it.

    A row serves one centre at most, and the others wait for the next batch.
    """
    first: Any = 0
    if axis_name is not None:
        first = lax.axis_index(axis_name) * len(rows)
        chances = lax.all_gather(chances, axis_name, tiled=True)
    edges = jnp.cumsum(chances / magnitude(chances))
    ranks, count = jnp.cumsum(dead, dtype=edges.dtype), jnp.sum(dead, dtype=edges.dtype)
    own, earlier = (
        jnp.searchsorted(edges, divide(ranks - back, count) * edges[-1], side="right")
        for back in (0.5, 1.5)
    )
    is_new = dead & ((own != earlier) | (ranks == 1)) & (chances[own] > 0)
    return rows[own - first], is_new & (own >= first) & (own < first + len(rows))
