"""Chromium drives JupyterLab, as a user would."""

import subprocess
import sys

import onnx
from playwright.sync_api import expect

import explorer
from tests.app.lab import lab, notebook, run_cell
from tests.support import ROOT, f32, node, onnx_model

expect.set_options(timeout=60_000)

ODD_NAMES = ["<img src=x>", "$x_$", "=1+1"]
CELLS = [
    "%load_ext explorer\nex = %explore\nex",
    "print(ex.code())",
    "import explorer, numpy\n"
    "odd = explorer.load('odd.onnx', inputs=numpy.float32([1, 20]))\n"
    "odd.set('*', 'float16')\n"
    "import ipywidgets\nbox = ipywidgets.Output()\ndisplay(box)\nwith box: display(odd)",
]


class Widget:
    def __init__(self, page, place=0):
        self.page, self.root = page, page.locator(".pe-explorer").nth(place)

    def card(self, name):
        return self.root.locator(f".pe-card-{name} b")

    def row(self, path):
        return self.root.locator(f'.pe-line[data-path="{path}"]')

    def field(self, label):
        return self.root.get_by_label(label, exact=True)

    def press(self, name, role="button"):
        self.root.get_by_role(role, name=name, exact=True).click()

    def choose(self, control, name):
        self.field(control).click()
        self.press(name, "menuitemradio")

    def settle(self):
        expect(self.root).not_to_contain_class("pe-stale")


def test_user_explores_two_models_in_one_notebook(page, tmp_path, ex):
    ends = ["x", "a", "b", "y"]
    nodes = map(node, ["Abs", "Exp", "Neg"], ends, ends[1:], ODD_NAMES)
    onnx.save(onnx_model(list(nodes), {"x": f32([1, 20])}), tmp_path / "odd.onnx")
    errors = []
    page.on("pageerror", lambda error: "blob:" in (error.stack or "") and errors.append(error))
    with notebook(page, tmp_path, CELLS):
        run_cell(page, 0)
        demo = Widget(page)
        set_formats(demo, ex)
        use_the_keyboard(demo)
        see_the_saved_picture_follow(demo)
        search_and_export(demo, tmp_path)
        size = demo.card("parameters").text_content()
        run_cell(page, 2)
        fix_a_model_with_odd_names(Widget(page, 1))
        expect(demo.card("parameters")).to_have_text(size)

        page.get_by_label("Model", exact=True).fill("odd.onnx")
        page.get_by_role("button", name="Load", exact=True).click()
        expect(demo.row("all layers")).to_contain_text("All 3 layers")
        expect(demo.root.get_by_role("heading")).to_have_text("odd")
        see_that_the_kernel_is_gone(demo)
    assert not errors


def set_formats(widget, twin):
    """``twin`` is given the same plan by calls."""
    expect(widget.card("drift")).to_have_text("0")
    widget.choose("dtype of stage3", "float16")
    widget.field("weights of stage3").click()
    widget.field("Group size").fill("16")
    widget.press("Set")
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
    expect(widget.root.locator(".pe-search")).to_contain_text("3 pinned")
    expect(widget.field("weights of stage1.first.conv")).to_have_text("tf32")
    expect(widget.field("weights of stage3")).to_have_text("mixed")
    expect(widget.field("weights of stage3")).to_have_attribute("title", "2 none, 1 tf32")
    expect(widget.page.locator(".jp-Cell")).to_have_count(len(CELLS))


def see_the_saved_picture_follow(widget):
    picture, selected = widget.page.locator(".pe-saved"), widget.row("stage1.first.conv")
    before = picture.get_attribute("src")
    widget.choose("dtype of stem", "float16")
    expect(picture).not_to_have_attribute("src", before)
    expect(picture).to_be_hidden()
    # A view that was built anew would have no selection.
    expect(selected).to_have_attribute("aria-selected", "true")
    widget.press("Undo")


def search_and_export(widget, folder):
    widget.press("Sensitivity", "tab")
    widget.press("Estimate sensitivities")
    widget.press("Bytes", "columnheader")
    expect(widget.root.locator(".pe-layer").first).to_contain_text("stage3.second.conv")
    expect(widget.root.get_by_role("columnheader", name="If int8")).to_be_visible()
    widget.field("Limit").fill("0.02")
    widget.press("Search")
    expect(widget.root.get_by_text("It was applied")).to_be_visible()
    widget.root.locator(".pe-uniform").first.click()
    expect(widget.field("dtype of head")).to_have_text("float16")
    expect(widget.field("weights of head")).to_have_text("–")

    widget.press("Export")
    with widget.page.expect_download() as download:
        widget.press("Download")
    exported = folder / "digits-cast.safetensors"
    assert download.value.path().read_bytes() == exported.read_bytes()
    plan = explorer.load(exported).plan
    assert (str(plan["head"]), str(plan["stage3.first.conv"].weights)) == ("float16", "tf32")
    widget.choose("dtype of head", "float32")
    expect(widget.root.get_by_text("The plan has changed since this export")).to_be_visible()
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


def see_that_the_kernel_is_gone(widget):
    notice = "root => getComputedStyle(root, '::before').content.includes('kernel is gone')"
    assert not widget.root.evaluate(notice)
    widget.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    widget.page.wait_for_function(notice, arg=widget.root.element_handle())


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
