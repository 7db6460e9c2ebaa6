"""Column weights and a prior as plain least squares, so that every solver takes them.

With weights w, noise v and whitening A, the objective is the squared distance between
(f(h) sqrt(w), (h - mean) A sqrt(v)) and (z sqrt(w), 0).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxcode._core import Mask, cast_floats, is_traced, is_tracing
from jaxcode._prior import Prior, whitened
from jaxcode._scheme import Scheme, affine_parts, is_affine, is_linear
from jaxcode.decoders import Decoder, Linear
from jaxcode.decoders._context import context_part
from jaxcode.decoders._penalised import Penalised
from jaxcode.losses._loss import column_weights, family
from jaxcode.sets._set import structure


class _Extended(Decoder):
    scheme: Scheme

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, " extended"]:
        return _extended(self.scheme, self.scheme.row(code), code)

    def _context_part(self) -> Any:
        return context_part(self.scheme.decoder)


def is_restated(scheme: Scheme) -> bool:
    """Whether solvers are given another scheme in this one's place."""
    return family(scheme.loss) == "squared" and not (scheme.loss is None and scheme.prior is None)


def least_squares_form(scheme: Scheme, dtype: DTypeLike) -> Scheme:
    """The scheme that solvers are given. It has the same codes, and is linear if this one is."""
    if not is_restated(scheme):
        return scheme
    inner = scheme.replace(starts=None)
    if not is_affine(scheme):
        return Scheme(scheme.codebook, _Extended(inner), None, scheme.starts, None, scheme.encoder)
    k = scheme.codebook.dim
    on_host = is_linear(scheme) and not (is_traced(scheme) or is_tracing())
    xp: Any = np if on_host else jnp
    inner = jax.device_get(inner) if on_host else cast_floats(inner, dtype)
    zero = xp.zeros(k, dtype)
    if is_linear(scheme) and structure(scheme.codebook).is_sparse and _is_diagonal(inner.prior):
        weight, offset = affine_parts(inner)
        ridges = _extended(_centred(inner), offset, zero + 1, xp)[-k:]
        arrays = _weighted(inner, weight, xp), ridges, _extended(inner, offset, zero, xp)
        return Scheme(scheme.codebook, Penalised(*(array.astype(dtype) for array in arrays)))
    identity = xp.eye(k, dtype=dtype)
    atoms, bias = (
        affine_parts(inner) if is_linear(scheme) else (jax.vmap(inner.row)(identity), None)
    )
    bias = xp.zeros(scheme.width, dtype) if bias is None else bias
    slopes = inner if inner.prior is None else _centred(inner)
    parts = _extended(slopes, atoms, identity, xp), _extended(inner, bias, zero, xp)
    return Scheme(scheme.codebook, Linear(*(part.astype(dtype) for part in parts)))


def extended_rows(scheme: Scheme, rows: Float[Array, "rows d"], mask: Mask) -> tuple[Array, Mask]:
    """The rows and the mask that go with `least_squares_form`."""
    if not is_restated(scheme):
        return rows, mask
    rows = _weighted(scheme, rows, jnp)
    if (prior := scheme.prior) is None:
        return rows, mask
    extra = (
        (0, 0),
        (0, scheme.codebook.dim if prior.whitening is None else prior.whitening.shape[-1]),
    )
    return jnp.pad(rows, extra), None if mask is None else jnp.pad(mask, extra, constant_values=1)


def _is_diagonal(prior: Prior | None) -> bool:
    return prior is not None and (prior.whitening is None or prior.whitening.ndim == 1)


def _centred(scheme: Scheme) -> Scheme:
    assert scheme.prior is not None
    return scheme.replace(prior=scheme.prior.replace(mean=None))


def _weighted(scheme: Scheme, rows: Any, xp: Any) -> Any:
    weights = column_weights(scheme.loss)
    return rows if weights is None else rows * xp.broadcast_to(xp.sqrt(weights), rows.shape)


def _extended(scheme: Scheme, outputs: Any, codes: Any, xp: Any = jnp) -> Any:
    outputs = _weighted(scheme, outputs, xp)
    if (prior := scheme.prior) is None:
        return outputs
    return xp.concatenate([outputs, xp.sqrt(prior.noise) * whitened(prior, codes)], -1)
