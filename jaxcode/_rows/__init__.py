"""Arrays in: checking, casting, chunking and padding."""

from jaxcode._rows.chunks import bucket, chunk_rows, chunks, map_rows, on_cpu, read
from jaxcode._rows.inputs import (
    Rows,
    as_array,
    as_rows,
    as_weights,
    fingerprint,
    require_finite,
    require_same_shape,
    row_width,
    same_shape,
    working_type,
)

__all__ = [
    "Rows",
    "as_array",
    "as_rows",
    "as_weights",
    "bucket",
    "chunk_rows",
    "chunks",
    "fingerprint",
    "map_rows",
    "on_cpu",
    "read",
    "require_finite",
    "require_same_shape",
    "row_width",
    "same_shape",
    "working_type",
]
