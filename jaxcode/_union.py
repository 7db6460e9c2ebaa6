"""Several schemes as one, whose codes begin with a tag that names a part.

Its range is the union of the parts' ranges. A row is offered to the parts from the last to the
first, until one of them is good enough, and keeps the best code that it was given.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcode._core import Scalar, argmin
from jaxcode._scheme import (
    Scheme,
    affine_parts,
    is_linear,
    member_row,
    trained_on,
    training_hashes,
    unannotated,
)
from jaxcode.decoders import Decoder, Linear
from jaxcode.sets import Basis, Grid, Set
from jaxcode.sets._set import Points, nearest_to_zero, structure


class Tagged(Set):
    """Codes (j, h, 0, ..., 0), where h is a member of `sets[j]`."""

    sets: tuple[Set, ...]

    @property
    def dim(self) -> int:
        return 1 + max(own.dim for own in self.sets)

    @property
    def convex(self) -> bool:
        return False

    @property
    def max_norm(self) -> Scalar:
        norms = jnp.array([own.max_norm for own in self.sets])
        return jnp.max(jnp.hypot(norms, jnp.arange(len(self.sets))))

    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        members = [
            tagged(tag, own.project(x[..., 1 : 1 + own.dim]), self.dim)
            for tag, own in enumerate(self.sets)
        ]
        distances = jnp.stack([jnp.sum((member - x) ** 2, -1) for member in members], -1)
        nearest = argmin(lax.stop_gradient(distances))[..., None]
        return jnp.select([nearest == tag for tag in range(len(members))], members)


class Union(Decoder):
    """Each code is decoded by the part that its tag names.

    Attributes:
        parts: the schemes. A finite one's codes are written as their indices.
        enough: for each part, the error at which a search does not go on to the part before.
    """

    parts: tuple[Scheme, ...]
    enough: tuple[Scalar, ...]

    def __call__(self, code: Float[Array, " k"]) -> Float[Array, " d"]:
        tag = jnp.clip(jnp.round(lax.stop_gradient(code[0])), 0, len(self.parts) - 1)
        chosen = [tag == place for place in range(len(self.parts))]
        rows = [_row(part, code[1:], own) for part, own in zip(self.parts, chosen, strict=True)]
        return jnp.select(chosen, rows, jnp.nan)

    def __repr__(self) -> str:
        return f"Union({len(self.parts)} parts)"


def _row(part: Scheme, code: Float[Array, " k"], chosen: Array) -> Float[Array, " d"]:
    own = part_codes(part, code, chosen)
    return part.row(own) if part.codebook.sizes is None else member_row(part, own, code.dtype)


def part_codes(
    part: Scheme, codes: Float[Array, "*batch k"], chosen: Bool[Array, "*batch"]
) -> Array:
    """The part's own codes or indices, from those of the union without their tags.

    Another part's code may break this decoder, and its NaN would reach the gradient. So where the
    part is not chosen, one of its members stands in.
    """
    written = _written(part.codebook)
    codes = codes[..., : written.dim]
    member = jnp.broadcast_to(nearest_to_zero(written, codes.dtype), codes.shape)
    codes = jnp.where(chosen[..., None], codes, member)
    return codes if part.codebook.sizes is None else written.locate(codes)


def _written(codebook: Set) -> Set:
    return codebook if codebook.sizes is None else Grid(codebook.sizes)


def tagged(tag: int, codes: Float[Array, "*batch k"], dim: int) -> Float[Array, "*batch dim"]:
    """A part's codes as the union's, in the library that holds them."""
    pad = np.pad if isinstance(codes, np.ndarray) else jnp.pad
    leading = [(0, 0)] * (codes.ndim - 1)
    padded = pad(codes, [*leading, (0, dim - 1 - codes.shape[-1])])
    return pad(padded, [*leading, (1, 0)], constant_values=tag)


def union(parts: Sequence[Scheme], enough: Sequence[float] | None = None) -> Scheme:
    """One scheme, with the last part's loss and columns. By default every part is searched."""
    last = parts[-1]
    codebook = Tagged(tuple(_written(part.codebook) for part in parts))
    decoder = Union(tuple(parts), tuple([0.0] * len(parts) if enough is None else enough))
    scheme = Scheme(codebook, decoder, starts=np.zeros((1, codebook.dim), np.float32))  # type: ignore[arg-type]
    return _in_place_of(parts, scheme, last)


def is_centres(scheme: Scheme) -> bool:
    """Whether the scheme is a list of rows, as that of `kmeans` is."""
    return is_linear(scheme) and structure(scheme.codebook).is_one_hot


def merged(parts: Sequence[Scheme], enough: Sequence[float] | None = None) -> Scheme:
    """`union`; but if all parts are centres, one list of them all, which is searched in full."""
    if not all(map(is_centres, parts)):
        return union(parts, enough)
    maps = [tuple(map(np.asarray, affine_parts(part))) for part in parts]
    widest = np.result_type(*(atoms for atoms, _ in maps))
    centres = np.vstack([np.add(atoms, bias, dtype=widest) for atoms, bias in maps])
    return _in_place_of(parts, Scheme(Basis(len(centres)), Linear(centres)), parts[-1])


def _in_place_of(parts: Sequence[Scheme], scheme: Scheme, last: Scheme) -> Scheme:
    shape = last.decoded_shape or None
    scheme = scheme.replace(row_shape=shape, loss=last.loss, columns=last.columns)
    return trained_on(scheme, *(own for part in parts for own in training_hashes(part)))


def parts_in(scheme: Scheme) -> tuple[Scheme, ...]:
    """A union's parts as it holds them; and for any other scheme, none."""
    return scheme.decoder.parts if isinstance(scheme.decoder, Union) else ()


def parts_of(scheme: Scheme) -> tuple[Scheme, ...]:
    """A union's parts as they are searched, under its own loss; and for any other scheme, none."""
    if not isinstance(scheme.decoder, Union):
        return ()
    if scheme.domain is not None or scheme.prior is not None:
        raise ValueError(
            "a union of schemes takes no domain and no prior; each of scheme.decoder.parts has "
            "its own"
        )
    changes = {"loss": scheme.loss, "row_shape": scheme.decoded_shape}
    return tuple(unannotated(part).replace(**changes) for part in scheme.decoder.parts)


def first_searched(scheme: Scheme) -> Scheme:
    """A union's last part, which encodes most rows; any other scheme as it is."""
    parts = parts_of(scheme)
    return first_searched(parts[-1]) if parts else scheme


def require_single(scheme: Scheme, job: str) -> None:
    """Raise if the scheme is a union."""
    if isinstance(scheme.decoder, Union):
        raise ValueError(f"{job} takes no union of schemes; pass scheme.decoder.parts[-1]")
