"""What is to be minimised: a scheme as it is measured, its rows, and their mask."""

from typing import NamedTuple

from jaxtyping import ArrayLike

from jaxcode._encoding.operators import Operator, measuring
from jaxcode._rows import Data, Rows, as_source, mask_for, working_type
from jaxcode._scheme import Scheme, check_scheme, rows_for


class Problem(NamedTuple):
    """Checked arguments. A mask with one row serves for all rows."""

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
    ) -> "Problem":
        check_scheme(scheme)
        if operator is not None:
            data = as_source(data, name, empty=True)
            name = f"{name} (measurements)"
            scheme = measuring(scheme, operator, working_type(data))
        rows = rows_for(scheme, data, name, empty=True)
        return cls(scheme, rows, None if mask is None else mask_for(mask, rows))
