"""Labels of columns and of rows, and the one rule by which two lists of them are matched."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Int

Label: TypeAlias = "str | int | float | tuple[Label, ...] | None"
Labels: TypeAlias = tuple[Label, ...]

_SHOWN = 5  # Of the labels that are missing.


def as_labels(given: Iterable[object], name: str) -> Labels:
    """Labels that a file can hold. One of any other type, such as a date, counts as its text."""
    labels = tuple(map(_plain, given))
    if len(set(labels)) < len(labels):
        ((label, _),) = collections.Counter(labels).most_common(1)
        raise ValueError(
            f"{name} has the label {label!r} more than once, so columns cannot be matched by it; "
            "rename them, or pass an array"
        )
    return labels


def _plain(label: Any) -> Label:
    if isinstance(label, np.bool_ | np.integer | np.floating):
        label = label.item()
    if isinstance(label, tuple):
        return tuple(map(_plain, label))
    is_plain = label is None or type(label) in (bool, int, float)
    return label if is_plain and label == label else str(label)


def places_of(
    wanted: Labels | None, labels: Labels | None, name: str
) -> Int[np.ndarray, " wanted"] | None:
    """Where each wanted column is among those with these labels; or None, to go by position.

    The labels 0, 1, 2 and so on are what a table has if it was given none. So they go by position
    beside labels of which none is theirs.
    """
    if wanted is None or labels is None or labels == wanted:
        return None
    # A file such as a CSV turns every label into text.
    places: dict[Label, int] = {str(label): place for place, label in enumerate(labels)}
    places |= {label: place for place, label in enumerate(labels)}
    found = [places.get(label, places.get(str(label))) for label in wanted]
    missing = [label for label, place in zip(wanted, found, strict=True) if place is None]
    if not missing and len(set(found)) == len(found):
        return np.array(found)
    missing = missing or [label for label in wanted if label not in labels]
    if len(missing) == len(wanted) and (is_numbering(wanted) or is_numbering(labels)):
        return None
    more = f" and {len(missing) - _SHOWN} more" * (len(missing) > _SHOWN)
    raise ValueError(
        f"{name} lacks the column{'s' * (len(missing) > 1)} "
        f"{', '.join(map(repr, missing[:_SHOWN]))}{more}; columns are matched by label, "
        "so to go by position, pass its .to_numpy()"
    )


def is_numbering(labels: Labels) -> bool:
    """Whether the labels are 0, 1, 2 and so on, in order."""
    return labels == tuple(range(len(labels)))


def index_of(value: Any) -> Any:
    """The labels of the rows of pandas's frame or series; and for anything else, None."""
    kinds = nw.dependencies.is_pandas_like_dataframe, nw.dependencies.is_pandas_like_series
    return value.index if any(is_kind(value) for is_kind in kinds) else None


def series_labels(value: Any, name: str) -> Labels | None:
    """The columns for which a series has its entries, if it is one that has labels."""
    is_series = nw.dependencies.is_pandas_like_series(value)
    return as_labels(value.index, name) if is_series else None


def in_row_order(value: Any, index: Any, name: str) -> Any:
    """A frame or a series with an entry for each row, in the order of the rows' own `index`.

    Where the labels differ and one side has only the numbers 0, 1, 2 and so on, it goes by
    position.
    """
    own = index_of(value)
    if own is None or index is None or own.equals(index):
        return value
    if own.is_unique and (places := own.get_indexer(index)).min(initial=0) >= 0:
        return value.iloc[places]
    if _counts_up(own) or _counts_up(index):
        return value
    raise ValueError(
        f"the index of {name} does not have each of the rows' labels once; rows are matched by "
        "label, so to go by position, pass its .to_numpy()"
    )


def goes_by_position(batch: Any, index: Any, first: int) -> bool:
    """Whether a batch's rows are those of an `index` from number `first` on, by the same rule."""
    own = index[first : first + len(batch)]
    if own.equals(batch):
        return True
    if _counts_up(batch):  # Each batch may have its own numbers.
        return not batch.isin(own).all()
    return _counts_up(index) and not batch.isin(index).all()


def are_in_step(blocks: Sequence[Sequence[tuple[Any, slice]]], first: int) -> bool:
    """`goes_by_position` for two sources' rows from number `first` on.

    Each block is the index of each batch that is in it, and the part of the batch that is.
    """
    if any(not block or any(index is None for index, _ in block) for block in blocks):
        return True
    parts = [[index[part] for index, part in block] for block in blocks]
    indexes = [head.append(rest) for head, *rest in parts]
    # Numbers that count up, in each batch or through all, are no labels, unless the other
    # source's labels are numbers too.
    labelled = [
        own
        for own, block in zip(indexes, blocks, strict=True)
        if not all(_counts_up(index) for index, _ in block)
        and not np.array_equal(own, np.arange(first, first + len(own)))
    ]
    if len(labelled) == 1 and labelled[0].dtype.kind not in "iuf":
        return True
    return not labelled or indexes[0].equals(indexes[1])


def _counts_up(index: Any) -> bool:
    return np.array_equal(index, np.arange(len(index)))


def by_label(
    arrays: dict[str, Any], columns: Iterable[object] | None
) -> tuple[dict[str, Any], Labels | None]:
    """Arrays with an entry for each column, in one order, and its labels if there are any.

    The order is that of `columns`, or else that of the first array that is a series.
    """
    labels = None if columns is None else as_labels(columns, "columns")
    ordered = dict(arrays)
    for name, array in arrays.items():
        own = series_labels(array, name)
        labels = labels or own
        if (places := places_of(labels, own, name)) is not None:
            ordered[name] = array.iloc[places]
    for name, array in arrays.items() if columns is None and labels else ():
        if series_labels(array, name) is None and len(np.unique(array)) > 1:
            raise ValueError(f"{name} has no labels, so its order is not known; pass a series too")
    return ordered, labels


def in_columns(
    arrays: dict[str, Any], labels: Labels | None, columns: Labels, name: str
) -> dict[str, Any]:
    """Arrays whose entries have these labels, for these columns. One number serves for all."""
    places = places_of(columns, labels, name)
    return {
        key: array if places is None or not np.ndim(array) else array[places]
        for key, array in arrays.items()
    }
