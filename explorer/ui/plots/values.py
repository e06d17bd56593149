"""The magnitudes in one layer, against the ranges of formats."""

import numpy as np

from explorer.analysis.detail import Detail
from explorer.plan.precision import Precision
from explorer.ui.appearance import GREY, look_of
from explorer.ui.plots.canvas import Plot, style_axes, titled, write
from explorer.ui.ranges import spans_for, window_of


def values_figure(path: str, detail: Detail, precision: Precision) -> Plot:
    """Plot a layer's histograms, by powers of two and with counts on a logarithmic scale."""
    titled(figure := Plot((6.0, 2.1)), path)
    both = {"weights": detail.weights, "inputs": detail.activations}
    shown = {field: histogram for field, histogram in both.items() if histogram.counts}
    if not shown:
        write(figure, 0.5, 0.5, "It has no values other than 0 that can be shown", ha="center")
        return figure
    margins = {"left": 0.12, "right": 0.99, "bottom": 0.11, "top": 0.78, "wspace": 0.35}
    panels = figure.subplots(1, len(shown), squeeze=False, gridspec_kw=margins)[0]
    for axes, (field, histogram) in zip(panels, shown.items(), strict=True):
        powers, heights = list(histogram.counts), np.log1p(list(histogram.counts.values()))
        axes.bar(
            np.maximum(powers, window_of(powers)[0]),
            4 * heights / heights.max(),
            0.9,
            align="edge",
            color=GREY,
        )
        spans = spans_for(precision, field, histogram.largest)
        for row, span in enumerate(spans, 1):
            for start, alpha in ((span.smallest, 0.4), (span.normal, 1)):
                colour = look_of(span.format).colour
                axes.hlines(-row, np.log2(start), np.log2(span.largest), colour, lw=4, alpha=alpha)
        axes.set_yticks(-np.arange(1, len(spans) + 1), [span.format.name for span in spans])
        low, high = window_of(powers)
        decades = np.arange(np.ceil(low * np.log10(2)), high * np.log10(2)).astype(int)
        decades = decades[:: -(-len(decades) // 6)]
        axes.set_xticks(decades * np.log2(10), [f"1e{power}" for power in decades])
        axes.set_xlim(low, high)
        title = "weights" if field == "weights" else "activations"
        write(axes, 0, 1.03, f"{title}, up to {histogram.largest:.3g}", transform=axes.transAxes)
        style_axes(axes)
    return figure
