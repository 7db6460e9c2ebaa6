"""One container as an array, with its gaps and its labels, and without a copy if it can be."""

import math
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import export
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from scipy import sparse

from jaxcode._core import is_traced
from jaxcode._rows.labels import Labels, index_of, places_of
from jaxcode._rows.numbers import epsilon_of, real_array, working_type
from jaxcode._rows.source import is_array, storage
from jaxcode._rows.sparse import densified
from jaxcode._rows.tables import Table, is_table, stacked_series

# What a user may pass as rows: an array; or a table, a sparse matrix, batches or shards.
Data: TypeAlias = Float[ArrayLike, "rows ..."] | Any
# Values in their own type and shape, "rows ...": NumPy's array, JAX's, or a `Source`.
Stored: TypeAlias = Any


class Contents(NamedTuple):
    """What a container holds.

    Attributes:
        seen: false at each gap; or None if there is none.
        epsilon: the relative spacing of the numbers, as they were given; or that of each column.
        places, width: if columns were picked by label, where they were among how many.
        index: pandas's labels of the rows.
    """

    values: Stored
    seen: Bool[np.ndarray, "rows ..."] | None
    epsilon: float | Float[np.ndarray, " d"]
    columns: Labels | None = None
    places: Int[np.ndarray, " d"] | None = None
    width: int = 0
    index: Any = None


def contents_of(value: Any, name: str, columns: Labels | None = None) -> Contents:
    """Those of an array or a table. Of a table that has labels, only these columns are read."""
    value = stacked_series(value)
    if is_table(value):
        table = Table(value, name, columns)
        values, each = table.numbers()
        epsilon = epsilon_of(values.dtype) if each is None else each
        has_gaps = values.dtype.kind == "f" and np.isnan(values.min(initial=0))
        seen = ~np.isnan(values) if has_gaps else None
        return Contents(
            values, seen, epsilon, table.columns, table.places, table.width, index_of(value)
        )
    if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        value = np.ma.stack(value)
    if not is_array(value):
        raise ValueError(f"{name} must be one array here, not shards")
    values = real_array(densified(value, name) if sparse.issparse(value) else value, name)
    has_gaps = np.ma.isMaskedArray(value) and np.ma.is_masked(value)
    return Contents(
        values, ~np.ma.getmaskarray(value) if has_gaps else None, epsilon_of(values.dtype)
    )


def in_column_order(found: Contents, columns: Labels | None, name: str) -> Contents:
    """Only these columns of rows that have labels, in this order."""
    if (places := places_of(columns, found.columns, name)) is None:
        return found
    values, seen, epsilon, *_ = found
    return found._replace(
        values=values[:, places] if is_array(values) else values.picked(places),
        seen=None if seen is None else seen[:, places],
        epsilon=np.broadcast_to(epsilon, row_shape(values))[places],
        columns=columns,
        places=places,
        width=row_width(values),
    )


def as_array(value: object, name: str, columns: Labels | None = None) -> Any:
    """An argument that is not rows, as an array of real numbers. A table's nulls become NaN."""
    found = contents_of(value, name, columns)
    if found.seen is not None and not is_table(value):
        raise ValueError(f"{name} has masked entries, which this cannot take")
    return found.values


def row_shape(rows: Stored) -> tuple[int, ...]:
    """The shape of one row."""
    return storage(rows).row_shape


def row_width(rows: Stored) -> int:
    """The number of entries in one row."""
    return math.prod(row_shape(rows))


def same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether rows of these shapes match. Flat rows fit any shape of their size."""
    # But (3, 32, 32) against (32, 32, 3) is a mistake.
    one, other = ([size for size in shape if size != 1] for shape in (first, second))
    return math.prod(one) == math.prod(other) and (min(len(one), len(other)) <= 1 or one == other)


def repeated(array: Any, count: int) -> Any:
    """An array for `count` rows, with no copy of one whose single row serves for all."""
    if array is None or not is_array(array) or array.shape[0] == count:
        return array
    if is_traced(array) or export.is_symbolic_dim(count):
        return jnp.broadcast_to(array, (count, *array.shape[1:]))
    return np.broadcast_to(np.asarray(array), (count, *array.shape[1:]))


def as_shares(weights: Any, name: str) -> Float[Array | np.ndarray, " rows"]:
    """Weights, scaled to sum to 1. Traced weights that are not valid become NaN."""
    if is_traced(weights):
        weights = weights.astype(working_type(weights))
        weights = jnp.where(weights >= 0, weights, jnp.nan)
    else:
        weights = np.asarray(weights, np.float64)
        valid = np.isfinite(weights) & (weights >= 0)
        if not valid.all():
            bad = int(np.argmin(valid))
            raise ValueError(
                f"{name} must be finite and not negative; row {bad} has {weights[bad]}"
            )
        if not weights.any():
            raise ValueError(f"{name} are all zero")
    weights = weights / weights.max()
    return weights / weights.sum()
