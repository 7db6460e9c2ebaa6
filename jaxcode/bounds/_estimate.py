"""Covering and packing counts of a sample, by farthest-first traversal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode._arguments import float_array
from jaxcode._core import Pytree, is_traced, kernel, magnitude, namespace, public
from jaxcode._core.display import columns_table
from jaxcode._encoding import decode
from jaxcode._rows import Rows, for_training, is_narrowed, less
from jaxcode._scheme import Scheme
from jaxcode.decoders import Decoder
from jaxcode.sets import Ball


class CoveringEstimate(Pytree):
    """Counts for a sample, at each radius. The class that it was drawn from may need more.

    Attributes:
        covering: this many members came within the radius of all the others.
        packing: this many members have disjoint balls of the radius, so no cover has fewer.
    """

    radii: Float[Array, "..."]
    covering: Int[Array, "..."]
    packing: Int[Array, "..."]

    def _repr_html_(self) -> str | None:
        return columns_table("CoveringEstimate", self._summary())


@public
def estimate_covering(
    sample: Float[ArrayLike, "members ..."] | Sequence[Decoder | Scheme],
    radii: Float[ArrayLike, "..."],
    *,
    codes: Float[ArrayLike, "codes k"] | None = None,
) -> CoveringEstimate:
    """Estimate covering numbers from a sample of points or of decoders, at many radii at once.

    It uses farthest-first traversal, which takes one pass over the sample for each member of the
    finest cover. It works under `jit`, where a bad radius or a member that is not finite gives
    counts of -1.

    Args:
        sample: rows, at Euclidean distances; or a list of decoders or schemes.
        radii: of any shape.
        codes: for decoders, where to compare them. Their distance is the largest |f(h) - g(h)|.

    Returns:
        A `CoveringEstimate`, with counts of the shape of `radii`. The sample's covering number lies
        between `packing` and `covering`; that of the class that it came from may be larger.

    References:
        Gonzalez (1985), Clustering to minimize the maximum intercluster distance.

    >>> counts = estimate_covering(jnp.arange(9.0), [1.0, 4.0, 8.0])
    >>> counts.covering.tolist(), counts.packing.tolist()
    ([5, 2, 1], [3, 1, 1])
    """
    maps = isinstance(sample, Sequence) and any(isinstance(m, Decoder | Scheme) for m in sample)
    if maps != (codes is not None):
        raise ValueError("codes must be given with a list of decoders or schemes, and only then")
    if codes is None:
        rows = Rows.of(sample, "sample").whole()
        if not is_traced(rows):
            rows = less(rows := for_training(rows), rows.origin).whole()
        points = float_array("sample", rows.values)
        points = points.reshape(len(points), 1, -1)
    else:
        probes = Rows.of(codes, "codes").whole().values
        if probes.ndim != 2:
            raise ValueError(f"codes must have shape (codes, k), not {probes.shape}")
        outputs = [_outputs(member, probes) for member in sample]  # type: ignore[union-attr]
        if len({each.shape for each in outputs}) > 1:
            raise ValueError("the decoders of the sample must all give rows of one length")
        # Schemes that keep an origin give float64, whose differences float32 can hold.
        stacked = namespace(*outputs).stack(outputs)
        stacked = stacked - stacked[:1] if is_narrowed(stacked) else stacked
        points = float_array("the decoders' output", stacked)
    sizes = float_array("radii", radii)
    if not is_traced(sizes) and np.any(np.asarray(sizes) < 0):
        raise ValueError(f"radii must not be negative, but are {radii}")
    return _traverse(points, sizes)


def _outputs(member: Any, codes: Any) -> Float[Array, "codes d"]:
    scheme = member if isinstance(member, Scheme) else Scheme(Ball(codes.shape[1]), member)
    return decode(scheme, codes).reshape(len(codes), -1)


@kernel
def _traverse(points: Float[Array, "members codes d"], radii: Array) -> CoveringEstimate:
    """Add the farthest member each time. Its distance from those before it never grows.

    So the members that were added from beyond r are more than r apart, and cover within r.
    """
    unit = magnitude(points - points[:1])
    finest = jnp.nanmin(radii, initial=jnp.inf)

    def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, distances, gaps = state
        farthest = jnp.argmax(distances)
        squares = jnp.sum(((points - points[farthest][None]) / unit) ** 2, 2)
        nearer = jnp.minimum(distances, unit * jnp.sqrt(jnp.max(squares, 1)))
        return count + 1, nearer, gaps.at[count].set(distances[farthest])

    zeros = jnp.zeros(len(points), points.dtype)
    _, _, gaps = lax.while_loop(
        lambda state: (jnp.max(state[1]) > finest) & (state[0] < len(points)),
        add,
        jax.tree.map(jnp.asarray, (0, zeros + jnp.inf, zeros)),
    )
    covering, packing = (jnp.searchsorted(-gaps, -factor * radii) for factor in (1, 2))
    valid = (radii >= 0) & jnp.isfinite(jnp.sum(points * 0))
    return CoveringEstimate(radii, jnp.where(valid, covering, -1), jnp.where(valid, packing, -1))
