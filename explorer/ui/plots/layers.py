"""Drift, memory and sensitivity along the layers."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import FigureBase
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from explorer.analysis.result import Result, format_bytes
from explorer.ui.appearance import ALARM, GREY, Format, leading_format, look_of
from explorer.ui.plots.canvas import (
    MARGINS,
    UNMEASURED,
    Plot,
    drift_axis,
    legend,
    style_axes,
    titled,
    write,
)
from explorer.ui.tree import sections_of

Canvas = TypeVar("Canvas", bound=FigureBase)

_CHARACTERS = 70  # That fit along the axis.
_SHADED_DECADES = 4
_OUTLIER = 5  # How many times the ninth decile a bar may be before it is cut short.


def draw_drift(figure: Canvas, result: Result) -> Canvas:
    """Plot each layer's drift. Infinite, unmeasured and overflows are along the top."""
    titled(figure, "Drift by layer")
    axes = figure.subplots(gridspec_kw=MARGINS)
    layers = list(result.layers.values())
    drifts = np.array([layer.drift for layer in layers])
    shown = np.isfinite(drifts) & (drifts > 0)
    _, top = drift_axis(axes, drifts)
    axes.plot(np.where(shown, drifts, np.nan), color=GREY, linewidth=0.6)

    def mark(
        chosen: Sequence[bool] | np.ndarray, heights: np.ndarray, label: str, **style: Any
    ) -> None:
        if places := np.flatnonzero(chosen).tolist():
            axes.plot(places, heights[places], linestyle="", label=label, **style)

    size = 3.5 if len(layers) < 100 else 2.5
    formats = [leading_format(layer.effective) for layer in layers]
    for fmt in dict.fromkeys(formats):
        chosen, look = shown & np.array([each == fmt for each in formats], bool), look_of(fmt)
        mark(chosen, drifts, fmt.name, color=look.colour, marker=look.marker, markersize=size)
    edge = np.full(len(layers), top)
    mark(np.isinf(drifts), edge, "infinite", color=GREY, marker="x", markersize=size)
    mark(np.isnan(drifts), edge, "unmeasured", color=UNMEASURED, marker="|", markersize=6)
    mark([layer.overflows > 0 for layer in layers], edge, "overflow", color=ALARM, marker="^")
    if not (drifts != 0).any():
        text = "No layer differs from the reference"
        write(axes, 0.5, 0.5, text, transform=axes.transAxes, ha="center", size=8)
    _frame(axes, list(result.layers), labelled=True)
    legend(figure, axes.get_legend_handles_labels()[0])
    return figure


def draw_memory(figure: Canvas, result: Result) -> Canvas:
    """Plot the bytes of each layer's parameters and of its output."""
    titled(figure, "Memory by layer")
    upper, lower = figure.subplots(2, gridspec_kw={**MARGINS, "hspace": 0.2})
    layers = result.layers.values()
    dtypes = [layer.dtype for layer in layers]
    stored = [layer.effective.weights or layer.dtype for layer in layers]
    _bars(upper, "parameters", [layer.bytes for layer in layers], stored)
    _bars(lower, "output", [layer.output_bytes for layer in layers], dtypes)
    for axes in (upper, lower):
        _frame(axes, list(result.layers), labelled=axes is lower)
    used = dict.fromkeys([*dtypes, *stored])
    legend(figure, [Patch(color=look_of(fmt).colour, label=fmt.name) for fmt in used])
    return figure


