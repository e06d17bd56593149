import numpy as np
import pytest
from matplotlib.colors import to_hex

import explorer
from explorer.ui.appearance import look_of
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
