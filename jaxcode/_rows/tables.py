"""Frames and series of any library, through narwhals: their numbers and their labels."""

import decimal
import math
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxcode._rows.labels import Labels, as_labels, places_of
from jaxcode._rows.numbers import epsilon_of, real_array, with_fills


def is_table(value: Any) -> bool:
    """Whether it is a frame or a series, in memory."""
    if isinstance(value, np.ndarray):
        return False
    known = nw.dependencies.is_into_dataframe(value) or nw.dependencies.is_into_series(value)
    return known or _is_arrow(value, "RecordBatch") or _is_arrow(value, "Array")


def stacked_series(value: Any) -> Any:
    """A list of pandas's series as a frame, so that their labels count; anything else as it is."""
    is_list = isinstance(value, list | tuple) and len(value)
    if not (is_list and all(map(nw.dependencies.is_pandas_series, value))):
        return value
    return nw.dependencies.get_pandas().DataFrame(list(value)).reset_index(drop=True)


def _is_arrow(value: object, kind: str) -> bool:
    arrow = nw.dependencies.get_pyarrow()
    return arrow is not None and isinstance(value, getattr(arrow, kind))


class Table:
    """A frame or a series, cut down to the wanted columns, in their order.

    Attributes:
        columns: the labels of a row's entries. A series, or one column of vectors, has none.
        places: where the wanted columns are among the table's own; None if they are all of them.
        width: how many columns of its own the table has.
    """

    def __init__(self, native: Any, name: str, wanted: Labels | None = None) -> None:
        self._native, self._name = native, name
        self._is_series = nw.dependencies.is_into_series(native) or _is_arrow(native, "Array")
        self._labels = (name,) if self._is_series else as_labels(_own_labels(native), name)
        self._frame = _as_frame(native)
        self.width = len(self._labels)
        self._has_vectors = self.width == 1 and _holds_vectors(self._frame[:, 0])
        own = None if self._is_series or self._has_vectors else self._labels
        self.places = places_of(wanted, own, name)
        self.columns = own if self.places is None else wanted

    def numbers(self) -> tuple[Shaped[np.ndarray, "rows ..."], Float[np.ndarray, " d"] | None]:
        """The values, with NaN for a null; and if the columns' types differ, each one's epsilon."""
        places = range(self.width) if self.places is None else self.places.tolist()
        frame = self._frame if self.places is None else self._frame[:, places]
        if self._has_vectors:
            return _vectors(frame[:, 0], self._name), None
        if not places:
            return np.zeros((len(frame), 0)), None
        kinds = set(frame.schema.dtypes())
        is_uniform = len(kinds) == 1 and all(kind.is_numeric() for kind in kinds)
        if is_uniform and (values := frame.to_numpy()).dtype != object:
            return values[:, 0] if self._is_series else values, None
        columns = [
            _numbers(column, self._describe(place))
            for place, column in zip(places, frame.iter_columns(), strict=True)
        ]
        if self._is_series:
            return columns[0], None
        return np.stack(columns, dtype=float).T, np.array([epsilon_of(x.dtype) for x in columns])

    def take(self, which: Int[np.ndarray, " few"]) -> Any:
        """These rows, with all their columns, in the table's own library."""
        return self._as_native(self._frame[which.tolist()])

    def filled(
        self, values: Float[np.ndarray, "rows ..."], seen: Bool[np.ndarray, "rows ..."]
    ) -> Any:
        """A copy of the table, with these values wherever an entry was not seen."""
        frame = self._frame
        if self._has_vectors:
            column, cells = frame[:, 0], list(with_fills(self.numbers()[0], seen, values))
            return self._as_native(frame.with_columns(_series(column, cells, column.dtype)))
        values, seen = (own.reshape(len(frame), math.prod(own.shape[1:])) for own in (values, seen))
        places = np.arange(self.width) if self.places is None else self.places
        columns = [
            _filled(frame[:, int(places[entry])], values[:, entry], seen[:, entry])
            for entry in np.flatnonzero(~seen.all(0))
        ]
        return self._as_native(frame.with_columns(columns) if columns else frame.clone())

    def _describe(self, place: int) -> str:
        return self._name if self._is_series else f"column {self._labels[place]!r} of {self._name}"

    def _as_native(self, frame: Any) -> Any:
        if self._is_series:
            return frame[:, 0].alias(getattr(self._native, "name", "")).to_native()
        if nw.dependencies.is_pandas_like_dataframe(self._native):
            return frame.to_native().set_axis(self._native.columns, axis=1)
        if _is_arrow(self._native, "RecordBatch") and len(frame):
            return frame.to_native().combine_chunks().to_batches()[0]
        return frame.to_native()


