"""An `Axes`, and a grid of rows drawn on it."""

import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._arguments import whole

Axes: TypeAlias = Any  # matplotlib's, which is not imported until something is drawn.
Shape: TypeAlias = Sequence[int] | None
Extent: TypeAlias = tuple[float, float, float, float]  # Left, right, bottom and top.

_MISSING = 0.45, 0.65, 0.85, 1.0  # Light blue, as red, green, blue and alpha.
_PLAIN_TEXT = {"parse_math": False, "usetex": False}
_named = weakref.WeakSet[Any]()  # So that names stay text when a second plot shares their axes.


def axes_for(ax: Axes | None, size: tuple[float, float] = (5.5, 3.5)) -> Axes:
    """`ax`, or that of a new figure of this many inches."""
    if ax is not None:
        if not hasattr(ax, "imshow"):
            raise ValueError(f"ax must be one matplotlib Axes, not a {type(ax).__name__}")
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'jaxcode.plot needs the extra "jaxcode[plot]": pip install matplotlib', name=error.name
        ) from error
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def draw_legend(ax: Axes, names: Mapping[Any, object], **style: Any) -> None:
    """Add artists, with their names as plain text, to the legend of whatever `ax` already shows.

    matplotlib would read dollar signs as mathematics, and hide a name that begins with `_`.
    """
    for artist, name in names.items():
        artist.set_label(str(name))
        _named.add(artist)
    ours = [artist for artist in ax.get_children() if artist in _named]
    others = [artist for artist in ax.get_legend_handles_labels()[0] if artist not in ours]
    if artists := others + ours:
        texts = ax.legend(artists, [" "] * len(artists), **style).get_texts()
        for artist, text in zip(artists, texts, strict=True):
            text.set(text=artist.get_label(), **(_PLAIN_TEXT if artist in ours else {}))


def drawable(rows: Float[ArrayLike, "rows ..."], row_shape: Shape) -> Float[np.ndarray, "rows ..."]:
    """The rows as curves (d,), grey images (height, width) or colour ones."""
    array = np.array(rows, float)
    shape = array.shape[1:]
    if row_shape is not None:
        shape = tuple(whole("each size in row_shape", size) for size in np.atleast_1d(row_shape))
        if math.prod(shape) != array[0].size:
            raise ValueError(f"row_shape {shape} does not hold a row's {array[0].size} entries")
    shape = tuple(size for size in shape if size != 1) or (1,)
    if len(shape) > 3 or (len(shape) == 3 and shape[2] not in (3, 4)):
        raise ValueError(
            f"rows of shape {shape} are neither curves nor images with their channels last; "
            "pass the row_shape to draw them in"
        )
    return array.reshape(len(array), *shape)


def wrapped(
    rows: Float[np.ndarray, "rows ..."], columns: int
) -> Float[np.ndarray, "lines columns ..."]:
    """The rows in lines of equal length, with NaN in the places that are left over."""
    spare = np.full((-len(rows) % columns, *rows.shape[1:]), np.nan)
    return np.concatenate([rows, spare]).reshape(-1, columns, *rows.shape[1:])


def sheet(rows: np.ndarray) -> Float[np.ndarray, "lines columns ..."]:
    """The rows in a grid that is wider than it is tall."""
    lines = max(1, round(math.sqrt(len(rows) / 4)))
    return wrapped(rows, -(-len(rows) // lines))


def draw_grid(
    ax: Axes | None,
    cells: Float[np.ndarray, "lines columns ..."],
    *,
    labels: Sequence[object] = (),
    extent: Extent | None = None,
    signed: bool = False,
    echo: bool = False,
) -> Axes:
    """Draw drawable rows on one scale. Pixels that are not finite are blue.

    Args:
        labels: a name for each line.
        extent: the grid's place in the axes' coordinates, which are otherwise hidden.
        signed: whether to centre the scale on 0.
        echo: for curves, whether to draw the first line in grey behind the others.
    """
    lines, columns = cells.shape[:2]
    tall = cells.shape[2] / cells.shape[3] if cells.ndim > 3 else 0.6
    # A cell's width in inches, which shrinks to keep the grid within 10 either way.
    side = min(0.7 if cells.ndim > 3 else 2.0, 10 / max(columns, lines * tall))
    ax = axes_for(ax, (columns * side + 1.2, lines * side * tall + 0.5))
    seen = cells[np.isfinite(cells)] if np.isfinite(cells).any() else np.zeros(1)
    low, high = (-np.abs(seen).max(), np.abs(seen).max()) if signed else (seen.min(), seen.max())
    levels = np.where(np.isfinite(cells), cells - low, np.nan) / (high - low or 1)
    place = extent or (0, columns, 0, lines * tall)
    if cells.ndim == 3:
        if echo:
            _curves(ax, np.broadcast_to(levels[:1], levels.shape), place, "0.7")
        _curves(ax, levels, place, "C0")
    else:
        _images(ax, levels, place, "RdBu_r" if signed else "gray")
    if extent is None:
        heights = (lines - 0.5 - np.arange(len(labels))) * tall
        ax.set(xticks=[], yticks=heights, aspect="equal", frame_on=False)
        # `set_yticklabels` would swap the process's warning filters while it runs.
        names = dict(zip(heights, map(str, labels), strict=True))
        ax.yaxis.set_major_formatter(functools.partial(_name_at, names))
        for text in ax.get_yticklabels():
            text.set(**_PLAIN_TEXT)
        ax.tick_params(length=0)
    return ax


def _name_at(names: Mapping[float, str], height: float, place: int | None) -> str:
    """A tick's label. A figure with a lambda for this could not be pickled."""
    return names.get(height, "")


def _images(
    ax: Axes,
    levels: Float[np.ndarray, "lines columns height width ..."],
    extent: Extent,
    colours: str,
) -> None:
    from matplotlib import colormaps

    grey = levels.ndim == 4
    missing = np.isnan(levels) if grey else np.isnan(levels).any(4)
    pixels = (
        colormaps[colours](levels) if grey else np.insert(levels, levels.shape[4], 1, 4)[..., :4]
    )
    pixels[missing] = _MISSING
    pixels[missing.all((2, 3))] = 0
    gap = -(-max(levels.shape[2:4]) // 16)
    tiles = np.pad(pixels, [(0, 0)] * 2 + [(gap // 2, gap - gap // 2)] * 2 + [(0, 0)])
    sheet = tiles.swapaxes(1, 2).reshape(len(tiles) * tiles.shape[2], -1, 4)
    ax.imshow(sheet, extent=extent, aspect="auto", interpolation="nearest")


def _curves(
    ax: Axes, levels: Float[np.ndarray, "lines columns width"], extent: Extent, colour: str
) -> None:
    lines, columns, width = levels.shape
    left, right, bottom, top = extent
    # A curve keeps 6% of its cell clear at each side, and 8% above and below.
    across = np.arange(columns)[:, None] + np.linspace(0.06, 0.94, width)
    down = np.arange(lines)[:, None, None] + 0.92 - 0.84 * levels
    x = np.broadcast_to(left + across * (right - left) / columns, levels.shape)
    y = top - down * (top - bottom) / lines
    marker = "." if width <= 16 else ""
    ax.plot(x.reshape(-1, width).T, y.reshape(-1, width).T, c=colour, lw=1, marker=marker, ms=3)
    ax.set(xlim=(left, right), ylim=(bottom, top))
