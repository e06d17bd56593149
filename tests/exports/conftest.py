import onnx
import pytest

import explorer
from explorer.targets.onnx import runtime
from tests.support import onnx_model


@pytest.fixture
def explore(tmp_path):
    """As elsewhere, but on the CPU alone: what is written does not depend on the device."""

    def load(nodes, inputs, weights=None, outputs="y", opset=18):
        onnx.save(onnx_model(nodes, inputs, weights, outputs, opset), tmp_path / "model.onnx")
        return explorer.load(tmp_path / "model.onnx", inputs=inputs, device="cpu")

    return load


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Export to ONNX without the trial in ONNX Runtime, which takes a process."""
    monkeypatch.setattr(runtime, "try_in_runtime", lambda *_, **__: None)
    return lambda ex, name="export.onnx": ex.export(tmp_path / name)
