"""Arrays in: checking, casting and weighting rows, and one executor over them in any form."""

from jaxcode._rows.alignment import aligned, repeated
from jaxcode._rows.checks import (
    GAP_HINTS,
    blocks,
    each_row,
    fingerprint,
    require_finite,
    require_nonnegative,
    squared_lengths,
)
from jaxcode._rows.chunks import (
    bucket,
    chunk_rows,
    chunks,
    fold_blocks,
    in_blocks,
    in_blocks_of,
    padded_size,
    read,
)
from jaxcode._rows.columns import columns_of
from jaxcode._rows.executor import gather_on_host, map_blocks, map_rows
from jaxcode._rows.frames import column_names, frame_rows, in_columns, is_frame, with_values
from jaxcode._rows.hashes import Hashes, row_hashes, sample_hashes
from jaxcode._rows.inputs import (
    Data,
    Rows,
    as_array,
    as_rows,
    as_weights,
    require_same_shape,
    row_shape,
    row_width,
    same_shape,
    working_type,
)
from jaxcode._rows.intake import (
    all_entries,
    as_source,
    expect_rows,
    own_count,
    shares_of,
    some_rows,
)
from jaxcode._rows.layout import on_host
from jaxcode._rows.masks import as_mask, mask_for, with_gaps
from jaxcode._rows.precision import (
    UNAVOIDABLE,
    glimpse,
    harmful_noise,
    is_harmful,
    is_narrowed,
    offset_of,
    overflow_message,
    variances,
    warn_of_cast,
    warn_of_underflow,
)
from jaxcode._rows.reduction import Leaders, Observer, Passes, merge
from jaxcode._rows.residence import fetch, is_on_accelerator
from jaxcode._rows.rewriting import rewritten
from jaxcode._rows.shards import Shards, sharded_array
from jaxcode._rows.source import block_rows, is_array, storage
from jaxcode._rows.sparse import Products, Sparse, row_sums, with_entries
from jaxcode._rows.stream import is_stream
from jaxcode._rows.training_set import ROOM, TrainingBatch, TrainingSet

__all__ = [
    "GAP_HINTS",
    "ROOM",
    "UNAVOIDABLE",
    "Data",
    "Hashes",
    "Leaders",
    "Observer",
    "Passes",
    "Products",
    "Rows",
    "Shards",
    "Sparse",
    "TrainingBatch",
    "TrainingSet",
    "aligned",
    "all_entries",
    "as_array",
    "as_mask",
    "as_rows",
    "as_source",
    "as_weights",
    "block_rows",
    "blocks",
    "bucket",
    "chunk_rows",
    "chunks",
    "column_names",
    "columns_of",
    "each_row",
    "expect_rows",
    "fetch",
    "fingerprint",
    "fold_blocks",
    "frame_rows",
    "gather_on_host",
    "glimpse",
    "harmful_noise",
    "in_blocks",
    "in_blocks_of",
    "in_columns",
    "is_array",
    "is_frame",
    "is_harmful",
    "is_narrowed",
    "is_on_accelerator",
    "is_stream",
    "map_blocks",
    "map_rows",
    "mask_for",
    "merge",
    "offset_of",
    "on_host",
    "overflow_message",
    "own_count",
    "padded_size",
    "read",
    "repeated",
    "require_finite",
    "require_nonnegative",
    "require_same_shape",
    "rewritten",
    "row_hashes",
    "row_shape",
    "row_sums",
    "row_width",
    "same_shape",
    "sample_hashes",
    "sharded_array",
    "shares_of",
    "some_rows",
    "squared_lengths",
    "storage",
    "variances",
    "warn_of_cast",
    "warn_of_underflow",
    "with_entries",
    "with_gaps",
    "with_values",
    "working_type",
]
