"""In Chromium: choosing integer formats, and refining the plan."""

import re

from playwright.sync_api import expect

CELLS = [
    "import explorer\nex = explorer.demo()\nex",
    # A job waits for this lock, so it is sure to be at work when Cancel is pressed.
    "lock = ex._session.evaluator.engine.lock\nex.wait()\nlock.acquire();",
    "lock.release()",
    "print(ex.plan['head'], f'{ex.run().drift:.1e}')",
]


def test_user_chooses_integers_and_refines_them(notebook):
    nb = notebook(CELLS)
    nb.run(0)
    widget = nb.widget()
    refine = widget.root.get_by_role("button", name="Refine", exact=True)
    expect(refine).to_be_disabled()
    expect(refine).to_have_attribute("title", re.compile("nothing to refine"))
    choose_with_the_keyboard(widget)
    choose_other_scales(widget)
    widget.choose("weights of all layers", "int4")
    widget.settle()
    plain = widget.card("drift").text_content()
    cancel_a_refinement(widget, nb)
    refine.click()
    see_what_is_refined(widget)
    *precision, drift = nb.run(3).split()
    assert " ".join(precision) == "float32 + int4 weights"
    assert float(widget.card("drift").text_content()) == float(drift) < float(plain)

    widget.press("Undo")
    expect(widget.card("drift")).to_have_text(plain)
    expect(widget.root.locator(".pe-title-line")).to_contain_text("measured on 360 samples")
    expect(widget.root.locator(".pe-table .pe-refined:visible")).to_have_count(0)
    expect(outcome(widget)).to_contain_text("The plan has changed since this refinement.")


def outcome(widget):
    return widget.root.locator('.pe-status[data-line="refine"]')


def item(widget, name):
    return widget.root.get_by_role("menuitemradio", name=name, exact=True)


def choose_with_the_keyboard(widget):
    widget.choose("weights of head", "int4")
    widget.field("weights of head").click()
    expect(item(widget, "int4")).to_be_focused()
    expect(item(widget, "int8_dynamic")).to_have_count(0)
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        widget.page.keyboard.press(key)
    expect(widget.field("weights of head")).to_have_text("uint3")


def choose_other_scales(widget):
    chip = widget.field("weights of head")
    chip.click()
    widget.press("by channel")
    widget.press("Set")
    expect(chip).to_have_text("uint3 ch")
    chip.click()
    expect(item(widget, "uint3_channel")).to_be_checked()
    widget.field("Group size").fill("0")
    widget.press("Set")
    expect(widget.field("Group size")).to_be_focused()
    widget.field("Group size").fill("128")
    widget.press("uint8_g128", "menuitemradio")
    expect(chip).to_have_text("uint8 g128")
    assert chip.locator("span").evaluate("text => text.scrollWidth <= text.clientWidth")
    widget.choose("inputs of head", "float8_e4m3fn_dynamic")
    expect(widget.field("inputs of head")).to_have_text("fp8 dyn")
    widget.choose("inputs of head", "none")


def cancel_a_refinement(widget, nb):
    nb.run(1)
    widget.press("Refine")
    expect(widget.root.locator('.pe-status[data-tone="busy"]:visible')).to_contain_text("Refining")
    widget.press("Cancel")
    nb.run(2)
    expect(outcome(widget)).to_contain_text("Cancelled.")


def see_what_is_refined(widget):
    expect(outcome(widget)).to_contain_text("Refined")
    title = widget.root.locator(".pe-title-line")
    expect(title).to_contain_text("measured on 180 of 360 samples")
    expect(widget.root.locator(".pe-points [aria-current=true]")).to_have_attribute(
        "aria-label", re.compile("Refined, measured on 180 of 360")
    )
    count = int(title.get_by_role("button").text_content().split()[0])
    title.get_by_role("button").click()
    expect(widget.root.locator(".pe-layer")).to_have_count(count)
    expect(widget.root.locator(".pe-layer .pe-refined:visible")).to_have_count(count)
    row = widget.row("stage2.second.conv")
    expect(row.locator(".pe-refined")).to_have_attribute("title", re.compile("GPTQ"))
    row.locator(".pe-label").click()
    expect(widget.root.locator(".pe-facts").first).to_contain_text("GPTQ")
    widget.field("Filter layers").fill("")
