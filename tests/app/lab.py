"""JupyterLab in Chromium, for the browser tests and the widget's benchmark."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import nbformat
from playwright.sync_api import sync_playwright

from tests.support import ROOT, require

FOLDERS = """JUPYTER_CONFIG_DIR JUPYTER_DATA_DIR JUPYTER_RUNTIME_DIR JUPYTERLAB_SETTINGS_DIR
    JUPYTERLAB_WORKSPACES_DIR IPYTHONDIR""".split()
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@contextlib.contextmanager
def lab(folder, *command, **variables):
    """Run a command that serves JupyterLab from a folder, and yield its address and token."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex(16)
    private = {name: str(folder / f".{name}") for name in FOLDERS}
    options = [
        *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1"),
        *(f"--port={port}", f"--IdentityProvider.token={token}"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment, address = os.environ | private | variables, f"http://127.0.0.1:{port}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        (folder / ".lab.log").open("w") as log,
        subprocess.Popen([*command, *options], cwd=folder, env=environment, stderr=log) as server,
    ):
        try:
            for _ in range(600):
                with contextlib.suppress(OSError), direct.open(f"{address}/api"):
                    break
                assert server.poll() is None, (folder / ".lab.log").read_text()
                time.sleep(0.1)
            yield address, token
        finally:
            server.send_signal(signal.SIGTERM)


@contextlib.contextmanager
def chromium_page():
    names = ("chromium", "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    require(chromium, "Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        # Tall, since JupyterLab does not draw cells that are out of sight.
        page = browser.new_page(viewport={"width": 1600, "height": 2000})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


@contextlib.contextmanager
def notebook(page, folder, cells):
    """Open a notebook of these cells, whose kernel imports this checkout."""
    content = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(content, folder / "explore.ipynb")
    with lab(folder, sys.executable, "-m", "jupyterlab", PYTHONPATH=str(ROOT)) as (address, token):
        page.goto(f"{address}/lab/tree/explore.ipynb?token={token}")
        yield


def run_cell(page, index):
    """Return the text that it printed."""
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )
    return page.evaluate(
        """async (index) => {
            const notebook = jupyterapp.shell.currentWidget.content;
            notebook.activeCellIndex = index;
            await jupyterapp.commands.execute("notebook:run-cell");
            const outputs = notebook.widgets[index].model.outputs.toJSON();
            return outputs.map((output) => output.text ?? output.evalue ?? "").join("");
        }""",
        index,
    )
