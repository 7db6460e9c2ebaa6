"""How results look to a reader: rounded bounds, brief values, and a notebook's tables."""

from __future__ import annotations

import decimal
import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcode._core.entry import public

_DIGITS = 4
_MOST_LINES = 12  # Of a table that has a line for each size, radius or query.


def rounded_up(bound: Any, digits: int = _DIGITS) -> str:
    """A few digits that are still an upper bound."""
    return _rounded(bound, digits, decimal.ROUND_CEILING)


def rounded_down(bound: Any, digits: int = _DIGITS) -> str:
    """A few digits that are still a lower bound."""
    return _rounded(bound, digits, decimal.ROUND_FLOOR)


def _rounded(bound: Any, digits: int, rounding: str) -> str:
    kept = decimal.Context(prec=digits, rounding=rounding).create_decimal(float(bound))
    return f"{float(kept):.{digits}g}"


def brief(value: Any) -> str:
    """Like `repr`, with each array as its type and shape."""
    if getattr(value, "ndim", 0):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(brief, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {brief(item)}" for name, item in value.items()) + "}"
    return repr(value) if isinstance(value, str) else str(value)


def is_readable(array: Any, ndim: int) -> bool:
    """Whether this process holds the numbers, and no `vmap` or `scan` has given them an axis."""
    is_array = isinstance(array, jax.Array | np.ndarray | np.number | float)
    if not is_array or isinstance(array, jax.core.Tracer):
        return False
    return getattr(array, "is_fully_addressable", True) and np.ndim(array) == ndim


def table(
    title: str, lines: Iterable[Sequence[Any]], header: Sequence[str] = (), note: str = ""
) -> str:
    """An HTML table. Every cell is escaped, since it may hold a user's text."""

    def line(cells: Iterable[Any], tag: str) -> str:
        shown = (f'<{tag} style="text-align:left">{_cell(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(shown)}</tr>"

    head = f"<thead>{line(header, 'th')}</thead>" if header else ""
    body = "".join(line(cells, "td") for cells in lines)
    foot = f"<p>{html.escape(note)}</p>" if note else ""
    return f"<b>{html.escape(title)}</b><table>{head}<tbody>{body}</tbody></table>{foot}"


def columns_table(title: str, columns: Mapping[str, Any]) -> str | None:
    """A table of arrays side by side, cut short if they are long."""
    arrays = list(columns.values())
    if not all(is_readable(array, np.ndim(arrays[0])) for array in arrays):
        return None
    count = np.size(arrays[0])
    lines = zip(*(np.ravel(array)[:_MOST_LINES] for array in arrays), strict=True)
    note = f"The first {_MOST_LINES} of {count:,} lines" if count > _MOST_LINES else ""
    return table(title, lines, list(columns), note)


def _cell(value: Any) -> str:
    if is_readable(value, 0) and np.asarray(value).dtype.kind == "f":
        return f"{float(value):.{_DIGITS}g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else html.escape(value if isinstance(value, str) else brief(value))


class Tabulated:
    """A result that a notebook shows as a table of names and values."""

    def _summary(self) -> dict[str, Any]:
        raise NotImplementedError

    def _lines(self) -> dict[str, Any]:
        """What the table shows. None is left out."""
        return self._summary()

    def _note(self) -> str:
        """What stands under the table."""
        return ""

    @public
    def _repr_html_(self) -> str | None:
        lines = [line for line in self._lines().items() if line[1] is not None]
        return table(type(self).__name__, lines, note=self._note())
