"""In Chromium: the widget asks before it loses work, and says truly what it wrote."""

import re

from playwright.sync_api import expect

import explorer

CELLS = [
    "%load_ext explorer\nimport numpy, time\n"
    "few = numpy.random.default_rng(0).random((3, 1, 8, 8), dtype='f')\n"
    "class Slow(list):\n"
    "    def __iter__(self): open('waiting', 'w').close(); time.sleep(600)\n"
    "slow = Slow([few])\n"
    "ex = %explore\nex",
    "print(ex.pinned, list(ex.kept), ex.plan['head'], ex.plan['stem.conv'])",
]


def line(widget, name):
    return widget.root.locator(f'.pe-status[data-line="{name}"]')


def submit(widget, label, text):
    widget.field(label).fill(text)
    widget.field(label).press("Enter")


def test_user_keeps_their_work_from_pins_to_export(notebook):
    nb = notebook(CELLS)
    nb.run(0)
    widget = nb.widget()
    pin_a_layer(widget)
    keep_rename_and_delete(widget)
    assert nb.run(1).strip() == "['head'] ['best'] bfloat16 float16"
    search_within_the_suggested_size(widget)
    export_and_download(widget, nb.folder)
    pick_other_inputs_and_then_another_model(widget, nb)


def pin_a_layer(widget):
    widget.choose("dtype of head", "bfloat16")
    widget.row("head").locator(".pe-label").click()
    widget.page.keyboard.press("p")
    expect(widget.root.locator(".pe-toolbar")).to_contain_text("1 pinned")
    widget.press("Undo")
    expect(widget.root.locator(".pe-toolbar")).not_to_contain_text("pinned")
    widget.row("head").locator(".pe-label").click()
    widget.page.keyboard.press("p")
    widget.choose("dtype of all layers", "float16")
    widget.press("Reset")
    expect(widget.field("dtype of stem")).to_have_text("float32")
    expect(widget.field("dtype of head")).to_have_text("bfloat16")


def keep_rename_and_delete(widget):
    names = widget.root.locator(".pe-kept tr[title] th")
    widget.press("Plans", "tab")
    expect(widget.root.locator(".pe-code")).to_contain_text('ex.pin("head")')
    submit(widget, "Name of the plan", "first")
    expect(names).to_have_text(["first"])
    widget.choose("dtype of stem", "float16")
    submit(widget, "Name of the plan", "first")
    expect(line(widget, "keep")).to_contain_text("Another plan is kept as “first”")
    expect(widget.root.get_by_role("button", name="Cancel")).to_be_focused()
    widget.page.keyboard.press("Enter")
    expect(line(widget, "keep")).to_be_hidden()
    expect(widget.field("Name of the plan")).to_have_value("first")
    submit(widget, "Name of the plan", "2")
    expect(names).to_have_text(["first", "2"])
    widget.press("Rename 2")
    submit(widget, "New name of 2", "best")
    expect(names).to_have_text(["first", "best"])
    widget.press("Delete first")
    widget.press("Delete")
    expect(names).to_have_text(["best"])


def search_within_the_suggested_size(widget):
    """Half of the reference's 314 kB is out of reach of float16."""
    widget.field("Target").select_option("onnx")
    expect(widget.field("File format")).to_have_value(".onnx")
    widget.root.locator(".pe-formats").click()
    for name in ("int8", "int8_g32", "uint4", "int4"):
        widget.root.get_by_role("checkbox", name=name, exact=True).uncheck()
    widget.page.keyboard.press("Escape")
    widget.field("Budget").select_option("max_bytes")
    expect(widget.field("Limit")).to_have_value(re.compile(r"0\.1[67]"))
    widget.field("Limit").press("Enter")
    expect(line(widget, "search")).to_contain_text("It was applied")
    expect(widget.field("dtype of head")).to_have_text("bfloat16")


def export_and_download(widget, folder):
    exported = folder / "m.safetensors"
    exported.write_text("mine")
    submit(widget, "File name", "m.safetensors")
    expect(line(widget, "export")).to_contain_text("Replace it?")
    assert exported.read_text() == "mine"
    widget.press("Replace")
    expect(line(widget, "m.safetensors")).to_have_attribute("data-tone", "good")
    submit(widget, "File name", "m.tflite")
    expect(line(widget, "export")).to_contain_text("Cannot tell a format from 'm.tflite'")
    for name, written in (("m.HTML", "report"), ("m.json", "plan")):
        submit(widget, "File name", name)
        expect(line(widget, name)).to_contain_text(f"Wrote the {written} to {name}.")
    (folder / "out").mkdir()
    submit(widget, "File name", "out/")
    expect(line(widget, "digits-cast.json")).to_contain_text("to out/digits-cast.json.")
    assert explorer.Plan.load(folder / "m.json") == explorer.load(exported).plan

    button = line(widget, "m.safetensors").get_by_role("button", name="Download")
    with widget.page.expect_download() as download:
        button.click()
    assert download.value.path().read_bytes() == exported.read_bytes()
    explorer.demo(device="cpu").export(exported)
    button.click()
    expect(widget.root.get_by_role("alert")).to_contain_text("has been rewritten since")
    widget.choose("dtype of stem", "float64")
    expect(line(widget, "m.safetensors")).to_contain_text("The plan has changed since this export")


def pick_other_inputs_and_then_another_model(widget, nb):
    submit(widget, "Inputs", "slow")
    expect(widget.root.locator(".pe-picker")).to_contain_text("Loading")
    while not (nb.folder / "waiting").exists():
        assert line(widget, "load").count() == 0
        nb.page.wait_for_timeout(50)
    nb.page.evaluate("jupyterapp.commands.execute('notebook:interrupt-kernel')")
    expect(line(widget, "load")).to_contain_text("Cancelled.")
    expect(widget.root.locator(".pe-picker")).not_to_contain_text("Loading")

    submit(widget, "Inputs", "few")
    expect(widget.root.locator(".pe-title-line")).to_contain_text("measured on 3 samples")
    assert nb.run(1).strip() == "['head'] ['best'] bfloat16 float64"
    expect(widget.root.get_by_role("button", name="Undo")).to_be_enabled()
    expect(line(widget, "m.json")).to_contain_text("from before the latest Load")
    with nb.page.expect_download():
        line(widget, "m.json").get_by_role("button", name="Download").click()

    submit(widget, "Model", "m.safetensors")
    expect(line(widget, "load")).to_contain_text("Replace digits with m.safetensors?")
    widget.press("Replace")
    expect(widget.root.get_by_role("heading")).to_have_text("m")
    assert nb.run(1).strip() == "[] [] float32 float32"

    # Its note that the inputs are random must not hide why the drift is red.
    submit(widget, "Inputs", "")
    expect(widget.root.locator(".pe-findings")).to_contain_text("The inputs are random")
    widget.field("dtype of all layers").click()
    widget.field("Exponent bits").fill("8")
    submit(widget, "Mantissa bits", "1")
    expect(widget.root.locator(".pe-card-drift")).to_contain_class("pe-bad")
    expect(widget.root.locator(".pe-findings")).to_contain_text("The drift comes from rounding")
