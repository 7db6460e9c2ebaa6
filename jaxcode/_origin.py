"""A scheme's origin: the offset of its outputs, which is kept and taken out in float64.

A decoder stays in the data's own coordinates. One that was learned from rows far from 0 holds the
arrays that place its outputs, such as a bias or the centres, as NumPy's float64. Kernels are given
the scheme and the rows less that origin, which float32 can hold. So code that knows nothing of the
origin gets the same scheme, only with fewer digits.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxcode._core import is_traced
from jaxcode._rows import Origin, medians
from jaxcode._scheme import Scheme
from jaxcode._union import parts_in
from jaxcode.decoders._decoder import offset_fields
from jaxcode.losses._loss import column_weights, family
from jaxcode.sets import Set
from jaxcode.sets._domain import centred_domain
from jaxcode.sets._set import structure

_CLEAR = 4  # Centres share an offset if their median is this many deviations from 0.
Node = TypeVar("Node")


def can_move(scheme: Scheme) -> bool:
    """Whether moving the rows and the scheme's outputs together changes no code and no error."""
    if family(scheme.loss) not in ("squared", "huber") or not is_movable(scheme.domain):
        return False
    if parts := parts_in(scheme):
        return all(map(can_move, parts))
    return bool(offset_fields(scheme.decoder, scheme.codebook))


def is_movable(domain: Set | None) -> bool:
    """Whether a domain can follow its rows. Of the built-in sets, only a box has no fixed place."""
    return domain is None or (structure(domain).is_box and not is_traced(domain))


def origin_of(scheme: Scheme) -> Origin | None:
    """The origin that the scheme keeps, if it keeps one."""
    last = scheme
    while parts := parts_in(last):
        last = parts[-1]
    names = offset_fields(last.decoder, last.codebook)
    place = getattr(last.decoder, names[0]) if names else None
    if not (isinstance(place, np.ndarray) and place.dtype == np.float64 and can_move(scheme)):
        return None
    if place.ndim < 2:
        return np.broadcast_to(place, (scheme.width,))
    middle = medians(place)
    return np.where(abs(middle) > _CLEAR * medians(abs(place - middle)), middle, 0)


def centred(scheme: Scheme, origin: Origin | None, dtype: DTypeLike = np.float32) -> Scheme:
    """The scheme for rows less this origin. In float32, it keeps no origin of its own."""
    return scheme if origin is None else _moved(scheme, -origin, dtype)


def uncentred(scheme: Scheme, origin: Origin | None) -> Scheme:
    """A scheme for rows less this origin, as one for the rows themselves, which keeps it."""
    return scheme if origin is None else _moved(scheme, origin, np.float64)


def keeping_digits(leaf: Any) -> Any:
    """A float64 leaf as a NumPy array. With x64 off, JAX would narrow its own at any time."""
    return jax.device_get(leaf) if getattr(leaf, "dtype", None) == np.float64 else leaf


def _moved(scheme: Scheme, offset: Float[np.ndarray, " d"], dtype: Any) -> Scheme:
    def plus(step: np.ndarray) -> Callable[[Any], Any]:
        def add(array: Any) -> Any:
            array = np.zeros(step.shape, np.float32) if array is None else array
            if is_traced((array, step)):
                return array + jnp.broadcast_to(step, jnp.broadcast_shapes(step.shape, array.shape))
            return (np.asarray(array, float) + step).astype(dtype)

        return add

    decoder, encoder = scheme.decoder, scheme.encoder
    if parts := parts_in(scheme):
        decoder = _with(decoder, parts=tuple(_moved(part, offset, dtype) for part in parts))
    else:
        decoder = _mapped(decoder, offset_fields(decoder, scheme.codebook), plus(offset))
    if encoder is not None:  # It reads the rows as solvers do: times the roots of the weights.
        weights = column_weights(scheme.loss) if family(scheme.loss) == "squared" else None
        scales = (
            1
            if weights is None
            else (weights if is_traced(weights) else np.float64(weights)) ** 0.5
        )
        names = ("centre",) if encoder.witnesses is None else ("centre", "witnesses")
        encoder = _mapped(encoder, names, plus(offset * scales))
    domain = scheme.domain
    domain = centred_domain(domain, -offset) if is_movable(domain) else domain
    return _with(scheme, decoder=decoder, encoder=encoder, domain=domain)


def _mapped(node: Node, names: tuple[str, ...], function: Callable[[Any], Any]) -> Node:
    return _with(node, **{name: function(getattr(node, name)) for name in names})


def _with(node: Node, **fields: Any) -> Node:
    """A copy that has not been through its constructor, which would cast the arrays."""
    node = copy.copy(node)
    vars(node).update(fields)
    return node
