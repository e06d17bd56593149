"""What a notebook shows before a load or a rerun is done."""

import threading

import numpy as np
import pytest
from playwright.sync_api import expect

from explorer.ui import widget as widgets
from tests.app.lab import wait_for_kernel
from tests.support import f32, node

NODES = [node("Tanh", "x", "y")]
CELLS = [
    """import explorer, numpy, pathlib, time
def metric(outputs, reference, labels):
    while pathlib.Path(f"hold{labels[0]}").exists():
        time.sleep(0.02)
    return 0
net = explorer.nn.HybridSequential()
net.add(explorer.nn.Dense(8, in_units=4), explorer.nn.Dense(8, in_units=8))
net.initialize()
batches, labels = list(numpy.random.rand(8, 3, 4)), [numpy.full(3, n) for n in range(8)]
pathlib.Path("hold1").touch()
ex = explorer.load(net, inputs=batches, labels=labels, metric=metric)
ex""",
]


def test_partial_drift_is_that_of_the_batches_so_far(explore, rng):
    batches = [{"x": f32(rng.normal(size=(3, 9)) * 10.0**-n)} for n in range(4)]
    ex, seen = explore(NODES, batches), []
    ex.set("*", "bfloat16")
    ex._evaluator.run(ex.plan, watch=seen.append)
    assert [(each.done, each.batches) for each in seen] == [(1, 4), (2, 4), (3, 4)]
    for each in seen:
        fewer = explore(NODES, batches[: each.done])
        fewer.set("*", "bfloat16")
        assert each.drift == pytest.approx(fewer.run().drift, rel=1e-12)


def test_slow_model_has_its_widget_before_its_plan_has_run(explore, monkeypatch):
    (ready := threading.Event()).set()
    ex = explore(NODES, {"x": np.ones((2, 3), "f4")}, metric=lambda *_: ready.wait(60))
    monkeypatch.setattr(widgets, "_SLOW", 0)
    ex.set("*", "float16")
    ready.clear()
    shown = widgets.ExplorerWidget(ex._session)
    assert shown.view.rerun
    assert shown.view.plan["dtype"] == ["float16"]
    ready.set()
    shown.wait()
    assert (shown.view.rerun, shown.view.figures["drift"]) == ({}, [ex.run().drift])
    shown.close()


def test_partial_figures_are_shown_though_the_widget_was_busy_when_they_came(explore):
    turns, seen = threading.Semaphore(99), threading.Event()
    batches = [{"x": np.full((2, 3), n + 0.1, "f4")} for n in range(3)]
    ex = explore(NODES, batches, metric=lambda *_: turns.acquire(timeout=60))
    shown = widgets.ExplorerWidget(ex._session)
    shown.view.observe(lambda change: "partial" in change.new and seen.set(), "rerun")
    while turns.acquire(blocking=False):
        pass
    run, submit = threading.Event(), shown._partials.submit
    shown._partials.submit = lambda work: (submit(work), run.set())
    ex.set("*", "float16")
    shown.refresh()
    with shown._writing:
        turns.release()
        assert run.wait(60)
    assert seen.wait(60)
    assert shown.view.rerun["partial"]["done"] == 1
    turns.release(99)
    shown.wait()
    assert shown.view.rerun == {}
    shown.close()


def test_table_and_partial_figures_appear_while_batches_run(notebook):
    nb = notebook(CELLS)
    wait_for_kernel(nb.page)
    nb.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
    expect(nb.page.locator(".pe-preview tbody tr")).to_have_count(2, timeout=30_000)
    (nb.folder / "hold1").unlink()
    widget = nb.widget()
    expect(widget.card("drift")).to_contain_text("0", timeout=30_000)
    expect(nb.page.locator(".pe-preview")).to_have_count(0)
    widget.settle()
    (nb.folder / "hold1").touch()
    widget.field("dtype of all layers").click()
    widget.root.locator('.pe-menu:popover-open [aria-label="bfloat16"]').click()
    expect(widget.root.locator(".pe-card-drift.pe-so-far")).to_contain_text("1 of 8 batches")
    (nb.folder / "hold1").unlink()
    widget.settle()
    expect(widget.root.locator(".pe-so-far")).to_have_count(0)
