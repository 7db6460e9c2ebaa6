"""What is to be minimised: a scheme as it is measured, and its rows."""

from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxcode._binding import with_context, with_rows
from jaxcode._core import is_traced, is_tracing
from jaxcode._encoding.operators import Operator, measuring
from jaxcode._origin import can_move, centred, origin_of
from jaxcode._prior import Prior
from jaxcode._rows import (
    Data,
    Glimpse,
    Origin,
    Rows,
    Stored,
    Table,
    as_array,
    as_labels,
    index_of,
    is_narrowed,
    is_table,
    less,
    places_of,
    require_shape,
)
from jaxcode._scheme import Scheme, check_scheme, unannotated
from jaxcode._union import require_single
from jaxcode.decoders._quantizer import as_quantizer
from jaxcode.losses._standard import require_defined


class Problem(NamedTuple):
    """Checked arguments. The scheme has a prior only if the search is to use it."""

    scheme: Scheme
    rows: Rows

    @classmethod
    def of(
        cls,
        scheme: Scheme,
        data: Data,
        name: str = "data",
        *,
        operator: Operator | None = None,
        prior: bool = False,
        **beside: Any,
    ) -> "Problem":
        """`prior` says whether to use the scheme's. What goes `beside` is as for `with_rows`."""
        check_scheme(scheme)
        law = _required_prior(scheme) if prior else None
        if operator is None:
            scheme, rows = with_rows(scheme, data, name, empty=True, **beside)
        else:
            scheme, rows = _measurements(scheme, data, name, operator, beside)
        if rows.matrix is not None and (is_traced((scheme, rows)) or is_tracing()):
            rows = rows.whole(gaps=True)
        scheme = unannotated(scheme) if law is None else unannotated(scheme).replace(prior=law)
        if as_quantizer(scheme.decoder) and scheme.loss is not None:
            raise ValueError(f"a quantizer takes plain squared error alone, not {scheme.loss}")
        return cls(scheme, rows)

    @property
    def mask(self) -> Stored | None:
        return self.rows.mask

    def require_valid(self) -> None:
        """Raise if the loss is not defined for a row. Batches are checked a block at a time."""
        if self.scheme.loss and not is_traced(self.rows):
            require_defined(self.scheme.loss, self.rows)

    def less(self, origin: Origin | None, dtype: DTypeLike = np.float32) -> "Problem":
        """The same problem about another origin, which changes no code and no error.

        `dtype` is as for `centred`.
        """
        scheme, rows = self
        if origin is None or rows.dtype != np.float32:
            return self
        if rows.matrix is not None:  # The other columns lie near 0, and must stay sparse.
            stored = np.bincount(rows.matrix.indices, minlength=rows.width)
            origin = np.where(2 * stored > len(rows), origin, 0)
        return Problem(centred(scheme, origin, dtype), _less(rows, origin, is_traced(self)))

    def centred(self, dtype: DTypeLike = np.float32) -> "Problem":
        """The problem about the scheme's own origin, if it keeps one."""
        scheme, rows = self
        origin = origin_of(scheme)
        if is_traced(scheme.decoder) and _are_for_host(rows) and can_move(scheme):
            # JAX has cast the decoder, and its origin with it, so the rows' own stands in.
            origin = Glimpse.of(rows.values).origin()
            origin = None if origin is None else origin.astype(np.float32).astype(float)
        return self.less(origin, dtype)


def _are_for_host(rows: Rows) -> bool:
    return isinstance(rows.values, np.ndarray) and len(rows) > 0 and is_narrowed(rows.values)


def _less(rows: Rows, origin: Origin, traced: bool) -> Rows:
    if not rows.source.random_access:
        return less(rows, origin)
    moved = less(Rows(rows.values), origin)
    return rows.holding((moved.whole() if traced or is_tracing() else moved).values)


def _measurements(
    scheme: Scheme, data: Data, name: str, operator: Operator, beside: dict[str, Any]
) -> tuple[Scheme, Rows]:
    """The scheme whose outputs are the measurements, and those. A table may be the operator."""
    columns, origin = None, None
    scheme, beside["context"] = with_context(scheme, beside.get("context"), data)
    if is_table(operator):
        index = index_of(operator)
        places = places_of(
            scheme.columns, None if index is None else as_labels(index, "operator"), "operator"
        )
        columns = Table(operator, "operator").columns
        operator = as_array(operator, "operator")[slice(None) if places is None else places]
    rows = Rows.of(data, name, columns=columns, empty=True, **beside)
    if not callable(operator) and rows.dtype == np.float32 and not is_traced(operator):
        origin = origin_of(scheme)
    measured = measuring(centred(unannotated(scheme), origin), operator, rows.dtype)
    require_shape(rows.values, f"{name} (measurements)", measured.decoded_shape)
    if origin is not None:
        rows = _less(rows, origin @ np.asarray(operator, float), is_traced((scheme, rows)))
    return measured, rows


def _required_prior(scheme: Scheme) -> Prior:
    if as_quantizer(scheme.decoder):
        raise ValueError("a quantizer takes no prior; learn a scheme with pca or autodecoder")
    require_single(scheme, "a search with a prior")
    if scheme.prior is None:
        raise ValueError(
            "the scheme has no prior. Learners such as pca, autodecoder and fit record one. For "
            "standard normal codes, use scheme.replace(prior=jaxcode.Prior(noise)), where noise is "
            "the variance of an entry about the decoder's output"
        )
    return scheme.prior
