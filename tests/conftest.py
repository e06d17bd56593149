import importlib.util

import numpy as np
import onnx
import pytest

import explorer
from explorer.devices import select_device
from tests.support import onnx_model, require


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "gpu"], help="where to run")


def pytest_collection_modifyitems(config, items):
    """With --device gpu, run just the tests that take a device."""
    if config.getoption("--device") == "gpu":
        config.hook.pytest_deselected(items=[i for i in items if not _takes_device(i)])
        items[:] = filter(_takes_device, items)


def _takes_device(item):
    return "device" in getattr(item, "fixturenames", ())


@pytest.fixture(scope="session")
def device(request):
    """The name of the device under test."""
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def backend(device):
    return select_device(device)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def explore(tmp_path, device):
    """Load a small ONNX model, given as the arguments of `onnx_model`."""

    def load(nodes, inputs, weights=None, outputs="y", opset=18, **options):
        first = inputs[0] if isinstance(inputs, list) else inputs
        path = tmp_path / "model.onnx"
        onnx.save(onnx_model(nodes, first, weights, outputs, opset), path)
        return explorer.load(path, inputs=inputs, device=device, **options)

    return load


@pytest.fixture
def ctx(device):
    return explorer.gpu() if device == "gpu" else explorer.cpu()


@pytest.fixture(autouse=True)
def _seeded():
    explorer.init.seed(0)


@pytest.fixture
def fusing(monkeypatch):
    """Send even small tensors through the kernels that large ones take on the CPU."""
    monkeypatch.setattr(select_device("cpu"), "fuses_from", 1)


@pytest.fixture(scope="session")
def torch(tmp_path_factory):
    """PyTorch, with an empty cache of conversions."""
    present = all(map(importlib.util.find_spec, ("torch", "onnxscript", "transformers")))
    require(present, "the torch extra is not installed: run `make .venv/.installed-torch`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXPLORER_CACHE", str(tmp_path_factory.mktemp("conversions")))
        yield importlib.import_module("torch")
