"""Memory against drift, for the plans that a search or the user has run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter

from explorer.analysis.result import format_bytes
from explorer.analysis.search.found import Point
from explorer.precision.plan import Plan
from explorer.ui.appearance import GREY, look_of_plan
from explorer.ui.plots.canvas import MARGINS, Plot, drift_axis, legend, quieten, titled, write


def frontier_figure(sources: Mapping[str, Sequence[Point]], current: Plan) -> Plot:
    """A drift of 0 lies along the bottom, and an infinite one along the top."""
    titled(figure := Plot(), "Drift against size")
    axes = figure.subplots(gridspec_kw=MARGINS)
    everything = [point for points in sources.values() for point in points]
    zero, infinite = drift_axis(axes, np.array([point.drift for point in everything]))

    def height(point: Point) -> float:
        return (point.drift or zero) if np.isfinite(point.drift) else infinite

    def mark(points: Sequence[Point], **style: Any) -> None:
        if points:
            style = {"linestyle": "", "marker": "o", "markersize": 4, "color": GREY, **style}
            axes.plot([point.bytes for point in points], list(map(height, points)), **style)

    mark(sources["tried"], label="tried", fillstyle="none")
    mark(sources["frontier"], label="searched", linestyle="-", linewidth=0.6)
    for point in sources["uniform"]:
        look = look_of_plan(point.plan)
        mark([point], color=look.colour, marker=look.marker, markersize=6)
        write(axes, point.bytes, height(point), f"  {point.label}", va="bottom")
    in_force = [point for point in everything if point.plan == current][:1]
    mark(in_force, label="in force", fillstyle="none", markersize=9, color="#1976d2")
    for text, y in (("0", zero), ("∞", infinite)):
        if y in map(height, everything):
            write(
                axes, -0.01, y, text, transform=axes.get_yaxis_transform(), ha="right", va="center"
            )
    axes.set_xlim(0, 1.08 * max([1, *(point.bytes for point in everything)]))
    axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(size)))
    quieten(axes)
    legend(figure, axes.get_legend_handles_labels()[0])
    return figure