def _own_labels(frame: Any) -> list[Any]:
    is_arrow = _is_arrow(frame, "Table") or _is_arrow(frame, "RecordBatch")
    return frame.column_names if is_arrow else list(frame.columns)


def _as_frame(native: Any) -> Any:
    """narwhals takes text alone for a label, and of Arrow's containers only the chunked ones."""
    if _is_arrow(native, "Array"):
        native = nw.dependencies.get_pyarrow().chunked_array([native])
    if _is_arrow(native, "RecordBatch"):
        native = nw.dependencies.get_pyarrow().table(native)
    if nw.dependencies.is_into_series(native):
        return _anonymous(nw.from_native(native, series_only=True)).to_frame()
    if nw.dependencies.is_pandas_like_dataframe(native):
        native = native.set_axis(list(map(str, range(native.shape[1]))), axis=1)
    return nw.from_native(native, eager_only=True)


def _anonymous(column: Any) -> Any:
    """polars takes a name such as "^a.*$" for a pattern, even in a series' own methods."""
    return column.alias("values")


def _holds_vectors(column: Any) -> bool:
    if column.dtype != nw.Object:
        return column.dtype in (nw.List, nw.Array)
    return any(np.ndim(cell) for cell in _anonymous(column).drop_nulls().head(1).to_list())


def _vectors(column: Any, name: str) -> Shaped[np.ndarray, "rows ..."]:
    """The cells as rows. A null is a row of gaps."""
    column = _anonymous(column)
    known = ~column.is_null().to_numpy()
    rows = real_array(column.drop_nulls().to_numpy(), name)
    if known.all():
        return rows
    whole = np.full((len(known), *rows.shape[1:]), np.nan, np.promote_types(rows.dtype, "f4"))
    whole[known] = rows
    return whole


def _numbers(column: Any, name: str) -> Shaped[np.ndarray, " rows"]:
    column = _anonymous(column)
    if (array := column.to_numpy()).dtype.kind in "fiub":
        return array
    # Objects and categories may still be numbers.
    held = column.drop_nulls().to_list()
    for entry in held:
        if not hasattr(entry, "__float__") or isinstance(entry, str | bytes | np.ndarray):
            what = "text" if isinstance(entry, str | bytes) else type(entry).__name__
            raise ValueError(
                f"{name} must hold real numbers, but holds {what}, such as {str(entry)[:40]!r}"
            )
    floats = np.full(len(column), np.nan)
    floats[~column.is_null().to_numpy()] = np.array(held, float)
    return floats


def _filled(
    column: Any, values: Float[np.ndarray, " rows"], seen: Bool[np.ndarray, " rows"]
) -> Any:
    """A column of floats; or one of its own type, if floats cannot hold what was observed."""
    floats = np.where(seen, _numbers(column, "data"), values)
    if column.dtype.is_float():
        return _series(column, floats, nw.Float32 if column.dtype == nw.Float32 else nw.Float64)
    cells = np.array(_anonymous(column).to_list(), object)
    if all(cell == near for cell, near in zip(cells[seen], floats[seen].tolist(), strict=True)):
        return _series(column, floats, nw.Float64)
    if column.dtype.is_integer():
        given = np.where(seen, cells, 0).astype(str(column.dtype).lower())
        return _series(column, with_fills(given, seen, floats), column.dtype)
    places = getattr(column.dtype, "scale", None)
    fills = floats[~seen].tolist()
    cells[~seen] = fills if places is None else [round(decimal.Decimal(x), places) for x in fills]
    return _series(column, cells if places is None else list(cells), column.dtype)


def _series(like: Any, values: Any, dtype: Any) -> Any:
    """A column with the name and the library of another."""
    backend = nw.get_native_namespace(like)
    if dtype == nw.Object:
        return nw.new_series(like.name, values, backend=backend)
    if dtype.is_nested():
        cells = [cell.tolist() for cell in values]
        return nw.new_series(
            like.name, cells, dtype if dtype.inner.is_float() else None, backend=backend
        )
    return nw.new_series("values", values, dtype, backend=backend).alias(like.name)
