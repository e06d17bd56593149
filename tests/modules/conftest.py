import os

import pytest

_GIVEN_CACHE = os.environ.get("EXPLORER_CACHE")


@pytest.fixture
def notebooks_cache(torch, monkeypatch):
    """Leave conversions where `make test` has the notebooks look for them."""
    if _GIVEN_CACHE:
        monkeypatch.setenv("EXPLORER_CACHE", _GIVEN_CACHE)


@pytest.fixture
def conversions(torch, monkeypatch):
    """The modules that PyTorch's exporter has been given."""
    seen, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: seen.append(a[0]) or export(*a, **k))
    return seen
