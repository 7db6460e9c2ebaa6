"""Rows to look at: reconstructions, atoms, and what lies between codes."""

from __future__ import annotations

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxcode._arguments import whole
from jaxcode._binding import with_rows
from jaxcode._core import kernel, public
from jaxcode._encoding import decode, encode
from jaxcode._rows import Data, Rows, in_row_order, index_of
from jaxcode._scheme import Scheme, check_scheme, start_codes
from jaxcode.decoders._decoder import has_affine_form, is_block_diagonal
from jaxcode.decoders._quantizer import as_quantizer
from jaxcode.losses._standard import rows_for
from jaxcode.plot._canvas import (
    Axes,
    Shape,
    axes_for,
    draw_grid,
    draw_legend,
    drawable,
    sheet,
    wrapped,
)
from jaxcode.sets import Set
from jaxcode.sets._set import structure
from jaxcode.solvers import Solver


@public
def gallery(
    rows: Float[ArrayLike, "rows ..."] | Mapping[str, Float[ArrayLike, "rows ..."]],
    *,
    count: int | None = None,
    row_shape: Shape = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the first rows of an array; or, from a dict, a labelled line for each array.

    Args:
        rows: an array, or a dict of arrays whose rows have one shape.
        count: the most rows to take from an array; by default 64, or 10 for a line.
        row_shape: the shape in which to draw a row, such as (height, width) for a flat image.
        ax: where to draw; by default, on a new figure.

    Returns:
        The `Axes` drawn on.
    """
    lined = isinstance(rows, Mapping)
    count = (10 if lined else 64) if count is None else whole("count", count)
    if not isinstance(rows, Mapping):
        return draw_grid(
            ax, sheet(drawable(_shown(_first(Rows.of(rows, "rows"), count)), row_shape))
        )
    lines, columns = [], None
    for name, data in rows.items():
        own = Rows.of(data, str(name), columns=columns)
        columns = columns or own.columns
        lines.append(drawable(_shown(_first(own, count)), row_shape))
    if len(shapes := {line.shape[1:] for line in lines}) != 1:
        raise ValueError(f"the arrays must hold rows of one shape, not {sorted(shapes)}")
    longest = max(map(len, lines))
    return draw_grid(ax, np.concatenate([wrapped(x, longest) for x in lines]), labels=list(rows))


@public
def reconstructions(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."],
    *,
    count: int = 10,
    mask: ArrayLike | None = None,
    solver: Solver | None = None,
    row_shape: Shape = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the first rows above what their codes decode to.

    Args:
        scheme, solver: as for `encode`.
        data: one row per entry of the first axis.
        count: the most rows to draw.
        mask: as for `encode`. Pixels that were not observed are blue.
        row_shape, ax: as for `gallery`.

    Returns:
        The `Axes` drawn on.
    """
    scheme, rows = with_rows(scheme, data, mask=mask)
    rows = _first(rows, whole("count", count))
    given, decoded = _shown(rows), _decoded(scheme, _codes(scheme, rows, solver))
    lines = [drawable(own, _shape(scheme, rows, row_shape)) for own in (given, decoded)]
    return draw_grid(ax, np.stack(lines), labels=["original", "decoded"], echo=True)


@public
def atoms(
    scheme: Scheme, *, count: int = 64, row_shape: Shape = None, ax: Axes | None = None
) -> Axes:
    """Draw the first atoms of a linear scheme.

    Centres and archetypes are rows, and share one scale. Other atoms are directions, and each has
    its own; if they have both signs, red is positive and blue negative. Atoms of two entries are
    drawn as points.

    Args:
        scheme: one with a `Linear` or a `Blockwise` decoder. Of a quantizer, the first stage's
            centres are drawn, or else its axes.
        count: the most atoms to draw.
        row_shape, ax: as for `gallery`.

    Returns:
        The `Axes` drawn on.
    """
    check_scheme(scheme)
    decoder = scheme.decoder
    if quantizer := as_quantizer(decoder):
        has_stages = len(quantizer.centres) > 0
        weight = (
            quantizer.mean[None] + quantizer.centres[0]
            if has_stages
            else quantizer.trellises[0].axes
        )
        weight = weight if has_stages else weight[weight.any(1)]
    elif has_affine_form(decoder) or is_block_diagonal(decoder):
        weight = (decoder.affine_form() or [decoder.as_layers()[0].kernel])[0]
    else:
        raise ValueError("only a linear decoder has atoms; see latent_map and interpolations")
    rows = drawable(weight[: whole("count", count)], row_shape or scheme.decoded_shape)
    if rows.shape[1:] == (2,):
        ax = axes_for(ax)
        ax.scatter(*rows.T, marker="x", color="C3")
        return ax
    form = structure(scheme.codebook)
    if form.factors or form.total is not None or (quantizer and len(quantizer.centres)):
        return draw_grid(ax, sheet(rows))
    sizes = np.abs(rows).max(tuple(range(1, rows.ndim)), keepdims=True)
    rows = rows / np.where(sizes > 0, sizes, 1)
    return draw_grid(ax, sheet(rows), signed=min(-rows.min(), rows.max()) > 0.05 * np.ptp(rows))


@public
def latent_map(
    scheme: Scheme,
    data: Float[ArrayLike, "rows ..."] | None = None,
    *,
    coordinates: tuple[int, int] = (0, 1),
    labels: ArrayLike | None = None,
    count: int = 12,
    solver: Solver | None = None,
    row_shape: Shape = None,
    ax: Axes | None = None,
) -> Axes:
    """Decode a grid over two coordinates of the code, with the others near their mean.

    The grid spans the codes of `data`, which are drawn on it as dots, or else the scheme's starts.
    Places that the codebook does not reach stay blank.

    Args:
        scheme: one whose codebook is not finite.
        data: rows to encode, which must be finite.
        coordinates: the entries of the code that run across and up.
        labels: a class for each row of `data`, which colours its dot.
        count: how many rows to draw along each side.
        solver: as for `encode`.
        row_shape, ax: as for `gallery`.

    Returns:
        The `Axes` drawn on, in the code's own coordinates.
    """
    check_scheme(scheme)
    if scheme.codebook.sizes is not None:
        raise ValueError("a finite codebook has nothing between its codes; see atoms and gallery")
    dim = scheme.codebook.dim
    count = whole("count", count, 2)
    pair = [whole("each of coordinates", place, 0) for place in np.atleast_1d(coordinates)]
    if len(set(pair)) != 2 or len(pair) != 2 or max(pair) >= dim:
        raise ValueError(f"coordinates must be two of the code's {dim}, not {coordinates}")
    rows = None if data is None else _rows(scheme, data, "data")
    labels = in_row_order(labels, index_of(data), "labels")
    if labels is not None and (rows is None or np.shape(labels) != (len(rows),)):
        raise ValueError("labels must have one entry for each row of data")
    codes = np.asarray(
        start_codes(scheme, np.float32) if rows is None else _codes(scheme, rows, solver)
    )
    low = codes[:, pair].min(0)
    high = codes[:, pair].max(0)
    half = np.where(high > low, high - low, 1) / (2 * count)
    across, up = np.linspace(low + half, low + (2 * count - 1) * half, count).T
    grid = np.tile(codes.mean(0), (count, count, 1))
    grid[..., pair[0]], grid[..., pair[1]] = across[None], up[::-1, None]
    wanted = grid.reshape(-1, dim)
    members = np.asarray(_holding(scheme.codebook, wanted, np.isin(np.arange(dim), pair)[None]))
    cells = drawable(_decoded(scheme, members), _shape(scheme, rows, row_shape))
    cells[(np.abs(members - wanted)[:, pair] > half / 2).any(1)] = np.nan
    cells = wrapped(cells, count)
    right, top = low + 2 * count * half
    ax = draw_grid(ax, cells, extent=(low[0], right, low[1], top))
    ax.set(xlabel=f"code[{pair[0]}]", ylabel=f"code[{pair[1]}]")
    if rows is not None:
        names = {}
        classes = _classes(np.zeros(len(rows)) if labels is None else labels)
        for place, (name, chosen) in enumerate(classes.items(), 1):
            style = {"s": 14, "color": f"C{place}", "edgecolor": "black", "linewidth": 0.4}
            names[ax.scatter(*codes[chosen][:, pair].T, **style)] = name
        if labels is not None:
            beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
            draw_legend(ax, names, frameon=False, markerscale=2, **beside)
    return ax


@public
def interpolations(
    scheme: Scheme,
    first: Float[ArrayLike, "pairs ..."],
    last: Float[ArrayLike, "pairs ..."],
    *,
    count: int = 10,
    solver: Solver | None = None,
    row_shape: Shape = None,
    ax: Axes | None = None,
) -> Axes:
    """For each pair of rows, decode codes on the line from one's code to the other's.

    The line is projected onto the codebook.

    Args:
        scheme, solver: as for `encode`.
        first, last: equally many finite rows. Each pair gets one line of the picture.
        count: how many evenly spaced codes to decode for a pair, counting its ends.
        row_shape, ax: as for `gallery`.

    Returns:
        The `Axes` drawn on.
    """
    ends = [_rows(scheme, first, "first")]
    ends.append(_rows(scheme.replace(columns=ends[0].columns), last, "last"))
    count = whole("count", count)
    if len(ends[0]) != len(ends[1]):
        raise ValueError(f"first has {len(ends[0])} rows, but last has {len(ends[1])}")
    start, end = (_codes(scheme, own, solver) for own in ends)
    line = np.linspace(start, end, count, axis=1).reshape(-1, scheme.codebook.dim)
    decoded = _decoded(scheme, scheme.codebook.project(line))
    return draw_grid(ax, wrapped(drawable(decoded, _shape(scheme, ends[0], row_shape)), count))


@kernel
def _holding(codebook: Set, codes: Float[Array, "codes k"], held: Array) -> Float[Array, "codes k"]:
    """Members that come as near as they can to the held coordinates, by alternating projections."""
    return lax.fori_loop(0, 64, lambda _, h: codebook.project(jnp.where(held, codes, h)), codes)


def _decoded(scheme: Scheme, codes: ArrayLike) -> Float[np.ndarray, "rows ..."]:
    return rows_for(scheme.loss, np.asarray(decode(scheme, codes)))


def _rows(scheme: Scheme, data: Data, name: str) -> Rows:
    return with_rows(scheme, data, name)[1].whole(gaps=True)


def _first(rows: Rows, count: int) -> Rows:
    return (
        rows.take(slice(count))
        if rows.source.random_access
        else _first(rows.whole(gaps=True), count)
    )


def _shown(rows: Rows) -> Float[np.ndarray, "rows ..."]:
    """The values, with NaN in the gaps."""
    return rows.values if rows.mask is None else np.where(rows.mask > 0, rows.values, np.nan)


def _codes(scheme: Scheme, rows: Rows, solver: Solver | None) -> Float[np.ndarray, "rows k"]:
    """A row that is not finite has no code of its own, so it is refused."""
    found = encode(scheme, rows, solver=solver)
    if not (finite := np.isfinite(found.errors)).all():
        raise ValueError(
            f"row {np.argmin(finite)} of {rows.name}, or its error, is not finite; "
            "an array with gaps needs a mask=, which `reconstructions` takes"
        )
    return np.asarray(found.codes)


def _classes(labels: ArrayLike) -> dict[str, np.ndarray]:
    """Which rows have each label. Numbers come in order, and anything else in that of its text."""
    values = np.asarray(labels)
    texts = np.array(list(map(str, values)))
    _, first = np.unique(values if values.dtype.kind in "biuf" else texts, return_index=True)
    return {text: texts == text for text in texts[first]}


def _shape(scheme: Scheme, rows: Rows | None, row_shape: Shape) -> Shape:
    """The shape that was asked for, or else whichever of the rows' and the scheme's is not flat."""
    own = () if rows is None else rows.row_shape
    return max(scheme.decoded_shape, own, key=len) if row_shape is None else row_shape
