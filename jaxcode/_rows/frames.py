"""Data frames of any library, through narwhals: their values, their names and their nulls."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Bool, Float, Shaped

_SHOWN = 5  # Of the columns that are missing.


def is_frame(value: Any) -> bool:
    """Whether it is a frame in memory whose columns can be told apart."""
    if not (hasattr(value, "columns") and nw.dependencies.is_into_dataframe(value)):
        return False
    try:
        return bool(_frame(value).columns)
    except nw.exceptions.DuplicateError:
        return False


def column_names(value: object) -> tuple[str, ...] | None:
    """A frame's, if they are all text. Columns that are only numbered go by position."""
    names = tuple(_frame(value).columns) if is_frame(value) else (None,)
    return names if all(isinstance(name, str) for name in names) else None


def in_columns(value: Any, columns: Sequence[str] | None, name: str) -> Any:
    """These columns of a frame with names, in this order; anything else as it is."""
    if columns is None or (names := column_names(value)) is None or names == tuple(columns):
        return value
    places = {column: place for place, column in enumerate(names)}
    if missing := [column for column in columns if column not in places]:
        more = f" and {len(missing) - _SHOWN} more" * (len(missing) > _SHOWN)
        raise ValueError(
            f"{name} lacks the column{'s' * (len(missing) > 1)} "
            f"{', '.join(map(repr, missing[:_SHOWN]))}{more}; columns are matched by name, "
            f"so to go by position, pass {name}.to_numpy()"
        )
    return _frame(value)[:, [places[column] for column in columns]].to_native()


def frame_values(value: object, name: str) -> Shaped[np.ndarray, "rows d"]:
    """A frame's numbers, with NaN for a null."""
    frame = _frame(value)
    kinds = set(frame.schema.dtypes())
    if len(kinds) == 1 and _is_number(*kinds) and (array := frame.to_numpy()).dtype != object:
        return array
    return np.stack([_floats(column, name) for column in frame.iter_columns()]).T


def nulls(value: object, *, nan: bool) -> Bool[np.ndarray, "rows d"]:
    """Where a frame has no value. Without `nan`, a NaN in a column of NumPy's floats is a value."""

    def of(column: Any) -> np.ndarray:
        plain = isinstance(getattr(column.to_native(), "dtype", None), np.dtype)
        if nan:
            return np.isnan(_floats(column, "data"))
        if plain and column.dtype.is_float():
            return np.zeros(len(column), bool)
        return _anonymous(column).is_null().to_numpy()

    return np.stack([of(column) for column in _frame(value).iter_columns()]).T


def frame_rows(value: object, which: np.ndarray) -> Any:
    """These rows of a frame, as a frame."""
    return _frame(value)[which.tolist()].to_native()


def with_values(
    value: object,
    columns: Sequence[str] | None,
    values: Float[np.ndarray, "rows d"],
    changed: Bool[np.ndarray, " d"],
) -> Any:
    """A copy of a frame, with new values in those of these columns that have changed."""
    frame = _frame(value)
    names = frame.columns if columns is None or column_names(value) is None else columns
    backend = nw.get_native_namespace(frame)
    new = [
        nw.new_series(names[place], np.ascontiguousarray(values[:, place]), backend=backend)
        for place in np.flatnonzero(changed).tolist()
    ]
    single = {name for name, kind in frame.schema.items() if kind == nw.Float32}
    new = [
        _anonymous(own).cast(nw.Float32).alias(own.name) if own.name in single else own
        for own in new
    ]
    return (frame.with_columns(new) if new else frame.clone()).to_native()


def _frame(value: Any) -> Any:
    return nw.from_native(value, eager_only=True)


def _anonymous(column: Any) -> Any:
    """polars takes a name such as "^a.*$" for a pattern, even in a series' own methods."""
    return column.alias("values")


def _is_number(kind: Any) -> bool:
    return kind.is_numeric() or kind == nw.Boolean


def _floats(column: Any, name: str) -> Float[np.ndarray, " rows"]:
    label, column = column.name, _anonymous(column)
    if _is_number(column.dtype):
        return column.cast(nw.Float64).to_numpy()
    # Objects and categories may still be numbers.
    known = ~column.is_null().to_numpy()
    held = column.drop_nulls().to_list()
    for entry in held:
        if not hasattr(entry, "__float__") or isinstance(entry, str | bytes):
            what = "text" if isinstance(entry, str | bytes) else type(entry).__name__
            raise ValueError(
                f"column {label!r} of {name} must hold real numbers, but holds {what}, "
                f"such as {str(entry)[:40]!r}"
            )
    floats = np.full(len(column), np.nan)
    floats[known] = np.array(held, float)
    return floats
