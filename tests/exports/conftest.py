import onnx
import pytest

import explorer
from explorer.targets.onnx import checked, measuring
from tests.support import onnx_model


@pytest.fixture
def explore(tmp_path):
    """As elsewhere, but on the CPU alone: what is written does not depend on the device."""

    def load(nodes, inputs, weights=None, outputs="y", opset=18, **options):
        first = inputs[0] if isinstance(inputs, list) else inputs
        onnx.save(onnx_model(nodes, first, weights, outputs, opset), tmp_path / "model.onnx")
        return explorer.load(tmp_path / "model.onnx", inputs=inputs, device="cpu", **options)

    return load


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Export to ONNX without the trial in ONNX Runtime, which takes a process."""
    monkeypatch.setattr(checked, "measured", lambda *_: measuring.Check([]))
    return lambda ex, name="export.onnx": ex.export(tmp_path / name)
