"""A coding scheme, and decoding with it."""

import copy
import functools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxcode._arguments import float_array, whole
from jaxcode._core import Pytree, cast_floats, kernel, public, static
from jaxcode._rows import (
    Hashes,
    Rows,
    Source,
    as_array,
    as_source,
    map_rows,
    row_shape,
    same_shape,
    working_type,
)
from jaxcode.decoders import Decoder
from jaxcode.sets import Set
from jaxcode.sets._domain import check_domain

_REMEMBERED_FITS = 4  # A scheme that is trained again and again keeps the hashes of so many fits.


class Scheme(Pytree):
    """A compact codebook H and a decoder f. A row z is encoded by minimising |z - f(h)|^2 over H.

    Attributes:
        codebook: the set H.
        decoder: the function f of one code.
        domain: a convex set in which flattened rows lie. Outputs are projected onto it.
        starts: codes from which searches begin; by default, a fixed sample of the codebook.
        row_shape: the shape of a decoded row; by default, that of the decoder's output.
    """

    codebook: Set
    decoder: Decoder
    domain: Set | None = None
    starts: Float[Array, "starts k"] | None = None
    row_shape: tuple[int, ...] | None = static(default=None)
    # Hashes of a sample of each fit's training rows, for certificates to recognise them by. They
    # are no field, so they change neither the pytree's structure nor what is compiled for it.
    _training_hashes: ClassVar[tuple[Hashes, ...]] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.codebook, Set):
            raise ValueError(f"codebook must be one of jaxcode.sets, not {self.codebook!r}")
        if not isinstance(self.decoder, Decoder):
            raise ValueError(
                f"decoder must be one of jaxcode.decoders, not {self.decoder!r}; "
                "wrap your own function with from_function"
            )
        dim = self.codebook.dim
        if self.decoder._code_dim not in (None, dim):
            raise ValueError(
                f"the decoder takes codes of length {self.decoder._code_dim}, "
                f"but the codebook has dim {dim}"
            )
        width = math.prod(self._output_shape)
        if self.row_shape is not None:
            sizes = np.atleast_1d(self.row_shape)
            self._set(row_shape=tuple(whole("each size in row_shape", size) for size in sizes))
            if math.prod(self.row_shape) != width:
                raise ValueError(f"row_shape {self.row_shape} does not hold {width} outputs")
        if self.domain is not None:
            check_domain(self.domain, width, convex=True)
        if self.starts is not None:
            starts = float_array("starts", self.starts)
            if starts.ndim != 2 or starts.shape[1] != dim or len(starts) == 0:
                raise ValueError(f"starts must have shape (starts, {dim}), not {starts.shape}")
            self._set(starts=starts)

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with some fields changed."""
        changed = super().replace(**changes)
        changed._set(_training_hashes=self._training_hashes)
        return changed

    def _trained_on(self, *samples: Hashes) -> Self:
        """A copy that also remembers these samples of training rows."""
        newest_first = {own.tobytes(): own for own in (*self._training_hashes, *samples)[::-1]}
        marked = copy.copy(self)
        marked._set(_training_hashes=tuple(newest_first.values())[:_REMEMBERED_FITS][::-1])
        return marked

    @functools.cached_property
    def _output_shape(self) -> tuple[int, ...]:
        code = jax.ShapeDtypeStruct((self.codebook.dim,), jnp.float32)
        try:
            return _call.eval_shape(self.decoder, code).shape
        except TypeError as error:
            raise ValueError(
                f"the decoder fails on a code of length {self.codebook.dim}: {error}"
            ) from error

    @property
    def _shape(self) -> tuple[int, ...]:
        """The shape of a row."""
        return self._output_shape if self.row_shape is None else self.row_shape

    @property
    def _width(self) -> int:
        """The number of entries in a row."""
        return math.prod(self._shape)

    def _row(self, code: Float[Array, " k"]) -> Float[Array, " d"]:
        """The flat row for one code."""
        return self._confine(self.decoder(code), code.dtype)

    def _member(self, indices: Int[Array, " factors"], dtype: Any) -> Float[Array, " d"]:
        """The flat row for the member of a finite codebook that these indices name."""
        codebook = lax.stop_gradient(self.codebook)
        return self._confine(self.decoder._member(codebook, indices, dtype), dtype)

    def _confine(self, output: Array, dtype: Any) -> Float[Array, " d"]:
        row = jnp.asarray(output, dtype).reshape(-1)
        # The domain is a declared fact, so it gets no gradient.
        return row if self.domain is None else lax.stop_gradient(self.domain)._project(row)

    def _origin(self, dtype: Any) -> Float[Array, " k"]:
        """The member of the codebook nearest to 0."""
        return self.codebook._project(jnp.zeros(self.codebook.dim, dtype))

    def _start_codes(self, dtype: Any, least: int = 1) -> Float[Array, "starts k"]:
        """At least `least` members of the codebook from which to search; the last is `_origin`."""
        stored = jnp.zeros((0, self.codebook.dim)) if self.starts is None else self.starts
        wanted = least if len(stored) else max(least, usual_starts(self._width + self.codebook.dim))
        parts = [stored, jnp.zeros((1, self.codebook.dim))]
        if wanted > len(stored) + 1:
            parts.insert(1, self.codebook._sample(jax.random.key(0), wanted - len(stored) - 1))
        return self.codebook._project(jnp.concatenate([part.astype(dtype) for part in parts]))

    def _rows(self, data: Any, name: str = "data", *, empty: bool = False) -> Rows:
        """`data`, checked against the shape of this scheme's rows."""
        shape = self._shape
        rows = as_source(data, name, shape, empty=empty)
        array = not isinstance(rows, Source)
        if array and rows.shape == (0,):
            return rows.reshape(0, *shape)
        if not same_shape(row_shape(rows), shape):
            single = array and rows.size == math.prod(shape)
            raise ValueError(
                f"the rows of {name} have shape {row_shape(rows)}, but the scheme's have shape "
                f"{shape}" + (f"; for a single row, pass {name}[None]" if single else "")
            )
        return rows


