"""Fields, decoded on a grid over their own range."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxcode._arguments import whole
from jaxcode._core import public
from jaxcode._encoding import Encoding, Posterior, decode
from jaxcode._rows import as_array
from jaxcode._scheme import Scheme, check_scheme
from jaxcode.decoders._context import is_pointwise
from jaxcode.losses._standard import rows_for
from jaxcode.plot._canvas import Axes, axes_for, draw_grid, drawable, sheet

_SIDES = {1: 256, 2: 64}  # Grid points along each axis, by the field's dimension.


@public
def field(
    scheme: Scheme,
    codes: Float[ArrayLike, "*rows k"] | Encoding | Posterior,
    *,
    count: int = 8,
    channel: int | None = None,
    coverage: float = 0.9,
    scale: ArrayLike = 1,
    ax: Axes | None = None,
) -> Axes:
    """Draw the functions that the first codes stand for: as curves, or in two dimensions as images.

    In an image the first coordinate runs across and the second up. If the values have both signs,
    red is positive and blue negative. Under `losses.Bernoulli`, chances are drawn.

    Args:
        scheme: one whose decoder is a `Field` of one or two dimensions.
        codes: an array of them, or an `Encoding`. Of a `Posterior`, the intervals are drawn.
        count: the most rows to draw.
        channel: the one to draw. By default curves show all, and an image three as its colours.
        coverage, scale: as for `Posterior.interval`.
        ax: where to draw; by default, on a new figure.

    Returns:
        The `Axes` drawn on.
    """
    check_scheme(scheme)
    decoder: Any = scheme.decoder
    if not is_pointwise(decoder) or decoder.dim not in _SIDES:
        raise ValueError(f"field draws a Field of one or two dimensions, not {decoder}")
    channels = decoder.channels or 1
    if channel is None and decoder.dim == 2 and channels not in (1, 3, 4):
        raise ValueError(f"an image cannot show {channels} channels; choose one with channel=")
    if channel is not None and whole("channel", channel, 0) >= channels:
        raise ValueError(f"channel must be under the field's {channels}, not {channel}")
    first, side = slice(whole("count", count)), _SIDES[decoder.dim]
    centre, extent = np.asarray(decoder.centre), np.asarray(decoder.extent)
    ticks = np.linspace(centre - extent, centre + extent, side).T
    grid = np.stack(np.meshgrid(ticks[0], *ticks[1:, ::-1]), -1).reshape(-1, decoder.dim)
    if isinstance(codes, Posterior):
        drawn = codes.replace(codes=codes.codes[first])
        low, high = map(np.asarray, drawn.interval(coverage, context=grid, scale=scale))
        shown = {"low": low, "middle": (low + high) / 2, "high": high}
    else:
        array = as_array(codes.codes if isinstance(codes, Encoding) else codes, "codes")
        decoded = decode(scheme, np.atleast_2d(array)[first], context=grid)
        shown = {"middle": rows_for(scheme.loss, np.asarray(decoded))}
    if channel is not None and decoder.channels:
        shown, channels = {name: rows[..., channel] for name, rows in shown.items()}, 1
    if decoder.dim == 1:
        return _curves(axes_for(ax), ticks[0], shown)
    lines = np.stack([drawable(own, (side, side, channels)) for own in shown.values()])
    signed = bool(lines.ndim == 4 and (lines < 0).any() and (lines > 0).any())
    if len(shown) == 1:
        return draw_grid(ax, sheet(lines[0]), signed=signed)
    return draw_grid(ax, lines, labels=list(shown), signed=signed)


def _curves(
    ax: Axes, points: Float[np.ndarray, " m"], shown: dict[str, Float[np.ndarray, "rows m ..."]]
) -> Axes:
    """A curve for each channel of each row, inside its band if it has one."""
    curves = {name: np.moveaxis(own, 1, -1).reshape(-1, len(points)) for name, own in shown.items()}
    for place, middle in enumerate(curves["middle"]):
        ax.plot(points, middle, color=f"C{place}", lw=1)
        if "low" in curves:
            band = curves["low"][place], curves["high"][place]
            ax.fill_between(points, *band, color=f"C{place}", alpha=0.25, lw=0)
    return ax
