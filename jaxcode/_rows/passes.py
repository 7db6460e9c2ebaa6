"""Figures that are read off every row, on the device that holds them."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcode._core import namespace
from jaxcode._rows.arrays import Stored, row_width
from jaxcode._rows.chunks import chunk_rows
from jaxcode._rows.numbers import working_type
from jaxcode._rows.residence import fetch, is_on_accelerator
from jaxcode._rows.source import storage
from jaxcode._rows.sparse import with_entries


def blocks(rows: Stored) -> Iterator[tuple[int, np.ndarray]]:
    """This process's rows on the host, a block at a time, each after its number."""
    return storage(rows).blocks()


def squared_lengths(rows: Float[Any, "rows d"]) -> Float[Any, " rows"]:
    """Each row's, in the library that holds the rows."""
    return np.einsum("nd,nd->n", rows, rows) if namespace(rows) is np else (rows**2).sum(1)


def each_row(function: Callable[[Any], Any], rows: Stored) -> np.ndarray:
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


def fingerprint(rows: Stored) -> tuple[int, int | None]:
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
