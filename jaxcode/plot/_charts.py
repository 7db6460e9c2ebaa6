"""Charts of training, errors and bounds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxcode._arguments import nonnegative
from jaxcode._binding import with_rows
from jaxcode._compression.packing import Packing
from jaxcode._core import public
from jaxcode._encoding import Encoding, risk
from jaxcode._learning.result import Fit
from jaxcode._learning.risk_curve import RiskCurve
from jaxcode._rows import Data, Rows, as_array, require_finite
from jaxcode._scheme import Scheme, require_squared
from jaxcode.plot._canvas import Axes, axes_for, draw_legend
from jaxcode.rate_distortion import distortion_rate

Errors: TypeAlias = Encoding | Float[ArrayLike, " rows"]


@public
def history(fit: Fit | Mapping[str, Fit], *, ax: Axes | None = None) -> Axes:
    """Draw the estimated risk after each round of training.

    Args:
        fit: one `Fit`, or a dict of them, whose keys label the curves.
        ax: where to draw; by default, on a new figure.

    Returns:
        The `Axes` drawn on.
    """
    fits = fit if isinstance(fit, Mapping) else {"": fit}
    if not fits or not all(isinstance(own, Fit) for own in fits.values()):
        raise ValueError("fit must be the Fit that a learner returned, or a dict of them")
    ax = axes_for(ax)
    curves = {name: np.asarray(own.history) for name, own in fits.items()}
    lines = [
        ax.plot(np.arange(len(curve)) + 1, curve, marker="o" if len(curve) < 20 else "")[0]
        for curve in curves.values()
    ]
    names = dict(zip(lines, fits, strict=True)) if isinstance(fit, Mapping) else {}
    ax.locator_params("x", integer=True, min_n_ticks=1)
    values = np.concatenate(list(curves.values()))
    scale = "log" if 0 < 10 * values.min() < values.max() else "linear"
    return _finished(ax, names, xlabel="round", ylabel="estimated risk", yscale=scale)


@public
def errors(
    encoding: Errors | Mapping[str, Errors],
    *,
    threshold: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a histogram of errors. The legend counts any that are not finite.

    Args:
        encoding: an `Encoding`, an array of errors, or a dict of either.
        threshold: a level to mark, such as that of `error_threshold`. The legend then gives the
            share of finite errors above it.
        ax: where to draw; by default, on a new figure.

    Returns:
        The `Axes` drawn on.
    """
    given = encoding if isinstance(encoding, Mapping) else {"rows": encoding}
    groups = {
        name: _vector(own.errors if isinstance(own, Encoding) else own, "the errors")
        for name, own in given.items()
    }
    finite = {name: own[np.isfinite(own)] for name, own in groups.items()}
    if not any(map(len, finite.values())):
        raise ValueError("there are no finite errors to draw")
    level = None if threshold is None else float(nonnegative("threshold", threshold))
    values = np.concatenate(list(finite.values()))
    # A few outliers would squeeze everything else into one bar.
    wide = values.min() > 0 and values.max() > 20 * np.median(values)
    edges = np.histogram_bin_edges(np.log(values) if wide else values, 40)
    edges = np.exp(edges) if wide else edges
    ax = axes_for(ax)
    names = {}
    for name, own in finite.items():
        notes = [] if level is None or not len(own) else [f"{np.mean(own > level):.1%} above"]
        notes += [f"{lost} not finite"] if (lost := len(groups[name]) - len(own)) else []
        *_, bars = ax.hist(np.clip(own, edges[0], edges[-1]), edges, alpha=0.6)
        if notes or isinstance(encoding, Mapping):
            names[bars[0]] = f"{name!s} ({', '.join(notes)})" if notes else name
    ax.locator_params("y", integer=True)
    if level is not None:
        names[ax.axvline(level, color="black", linestyle="--")] = "threshold"
    return _finished(ax, names, xlabel="error", ylabel="rows", xscale="log" if wide else "linear")


@public
def bounds(
    n: Float[ArrayLike, " sizes"],
    curves: Mapping[str, Float[ArrayLike, " sizes"]],
    *,
    trivial: float,
    ax: Axes | None = None,
) -> Axes:
    """Draw bounds against the number of rows on logarithmic axes, and shade where they say nothing.

    Args:
        n: the sample sizes.
        curves: for each name, a value at each size.
        trivial: the bound that holds with no data.
        ax: where to draw; by default, on a new figure.

    Returns:
        The `Axes` drawn on.
    """
    sizes = _vector(n, "n")
    level = float(nonnegative("trivial", trivial))
    if not isinstance(curves, Mapping) or any(np.shape(x) != sizes.shape for x in curves.values()):
        raise ValueError(f"curves must be a dict of arrays, each with the shape {sizes.shape} of n")
    ax = axes_for(ax)
    names = {
        ax.loglog(sizes, _vector(curve, name), marker="o" if len(sizes) <= 12 else "")[0]: name
        for name, curve in curves.items()
    }
    names[ax.axhline(level, color="black", linestyle="--")] = "trivial bound"
    low, high = ax.get_ylim()
    ax.axhspan(level, max(high, 2 * level), color="black", alpha=0.06, linewidth=0)
    return _finished(ax, names, xlabel="n", ylabel="bound", ylim=(low, max(high, 2 * level)))


