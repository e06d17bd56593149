"""The widget's plots as matplotlib figures, for readers without a kernel. None uses pyplot."""

from matplotlib.figure import Figure

from explorer.analysis.detail import detail_of
from explorer.analysis.result import Result
from explorer.analysis.sensitivity.sensitivity import USUAL_FORMATS
from explorer.errors import InputError, did_you_mean
from explorer.objectives.samplewise import KL
from explorer.runtime.worker import never
from explorer.ui.backend import Backend
from explorer.ui.plots.canvas import Plot, png_of
from explorer.ui.plots.frontier import frontier_figure
from explorer.ui.plots.layers import draw_drift, draw_memory, sensitivity_figure
from explorer.ui.plots.values import values_figure

KINDS = ("drift", "memory", "sensitivity", "frontier", "values")


def figure_of(backend: Backend, kind: str, layer: str | None) -> Figure:
    if kind not in KINDS:
        hint = did_you_mean(str(kind), KINDS)
        raise InputError(f"There is no plot {kind!r}. Use one of {', '.join(KINDS)}.{hint}")
    if (kind == "values") != (layer is not None):
        raise InputError('A layer is for one plot, which needs it: ex.plot("values", layer).')
    result = backend.run(backend.editor.plan)
    if layer is not None:
        return values_figure(
            layer, detail_of(backend.evaluator, result.plan, layer, never), result.plan[layer]
        )
    title = ["KL divergence"] * (backend.evaluator.main_measure == KL)
    if kind == "sensitivity":
        known = backend.history.sensitivities_for(result.plan.target)
        drifts = known or backend.sensitivity(USUAL_FORMATS, lambda _: None, never)
        return sensitivity_figure(drifts, list(result.layers), *title)
    if kind == "frontier":
        return frontier_figure(backend.history.points(result.plan.target), result.plan, *title)
    return (draw_drift if kind == "drift" else draw_memory)(Plot(), result)


def render(result: Result) -> tuple[bytes, bytes]:
    """Return the plots of drift and of memory as PNG."""
    return png_of(draw_drift(Plot(), result)), png_of(draw_memory(Plot(), result))
