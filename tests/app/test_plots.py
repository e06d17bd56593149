import numpy as np
import pytest
from matplotlib.colors import to_hex

import explorer
from explorer.analysis.search.result import Point
from explorer.ui.appearance import look_of
from explorer.ui.plots.frontier import frontier_figure
from tests.app.encoder import INPUTS, save_encoder
from tests.support import f32, node


def test_plots_show_each_layers_figures_and_mark_overflows(explore):
    names = ["<img src=x>", "$x_$", "last"]
    nodes = [
        node("Mul", "x w", "a", names[0]),
        node("Exp", "a", "b", names[1]),
        node("Abs", "b", "y", names[2]),
    ]
    ex = explore(nodes, {"x": f32([0.1, 20.1])}, {"w": f32([1, 1])})
    ex.plan = {names[0]: "bfloat16", names[1]: "float16"}
    result = ex.run()
    (axes,) = ex.plot("drift").axes
    points = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert axes.get_yscale() == "log"
    assert points["bfloat16"] == [[0, result.layers[names[0]].drift]]
    assert [[x for x, _ in points[label]] for label in ("overflow", "infinite")] == [[1], [1, 2]]

    parameters, outputs = (axes.collections[0] for axes in ex.plot("memory").axes)
    heights = [
        [path.vertices[:, 1].max() for path in bars.get_paths()] for bars in (parameters, outputs)
    ]
    assert heights == [[4, 0, 0], [4, 4, 8]]
    assert list(map(to_hex, outputs.get_facecolor())) == [
        look_of(layer.dtype).colour for layer in result.layers.values()
    ]

    # As mathematics, "$x_$" could not be drawn.
    figures = [ex.plot("values", names[1]), *map(ex.plot, ("drift", "sensitivity", "frontier"))]
    for figure in figures:
        assert figure._repr_png_()[0].startswith(b"\x89PNG")
    assert names[1] in [text.get_text() for text in figures[1].axes[0].texts]
    assert "image/png" in ex._repr_mimebundle_()
    ex.close()


def test_heat_map_and_frontier_show_what_the_calls_returned(ex):
    drifts = ex.sensitivity(["float16", "int8"])
    shades = ex.plot("sensitivity").axes[0].images[0].get_array()
    expected = [[drifts[path, name] for path in ex.layers] for name in ("float16", "int8")]
    np.testing.assert_allclose((10**shades).filled(0), expected)

    ex.set("*", "bfloat16")
    result = ex.run()
    lines = {
        line.get_label(): line.get_xydata().tolist() for line in ex.plot("frontier").axes[0].lines
    }
    assert lines["tried"][1:] == lines["in force"] == [[result.memory.parameters, result.drift]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["drif"], "Did you mean 'drift'"),
        (["values"], "needs it"),
        (["values", "x"], "matches none"),
    ],
)
def test_unknown_plot_is_refused(ex, arguments, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        ex.plot(*arguments)


@pytest.fixture
def encoder(tmp_path):
    ex = explorer.load(save_encoder(tmp_path / "encoder.onnx"), inputs=INPUTS, device="cpu")
    ex.set("*", "bfloat16")
    return ex


def test_embedding_is_cut_short_and_leaves_the_other_bars_their_height(encoder):
    axes = encoder.plot("memory").axes[0]
    heights = [path.vertices[:, 1].max() for path in axes.collections[0].get_paths()]
    assert heights[1] == 8 * 8 * 2 > axes.get_ylim()[1] / 2
    assert heights[1] < heights[0] < axes.get_ylim()[1]
    assert "parameters (▲ 64 kB)" in [text.get_text() for text in axes.texts]


def test_layer_that_never_ran_is_marked_as_unmeasured(encoder):
    encoder.sensitivity(["int8"])
    for kind in ("drift", "sensitivity"):
        lines = {line.get_label(): line for line in encoder.plot(kind).axes[0].lines}
        assert list(lines["unmeasured"].get_xdata()) == [list(encoder.layers).index("head.rare")]


def test_frontier_spreads_crowded_plans_lists_them_and_gives_the_unmeasured_no_height(ex):
    sizes = [50_000, 50_001, 50_002, 51_000, 300_000]
    found = [Point(plan=ex.plan, bytes=size, drift=10.0**-k) for k, size in enumerate(sizes)]
    unknown = Point(plan=ex.plan, bytes=60_000, drift=np.nan)
    figure = frontier_figure({"tried": [unknown], "frontier": found, "uniform": []}, ex.plan)
    (axes,) = figure.axes
    lines = {line.get_label(): line for line in axes.lines}
    assert set(lines) == {"searched", "unmeasured"}
    to_share = axes.transData + axes.transAxes.inverted()
    across = to_share.transform(lines["searched"].get_xydata())[:, 0]
    assert 0 < across[0] < 0.1
    assert 0.9 < across[-1] < 1
    assert np.diff(across).min() > 0.02
    assert {"51 kB", "1.0e-3", "60 kB", "unmeasured"} <= {text.get_text() for text in figure.texts}
