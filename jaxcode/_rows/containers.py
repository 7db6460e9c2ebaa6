"""Some rows in the user's own kind of container, for a function of the user's to learn from."""

from typing import Any

import numpy as np
from jaxtyping import Int
from scipy import sparse

from jaxcode._rows.rows import Rows
from jaxcode._rows.spool import rows_at
from jaxcode._rows.tables import Table, is_table


def in_own_container(data: Any, rows: Rows, which: Int[np.ndarray, " few"]) -> Any:
    """A copy of these rows of `data`, with their gaps.

    Args:
        rows: what `data` was read as, with no mask but its own gaps. Unless it is sparse, it is
            one array.
    """
    if is_table(data):
        return Table(data, rows.name).take(which)
    if sparse.issparse(data):
        return sparse.csr_array(data)[which]
    values = rows_at(np.asarray(rows.values), which)
    return values if rows.mask is None else np.ma.array(values, mask=rows.mask[which] == 0)
