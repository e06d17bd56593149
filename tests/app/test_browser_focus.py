"""The focus and the keys stay in the widget, until the user takes them elsewhere."""

import nbformat
from playwright.sync_api import expect

CELLS = ["import explorer\nex = explorer.demo()\nex", "1 + 1"]


def test_keys_are_the_widgets_until_the_user_leaves(notebook):
    opened = notebook(CELLS)
    opened.run(0)
    widget = opened.widget()
    expect(widget.card("drift")).to_have_text("0")
    undo_after_the_top_menu(widget)
    click_everywhere(widget)
    leave_the_filter_for_the_table(widget)
    leave_the_widget(widget, opened.folder / "explore.ipynb")


def has_focus(widget):
    return widget.root.evaluate("root => root.contains(document.activeElement)")


def edit_next_cell(widget):
    widget.page.locator(".jp-Cell .cm-content").nth(1).click()


def see_that_d_opens_the_menu(widget, key="d"):
    """In JupyterLab's command mode, D D deletes the cell."""
    widget.page.keyboard.press(key)
    widget.page.keyboard.press(key)
    expect(widget.root.locator(".pe-menu:popover-open")).to_contain_text("dtype of")
    expect(widget.page.locator(".jp-Cell")).to_have_count(len(CELLS))
    widget.page.keyboard.press("Escape")


def undo_after_the_top_menu(widget):
    widget.choose("dtype of all layers", "float16")
    widget.choose("dtype of all layers", "bfloat16")
    widget.page.keyboard.press("Control+z")
    expect(widget.field("dtype of all layers")).to_have_text("float16")
    widget.settle()


def click_everywhere(widget):
    for part in (".pe-profile", ".pe-card-drift", ".pe-title-line", ".pe-all .pe-label"):
        edit_next_cell(widget)
        widget.root.locator(part).click()
        see_that_d_opens_the_menu(widget)

    # JupyterLab takes a click with Shift for one that selects cells.
    edit_next_cell(widget)
    widget.row("stage1.first.conv").locator(".pe-label").click(modifiers=["Shift"])
    see_that_d_opens_the_menu(widget, "Shift+D")

    widget.row("stage1.first.conv").locator(".pe-label").click()
    widget.press("In every block")
    expect(widget.root.get_by_text("In every block")).to_be_hidden()
    see_that_d_opens_the_menu(widget)

    reset = widget.root.get_by_role("button", name="Reset")
    reset.click()
    expect(reset).to_be_disabled()
    see_that_d_opens_the_menu(widget)
    edit_next_cell(widget)
    reset.click(force=True)
    see_that_d_opens_the_menu(widget)

    widget.press("Frontier", "tab")
    widget.root.locator(".pe-point").first.click()
    expect(widget.field("dtype of all layers")).to_have_text("float16")
    see_that_d_opens_the_menu(widget)
    widget.settle()


def leave_the_filter_for_the_table(widget):
    keyboard = widget.page.keyboard
    for text, key, path in (("head", "Enter", "head"), ("stem", "ArrowDown", "stem.conv")):
        keyboard.press("/")
        keyboard.type(text)
        keyboard.press(key)
        expect(widget.root.get_by_role("treegrid")).to_be_focused()
        expect(widget.root.locator(".pe-cursor")).to_have_attribute("data-path", path)
    keyboard.press("Shift+W")
    widget.press("int8", "menuitemradio")
    expect(widget.field("weights of stem.conv")).to_have_text("int8")
    widget.settle()


def leave_the_widget(widget, path):
    page = widget.page
    widget.card("drift").click()
    with page.expect_response(lambda got: got.request.method == "PUT" and ".ipynb" in got.url):
        page.keyboard.press("Control+s")
    assert nbformat.read(path, 4).cells[0].outputs

    widget.root.get_by_role("button", name="Export", exact=True).focus()
    page.keyboard.press("Tab")
    assert not has_focus(widget)

    # A result that arrives later does not bring the focus back.
    widget.choose("dtype of all layers", "float32")
    edit_next_cell(widget)
    widget.settle()
    page.keyboard.press("End")
    page.keyboard.type("0")
    expect(page.locator(".jp-Cell .cm-content").nth(1)).to_have_text("1 + 10")

    # It runs the cell, and does not press the button that has the focus.
    widget.root.get_by_role("button", name="Reset").focus()
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-InputPrompt").first).to_have_text("[2]:")
    expect(page.locator(".jp-Cell").nth(1)).to_contain_class("jp-mod-active")
