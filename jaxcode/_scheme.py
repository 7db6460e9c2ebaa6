"""A coding scheme, and what other packages ask of one: its rows, its starts and its form."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxcode._arguments import float_array, whole
from jaxcode._core import (
    CACHE_NUMBERS,
    Mask,
    Pytree,
    cast_floats,
    dependent_numbers,
    dependent_operations,
    expect_work,
    has_users_part,
    is_integer,
    is_traced,
    profile,
    static,
)
from jaxcode._core.display import Tabulated
from jaxcode._encoder import Encoder
from jaxcode._prior import Prior
from jaxcode._rows import (
    Labels,
    Rows,
    Trained,
    as_labels,
    expect_rows,
    in_blocks_of,
    require_shape,
)
from jaxcode.decoders import Decoder
from jaxcode.decoders._context import (
    context_part,
    given,
    is_pointwise,
    takes_context,
)
from jaxcode.decoders._decoder import decoding_cost, has_affine_form, is_block_diagonal, is_built_in
from jaxcode.decoders._quantizer import Quantizer, as_quantizer
from jaxcode.losses import Loss
from jaxcode.losses._loss import column_weights, loss_in_columns, total_loss
from jaxcode.losses._standard import as_loss, takes_logits
from jaxcode.sets import Set
from jaxcode.sets._codes import Codes
from jaxcode.sets._domain import check_domain
from jaxcode.sets._set import domain_in_columns, nearest_to_zero

_REMEMBERED_FITS = 4  # A scheme that is trained again and again keeps the hashes of so many fits.
_OBJECTIVE_ARRAYS = 4  # Of a row's size: the row, its residual, and their counterparts going back.
_NO_CONTEXT = (
    "the scheme's decoder takes a context beside the code. Pass context=, with a leading axis of "
    "rows, to encode, decode, risk, fit, training, impute, anomaly_scores, posterior or a held-out "
    "certificate; other functions take no such scheme"
)
T = TypeVar("T")


class Scheme(Pytree, Tabulated):
    """A compact codebook H and a decoder f. A row z is encoded by minimising |z - f(h)|^2 over H.

    Attributes:
        codebook: the set H.
        decoder: the function f of one code, and perhaps of its row's context.
        domain: a convex set in which flattened rows lie. Outputs are projected onto it, unless they
            are logits.
        starts: codes from which searches begin; by default, a fixed sample of the codebook.
        row_shape: the shape of a decoded row; by default, that of the decoder's output.
        encoder: what `prepare` learned, or None. It is dropped with the starts, or if a size
            changes, and is passed over while the decoder or the starts are not those that it saw.
        loss: what the error measures: one of `jaxcode.losses`, or its name. None is squared error.
        prior: the law of the codes and the noise, which learners record. Only `impute`,
            `anomaly_scores` and `prior=True` use it. `replace` drops it if k changes.
        columns: the label of each entry of a row, by which a table's columns are matched.
            `replace` drops them if the row's length changes.
    """

    codebook: Set
    decoder: Decoder
    domain: Set | None = None
    starts: Float[Array, "starts k"] | None = None
    row_shape: tuple[int, ...] | None = static(default=None)
    encoder: Encoder | None = None
    loss: Loss | None = None
    prior: Prior | None = None
    columns: Labels | None = static(default=None)
    # Hashes of a sample of each fit's training rows, for certificates to recognise them by. They
    # are no field, so they change neither the pytree's structure nor what is compiled for it.
    _training_hashes: ClassVar[tuple[Trained, ...]] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.codebook, Set):
            raise ValueError(f"codebook must be one of jaxcode.sets, not {self.codebook!r}")
        if not isinstance(self.decoder, Decoder):
            raise ValueError(
                f"decoder must be one of jaxcode.decoders, not {self.decoder!r}; "
                "wrap your own function with from_function"
            )
        dim = self.codebook.dim
        if self.decoder.code_dim not in (None, dim):
            raise ValueError(
                f"the decoder takes codes of length {self.decoder.code_dim}, "
                f"but the codebook has dim {dim}"
            )
        if self.row_shape is not None:
            sizes = np.atleast_1d(self.row_shape)
            self._set(row_shape=tuple(whole("each size in row_shape", size) for size in sizes))
        if self.starts is not None:
            starts = float_array("starts", self.starts)
            if starts.ndim != 2 or starts.shape[1] != dim or len(starts) == 0:
                raise ValueError(f"starts must have shape (starts, {dim}), not {starts.shape}")
            self._set(starts=starts)
        if self.encoder is not None and not isinstance(self.encoder, Encoder):
            raise ValueError(f"encoder must come from jaxcode.prepare, not {self.encoder!r}")
        self._set(loss=as_loss(self.loss))
        if self.prior is not None:
            if not isinstance(self.prior, Prior):
                raise ValueError(f"prior must be a jaxcode.Prior, not {self.prior!r}")
            if self.prior.dim not in (None, dim):
                raise ValueError(f"the prior is for codes of length {self.prior.dim}, not {dim}")
        if needs_context(self):  # The rest is checked once a context has set the row's length.
            self._set(encoder=None)
        else:
            self._check_width(math.prod(self._output_shape or ()))

    def _check_width(self, width: int) -> None:
        if self.row_shape is not None and math.prod(self.row_shape) != width:
            raise ValueError(f"row_shape {self.row_shape} does not hold {width} outputs")
        if self.domain is not None:
            check_domain(self.domain, width, convex=True)
        if self.encoder is not None and (
            self.starts is None or not self.encoder.fits(len(self.starts), self.codebook.dim, width)
        ):
            self._set(encoder=None)
        if (weights := column_weights(self.loss)) is not None and weights.shape != (width,):
            raise ValueError(f"the loss has {weights.size} weights, but a row has {width} entries")
        if self.columns is not None:
            if len(labels := as_labels(self.columns, "columns")) != width:
                raise ValueError(f"columns must be {width} different labels, not {len(labels)}")
            domain = self.domain and domain_in_columns(self.domain, labels)
            self._set(columns=labels, domain=domain, loss=loss_in_columns(self.loss, labels))

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with some fields changed."""
        if changes.keys() & {"codebook", "decoder"} and (self.prior or self.columns):
            plain = super().replace(**changes | {"prior": None, "columns": None})
            stale = {"prior": plain.codebook.dim != self.codebook.dim}
            has_widths = not (needs_context(plain) or needs_context(self))
            stale["columns"] = has_widths and plain.width != self.width
            changes = {name: None for name in stale if stale[name]} | changes
        return super().replace(**changes)._remember(self._training_hashes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the pickles of earlier releases hold hashes, which were taken with no origin."""
        self._set(**state)
        self._remember(tuple(Trained(own) for own in state.get("_training_hashes", ())))

    def _summary(self) -> dict[str, Any]:
        return super()._summary() | {"columns": self.columns and len(self.columns)}

    def _remember(self, hashes: tuple[Trained, ...]) -> Self:
        """Mark a scheme that nobody else holds yet."""
        self._set(_training_hashes=hashes)
        return self

    @functools.cached_property
    def _output_shape(self) -> tuple[int, ...] | None:
        """None if that depends on a context."""
        code = jax.ShapeDtypeStruct((self.codebook.dim,), jnp.float32)
        try:
            return _call.eval_shape(self.decoder, code).shape
        except TypeError as error:
            if takes_context(self.decoder):
                return None
            raise ValueError(
                f"the decoder fails on a code of length {self.codebook.dim}: {error}\n"
                "A decoder is written in JAX and returns one array. from_function calls "
                "fn(params, code). In a subclass of Decoder, a field for a size, a switch or a "
                "function needs jaxcode.extend.static()"
            ) from error

    @property
    def decoded_shape(self) -> tuple[int, ...]:
        """The shape of a row: `row_shape`, or else that of the decoder's output."""
        if self._output_shape is None:
            raise ValueError(_NO_CONTEXT)
        return self._output_shape if self.row_shape is None else self.row_shape

    @property
    def width(self) -> int:
        """The number of entries in a row."""
        return math.prod(self.decoded_shape)

    def row(self, code: Float[Array, " k"]) -> Float[Array, " d"]:
        """The flat row f(h) for one code, projected onto the domain. `decode` takes a batch."""
        code = code if is_traced(code) else float_array("code", code, finite=False)
        return self._confine(self.decoder(code), code.dtype)

    def error(
        self, code: Float[Array, " k"], row: Float[Array, " d"], mask: Mask = None
    ) -> Float[Array, ""]:
        """|z - f(h)|^2, or the scheme's loss, for one code and one flat row with its mask."""
        return total_loss(self.loss, self.row(code), jnp.asarray(row), mask)

    def _confine(self, output: Array, dtype: DTypeLike) -> Float[Array, " d"]:
        row = jnp.asarray(output, dtype).reshape(-1)
        return row if (domain := output_domain(self)) is None else domain.project(row)


def output_domain(scheme: Scheme) -> Set | None:
    """The set onto which outputs are projected."""
    return None if takes_logits(scheme.loss) else scheme.domain


def needs_context(scheme: Scheme) -> bool:
    """Whether the decoder takes a context, and has not been told its form."""
    return scheme._output_shape is None


def objective(
    scheme: Scheme, code: Float[Array, " k"], row: Float[Array, " d"], mask: Mask
) -> Float[Array, ""]:
    """What a search minimises: the error, and the penalty of any prior that is left on."""
    error, prior = scheme.error(code, row, mask), scheme.prior
    return error if prior is None else error + prior.noise * prior.surprise(code)


def unannotated(scheme: Scheme) -> Scheme:
    """The scheme without its prior and its columns, so that kernels do not depend on them."""
    if scheme.prior is None and scheme.columns is None:
        return scheme
    plain = copy.copy(scheme)
    vars(plain).update(prior=None, columns=None)
    return plain


def require_squared(scheme: Scheme, job: str) -> None:
    """Raise unless the scheme's error is plain squared distance."""
    check_scheme(scheme)
    if scheme.loss is not None:
        weighted = " with weights" * (column_weights(scheme.loss) is not None)
        raise ValueError(
            f"{job} is proved only for plain squared error, but the scheme's loss is "
            f"{type(scheme.loss).__name__}{weighted}; certify takes any bounded loss"
        )


def usual_starts(width: int) -> int:
    """How many starts to keep for rows of this width: fewer if they take much memory."""
    return min(1024, max(16, CACHE_NUMBERS // width))


def check_scheme(scheme: object) -> None:
    """Raise unless `scheme` is a `Scheme`."""
    if not isinstance(scheme, Scheme):
        hint = "; pass its .scheme" if hasattr(scheme, "scheme") else ""
        raise ValueError(f"scheme must be a Scheme, not {type(scheme).__name__}{hint}")


@jax.jit
def _call(decoder: Decoder, code: Float[Array, " k"]) -> Array:
    return jnp.asarray(cast_floats(decoder, code.dtype)(code))


def activations(scheme: Scheme) -> int:
    """About the most numbers that one row's error and its gradient hold."""
    own = _OBJECTIVE_ARRAYS * scheme.width + scheme.codebook.dim
    if is_built_in(scheme.decoder) and is_affine(scheme):
        return own
    return own + dependent_numbers(*_program(scheme))


def operations(scheme: Scheme) -> int:
    """About how many arithmetic operations decode one code."""
    return dependent_operations(*_program(scheme))


def _program(scheme: Scheme) -> tuple[Any, list[bool]]:
    """The decoder's program, and which of its inputs is the code."""
    code = jax.ShapeDtypeStruct((scheme.codebook.dim,), jnp.float32)
    program = _call.trace(scheme.decoder, code).jaxpr.jaxpr
    return program, [False] * (len(program.invars) - 1) + [True]


def over_rows(scheme: Scheme, function: Callable[..., T], *arrays: Array | None) -> T:
    """`jax.vmap` for a function that decodes one code, on as many rows at a time as fit."""
    count = len(jax.tree.leaves(arrays)[0])
    most = profile().fitting(activations(scheme), count)
    return in_blocks_of(lambda block: jax.vmap(function)(*block), arrays, most)


def decode_rows(
    scheme: Scheme, codes: Codes, dtype: DTypeLike, context: Float[Array, "rows c"] | None = None
) -> Float[Array, "rows d"]:
    """The flat rows for a chunk of codes, in either form."""

    def decode(code: Array, context: Array | None) -> Array:
        own = given(scheme, context)
        return member_row(own, code, dtype) if is_integer(codes) else own.row(code)

    return over_rows(scheme, decode, codes, context)


def member_row(
    scheme: Scheme, indices: Int[Array, " factors"], dtype: DTypeLike
) -> Float[Array, " d"]:
    """The flat row for the member of a finite codebook that these indices name."""
    return scheme._confine(scheme.decoder.decode_member(scheme.codebook, indices, dtype), dtype)


def start_codes(scheme: Scheme, dtype: DTypeLike, least: int = 1) -> Float[Array, "starts k"]:
    """At least `least` members of the codebook from which to search. The last is nearest to 0."""
    codebook = scheme.codebook
    stored = np.zeros((0, codebook.dim)) if scheme.starts is None else scheme.starts
    wanted = least if len(stored) else max(least, usual_starts(scheme.width + codebook.dim))
    origin = nearest_to_zero(codebook, dtype)[None]
    parts = [codebook.project(stored.astype(dtype))] if len(stored) else []
    if wanted > len(stored) + 1:
        parts.append(codebook.sample(jax.random.key(0), wanted - len(stored) - 1).astype(dtype))
    return jnp.concatenate([*parts, origin])


def require_columns(learned: Scheme, rows: Rows) -> None:
    """Raise unless a scheme from the user's learner is for these rows, with their columns."""
    require_shape(rows.values, rows.name, learned.decoded_shape)
    if learned.columns and rows.columns and learned.columns != rows.columns:
        raise ValueError("the learner's scheme must keep the columns of data, in their order")


def training_hashes(scheme: Scheme) -> tuple[Trained, ...]:
    """A sample of the rows of each fit that the scheme remembers, the oldest first."""
    return scheme._training_hashes


def trained_on(scheme: Scheme, *samples: Trained) -> Scheme:
    """A copy that also remembers these samples of training rows."""
    newest_first = {
        (own.hashes if own.centred is None else own.centred).tobytes(): own
        for own in (*scheme._training_hashes, *samples)[::-1]
    }
    return copy.copy(scheme)._remember(tuple(newest_first.values())[:_REMEMBERED_FITS][::-1])


def is_linear(scheme: Scheme) -> bool:
    """Whether the scheme is an affine map. Projection onto a domain would bend it."""
    return scheme.domain is None and has_affine_form(scheme.decoder)


def is_affine(scheme: Scheme) -> bool:
    """As `is_linear`, but the matrix may also be stored in blocks."""
    return is_linear(scheme) or (scheme.domain is None and is_block_diagonal(scheme.decoder))


def affine_parts(scheme: Scheme) -> tuple[Float[Array, "k d"], Float[Array, " d"]]:
    """A linear scheme's atoms and bias."""
    form = scheme.decoder.affine_form()
    assert form is not None
    return form


def quantizer_of(scheme: Scheme) -> Quantizer:
    """A quantizer's decoder."""
    decoder = as_quantizer(scheme.decoder)
    assert decoder is not None
    return decoder


def expect_job(scheme: Scheme, rows: Rows, *, once: bool = False) -> None:
    """Declare a job with this scheme on these rows. An encoding goes over them `once`.

    A scheme that has been prepared is meant for many calls. A small job is one array of at most
    8,192 rows, each of which decodes in 2^14 multiplications, or 2^16 if the decoder is nonlinear.
    One pass of a nonlinear decoder is small too, if all its rows together take at most 2^27.
    """
    if as_quantizer(scheme.decoder):  # Its search is all loops, which need the optimiser.
        return expect_work(None, 0, linear=False)
    k = scheme.codebook.dim
    cost = max(decoding_cost(scheme.decoder), k * scheme.width)
    if is_pointwise(scheme.decoder):  # Its weights serve again at every point.
        cost, once = operations(scheme), False
    expect_rows(rows, cost, k, linear=is_affine(scheme), once=once and scheme.encoder is None)


def is_all_built_in(scheme: Scheme) -> bool:
    """Whether no code of the user's is in the decoder, the codebook, the domain or the loss."""
    decoder = scheme.decoder
    own = is_built_in(decoder) or (as_quantizer(decoder) and not has_users_part(decoder))
    own = own or (context_part(decoder) is decoder and is_pointwise(decoder))
    return bool(own) and not has_users_part((scheme.codebook, scheme.domain, scheme.loss))
