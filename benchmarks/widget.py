"""Time the widget in Chromium, beside a stock ipywidgets button in the same notebook.

Run it from the repository's root: ``python -m benchmarks.widget``.
"""

import json
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import Page

from tests.app.lab import chromium_page, notebook, run_cell

CLICKS = 10
CELLS = [
    # The widget's cost depends on the number of layers, so narrow ones do.
    """
import json, time
import numpy as np
import explorer
from explorer import nn

net = nn.HybridSequential()
for _ in range(25):
    block = nn.HybridSequential()
    block.add(*(nn.Activation("tanh") if place % 2 else nn.Dense(32) for place in range(23)))
    net.add(block)
net.initialize(explorer.init.Xavier())
ex = explorer.load(net, inputs=np.random.default_rng(0).normal(size=(8, 32)).astype("f4"))
ex.set("*", "float16")
assert len(ex.run().layers) == 575
""",
    "ex",
    """
import ipywidgets
stock = ipywidgets.Button(description="0")
stock.on_click(lambda _: setattr(stock, "description", str(int(stock.description) + 1)))
stock.add_class("stock")
""",
    """
finished, run = [], ex._evaluator.run
ex._evaluator.run = lambda *arguments: (run(*arguments), finished.append(time.time() * 1000))[0]
""",
    "print(json.dumps(finished))",
]

# `painted` gives the time of the frame after a condition came to hold.
_HELPERS = """
window.painted = (condition) => new Promise((resolve) => {
    const stamp = () => resolve(Date.now());
    const look = () => (condition() ? setTimeout(stamp) : requestAnimationFrame(look));
    requestAnimationFrame(look);
});
window.$ = (selector) => document.querySelector(selector);
0
"""
_SHOW = """async ([cell, selector]) => {
    jupyterapp.shell.currentWidget.content.activeCellIndex = cell;
    const start = Date.now();
    jupyterapp.commands.execute("notebook:run-cell");
    return await painted(() => $(selector)) - start;
}"""
_TOGGLE = """async (block) => {
    const chip = $(`[aria-label="dtype of ${block}"]`);
    const curve = () => $(".pe-profile .pe-curve").getAttribute("d");
    const before = curve();
    chip.click();
    const start = Date.now();
    $('.pe-menu:popover-open [aria-label="bfloat16"]').click();
    const [chosen, plotted] = await Promise.all([
        painted(() => chip.dataset.format === "bfloat16" && $(".pe-stale")),
        painted(() => curve() !== before),
    ]);
    return {chosen: chosen - start, plotted};
}"""
_PRESS = """async () => {
    const [before, start] = [$(".stock").textContent, Date.now()];
    $(".stock").click();
    return await painted(() => $(".stock").textContent !== before) - start;
}"""


def measure(page: Page) -> list[tuple[str, list[float], list[float]]]:
    """Return our times in milliseconds, each with the stock button's."""
    if error := run_cell(page, 0):
        raise RuntimeError(error)
    page.evaluate(_HELPERS)
    table = page.evaluate(_SHOW, [1, ".pe-rows .pe-line"])
    page.wait_for_selector(".pe-saved", state="attached")  # The cell ends with the picture.
    button = page.evaluate(_SHOW, [2, ".stock"])
    run_cell(page, 3)
    toggles, presses = [], []
    for block in range(CLICKS):
        page.wait_for_timeout(1000)
        presses.append(page.evaluate(_PRESS))
        toggles.append(page.evaluate(_TOGGLE, block))
    finished = json.loads(run_cell(page, 4))
    plots = [each["plotted"] - at for each, at in zip(toggles, finished, strict=True)]
    return [
        ("The table is visible, on first display", [table], [button]),
        (
            "A click shows its format and dims the figures",
            [each["chosen"] for each in toggles],
            presses,
        ),
        ("The plots follow a result", plots, presses),
    ]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium_page() as page,
        notebook(page, Path(folder), CELLS),
    ):
        rows = measure(page)
    print("| With 575 layers | Median, ms | Slowest, ms | Multiple of a stock button's time |")
    print("| --- | --- | --- | --- |")
    for title, ours, theirs in rows:
        median = statistics.median(ours)
        ratio = median / statistics.median(theirs)
        print(f"| {title} | {median:.0f} | {max(ours):.0f} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
