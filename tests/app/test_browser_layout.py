"""The table and the plots, in windows of several sizes."""

import itertools

import pytest
from playwright.sync_api import expect

from tests.app.encoder import BLOCKS, save_encoder

ENCODER = """import explorer
from tests.app.encoder import INPUTS
ex = explorer.load("an-encoder-with-a-rather-long-name.onnx", inputs=INPUTS)
ex.set("*", "float16")
ex"""
SEARCH = """import explorer
ex = explorer.demo()
found = ex.search(max_drift=0.01)
ex"""

# The texts that reach beyond the widget, or beyond a box that clips them.
CUT_OFF = """root => {
    const labels = `.pe-tab, .pe-title, .pe-field-title, .pe-label, .pe-figure, .pe-chip span,
        .pe-button, .pe-card > *, .pe-legend > *, .pe-facts > *, svg text`;
    const isCut = (label) => {
        const box = label.getBoundingClientRect();
        const frame = (label.closest(".pe-panel, .pe-table") ?? root).getBoundingClientRect();
        const isClipped = label instanceof HTMLElement && label.scrollWidth > label.clientWidth + 1;
        return box.width && (isClipped || box.left < frame.left - 1 || box.right > frame.right + 1);
    };
    return [...root.querySelectorAll(labels)].filter(isCut).map((label) => label.textContent);
}"""
ROWS_IN_SIGHT = """table => [...table.querySelectorAll(".pe-rows .pe-line")].filter((line) => {
    const box = line.getBoundingClientRect();
    return line.contains(document.elementFromPoint(box.left + 40, box.top + box.height / 2));
}).map((line) => line.dataset.path)"""


def resize(widget, width, height):
    widget.page.set_viewport_size({"width": width, "height": height})
    drawn(widget)
    widget.root.evaluate("root => root.scrollIntoView()")
    drawn(widget)


def drawn(widget):
    """A change of size is seen in one frame, and drawn in the next."""
    for _ in range(3):
        widget.page.evaluate("new Promise(requestAnimationFrame)")


def filtered(widget, text):
    """Return the paths of the layers that the table shows for a filter."""
    widget.field("Filter layers").fill(text)
    drawn(widget)
    return widget.root.locator(".pe-layer").evaluate_all("all => all.map((e) => e.dataset.path)")


def in_blocks(part, blocks=range(BLOCKS)):
    return [f"encoder.layer.{block}.{part}" for block in blocks]


def test_table_and_plots_of_a_deep_model(notebook):
    opened = notebook([ENCODER, "ex.sensitivity(['int8']);", "\n" * 60])
    save_encoder(opened.folder / "an-encoder-with-a-rather-long-name.onnx")
    opened.run(0)
    opened.run(1)
    widget = opened.widget()
    see_what_is_unmeasured(widget)
    see_the_bars_beside_an_embedding(widget)
    filter_by_path_and_by_state(widget)
    scroll_the_table_and_the_page(widget)
    see_the_footer_and_its_messages(widget)
    narrow_the_window(widget)


def see_what_is_unmeasured(widget):
    assert filtered(widget, "unmeasured") == ["head.rare"]
    for column in ("drift", "sensitivity"):
        expect(widget.row("head.rare").locator(f".pe-{column}")).to_have_text("unmeasured")
    assert filtered(widget, "head.[ru]*") == ["head.rare", "head.usual"]
    expect(widget.row("head").locator(".pe-drift")).to_contain_text("≥")
    expect(widget.root.locator(".pe-plots .pe-legend")).to_contain_text("unmeasured")
    assert widget.root.locator(".pe-unmeasured").bounding_box()["width"] > 0


def see_the_bars_beside_an_embedding(widget):
    """The embedding is 500 times as large as each other weight."""
    labels = widget.root.locator(".pe-profile text").all_text_contents()
    assert {"128 B", "64 kB"} <= set(labels)
    heights = widget.root.locator(".pe-profile .pe-weights path").evaluate(
        "bars => bars.getAttribute('d').match(/v[-.\\d]+/g).map((step) => -step.slice(1))"
    )
    assert sum(height > 10 for height in heights) == 3 * BLOCKS + 2


