"""In Chromium: choosing a target, what its menus offer, and measuring a plan in its runtime."""

import re

from playwright.sync_api import expect

CELLS = ["import explorer\nex = explorer.demo()\nex", "print(ex.target, ex.plan['head'])"]


def test_user_chooses_a_target_and_measures_a_plan_there(notebook):
    nb = notebook(CELLS)
    nb.run(0)
    widget = nb.widget()
    measure = widget.root.get_by_role("button", name="Measure", exact=True)
    expect(widget.field("Target")).to_have_value("")
    expect(measure).to_be_hidden()
    expect(widget.field("Minimise")).to_be_hidden()
    widget.field("Target").select_option("onnxruntime")
    expect(widget.field("File format")).to_have_value(".onnx")
    expect(widget.root.locator(".pe-formats")).to_have_attribute(
        "title", re.compile(r"int8\+uint8")
    )
    expect(widget.field("Minimise")).to_be_visible()

    widget.field("weights of head").click()
    refused = widget.root.get_by_role("menuitemradio", name="nvfp4", exact=True)
    expect(refused).to_be_disabled()
    refused.click(force=True)
    expect(widget.root.locator(".pe-menu-note")).to_have_text("ONNX Runtime cannot hold nvfp4.")
    widget.press("int8", "menuitemradio")
    measure.click()
    outcome = widget.root.locator('.pe-status[data-line="measure"]')
    expect(outcome.locator('[data-figure="kernels"]')).to_contain_text("1 MatMulNBits")
    assert nb.run(1) == "onnxruntime float32 + int8 weights\n"

    widget.press("Undo")
    expect(outcome).to_contain_text("The plan has changed since this measurement.")
    widget.press("Undo")
    expect(widget.field("Target")).to_have_value("")
    expect(widget.field("File format")).to_have_value(".safetensors")
