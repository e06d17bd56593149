import os

import pytest

_GIVEN_CACHE = os.environ.get("EXPLORER_CACHE")


@pytest.fixture
def notebooks_cache(torch, monkeypatch):
    """Leave conversions where `make test` has the notebooks look for them."""
    if _GIVEN_CACHE:
        monkeypatch.setenv("EXPLORER_CACHE", _GIVEN_CACHE)