def sensitivity_figure(
    drifts: Mapping[tuple[str, str], float], paths: list[str], title: str = "Output drift"
) -> Plot:
    """A heat map, blank where a format has no effect. Misfits and the unmeasured are marked."""
    titled(figure := Plot(), f"{title} if one layer alone had a format")
    axes = figure.subplots(gridspec_kw={**MARGINS, "left": 0.17, "right": 0.95, "top": 0.84})
    names = list(dict.fromkeys(name for _, name in drifts))
    table = np.array([[drifts[path, name] for path in paths] for name in names], ndmin=2)
    powers = np.ma.log10(np.ma.masked_invalid(table))
    high = np.floor(powers.max()) + 1 if powers.count() else 0
    shades: dict[str, Any] = {"cmap": "YlGnBu", "vmin": high - _SHADED_DECADES, "vmax": high}
    image = axes.imshow(powers, aspect="auto", interpolation="nearest", **shades)
    for chosen, label, marker, colour in (
        (np.isinf(table), "does not fit", "^", ALARM),
        (np.isnan(table), "unmeasured", "|", UNMEASURED),
    ):
        if chosen.any():
            rows, columns = np.nonzero(chosen)
            axes.plot(columns, rows, marker, markersize=4, color=colour, label=label)
    legend(figure, axes.get_legend_handles_labels()[0], top=0.93)
    axes.set_yticks(range(len(names)), names)
    labels = FuncFormatter(lambda power, _: f"1e{power:.0f}")
    bar = figure.colorbar(image, ticks=MaxNLocator(integer=True), format=labels, fraction=0.04)
    bar.ax.tick_params(colors=GREY, labelsize=7, length=0)
    bar.ax.spines[:].set_visible(False)
    _frame(axes, paths, labelled=True)
    return figure


def _bar_ceiling(sizes: Sequence[int]) -> int:
    """Return the size at which an axis ends. An embedding would flatten all other bars."""
    ranked = sorted(filter(None, sizes)) or [4]
    usual = ranked[int(0.9 * (len(ranked) - 1))]
    return max(size for size in ranked if size <= _OUTLIER * usual)


def _bars(axes: Axes, title: str, sizes: Sequence[int], formats: Sequence[Format]) -> None:
    """Draw bars. Those beyond the ceiling end in an arrow, and the title gives the largest."""
    ceiling = _bar_ceiling(sizes)
    corners = [
        [(place - 0.42, 0), (place - 0.42, size), (place + 0.42, size), (place + 0.42, 0)]
        for place, size in enumerate(min(size, 1.1 * ceiling) for size in sizes)
    ]
    colours = [look_of(fmt).colour for fmt in formats]
    axes.add_collection(PolyCollection(corners, facecolors=colours, linewidths=0))
    if cut := [place for place, size in enumerate(sizes) if size > ceiling]:
        shades = [colours[place] for place in cut]
        axes.scatter(cut, [1.1 * ceiling] * len(cut), 14, shades, marker="^", clip_on=False)
        title += f" (▲ {'up to ' * (len(cut) > 1)}{format_bytes(max(sizes))})"
    axes.set_ylim(0, (1.55 if cut else 1.3) * max(ceiling, 4))
    axes.locator_params("y", nbins=3)
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda size, _: format_bytes(size) if size else "0")
    )
    write(axes, 0.01, 1, title, transform=axes.transAxes, va="top")


def _frame(axes: Axes, paths: list[str], *, labelled: bool) -> None:
    """Lay the layers along the x axis, in bands named after their containers."""
    count, sections = len(paths), sections_of(paths)
    margin = 0.7 + count / 100  # So that the first bar is not lost behind the axis.
    axes.set_xlim(-margin, max(count, 1) - 1 + margin)
    bands = [(start - 0.5, stop - start) for _, start, stop in sections[1::2]]
    shade: dict[str, Any] = {"color": GREY, "alpha": 0.1, "linewidth": 0, "zorder": -1}
    limits = axes.get_ylim()
    axes.broken_barh(bands, (0, 1), transform=axes.get_xaxis_transform(), **shade)
    axes.set_ylim(limits)
    axes.set_xticks([])  # Ticks take several times as long to draw as texts.
    for name, start, stop in sections if labelled else ():
        if len(name) <= _CHARACTERS * (stop - start) / count - 1:
            place = {"transform": axes.get_xaxis_transform(), "ha": "center", "va": "top"}
            write(axes, (start + stop - 1) / 2, -0.04, name, **place)
    style_axes(axes)