def usual_starts(width: int) -> int:
    """How many starts to keep for rows of this width: fewer where decoding them takes 64 MB."""
    return min(1024, max(16, 2**24 // width))


def check_scheme(scheme: Any) -> None:
    """Raise unless `scheme` is a `Scheme`."""
    if not isinstance(scheme, Scheme):
        hint = "; pass its .scheme" if hasattr(scheme, "scheme") else ""
        raise ValueError(f"scheme must be a Scheme, not {type(scheme).__name__}{hint}")


@jax.jit
def _call(decoder: Decoder, code: Float[Array, " k"]) -> Array:
    return jnp.asarray(cast_floats(decoder, code.dtype)(code))


@public
def decode(scheme: Scheme, codes: Float[ArrayLike, "*batch k"]) -> Float[Array, "..."]:
    """The row f(h) for each code h on the last axis, projected onto the scheme's domain.

    Args:
        scheme: the decoder and its domain.
        codes: of shape (*batch, k). They are not projected onto the codebook.

    Returns:
        An array of shape (*batch, *row_shape).

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Ball(1), jc.decoders.Linear([[2.0, 4.0]]), jc.sets.Box(2))
    >>> jc.decode(scheme, [[0.125], [0.5]]).tolist()
    [[0.25, 0.5], [1.0, 1.0]]
    """
    check_scheme(scheme)
    if hasattr(type(codes), "codes"):
        raise ValueError(f"codes must be an array, not {type(codes).__name__}; pass its .codes")
    array, dim = as_array(codes, "codes"), scheme.codebook.dim
    if array.shape[-1:] != (dim,):
        raise ValueError(f"codes must have a last axis of {dim}, not shape {array.shape}")
    flat, width = array.reshape(-1, dim), max(dim, scheme._width)
    rows = map_rows(_decode_chunk, scheme.replace(starts=None), [flat], working_type(flat), width)
    return rows.reshape(array.shape[:-1] + scheme._shape)


@kernel
def _decode_chunk(scheme: Scheme, count: Array, codes: Float[Array, "rows k"]) -> Array:
    rows = jax.vmap(cast_floats(scheme, codes.dtype)._row)(codes)
    return rows.reshape(len(codes), *scheme._shape)