def filter_by_path_and_by_state(widget):
    assert filtered(widget, "layer.*.Intermediate") == in_blocks("intermediate.dense")
    assert filtered(widget, "layer.?.output") == in_blocks("output.dense", range(10))
    assert filtered(widget, "*?" * 40 + "[9-0]") == []
    assert filtered(widget, "float32") == []
    assert "head.square" in filtered(widget, "overflow")
    assert filtered(widget, "findings") == filtered(widget, "overflow")

    widget.press("Fix")
    expect(widget.root.locator(".pe-layer")).to_have_count(0)
    widened = filtered(widget, "changed")
    assert "head.square" in widened
    assert filtered(widget, "float32") == widened
    assert filtered(widget, "fp32 square") == ["head.square"]

    assert filtered(widget, "layer.3.attention") == in_blocks("attention.self.query", [3])
    widget.root.locator(".pe-layer .pe-label").click()
    widget.press("In every block")
    widget.page.keyboard.press("d")
    widget.press("bfloat16", "menuitemradio")
    assert filtered(widget, "bfloat16") == in_blocks("attention.self.query")
    assert filtered(widget, "float16 attention") == []
    widget.settle()


def scroll_the_table_and_the_page(widget):
    filtered(widget, "encoder")
    resize(widget, 1280, 800)
    table, menu = widget.root.get_by_role("treegrid"), widget.root.locator(".pe-menu")
    assert len(table.evaluate(ROWS_IN_SIGHT)) >= 14
    expect(widget.field("Containers")).to_be_hidden()

    # The row after a block's own is now the first that is clear of the containers' line.
    offset = widget.row("encoder.layer.5").evaluate("line => line.offsetTop")
    table.evaluate("(table, top) => (table.scrollTop = top)", offset)
    expect(widget.field("Containers").get_by_role("button")).to_have_text(["encoder.layer", "5"])
    assert table.evaluate(ROWS_IN_SIGHT)[0] == "encoder.layer.5.attention.self.query"

    widget.field("dtype of all layers").click()
    expect(menu).to_be_visible()
    widget.card("drift").hover()
    widget.page.mouse.wheel(0, 60)
    expect(menu).to_have_count(0)


def see_the_footer_and_its_messages(widget):
    footer, name = widget.root.locator(".pe-footer"), widget.field("File name")
    assert name.evaluate("field => field.scrollWidth <= field.clientWidth")
    assert widget.root.locator(".pe-cards").evaluate(CUT_OFF) == []
    height = footer.bounding_box()["height"]
    widget.root.locator(".pe-all .pe-pin").click()
    expect(widget.root.locator(".pe-toolbar")).to_contain_text("pinned")
    assert footer.bounding_box()["height"] == height
    widget.press("Undo")

    footer.evaluate("footer => footer.scrollIntoView({ block: 'end' })")
    name.fill("m.gguf")
    name.press("Enter")
    expect(widget.root.locator('.pe-status[data-line="export"]')).to_be_in_viewport(ratio=0.9)


def narrow_the_window(widget):
    filtered(widget, "layer.1.")
    widget.root.locator(".pe-layer .pe-label").first.click()
    expect(widget.root.locator(".pe-histograms")).to_contain_text("Activations")
    resize(widget, 800, 2000)
    assert widget.root.bounding_box()["width"] == pytest.approx(368, abs=20)
    expect(widget.root.get_by_role("columnheader", name="Drift")).to_be_in_viewport(ratio=1)
    expect(widget.root.get_by_role("columnheader", name="Inherited")).to_have_count(0)
    widget.choose("Sort by", "Inherited")
    expect(widget.root.locator(".pe-title")).to_contain_text(["Inherited", "Drift"])
    widget.choose("Sort by", "Place in the model")
    boxes = [widget.root.locator(f".pe-{n}").bounding_box() for n in ("table", "plots", "tabs")]
    assert all(a["y"] + a["height"] <= b["y"] for a, b in itertools.pairwise(boxes))
    for tab in widget.root.get_by_role("tab").all():
        tab.click()
        drawn(widget)
        assert widget.root.evaluate(CUT_OFF) == []


def test_each_point_of_the_frontier_applies_its_own_plan(notebook):
    opened = notebook([SEARCH, "print(*sorted(point.bytes for point in found.frontier))"])
    opened.run(0)
    widget = opened.widget()
    sizes = opened.run(1).split()
    resize(widget, 1280, 800)
    points, lines = widget.root.locator(".pe-point"), widget.root.locator(".pe-points > button")
    expect(points).to_have_count(lines.count())
    assert lines.count() >= len(sizes) > 5

    for place in range(lines.count()):
        points.nth(place).click()
        expect(lines.nth(place)).to_have_attribute("aria-current", "true")
        expect(widget.card("parameters")).to_have_text(
            lines.nth(place).locator(".pe-size").inner_text()
        )
    lines.first.click()
    expect(widget.card("parameters")).to_have_text(lines.first.locator(".pe-size").inner_text())
    expect(lines.first).to_be_focused()
