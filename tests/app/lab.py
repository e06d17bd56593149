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
from playwright.sync_api import expect, sync_playwright

from tests.support import ROOT, require

expect.set_options(timeout=120_000)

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
    # JupyterLab's question about news would lie over a corner of the widget.
    settings = folder / ".JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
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
            for _ in range(3000):
                with contextlib.suppress(OSError), direct.open(f"{address}/api"):
                    break
                assert server.poll() is None, (folder / ".lab.log").read_text()
                time.sleep(0.1)
            yield address, token
        finally:
            server.send_signal(signal.SIGTERM)


@contextlib.contextmanager
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    require(program, "Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@contextlib.contextmanager
def new_page(browser):
    # Tall, since JupyterLab does not draw cells that are out of sight.
    with browser.new_context(viewport={"width": 1600, "height": 2000}) as context:
        context.set_default_timeout(120_000)
        yield context.new_page()


@contextlib.contextmanager
def chromium_page():
    with chromium() as browser, new_page(browser) as page:
        yield page


def write_notebook(folder, cells):
    content = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(content, folder / "explore.ipynb")


@contextlib.contextmanager
def notebook(page, folder, cells):
    """Open a notebook of these cells in a JupyterLab of its own, which imports this checkout."""
    write_notebook(folder, cells)
    with lab(folder, sys.executable, "-m", "jupyterlab", PYTHONPATH=str(ROOT)) as (address, token):
        page.goto(f"{address}/lab/tree/explore.ipynb?token={token}")
        yield


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def run_cell(page, index):
    """Return the text that it printed."""
    wait_for_kernel(page)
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


class Notebook:
    """A notebook in a subfolder of a running JupyterLab."""

    def __init__(self, page, folder, address, token):
        self.page, self.folder, self._address, self._token = page, folder, address, token

    def open(self, cells):
        write_notebook(self.folder, cells)
        name = self.folder.name
        path = f"lab/workspaces/{name}/tree/{name}/explore.ipynb"
        self.page.goto(f"{self._address}/{path}?token={self._token}")
        return self

    def run(self, index):
        return run_cell(self.page, index)

    def widget(self, place=0):
        return Widget(self.page, place)

    def shut_down(self):
        for session in self._request("GET", "sessions").json():
            self._request("DELETE", f"sessions/{session['id']}")

    def _request(self, method, path):
        headers = {"Authorization": f"token {self._token}"}
        return self.page.request.fetch(
            f"{self._address}/api/{path}", method=method, headers=headers
        )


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
