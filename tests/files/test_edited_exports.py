"""An export that another tool has changed is the user's own file."""

import numpy as np
import onnx
import pytest
import safetensors.numpy

import explorer
from explorer.targets.onnx import saving
from tests.support import node, only


@pytest.mark.parametrize("is_external", [False, True])
def test_export_with_edited_weights_is_kept_and_read_from_its_nodes(
    explore, tmp_path, monkeypatch, rng, is_external
):
    if is_external:
        monkeypatch.setattr(saving, "LARGEST_INLINE_FILE", 0)
    x, w = rng.normal(size=(2, 16, 16)).astype("f4")
    ex, path = explore([node("MatMul", "x w", "y")], {"x": x}, {"w": w}), tmp_path / "e.onnx"
    for _ in range(2):  # Unchanged, it is replaced.
        ex.export(path)
    if is_external:
        data = tmp_path / "e.onnx.data"
        data.write_bytes((2 * np.fromfile(data, "f4")).tobytes())
    else:
        model = onnx.load(path)
        model.graph.initializer[0].raw_data = (2 * w).tobytes()
        onnx.save(model, path)
    with pytest.raises(explorer.ExplorerError, match="is not an earlier export"):
        ex.export(path)
    result = explorer.load(path, inputs=x).run()
    assert "Another tool has changed" in result.notes[0]
    np.testing.assert_allclose(only(result.outputs), x @ (2 * w), atol=1e-4)


def test_castable_with_edited_weights_is_kept_and_loses_its_recorded_drift(explore, tmp_path, rng):
    x, w = rng.normal(size=(2, 16, 16)).astype("f4")
    ex = explore([node("MatMul", "x w", "y")], {"x": x}, {"w": w})
    ex.set("*", "float16")
    for _ in range(2):
        path = ex.export(tmp_path / "e.safetensors").paths[0]
    assert "measured a drift" in explorer.load(path, inputs=x).run().notes[0]
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file({"w": (2 * w).astype("f2")}, path, metadata)
    with pytest.raises(explorer.ExplorerError, match="is not an earlier export"):
        ex.export(path)
    result = explorer.load(path, inputs=x).run()
    assert "measured a drift" not in " ".join(result.notes)
    np.testing.assert_allclose(only(result.reference), x @ (2 * w), atol=0.03)
