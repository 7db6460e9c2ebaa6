"""One table in every container that users hold."""

import functools
import importlib.util
import tempfile
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse

import jaxcode as jc

TEXT = ["a", "b", "c", "d"]
ORDER = [2, 0, 3, 1]


class Container(NamedTuple):
    """`hold(values, labels)` gives the container, in which NaN becomes a gap if it has gaps."""

    hold: object
    labels: list | None = None
    has_gaps: bool = True
    has_digits: bool = True
    is_whole: bool = True


def frame(values, labels):
    return pd.DataFrame(values, columns=pd.Index(labels))


def memory_map(values, labels):
    with tempfile.TemporaryFile() as file:
        file.write(values.tobytes())
        file.flush()
        return np.memmap(file, values.dtype, "r", shape=values.shape)


def arrow(kind, values, labels):
    """Its gaps are nulls."""
    import pyarrow as library

    columns = [library.array(column, mask=np.isnan(column)) for column in values.T]
    return getattr(library, kind)(columns, names=labels)


def in_batches(hold):
    def batches(values, labels):
        return lambda: (hold(part, labels) for part in np.split(values, [7, 40]))

    return batches


CONTAINERS = {
    "array": Container(lambda values, _: values, has_gaps=False),
    "list": Container(lambda values, _: values.tolist(), has_gaps=False),
    "memory map": Container(memory_map, has_gaps=False),
    "JAX": Container(lambda values, _: jnp.asarray(values), has_gaps=False, has_digits=False),
    "sparse": Container(lambda values, _: sparse.csr_array(values), has_gaps=False),
    "masked": Container(
        lambda values, _: np.ma.array(np.nan_to_num(values), mask=np.isnan(values))
    ),
    "pandas": Container(frame, TEXT),
    "numbered": Container(frame, [2019, 2020, 2021, 2022]),
    "multi-index": Container(frame, [("left", 0), ("left", 1), ("right", 0), ("right", 1)]),
    "nullable": Container(lambda *own: frame(*own).astype("Float64"), TEXT),
    "polars": Container(
        lambda values, labels: pl.DataFrame(values, labels, nan_to_null=True), TEXT
    ),
    "pandas vectors": Container(lambda values, _: pd.DataFrame({"row": list(values)})),
    "polars vectors": Container(lambda values, _: pl.DataFrame({"row": values})),
    "batches": Container(in_batches(lambda own, _: np.ma.masked_invalid(own)), is_whole=False),
    "batches of frames": Container(in_batches(frame), TEXT, is_whole=False),
    "shards": Container(lambda *own: jc.shard(frame(*own)), TEXT, is_whole=False),
}
if importlib.util.find_spec("pyarrow"):  # It has no wheel for the newest Python.
    CONTAINERS["Arrow table"] = Container(functools.partial(arrow, "table"), TEXT)
    CONTAINERS["Arrow batch"] = Container(functools.partial(arrow, "record_batch"), TEXT)