@public
def rate_distortion(
    data: Float[ArrayLike, "rows ..."],
    schemes: Mapping[str, Scheme] | None = None,
    *,
    key: PRNGKeyArray | int,
    rates: Float[ArrayLike, " rates"] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the bracket of `distortion_rate` for these rows, and each scheme's risk on them.

    A scheme with m codes is a point at the rate log(m). One with a continuous codebook has no
    finite rate, and is a level line.

    Args:
        data: one row per entry of the first axis.
        schemes: the schemes to mark, by name.
        key: a JAX key or an integer, for `distortion_rate`.
        rates: where to bracket, in nats; by default the schemes' own, and eight from 0 to their
            highest or to 3. Past the log of the number of rows, D is 0.
        ax: where to draw; by default, on a new figure.

    Returns:
        The `Axes` drawn on.
    """
    if not isinstance(schemes := {} if schemes is None else schemes, Mapping):
        raise ValueError("schemes must be a dict from names to schemes")
    for scheme in schemes.values():
        require_squared(scheme, "the rate-distortion curve")
    choices = {name: scheme.codebook.sizes for name, scheme in schemes.items()}
    spent = {name: math.log(math.prod(own)) for name, own in choices.items() if own is not None}
    rows: Any = Rows.of(data).whole()
    top = min(max(spent.values(), default=0) or 3, math.log(len(rows)))
    usual = [*np.linspace(0, top, 8), *spent.values()]
    places = np.unique(usual if rates is None else _vector(rates, "rates"))
    brackets = [distortion_rate(rows, rate, key=key) for rate in places]
    lower, upper = np.array([[own.lower, own.upper] for own in brackets]).T
    ax = axes_for(ax)
    # D is convex and falls, so between two rates it is under the chord and above the later end.
    sides = np.repeat(places, 2)[1:-1], np.repeat(lower[1:], 2), np.repeat(upper, 2)[1:-1]
    ax.fill_between(*sides, color="0.9", linewidth=0)
    ax.vlines(places, lower, upper, color="0.3")
    names = {ax.plot(places, upper, color="0.3", marker="_")[0]: "D(rate), bracketed"}
    for place, (name, scheme) in enumerate(schemes.items()):
        value = float(risk(scheme, data))
        if name in spent:
            names[ax.plot(spent[name], value, "o", color=f"C{place}")[0]] = name
        else:
            names[ax.axhline(value, linestyle=":", color=f"C{place}")] = name
    return _finished(ax, names, xlabel="rate (nats)", ylabel="risk", ylim=(0, None))


@public
def error_against_bytes(
    data: Float[ArrayLike, "rows ..."],
    schemes: Mapping[str, Scheme | Sequence[Scheme]],
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the risk of schemes on these rows against the bytes that `compress` takes for a row.

    Args:
        data: one row per entry of the first axis. For a fair picture, the schemes have not seen it.
        schemes: for each curve's name, one or more schemes with finite codebooks.
        ax: where to draw; by default, on a new figure.

    Returns:
        The `Axes` drawn on.
    """
    if not isinstance(schemes, Mapping) or not all(schemes.values()) or not schemes:
        raise ValueError("schemes must be a dict from names to schemes, or to lists of them")
    listed = {name: own if isinstance(own, Sequence) else [own] for name, own in schemes.items()}
    sizes = {name: [Packing.of(scheme).nbytes for scheme in own] for name, own in listed.items()}
    risks = {name: [_finite_risk(scheme, data) for scheme in own] for name, own in listed.items()}
    ax = axes_for(ax)
    lines = [
        ax.plot(*zip(*sorted(zip(sizes[name], risks[name], strict=True)), strict=True), "o-")[0]
        for name in listed
    ]
    values = np.concatenate(list(risks.values()))
    ax.set_xscale("log", base=2)
    ax.set_xticks(np.unique(np.concatenate(list(sizes.values()))))
    ax.xaxis.set_major_formatter("{x:.0f}")
    ax.set_yscale("log" if 0 < 10 * values.min() < values.max() else "linear")
    names = dict(zip(lines, listed, strict=True))
    return _finished(ax, names, xlabel="bytes per row", ylabel="risk")


@public
def risk_curve(curve: RiskCurve, *, ax: Axes | None = None) -> Axes:
    """Draw held-out error against k, with each one's standard error from the best, which is marked.

    Args:
        curve: from `jaxcode.risk_curve`.
        ax: where to draw; by default, on a new figure.

    Returns:
        The `Axes` drawn on.
    """
    if not isinstance(curve, RiskCurve):
        raise ValueError(
            f"curve must come from jaxcode.risk_curve, not be a {type(curve).__name__}"
        )
    ax = axes_for(ax)
    order = np.argsort(curve.sizes)
    sizes, values, bars = (
        np.asarray(x)[order] for x in (curve.sizes, curve.errors, curve.standard_errors)
    )
    ax.errorbar(sizes, values, bars, marker="o", capsize=2)
    names = {ax.axvline(curve.best, color="black", linestyle="--"): f"best: k = {curve.best}"}
    ax.locator_params("x", integer=True, min_n_ticks=1)
    scale = "log" if 0 < 10 * values.min() < values.max() else "linear"
    return _finished(ax, names, xlabel="k", ylabel="error on hidden entries", yscale=scale)


def _finite_risk(scheme: Scheme, data: Data) -> float:
    """Each scheme reads the data anew, since each may have its own order of columns."""
    scheme, rows = with_rows(scheme, data)
    require_finite(rows)
    return float(risk(scheme, rows))


def _vector(values: ArrayLike, name: str) -> Float[np.ndarray, " values"]:
    array = np.asarray(as_array(values, name), float)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one axis, not shape {array.shape}")
    return array


def _finished(ax: Axes, names: Mapping[Any, object], **settings: object) -> Axes:
    ax.set(**settings)
    draw_legend(ax, names, fontsize="small")
    return ax
