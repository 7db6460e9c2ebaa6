"""What is to be minimised: a scheme as it is measured, its rows, and their mask."""

from typing import NamedTuple

from jaxtyping import ArrayLike

from jaxcode._core import is_traced, is_tracing
from jaxcode._encoding.operators import Operator, measuring
from jaxcode._prior import Prior
from jaxcode._rows import (
    Data,
    Rows,
    as_rows,
    as_source,
    mask_for,
    require_nonnegative,
    storage,
    with_gaps,
    working_type,
)
from jaxcode._scheme import Scheme, check_scheme, rows_for, unannotated
from jaxcode._union import require_single
from jaxcode.decoders._quantizer import as_quantizer


class Problem(NamedTuple):
    """Checked arguments. A mask with one row serves for all rows.

    The scheme has a prior only if the search is to use it.
    """

    scheme: Scheme
    rows: Rows
    mask: Rows | None

    @classmethod
    def of(
        cls,
        scheme: Scheme,
        data: Data,
        mask: ArrayLike | None,
        operator: Operator | None,
        name: str = "data",
        *,
        prior: bool = False,
        nan: bool = False,
    ) -> "Problem":
        """`prior` says whether to use the scheme's, and `nan` whether NaN in a frame is a gap."""
        check_scheme(scheme)
        columns = scheme.columns if operator is None else None
        data, mask = with_gaps(data, mask, columns, name, nan=nan)
        law = _required_prior(scheme) if prior else None
        if operator is not None:
            data = as_source(data, name, empty=True)
            name = f"{name} (measurements)"
            scheme = measuring(unannotated(scheme), operator, working_type(data))
        rows = rows_for(scheme, data, name, empty=True)
        if storage(rows).matrix is not None and (is_traced((scheme, mask)) or is_tracing()):
            rows = as_rows(rows, name)
        mask = None if mask is None else mask_for(mask, rows)
        if scheme.loss and scheme.loss.nonnegative and _can_be_read(rows, mask):
            require_nonnegative(rows, mask, f"the {type(scheme.loss).__name__} loss", name)
        scheme = unannotated(scheme) if law is None else unannotated(scheme).replace(prior=law)
        if as_quantizer(scheme.decoder) and scheme.loss is not None:
            raise ValueError(f"a quantizer takes plain squared error alone, not {scheme.loss}")
        return cls(scheme, rows, mask)


def _can_be_read(rows: Rows, mask: Rows | None) -> bool:
    source = storage(rows)
    return source.random_access and not source.axes and not is_traced((rows, mask))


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
