import sys
import tempfile
from pathlib import Path

import pytest

import explorer
from tests.app.lab import Notebook, chromium, lab, new_page
from tests.support import ROOT


@pytest.fixture
def ex():
    ex = explorer.demo(device="cpu")
    yield ex
    ex.close()


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which other modules' tests must not meet."""
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The folder, address and token of the one JupyterLab that all browser tests share."""
    folder = tmp_path_factory.mktemp("lab")
    with lab(folder, sys.executable, "-m", "jupyterlab", PYTHONPATH=str(ROOT)) as (address, token):
        yield folder, address, token


@pytest.fixture
def page(browser):
    with new_page(browser) as page:
        yield page


@pytest.fixture
def notebook(page, server):
    """Open a notebook of the given cells, with a folder and a kernel of its own."""
    root, address, token = server
    errors = []
    page.on("pageerror", lambda error: "blob:" in (error.stack or "") and errors.append(error))
    opened = Notebook(page, Path(tempfile.mkdtemp(prefix="test", dir=root)), address, token)
    yield opened.open
    opened.shut_down()
    assert not errors
