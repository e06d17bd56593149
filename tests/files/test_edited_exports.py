"""An ONNX export that another tool has changed is the user's own file."""

import numpy as np
import onnx
import pytest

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
