"""Ways in which converters have got a cast graph wrong."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import explorer
from explorer.targets.onnx import saving
from explorer.targets.onnx.distance import distance
from tests.engine.test_control_flow import NO, YES, branches
from tests.exports.judges import assert_reloads, in_reference, in_runtime, initializers, operators
from tests.support import constant, f32, node, only

LOWEST = np.finfo(np.float32).min


def assert_gives(ex, written, inputs, expected):
    np.testing.assert_array_equal(only(ex.run().outputs), expected)
    np.testing.assert_array_equal(in_reference(written, inputs)[0], expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "mask",
    [
        [constant("mask", [LOWEST, -np.inf])],
        [constant("m", [LOWEST, -np.inf]), node("Shape", "x", "s"), node("Expand", "m s", "mask")],
        [constant("m", [LOWEST / 2, -np.inf]), node("Add", "m m", "mask")],
    ],
    ids=["stored", "moved", "computed"],
)
def test_masks_constant_saturates_and_an_infinity_stays(explore, export, mask, dtype):
    inputs = {"x": f32([0, 0])}
    ex = explore([*mask, node("Add", "x mask", "y")], inputs)
    ex.set("*", dtype)
    assert_gives(ex, export(ex), inputs, [-ex.plan["Add"].dtype.max, -np.inf])


def test_product_of_weights_saturates(explore, export):
    inputs, nodes = {"x": f32([1] * 9)}, [node("Mul", "w w", "big"), node("Mul", "x big", "y")]
    ex = explore(nodes, inputs, {"w": f32([300] * 9)})
    ex.set("*", "float16")
    assert_gives(ex, export(ex), inputs, [65504] * 9)


def test_batch_norms_statistics_stay_float32(explore, export):
    inputs = {"x": f32([[600]])}
    weights = {"g": f32([1]), "b": f32([0]), "m": f32([0]), "v": f32([90000])}
    ex = explore([node("BatchNormalization", "x g b m v", "y")], inputs, weights, opset=11)
    ex.set("*", "float16")
    assert_gives(ex, written := export(ex), inputs, [[2]])
    assert initializers(written)["v"].dtype == np.float32


def test_long_bfloat16_sums_are_float32s(explore, export):
    inputs = {"x": f32(np.ones(4096))}
    ex = explore([node("ReduceMean", "x", "y")], inputs)
    ex.set("*", "bfloat16")
    assert_gives(ex, export(ex), inputs, [1])


@pytest.mark.parametrize("opset", [11, 13])
def test_resize_scales_stay_float32(explore, export, opset):
    inputs, weights = {"x": f32(np.ones((1, 1, 1, 10)))}, {"scales": f32([1, 1, 1, 1.1])}
    nodes = [constant("none", []), node("Resize", "x none scales", "y", mode="linear")]
    ex = explore(nodes, inputs, weights, opset=opset)
    ex.set("*", "float16")
    assert in_runtime(written := export(ex), inputs)[0].shape == (1, 1, 1, 11)
    assert written.opset == opset


def test_cast_from_integers_stays_and_ours_follows(explore, export):
    inputs, nodes = {"x": np.array([1, 0, 1])}, [node("Cast", "x", "f", to=1)]
    ex = explore([*nodes, node("Mul", "f w", "y")], inputs, {"w": f32([0.5, 1.5, 2.5])})
    ex.set("*", "float16")
    assert_gives(ex, written := export(ex), inputs, [0.5, 0, 2.5])
    assert operators(written) == ["Cast", "Cast", "Mul", "Cast"]


def test_no_float16_hop_lies_between_float32_layers(explore, export):
    inputs = {"x": f32([2049, 100000])}
    nodes = [node("Neg", "x", "a"), node("Abs", "a", "y"), node("Sign", "a", "sign")]
    ex = explore(nodes, inputs, outputs="y sign")
    assert operators(export(ex)) == ["Neg", "Abs", "Sign"]
    ex.set("Sign", "float16")
    assert in_reference(export(ex), inputs)[0].tolist() == [2049, 100000]


def test_weight_is_stored_once_for_each_format(explore, export):
    inputs, nodes = {"x": f32([[1, 1]])}, [node("MatMul", "x w", n, n) for n in "abc"]
    ex = explore(nodes, inputs, {"w": f32(1.0001 * np.eye(2))}, "a b c")
    ex.plan = {"a": "float32", "b": "float16", "c": "float16"}
    outputs = in_reference(written := export(ex), inputs)
    assert [y[0, 0] for y in outputs] == [f32(1.0001), 1, 1]
    assert {name: w.nbytes for name, w in initializers(written).items()} == {
        "w": 16,
        "w@float16": 8,
    }
    assert_reloads(ex, written, inputs)


@pytest.mark.parametrize(("flag", "expected"), [(YES, [4096, 4]), (NO, [2048, 3])])
def test_branches_round_what_they_capture(explore, export, flag, expected):
    inputs = {"x": f32([2049, 2]), "flag": flag}
    ex = explore(branches(), inputs | {"flag": YES})
    ex.set("*", "float16")
    assert in_reference(export(ex), inputs)[0].tolist() == expected


@pytest.mark.parametrize("stripped", [False, True])
def test_export_can_be_converted_again(explore, export, stripped):
    inputs, weight = {"x": f32([[1, 2]])}, f32([[1.0001, 0.3], [7, 1e-3]])
    ex = explore([node("MatMul", "x w", "y", "dense")], inputs, {"w": weight})
    ex.set("*", "float16")
    (path,) = export(ex).paths
    if stripped:
        model = onnx.load(path)
        del model.metadata_props[:]
        onnx.save(model, path)
    again = explorer.load(path, inputs=inputs, device="cpu")
    assert again.plan == ex.plan
    assert "already float16" in again.run().notes[0]
    again.set("*", "bfloat16")
    second = export(again, "second.onnx")
    assert initializers(second)["w"].tolist() == weight.astype("f2").astype("bfloat16").tolist()
    assert operators(second) == ["Cast", "MatMul", "Cast"]


def test_external_data_is_chosen_by_the_exported_size(explore, export, rng, monkeypatch, tmp_path):
    monkeypatch.setattr(saving, "LARGEST_INLINE_FILE", 24_000)
    inputs = {"x": f32(rng.normal(size=(2, 64)))}
    ex = explore([node("MatMul", "x w", "y")], inputs, {"w": f32(rng.normal(size=(64, 64)))})
    assert len(export(ex).paths) == 1
    ex.set("*", "float64")
    model, data = (written := export(ex)).paths
    assert (data.name, data.stat().st_size) == ("export.onnx.data", 8 * 64 * 64)
    np.testing.assert_allclose(in_runtime(model, inputs)[0], only(ex.run().outputs), rtol=1e-6)
    assert_reloads(ex, written, inputs)
    # Its data is a source too, whatever the model's own file is called.
    renamed = explorer.load(model.rename(tmp_path / "renamed.onnx"), inputs=inputs, device="cpu")
    with pytest.raises(explorer.ExplorerError, match=r"export\.onnx\.data is one of the files"):
        export(renamed)
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "renamed.onnx", data.name}


@pytest.mark.parametrize(
    ("op", "shape", "dtype"), [("Conv", (1, 1, 1, 1), "float64"), ("MatMul", (2, 2), "bfloat16")]
)
def test_valid_file_that_onnx_runtime_cannot_load_says_so(explore, tmp_path, op, shape, dtype):
    inputs = {"x": f32(np.full(shape, 3))}
    ex = explore([node(op, "x w", "y")], inputs, {"w": f32(np.full(shape, 2))})
    ex.set("*", dtype)
    written = ex.export(tmp_path / "m.onnx")
    assert_gives(ex, written, inputs, np.full(shape, 6 * shape[0]))
    assert written.loads_in_onnxruntime is False
    assert "It is valid ONNX" in repr(written)
    assert "does not load in ONNX Runtime's CPU provider: Could not find an impl" in repr(written)
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        in_runtime(written, inputs)


def test_float16_product_after_a_transposed_batch_loads_with_the_optimiser(explore, tmp_path, rng):
    """As a MatMul it would end ONNX Runtime's process."""
    inputs, weights = {"x": rng.normal(size=(2, 3, 8)).astype("f2")}, {"w": np.eye(8, dtype="f2")}
    nodes = [node("Transpose", "x", "t", perm=[1, 0, 2]), node("MatMul", "t w", "y")]
    written = explore(nodes, inputs, weights).export(tmp_path / "m.onnx")
    assert "fails" not in repr(written)
    (y,) = in_runtime(written, inputs)
    np.testing.assert_array_equal(y, inputs["x"].swapaxes(0, 1))


