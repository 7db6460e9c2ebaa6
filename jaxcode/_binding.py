"""Bind a scheme to the user's rows: to their columns' labels, and their form of context."""

from typing import Any

from jaxtyping import PyTree

from jaxcode._rows import Context, Data, Form, Rows, as_array
from jaxcode._scheme import Scheme, check_scheme
from jaxcode.decoders._context import (
    InContext,
    accepts_context,
    as_context,
    context_part,
    is_pointwise,
)
from jaxcode.losses._loss import loss_in_columns
from jaxcode.sets._set import domain_in_columns


def with_rows(
    scheme: Scheme, data: Data, name: str = "data", *, context: PyTree = None, **options: Any
) -> tuple[Scheme, Rows]:
    """`Rows.of` for this scheme; and the scheme, for their labels and their form of context."""
    scheme, found = with_context(scheme, context, data)
    if found is not None:
        options |= {"context": found, "like": f"the decoder, where a context is {found.form},"}
    if is_pointwise(scheme.decoder) and len(shape := scheme.decoded_shape) == 2:
        mask = options.get("mask")
        if isinstance(mask, list) or hasattr(mask, "__array__"):
            mask = as_array(mask, "mask")
            is_by_point = mask.shape[1:] == shape[:1]  # It then serves for every channel.
            options["mask"] = mask[..., None] if is_by_point else options["mask"]
    rows = Rows.of(data, name, shape=scheme.decoded_shape, columns=scheme.columns, **options)
    if rows.columns is None or scheme.columns is not None:
        return scheme, rows
    domain = scheme.domain and domain_in_columns(scheme.domain, rows.columns)
    loss = loss_in_columns(scheme.loss, rows.columns)
    is_same = domain is scheme.domain and loss is scheme.loss
    return scheme if is_same else scheme.replace(domain=domain, loss=loss), rows


def with_context(
    scheme: Scheme, context: PyTree, data: Data = None
) -> tuple[Scheme, Context | None]:
    """The scheme for the user's context, or for the one that `Rows` carry; and the former."""
    check_scheme(scheme)
    if context is None:
        return in_context(scheme, data.form if isinstance(data, Rows) else None), None
    found = Context.of(as_context(out_of_context(scheme).decoder, context))
    return in_context(scheme, found.form), found


def in_context(scheme: Scheme, form: Form | None) -> Scheme:
    """The scheme for rows whose contexts have this form, if they have any. See `given`."""
    part = context_part(scheme.decoder)
    if form is None or (part is not None and part.form == form):
        return scheme
    decoder = scheme.decoder if part is None else part.decoder
    if not accepts_context(decoder):
        raise ValueError(
            "context was given, but the decoder takes a code alone. One that takes a context is "
            "called as fn(params, code, context), or as module(codes, context)"
        )
    try:
        Scheme(scheme.codebook, InContext(decoder, form))
    except Exception as error:  # flax has classes of its own for arrays of the wrong shape.
        cause = error.__cause__ if isinstance(error.__cause__, TypeError) else error
        raise ValueError(f"the decoder fails where a row's context is {form}: {cause}") from cause
    try:
        return scheme.replace(
            decoder=InContext(decoder, form), encoder=None, columns=scheme.columns
        )
    except ValueError as error:
        raise ValueError(f"where a row's context is {form}, {error}") from None


def out_of_context(scheme: Scheme) -> Scheme:
    """The scheme that the user knows, from one for a form of context."""
    part = context_part(scheme.decoder)
    return scheme if part is None else scheme.replace(decoder=part.decoder)
