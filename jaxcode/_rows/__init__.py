"""The one door for data: `Rows.of` checks any container, and the rest runs kernels over rows."""

from jaxcode._rows.arrays import Data, Stored, as_array, repeated
from jaxcode._rows.checks import (
    GAP_HINTS,
    require_each,
    require_finite,
    require_finite_context,
    require_nonnegative,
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
from jaxcode._rows.containers import in_own_container
from jaxcode._rows.context import Context, Form, context_arrays
from jaxcode._rows.hashes import Hashes, Trained, row_hashes, sample_hashes
from jaxcode._rows.labels import (
    Labels,
    as_labels,
    by_label,
    in_columns,
    in_row_order,
    index_of,
    places_of,
)
from jaxcode._rows.layout import gathered, on_host
from jaxcode._rows.map import gather_on_host, map_blocks, map_rows
from jaxcode._rows.numbers import is_narrowed, with_fills, working_type
from jaxcode._rows.one_pass import Reservoir, allows_passes, opening
from jaxcode._rows.origin import Glimpse, Origin, far_origin, glimpse, in_two_parts, medians
from jaxcode._rows.passes import blocks, fingerprint, squared_lengths
from jaxcode._rows.precision import (
    UNAVOIDABLE,
    are_merged,
    overflow_message,
    require_cast_harmless,
    require_no_underflow,
    require_resolved,
    variances,
)
from jaxcode._rows.reading import require_shape
from jaxcode._rows.reduce import Leaders, Observer, Passes, merge
from jaxcode._rows.residence import fetch, is_on_accelerator
from jaxcode._rows.rows import Rows
from jaxcode._rows.sampling import shuffled_passes
from jaxcode._rows.shards import Shards, sharded_array
from jaxcode._rows.source import block_rows, is_array
from jaxcode._rows.sparse import Products, Sparse, less_origin, row_sums, with_entries
from jaxcode._rows.spool import rows_at
from jaxcode._rows.stream import is_stream
from jaxcode._rows.tables import Table, is_table
from jaxcode._rows.training import (
    ROOM,
    TrainingBatch,
    expect_atoms,
    expect_rows,
    for_training,
    longest,
    sample_with_far_rows,
    training_chunks,
)
from jaxcode._rows.views import columns_of, less, masks_of, rewritten, spooled, stored, times

__all__ = [
    "GAP_HINTS",
    "ROOM",
    "UNAVOIDABLE",
    "Context",
    "Data",
    "Form",
    "Glimpse",
    "Hashes",
    "Labels",
    "Leaders",
    "Observer",
    "Origin",
    "Passes",
    "Products",
    "Reservoir",
    "Rows",
    "Shards",
    "Sparse",
    "Stored",
    "Table",
    "Trained",
    "TrainingBatch",
    "allows_passes",
    "are_merged",
    "as_array",
    "as_labels",
    "block_rows",
    "blocks",
    "bucket",
    "by_label",
    "chunk_rows",
    "chunks",
    "columns_of",
    "context_arrays",
    "expect_atoms",
    "expect_rows",
    "far_origin",
    "fetch",
    "fingerprint",
    "fold_blocks",
    "for_training",
    "gather_on_host",
    "gathered",
    "glimpse",
    "in_blocks",
    "in_blocks_of",
    "in_columns",
    "in_own_container",
    "in_row_order",
    "in_two_parts",
    "index_of",
    "is_array",
    "is_narrowed",
    "is_on_accelerator",
    "is_stream",
    "is_table",
    "less",
    "less_origin",
    "longest",
    "map_blocks",
    "map_rows",
    "masks_of",
    "medians",
    "merge",
    "on_host",
    "opening",
    "overflow_message",
    "padded_size",
    "places_of",
    "read",
    "repeated",
    "require_cast_harmless",
    "require_each",
    "require_finite",
    "require_finite_context",
    "require_no_underflow",
    "require_nonnegative",
    "require_resolved",
    "require_shape",
    "rewritten",
    "row_hashes",
    "row_sums",
    "rows_at",
    "sample_hashes",
    "sample_with_far_rows",
    "sharded_array",
    "shuffled_passes",
    "spooled",
    "squared_lengths",
    "stored",
    "times",
    "training_chunks",
    "variances",
    "with_entries",
    "with_fills",
    "working_type",
]
