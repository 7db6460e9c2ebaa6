"""Checks that read every row."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxcode._core import require_concrete
from jaxcode._rows.inputs import Rows, row_width, working_type
from jaxcode._rows.source import is_array, storage


def blocks(rows: Rows) -> Iterator[tuple[int, np.ndarray]]:
    """This process's rows on the host, a block at a time, each after its number."""
    return storage(np.asarray(rows) if is_array(rows) else rows).blocks()


def each_row(function: Callable[[np.ndarray], Any], rows: Rows) -> np.ndarray:
    """One number per row, from a NumPy function of flat rows in the working type."""
    width = row_width(rows)

    def apply(block: np.ndarray) -> Any:
        with np.errstate(all="ignore"):
            flat = block.reshape(-1, width).astype(working_type(block), copy=False)
            return np.asarray(function(flat))

    parts = [(start, apply(block)) for start, block in blocks(rows)]
    values = np.zeros(len(rows), apply(np.ones((1, width), working_type(rows))).dtype)
    for start, part in parts:
        values[start : start + len(part)] = part
    return storage(rows).total(values)


def fingerprint(rows: Rows) -> tuple[int, int | None]:
    """A number that changes when the rows do, and the first row that is not finite, if any.

    Both come from one product of the rows with a fixed vector, in the working type.
    """
    # The entries are small enough that a finite row has a finite product.
    width = row_width(rows)
    probe = ((2 + np.cos(np.arange(width))) / (4 * width)).astype(working_type(rows))
    products = each_row(lambda part: np.einsum("nd,d->n", part, probe), rows)
    finite = np.isfinite(products)
    return (zlib.crc32(products.data), None) if finite.all() else (-1, int(np.argmin(finite)))


def require_finite(rows: Rows, name: str = "data", first: int = 0) -> int:
    """Raise, naming the first row that is not finite. Otherwise give the rows' fingerprint."""
    require_concrete(f"the function that was given {name}", rows)
    total, bad = fingerprint(rows)
    if bad is not None:
        hint = "; for missing entries, pca, nmf, fit and autodecoder take mask=" * (name == "data")
        raise ValueError(
            f"row {first + bad} of {name} is not finite: NaN, infinite or past "
            f"{working_type(rows)}{hint}"
        )
    return total
