import numpy as np
import onnxruntime
import pytest

import explorer
from tests.support import constant, f32, node, only, onnx_model

X = {"x": np.arange(10, dtype=np.float32).reshape(2, 5) + 0.1}


def index(name, value):
    return constant(name, value, np.int64)


@pytest.mark.parametrize(
    ("split", "position", "keepdims"),
    [
        (2, 2, 1),
        (2, -1, 1),
        ([1, 4], 1, 1),
        ([1, 4], -2, 0),
        (None, 3, 1),
        (None, 3, 0),
        (None, -1, 0),
    ],
)
def test_part_of_a_split_matches_onnx_runtime(explore, split, position, keepdims):
    given = "h" if split is None else "h split"
    nodes = [
        index("split", split or 0),
        index("at", position),
        node("Neg", "x", "h"),
        node("SplitToSequence", given, "parts", axis=1, keepdims=keepdims),
        node("SequenceAt", "parts at", "y"),
    ]
    session = onnxruntime.InferenceSession(onnx_model(nodes, X).SerializeToString())
    want = session.run(None, X)[0]
    np.testing.assert_array_equal(only(explore(nodes, X).run().outputs), want, strict=True)


def test_sequence_of_mixed_formats_keeps_each_tensors_bits(explore, device, tmp_path):
    nodes = [
        index("first", 0),
        node("Neg", "x", "a"),
        node("Abs", "x", "b"),
        node("SequenceEmpty", "", "none"),
        node("SequenceInsert", "none x", "one"),
        node("SequenceInsert", "one a first", "two"),
        node("SequenceErase", "two", "kept"),
        node("SequenceInsert", "kept b", "both"),
        node("ConcatFromSequence", "both", "y", axis=0, new_axis=1),
        node("SequenceConstruct", "a b x", "three"),
        node("SequenceLength", "three", "n"),
    ]
    ex = explore(nodes, X, outputs="y n")
    ex.set("Neg", "float16")
    outputs = ex.run().outputs
    np.testing.assert_array_equal(outputs["y"], f32([-X["x"].astype("f2"), X["x"]]))
    assert (ex.layers, outputs["n"]) == (["Neg", "Abs"], 3)
    again = explorer.load(ex.export(tmp_path / "m.safetensors"), inputs=X, device=device)
    np.testing.assert_array_equal(again.run().outputs["y"], outputs["y"])


def test_position_beyond_a_sequence_is_refused(explore):
    nodes = [index("at", 2), node("SequenceConstruct", "x x", "s"), node("SequenceAt", "s at", "y")]
    with pytest.raises(explorer.ExplorerError, match="position 2 is out of range"):
        explore(nodes, X)
