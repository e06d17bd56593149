"""Memory against drift, for the plans that a search or the user has run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from explorer.analysis.result import format_bytes
from explorer.analysis.search.result import Point, frontier_of
from explorer.plan.plan import Plan
from explorer.ui.appearance import GREY, format_drift, look_of_plan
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
from explorer.ui.summary import is_refined

_INCHES = (6.4, 2.4)
_PLOT_SHARE = 0.66  # Of the width. The list has the rest.
_LINE = 0.135  # The height of a line of the list, in inches.
_POINT_GAP, _LABEL_GAP = 0.025, 0.15  # As shares of the axis.
_IN_FORCE = "#1976d2"


def frontier_figure(
    sources: Mapping[str, Sequence[Point]], current: Plan, title: str = "Drift"
) -> Plot:
    """Plot and list the plans. A drift of 0 lies along the bottom, and infinity along the top."""
    everything = [point for points in sources.values() for point in points]
    in_force = [point for point in everything if point.plan == current][:1]
    listed = _worth_listing(everything, [*in_force, *sources["uniform"]])
    figure = Plot((_INCHES[0], max(_INCHES[1], _LINE * (len(listed) + 3))))
    titled(figure, f"{title} against size")
    axes = figure.subplots(gridspec_kw={**MARGINS, "left": 0.08, "right": _PLOT_SHARE})
    zero, infinite = drift_axis(axes, np.array([point.error for point in everything]))
    _size_axis(axes, sorted({point.bytes for point in everything}))
    measured = {
        source: [point for point in points if not math.isnan(point.error)]
        for source, points in {**sources, "in force": in_force}.items()
    }

    def height(point: Point) -> float:
        return infinite if math.isinf(point.error) else point.error or zero

    def mark(points: Sequence[Point], **style: Any) -> None:
        if points:
            style = {"linestyle": "", "marker": "o", "markersize": 4, "color": GREY, **style}
            axes.plot([point.bytes for point in points], list(map(height, points)), **style)

    mark(measured["tried"], label="tried", fillstyle="none")
    mark(measured["frontier"], label="searched", linestyle="-", linewidth=0.6)
    for point in measured["uniform"]:
        look = look_of_plan(point.plan)
        mark([point], color=look.colour, marker=look.marker, markersize=6)
        write(axes, point.bytes, height(point), f"  {point.label}", va="bottom")
    mark(measured["in force"], label="in force", fillstyle="none", markersize=9, color=_IN_FORCE)
    # With no drift to stand at, such a plan is a line at its size.
    for place, point in enumerate(each for each in everything if math.isnan(each.error)):
        label = None if place else "unmeasured"
        axes.axvline(point.bytes, color=UNMEASURED, linestyle=":", linewidth=1, label=label)
    for text, y in (("0", zero), ("∞", infinite)):
        if y in map(height, everything):
            write(
                axes, -0.01, y, text, transform=axes.get_yaxis_transform(), ha="right", va="center"
            )
    style_axes(axes)
    legend(figure, axes.get_legend_handles_labels()[0])
    _list_plans(figure, listed, current)
    return figure


def _size_axis(axes: Axes, sizes: Sequence[int]) -> None:
    """Fit x to the sizes: logarithmic, with a gap after each, since a search's plans crowd."""
    if not sizes:
        return
    powers = np.log1p(sizes) - np.log1p(sizes[0])
    gaps = min(_POINT_GAP, 0.8 / len(sizes)) * np.arange(len(sizes))
    places = gaps + (1 - gaps[-1]) * powers / (powers[-1] or 1)
    knots = [sizes[0] - 1, *sizes, sizes[-1] + 1], [-0.07, *places, 1.1]
    axes.set_xscale(
        "function",
        functions=(lambda x: np.interp(x, *knots), lambda x: np.interp(x, *knots[::-1])),
    )
    axes.set_xlim(knots[0][0], knots[0][-1])
    ticks, free = [], 0.0
    for size, place in zip(sizes, places, strict=True):
        if place >= free:
            ticks.append(size)
            free = place + _LABEL_GAP
    axes.set_xticks(ticks, [format_bytes(size) for size in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _worth_listing(points: Sequence[Point], anyway: Sequence[Point]) -> list[Point]:
    """Return the plans that no other beats and those wanted anyway, each once, smallest first."""
    best = frontier_of(point for point in points if not math.isnan(point.error))
    distinct = {(point.bytes, str(point.error)): point for point in (*best, *anyway)}
    return sorted(distinct.values(), key=lambda point: point.bytes)


def _list_plans(figure: Plot, points: Sequence[Point], current: Plan) -> None:
    for line, point in enumerate(points):
        y = 1 - _LINE * (line + 3) / figure.get_figheight()
        colour = _IN_FORCE if point.plan == current else GREY
        write(figure, _PLOT_SHARE + 0.09, y, format_bytes(point.bytes), ha="right", color=colour)
        write(figure, _PLOT_SHARE + 0.105, y, format_drift(point.error), color=colour)
        label = point.label or "refined" * is_refined(point.plan)
        write(figure, 0.995, y, label, ha="right", color=colour)
