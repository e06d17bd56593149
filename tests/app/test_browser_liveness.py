"""In Chromium: the widget and its saved snapshot never show a state that the kernel has left."""

from importlib.resources import files

import nbformat
from playwright.sync_api import expect

CELLS = [
    "import explorer, os, time\nex = explorer.demo(device='cpu')\nex",
    "print('waiting', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)",
    "ex.wait(); print(ex._display.snapshot_png())",
    "handle = ex._display.open()._on_click\nview = ex._display.open().view\n"
    "view.on_msg(handle, remove=True)\n"
    "def drop(*_): view.on_msg(drop, remove=True); view.on_msg(handle)\n"
    "view.on_msg(drop)",
]
SESSION = "jupyterapp.shell.currentWidget.sessionContext"
GIVING_UP = "Failed to initialize model"
REOPEN = """async () => {
    const panel = jupyterapp.shell.currentWidget, { path } = panel.context;
    panel.dispose();
    await jupyterapp.commands.execute("docmanager:open", { path });
}"""
# Under throttling, two waits run out now and then: anywidget's for our module, and JupyterLab's
# for the widget's model. This makes both do so every time.
STALL = """{
    const later = setTimeout;
    window.setTimeout = (call, delay, ...rest) =>
        later(call, delay === 100 && Error().stack.includes("get_model") ? 5000 : delay, ...rest);
    const create = URL.createObjectURL;
    const wait = "await new Promise((resolve) => setTimeout(resolve, 2500));";
    URL.createObjectURL = (blob) =>
        create(blob.type === "text/javascript" ? new Blob([wait, blob], blob) : blob);
}"""
# Whether a notice comes within two seconds of a click. A busy page delays both timers alike.
IS_NOTICE_IN_TIME = """(button) => new Promise((resolve) => {
    const notice = button.closest(".pe-explorer").querySelector(".pe-notice");
    button.click();
    setTimeout(() => requestAnimationFrame(() => resolve(!notice.hidden)), 2000);
})"""
# Swaps the class of the kernel's socket, and returns the one that it had.
RECONNECT = f"""(Socket) => {{
    const {{ kernel }} = {SESSION}.session, before = kernel.serverSettings.WebSocket;
    kernel.serverSettings.WebSocket = Socket ?? class {{ close() {{}} }};
    kernel.reconnect();
    return before;
}}"""


def saved_snapshot(nb):
    nb.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    outputs = nbformat.read(nb.folder / "explore.ipynb", 4).cells[0].outputs
    (snapshot,) = (each for each in outputs if "explorer_snapshot" in each.get("metadata", {}))
    return snapshot.data.get("image/png")


def test_reloaded_page_on_a_slow_machine_follows_the_kernel_and_saves_the_last_plan(notebook):
    nb = notebook(CELLS)
    page, widget, errors = nb.page, nb.widget(), []
    nb.run(0)
    first = saved_snapshot(nb)
    widget.choose("dtype of stem", "float16")
    widget.settle()
    assert saved_snapshot(nb) != first  # Before the new one is drawn, there is none.
    assert nb.run(2).strip() == saved_snapshot(nb)

    page.evaluate(REOPEN)
    widget.choose("dtype of head", "float64")
    widget.settle()
    assert nb.run(2).strip() == saved_snapshot(nb)

    page.on("pageerror", lambda error: errors.append(error.message))
    page.add_init_script(STALL)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Emulation.setCPUThrottlingRate", {"rate": 2})
    page.reload()
    expect(widget.field("dtype of stem")).to_have_text("float16")
    devtools.send("Emulation.setCPUThrottlingRate", {"rate": 1})
    # Early versions of anywidget have no such limit.
    script = (files("anywidget") / "nbextension" / "index.js").read_text(encoding="utf-8")
    assert any(GIVING_UP in each for each in errors) == (GIVING_UP in script)

    earlier = saved_snapshot(nb)
    widget.choose("dtype of stage3", "bfloat16")
    widget.settle()
    assert nb.run(2).strip() == saved_snapshot(nb) != earlier
    expect(page.locator(".pe-saved")).to_be_hidden()


def test_unanswered_click_tells_a_busy_kernel_from_one_that_is_gone(notebook):
    nb = notebook(CELLS)
    page, widget = nb.page, nb.widget()
    notice, undo = widget.root.get_by_role("alert"), widget.root.get_by_role("button", name="Undo")
    nb.run(0)
    widget.choose("dtype of stem", "float16")
    widget.settle()

    page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 1")
    page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
    expect(page.locator(".jp-OutputArea").nth(1)).to_have_text("waiting")
    assert undo.evaluate(IS_NOTICE_IN_TIME)
    expect(notice).to_contain_text("The kernel is busy")
    (nb.folder / "go").touch()
    expect(notice).to_be_hidden()
    expect(widget.card("drift")).to_have_text("0")

    socket = page.evaluate_handle(RECONNECT, None)
    widget.choose("dtype of head", "float16")
    expect(notice).to_contain_text("The connection to the kernel is lost")
    page.evaluate(RECONNECT, socket)
    expect(notice).to_be_hidden()
    expect(widget.card("drift")).not_to_have_text("0")
    widget.settle()

    nb.run(3)  # The kernel drops the next message.
    widget.choose("dtype of stem", "bfloat16")
    expect(notice).to_contain_text("A click was lost")
    expect(widget.field("dtype of stem")).to_have_text("float32")
    widget.settle()

    for end in ("restartKernel", "shutdown"):
        page.evaluate(f"{SESSION}.{end}()")
        expect(notice).to_contain_text("The kernel is gone")
        assert widget.root.locator(":is(button, input, select):not([inert] *)").count() == 0
        if end == "restartKernel":
            nb.run(0)
            expect(notice).to_be_hidden()
