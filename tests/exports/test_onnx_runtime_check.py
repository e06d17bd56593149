"""What an export's summary says of ONNX Runtime and of TensorRT."""

import numpy as np
import pytest

from tests.exports.judges import in_runtime, initializers, saved
from tests.exports.models import encoder, residual_network
from tests.support import drift_of, f32, node, only


def centred_drift(y, reference):
    y, reference = (x - x.mean(-1, keepdims=True, dtype=np.float64) for x in (y, reference))
    return np.linalg.norm(y - reference) / np.linalg.norm(reference)


def test_the_runtimes_own_rounding_is_found_beneath_a_large_offset(explore, rng, tmp_path):
    """The int4 weights are exact, so only the rounding of the inputs makes it drift."""
    inputs = {"x": f32(rng.normal(size=(4, 64)))}
    weight = f32(rng.integers(-7, 8, (64, 64)))
    weight[::16] = 7
    nodes = [node("MatMul", "x w", "product"), node("Add", "product b", "logits")]
    ex = explore(nodes, inputs, {"w": weight, "b": f32(np.full(64, 1e4))}, outputs="logits")
    ex.set("*", "int4_absmax")
    written, reference = ex.export(tmp_path / "m.onnx"), only(ex.run().reference)
    real = centred_drift(in_runtime(written, inputs)[0], reference)
    assert written.drift < 1e-4 < 1e-3 < real == pytest.approx(written.runtime.drift, rel=0.01)
    assert "That is not the drift" in repr(written)
    assert 'set ex.target = "onnxruntime"' in repr(written)

    ex.target = "onnxruntime"
    written = ex.export(tmp_path / "m.onnx")
    assert (written.drift, written.runtime.drift) == pytest.approx((real, real), rel=0.01)
    assert "That is not the drift" not in repr(written)


def test_the_summary_has_the_runtimes_figures_beside_float32s(explore, rng, tmp_path):
    nodes, inputs, weights = residual_network(rng, samples=12)
    batches = [{"x": x} for x in np.split(inputs["x"], 3)]
    ex = explore(nodes, batches, weights, target="onnxruntime")
    ex.set("*", weights="int8", inputs="uint8")
    ex.set("last", "float32", weights="int4")
    ex.set("head", "float32")
    written = ex.export(tmp_path / "m.onnx")
    runtime, (y,) = written.runtime, in_runtime(written, inputs)
    (reference,) = in_runtime(tmp_path / "model.onnx", inputs)
    expected = max(drift_of(y, reference), centred_drift(y, reference))
    assert runtime.drift == pytest.approx(expected, rel=1e-3)
    assert runtime.integer_kernels == {"QLinearConv": 4, "QLinearAdd": 1}
    assert runtime.float_layers == ("last", "head")
    assert "no integer kernel for the formats of last." in repr(written)
    assert runtime.float32.drift < 1e-5
    assert not runtime.float32.integer_kernels
    assert runtime.time_ratio == runtime.time / runtime.float32.time
    assert runtime.memory > 0
    assert runtime.machine in repr(written)
    assert sum(runtime.shares.values()) == pytest.approx(1)


def test_signed_inputs_without_the_target_come_with_a_warning(explore, rng, tmp_path):
    ex = explore(*encoder(rng))
    ex.set("*", weights="int8", inputs="int8")
    assert "without VNNI" in repr(ex.export(tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("formats", "reason"),
    [
        ({"weights": "int8", "inputs": "int8"}, None),
        ({"weights": "float8_e4m3fn", "inputs": "float8_e4m3fn"}, None),
        ({"weights": "int4_absmax_g64"}, None),
        ({"weights": "int8", "inputs": "uint8"}, "zero points"),
        ({"weights": "int4_g64"}, "negative scales"),
        ({"weights": "int4"}, "groups of 64 or 128"),
        ({"weights": "int8", "inputs": "int8_dynamic"}, "int8_dynamic inputs"),
    ],
)
def test_the_summary_says_whether_tensorrt_documents_the_nodes(
    explore, export, rng, formats, reason
):
    ex = explore(*encoder(rng, width=128), target="onnx")
    ex.set("*", **formats)
    (note,) = (note for note in export(ex).notes if "TensorRT" in note)
    assert (reason or "keep to the subset") in note
    if not reason:
        graph, stored = saved(path := export(ex)).graph, initializers(path)
        makers = {each.output[0]: each for each in graph.node}
        constants = {n: x.attribute[0].t for n, x in makers.items() if x.op_type == "Constant"}
        for each in (x for x in graph.node if x.op_type == "DequantizeLinear"):
            assert each.input[1] in constants or (stored[each.input[1]] > 0).all()
            assert not any(any(constants[zero].raw_data) for zero in each.input[2:])


@pytest.mark.parametrize(
    "weights", ["int8", "uint8", "int4", "uint4_g24", "int5", "float8_e4m3fn", "mxfp8", "nvfp4"]
)
@pytest.mark.parametrize("target", [None, "onnx"])
def test_an_embedding_is_gathered_before_it_is_dequantised(explore, export, rng, weights, target):
    inputs, table = {"ids": rng.integers(-50, 50, (3, 5))}, f32(rng.normal(size=(50, 64)))
    ex = explore([node("Gather", "table ids", "y")], inputs, {"table": table}, target=target)
    ex.set("*", weights)
    written = export(ex)
    np.testing.assert_array_equal(in_runtime(written, inputs)[0], only(ex.run().outputs))
    assert "DequantizeLinear" not in {each.op_type for each in saved(written).graph.node}
    assert sum(x.nbytes for x in initializers(written).values()) == ex.run().memory.parameters


def test_a_float_export_has_no_transpose_before_a_weight(explore, export, rng):
    nodes, inputs, weights = encoder(rng)
    nodes += [node("Gemm", "y last", "z", "linear", transB=1)]
    ex = explore(nodes, inputs, weights | {"last": f32(rng.normal(size=(5, 64)))}, "z", opset=29)
    written = export(ex)
    products = [each for each in saved(written).graph.node if each.op_type == "MatMul"]
    assert {each.input[1] for each in products} >= {"up", "last", "down"}
    assert drift_of(in_runtime(written, inputs)[0], only(ex.run().outputs)) < 1e-5


@pytest.mark.parametrize("target", [None, "onnxruntime"])
def test_a_scatter_that_adds_runs_in_float16(explore, export, rng, target):
    inputs = {"x": f32(rng.normal(size=(8, 4))), "rows": rng.integers(0, 4, (8, 1))}
    ex = explore([node("ScatterND", "x rows x", "y", reduction="add")], inputs, target=target)
    ex.set("*", "float16")
    assert drift_of(in_runtime(export(ex), inputs)[0], only(ex.run().outputs)) < 1e-3
