"""Every kind of model as ONNX: old opsets, regions, other tools' formats, and MXNet's operators."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import explorer
from explorer import ExplorerError, nn
from explorer.devices import CPU
from explorer.errors import UnsupportedError
from explorer.importers.onnx.reader import graph_from_model
from tests import conformance
from tests.engine.test_control_flow import nested, recurrence
from tests.exports.judges import assert_reloads, in_reference, in_runtime, initializers, saved
from tests.mxnet.test_operators import CASES
from tests.support import body, constant, drift_of, error_of, f32, node, only

NOT_IN_ONNX = {
    "_linalg_gelqf": "Gelqf",
    "_contrib_box_nms": "BoxNms",
    "_contrib_MultiBoxDetection": "MultiBoxDetection",
}


def assert_same_in_runtime(ex, written, inputs, **options):
    for got, want in zip(
        in_runtime(written, inputs, **options), ex.run().outputs.values(), strict=True
    ):
        assert error_of(got, want) < 1e-5


@pytest.mark.parametrize(("op", "specs", "attributes"), CASES)
def test_mxnets_operator_runs_in_onnx_runtime(op, specs, attributes, export, rng):
    draws = {
        tuple: lambda s: f32(rng.normal(size=s)),
        list: lambda s: f32(rng.uniform(0.2, 0.9, s)),
    }
    inputs = [draws.get(type(spec), np.asarray)(spec) for spec in specs] or [f32([0])]

    def function(F, *x):
        return getattr(F, op)(*x, **attributes) if specs else x[0] + getattr(F, op)(**attributes)

    ex = explorer.load(nn.HybridLambda(function), inputs=tuple(inputs), device="cpu")
    if op in NOT_IN_ONNX:
        with pytest.raises(ExplorerError, match=f"ONNX cannot hold {NOT_IN_ONNX[op]} "):
            export(ex)
    else:
        written = export(ex)
        feeds = {
            value.name: x.astype(
                onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            )
            for value, x in zip(saved(written).graph.input, inputs, strict=True)
        }
        assert_same_in_runtime(ex, written, feeds)


def test_dense_layer_of_three_axes_rounds_once(export):
    net = nn.Dense(1, flatten=False, in_units=2)
    net.initialize()
    net.weight.set_data(f32([[2048, 1]]))
    net.bias.set_data(f32([1]))
    inputs = {"data": f32(np.ones((2, 3, 2)))}
    ex = explorer.load(net, inputs=inputs, device="cpu")
    ex.set("*", "float16")
    # A MatMul in float16 would round 2049 to 2048, and so would an Add after it.
    assert only(ex.run().outputs).tolist() == [[[2050]] * 3] * 2
    products = [n for n in saved(export(ex)).graph.node if n.op_type in ("Gemm", "MatMul", "Add")]
    assert [(n.op_type, len(n.input)) for n in products] == [("Gemm", 3)]
    assert in_runtime(export(ex), {"data": f32(np.ones((1, 5, 2)))})[0].tolist() == [[[2050]] * 5]


@pytest.mark.parametrize(("weights", "opset"), [(None, 11), ("int8", 13), ("int4", 21)])
def test_old_operators_keep_their_meaning_at_each_opset(explore, export, rng, weights, opset):
    nodes = [
        node("Upsample", "x", "a", scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
        node("Pad", "a", "b", pads=[0, 0, 1, 0, 0, 0, 0, 1], value=0.5),
        node("Slice", "b", "c", starts=[1], ends=[5], axes=[2]),
        node("Clip", "c", "d", min=-0.5),
        node("Softmax", "d", "e", axis=2),
        node("Split", "e", "f g", axis=1, split=[1, 2]),
        node("ReduceSum", "g", "h", axes=[1]),
        node("Add", "f h", "i"),
        node("ReduceMean", "i", "j", axes=[2]),
        node("Squeeze", "j", "k", axes=[1, 2]),
        node("MatMul", "k w", "l"),
        node("TopK", "l", "y places", k=2),
    ]
    inputs = {"x": f32(rng.normal(size=(2, 3, 4, 4)))}
    ex = explore(nodes, inputs, {"w": f32(rng.normal(size=(7, 5)))}, "y places", opset=7)
    ex.set("*", "float32", weights=weights)
    assert_same_in_runtime(ex, written := export(ex), inputs, optimised=not weights)
    assert written.opset == opset


@pytest.mark.parametrize("count", [0, 3])
def test_loop_keeps_its_narrow_weights_and_its_formats(explore, export, rng, count):
    inputs = {"x": f32(rng.normal(size=(2, 4))), "n": np.array(count)}
    nodes = recurrence(f32(rng.normal(size=(4, 4))))
    ex = explore(nodes, inputs | {"n": np.array(2)}, outputs="y all")
    ex.set("mix", "int4")
    written = export(ex)
    assert initializers(written)["w"].dtype == ml_dtypes.int4
    expected = explorer.load(
        ex.export(written.paths[0].with_suffix(".safetensors")), inputs=inputs, device="cpu"
    )
    assert error_of(in_runtime(written, inputs)[0], expected.run().outputs["y"]) < 1e-5
    assert error_of(in_runtime(written, inputs)[0], expected.run().outputs["y"]) < 1e-5
    ex.plan = {"start": "bfloat16", "add": "float16"}
    inputs["n"] = np.array(2)
    assert error_of(in_reference(export(ex), inputs)[0], ex.run().outputs["y"]) < 1e-6
    assert_reloads(ex, export(ex), inputs)


def test_nested_regions_run_in_onnx_runtime(explore, export, rng):
    inputs = {"x": f32(rng.normal(size=(3, 8))), "h": f32(rng.normal(size=3))}
    ex = explore(nested(), inputs, outputs="y all")
    ex.set("Mul", "float64")
    assert_same_in_runtime(ex, export(ex), inputs)


def test_sequence_holds_tensors_of_two_formats(explore, export):
    step = body(
        [node("Neg", "x", "item"), node("SequenceInsert", "s item", "more")],
        "i:int64 go:bool s",
        "go:bool more",
    )
    nodes = [
        node("Abs", "x", "first"),
        node("SequenceConstruct", "first", "one"),
        node("Loop", "n _ one", "items", body=step),
        node("ConcatFromSequence", "items", "y", axis=0),
    ]
    inputs = {"x": f32([2049]), "n": np.array(2)}
    ex = explore(nodes, inputs)
    ex.set("Abs", "bfloat16")
    assert in_reference(export(ex), inputs)[0].tolist() == [2048, -2049, -2049]


def test_another_tools_quantisation_is_kept(explore, export, rng):
    codes = rng.integers(-8, 8, (5, 3)).astype(ml_dtypes.int4)
    nodes = [
        constant("step", 0.05),
        constant("zero", 3, np.uint8),
        node("QuantizeLinear", "x step zero", "q"),
        node("DequantizeLinear", "q step zero", "a"),
        node("DequantizeLinear", "codes scales", "w"),
        node("MatMul", "a w", "y"),
    ]
    inputs = {"x": f32(rng.normal(size=(2, 5)))}
    ex = explore(nodes, inputs, {"codes": codes, "scales": f32([1, 2, 3])}, opset=21)
    assert_same_in_runtime(ex, written := export(ex), inputs)
    np.testing.assert_array_equal(initializers(written)["codes"], codes, strict=True)
    ex.set("*", "float16")
    assert drift_of(in_reference(export(ex), inputs)[0], only(ex.run().outputs)) < 1e-3
    assert_reloads(ex, export(ex), inputs)
    ex.set("*", "float64")
    with pytest.raises(ExplorerError, match=r"QuantizeLinear in float64 \(QuantizeLinear\)"):
        export(ex)


def test_operator_without_a_16_bit_form_is_computed_in_float32_and_rounded(explore, export):
    inputs = {"x": f32([259, -3])}
    ex = explore([node("Shrink", "x", "y", bias=-1.0)], inputs)
    ex.set("*", "bfloat16")
    assert in_reference(export(ex), inputs)[0].tolist() == [260, -4]


def test_layer_norm_in_float64_has_float64s_digits(explore, export):
    inputs = {"x": np.array([[1, 1 + 1e-9, 1 + 3e-9]])}
    nodes = [node("LayerNormalization", "x g", "y", epsilon=0.0)]
    ex = explore(nodes, inputs, {"g": np.ones(3)})
    expected = (np.array([[0, 1, 3]]) - 4 / 3) / np.std([0, 1, 3])
    np.testing.assert_allclose(in_reference(export(ex), inputs)[0], expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16", "float64"])
def test_onnxs_node_cases_export_in_each_dtype(export, tmp_path, dtype):
    """An export checks itself: by the full checker, and by running its nodes."""
    refused = set()
    for case in filter(conformance.is_counted, conformance.all_cases()):
        if "expanded" in case.name or conformance.outcome(case, CPU) != conformance.PASSED:
            continue
        onnx.save(case.model, path := tmp_path / "case.onnx")
        ports = graph_from_model(case.model, Path()).inputs
        given = zip(ports, case.data_sets[0][0], strict=True)
        try:
            ex = explorer.load(path, inputs={p.name: conformance._array(x) for p, x in given})
        except ExplorerError:  # Inputs that no user's data may be, such as NaN.
            continue
        if dtype and ex.layers:
            ex.set("*", dtype)
        try:
            export(ex)
        except UnsupportedError as error:
            refused.add(str(error).partition(" (")[0].removeprefix("ONNX cannot hold "))
    lacking = "CausalConvWithState DequantizeLinear DynamicQuantizeLinear NonMaxSuppression"
    lacking += " QuantizeLinear RotaryEmbedding"
    assert refused == {f"{op} in float64" for op in lacking.split() if dtype == "float64"}


def test_model_whose_tensors_are_all_empty(explore, export):
    inputs = {"x": np.zeros((2, 0), np.float32)}
    assert in_runtime(export(explore([node("Neg", "x", "y")], inputs)), inputs)[0].shape == (2, 0)