def test_overflow_that_onnx_runtime_hides_is_reported(explore, tmp_path):
    inputs = {"x": f32([300])}
    ex = explore([node("Mul", "x x", "square"), node("Sqrt", "square", "y")], inputs)
    ex.set("*", "float16")
    written = ex.export(tmp_path / "m.onnx")
    assert_gives(ex, written, inputs, [np.inf])
    assert in_runtime(written, inputs)[0] == 300
    assert (written.loads_in_onnxruntime, written.drift) == (True, np.inf)
    assert "That is not the drift of inf" in repr(written)
    assert "hides rounding and overflow" in repr(written)


def test_bfloat16_literals_do_not_keep_a_float32_plan_out_of_the_runtime(explore, tmp_path):
    nodes = [
        constant("one", 1, ml_dtypes.bfloat16),
        node("Shape", "x", "shape"),
        node("Expand", "one shape", "ones"),
        node("Add", "x ones", "y", "add"),
    ]
    ex = explore(nodes, {"x": np.ones((2, 3), ml_dtypes.bfloat16)})
    ex.set("*", "float32")
    ex.export(tmp_path / "wide.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "wide.onnx")
    assert [each.name for each in session.get_outputs()] == ["y"]


@pytest.mark.parametrize(("theirs", "off"), [(np.inf, 0), (-np.inf, np.inf), (np.nan, np.inf)])
def test_a_runtime_agrees_only_if_it_has_the_same_infinities(theirs, off):
    assert distance([f32([1, np.inf, np.nan])], [f32([1, theirs, np.nan])]) == off


def test_an_output_that_a_schema_requires_is_written_though_unread(explore, export):
    nodes, x = [constant("k", [2], np.int64), node("TopK", "x k", "y unread")], f32([[1, 3, 2]])
    (y,) = in_runtime(export(explore(nodes, {"x": x})), {"x": x})
    assert y.tolist() == [[3, 2]]
