import pytest

import explorer
from tests.app.lab import chromium_page


@pytest.fixture
def ex():
    ex = explorer.demo(device="cpu")
    yield ex
    ex.close()


@pytest.fixture
def page():
    with chromium_page() as page:
        yield page
