"""Chromium drives JupyterLab, as a user would."""

import subprocess
import sys

import onnx
from playwright.sync_api import expect

from tests.app.lab import Widget, lab, run_cell
from tests.support import ROOT, f32, node, onnx_model

ODD_NAMES = ["<img src=x>", "$x_$", "=1+1"]
CELLS = [
    "%load_ext explorer\nex = %explore\nex",
    "print(ex.code())",
    "import explorer, numpy\n"
    "odd = explorer.load('odd.onnx', inputs=numpy.float32([1, 20]))\n"
    "odd.set('*', 'float16')\n"
    "import ipywidgets\nbox = ipywidgets.Output()\ndisplay(box)\nwith box: display(odd)",
]


def test_user_explores_two_models_in_one_notebook(notebook, ex):
    opened = notebook(CELLS)
    ends = ["x", "a", "b", "y"]
    nodes = map(node, ["Abs", "Exp", "Neg"], ends, ends[1:], ODD_NAMES)
    onnx.save(onnx_model(list(nodes), {"x": f32([1, 20])}), opened.folder / "odd.onnx")
    opened.run(0)
    demo = opened.widget()
    set_formats(demo, ex)
    use_the_keyboard(demo)
    sort_by_a_column(demo)
    size = demo.card("parameters").text_content()
    opened.run(2)
    fix_a_model_with_odd_names(opened.widget(1))
    expect(demo.card("parameters")).to_have_text(size)
    keep_the_keys_through_a_load_and_a_shutdown(demo)


def set_formats(widget, twin):
    """``twin`` is given the same plan by calls."""
    expect(widget.card("drift")).to_have_text("0")
    widget.choose("dtype of stage3", "float16")
    widget.field("weights of stage3").click()
    widget.field("Group size").fill("16")
    widget.press("int4_g16", "menuitemradio")
    expect(widget.field("weights of stage3")).to_have_text("int4 g16")
    widget.field("Filter layers").fill("stage1.*.conv")
    expect(widget.root.locator(".pe-layer")).to_have_count(2)
    # Twenty clicks at once, of which the last is then taken back.
    widget.field("dtype of all layers").evaluate(
        """(chip, dtypes) => dtypes.forEach((dtype) => {
            chip.click();
            document.querySelector(`.pe-menu:popover-open [aria-label=${dtype}]`).click();
        })""",
        ["float16", "bfloat16"] * 9 + ["float64", "float16"],
    )
    widget.field("Filter layers").fill("")
    widget.press("Undo")
    twin.set("stage3", "float16", weights="int4", group_size=16)
    twin.set("stage1.*.conv", "float64")
    expect(widget.field("dtype of stage1.first.conv")).to_have_text("float64")
    widget.settle()
    shown = float(widget.card("drift").text_content())
    assert shown == float(f"{twin.run().drift:.1e}")
    expect(widget.root.locator('.pe-profile [data-format="int4_g16"]')).to_have_count(2)
    assert run_cell(widget.page, 1).strip() == twin.code()

    widget.press("Outputs", "tab")
    expect(widget.root.locator(".pe-sample img")).to_have_count(12)
    widget.press("Plans", "tab")
    expect(widget.root.locator(".pe-code")).to_have_text(twin.code())
    widget.press("Reset")
    expect(widget.card("drift")).to_have_text("0")


def use_the_keyboard(widget):
    widget.row("stage1.first.conv").locator(".pe-label").click()
    expect(widget.root.locator(".pe-detail-name")).to_contain_text("360×16×8×8")
    # The shapes have room once the file browser is closed.
    widget.page.evaluate("jupyterapp.commands.execute('application:toggle-left-area')")
    expect(widget.row("stage1.first.conv").locator(".pe-shape")).to_have_text("360×16×8×8")
    expect(widget.root.locator(".pe-histograms")).to_contain_text("Activations")
    expect(widget.root.locator(".pe-profile .pe-mark")).to_have_count(1)
    # In JupyterLab's own command mode, B would add a cell.
    for key in ("b", "w", "ArrowDown", "Enter", "p"):
        widget.page.keyboard.press(key)
    expect(widget.root.locator(".pe-toolbar")).to_contain_text("3 pinned")
    expect(widget.field("weights of stage1.first.conv")).to_have_text("int8")
    expect(widget.field("weights of stage3")).to_have_text("mixed")
    expect(widget.field("weights of stage3")).to_have_attribute("title", "2 none, 1 int8")
    expect(widget.page.locator(".jp-Cell")).to_have_count(len(CELLS))

    # Pinned layers have no menu of formats, but a way to one.
    widget.page.keyboard.press("d")
    expect(widget.root.get_by_role("menuitemradio")).to_have_count(0)
    widget.press("Unpin", "menuitem")
    expect(widget.field("Pin stage1.first.conv")).to_have_attribute("aria-pressed", "false")
    widget.page.keyboard.press("Control+z")
    expect(widget.field("Pin stage1.first.conv")).to_have_attribute("aria-pressed", "true")


def sort_by_a_column(widget):
    widget.press("Sensitivity", "tab")
    widget.press("Estimate sensitivities")
    widget.press("Bytes", "columnheader")
    expect(widget.root.locator(".pe-layer").first).to_contain_text("stage3.second.conv")
    expect(widget.root.get_by_role("columnheader", name="If int8")).to_be_visible()
    widget.settle()


def fix_a_model_with_odd_names(widget):
    expect(widget.root.locator(".pe-layer .pe-label")).to_have_text(ODD_NAMES)
    widget.root.get_by_role("button", name="The Exp in $x_$ gives").click()
    expect(widget.root.locator(".pe-detail-name b")).to_have_text("$x_$")
    expect(widget.card("drift")).to_have_text("∞")
    expect(widget.row("<img src=x>").locator(".pe-absmax")).to_have_text("20")
    widget.press("Fix")
    expect(widget.root.locator(".pe-findings")).to_contain_text("Fix widened")
    expect(widget.root.locator("img")).to_have_count(0)


def keep_the_keys_through_a_load_and_a_shutdown(widget):
    widget.field("Model").fill("odd.onnx")
    widget.press("Load")
    widget.press("Replace")
    expect(widget.row("all layers")).to_contain_text("All 3 layers")
    expect(widget.root).to_be_focused()
    widget.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(widget.root.get_by_role("alert")).to_contain_text("gone")
    widget.page.keyboard.type("dd")
    expect(widget.root.locator(".pe-menu")).to_have_count(0)
    expect(widget.page.locator(".jp-Cell")).to_have_count(len(CELLS))


def test_wheel_opens_the_quick_start_from_any_folder(page, tmp_path):
    site = tmp_path / ".site"
    install = ["pip", "install", "--quiet", "--no-deps", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    with lab(tmp_path, site / "bin" / "explorer", "lab", PYTHONPATH=str(site)) as (address, token):
        page.goto(f"{address}/?token={token}")
        run_cell(page, 1)
        expect(Widget(page).card("accuracy")).to_have_text("98.3%")
        # The checkout is installed too, so make sure that it is the wheel that ran.
        page.evaluate(
            "jupyterapp.shell.currentWidget.content.widgets[3].model.sharedModel.source = "
            "'print(explorer.__file__)'"
        )
        assert run_cell(page, 3).strip() == f"{site}/explorer/__init__.py"
