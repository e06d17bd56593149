"""What a real kernel sends to an editor, and what it lets go of when a cell runs again."""

import os
import re

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from jupyter_client.manager import start_new_kernel
from nbconvert import HTMLExporter

from tests.support import ROOT

WIDGET = "application/vnd.jupyter.widget-view+json"
LOAD = "ex = explorer.demo(device='cpu')\ngraphs.append(weakref.ref(ex._model.graph))\n"
ALIVE = "print([graph() is not None for graph in graphs])"


class Editor:
    def __init__(self, client):
        self._client = client
        self.snapshots = {}  # The latest, by display id.

    def run(self, code, cell=None):
        """Return the cell's outputs. Like JupyterLab, it names the cell, if it is given one."""
        metadata = {"cellId": cell} if cell else {}
        request = self._client.session.msg(
            "execute_request", {"code": code, "silent": False}, metadata=metadata
        )
        self._client.shell_channel.send(request)
        outputs = {}  # By display id, if they have one.
        while True:
            message = self._client.get_iopub_msg(timeout=120)
            kind, content = message["msg_type"], message["content"]
            assert kind != "error", "\n".join(content["traceback"])
            name = content.get("transient", {}).get("display_id")
            if "explorer_snapshot" in content.get("metadata", {}):
                self.snapshots[name] = content["data"].get("image/png")
            if kind in ("stream", "display_data", "execute_result") or name in outputs:
                outputs[name or len(outputs)] = content.get("data", content.get("text"))
            is_ours = message["parent_header"].get("msg_id") == request["msg_id"]
            if is_ours and content.get("execution_state") == "idle":
                return list(filter(None, outputs.values()))  # A progress line ends up empty.

    def text(self, code):
        return "".join(self.run(code)).strip()


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    variables = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder)}
    manager, client = start_new_kernel(cwd=folder, env=variables)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def editor(kernel):
    editor = Editor(kernel)
    editor.run("import explorer, weakref\ngraphs = []")
    return editor


def still_of(editor):
    _, snapshot = editor.run("ex")
    return snapshot["image/png"]


def test_saved_snapshot_follows_the_plan_and_the_picker_in_an_output_of_its_own(editor):
    live, snapshot = editor.run("%load_ext explorer\nex = %explore --device cpu\nex", "picker")
    assert (WIDGET in live, "image/png" in live, WIDGET in snapshot) == (True, False, False)
    seen = [snapshot["image/png"]]
    pick = "ex._pick({'model': 'm.safetensors'}, print, lambda question: None)"
    for step in ("ex.set('*', 'float16'); ex.export('m.safetensors')", pick):
        assert editor.run(f"{step}; ex.wait()", "other") == []
        latest = next(iter(editor.snapshots.values()))
        assert (latest in seen, latest) == (False, still_of(editor))
        seen.append(latest)


def test_progress_line_of_a_slow_step_leaves_nothing_in_the_cell(editor):
    slow = """
from explorer import progress
import unittest.mock
with unittest.mock.patch.object(progress, "_DELAY", 0), progress.progress("Loading"):
    print("done")
"""
    assert editor.text(slow) == "done"


def test_running_a_cell_again_frees_the_model_that_it_showed(editor):
    magic = "%load_ext explorer\nex = %explore\ngraphs.append(weakref.ref(ex._model.graph))\nex"
    for code in (LOAD + "ex", magic, LOAD + "ex"):
        editor.run(code, "again")
    assert editor.text(ALIVE) == "[False, False, True]"


def test_widget_lives_while_any_cell_shows_it_and_its_explorer_while_it_is_held(editor):
    editor.run(LOAD + "ex.set('*', 'float16')", "load")
    views = [editor.run("ex", cell)[0][WIDGET] for cell in ("a", "a", "b")]
    editor.run("None", "a")
    assert [editor.run("ex", "b")[0][WIDGET]] * 3 == views
    editor.run("None", "b")
    assert editor.run("ex", "b")[0][WIDGET] != views[0]
    assert editor.text("print(ex)") == "<Explorer of digits: 30 float16>"

    editor.run(LOAD, "load")
    assert editor.text(ALIVE) == "[True, True]"
    editor.run("ex", "b")
    assert editor.text(ALIVE) == "[False, True]"


def test_closed_explorer_is_freed_with_its_last_variable(editor):
    for cell, show in (("first", "display(ex)"), ("second", "ex")):
        editor.run(LOAD + show, cell)
        assert editor.text("ex.close(); print(ex)") == "<Explorer of digits: 30 float32>"
    editor.run("import gc; del ex; gc.collect()")
    assert editor.text(ALIVE) == "[False, False]"


def test_widget_that_a_callback_showed_outlives_the_cells_that_showed_it(editor):
    editor.run(LOAD, "load")
    shown, _ = editor.run("display(ex)")  # No cell is named, as for a click on a button.
    editor.run("ex", "a")
    editor.run("None", "a")
    assert editor.run("ex", "a")[0][WIDGET] == shown[WIDGET]


def test_saved_snapshot_follows_a_plan_that_is_set_under_capture(editor):
    editor.run(LOAD + "ex", "shown")
    editor.run("%%capture\nex.set('*', 'int4'); ex.wait()", "other")
    assert list(editor.snapshots.values())[-1] == still_of(editor)


def test_saved_snapshot_has_no_figures_while_the_plan_has_none(editor):
    editor.run(LOAD + "ex", "shown")
    editor.run(
        "ex._evaluator.run = None; ex.set('*', 'int4'); ex._display.open().refresh()", "other"
    )
    assert list(editor.snapshots.values()) == [None]
    editor.run("del ex._evaluator.run; ex.set('*', 'int8'); ex.wait()", "other")
    assert next(iter(editor.snapshots.values())) == still_of(editor)


def test_snapshot_of_an_unnamed_cell_follows_only_once_a_browser_shows_the_widget(editor):
    _, first = editor.run(LOAD + "ex")
    editor.run("ex.set('*', 'int4'); ex.wait()")
    assert list(editor.snapshots.values()) == [first["image/png"]]
    editor.run("ex._display.open().sync(); ex.wait()")
    assert next(iter(editor.snapshots.values())) == still_of(editor) != first["image/png"]


def test_page_from_nbconvert_has_each_cells_own_snapshot(editor):
    cells = []
    for code in (LOAD + "ex", "ex.set('*', 'int4'); ex"):
        outputs = [nbformat.v4.new_output("display_data", data) for data in editor.run(code)]
        cells.append(nbformat.v4.new_code_cell(code, outputs=outputs))
    # With the widgets' state, as `--execute` stores it, nbconvert prefers a widget to a snapshot.
    models = {each.outputs[0].data[WIDGET]["model_id"]: {} for each in cells}
    state = {"application/vnd.jupyter.widget-state+json": {"state": models}}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"widgets": state})
    page, _ = HTMLExporter().from_notebook_node(notebook)
    assert len(set(re.findall(r'<img [^>]*src="(data:image/png[^"]+)', page))) == 2


def test_terminal_gets_the_text_and_no_widget(ex, monkeypatch):
    formatter = InteractiveShell.instance().display_formatter
    monkeypatch.setattr(formatter, "active_types", ["text/plain"])
    assert formatter.format(ex)[0] == {"text/plain": "<Explorer of digits: 30 float32>"}
    assert ex._display._widget is None
