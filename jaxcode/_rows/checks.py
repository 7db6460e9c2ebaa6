"""Checks that read every row."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcode._core import namespace, require_concrete
from jaxcode._rows.alignment import aligned
from jaxcode._rows.chunks import chunk_rows
from jaxcode._rows.inputs import Rows, row_width, working_type
from jaxcode._rows.residence import fetch, is_on_accelerator
from jaxcode._rows.source import storage
from jaxcode._rows.sparse import with_entries

GAP_HINTS = {  # By the name of the argument.
    "data": "; for missing entries, pca, nmf, fit and autodecoder take mask=",
    "held_out": "; for missing entries, pass mask=, such as a frame's notna()",
}


def blocks(rows: Rows) -> Iterator[tuple[int, np.ndarray]]:
    """This process's rows on the host, a block at a time, each after its number."""
    return storage(rows).blocks()


def squared_lengths(rows: Float[Any, "rows d"]) -> Float[Any, " rows"]:
    """Each row's, in the library that holds the rows."""
    return np.einsum("nd,nd->n", rows, rows) if namespace(rows) is np else (rows**2).sum(1)


def each_row(function: Callable[[Any], Any], rows: Rows) -> np.ndarray:
    """One number per row, from a function of flat rows in the working type.

    Those are NumPy's, unless the rows are on an accelerator.
    """
    width = row_width(rows)
    if is_on_accelerator(rows) and len(rows):
        size = chunk_rows(width)
        runs = (slice(start, start + size) for start in range(0, len(rows), size))
        return np.concatenate([function(fetch(rows, run, working_type(rows))) for run in runs])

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

    Both come from one product of the rows with a fixed vector, in the working type. The number may
    differ between the host and an accelerator.
    """
    # The entries are small enough that a finite row has a finite product.
    width = row_width(rows)
    probe = ((2 + np.cos(np.arange(width))) / (4 * width)).astype(working_type(rows))

    def project(part: Any) -> Any:
        on_host = namespace(part) is np
        return np.einsum("nd,d->n", part, probe) if on_host else (part * probe[None]).sum(1)

    matrix = storage(rows).matrix
    with np.errstate(all="ignore"):
        products = each_row(project, rows) if matrix is None else _cast(matrix, probe.dtype) @ probe
    finite = np.isfinite(products)
    return (zlib.crc32(products.data), None) if finite.all() else (-1, int(np.argmin(finite)))


def _cast(matrix: Any, dtype: np.dtype) -> Any:
    return with_entries(matrix, matrix.data.astype(dtype, copy=False))


def require_nonnegative(rows: Rows, mask: Rows | None, by: str, name: str = "data") -> None:
    """Raise, naming the first row with an observed entry that is negative."""
    source = storage(rows)
    complaint = f"of {name} has a negative entry, which {by} cannot take"
    if source.matrix is not None and not (source.matrix.data < 0).any():
        return
    with source.together():
        for start, block, seen in aligned(source.blocks(), [mask]):
            negative = block < 0 if seen is None else (block < 0) & (np.asarray(seen) > 0)
            if negative.any():
                raise ValueError(
                    f"row {start + np.argmax(negative) // row_width(rows)} {complaint}"
                )


def require_finite(rows: Rows, name: str = "data", first: int = 0) -> int:
    """Raise, naming the first row that is not finite. Otherwise give the rows' fingerprint."""
    require_concrete(f"the function that was given {name}", rows)
    total, bad = fingerprint(rows)
    if bad is not None:
        raise ValueError(
            f"row {first + bad} of {name} is not finite: NaN, infinite or past "
            f"{working_type(rows)}{GAP_HINTS.get(name, '')}"
        )
    return total
